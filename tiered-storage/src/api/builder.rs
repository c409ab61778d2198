//! A store's settings.

use std::{
    fmt,
    path::PathBuf,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use device_backend::{Device, Pinner, codec, process::Birth};

use crate::{
    Coding, Error, Policy, Result, Store, Tier,
    backing::Backing,
    file::{Disk, DiskConfig},
    pinning::pin_slab,
    policy::{Guarded, ReuseDistance},
    runtime::{Runtime, SystemClock},
    scheduler::{Scheduler, Settings, Spaces},
    space::{footprint, in_memory, slabs::Slabs, stable::Pages},
    transfer::{on_device::Coders, run::Streams},
    worker::Worker,
};

type MakePolicy = Box<dyn Fn(u64) -> Box<dyn Policy> + Send + Sync>;

/// The settings of a [`Store`].
#[must_use]
pub struct StoreBuilder {
    device: Device,
    device_budget: u64,
    stable_budget: u64,
    host_budget: u64,
    host_reserved: u64,
    /// By tier.
    policies: [Option<MakePolicy>; 3],
    look_ahead: Option<u64>,
    lease_timeout: Duration,
    coding: Coding,
    disk: DiskConfig,
}

impl StoreBuilder {
    pub(crate) fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            device_budget: 0,
            stable_budget: 0,
            host_budget: 0,
            host_reserved: 0,
            policies: Default::default(),
            look_ahead: None,
            lease_timeout: Duration::from_secs(10),
            coding: Coding::default(),
            disk: DiskConfig::default(),
        }
    }

    /// The device memory that the store reserves, and never exceeds. The default is none.
    ///
    /// Budgets and buffers are rounded up to 512 bytes. [`Store::set_device_budget`] changes it.
    pub fn device_budget(mut self, bytes: u64) -> Self {
        self.device_budget = bytes;
        self
    }

    /// The most device memory that [stable](crate::BufferBuilder::stable) buffers take, besides the
    /// device budget. The default is none.
    ///
    /// It isn't reserved: it is taken from the driver in pages as buffers come to the device, and
    /// given back as they leave.
    pub fn stable_budget(mut self, bytes: u64) -> Self {
        self.stable_budget = bytes;
        self
    }

    /// The most pinned host memory that buffers take. The default is none.
    ///
    /// It is pinned as it is needed, on a thread of the store's, and kept until [`Store::trim`].
    /// If the host has less, the store spills sooner, or fails the request that needed it.
    pub fn host_budget(mut self, bytes: u64) -> Self {
        self.host_budget = bytes;
        self
    }

    /// How much of the host budget is pinned at build time, and kept. The default is none.
    ///
    /// Pinning is slower than a copy, so this keeps the first moves to the host from waiting for
    /// it.
    pub fn host_reserved(mut self, bytes: u64) -> Self {
        self.host_reserved = bytes;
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

    /// Whether copies on the host and in spill files are kept in a lossless code. The default is
    /// [`Coding::Auto`].
    pub fn coding(mut self, coding: Coding) -> Self {
        self.coding = coding;
        self
    }

    /// How many bytes a plan loads ahead of their use. It is capped at half the budget of the tier
    /// in which the buffers are leased, which on the device includes the stable budget. The default
    /// is 128 MiB, or a quarter of that budget if that is less.
    ///
    /// More hides longer stalls, and leaves less room for buffers to stay from pass to pass.
    pub fn look_ahead(mut self, bytes: u64) -> Self {
        self.look_ahead = Some(bytes);
        self
    }

    /// Sets your own eviction policy for the device or the host.
    ///
    /// `make` is called once for each budget of the tier, with its size. On the device, the stable
    /// budget gets a policy of its own.
    pub fn policy<P: Policy>(
        mut self,
        tier: Tier,
        make: impl Fn(u64) -> P + Send + Sync + 'static,
    ) -> Self {
        self.policies[tier as usize] = Some(Box::new(move |budget| Box::new(make(budget))));
        self
    }

    /// How long a request waits for leases that are in its way. The default is 10 s, and zero fails
    /// at once. Waiting for a disk or a stream doesn't count.
    pub fn lease_timeout(mut self, timeout: Duration) -> Self {
        self.lease_timeout = timeout;
        self
    }

    /// The pinned memory that file transfers pass through, besides the host budget. The default is
    /// 128 MiB. It is rounded up to whole MiB, and to at least two. A larger ring keeps more
    /// reads and writes at the disk. It is pinned once a file is opened or data is spilled.
    pub fn ring_size(mut self, bytes: u64) -> Self {
        self.disk.ring_bytes = in_memory(bytes);
        self
    }

    /// Whether to use io_uring where it is allowed, which is the default, or always threads.
    pub fn io_uring(mut self, enabled: bool) -> Self {
        self.disk.io_uring = enabled;
        self
    }

    /// Whether to keep data out of the page cache where that is possible, which is the default. What
    /// the cache holds already is read from there either way.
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

    /// Reserves the device budget, and tests each spill directory with real I/O.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if the device budget or the reserved host memory can't be allocated,
    /// [`Error::Io`] if a spill directory can't be used, and [`Error::Invalid`] for an invalid
    /// setting.
    pub fn build(self) -> Result<Store> {
        if self.policies[Tier::File as usize].is_some() {
            return Err(Error::Invalid(
                "nothing is evicted from files, so they take no policy".into(),
            ));
        }
        let device = self.device;
        // No machine has this much, and sums of budgets then can't overflow.
        let [on_device, stable, on_host] =
            [footprint(self.device_budget), self.stable_budget, footprint(self.host_budget)];
        let (stable, on_host) = (stable.min(1 << 60), on_host.min(1 << 60));
        let reserved = footprint(self.host_reserved).min(on_host);
        // The directories first: they are the quickest to fail.
        let disk = Disk::start(&device, self.disk)?;
        let mut backing = Backing::Nothing;
        backing.cover(&device, on_device)?;
        let pinned = (reserved > 0).then(|| pin_slab(&device, reserved)).transpose()?;
        let spaces = Spaces {
            device: Slabs::of_device(on_device, backing.base()),
            stable: Pages::new(stable),
            host: Slabs::new(on_host, pinned.map(|it| (reserved, it))),
        };

        let is_cpu_quick = codec::is_vectorised();
        let could_pay = match self.coding {
            Coding::Auto => is_cpu_quick || !device.is_host(),
            coding => coding == Coding::Always,
        };
        let coders = match could_pay && (on_host > 0 || disk.can_spill()) {
            true => Coders::start(&device, &disk.fallbacks)?,
            false => None,
        };
        let settings = Settings {
            coding: if coders.is_some() { self.coding } else { Coding::Never },
            is_cpu_quick,
            can_spill: disk.can_spill(),
            direct: Some(disk.direct.clone()),
            look_ahead: self.look_ahead,
            lease_timeout: self.lease_timeout,
        };
        let policy = |tier: Tier, budget, may_grow: bool| -> Box<dyn Policy> {
            match self.policies[tier as usize].as_ref().filter(|_| budget > 0 || may_grow) {
                Some(make) => Box::new(Guarded::new(make(budget), budget, &disk.fallbacks)),
                None => Box::new(ReuseDistance::new(budget)),
            }
        };
        let policies = [
            policy(Tier::Device, on_device, true),
            policy(Tier::Device, stable, false),
            policy(Tier::Host, on_host, false),
        ];
        let ((worker, tasks), streams) = (Worker::new(), Streams::new(&device)?);
        let pinner = Pinner::new(&device);
        let (pin_thread, pins) = (reserved < on_host).then(Worker::new).unzip();
        pins.map(|it| it.start("memlane-pin", &device, || ())).transpose()?;
        let runtime = Arc::new_cyclic(|weak: &Weak<Runtime>| {
            let (clock, mover) = (Box::new(SystemClock), Box::new(weak.clone()));
            let scheduler = Mutex::new(Scheduler::new(settings, spaces, policies, clock, mover));
            let (host_budget, birth) = (on_host, Birth::now());
            Runtime {
                device,
                streams,
                coders,
                disk,
                scheduler,
                reserved: backing.len().into(),
                backing: Mutex::new(backing),
                whole_changes: Mutex::default(),
                worker,
                pin_thread,
                pinner,
                host_budget,
                stage: Mutex::default(),
                row_traffic: Mutex::default(),
                birth,
            }
        });

        let weak = Arc::downgrade(&runtime);
        let expire = move || _ = weak.upgrade().map(|runtime| runtime.update(Scheduler::expire));
        tasks.start("memlane-store", &runtime.device, expire)?;
        Ok(Store::new(runtime))
    }
}

impl fmt::Debug for StoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreBuilder")
            .field("device", &self.device)
            .field("device_budget", &self.device_budget)
            .field("stable_budget", &self.stable_budget)
            .field("host_budget", &self.host_budget)
            .field("coding", &self.coding)
            .field("disk", &self.disk)
            .finish_non_exhaustive()
    }
}
