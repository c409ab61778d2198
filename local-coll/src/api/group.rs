//! A rank's handle to its group.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

use super::{AbortHandle, GroupBuilder, queue::Worker};
use crate::{GroupBuffer, Pod, Result, Stats, engine::Engine, join::Request, member::Member};

/// One rank's membership of a group. Dropping it leaves the group, once its channels' endpoints have
/// gone too.
///
/// All ranks make the same collective calls in the same order. A collective's plain name works in
/// place, and its `_into` form reads one slice and writes another. Ranks may mix the two.
///
/// **A failed call ends the group,** on every rank and whatever the cause: later calls return
/// [`Error::Ended`](crate::Error::Ended), and the survivors can join a new group at once. If it
/// fails before all ranks have entered it with matching arguments, it has changed no slice.
/// Otherwise the slices that it writes hold unspecified values. Either way no peer can change them
/// once it has returned.
///
/// A forked child is no member: its calls are refused, and whatever it drops changes nothing.
pub struct Group {
    pub(super) member: Arc<Member>,
    /// `None` while the worker has it.
    pub(super) engine: Option<Box<Engine>>,
    pub(super) worker: Option<Worker>,
    pub(super) timeout: Duration,
    /// The timeout while a [`Within`] lives.
    pub(super) within: Option<Duration>,
}

impl Group {
    /// Starts the settings for joining the group `name` as `rank` of `size` ranks, at most 256.
    ///
    /// The name is any text. Each user has names of their own.
    pub fn builder(name: impl Into<String>, rank: usize, size: usize) -> GroupBuilder {
        GroupBuilder::new(Request::new(name.into(), rank, size))
    }

    /// Joins the group of the job that torchrun, mpirun or Slurm started this process in. See
    /// [`GroupBuilder::from_env`].
    ///
    /// It blocks until all ranks have come. In async code, use
    /// `GroupBuilder::from_env()?.join_async().await`.
    pub fn from_env() -> Result<Self> {
        GroupBuilder::from_env()?.join()
    }

    pub(super) fn new(engine: Box<Engine>, timeout: Duration) -> Self {
        Self {
            member: engine.member().clone(),
            engine: Some(engine),
            worker: None,
            timeout,
            within: None,
        }
    }

    /// This member's rank, from 0.
    pub fn rank(&self) -> usize {
        self.member.place().0
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.member.place().1
    }

    /// How long a call may take, from when the calls submitted before it have ended.
    pub fn timeout(&self) -> Duration {
        self.within.unwrap_or(self.timeout)
    }

    /// Sets the [`timeout`](Self::timeout) of the calls made or submitted from now on.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// The group with another timeout, for as long as the guard lives:
    /// `group.within(timeout).barrier()`.
    pub fn within(&mut self, timeout: Duration) -> Within<'_> {
        Within { outer: self.within.replace(timeout), group: self }
    }

    /// Sleeps, with no deadline, until `leader` has entered the next collective.
    ///
    /// A worker calls this between requests, and then makes that collective call itself. The
    /// leader needn't call it. It fails if a rank dies, leaves, fails or aborts.
    pub fn idle(&mut self, leader: usize) -> Result<()> {
        self.engine()?.idle(leader)
    }

    /// Allocates `len` zeroed elements that the peers can reach. This isn't a collective.
    ///
    /// A call on this group skips staging if every rank passes group buffers, or slices of them.
    /// In an all-to-all they must also agree on whether it is in place.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) if there is too little memory, which
    /// leaves the group unharmed.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<GroupBuffer<T>> {
        self.member.host.check()?;
        GroupBuffer::new(&self.member.host.heap, len)
    }

    /// A handle with which another thread can end the group.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle::new(&self.member)
    }

    /// What this rank has done so far.
    pub fn stats(&self) -> Stats {
        self.member.stats()
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}

/// A [`Group`] with another timeout. See [`Group::within`].
#[derive(Debug)]
#[must_use = "the timeout holds only for calls made through this guard"]
pub struct Within<'a> {
    group: &'a mut Group,
    outer: Option<Duration>,
}

impl Deref for Within<'_> {
    type Target = Group;

    fn deref(&self) -> &Group {
        self.group
    }
}

impl DerefMut for Within<'_> {
    fn deref_mut(&mut self) -> &mut Group {
        self.group
    }
}

impl Drop for Within<'_> {
    fn drop(&mut self) {
        self.group.within = self.outer;
    }
}
