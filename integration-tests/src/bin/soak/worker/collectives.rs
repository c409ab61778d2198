//! A random collective, on data from which every rank can work out the result.

use bytemuck::{cast_slice, pod_collect_to_vec};
use device_backend::{Stream, testing::pattern};
use fastrand::Rng;
use local_coll::{DType, Group, Op};

use super::{
    blocks::Blocks,
    contents::{download, random_len, verify},
};
use crate::{Result, work::Work};

#[derive(Debug, Clone, Copy)]
enum Kind {
    AllReduce,
    AllGather,
    AllToAll,
    Broadcast { root: usize },
}

/// A call in place, on `part` words for each rank.
#[derive(Debug)]
struct Case {
    kind: Kind,
    part: usize,
    size: usize,
    seed: u64,
}

impl Case {
    fn random(size: usize, agreed: &mut Rng) -> Self {
        let broadcast = Kind::Broadcast { root: agreed.usize(..size) };
        let kind = [Kind::AllReduce, Kind::AllGather, Kind::AllToAll, broadcast][agreed.usize(..4)];
        Self { kind, part: random_len(3 << 18, agreed).div_ceil(size), size, seed: agreed.u64(..) }
    }

    fn input(&self, rank: usize) -> Vec<u32> {
        pod_collect_to_vec(&pattern(4 * self.part * self.size, self.seed ^ rank as u64))
    }

    fn verify(&self, rank: usize, found: &[u8]) -> Result {
        let part = |of, number| self.input(of)[number * self.part..][..self.part].to_vec();
        let expected: Vec<_> = match self.kind {
            Kind::AllReduce => (1..self.size).fold(self.input(0), |sums, other| {
                sums.iter().zip(self.input(other)).map(|(sum, it)| sum.wrapping_add(it)).collect()
            }),
            Kind::AllGather => (0..self.size).flat_map(|other| part(other, other)).collect(),
            Kind::AllToAll => (0..self.size).flat_map(|other| part(other, rank)).collect(),
            Kind::Broadcast { root } => self.input(root),
        };
        verify(&format!("{self:?}"), found, cast_slice(&expected))
    }
}

pub(super) fn on_host(group: &mut Group, agreed: &mut Rng) -> Result {
    let case = Case::random(group.size(), agreed);
    let (mut private, mut shared) = (case.input(group.rank()), None);
    let data: &mut [u32] = if agreed.bool() {
        let shared = shared.insert(group.alloc(private.len())?);
        shared.copy_from_slice(&private);
        shared
    } else {
        &mut private
    };
    let threaded = group.stats().threaded_calls();
    match case.kind {
        Kind::AllReduce => group.all_reduce(data, Op::Sum),
        Kind::AllGather => group.all_gather(data),
        Kind::AllToAll => group.all_to_all(data),
        Kind::Broadcast { root } => group.broadcast(data, root),
    }?;
    case.verify(group.rank(), cast_slice(data))?;
    Work::HostCollectives.count();
    Work::ThreadedCollectives.add(group.stats().threaded_calls() - threaded);
    Ok(())
}

pub(super) fn on_device(
    group: &mut Group,
    blocks: &Blocks,
    stream: &Stream,
    agreed: &mut Rng,
) -> Result {
    let case = Case::random(group.size(), agreed);
    let mut data = blocks.upload(cast_slice(&case.input(group.rank())), stream)?;
    match case.kind {
        Kind::AllReduce => group.on(stream).all_reduce(&mut data, DType::U32, Op::Sum),
        Kind::AllGather => group.on(stream).all_gather(&mut data, DType::U32),
        Kind::AllToAll => group.on(stream).all_to_all(&mut data, DType::U32),
        Kind::Broadcast { root } => group.on(stream).broadcast(&mut data, DType::U32, root),
    }?;
    case.verify(group.rank(), &download(&data, stream)?)?;
    Work::DeviceCollectives.count();
    Ok(())
}
