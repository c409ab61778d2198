//! Reductions between hosts: the library's where it has them, and else ours, on the CPU.

use device_backend::{Address, DevicePtr, Operation};

use super::{Collectives, moves::Round};
use crate::{
    DType, DeviceError, Error, FallbackKind, Op, Result,
    call::{self, Call, Kind},
    kernels::Stores,
    memory::{
        Memory,
        region::{Readable, Writable},
        span::{self, Source, Target},
    },
    stats::Counters,
};

type Reduction<'a> = call::Reduction<Readable<'a>, Writable<'a>>;

fn operation(work: Reduction<'_>, src: DevicePtr, dst: DevicePtr, len: usize) -> Operation {
    let (Call { kind, op, root, element, .. }, dtype) = (work.call, work.dtype);
    let count = element.count(len);
    match kind {
        Kind::ReduceScatter => Operation::ReduceScatter { src, dst, count, dtype, op },
        Kind::Reduce => Operation::Reduce { src, dst, count, dtype, op, root },
        _ => Operation::AllReduce { src, dst, count, dtype, op },
    }
}

impl Collectives {
    pub(super) fn reduce(&mut self, work: Reduction<'_>, counters: &Counters) -> Result<()> {
        self.step()?;
        // The library's minimum and maximum prefer any number to a NaN, which would hide an overflow.
        if matches!(work.call.op, Op::Min | Op::Max)
            && matches!(work.dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
        {
            self.reduce_on_cpu(work)?;
            return self.step();
        }
        match self.reduce_in_library(work) {
            // Its first launch has said so, to every rank.
            Err(Error::Device(error @ DeviceError::Unsupported { .. })) => {
                counters.fallbacks.note(FallbackKind::CpuReductions, error.to_string());
                self.reduce_on_cpu(work)
            }
            reduced => reduced,
        }?;
        self.step()
    }

    fn reduce_in_library(&mut self, work: Reduction<'_>) -> Result<()> {
        let parts = if work.call.kind == Kind::ReduceScatter { self.network.size } else { 1 };
        let (width, pieces) = match work.call.is_on_device {
            true => (work.call.bytes.max(1), 0),
            false if parts == 1 => (super::ROUND, 2),
            false => (self.part_len(), parts + 1),
        };
        for number in 0..work.call.bytes.div_ceil(width) {
            let len = width.min(work.call.bytes - number * width);
            let mut round = Round::new(&mut self.wire, pieces, len)?;
            let src = match work.input.device_ptr() {
                Some(whole) => whole,
                None => {
                    let all = round.take(parts * len);
                    for (part, start) in all.clone().step_by(len).enumerate() {
                        round.fill(
                            start..start + len,
                            work.input.nth(part, work.call.bytes).nth(number, width),
                        )?;
                    }
                    round.wire.staged(&all)
                }
            };
            let output = work.output.nth(number, width);
            // Only the root's is written.
            let dst = if output.len() == 0 { src } else { round.target(output) };
            // SAFETY: the regions outlive the call, and overlap only as the operation may in place.
            // The step has shown that the peers launch the same.
            unsafe { round.wire.run(&[operation(work, src, dst, len)], self.deadline) }?;
            round.deliver()?;
        }
        Ok(())
    }

    /// Each rank that gets a result is sent all that goes into it.
    fn reduce_on_cpu(&mut self, work: Reduction<'_>) -> Result<()> {
        let (rank, size, width) = (self.network.rank, self.network.size, self.part_len());
        for number in 0..work.call.bytes.div_ceil(width) {
            let mut round = Round::new(&mut self.wire, 2 * size, width.min(work.call.bytes))?;
            let output = work.output.nth(number, width);
            let arrivals: Vec<_> = (0..size).map(|_| round.take(output.len())).collect();
            let mut operations = Vec::new();
            for (peer, arrival) in arrivals.iter().enumerate() {
                let share = work.share(peer).nth(number, width);
                if peer == rank {
                    round.fill(arrival.clone(), share)?;
                    continue;
                }
                let (src, dst) = (round.source(share)?, round.wire.staged(arrival));
                operations.push(Operation::Send { src, len: share.len(), peer });
                operations.push(Operation::Recv { dst, len: arrival.len(), peer });
            }
            // SAFETY: it writes only staging, and the step has shown that the peers match.
            unsafe { round.wire.run(&operations, self.deadline) }?;

            let (first, all) = (arrivals[0].clone(), 0..arrivals[size - 1].end);
            round.wire.download(all)?;
            let staging = Target::new(round.wire.host());
            let sources = arrivals.iter().map(|it| staging.part(it.start, it.len()).source());
            let result = staging.part(first.start, first.len());
            span::fold(work.kernel, sources, [result].into_iter(), first.len(), Stores::Cached);
            match output.device_ptr() {
                None => output.span().fill(Source::new(&round.wire.host()[first]), Stores::Cached),
                Some(ptr) => {
                    let from = Address::Device(round.wire.upload(first)?);
                    // SAFETY: the region outlives the round.
                    unsafe { round.wire.copy(ptr, from, output.len()) }?;
                }
            }
            round.deliver()?;
        }
        Ok(())
    }
}
