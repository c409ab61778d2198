//! One rank's device, stream and group, set up to take a given route.

use device_backend::testing::{Ability, Call, Faults, device_of_rank};
use local_coll::{DType, Device, DeviceMemory, Group, Op, Result, Stream};

use crate::job::{OwnRank, each_case, finish};

/// What the last rank lacks. The others must follow it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lack {
    Nothing,
    Ipc,
    Import,
    Kernels,
}

pub(crate) struct Rank {
    pub(crate) group: Group,
    pub(crate) device: Device,
    pub(crate) stream: Stream,
    pub(crate) faults: Faults,
}

/// Runs `play` on every rank of a group for each size and lack.
pub(crate) fn on_ranks(cases: &[(usize, Lack)], play: impl FnOnce(Rank, Lack)) {
    each_case(
        cases,
        |me, &&(_, lack)| play(Rank::new(me, lack), lack),
        |job, &&(size, _)| finish(job.start_all(size)),
    );
}

impl Rank {
    pub(crate) fn new(me: &OwnRank, lack: Lack) -> Self {
        let (device, faults) = Faults::wrap(&device_of_rank(me.rank).unwrap());
        match lack {
            _ if me.rank + 1 < me.size => {}
            Lack::Nothing => {}
            Lack::Ipc => faults.hide(Ability::Ipc),
            Lack::Import => faults.fail_nth(Call::Import, 0),
            Lack::Kernels => faults.hide(Ability::Kernels),
        }
        Self { group: me.join(), stream: device.stream().unwrap(), device, faults }
    }

    pub(crate) fn upload(&self, bytes: &[u8]) -> DeviceMemory {
        let mut memory = self.device.alloc(bytes.len()).unwrap();
        self.stream.write(&mut memory, bytes).unwrap();
        memory
    }

    /// On a stream of its own, which nothing orders after the rank's.
    pub(crate) fn download(&self, memory: &DeviceMemory) -> Vec<u8> {
        let mut bytes = vec![0; memory.len()];
        self.device.stream().unwrap().read(memory, &mut bytes).unwrap();
        bytes
    }

    pub(crate) fn sum(&mut self, data: &mut DeviceMemory) -> Result<()> {
        self.group.on(&self.stream).all_reduce(data, DType::U8, Op::Sum)
    }

    /// Makes the first call, which sets the staging up, and gives a buffer of ones.
    pub(crate) fn warm_up(&mut self) -> DeviceMemory {
        let mut data = self.upload(&[1; 4096]);
        self.sum(&mut data).unwrap();
        assert_eq!(self.download(&data), [u8::try_from(self.group.size()).unwrap(); 4096]);
        self.upload(&[1; 4096])
    }
}
