//! How ranks find each other.
//!
//! The first rank to come *hosts* the meeting: it listens on a Unix socket, makes the group's
//! memory, and hands its descriptors to each *guest*. From then on they are equals, and the socket
//! is closed as soon as the last has come, so that the name is free for the next group.

mod address;
pub(crate) mod device_ipc;
mod env;
mod guest;
mod host;
mod hosts;
mod message;
mod sign;
mod socket;

use std::{
    path::{self, PathBuf},
    thread,
    time::{Duration, Instant},
};

pub(crate) use sign::Sign;

use crate::{
    Device, Error, Group, MAX_RANKS, Pending, Rendezvous, Result, Route,
    board::{Cause, Pause, Protocol, byte},
    engine::Engine,
    error::{failed, require},
    network::Store,
};
use address::{GroupAddress, Role};

/// How often a joining rank looks for what nobody wakes it for.
const TICK: Duration = Duration::from_millis(10);

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

/// The settings for joining a [`Group`].
#[derive(Debug, Clone)]
#[must_use = "a builder does nothing until `join` is called"]
pub struct GroupBuilder {
    name: String,
    rank: usize,
    size: usize,
    timeout: Duration,
    join_timeout: Duration,
    settings: Settings,
    /// The launcher, if that has put the ranks on several hosts.
    spread_by: Option<&'static str>,
    /// A lone channel's group has none, and so needs no communicator for them.
    has_collectives: bool,
}

/// What a subgroup takes over.
#[derive(Debug, Clone)]
pub(crate) struct Settings {
    dir: Option<PathBuf>,
    pub(crate) single_copy: bool,
    pub(crate) device_ipc: bool,
    rendezvous: Option<(Store, Device)>,
    route: Option<Route>,
}

impl GroupBuilder {
    pub(crate) fn new(name: String, rank: usize, size: usize) -> Self {
        let settings = Settings {
            dir: None,
            single_copy: true,
            device_ipc: true,
            rendezvous: None,
            route: None,
        };
        Self {
            name,
            rank,
            size,
            timeout: DEFAULT_TIMEOUT,
            join_timeout: DEFAULT_TIMEOUT,
            settings,
            spread_by: None,
            has_collectives: true,
        }
    }

    /// Takes the rank, the size and a name that no other job has from the launcher's environment
    /// variables: torchrun's, else mpirun's (Open MPI or MPICH), else Slurm's.
    ///
    /// A job that spans several hosts needs a [`rendezvous`](Self::rendezvous) too.
    pub fn from_env() -> Result<Self> {
        env::read(&|name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
    }

    /// Meets at a socket file in this directory, for containers that share nothing else.
    ///
    /// Without it, the ranks must share a network namespace, and nothing is put in the file system.
    pub fn dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.settings.dir = Some(dir.into());
        self
    }

    /// Lets the ranks be on several hosts. They meet through `store`, and find out where they are.
    ///
    /// If all share a host, the group is an ordinary one. Otherwise collectives, and channels between
    /// hosts, run on the collective library of `device`, such as NCCL, with weaker promises:
    ///
    /// - A send ends only when it has been received, and all keys from one rank to another share one
    ///   order. See [`Error::OutOfTurn`].
    /// - Any deadline that passes ends the group and its channels between hosts.
    /// - A death shows as [`Error::Unreachable`] if the library notices it, and else as a timeout.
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
        self.settings.rendezvous = Some((Store::new(store), device.clone()));
        self
    }

    /// Takes that route wherever the ranks are, or fails. All ranks must ask for the same.
    pub fn route(mut self, route: Route) -> Self {
        self.settings.route = Some(route);
        self
    }

    /// How long each call may take. The default is five minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How long to wait for the other ranks to come. The default is five minutes.
    pub fn join_timeout(mut self, timeout: Duration) -> Self {
        self.join_timeout = timeout;
        self
    }

    /// Whether large calls may read the peers' private memory, which saves a copy. It is on by
    /// default, and is used only if it is on and allowed for every rank.
    ///
    /// Turn it off under a seccomp filter that kills on `process_vm_readv`. One that only refuses
    /// the call is noticed.
    pub fn single_copy(mut self, enabled: bool) -> Self {
        self.settings.single_copy = enabled;
        self
    }

    /// Whether collectives and channels may read the peers' device memory. It is on by default, and
    /// is used only if it is on for all ranks that take part and a test pattern crosses between them.
    ///
    /// `MEMLANE_DEVICE_IPC=0` turns it off whatever this says.
    pub fn device_ipc(mut self, enabled: bool) -> Self {
        self.settings.device_ipc = enabled;
        self
    }

    pub(crate) fn for_channel_as(self, rank: usize) -> Self {
        Self { rank, has_collectives: false, ..self }
    }

    pub(crate) fn like(self, settings: &Settings) -> Self {
        Self { settings: settings.clone(), ..self }
    }

    /// Waits until all ranks have come, in any order.
    ///
    /// # Errors
    ///
    /// [`Error::Timeout`] names the ranks that didn't come, and [`Error::Died`] one that died
    /// meanwhile. [`Error::RankTaken`], [`Error::SizeMismatch`] and [`Error::NotOurs`] mean that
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

    pub(crate) fn join_unless(mut self, is_called_off: &dyn Fn() -> bool) -> Result<Group> {
        let Self { rank, size, .. } = self;
        require!((1..=MAX_RANKS).contains(&size), "a group has 1 to {MAX_RANKS} ranks, not {size}");
        require!(rank < size, "a group of {size} has no rank {rank}: ranks count from 0");
        self.settings.device_ipc &= device_ipc::is_allowed()?;
        if let Some(dir) = &mut self.settings.dir {
            // A split may come after a change of directory.
            *dir =
                path::absolute(&dir).map_err(failed(format_args!("use the directory {dir:?}")))?;
        }
        if let Some(rendezvous) = self.settings.rendezvous.clone() {
            return self.join_through(rendezvous, is_called_off);
        }
        let launcher = self.spread_by.unwrap_or_default();
        require!(
            self.spread_by.is_none(),
            "{launcher} has spread this job's {size} ranks over several hosts, so it needs a `rendezvous`"
        );
        require!(
            self.settings.route != Some(Route::Network),
            "the network route needs a `rendezvous`"
        );
        self.join_host(is_called_off)
    }

    fn join_host(self, is_called_off: &dyn Fn() -> bool) -> Result<Group> {
        let address = GroupAddress::new(&self.name, self.settings.dir.as_deref())?;
        let joining = Joining { builder: &self, address, started: Instant::now(), is_called_off };
        joining.run().map(|engine| Group::new(Box::new(engine), self.timeout))
    }
}

/// One rank on its way in.
struct Joining<'a> {
    builder: &'a GroupBuilder,
    address: GroupAddress,
    started: Instant,
    is_called_off: &'a dyn Fn() -> bool,
}

impl Joining<'_> {
    fn run(&self) -> Result<Engine> {
        /// The rank's holder may be an earlier try of the caller's, which is on its way out.
        const REFUSALS: u32 = 10;
        self.refuse_a_whole_group()?;
        let mut refusals = 0;
        let (mut engine, host) = loop {
            match self.address.enter()? {
                Some(Role::Host(listener)) => {
                    break (host::receive(self, listener)?, self.builder.rank);
                }
                // A host that hangs up was at the end of an earlier meeting.
                Some(Role::Guest(socket)) => match guest::ask(self, &socket) {
                    Ok(Some(admitted)) => break admitted,
                    Ok(None) => {}
                    Err(Error::RankTaken { .. })
                        if refusals < REFUSALS && self.check_time(Vec::new).is_ok() =>
                    {
                        refusals += 1;
                        thread::sleep(TICK);
                    }
                    Err(error) => return Err(error),
                },
                None => thread::sleep(Duration::from_millis(1)),
            }
            self.check_time(Vec::new)?;
        };
        let board = engine.member().board.clone();
        let sign = || Sign::put_up(&self.address.rank_sign(self.builder.size, self.builder.rank));
        let pause = || match self.check_time(Vec::new) {
            Ok(()) => Pause::Sleep(TICK),
            Err(Error::Timeout { .. }) => Pause::GiveUp,
            Err(_) => {
                board.publish(0, Cause::Left(byte(self.builder.rank)));
                Pause::Over
            }
        };
        let formed = engine.form(self.builder.join_timeout, pause, sign);
        formed.map_err(|error| guest::blame(&engine, host, error))?;
        Ok(engine)
    }

    /// A group that has formed has no host left to refuse a rank that comes twice.
    fn refuse_a_whole_group(&self) -> Result<()> {
        /// A killed process keeps its sign until its memory is freed, at some 8 GB a second.
        const GRACE: Duration = Duration::from_secs(2);
        let (size, started) = (self.builder.size, Instant::now());
        while (0..size).all(|rank| Sign::is_up(&self.address.rank_sign(size, rank))) {
            if started.elapsed() >= GRACE || self.check_time(Vec::new).is_err() {
                return Err(self.rank_taken());
            }
            thread::sleep(TICK);
        }
        Ok(())
    }

    fn check_time(&self, missing: impl FnOnce() -> Vec<usize>) -> Result<()> {
        if (self.is_called_off)() {
            Err(Error::Left { rank: self.builder.rank })
        } else if self.started.elapsed() >= self.builder.join_timeout {
            Err(Error::Timeout { missing: missing(), waited: self.builder.join_timeout })
        } else {
            Ok(())
        }
    }

    fn rank_taken(&self) -> Error {
        Error::RankTaken { name: self.builder.name.clone(), rank: self.builder.rank }
    }
}
