//! A store with room for a whole case, and the steps that our sides share.

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

use device_backend::{Address, ByteSize, SpanCopy, Stream};
use memlane_cli::ram;
use tiered_storage::{Buffer, LeaseSet, Store, StoreBuilder, Tier};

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

/// The bytes of each kind of memory that a case's store may use.
#[derive(Default)]
pub(super) struct Budgets {
    pub(super) device: usize,
    pub(super) host: usize,
    pub(super) stable: usize,
}

impl Rig {
    /// A store that moves between the device and `other`. Its host tier has room only if that is
    /// `other`, so no file case can be served from memory.
    pub(super) fn new(settings: &Settings, other: Tier) -> Result<Self> {
        Self::spilling_to(settings, other, &settings.dir)
    }

    pub(super) fn spilling_to(settings: &Settings, other: Tier, dir: &Path) -> Result<Self> {
        // One piece more, for the padding between a checkpoint's tensors.
        let device = settings.size.saturating_add(PIECE);
        let host = if other == Tier::Host { settings.size } else { 0 };
        let budgets = Budgets { device, host, stable: 0 };
        Self::with(settings, budgets, |builder| builder.spill_dir(dir))
    }

    /// It has no spill directory, unless `configure` sets one.
    pub(super) fn with(
        settings: &Settings,
        budgets: Budgets,
        configure: impl FnOnce(StoreBuilder) -> StoreBuilder,
    ) -> Result<Self> {
        let device = &settings.device;
        let on_device = budgets.device.saturating_add(budgets.stable);
        need_ram(budgets.host.saturating_add(if device.is_host() { on_device } else { 0 }))?;
        let builder = Store::builder(device)
            .device_budget(budgets.device as u64)
            .host_budget(budgets.host as u64)
            .stable_budget(budgets.stable as u64);
        let builder = settings.ring.into_iter().fold(builder, StoreBuilder::ring_size);
        Ok(Self {
            store: configure(builder).build()?,
            stream: device.stream()?,
            size: settings.size,
        })
    }

    /// Buffers that hold no data yet.
    pub(super) fn buffers(&self, count: usize, len: usize) -> Result<Vec<Buffer>> {
        (0..count).map(|_| Ok(self.store.buffer(len)?)).collect()
    }

    /// Zeroes the empty device tier, so that an earlier round's bytes can't pass for the next's.
    pub(super) fn wipe_device(&self) -> Result {
        self.wipe(self.size / PIECE, PIECE)
    }

    /// The same, for `count` holes of `len` bytes.
    pub(super) fn wipe(&self, count: usize, len: usize) -> Result {
        let used = || self.store.stats().used(Tier::Device);
        let before = used();
        // A buffer with no data is zeroed for its first writer.
        drop(self.store.acquire_mut(&self.buffers(count, len)?, &self.stream).wait()?);
        self.stream.synchronize()?;
        if settles(|| used() <= before) {
            Ok(())
        } else {
            Err("dropped buffers kept their memory".into())
        }
    }

    /// Brings the buffers to the device as a user does, and waits until a kernel could read them.
    pub(super) fn load<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a Buffer>,
    ) -> Result<LeaseSet> {
        let leases = self.store.acquire(buffers, &self.stream).wait()?;
        self.stream.synchronize()?;
        Ok(leases)
    }

    /// Times `work`, and checks against the store's own count that it did move `bytes` along each
    /// of the routes.
    pub(super) fn time<T>(
        &self,
        routes: &[(Tier, Tier)],
        bytes: usize,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<f64> {
        let before = self.store.stats();
        let speed = gb_per_second(bytes * routes.len(), work)?;
        for &(from, to) in routes {
            let moved = || self.store.stats().moved(from, to) - before.moved(from, to);
            if !settles(|| moved() == bytes as u64) {
                return Err(
                    format!("{} bytes went from {from} to {to}, not {bytes}", moved()).into()
                );
            }
        }
        Ok(speed)
    }

    /// Copies a buffer from the device into `bytes`, which is as long.
    pub(super) fn read(&self, buffer: &Buffer, bytes: &mut [u8]) -> Result {
        Ok(self.stream.read(&buffer.read(&self.stream)?, bytes)?)
    }

    /// Checks that each of many buffers of one length starts the bytes that `expected` gives for its
    /// index. They are leased and read back a few dozen at a time.
    pub(super) fn verify_small<'a>(
        &self,
        buffers: &[Buffer],
        expected: impl Fn(usize) -> &'a [u8],
    ) -> Result {
        const SET: usize = 32;
        let len = buffers[0].len();
        let found = self.stream.device().pinned(SET * len)?;
        for (set, first) in buffers.chunks(SET).zip((0..).step_by(SET)) {
            let leases = self.store.acquire(set, &self.stream).wait()?;
            let copy = |(at, (ptr, _))| {
                let dst = Address::Host(found.host_ptr().wrapping_add(at * len));
                SpanCopy { dst, src: Address::Device(ptr), len }
            };
            let copies: Vec<_> = (0usize..).zip(leases.iter()).map(copy).collect();
            // SAFETY: the leases and the pinned memory, which holds a set, outlive the wait.
            let queued = unsafe { self.stream.copy_spans_raw(&copies) };
            self.stream.synchronize().and(queued)?;
            let mut read = found.chunks(len).take(set.len()).zip(first..);
            if let Some((_, at)) = read.find(|(bytes, at)| !expected(*at).starts_with(bytes)) {
                return Err(format!("buffer {at} holds the wrong bytes").into());
            }
        }
        Ok(())
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let stats = self.store.stats();
        for fallback in stats.fallbacks() {
            eprintln!("note: in the next case, the store fell back: {fallback}");
        }
        for from in [Tier::Host, Tier::File] {
            let (stored, plain) =
                (stats.moved_stored(from, Tier::Device), stats.moved(from, Tier::Device));
            if (1..plain).contains(&stored) {
                let share = stored as f64 / plain as f64;
                eprintln!(
                    "note: in the next case, loads from {from} took {share:.3} of their size"
                );
            }
        }
    }
}

/// Waits briefly for the store's books, which a completion thread writes a moment after the stream
/// has passed the work.
pub(super) fn settles(mut holds: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + Duration::from_secs(5);
    while !holds() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(Duration::from_micros(50));
    }
    true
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
