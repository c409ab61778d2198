//! The algorithms, and the state that one call at a time works with.

mod calls;
mod device;
mod link;
mod moves;
mod network;
mod offers;
mod reductions;
mod remote;
mod staging;
pub(crate) mod tuning;
mod uneven;

use std::{sync::Arc, time::Duration};

pub(crate) use calls::Slices;
pub(crate) use device::Counts;

use crate::{
    Error, Result,
    board::{Pace, Pause, Protocol},
    call::{Call, Kind},
    device::Regions,
    error::require,
    heap::Windows,
    join::Sign,
    member::Member,
    network::{Deadline, Fabric},
};
use device::DeviceState;
use link::Link;
use network::Network;
use offers::Offer;
use remote::Remote;

use uneven::Piece;

/// All that a call needs is made here once, so that it allocates nothing.
#[derive(Debug)]
pub(crate) struct Engine {
    link: Link,
    /// In the whole group. On the network route, the link is to this host's own.
    rank: usize,
    size: usize,
    network: Option<Box<Network>>,
    windows: Windows,
    remote: Remote,
    whole_until: usize,
    /// Of the last broadcast.
    last_root: usize,
    /// Each peer's, in the current call.
    offers: Vec<Offer>,
    pieces: Vec<Piece>,
    /// From the first call on device memory.
    device: Option<DeviceState>,
}

impl Engine {
    /// Enters the rank on the board.
    pub(crate) fn new(member: Member) -> Result<Self> {
        let size = member.board.size();
        Ok(Self {
            rank: member.rank,
            size,
            network: None,
            windows: Windows::new(&member.heap, size),
            remote: Remote::new(&member),
            whole_until: tuning::whole_until(size),
            last_root: 0,
            offers: vec![Offer::NOTHING; size],
            pieces: vec![Piece::default(); size],
            device: None,
            link: Link::new(member)?,
        })
    }

    #[inline]
    pub(crate) fn member(&self) -> &Arc<Member> {
        &self.link.member
    }

    /// The first call: waits for all ranks, and agrees with them on single-copy reads.
    ///
    /// `pause` says how long to sleep, or to give up. `timeout` is only for the error.
    pub(crate) fn form(
        &mut self,
        timeout: Duration,
        pause: impl FnMut() -> Pause,
        sign: impl FnOnce() -> Option<Sign>,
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

        let mut pace = Sleepy(pause);
        self.link.patience.begin_call(timeout);
        let formed = self.link.step_at(&mut pace).and_then(|()| {
            self.member().put_up(sign());
            self.remote.probe(&self.link);
            self.link.step_at(&mut pace)
        });
        formed.map(|()| _ = self.remote.agree(&self.link)).map_err(|error| self.fail(error))
    }

    /// Makes this host's group part of one on the network. With a deadline, it connects the
    /// collectives by then.
    pub(crate) fn spread(&mut self, fabric: Arc<Fabric>, deadline: Option<Deadline>) -> Result<()> {
        let network = deadline.map(|deadline| Network::connect(&fabric, deadline)).transpose()?;
        (self.rank, self.size, self.network) = (fabric.rank, fabric.size, network.map(Box::new));
        self.pieces.resize(self.size, Piece::default());
        let _ = self.member().fabric.set(fabric);
        Ok(())
    }

    /// Makes a call on slices, with `on_one_host` unless the group is on the network.
    #[inline(always)]
    pub(crate) fn on_host<'a>(
        &mut self,
        call: Call,
        slices: Slices<'a>,
        counts: Counts<'_>,
        on_one_host: impl FnOnce(&mut Self, Call, Slices<'a>) -> Result<()>,
    ) -> Result<()> {
        match self.network {
            None => on_one_host(self, call, slices),
            Some(_) => {
                std::hint::cold_path();
                let Slices { input, output, is_in_place } = slices;
                self.on_regions(call, None, Regions::of_host(input, output, is_in_place), counts)
            }
        }
    }

    /// Makes a call. Its failure ends the group.
    #[inline(always)]
    pub(crate) fn run<R>(
        &mut self,
        timeout: Duration,
        call: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        self.member().check()?;
        self.allow(timeout);
        let result = call(self).map_err(|error| self.fail(error))?;
        self.member().counters.calls.add_one();
        Ok(result)
    }

    #[inline]
    pub(crate) fn barrier(&mut self) -> Result<()> {
        self.meet(Kind::Barrier)
    }

    #[inline]
    pub(crate) fn meet(&mut self, kind: Kind) -> Result<()> {
        self.link.begin(Call::plain(kind));
        self.step()
    }

    #[inline]
    fn step(&mut self) -> Result<()> {
        match &mut self.network {
            None => self.link.step(),
            Some(network) => network.step(self.link.call),
        }
    }

    /// Gives the rest of the call that long.
    #[inline(always)]
    pub(crate) fn allow(&mut self, timeout: Duration) {
        self.link.patience.begin_call(timeout);
        if let Some(network) = &mut self.network {
            network.deadline = Deadline::after(timeout);
        }
    }

    pub(crate) fn idle(&mut self, leader: usize) -> Result<()> {
        self.member().check()?;
        let mut idle = || {
            let size = self.size;
            require!(leader < size, "idle: a group of {size} has no rank {leader}");
            match &mut self.network {
                _ if leader == self.rank => Ok(()),
                None => self.link.idle(leader),
                Some(network) => network.idle(leader),
            }
        };
        idle().map_err(|error| self.fail(error))
    }

    /// Fails if a rank is known to have failed or gone. The call must have a step ahead of it.
    pub(crate) fn check_peers(&self) -> Result<()> {
        self.member().fabric.get().map_or_else(|| self.link.check_trouble(), |it| it.check())
    }

    pub(crate) fn missing(&self) -> Vec<usize> {
        self.link.missing()
    }

    /// Ends the group, and tells the peers why.
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        let Some(network) = &self.network else { return self.link.fail(error) };
        // The rank's own mistake says more than what it made the peers do.
        let first = network.fail(error.clone());
        let error =
            if matches!(error, Error::Invalid(_) | Error::Mismatch { .. }) { error } else { first };
        self.member().end(&error);
        error
    }
}

impl Drop for Engine {
    /// A peer that still reads a dead rank's buffers is in a call that this rank has failed.
    fn drop(&mut self) {
        let Member { board, heap, .. } = &**self.member();
        if !board.is_inherited() {
            self.member().put_up(None);
            self.link.leave();
            self.link
                .peers()
                .filter(|&rank| board.has_died(rank))
                .for_each(|rank| heap.discard_share(rank));
        } else {
            // Its channels' threads and communicators are the parent's.
            std::mem::forget(self.network.as_ref().map(|_| self.member().clone()));
        }
    }
}
