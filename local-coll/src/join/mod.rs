//! How ranks find each other.
//!
//! The first rank to come *hosts* the meeting: it listens on a Unix socket, makes the group's
//! memory, and hands its descriptors to each *guest*. From then on they are equals, and the socket
//! is closed as soon as the last has come, so that the name is free for the next group.

mod address;

mod env;
mod guest;
mod host;
mod hosts;
mod message;
mod sign;
mod socket;

use std::{
    path, thread,
    time::{Duration, Instant},
};

use sign::Sign;

use crate::{
    DEFAULT_TIMEOUT, Error, MAX_RANKS, Result, Route,
    engine::Engine,
    error::{failed, require},
    settings::Settings,
    transport::{
        device::ipc,
        shm::control::{Cause, Pause, Protocol, byte},
    },
};
use address::{GroupAddress, Role};

/// How often a joining rank polls for events that don't wake it.
const TICK: Duration = Duration::from_millis(10);

/// The settings with which a rank joins a group.
#[derive(Debug, Clone)]
pub(crate) struct Request {
    name: String,
    pub(crate) rank: usize,
    size: usize,
    pub(crate) join_timeout: Duration,
    pub(crate) settings: Settings,
    /// The launcher, if that has put the ranks on several hosts.
    spread_by: Option<&'static str>,
    /// False for the group of a standalone channel, which needs no communicator for collectives.
    pub(crate) has_collectives: bool,
}

impl Request {
    pub(crate) fn new(name: String, rank: usize, size: usize) -> Self {
        let (join_timeout, settings) = (DEFAULT_TIMEOUT, Settings::default());
        Self { name, rank, size, join_timeout, settings, spread_by: None, has_collectives: true }
    }

    pub(crate) fn from_env() -> Result<Self> {
        env::read(&|name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
    }

    pub(crate) fn join_unless(mut self, is_called_off: &dyn Fn() -> bool) -> Result<Engine> {
        let Self { rank, size, .. } = self;
        require!((1..=MAX_RANKS).contains(&size), "a group has 1 to {MAX_RANKS} ranks, not {size}");
        require!(rank < size, "a group of {size} has no rank {rank}: ranks count from 0");
        self.settings.host.device_ipc &= ipc::is_allowed()?;
        self.settings.threads.settle()?;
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

    fn join_host(self, is_called_off: &dyn Fn() -> bool) -> Result<Engine> {
        let address = GroupAddress::new(&self.name, self.settings.dir.as_deref())?;
        let joining = Joining { request: &self, address, started: Instant::now(), is_called_off };
        joining.run()
    }
}

/// The state of one rank while it joins.
struct Joining<'a> {
    request: &'a Request,
    address: GroupAddress,
    started: Instant,
    is_called_off: &'a dyn Fn() -> bool,
}

impl Joining<'_> {
    fn run(&self) -> Result<Engine> {
        /// How many times a taken rank is tried again. It may be held by the caller's own earlier
        /// attempt, which is about to end.
        const REFUSALS: u32 = 10;
        self.refuse_a_whole_group()?;
        let mut refusals = 0;
        let (mut engine, host) = loop {
            match self.address.enter()? {
                Some(Role::Host(listener)) => {
                    break (host::receive(self, listener)?, self.request.rank);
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
        let member = engine.member().host.clone();
        let sign = || {
            member
                .put_up(Sign::put_up(&self.address.rank_sign(self.request.size, self.request.rank)))
        };
        let pause = || match self.check_time(Vec::new) {
            Ok(()) => Pause::Sleep(TICK),
            Err(Error::Timeout { .. }) => Pause::GiveUp,
            Err(_) => {
                member.control.publish(0, Cause::Left(byte(self.request.rank)));
                Pause::Over
            }
        };
        let formed = engine.form(self.request.join_timeout, pause, sign);
        formed.map_err(|error| guest::blame(&engine, host, error))?;
        Ok(engine)
    }

    /// Refuses a rank that is taken in a complete group. Such a group has no listening socket left to
    /// refuse it.
    fn refuse_a_whole_group(&self) -> Result<()> {
        /// A killed process keeps its sign until its memory is freed, at some 8 GB a second.
        const GRACE: Duration = Duration::from_secs(2);
        let (size, started) = (self.request.size, Instant::now());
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
            Err(Error::Left { rank: self.request.rank })
        } else if self.started.elapsed() >= self.request.join_timeout {
            Err(Error::Timeout { missing: missing(), waited: self.request.join_timeout })
        } else {
            Ok(())
        }
    }

    fn rank_taken(&self) -> Error {
        Error::RankTaken { name: self.request.name.clone(), rank: self.request.rank }
    }
}
