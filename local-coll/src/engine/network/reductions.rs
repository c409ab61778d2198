//! Reductions between hosts: the library's where it has them, and else ours, on the CPU.

use device_backend::{Address, DevicePtr, Operation};

use super::{super::device::Fold, Network, moves::Round};
use crate::{
    DType, DeviceError, Error, FallbackKind, Op, Result,
    call::{Call, Fingerprint, Kind},
    device::{Readable, Writable},
    kernels::Stores,
    span::{self, Source, Target},
    stats::Counters,
};

/// A reduction's regions. `len` is that of the result, which `output` lacks on a rank that gets none.
#[derive(Clone, Copy)]
struct Operands<'a> {
    call: Call,
    fold: Fold,
    input: Readable<'a>,
    output: Writable<'a>,
    len: usize,
}

impl<'a> Operands<'a> {
    /// What this rank adds to the result of rank `to`.
    fn share(self, to: usize) -> Readable<'a> {
        match self.call.kind {
            Kind::ReduceScatter => self.input.nth(to, self.len),
            Kind::Reduce => self.input.only_if(to == self.call.root),
            _ => self.input,
        }
    }

    fn operation(self, src: DevicePtr, dst: DevicePtr, len: usize) -> Operation {
        let (Fold { dtype, op, .. }, count) = (self.fold, self.call.element.count(len));
        match self.call.kind {
            Kind::ReduceScatter => Operation::ReduceScatter { src, dst, count, dtype, op },
            Kind::Reduce => Operation::Reduce { src, dst, count, dtype, op, root: self.call.root },
            _ => Operation::AllReduce { src, dst, count, dtype, op },
        }
    }
}

impl Network {
    pub(in crate::engine) fn reduce(
        &mut self,
        (call, fingerprint): (Call, Fingerprint),
        fold: Fold,
        (input, output): (Readable<'_>, Writable<'_>),
        counters: &Counters,
    ) -> Result<()> {
        let len = if call.kind == Kind::ReduceScatter { output.len() } else { input.len() };
        let operands = Operands { call, fold, input, output, len };
        self.step(fingerprint)?;
        // The library's minimum and maximum prefer any number to a NaN, which would hide an overflow.
        if matches!(fold.op, Op::Min | Op::Max)
            && matches!(fold.dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
        {
            self.reduce_on_cpu(operands)?;
            return self.step(fingerprint);
        }
        match self.reduce_in_library(operands) {
            // Its first launch has said so, to every rank.
            Err(Error::Device(error @ DeviceError::Unsupported { .. })) => {
                counters.fallbacks.note(FallbackKind::CpuReductions, error.to_string());
                self.reduce_on_cpu(operands)
            }
            reduced => reduced,
        }?;
        self.step(fingerprint)
    }

    fn reduce_in_library(&mut self, operands: Operands<'_>) -> Result<()> {
        let parts = if operands.call.kind == Kind::ReduceScatter { self.fabric.size } else { 1 };
        let (width, pieces) = match operands.call.is_on_device {
            true => (operands.len.max(1), 0),
            false if parts == 1 => (super::ROUND, 2),
            false => (self.part_len(), parts + 1),
        };
        for number in 0..operands.len.div_ceil(width) {
            let len = width.min(operands.len - number * width);
            let mut round = Round::new(&mut self.wire, pieces, len)?;
            let src = match operands.input.device_ptr() {
                Some(whole) => whole,
                None => {
                    let all = round.take(parts * len);
                    for (part, start) in all.clone().step_by(len).enumerate() {
                        round.fill(
                            start..start + len,
                            operands.input.nth(part, operands.len).nth(number, width),
                        )?;
                    }
                    round.wire.staged(&all)
                }
            };
            let output = operands.output.nth(number, width);
            // Only the root's is written.
            let dst = if output.len() == 0 { src } else { round.target(output) };
            // SAFETY: the regions outlive the call, and overlap only as the operation may in place.
            // The step has shown that the peers launch the same.
            unsafe { round.wire.run(&[operands.operation(src, dst, len)], self.deadline) }?;
            round.deliver()?;
        }
        Ok(())
    }

    /// Each rank that gets a result is sent all that goes into it.
    fn reduce_on_cpu(&mut self, operands: Operands<'_>) -> Result<()> {
        let (rank, size, width) = (self.fabric.rank, self.fabric.size, self.part_len());
        for number in 0..operands.len.div_ceil(width) {
            let mut round = Round::new(&mut self.wire, 2 * size, width.min(operands.len))?;
            let output = operands.output.nth(number, width);
            let arrivals: Vec<_> = (0..size).map(|_| round.take(output.len())).collect();
            let mut operations = Vec::new();
            for (peer, arrival) in arrivals.iter().enumerate() {
                let share = operands.share(peer).nth(number, width);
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
            span::fold(
                operands.fold.kernel,
                sources,
                [result].into_iter(),
                first.len(),
                Stores::Cached,
            );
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
