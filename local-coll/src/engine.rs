//! Runs one call at a time: has it checked, and gives it to the transport that serves it.

use std::{mem, sync::Arc, time::Duration};

use device_backend::Stream;

use crate::{
    Error, Result,
    call::{Call, Counts, Kind, Pieces, Plan, Steps},
    channel::ChannelSets,
    error::require,
    member::Member,
    memory::{Buffers, Memory, region::Regions, span::Slices},
    settings::Settings,
    transport::{
        device::OnDevices,
        network::{Collectives, Deadline, NetworkGroup},
        shm::{
            HostMember, Shm,
            control::{Control, Pause},
            heap::Heap,
        },
    },
};

#[derive(Debug)]
pub(crate) struct Engine {
    member: Arc<Member>,
    /// The rank and the size, in the whole group.
    place: (usize, usize),
    pieces: Pieces,
    /// Dropped before the other transports, which may take seconds to shut down, so that the host's
    /// ranks learn at once that this rank has left.
    shm: Shm,
    devices: OnDevices,
    /// It serves all calls, if the group is on the network.
    network: Option<Box<Collectives>>,
}

impl Engine {
    /// Enters the rank in the group's memory.
    pub(crate) fn new(control: Control, heap: Heap, settings: Settings) -> Result<Self> {
        let host = Arc::new(HostMember::new(control, heap, settings.host));
        let shm = Shm::new(host.clone(), &settings.threads)?;
        let channels = ChannelSets::new(host.clone(), shm.link.liveness());
        let member = Arc::new(Member { host, network: Default::default(), channels, settings });
        let (place, devices) = (member.place(), OnDevices::default());
        Ok(Self { member, place, pieces: Pieces::new(place), devices, network: None, shm })
    }

    #[inline]
    pub(crate) fn member(&self) -> &Arc<Member> {
        &self.member
    }

    /// As [`Shm::form`].
    pub(crate) fn form(
        &mut self,
        timeout: Duration,
        pause: impl FnMut() -> Pause,
        all_came: impl FnOnce(),
    ) -> Result<()> {
        let formed = self.shm.form(&self.member.settings.threads, timeout, pause, all_came);
        formed.map_err(|error| self.fail(error))
    }

    /// Makes this host's group part of one on the network. With a deadline, it connects the
    /// collectives by then.
    pub(crate) fn spread(
        &mut self,
        group: Arc<NetworkGroup>,
        deadline: Option<Deadline>,
    ) -> Result<()> {
        let network =
            deadline.map(|deadline| Collectives::connect(&group, deadline)).transpose()?;
        (self.place, self.network) = ((group.rank, group.size), network.map(Box::new));
        self.pieces = Pieces::new(self.place);
        let _ = self.member.network.set(group);
        Ok(())
    }

    /// Makes a call. Its failure ends the group.
    #[inline(always)]
    pub(crate) fn run<R>(
        &mut self,
        timeout: Duration,
        call: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        self.shm.link.member.check()?;
        self.allow(timeout);
        let result = call(self).map_err(|error| self.fail(error))?;
        self.shm.link.member.counters.calls.add_one();
        Ok(result)
    }

    #[inline(always)]
    pub(crate) fn on_host(
        &mut self,
        call: Call,
        slices: Slices<'_>,
        counts: Counts<'_>,
    ) -> Result<()> {
        if self.network.is_some() {
            std::hint::cold_path();
            return self.on_regions(call, None, Regions::of_host(slices), counts);
        }
        let plan = plan(self.place, &mut self.pieces, call, slices, counts, &mut self.shm.link)?;
        self.shm.run(plan)
    }

    /// Runs a call on device memory, or on host memory over the network. Host memory has no `stream`.
    pub(crate) fn on_regions(
        &mut self,
        call: Call,
        stream: Option<&Stream>,
        regions: Regions<'_>,
        counts: Counts<'_>,
    ) -> Result<()> {
        let Self { place, pieces, shm: Shm { link, .. }, .. } = self;
        match &mut self.network {
            Some(network) => {
                let plan = plan(*place, pieces, call, regions, counts, &mut **network)?;
                network.run(plan, stream, &link.member.counters)
            }
            None => {
                let stream = stream.expect("host memory has algorithms of its own on one host");
                let plan = plan(*place, pieces, call, regions, counts, link)?;
                self.devices.run(plan, stream, link)
            }
        }?;
        if call.is_on_device {
            self.member.host.counters.device_calls.add_one();
        }
        Ok(())
    }

    /// Waits until all ranks are in a call of that kind, and with a `stream` for its work first.
    #[inline]
    pub(crate) fn meet(&mut self, kind: Kind, stream: Option<&Stream>) -> Result<()> {
        let (call, link) =
            (Call { is_on_device: stream.is_some(), ..Call::plain(kind) }, &mut self.shm.link);
        match &mut self.network {
            None => {
                link.begin(call);
                stream.map_or(Ok(()), |stream| link.wait_for(stream))?;
                link.step()
            }
            Some(network) => {
                network.begin(call);
                network.wait_for(stream)?;
                network.step()
            }
        }
    }

    /// Sets the timeout for the rest of the call.
    #[inline(always)]
    pub(crate) fn allow(&mut self, timeout: Duration) {
        self.shm.link.patience.begin_call(timeout);
        if let Some(network) = &mut self.network {
            network.allow(timeout, self.member.host.counters.calls.get());
        }
    }

    pub(crate) fn idle(&mut self, leader: usize) -> Result<()> {
        self.member.host.check()?;
        let mut idle = || {
            let (rank, size) = self.place;
            require!(leader < size, "idle: a group of {size} has no rank {leader}");
            match &mut self.network {
                _ if leader == rank => Ok(()),
                None => self.shm.link.idle(leader),
                Some(network) => network.idle(leader),
            }
        };
        idle().map_err(|error| self.fail(error))
    }

    /// Fails if a rank is known to have failed or gone. The call must have a step ahead of it.
    pub(crate) fn check_peers(&self) -> Result<()> {
        self.member.network.get().map_or_else(|| self.shm.link.check_trouble(), |it| it.check())
    }

    pub(crate) fn missing(&self) -> Vec<usize> {
        self.shm.link.missing()
    }

    /// Ends the group, and tells the peers why.
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        let Some(network) = &self.network else { return self.shm.link.fail(error) };
        // This rank's own error is more useful than the failure that it caused in its peers.
        let first = network.fail(error.clone());
        let error =
            if matches!(error, Error::Invalid(_) | Error::Mismatch { .. }) { error } else { first };
        self.member.host.end(&error);
        error
    }
}

/// Checks a call's arguments, and begins it on `transport`.
#[inline(always)]
fn plan<'p, I: Memory, O: Memory>(
    place: (usize, usize),
    pieces: &'p mut Pieces,
    call: Call,
    buffers: Buffers<I, O>,
    counts: Counts<'_>,
    transport: &mut impl Steps,
) -> Result<Plan<'p, I, O>> {
    if matches!(call.kind, Kind::AllGatherUneven | Kind::AllToAllUneven) {
        transport.begin(call);
        return pieces.agree(call, buffers, counts, transport);
    }
    let plan = Plan::even(call, place, buffers)?;
    transport.begin(plan.call());
    Ok(plan)
}

impl Drop for Engine {
    /// A peer that still reads a dead rank's buffers is in a call that this rank has failed.
    fn drop(&mut self) {
        let (host, link) = (&self.member.host, &self.shm.link);
        if host.is_inherited() {
            // Its channels' threads and communicators are the parent's.
            if self.member.network.get().is_some() || self.member.channels.may_have_any() {
                mem::forget(self.member.clone());
            }
            return;
        }
        host.take_sign_down();
        self.member.channels.close();
        link.leave();
        let dead = link.peers().filter(|&rank| host.control.has_died(rank));
        dead.for_each(|rank| host.heap.discard_share(rank));
    }
}
