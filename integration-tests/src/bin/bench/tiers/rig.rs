//! A store with room for a whole case, and the steps that our sides share.

use std::{
    thread,
    time::{Duration, Instant},
};

use device_backend::{ByteSize, Stream};
use integration_tests::ram;
use tiered_storage::{Buffer, Store, Tier};

use crate::{
    Result,
    harness::{Settings, gb_per_second},
    pattern::PIECE,
};

pub(super) struct Rig {
    pub(super) store: Store,
    pub(super) stream: Stream,
    size: usize,
}

impl Rig {
    /// A store that moves between the device and `other`. Its host tier has room only if that is
    /// `other`, so no file case can be served from memory.
    pub(super) fn new(settings: &Settings, other: Tier) -> Result<Self> {
        let Settings { device, dir, size, .. } = settings;
        // One piece more, for the padding between a checkpoint's tensors.
        let on_device = size.saturating_add(PIECE);
        let on_host = if other == Tier::Host { *size } else { 0 };
        need_ram(on_host.saturating_add(if device.is_host() { on_device } else { 0 }))?;
        let store = Store::builder(device)
            .device_budget(on_device as u64)
            .host_budget(on_host as u64)
            .spill_dir(dir)
            .build()?;
        Ok(Self { store, stream: device.stream()?, size: *size })
    }

    /// Empty buffers that add up to the case's size.
    pub(super) fn buffers(&self) -> Result<Vec<Buffer>> {
        (0..self.size / PIECE).map(|_| Ok(self.store.buffer(PIECE)?)).collect()
    }

    /// Zeroes the empty device tier, so that an earlier round's bytes can't pass for the next's.
    pub(super) fn wipe_device(&self) -> Result {
        for buffer in &self.buffers()? {
            let lease = buffer.write(&self.stream)?;
            // SAFETY: the lease covers this range until the stream has passed its drop.
            unsafe { self.stream.fill_raw(lease.ptr(), 0, PIECE) }?;
        }
        Ok(self.stream.synchronize()?)
    }

    /// Brings the buffers to the device as a user does, and waits until a kernel could read them.
    pub(super) fn load<'a>(&self, buffers: impl IntoIterator<Item = &'a Buffer>) -> Result {
        let _leases = self.store.acquire(buffers, &self.stream).wait()?;
        Ok(self.stream.synchronize()?)
    }

    /// Times `work`, and checks against the store's own count that it did move `bytes`.
    pub(super) fn time(
        &self,
        (from, to): (Tier, Tier),
        bytes: usize,
        work: impl FnOnce() -> Result,
    ) -> Result<f64> {
        let count = || self.store.stats().moved(from, to);
        let before = count();
        let speed = gb_per_second(bytes, work)?;
        // A copy is counted by a completion thread, a moment after the stream has passed it.
        let deadline = Instant::now() + Duration::from_secs(2);
        while count() - before < bytes as u64 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        match count() - before {
            moved if moved == bytes as u64 => Ok(speed),
            moved => Err(format!("{moved} bytes went from {from:?} to {to:?}, not {bytes}").into()),
        }
    }

    /// Copies a buffer from the device into `bytes`, which is as long.
    pub(super) fn read(&self, buffer: &Buffer, bytes: &mut [u8]) -> Result {
        Ok(self.stream.read(&buffer.read(&self.stream)?, bytes)?)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        for fallback in self.store.stats().fallbacks() {
            eprintln!("note: in the next case, the store fell back: {fallback}");
        }
    }
}

/// Fails a case that would otherwise have the kernel kill the whole run.
pub(super) fn need_ram(bytes: usize) -> Result {
    match ram::available() {
        Some(free) if free < bytes as u64 => {
            let (needed, free) = (ByteSize(bytes as u64), ByteSize(free));
            Err(format!("it needs {needed} of RAM, and {free} is free; lower --size").into())
        }
        _ => Ok(()),
    }
}
