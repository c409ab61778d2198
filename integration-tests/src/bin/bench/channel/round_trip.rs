//! The two ways for device memory to reach the other process.

use device_backend::{Device, DeviceMemory, Stream};
use local_coll::{DType, Group, Receiver, Sender, TensorSpec};

use crate::{Result, coll::job::TIMEOUT, raw::IpcRoute};

/// One end, with an input and an output on the device. Every call blocks.
pub(super) trait Route {
    /// Sets the input, and with it the length of the messages that follow.
    fn write(&mut self, bytes: &[u8]) -> Result;
    fn send(&mut self, len: usize) -> Result;
    fn receive(&mut self, len: usize) -> Result;
    /// Fetches the output.
    fn read(&mut self, bytes: &mut [u8]) -> Result;
}

pub(super) struct Channels {
    sender: Sender,
    receiver: Receiver,
    stream: Stream,
    spec: TensorSpec,
    input: DeviceMemory,
    output: DeviceMemory,
}

impl Channels {
    pub(super) fn join(name: &str, rank: usize) -> Result<Self> {
        const KEY: &str = "round-trip";
        let device = Device::auto()?;
        let group = Group::builder(name, rank, 2).timeout(TIMEOUT).join_timeout(TIMEOUT).join()?;
        Ok(Self {
            sender: group.sender(KEY, 1 - rank)?,
            receiver: group.receiver(KEY, 1 - rank)?,
            stream: device.stream()?,
            spec: TensorSpec::new(DType::U8, &[1])?,
            input: device.alloc(1)?,
            output: device.alloc(1)?,
        })
    }
}

impl Route for Channels {
    fn write(&mut self, bytes: &[u8]) -> Result {
        let (device, len) = (self.stream.device(), bytes.len());
        if len != self.spec.bytes() {
            self.spec = TensorSpec::new(DType::U8, &[len])?;
            (self.input, self.output) = (device.alloc(len)?, device.alloc(len)?);
        }
        Ok(self.stream.write(&mut self.input, bytes)?)
    }

    fn send(&mut self, _: usize) -> Result {
        Ok(self.sender.send_device(&self.spec, &self.input, &self.stream)?)
    }

    fn receive(&mut self, _: usize) -> Result {
        self.receiver.recv_device(&mut self.output, &self.stream)?;
        Ok(())
    }

    fn read(&mut self, bytes: &mut [u8]) -> Result {
        Ok(self.stream.read(&self.output, bytes)?)
    }
}

impl Route for IpcRoute<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result {
        self.write_input(bytes)
    }

    fn send(&mut self, len: usize) -> Result {
        self.send_input(len)
    }

    fn receive(&mut self, len: usize) -> Result {
        self.receive_output(len)
    }

    fn read(&mut self, bytes: &mut [u8]) -> Result {
        self.read_output(bytes)
    }
}
