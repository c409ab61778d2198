//! The store, and what it does for several buffers at once.

use std::{fmt, fs::File, path::Path, sync::Arc};

use device_backend::{Device, Stream};

use crate::{
    Buffer, Error, LeaseSet, Pending, Result, Stats, StoreBuilder, Tier, WriteLeaseSet,
    file::FileCopy,
    runtime::{Runtime, reply_with},
    scheduler::{Origin, Scheduler, Via},
    state::Goal,
};

/// Buffers on one device, its host and their disks, under hard budgets.
///
/// Clones are cheap and name the same store. Its memory goes back once every clone, buffer and
/// lease is dropped and the moves in flight have ended.
///
/// Requests that name the same buffer take effect in the order in which they were made, except
/// that one which has to wait for a lease to be dropped lets later ones pass.
#[derive(Clone)]
pub struct Store(Arc<Runtime>);

impl Store {
    /// Starts the settings of a store on `device`.
    pub fn builder(device: &Device) -> StoreBuilder {
        StoreBuilder::new(device)
    }

    pub(crate) fn new(runtime: Arc<Runtime>) -> Self {
        Self(runtime)
    }

    pub(crate) fn runtime(&self) -> &Arc<Runtime> {
        &self.0
    }

    /// The device that the store is on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Makes a buffer that holds no data, and takes no memory until it is written.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        self.add_buffer(len, None, Origin::Nothing)
    }

    pub(crate) fn add_buffer(
        &self,
        len: usize,
        name: Option<&str>,
        origin: Origin,
    ) -> Result<Buffer> {
        if isize::try_from(len).is_err() {
            return Err(Error::Invalid(format!("{len} bytes is more than a buffer can hold")));
        }
        self.0.check_process()?;
        let mut scheduler = self.0.lock();
        scheduler.check_vacancy()?;
        let id = scheduler.add_buffer(len, name.map(Into::into), origin);
        Ok(Buffer::new(&self.0, id, len))
    }

    /// Buffers whose bytes are ranges of a file that is only ever read: name, offset and length.
    pub(crate) fn file_buffers<'a>(
        &self,
        file: File,
        path: &Path,
        ranges: impl IntoIterator<Item = (&'a str, u64, usize)>,
    ) -> Result<Vec<Buffer>> {
        self.0.check_process()?;
        let source = self.0.disk.source(file, path)?;
        let buffer = |(name, offset, len)| {
            let copy = FileCopy::lent(source.clone(), offset, len);
            self.add_buffer(len, Some(name), Origin::File(copy))
        };
        ranges.into_iter().map(buffer).collect()
    }

    /// Leases several buffers on the device for reading, all or none, ordered on `stream`.
    ///
    /// A set that fits the budget always gets room, even if some of its buffers must be moved to
    /// make it. Threads that each take their buffers in one call can't deadlock.
    ///
    /// # Errors
    ///
    /// As for [a single lease](Buffer#leases), with the set's size in place of the buffer's.
    pub fn acquire<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        stream: &Stream,
    ) -> Pending<LeaseSet> {
        LeaseSet::request(&self.0, buffers, stream)
    }

    /// [`acquire`](Self::acquire), for writing.
    pub fn acquire_mut<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        stream: &Stream,
    ) -> Pending<WriteLeaseSet> {
        WriteLeaseSet::request(&self.0, buffers, stream)
    }

    /// [`Buffer::move_to`] for several buffers, which must fit the tier together. If it fails, each
    /// buffer is either where it was or in `tier`.
    pub fn move_to<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        tier: Tier,
    ) -> Pending<()> {
        self.0.request(Goal::MoveTo(tier), buffers, None, |_, _| Ok(()))
    }

    /// [`Buffer::discard`] for several buffers.
    pub fn discard<'a>(&self, buffers: impl IntoIterator<Item = &'a Buffer>) -> Pending<()> {
        self.0.request(Goal::Discard, buffers, None, |_, _| Ok(()))
    }

    /// Loads buffers to the device in the background, keeping their other copies.
    ///
    /// It is a hint. A buffer is skipped if it is busy, or if making room for it would evict a
    /// buffer that is hot or was itself prefetched. The handle resolves when the loads that were
    /// started have ended.
    pub fn prefetch<'a>(&self, buffers: impl IntoIterator<Item = &'a Buffer>) -> Pending<()> {
        let buffers = match self.0.ids(buffers) {
            Ok(buffers) => buffers,
            Err(error) => return Pending::ready(Err(error)),
        };
        let (pending, reply) = reply_with(|_, _| Ok(()));
        self.0.update(|scheduler| scheduler.add_hint(&buffers, reply));
        pending
    }

    /// Frees the pinned memory that no buffer uses. It resolves once that is freed, which waits for
    /// the kernels that are running. The [ring](crate::StoreBuilder::ring_size) is freed too, in
    /// the background, once it is idle.
    pub fn trim(&self) -> Pending<()> {
        if let Err(error) = self.0.check_process() {
            return Pending::ready(Err(error));
        }
        self.0.disk.trim();
        let ((pending, completer), slabs) = (Pending::channel(), self.0.update(Scheduler::trim));
        self.0.pin_thread().run(move || {
            drop(slabs);
            completer.complete(Ok(()));
        });
        pending
    }

    /// Gives each buffer that has data a copy in `tier`, and keeps its other copies.
    pub(crate) fn copy_to<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        tier: Tier,
    ) -> Pending<()> {
        self.0.request(Goal::Load(tier), buffers, None, |_, _| Ok(()))
    }

    /// [`wake`](Self::wake) for stable buffers with no data, whose memory is left as the driver gives
    /// it. No stream takes part, so it is safe while a graph is being captured.
    pub(crate) fn wake_uninit<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a Buffer>,
    ) -> Pending<()> {
        self.0.submit(Goal::Load(Tier::Device), buffers, Some(Via::Nothing), |_, _| Ok(()))
    }

    /// The store's usage and counters. In a forked child, every figure is zero.
    pub fn stats(&self) -> Stats {
        let Some(mut stats) = self.0.lock_if_ours().map(|it| it.stats()) else {
            return Stats::new();
        };
        let disk = &self.0.disk;
        let usage = &mut stats.tiers[Tier::File as usize];
        (usage.used, usage.peak) = (disk.spilled_bytes(), disk.spilled_peak());
        usage.budget = disk.quota();
        stats.reserved = self.0.reserved.load(std::sync::atomic::Ordering::Relaxed);
        let [plain, stored] = crate::lock(&self.0.row_traffic).moved();
        stats.moved[Tier::Host as usize][Tier::Device as usize] += plain;
        stats.moved_stored[Tier::Host as usize][Tier::Device as usize] += stored;
        stats.ring_size = disk.ring_bytes() as u64;
        stats.fallbacks = disk.fallbacks.list();
        stats
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.0.leak_if_inherited();
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("device", self.device()).finish_non_exhaustive()
    }
}
