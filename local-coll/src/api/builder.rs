//! The settings for joining a group.

use std::{path::PathBuf, sync::Arc, thread, time::Duration};

use super::Group;
use crate::{
    DEFAULT_TIMEOUT, Device, Pending, Rendezvous, Result, Route, ThreadPool, error::failed,
    join::Request, settings::Settings, transport::network::Store,
};

/// The settings for joining a [`Group`].
#[derive(Debug, Clone)]
#[must_use = "a builder does nothing until `join` is called"]
pub struct GroupBuilder {
    request: Request,
    timeout: Duration,
}

impl GroupBuilder {
    pub(super) fn new(request: Request) -> Self {
        Self { request, timeout: DEFAULT_TIMEOUT }
    }

    /// Reads the rank, the size and a name that is unique to the job from the launcher's environment
    /// variables. It tries torchrun's, then mpirun's (Open MPI or MPICH), then Slurm's.
    ///
    /// A job that spans several hosts needs a [`rendezvous`](Self::rendezvous) too.
    pub fn from_env() -> Result<Self> {
        Request::from_env().map(Self::new)
    }

    /// Makes the ranks meet at a socket file in `dir`. Use it for containers that share only a
    /// directory.
    ///
    /// By default the ranks must share a network namespace, and no file is created.
    pub fn dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.request.settings.dir = Some(dir.into());
        self
    }

    /// Allows the ranks to be on several hosts. They meet through `store`, and detect which of them
    /// share a host.
    ///
    /// If all ranks are on one host, the group uses shared memory as usual. Otherwise its collectives,
    /// and its channels between hosts, run on the collective library of `device`, such as NCCL. The
    /// guarantees are then weaker:
    ///
    /// - A send completes only when it has been received. Messages from one rank to another must be
    ///   received in the order in which they were sent, whatever their keys. See
    ///   [`Error::OutOfTurn`](crate::Error::OutOfTurn).
    /// - Any timeout ends the group and its channels between hosts.
    /// - A rank's death is reported as [`Error::Unreachable`](crate::Error::Unreachable) if the library
    ///   notices it, and otherwise as a timeout.
    /// - Reductions round as the library does.
    /// - Each rank needs a GPU of its own.
    ///
    /// ```no_run
    /// use local_coll::{Device, GroupBuilder, SharedDir};
    ///
    /// let device = Device::auto()?;
    /// let group = GroupBuilder::from_env()?.rendezvous(SharedDir::new("/mnt/jobs"), &device).join()?;
    /// # Ok::<(), local_coll::Error>(())
    /// ```
    pub fn rendezvous(mut self, store: impl Rendezvous, device: &Device) -> Self {
        self.request.settings.rendezvous = Some((Store::new(store), device.clone()));
        self
    }

    /// Forces `route`, wherever the ranks are. Joining fails if it can't be used. All ranks must ask
    /// for the same route.
    pub fn route(mut self, route: Route) -> Self {
        self.request.settings.route = Some(route);
        self
    }

    /// How long each call may take. The default is five minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How long to wait for the other ranks to join. The default is five minutes.
    pub fn join_timeout(mut self, timeout: Duration) -> Self {
        self.request.join_timeout = timeout;
        self
    }

    /// Whether large calls may read the peers' private memory with `process_vm_readv`, which saves a
    /// copy. This is on by default, and is used only if every rank has it on and is permitted to use
    /// it.
    ///
    /// Turn it off under a seccomp filter that kills the process for that system call. A filter that
    /// only returns an error is detected, and needs no setting.
    pub fn single_copy(mut self, enabled: bool) -> Self {
        self.request.settings.host.single_copy = enabled;
        self
    }

    /// Whether collectives and channels may read the peers' device memory directly. This is on by
    /// default. It is used only if every rank involved has it on, and a test pattern is read correctly
    /// between them.
    ///
    /// `MEMLANE_DEVICE_IPC=0` turns it off whatever this says.
    pub fn device_ipc(mut self, enabled: bool) -> Self {
        self.request.settings.host.device_ipc = enabled;
        self
    }

    /// The most threads that a large call on host memory uses, including the calling thread. The limit
    /// is 64.
    ///
    /// The default is `MEMLANE_THREADS`, or else the rank's *share* of the cores. Each core in the
    /// joining thread's affinity mask is divided evenly among the group's ranks that may run on it. The
    /// share is the sum of those parts, capped at an even part of the cgroup's CPU quota.
    ///
    /// Results don't depend on the number of threads, and ranks may use different numbers.
    pub fn threads(mut self, count: usize) -> Self {
        self.request.settings.threads.count = Some(count);
        self
    }

    /// The number of the job's ranks on this host, for a group that contains only some of them. The
    /// default for [`threads`](Self::threads) then leaves cores for the ranks outside the group.
    pub fn ranks_on_host(mut self, count: usize) -> Self {
        self.request.settings.threads.ranks_on_host = count;
        self
    }

    /// Runs large calls on your thread pool, instead of on threads that the group starts.
    pub fn thread_pool(mut self, pool: impl ThreadPool) -> Self {
        self.request.settings.threads.pool = Some(Arc::new(pool));
        self
    }

    pub(super) fn for_channel_as(mut self, rank: usize) -> Self {
        (self.request.rank, self.request.has_collectives) = (rank, false);
        self
    }

    pub(super) fn like(mut self, settings: &Settings) -> Self {
        self.request.settings = settings.clone();
        self
    }

    /// Joins the group, and blocks until all ranks have joined. They may do so in any order.
    ///
    /// # Errors
    ///
    /// - [`Error::Timeout`](crate::Error::Timeout) lists the ranks that didn't join in time.
    /// - [`Error::Died`](crate::Error::Died) names a rank that died while the others waited.
    /// - [`Error::RankTaken`](crate::Error::RankTaken), [`Error::SizeMismatch`](crate::Error::SizeMismatch)
    ///   and [`Error::NotOurs`](crate::Error::NotOurs) mean that the name, the rank or the size is wrong.
    pub fn join(self) -> Result<Group> {
        self.join_unless(&|| false)
    }

    /// [`join`](Self::join), without blocking. Dropping the handle ends the wait for the other ranks.
    /// Between hosts, if all ranks have arrived by then, they still connect, and this rank then leaves
    /// the group.
    pub fn join_async(self) -> Pending<Group> {
        let (pending, completer) = Pending::channel();
        let join = move || {
            let joined = self.join_unless(&|| completer.is_detached());
            completer.complete(joined);
        };
        match thread::Builder::new().name("memlane-join".into()).spawn(join) {
            Ok(_) => pending,
            Err(error) => Pending::ready(Err(failed("start a thread")(error))),
        }
    }

    pub(super) fn join_unless(self, is_called_off: &dyn Fn() -> bool) -> Result<Group> {
        let engine = self.request.join_unless(is_called_off)?;
        Ok(Group::new(Box::new(engine), self.timeout))
    }
}
