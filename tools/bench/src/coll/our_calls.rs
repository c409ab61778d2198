//! Times and checks our calls, step for step as `mpi_rank.c` does MPI's.

use std::{ops::Range, time::Instant};

use local_coll::{Group, Op, Receiver, Sender, TensorSpec};

use super::{
    data::{Data, expect},
    work::{BATCH, LARGE, LINE, Operation, RING, Work},
};
use crate::Result;

/// One rank's share of one order.
pub(super) struct Calls<'a> {
    pub(super) group: &'a mut Group,
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) data: &'a mut Data,
    pub(super) work: Work,
    pub(super) in_place: bool,
    pub(super) input: &'a mut [f32],
    pub(super) output: &'a mut [f32],
    /// For a round trip: the channels to and from the other rank, and what they carry.
    pub(super) trip: Option<(&'a (Sender, Receiver), TensorSpec)>,
}

impl Calls<'_> {
    /// A call's mean, in microseconds.
    pub(super) fn sample(&mut self, lead_in: usize, repeats: usize) -> Result<f64> {
        let mut total = 0.0;
        for repeat in 0..lead_in + repeats {
            let time = if self.work.bytes() < LARGE { self.batch()? } else { self.checked_call()? };
            if repeat >= lead_in {
                total += time;
            }
        }
        self.group.barrier()?;
        Ok(total * 1e6 / repeats as f64)
    }

    fn checked_call(&mut self) -> Result<f64> {
        let (root, part) = (self.data.next_turn() % self.size, self.part());
        self.write_input(0);
        self.group.barrier()?;
        let start = Instant::now();
        self.call(0, part, root)?;
        let time = start.elapsed();
        self.read_result(root)?;
        Ok(time.as_secs_f64())
    }

    /// Calls in place feed on each other's results, so it is one more call that is checked.
    fn batch(&mut self) -> Result<f64> {
        let (stride, part, mut root) = (self.work.whole.next_multiple_of(LINE), self.part(), 0);
        (0..RING).for_each(|buffer| self.write_input(buffer * stride));
        self.group.barrier()?;
        let start = Instant::now();
        for call in 0..BATCH {
            self.call(call % RING * stride, part, root)?;
            root = if root + 1 == self.size { 0 } else { root + 1 };
        }
        let time = start.elapsed();
        if self.input[..RING * stride].iter().any(|&value| value != 0.0 && !value.is_normal()) {
            return Err("a sum left the normal range".into());
        }
        self.checked_call()?;
        Ok(time.as_secs_f64() / BATCH as f64)
    }

    #[inline]
    fn call(&mut self, at: usize, part: usize, root: usize) -> Result {
        use Operation::*;
        let (group, whole) = (&mut *self.group, at..at + self.work.whole);
        let (input, output) = (&mut self.input[whole.clone()], &mut self.output[whole]);
        Ok(match (self.work.operation, self.in_place) {
            (Barrier, _) => group.barrier(),
            (Broadcast, _) => group.broadcast(input, root),
            (AllReduce | AllReduceShared, true) => group.all_reduce(input, Op::Sum),
            (AllReduce | AllReduceShared, false) => group.all_reduce_into(input, output, Op::Sum),
            (AllGather, true) => group.all_gather(input),
            (AllGather, false) => group.all_gather_into(&input[..part], output),
            (ReduceScatter, true) => group.reduce_scatter(input, Op::Sum),
            (ReduceScatter, false) => {
                group.reduce_scatter_into(input, &mut output[..part], Op::Sum)
            }
            (AllToAll, true) => group.all_to_all(input),
            (AllToAll, false) => group.all_to_all_into(input, output),
            (DeviceAllReduce, _) => return Err("this job has no device memory".into()),
            (RoundTrip, _) => {
                let ((sender, receiver), spec) = self.trip.as_ref().ok_or("no channel is open")?;
                if self.rank == 0 {
                    sender.send(spec, input)?;
                    receiver.recv_into(output).map(drop)
                } else {
                    receiver.recv_into(output)?;
                    sender.send(spec, input)
                }
            }
        }?)
    }

    fn write_input(&mut self, at: usize) {
        let is_part = self.work.operation == Operation::AllGather;
        let range = if is_part { self.own_part() } else { 0..self.work.whole };
        self.data.fill(self.rank, &mut self.input[at..][range]);
    }

    fn read_result(&self, root: usize) -> Result {
        let buffer: &[f32] = if self.in_place { self.input } else { self.output };
        let result = &buffer[..self.work.whole];
        let (data, own) = (&*self.data, self.rank * self.part());
        let expect_parts = |offset| {
            result.chunks(self.part()).enumerate().try_for_each(|(peer, part)| {
                let blame = |error| format!("in the part from rank {peer}, {error}").into();
                expect(part, data.input(peer, offset)).map_err(blame)
            })
        };
        match self.work.operation {
            Operation::Barrier => Ok(()),
            Operation::Broadcast => expect(result, data.input(root, 0)),
            Operation::AllReduce | Operation::AllReduceShared | Operation::DeviceAllReduce => {
                expect(result, data.sum(0))
            }
            Operation::ReduceScatter => expect(&result[self.own_part()], data.sum(own)),
            Operation::AllGather => expect_parts(0),
            Operation::AllToAll => expect_parts(own),
            Operation::RoundTrip => {
                expect(&self.output[..self.work.whole], data.input(1 - self.rank, 0))
            }
        }
    }

    fn part(&self) -> usize {
        self.work.whole / self.size
    }

    /// Where this rank's part lies in a buffer.
    fn own_part(&self) -> Range<usize> {
        let start = if self.in_place { self.rank * self.part() } else { 0 };
        start..start + self.part()
    }
}
