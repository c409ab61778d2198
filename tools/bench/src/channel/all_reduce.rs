//! The two sides of `device-allreduce`. Both sum `f32`s in place.

use device_backend::{Device, DeviceMemory, Stream};
use local_coll::{DType, FallbackKind, Group, Op};

use super::device_rank::Side;
use crate::{Result, raw::Nccl};

pub(super) struct GroupOnDevice {
    group: Group,
    stream: Stream,
    data: DeviceMemory,
}

impl GroupOnDevice {
    pub(super) fn new(group: Group) -> Result<Self> {
        let device = Device::auto()?;
        Ok(Self { group, stream: device.stream()?, data: device.alloc(1)? })
    }
}

impl Side for GroupOnDevice {
    fn write(&mut self, bytes: &[u8]) -> Result {
        if bytes.len() != self.data.len() {
            self.data = self.stream.device().alloc(bytes.len())?;
        }
        Ok(self.stream.write(&mut self.data, bytes)?)
    }

    fn call(&mut self, _: usize) -> Result {
        Ok(self.group.on(&self.stream).all_reduce(&mut self.data, DType::F32, Op::Sum)?)
    }

    fn read(&mut self, bytes: &mut [u8]) -> Result {
        // A fallback's time must not pass for that of the route through IPC.
        let stats = self.group.stats();
        let on_cpu = stats.fallbacks().iter().find(|it| it.kind() == FallbackKind::CpuReductions);
        if let Some(reason) = on_cpu.map(|it| it.reason()) {
            return Err(format!("the CPU did the reduction: {reason}").into());
        }
        Ok(self.stream.read(&self.data, bytes)?)
    }
}

impl Side for Nccl {
    fn write(&mut self, bytes: &[u8]) -> Result {
        self.card.write_input(bytes)
    }

    fn call(&mut self, len: usize) -> Result {
        self.sum(len)
    }

    fn read(&mut self, bytes: &mut [u8]) -> Result {
        self.card.read_output(bytes)
    }
}
