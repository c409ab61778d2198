//! Moves between hosts. Device memory goes from where it lies. Host memory, and what a call would
//! overwrite before it is sent, goes through the wire's staging in rounds.

use std::ops::Range;

use device_backend::{Address, DevicePtr, Operation};

use super::{ALIGNMENT, Collectives, ROUND};
use crate::{
    Result,
    call::{self, Call, Kind},
    kernels::Stores,
    memory::{
        Memory,
        region::{Readable, Writable},
        span::{Source, Target},
    },
    transport::network::Wire,
};

type Move<'p, 'a> = call::Move<'p, Readable<'a>, Writable<'a>>;

/// One launch's use of the staging, which has room for all that it is asked for.
pub(super) struct Round<'a, 'w> {
    pub(super) wire: &'w mut Wire,
    used: usize,
    /// The host memory that gets what has arrived in a range of the staging.
    deliveries: Vec<(Writable<'a>, Range<usize>)>,
}

impl<'a, 'w> Round<'a, 'w> {
    /// With room for `pieces` of up to `len` bytes.
    pub(super) fn new(wire: &'w mut Wire, pieces: usize, len: usize) -> Result<Self> {
        wire.reserve(pieces * len.next_multiple_of(ALIGNMENT))?;
        Ok(Self { wire, used: 0, deliveries: Vec::new() })
    }

    pub(super) fn take(&mut self, len: usize) -> Range<usize> {
        let start = self.used;
        self.used += len.next_multiple_of(ALIGNMENT);
        start..start + len
    }

    /// Where the library can read `region`.
    pub(super) fn source(&mut self, region: Readable<'a>) -> Result<DevicePtr> {
        if let Some(ptr) = region.device_ptr() {
            return Ok(ptr);
        }
        let range = self.take(region.len());
        self.fill(range, region)
    }

    /// Stages `region` in a range that is as long.
    pub(super) fn fill(&mut self, range: Range<usize>, region: Readable<'a>) -> Result<DevicePtr> {
        if region.device_ptr().is_some() {
            let ptr = self.wire.staged(&range);
            // SAFETY: the region outlives the wait in `drop`.
            return unsafe { self.wire.copy(ptr, region.start(), region.len()) }.map(|()| ptr);
        }
        Target::new(&mut self.wire.host()[range.clone()]).fill(region.span(), Stores::Cached);
        self.wire.upload(range)
    }

    /// Where the library can write what `region` is to get.
    pub(super) fn target(&mut self, region: Writable<'a>) -> DevicePtr {
        region.device_ptr().unwrap_or_else(|| {
            let range = self.take(region.len());
            self.deliveries.push((region, range.clone()));
            self.wire.staged(&range)
        })
    }

    pub(super) fn deliver(mut self) -> Result<()> {
        for (region, range) in std::mem::take(&mut self.deliveries) {
            region.span().fill(Source::new(self.wire.download(range)?), Stores::Cached);
        }
        self.wire.drain()
    }
}

impl Drop for Round<'_, '_> {
    fn drop(&mut self) {
        // If the call has an error already, even a wait that fails outlasts the work.
        let _ = self.wire.drain();
    }
}

impl Collectives {
    pub(super) fn carry(&mut self, plan: &Move<'_, '_>) -> Result<()> {
        let (call, swaps) = (plan.call, plan.swaps());
        let stages = swaps || !call.is_on_device;
        let in_rounds = self.step_with(stages)?;
        let width = match call.kind {
            _ if !in_rounds => plan.longest.max(1),
            Kind::Broadcast => ROUND,
            _ => self.part_len(),
        };
        for number in 0..plan.longest.div_ceil(width) {
            let pieces = match call.kind {
                _ if !stages => 0,
                Kind::Broadcast => 1,
                _ => 2 * self.network.size,
            };
            let mut round = Round::new(&mut self.wire, pieces, width.min(plan.longest))?;
            let part = Part { plan, number, width, place: (self.network.rank, self.network.size) };
            let operations = part.operations(&mut round)?;
            // SAFETY: the regions outlive the call, and overlap only as a collective may in place.
            // The step has shown that the peers launch the same, in rounds as wide.
            unsafe { round.wire.run(&operations, self.deadline) }?;
            round.deliver()?;
        }
        self.step()
    }
}

/// One round of a move.
struct Part<'p, 'a> {
    plan: &'p Move<'p, 'a>,
    number: usize,
    width: usize,

    /// The rank and the size.
    place: (usize, usize),
}

impl<'a> Part<'_, 'a> {
    fn outgoing(&self, to: usize) -> Readable<'a> {
        self.plan.outgoing(to).nth(self.number, self.width)
    }

    fn incoming(&self, from: usize) -> Writable<'a> {
        self.plan.incoming(from).nth(self.number, self.width)
    }

    fn operations(&self, round: &mut Round<'a, '_>) -> Result<Vec<Operation>> {
        let (Call { kind, root, is_on_device, .. }, (rank, size)) = (self.plan.call, self.place);
        if kind == Kind::AllGather && is_on_device {
            // In one round, so its parts lie side by side.
            let (src, dst) = (round.source(self.outgoing(rank))?, round.target(self.incoming(0)));
            return Ok(vec![Operation::AllGather { src, dst, len: self.outgoing(rank).len() }]);
        }
        self.keep_own(round.wire)?;
        match kind {
            Kind::Broadcast => Ok(vec![self.broadcast(round, root)?]),
            Kind::AllGather | Kind::AllGatherUneven => {
                (0..size).map(|root| self.broadcast(round, root)).collect()
            }
            _ => {
                let mut operations = Vec::new();
                for peer in (0..size).filter(|&peer| peer != rank) {
                    let sent = self.outgoing(peer);
                    let src = match self.plan.swaps() {
                        true => {
                            let range = round.take(sent.len());
                            round.fill(range, sent)?
                        }
                        false => round.source(sent)?,
                    };
                    let received = self.incoming(peer);
                    operations.push(Operation::Send { src, len: sent.len(), peer });
                    operations.push(Operation::Recv {
                        dst: round.target(received),
                        len: received.len(),
                        peer,
                    });
                }
                Ok(operations)
            }
        }
    }

    fn broadcast(&self, round: &mut Round<'a, '_>, root: usize) -> Result<Operation> {
        let (ptr, len) = match root == self.place.0 {
            true => (round.source(self.outgoing(root))?, self.outgoing(root).len()),
            false => (round.target(self.incoming(root)), self.incoming(root).len()),
        };
        // In place at the root, where the library writes nothing.
        Ok(Operation::Broadcast { src: ptr, dst: ptr, len, root })
    }

    /// Copies what this rank gives itself.
    fn keep_own(&self, wire: &Wire) -> Result<()> {
        let (to, from) = (self.incoming(self.place.0), self.outgoing(self.place.0));
        match to.start() {
            // SAFETY: the regions outlive the round, and are the same or of two buffers.
            Address::Device(ptr) => unsafe {
                wire.copy(ptr, from.start(), to.len().min(from.len()))
            },
            Address::Host(_) => {
                to.span().fill(from.span(), Stores::Cached);
                Ok(())
            }
        }
    }
}
