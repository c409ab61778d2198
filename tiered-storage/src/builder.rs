//! A store's settings.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use device_backend::Device;

use crate::{
    Result, Store,
    disk::{Disk, DiskConfig},
    keeper::Keeper,
    mover::Mover,
    place::{Bases, HostPtr},
    policy::ReuseDistance,
    scheduler::{Area, Scheduler, Settings, footprint},
    shared::Shared,
};

/// The settings of a [`Store`].
#[derive(Debug)]
#[must_use]
pub struct StoreBuilder {
    device: Device,
    device_budget: u64,
    host_budget: u64,
    look_ahead: Option<u64>,
    lease_timeout: Duration,
    disk: DiskConfig,
}

impl StoreBuilder {
    pub(crate) fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            device_budget: 0,
            host_budget: 0,
            look_ahead: None,
            lease_timeout: Duration::from_secs(10),
            disk: DiskConfig::default(),
        }
    }

    /// The device memory that the store reserves, and never exceeds. The default is none.
    ///
    /// Budgets and buffers are rounded up to 512 bytes.
    pub fn device_budget(mut self, bytes: u64) -> Self {
        self.device_budget = bytes;
        self
    }

    /// The pinned host memory that the store reserves, and never exceeds. The default is none.
    pub fn host_budget(mut self, bytes: u64) -> Self {
        self.host_budget = bytes;
        self
    }

    /// Adds a directory where modified buffers go when memory is full. It is made if it is missing.
    ///
    /// Data is striped over all of them, so give one for each disk. A spill file has no name, so
    /// nothing is left there, however the process ends.
    pub fn spill_dir(self, path: impl Into<PathBuf>) -> Self {
        self.spill_dir_with_quota(path, u64::MAX)
    }

    /// [`spill_dir`](Self::spill_dir), taking at most `bytes` of its disk. Each buffer there takes
    /// whole blocks, usually of 4 KiB.
    pub fn spill_dir_with_quota(mut self, path: impl Into<PathBuf>, bytes: u64) -> Self {
        self.disk.spill_dirs.push((path.into(), bytes));
        self
    }

    /// How many bytes of a plan's order are loaded ahead of their use, up to half the device
    /// budget. The default is 128 MiB, or a quarter of the budget if that is less.
    ///
    /// More hides longer stalls, and leaves less room for buffers to stay from pass to pass.
    pub fn look_ahead(mut self, bytes: u64) -> Self {
        self.look_ahead = Some(bytes);
        self
    }

    /// How long a request waits for leases that are in its way. The default is 10 s, and zero fails
    /// at once. Waiting for a disk or a stream doesn't count.
    pub fn lease_timeout(mut self, timeout: Duration) -> Self {
        self.lease_timeout = timeout;
        self
    }

    /// The pinned memory that file transfers pass through, besides the host budget. The default is
    /// 64 MiB. It is rounded up to whole MiB, and to at least two. A larger ring keeps more
    /// reads and writes at the disk.
    pub fn ring_size(mut self, bytes: u64) -> Self {
        self.disk.ring_bytes = in_memory(bytes);
        self
    }

    /// Whether to use io_uring where it is allowed, which is the default, or always threads.
    pub fn io_uring(mut self, enabled: bool) -> Self {
        self.disk.io_uring = enabled;
        self
    }

    /// Whether to bypass the page cache where that is possible, which is the default.
    pub fn direct_io(mut self, enabled: bool) -> Self {
        self.disk.direct_io = enabled;
        self
    }

    /// Whether the device reads and writes files itself, as with GPUDirect Storage. The default is
    /// no. Where that is refused, the data passes through the ring.
    ///
    /// The host never sees such data, so **what is spilled this way has no checksum**, and what is
    /// loaded leaves no copy on the host. Data that has a checksum is always loaded through the
    /// ring, and verified.
    pub fn device_direct(mut self, enabled: bool) -> Self {
        self.disk.device_direct = enabled;
        self
    }

    /// Passes the reads and writes of spill files and checkpoints through `faults`.
    #[cfg(feature = "testing")]
    pub fn io_faults(mut self, faults: &crate::testing::IoFaults) -> Self {
        self.disk.faults = Some(faults.clone());
        self
    }

    /// Reserves the budgets and the ring, and tries the spill directory out.
    pub fn build(self) -> Result<Store> {
        let device = self.device;
        let [on_device, on_host] = [self.device_budget, self.host_budget].map(footprint);
        // The directory first: it is the quickest to fail.
        let disk = Disk::start(&device, self.disk)?;
        let memory = (device.alloc(in_memory(on_device))?, device.pinned(in_memory(on_host))?);

        let look_ahead = self.look_ahead.unwrap_or((on_device / 4).min(128 << 20));
        let settings = Settings {
            bases: Bases { device: memory.0.ptr(), host: HostPtr(memory.1.base()) },
            can_spill: disk.can_spill(),
            look_ahead: look_ahead.min(on_device / 2),
            lease_timeout: self.lease_timeout,
        };
        let area = |capacity| Area::new(capacity, Box::new(ReuseDistance::new(capacity)));
        let scheduler = Mutex::new(Scheduler::new(settings, area(on_device), area(on_host)));
        let ((keeper, inbox), mover) = (Keeper::new(), Mover::new(&device)?);
        let shared = Arc::new(Shared { device, scheduler, mover, disk, keeper, _memory: memory });

        let weak = Arc::downgrade(&shared);
        inbox.start(move || _ = weak.upgrade().map(|shared| shared.update(Scheduler::expire)))?;
        Ok(Store::new(shared))
    }
}

fn in_memory(bytes: u64) -> usize {
    usize::try_from(bytes).unwrap_or(usize::MAX)
}
