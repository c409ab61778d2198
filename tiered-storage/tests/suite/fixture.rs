//! A store on a real disk, with a device that can be made slow or unreliable.

use std::time::{Duration, Instant};

use device_backend::testing::{Faults, pattern};
use tempfile::TempDir;
use tiered_storage::{
    Buffer, Device, DeviceMemory, FallbackKind, Store, StoreBuilder, Stream, Tier,
};

pub(crate) type Outcome = Result<(), Box<dyn std::error::Error>>;

pub(crate) const MIB: usize = 1 << 20;
pub(crate) const TIERS: [Tier; 3] = [Tier::Device, Tier::Host, Tier::File];
/// Long enough for wrongly ordered work to run ahead. Correct code never depends on it.
pub(crate) const HEAD_START: Duration = Duration::from_millis(40);

pub(crate) struct Fixture {
    pub(crate) store: Store,
    pub(crate) stream: Stream,
    pub(crate) device: Device,
    pub(crate) faults: Faults,
    pub(crate) dir: TempDir,
}

/// Beside the test binary, since the system's temporary directory may be in RAM.
pub(crate) fn scratch() -> TempDir {
    let binary = std::env::current_exe().unwrap();
    tempfile::tempdir_in(binary.parent().unwrap()).or_else(|_| tempfile::tempdir()).unwrap()
}

impl Fixture {
    pub(crate) fn new(device_budget: usize, host_budget: usize) -> Self {
        Self::with(device_budget, host_budget, |builder| builder)
    }

    pub(crate) fn with(
        device_budget: usize,
        host_budget: usize,
        configure: impl FnOnce(StoreBuilder) -> StoreBuilder,
    ) -> Self {
        Self::build(device_budget, host_budget, |builder, dir| {
            configure(builder.spill_dir(dir.path()))
        })
    }

    /// With no spill directory, unless `configure` sets one.
    pub(crate) fn build(
        device_budget: usize,
        host_budget: usize,
        configure: impl FnOnce(StoreBuilder, &TempDir) -> StoreBuilder,
    ) -> Self {
        let ((device, faults), dir) = (Faults::wrap(&Device::auto().unwrap()), scratch());
        let builder = Store::builder(&device)
            .device_budget(device_budget as u64)
            .host_budget(host_budget as u64)
            .ring_size(8 << 20);
        let store = configure(builder, &dir).build().unwrap();
        Self { store, stream: device.stream().unwrap(), device, faults, dir }
    }

    /// A buffer on the device that holds `pattern(len, seed)`.
    pub(crate) fn filled(&self, len: usize, seed: u64) -> Buffer {
        let buffer = self.store.buffer(len).unwrap();
        self.fill(&buffer, seed);
        buffer
    }

    pub(crate) fn fill(&self, buffer: &Buffer, seed: u64) {
        let mut lease = buffer.write(&self.stream).unwrap();
        self.stream.write(&mut lease, &pattern(buffer.len(), seed)).unwrap();
    }

    /// The same, resting in `tier` alone.
    pub(crate) fn filled_in(&self, tier: Tier, len: usize, seed: u64) -> Buffer {
        let buffer = self.filled(len, seed);
        buffer.move_to(tier).wait().unwrap();
        buffer
    }

    /// A buffer that got its bytes in `tier`, and has no other copy.
    pub(crate) fn holding(&self, tier: Tier, bytes: &[u8]) -> Buffer {
        let buffer = self.store.buffer(bytes.len()).unwrap();
        match tier {
            Tier::Host => buffer.write_host().unwrap().copy_from_slice(bytes),
            _ => self.stream.write(&mut buffer.write(&self.stream).unwrap(), bytes).unwrap(),
        }
        buffer
    }

    /// Device memory of the test's own that holds `bytes`, in pieces of `piece` bytes.
    pub(crate) fn pieces(&self, bytes: &[u8], piece: usize) -> Vec<DeviceMemory> {
        let mut memory = self.device.alloc(bytes.len()).unwrap();
        self.stream.write(&mut memory, bytes).unwrap();
        memory.split(piece).unwrap()
    }

    /// The bytes of pieces, end to end.
    pub(crate) fn joined(&self, pieces: &[DeviceMemory]) -> Vec<u8> {
        let read = |piece: &DeviceMemory| {
            let mut bytes = vec![0; piece.len()];
            self.stream.read(piece, &mut bytes).unwrap();
            bytes
        };
        pieces.iter().map(read).collect::<Vec<_>>().concat()
    }

    pub(crate) fn took(&self, kind: FallbackKind) -> bool {
        self.store.stats().fallbacks().iter().any(|taken| taken.kind() == kind)
    }

    /// What a kernel would read.
    pub(crate) fn contents(&self, buffer: &Buffer) -> Vec<u8> {
        let mut bytes = vec![0; buffer.len()];
        self.stream.read(&buffer.read(&self.stream).unwrap(), &mut bytes).unwrap();
        bytes
    }

    #[track_caller]
    pub(crate) fn assert_holds(&self, buffer: &Buffer, seed: u64) {
        assert!(
            self.contents(buffer) == pattern(buffer.len(), seed),
            "{buffer:?} isn't pattern {seed}"
        );
    }

    pub(crate) fn used(&self) -> [usize; 3] {
        let stats = self.store.stats();
        TIERS.map(|tier| usize::try_from(stats.used(tier)).unwrap())
    }

    pub(crate) fn moved(&self, from: Tier, to: Tier) -> usize {
        usize::try_from(self.store.stats().moved(from, to)).unwrap()
    }

    /// The bytes that have gone towards the disk.
    pub(crate) fn written(&self) -> usize {
        self.moved(Tier::Device, Tier::Host)
            + self.moved(Tier::Device, Tier::File)
            + self.moved(Tier::Host, Tier::File)
    }
}

/// Waits for something that happens on another thread, and fails instead of hanging.
#[track_caller]
pub(crate) fn eventually(what: &str, mut happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !happened() {
        assert!(start.elapsed() < Duration::from_secs(60), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}
