//! What a rank's threads share: the caller's, the worker's and any that may abort.

use std::sync::{
    Arc, Mutex, OnceLock, Weak,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use crate::{
    Error, Result, Route, Stats,
    board::{Board, Protocol},
    channel::Channels,
    error::require,
    heap::Heap,
    join::{Settings, Sign},
    kernels,
    network::Fabric,
    stats::Counters,
    sync::lock,
};

#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) rank: usize,
    pub(crate) board: Board,
    pub(crate) heap: Arc<Heap>,
    pub(crate) settings: Settings,
    pub(crate) counters: Counters,
    pub(crate) channels: Channels,
    /// If the group is on the network. `rank` and `board` are then those of this host's own group.
    pub(crate) fabric: OnceLock<Arc<Fabric>>,
    /// The last step that this rank has posted.
    pub(crate) step: AtomicU32,
    /// The error of the call that failed.
    ended: OnceLock<Error>,
    /// Says to newcomers that the rank is taken, for as long as the group is usable.
    sign: Mutex<Option<Sign>>,
}

impl Member {
    pub(crate) fn new(board: Board, heap: Heap, settings: Settings) -> Self {
        let (counters, channels, fabric, step, ended, sign) = Default::default();
        Self {
            rank: board.rank(),
            board,
            heap: Arc::new(heap),
            settings,
            counters,
            channels,
            fabric,
            step,
            ended,
            sign,
        }
    }

    /// The rank and the size, in the whole group.
    pub(crate) fn place(&self) -> (usize, usize) {
        self.fabric.get().map_or((self.rank, self.board.size()), |it| (it.rank, it.size))
    }

    /// The same on every rank, and no other group's.
    pub(crate) fn id(&self) -> u128 {
        self.fabric.get().map_or(self.board.id(), |fabric| fabric.token)
    }

    /// Whether a rank is known to have failed or gone.
    pub(crate) fn is_troubled(&self) -> bool {
        self.fabric.get().map_or(self.board.trouble().is_some(), |it| it.check().is_err())
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.board.is_inherited()
    }

    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        require!(!self.is_inherited(), "a forked child can't use its parent's group");
        Ok(())
    }

    /// Whether the group can be used.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.check_process()?;
        self.ended.get().map_or(Ok(()), |cause| Err(Error::Ended { cause: cause.clone().into() }))
    }

    /// Records why the group has ended, and says whether that is news.
    pub(crate) fn end(&self, error: &Error) -> bool {
        self.put_up(None);
        self.ended.set(error.clone()).is_ok()
    }

    pub(crate) fn put_up(&self, sign: Option<Sign>) {
        *lock(&self.sign) = sign;
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats {
            route: self.fabric.get().map_or(Route::SharedMemory, |_| Route::Network),
            calls: self.counters.calls.get(),
            direct_calls: self.counters.direct_calls.get(),
            single_copy_calls: self.counters.single_copy_calls.get(),
            ipc_messages: self.counters.ipc_messages.load(Relaxed),
            device_calls: self.counters.device_calls.get(),
            buffer_bytes: self.heap.bytes(),
            instruction_set: kernels::instruction_set(),
            fallbacks: self.counters.fallbacks.list(),
        }
    }
}

/// Ends a group from any thread. See [`Group::abort_handle`](crate::Group::abort_handle).
#[derive(Debug, Clone)]
pub struct AbortHandle(Weak<Member>);

impl AbortHandle {
    pub(crate) fn new(member: &Arc<Member>) -> Self {
        Self(Arc::downgrade(member))
    }

    /// Makes every rank's call fail with [`Error::Aborted`]: the one that it waits in, or its next.
    ///
    /// The group's channels fail too, but for those within another host. It doesn't block, and does
    /// nothing once the rank has left.
    pub fn abort(&self) {
        let Some(member) = self.0.upgrade().filter(|member| !member.is_inherited()) else { return };
        if member.board.is_alive(member.rank) {
            member.put_up(None);
            member.board.abort(member.step.load(Relaxed).wrapping_add(1));
            member.fabric.get().inspect(|fabric| fabric.abort());
        }
    }
}
