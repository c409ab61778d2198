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

    /// Takes the rank, the size and a name that no other job has from the launcher's environment
    /// variables: torchrun's, else mpirun's (Open MPI or MPICH), else Slurm's.
    ///
    /// A job that spans several hosts needs a [`rendezvous`](Self::rendezvous) too.
    pub fn from_env() -> Result<Self> {
        Request::from_env().map(Self::new)
    }

    /// Meets at a socket file in this directory, for containers that share nothing else.
    ///
    /// Without it, the ranks must share a network namespace, and nothing is put in the file system.
    pub fn dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.request.settings.dir = Some(dir.into());
        self
    }

    /// Lets the ranks be on several hosts. They meet through `store`, and find out where they are.
    ///
    /// If all share a host, the group is an ordinary one. Otherwise collectives, and channels between
    /// hosts, run on the collective library of `device`, such as NCCL, with weaker promises:
    ///
    /// - A send ends only when it has been received, and all keys from one rank to another share one
    ///   order. See [`Error::OutOfTurn`](crate::Error::OutOfTurn).
    /// - Any deadline that passes ends the group and its channels between hosts.
    /// - A death shows as [`Error::Unreachable`](crate::Error::Unreachable) if the library notices it, and else as a timeout.
    /// - A reduction has the library's bits.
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

    /// Takes that route wherever the ranks are, or fails. All ranks must ask for the same.
    pub fn route(mut self, route: Route) -> Self {
        self.request.settings.route = Some(route);
        self
    }

    /// How long each call may take. The default is five minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How long to wait for the other ranks to come. The default is five minutes.
    pub fn join_timeout(mut self, timeout: Duration) -> Self {
        self.request.join_timeout = timeout;
        self
    }

    /// Whether large calls may read the peers' private memory, which saves a copy. It is on by
    /// default, and is used only if it is on and allowed for every rank.
    ///
    /// Turn it off under a seccomp filter that kills on `process_vm_readv`. One that only refuses
    /// the call is noticed.
    pub fn single_copy(mut self, enabled: bool) -> Self {
        self.request.settings.host.single_copy = enabled;
        self
    }

    /// Whether collectives and channels may read the peers' device memory. It is on by default, and
    /// is used only if it is on for all ranks that take part and a test pattern crosses between them.
    ///
    /// `MEMLANE_DEVICE_IPC=0` turns it off whatever this says.
    pub fn device_ipc(mut self, enabled: bool) -> Self {
        self.request.settings.host.device_ipc = enabled;
        self
    }

    /// How many threads a large call on host memory uses, with the caller's: at most 64.
    ///
    /// The default is `MEMLANE_THREADS`, or else the rank's *share*. That is an even part of each core of the
    /// joining thread's affinity mask, among the group's ranks that have it too, and no more than an even part of
    /// its control group's quota. The result is the same with any number, and ranks needn't agree on it.
    pub fn threads(mut self, count: usize) -> Self {
        self.request.settings.threads.count = Some(count);
        self
    }

    /// How many of the job's ranks are on this host, if the group has only some of them. The default for
    /// [`threads`](Self::threads) then leaves the others their shares too.
    pub fn ranks_on_host(mut self, count: usize) -> Self {
        self.request.settings.threads.ranks_on_host = count;
        self
    }

    /// Runs large calls on your threads, in place of helpers of the group's own.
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

    /// Waits until all ranks have come, in any order.
    ///
    /// # Errors
    ///
    /// [`Error::Timeout`](crate::Error::Timeout) names the ranks that didn't come, and [`Error::Died`](crate::Error::Died) one that died
    /// meanwhile. [`Error::RankTaken`](crate::Error::RankTaken), [`Error::SizeMismatch`](crate::Error::SizeMismatch) and [`Error::NotOurs`](crate::Error::NotOurs) mean that
    /// the name, the rank or the size is wrong.
    pub fn join(self) -> Result<Group> {
        self.join_unless(&|| false)
    }

    /// [`join`](Self::join), without blocking. Dropping the handle ends the wait for the other
    /// ranks. Between hosts, ranks that have all come still connect, and this one then leaves.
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
