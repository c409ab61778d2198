//! The two sides of `device-round-trip`: the ways for device memory to reach the other process.

use device_backend::{Device, DeviceMemory, Stream};
use local_coll::{DType, Group, Receiver, Sender, TensorSpec};

use super::device_rank::Side;
use crate::{Result, raw::IpcRoute};

/// Whether a rank sends or receives, in each half of a trip.
fn sends(rank: usize) -> [bool; 2] {
    [rank == 0, rank != 0]
}

pub(super) struct Channels {
    rank: usize,
    sender: Sender,
    receiver: Receiver,
    stream: Stream,
    spec: TensorSpec,
    input: DeviceMemory,
    output: DeviceMemory,
}

impl Channels {
    pub(super) fn new(group: &Group) -> Result<Self> {
        const KEY: &str = "round-trip";
        let (device, rank) = (Device::auto()?, group.rank());
        Ok(Self {
            rank,
            sender: group.sender(KEY, 1 - rank)?,
            receiver: group.receiver(KEY, 1 - rank)?,
            stream: device.stream()?,
            spec: TensorSpec::new(DType::U8, &[1])?,
            input: device.alloc(1)?,
            output: device.alloc(1)?,
        })
    }
}

impl Side for Channels {
    fn write(&mut self, bytes: &[u8]) -> Result {
        let (device, len) = (self.stream.device(), bytes.len());
        if len != self.spec.bytes() {
            self.spec = TensorSpec::new(DType::U8, &[len])?;
            (self.input, self.output) = (device.alloc(len)?, device.alloc(len)?);
        }
        Ok(self.stream.write(&mut self.input, bytes)?)
    }

    fn call(&mut self, _: usize) -> Result {
        for is_sending in sends(self.rank) {
            if is_sending {
                self.sender.send_device(&self.spec, &self.input, &self.stream)?;
            } else {
                self.receiver.recv_device(&mut self.output, &self.stream)?;
            }
        }
        Ok(())
    }

    fn read(&mut self, bytes: &mut [u8]) -> Result {
        Ok(self.stream.read(&self.output, bytes)?)
    }
}

impl Side for IpcRoute<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result {
        self.card.write_input(bytes)
    }

    fn call(&mut self, len: usize) -> Result {
        sends(self.flags.rank()).into_iter().try_for_each(|is_sending| {
            if is_sending { self.send_input(len) } else { self.receive_output(len) }
        })
    }

    fn read(&mut self, bytes: &mut [u8]) -> Result {
        self.card.read_output(bytes)
    }
}
