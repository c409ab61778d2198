//! Giving buffers a pattern's bytes at the speed of device memory, and checking them.

use std::collections::HashMap;

use device_backend::{Address, DeviceMemory};
use tiered_storage::{Buffer, BufferId};

use super::rig::Rig;
use crate::{Result, pattern::Pattern};

pub(super) struct Contents {
    pattern: Pattern,
    /// The pattern's block.
    on_device: DeviceMemory,
    /// The piece of the pattern that each buffer starts with.
    pieces: HashMap<BufferId, usize>,
    next: usize,
}

impl Contents {
    pub(super) fn new(rig: &Rig) -> Result<Self> {
        Self::of(rig, Pattern::new())
    }

    pub(super) fn of(rig: &Rig, pattern: Pattern) -> Result<Self> {
        let mut on_device = rig.stream.device().alloc(pattern.block().len())?;
        rig.stream.write(&mut on_device, pattern.block())?;
        Ok(Self { pattern, on_device, pieces: HashMap::new(), next: 0 })
    }

    /// Gives every buffer new bytes, which are then on the device alone unless it is too small.
    pub(super) fn rewrite(&mut self, rig: &Rig, buffers: &[Buffer]) -> Result {
        let queued = buffers.iter().try_for_each(|buffer| {
            let (lease, start) = (buffer.write(&rig.stream)?, Pattern::start(self.choose(buffer)));
            let [to, from] = [lease.ptr(), self.on_device.ptr().add(start)].map(Address::Device);
            // SAFETY: no buffer is longer than a piece. The lease covers its range until the stream
            // has passed its drop, and the block is borrowed until the wait below.
            Result::Ok(unsafe { rig.stream.copy_raw(to, from, lease.len()) }?)
        });
        rig.stream.synchronize()?;
        queued
    }

    /// Gives a buffer new bytes on the host.
    pub(super) fn rewrite_on_host(&mut self, buffer: &Buffer) -> Result {
        let piece = self.choose(buffer);
        buffer.write_host()?.copy_from_slice(&self.pattern.piece(piece)[..buffer.len()]);
        Ok(())
    }

    /// Checks what a kernel would read from buffers of one length.
    pub(super) fn verify(&self, rig: &Rig, buffers: &[Buffer]) -> Result {
        let mut found = rig.stream.device().pinned(buffers[0].len())?;
        for (index, buffer) in buffers.iter().enumerate() {
            rig.read(buffer, &mut found)?;
            if !self.pattern.piece(self.pieces[&buffer.id()]).starts_with(&found) {
                return Err(format!("buffer {index} holds the wrong bytes").into());
            }
        }
        Ok(())
    }

    /// The same, for thousands of small buffers.
    pub(super) fn verify_small(&self, rig: &Rig, buffers: &[Buffer]) -> Result {
        rig.verify_small(buffers, |at| self.pattern.piece(self.pieces[&buffers[at].id()]))
    }

    fn choose(&mut self, buffer: &Buffer) -> usize {
        self.next += 1;
        self.pieces.insert(buffer.id(), self.next);
        self.next
    }
}
