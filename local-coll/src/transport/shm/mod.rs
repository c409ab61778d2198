//! The collectives on host memory, between the ranks of one host.

pub(crate) mod control;
pub(crate) mod heap;
mod link;
mod member;
mod moves;
mod offers;
mod reductions;
mod remote;
mod staging;
mod strips;
pub(crate) mod tuning;

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

pub(crate) use link::{Link, Tray};
pub(crate) use member::{HostMember, HostSettings};

use crate::{
    Result,
    call::Plan,
    memory::span::{Source, Target},
    threads::{Cores, Team, ThreadSettings},
};
use control::{Pace, Pause, Protocol};
use heap::Windows;
use offers::Offer;
use remote::Remote;

/// One rank's state for collectives. Everything is allocated here once, so that a call allocates nothing.
#[derive(Debug)]
pub(crate) struct Shm {
    pub(crate) link: Link,
    windows: Windows,
    remote: Remote,
    team: Team,
    whole_until: usize,
    /// The root of the last broadcast.
    last_root: usize,
    /// Each peer's offer in the current call.
    offers: Vec<Offer>,
}

impl Shm {
    /// Registers this rank in the group's shared memory.
    pub(crate) fn new(member: Arc<HostMember>, threads: &ThreadSettings) -> Result<Self> {
        let size = member.control.size();
        member
            .control
            .record(member.rank)
            .cores
            .set(&Cores::of_this_thread(&threads.bound_cores()));
        member.control.bring_staging_near();
        Ok(Self {
            windows: Windows::new(&member.heap, size),
            remote: Remote::new(&member),
            team: Team::default(),
            whole_until: tuning::whole_until(size),
            last_root: 0,
            offers: vec![Offer::NOTHING; size],
            link: Link::new(member)?,
        })
    }

    /// The group's first call. Waits for all ranks, divides the cores among them, and agrees on whether to
    /// use single-copy reads.
    ///
    /// `pause` returns how long to sleep, or that the wait should give up. `timeout` is only reported in the
    /// error. `all_came` is called once all ranks have arrived, before any of them can return.
    pub(crate) fn form(
        &mut self,
        threads: &ThreadSettings,
        timeout: Duration,
        pause: impl FnMut() -> Pause,
        all_came: impl FnOnce(),
    ) -> Result<()> {
        struct Sleepy<P>(P);

        impl<P: FnMut() -> Pause> Pace for Sleepy<P> {
            fn spin(&mut self, _: impl FnMut() -> bool) -> bool {
                false
            }

            fn pause(&mut self) -> Pause {
                self.0()
            }
        }

        let (link, mut pace) = (&mut self.link, Sleepy(pause));
        link.patience.begin_call(timeout);
        link.step_at(&mut pace)?;
        all_came();
        self.remote.probe(link);
        link.step_at(&mut pace)?;
        self.remote.agree(link);
        let records = (0..link.size()).map(|it| link.control.record(it));
        let processes = Vec::from_iter(
            records.clone().map(|it| (it.pid.load(Relaxed), it.namespace.load(Relaxed))),
        );
        let in_process = processes.iter().filter(|&&it| it == processes[link.rank]).count();
        let cores = Vec::from_iter(records.map(|it| it.cores.get()));
        self.team = Team::new(threads, &cores, link.rank, in_process);
        link.member.counters.threads.get_or_init(|| self.team.most());
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn run<'a>(&mut self, plan: Plan<'_, Source<'a>, Target<'a>>) -> Result<()> {
        match plan {
            Plan::Move(work) => self.carry(work),
            Plan::Reduction(work) => self.combine(work),
        }
    }
}
