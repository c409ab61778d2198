//! Our side of the cases that move 64 MiB buffers to the device, and away from it.

use tiered_storage::{Buffer, Tier};

use super::rig::Rig;
use crate::{
    Result,
    harness::{Settings, Side},
    pattern::{PIECE, Pattern},
};

/// Buffers whose content is known.
struct Data {
    buffers: Vec<Buffer>,
    rig: Rig,
    pattern: Pattern,
    /// The piece of the pattern in the first buffer; the others follow it.
    first: usize,
}

impl Data {
    fn new(settings: &Settings, other: Tier) -> Result<Self> {
        let rig = Rig::new(settings, other)?;
        Ok(Self { buffers: rig.buffers()?, rig, pattern: Pattern::new(), first: 0 })
    }

    fn len(&self) -> usize {
        self.buffers.len() * PIECE
    }

    /// Gives every buffer new bytes, which are then on the device alone.
    fn rewrite(&mut self) -> Result {
        self.first += self.buffers.len();
        let stream = &self.rig.stream;
        for (buffer, number) in self.buffers.iter().zip(self.first..) {
            stream.write(&mut buffer.write(stream)?, self.pattern.piece(number))?;
        }
        Ok(stream.synchronize()?)
    }

    fn move_to(&self, tier: Tier) -> Result {
        Ok(self.rig.store.move_to(&self.buffers, tier).wait()?)
    }

    fn verify_on_device(&self) -> Result {
        let mut found = self.rig.stream.device().pinned(PIECE)?;
        for (index, buffer) in self.buffers.iter().enumerate() {
            self.rig.read(buffer, &mut found)?;
            if *found != *self.pattern.piece(self.first + index) {
                return Err(format!("buffer {index} holds the wrong bytes").into());
            }
        }
        Ok(())
    }
}

/// From a lower tier to the device.
pub(super) struct Load {
    data: Data,
    from: Tier,
}

impl Load {
    pub(super) fn new(settings: &Settings, from: Tier) -> Result<Self> {
        let mut data = Data::new(settings, from)?;
        data.rewrite()?;
        Ok(Self { data, from })
    }
}

impl Side for Load {
    fn round(&mut self) -> Result<f64> {
        let Data { rig, buffers, .. } = &self.data;
        // A load keeps its source as a clean copy, so only the first of these writes anything.
        self.data.move_to(self.from)?;
        rig.wipe_device()?;
        rig.time((self.from, Tier::Device), self.data.len(), || rig.load(buffers))
    }

    fn verify(&mut self) -> Result {
        self.data.verify_on_device()
    }
}

/// From the device to a lower tier.
pub(super) struct Offload {
    data: Data,
    to: Tier,
}

impl Offload {
    pub(super) fn new(settings: &Settings, to: Tier) -> Result<Self> {
        Ok(Self { data: Data::new(settings, to)?, to })
    }
}

impl Side for Offload {
    fn round(&mut self) -> Result<f64> {
        self.data.rewrite()?;
        let data = &self.data;
        data.rig.time((Tier::Device, self.to), data.len(), || data.move_to(self.to))
    }

    fn verify(&mut self) -> Result {
        self.data.rig.wipe_device()?;
        self.data.rig.load(&self.data.buffers)?;
        self.data.verify_on_device()
    }
}
