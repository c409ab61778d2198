//! A rank's state on its host, which is shared by its collectives, its channels and any thread that aborts.

use std::{
    fmt,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use super::{
    control::{Control, Protocol},
    heap::Heap,
};
use crate::{Error, Result, error::require, stats::Counters, sync::lock};

/// Whether the peers may read this rank's memory directly, without staging.
#[derive(Debug, Clone, Copy)]
pub(crate) struct HostSettings {
    pub(crate) single_copy: bool,
    pub(crate) device_ipc: bool,
}

#[derive(Debug)]
pub(crate) struct HostMember {
    pub(crate) rank: usize,
    pub(crate) control: Control,
    pub(crate) heap: Arc<Heap>,
    pub(crate) settings: HostSettings,
    pub(crate) counters: Counters,
    /// The last step that this rank has announced.
    pub(super) step: AtomicU32,
    /// The error of the call that failed.
    ended: OnceLock<Error>,
    /// A bound socket that tells joining processes that this rank is taken, while the group is usable.
    sign: Mutex<Option<Box<dyn fmt::Debug + Send>>>,
}

impl HostMember {
    pub(crate) fn new(control: Control, heap: Heap, settings: HostSettings) -> Self {
        let (counters, step, ended, sign) = Default::default();
        Self {
            rank: control.rank(),
            control,
            heap: heap.into(),
            settings,
            counters,
            step,
            ended,
            sign,
        }
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.control.is_inherited()
    }

    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        require!(!self.is_inherited(), "a forked child can't use its parent's group");
        Ok(())
    }

    /// Returns an error if the group has ended, or if this process is a forked child.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.check_process()?;
        self.ended.get().map_or(Ok(()), |cause| Err(Error::Ended { cause: cause.clone().into() }))
    }

    /// Records why the group has ended. Returns `false` if a cause was already recorded.
    pub(crate) fn end(&self, error: &Error) -> bool {
        self.take_sign_down();
        self.ended.set(error.clone()).is_ok()
    }

    /// Aborts the group if this rank is still in it, and returns whether it was.
    pub(crate) fn abort(&self) -> bool {
        let is_in = !self.is_inherited() && self.control.is_alive(self.rank);
        if is_in {
            self.take_sign_down();
            self.control.abort(self.step.load(Relaxed).wrapping_add(1));
        }
        is_in
    }

    pub(crate) fn put_up(&self, sign: impl fmt::Debug + Send + 'static) {
        *lock(&self.sign) = Some(Box::new(sign));
    }

    pub(crate) fn take_sign_down(&self) {
        *lock(&self.sign) = None;
    }
}
