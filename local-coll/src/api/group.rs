//! A rank's handle to its group.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

use super::{AbortHandle, GroupBuilder, queue::Worker};
use crate::{GroupBuffer, Pod, Result, Stats, engine::Engine, join::Request, member::Member};

/// One rank's handle to a group. The rank leaves the group when this handle and all its
/// [`Sender`](crate::Sender)s and [`Receiver`](crate::Receiver)s have been dropped.
///
/// All ranks must call the same collectives in the same order. Each collective has a form that works in
/// place, and an `_into` form that reads one slice and writes another. Ranks may mix the two forms in
/// one call.
///
/// **A failed call ends the group** on every rank, whatever the cause. Later calls return
/// [`Error::Ended`](crate::Error::Ended), and the surviving ranks can join a new group at once. A call
/// that fails before all ranks have entered it with matching arguments changes no slice. After a later
/// failure, the output slices hold unspecified values. In both cases, no peer can write to them once
/// the call has returned.
///
/// A forked child is not a member of the group. Its calls return an error, and dropping its copy of the
/// handle doesn't affect the parent.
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
    /// The name is any string. The names of different Unix users never clash.
    pub fn builder(name: impl Into<String>, rank: usize, size: usize) -> GroupBuilder {
        GroupBuilder::new(Request::new(name.into(), rank, size))
    }

    /// Joins the group of the job that torchrun, mpirun or Slurm started this process in. See
    /// [`GroupBuilder::from_env`].
    ///
    /// It blocks until all ranks have joined. In async code, use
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

    /// How long a call may take. The time starts when the calls submitted before it have finished.
    pub fn timeout(&self) -> Duration {
        self.within.unwrap_or(self.timeout)
    }

    /// Sets the [`timeout`](Self::timeout) of the calls made or submitted from now on.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Returns a guard through which calls use another timeout, as in
    /// `group.within(timeout).barrier()`.
    pub fn within(&mut self, timeout: Duration) -> Within<'_> {
        Within { outer: self.within.replace(timeout), group: self }
    }

    /// Sleeps, with no deadline, until `leader` has entered the next collective.
    ///
    /// A worker calls this while it waits for a request, and then calls the collective itself. The
    /// leader doesn't need to call it. It returns an error if a rank dies, leaves, fails or aborts.
    pub fn idle(&mut self, leader: usize) -> Result<()> {
        self.engine()?.idle(leader)
    }

    /// Allocates `len` zeroed elements in memory that the peers can access. This isn't a collective.
    ///
    /// If every rank passes such buffers, or slices of them, a collective works on them directly and
    /// skips the copy through staging memory. For an all-to-all, the ranks must also all use the
    /// in-place form, or all the `_into` form.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) if there is too little memory, in which case
    /// the group remains usable.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<GroupBuffer<T>> {
        self.member.host.check()?;
        GroupBuffer::new(&self.member.host.heap, len)
    }

    /// A handle with which another thread can end the group.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle::new(&self.member)
    }

    /// Returns this rank's counters since it joined.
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
