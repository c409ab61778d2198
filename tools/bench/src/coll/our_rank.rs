//! One rank of our side: a process that obeys the driver's orders.

use local_coll::{DType, Error, Group, GroupBuffer, Op, Receiver, Sender, TensorSpec};
use memmap2::MmapMut;

use super::{
    cores::Placement,
    data::{Data, floats},
    job::{self, TIMEOUT},
    our_calls::Calls,
    waiting::{BLOCK, OUTLIVE, milliseconds},
    work::{MOST_BYTES, Operation, Work},
};
use crate::Result;

/// Takes the socket's name, which is also the group's, the list of cores, and the rank.
pub(crate) fn serve(arguments: &[String]) -> Result {
    let [socket, cores, rank] = arguments else { return Err("a rank takes three words".into()) };
    obey(socket, &Placement::from_list(cores)?, rank.parse()?)
        .map_err(|error| format!("rank {rank}: {error}").into())
}

fn obey(socket: &str, placement: &Placement, rank: usize) -> Result {
    placement.confine(rank)?;
    let size = placement.ranks();
    let mut this = Rank {
        group: Group::builder(socket, rank, size).timeout(TIMEOUT).join_timeout(TIMEOUT).join()?,
        rank,
        size,
        data: Data::new(size),
        private: [MmapMut::map_anon(MOST_BYTES)?, MmapMut::map_anon(MOST_BYTES)?],
        shared: None,
        channels: None,
    };
    job::obey(socket, rank, env!("CARGO_PKG_VERSION"), |order| this.answer(order))
}

struct Rank {
    group: Group,
    rank: usize,
    size: usize,
    data: Data,
    /// The input and the output, mapped as MPI's are.
    private: [MmapMut; 2],
    shared: Option<[GroupBuffer<f32>; 2]>,
    channels: Option<(Sender, Receiver)>,
}

impl Rank {
    fn answer(&mut self, order: &str) -> Result<f64> {
        match order.split(' ').collect::<Vec<_>>()[..] {
            [OUTLIVE, victim] => self.outlive(victim.parse()?),
            [BLOCK] => {
                let before = milliseconds(libc::CLOCK_PROCESS_CPUTIME_ID);
                self.group.barrier()?;
                Ok(milliseconds(libc::CLOCK_PROCESS_CPUTIME_ID) - before)
            }
            [name, whole, in_place, lead_in, repeats] => {
                let operation = Operation::named(name).ok_or("an unknown operation")?;
                let mut calls =
                    self.calls(Work { operation, whole: whole.parse()? }, in_place == "1")?;
                calls
                    .sample(lead_in.parse()?, repeats.parse()?)
                    .map_err(|error| format!("{order}: {error}").into())
            }
            _ => Err(format!("an unknown order, {order:?}").into()),
        }
    }

    fn calls(&mut self, work: Work, in_place: bool) -> Result<Calls<'_>> {
        let Self { group, rank, size, data, private, shared, channels } = self;
        let mut trip = None;
        if work.operation == Operation::RoundTrip {
            let (key, peer) = (work.operation.name(), 1 - *rank);
            let ends = channels.insert((group.sender(key, peer)?, group.receiver(key, peer)?));
            trip = Some((&*ends, TensorSpec::new(DType::F32, &[work.whole])?));
        }
        let [input, output] = match (work.operation, shared) {
            (Operation::AllReduceShared, shared) => {
                let len = MOST_BYTES / size_of::<f32>();
                let pair = match shared.take() {
                    Some(pair) => pair,
                    None => [group.alloc::<f32>(len)?, group.alloc::<f32>(len)?],
                };
                shared.insert(pair).each_mut().map(|buffer| &mut buffer[..])
            }
            _ => private.each_mut().map(floats),
        };
        Ok(Calls { group, rank: *rank, size: *size, data, work, in_place, input, output, trip })
    }

    fn outlive(&mut self, victim: usize) -> Result<f64> {
        loop {
            match self.group.all_reduce(&mut [1.0_f32; 256], Op::Sum) {
                Ok(()) => {}
                Err(Error::Died { rank, .. }) if rank == victim => {
                    return Ok(milliseconds(libc::CLOCK_MONOTONIC));
                }
                Err(error) => return Err(format!("rank {victim} was killed, but: {error}").into()),
            }
        }
    }
}
