//! A region's memory: slabs of stable addresses, and their copies on the host and on disk.
//!
//! Memory is unmapped only once every slab's copy is whole, and a copy is given up only once the
//! bytes are elsewhere. So a failure loses nothing.

use std::{collections::BTreeMap, mem, path::PathBuf, ptr::NonNull, sync::Arc};

use device_backend::{
    Address, Device, DeviceMemory, Pending, PinnedMemory, Reservation, Stream, drop_later,
};
use tiered_storage::{Buffer, Sleep, Store, Tier};

use crate::{
    error::{Failure, Result, invalid},
    region::kept::Kept,
};

/// Smaller pieces take about as long to map as to copy, so they share a slab.
const LEAST_ALONE: usize = 32 << 20;
const SHARED_SLAB: usize = 128 << 20;
/// As in PyTorch's own allocator.
const ALIGNMENT: usize = 512;

/// Allocations that lie end to end. It is mapped bit by bit as it fills, and whole at a wake.
struct Slab {
    addresses: Arc<Reservation>,
    len: usize,
    allocations: usize,
    /// Kept even when it is stale, since pinning is ten times slower than copying.
    pinned: Option<Arc<PinnedMemory>>,
    is_on_host: bool,
    file: Option<Buffer>,
    /// Of the bytes that its copies have, if they were made while the region was frozen.
    fingerprint: Option<u64>,
    /// What outlasts a discard, until the wake. If the slab still has a file, the bytes are there.
    kept: Kept,
}

impl Slab {
    fn span(&self) -> DeviceMemory {
        let it = &self.addresses;
        // SAFETY: it is used only in a sleep or a wake, when it is mapped and nobody else's.
        unsafe { DeviceMemory::from_raw(it.device(), it.ptr(), self.len, it.clone()) }
    }

    /// Makes memory stand behind the first `len` bytes.
    fn map(&self, len: usize) -> Result<()> {
        let page = self.addresses.device().page_size().unwrap_or(1);
        Ok(self.addresses.map(self.addresses.mapped()..len.next_multiple_of(page))?)
    }

    /// # Safety
    ///
    /// No queued work may touch the slab.
    unsafe fn unmap(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.addresses.unmap(0..self.addresses.len()) }?)
    }

    fn forget_copies(&mut self) {
        (self.is_on_host, self.file, self.fingerprint) = (false, None, None);
    }

    fn unpin(&mut self) {
        (self.pinned, self.is_on_host) = (None, false);
    }
}

/// Why a sleep was refused before it began.
pub(crate) enum Refusal {
    OverBudget { asked: u64, budget: u64 },
    NoSpillDir { asked: u64 },
}

/// Counts from the region's creation.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub(crate) sleeps: u64,
    pub(crate) wakes: u64,
    pub(crate) saved: u64,
    pub(crate) restored: u64,
}

pub(crate) struct Memory {
    stream: Stream,
    host_budget: u64,
    spill_dir: Option<PathBuf>,
    /// Made at the first sleep to disk, since its ring is pinned memory.
    store: Option<Store>,
    /// By address.
    slabs: BTreeMap<u64, Slab>,
    /// The shared slab that is being filled. A sleep ends that, as its copies can't grow.
    open: Option<u64>,
    is_asleep: bool,
    is_frozen: bool,
    pub(crate) totals: Totals,
}

impl Memory {
    pub(crate) fn new(
        device: &Device,
        host_budget: u64,
        spill_dir: Option<PathBuf>,
    ) -> Result<Self> {
        // A device with no virtual memory says so here, and not as an allocation that fails.
        device.reserve(0)?;
        Ok(Self {
            stream: device.stream()?,
            host_budget,
            spill_dir,
            store: None,
            slabs: BTreeMap::new(),
            open: None,
            is_asleep: false,
            is_frozen: false,
            totals: Totals::default(),
        })
    }

    pub(crate) fn is_asleep(&self) -> bool {
        self.is_asleep
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.is_frozen
    }

    pub(crate) fn set_frozen(&mut self, is_frozen: bool) {
        self.is_frozen = is_frozen;
        if !is_frozen && !self.is_asleep {
            self.slabs.values_mut().for_each(Slab::forget_copies);
        }
    }

    /// The bytes that a sleep saves.
    pub(crate) fn len(&self) -> u64 {
        self.sum(|_| true)
    }

    pub(crate) fn used(&self, tier: Tier) -> u64 {
        match tier {
            Tier::Device => self.slabs.values().map(|it| it.addresses.mapped() as u64).sum(),
            Tier::Host => self.sum(|it| it.pinned.is_some()),
            _ => self.sum(|it| it.file.is_some()),
        }
    }

    fn sum(&self, counts: impl Fn(&Slab) -> bool) -> u64 {
        self.slabs.values().filter(|it| counts(it)).map(|it| it.len as u64).sum()
    }

    /// Gives the address. It queues nothing, so it is safe while a graph is being captured.
    pub(crate) fn allocate(&mut self, len: usize) -> Result<u64> {
        if self.is_asleep {
            return Err(invalid("the region is asleep; call wake() first"));
        }
        let len = len.max(1).checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        let is_shared = len < LEAST_ALONE;
        if is_shared
            && let Some(start) = self.open
            && let Some(slab) = self.slabs.get_mut(&start)
            && slab.len + len <= SHARED_SLAB
        {
            slab.map(slab.len + len)?;
            slab.allocations += 1;
            slab.len += len;
            return Ok(start + (slab.len - len) as u64);
        }
        let addresses = self.stream.device().reserve(if is_shared { SHARED_SLAB } else { len })?;
        let (start, addresses) = (addresses.ptr().addr(), Arc::new(addresses));
        let slab = Slab {
            addresses,
            len,
            allocations: 1,
            pinned: None,
            is_on_host: false,
            file: None,
            fingerprint: None,
            kept: Kept::default(),
        };
        slab.map(len)?;
        self.slabs.insert(start, slab);
        self.open = is_shared.then_some(start).or(self.open);
        Ok(start)
    }

    /// Ends an allocation. Its slab goes back with the last of them.
    pub(crate) fn free(&mut self, address: u64) {
        let Some((&start, slab)) = self.slabs.range_mut(..=address).next_back() else { return };
        slab.allocations -= 1;
        if slab.allocations == 0
            && let Some(Slab { addresses, pinned, file, .. }) = self.slabs.remove(&start)
        {
            self.open = self.open.filter(|&open| open != start);
            release_behind_kernels(addresses);
            drop_later((pinned, file));
        }
    }

    pub(crate) fn refusal(&self, to: Sleep) -> Option<Refusal> {
        let (asked, budget) = (self.len(), self.host_budget);
        match to {
            _ if self.spill_dir.is_some() => None,
            Sleep::File => Some(Refusal::NoSpillDir { asked }),
            Sleep::Host if asked > budget && !self.is_asleep => {
                Some(Refusal::OverBudget { asked, budget })
            }
            _ => None,
        }
    }

    /// A region that is asleep already only ever goes lower: to disk, or to nothing. A discard
    /// spares the spans in `keep`, each an address and a length.
    ///
    /// # Safety
    ///
    /// No work on the region's memory may be queued, now or before the next wake.
    pub(crate) unsafe fn sleep(&mut self, to: Sleep, keep: &[(u64, usize)]) -> Result<()> {
        self.open = None;
        if let Err(failure) = self.save(to, keep) {
            // It stays awake, so what has been saved would go stale.
            self.set_frozen(self.is_frozen);
            return Err(failure);
        }
        self.totals.sleeps += u64::from(!mem::replace(&mut self.is_asleep, true));
        // SAFETY: the caller's promise, and our own copies have ended.
        unsafe { self.unmap() }
    }

    /// # Safety
    ///
    /// No queued work may touch the region.
    unsafe fn unmap(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        let outcomes: Vec<_> = self.slabs.values().map(|slab| unsafe { slab.unmap() }).collect();
        outcomes.into_iter().collect()
    }

    fn save(&mut self, to: Sleep, keep: &[(u64, usize)]) -> Result<()> {
        if self.is_frozen && !self.is_asleep && matches!(to, Sleep::Host | Sleep::File) {
            self.forget_stale_copies()?;
        }
        match to {
            Sleep::Host if self.is_asleep => return Ok(()),
            Sleep::Host => {
                let queued = self.queue_downloads();
                self.stream.synchronize().map_err(Failure::from).and(queued)?;
                self.totals.saved += self.sum(|it| it.pinned.is_some() && !it.is_on_host);
                self.slabs.values_mut().for_each(|it| it.is_on_host = it.pinned.is_some());
                return self.spill(|it| !it.is_on_host);
            }
            Sleep::File if self.is_asleep => self.spill(|it| it.is_on_host)?,
            Sleep::File => self.spill(|_| true)?,
            _ => self.discard(keep)?,
        }
        self.slabs.values_mut().for_each(Slab::unpin);
        Ok(())
    }

    /// Nobody reports writes, so only a slab's fingerprint tells whether its copies still hold.
    fn forget_stale_copies(&mut self) -> Result<()> {
        // SAFETY: the slabs are mapped and idle, and every handle is waited for.
        let start = |it: &Slab| unsafe { self.stream.fingerprint_raw(it.addresses.ptr(), it.len) };
        let pending: Vec<_> = self.slabs.values().map(start).collect();
        let found: Vec<_> = pending.into_iter().map(Pending::wait).collect();
        for (slab, found) in self.slabs.values_mut().zip(found) {
            let found = Some(found?);
            if slab.fingerprint != found {
                slab.forget_copies();
                slab.fingerprint = found;
            }
        }
        Ok(())
    }

    fn discard(&mut self, keep: &[(u64, usize)]) -> Result<()> {
        let has_bytes = |it: &&mut Slab| !self.is_asleep || it.is_on_host || it.file.is_some();
        let mut chosen = Vec::new();
        for slab in self.slabs.values_mut().filter(has_bytes) {
            let mut kept = Kept::among(keep, slab.addresses.ptr(), slab.len);
            let mut file = None;
            match &slab.pinned {
                // SAFETY: the slab is mapped and idle.
                _ if !self.is_asleep => unsafe {
                    kept.take_from_device(&self.stream, slab.addresses.ptr())?;
                },
                Some(pinned) if slab.is_on_host => kept.take_from_host(pinned),
                // Reading the file would need memory on the device, so that waits for the wake.
                _ => file = slab.file.clone().filter(|_| !kept.is_empty()),
            }
            chosen.push((slab, kept, file));
        }
        for (slab, kept, file) in chosen {
            slab.forget_copies();
            (slab.kept, slab.file) = (kept, file);
        }
        Ok(())
    }

    /// For the slabs that fit the host budget.
    fn queue_downloads(&mut self) -> Result<()> {
        let mut room = self.host_budget - self.used(Tier::Host);
        for slab in self.slabs.values_mut().filter(|it| !it.is_on_host) {
            if slab.pinned.is_none() && slab.len as u64 <= room {
                slab.pinned = Some(Arc::new(self.stream.device().pinned(slab.len)?));
                room -= slab.len as u64;
            }
            if let Some(pinned) = &slab.pinned {
                let (to, from) = (Address::Host(pinned.host_ptr()), slab.addresses.ptr());
                // SAFETY: both are the slab's, and `save` waits for the stream.
                unsafe { self.stream.copy_raw(to, Address::Device(from), slab.len) }?;
            }
        }
        Ok(())
    }

    /// Gives each chosen slab a copy on disk, unless it has one.
    fn spill(&mut self, is_chosen: impl Fn(&Slab) -> bool) -> Result<()> {
        let slabs = self.slabs.values_mut().filter(|it| it.file.is_none() && is_chosen(it));
        let slabs: Vec<_> = slabs.collect();
        if slabs.is_empty() {
            return Ok(());
        }
        let store = match &mut self.store {
            Some(store) => store,
            none => {
                let builder = Store::builder(self.stream.device());
                none.insert(
                    self.spill_dir.iter().fold(builder, |it, dir| it.spill_dir(dir)).build()?,
                )
            }
        };
        let buffer = |slab: &&mut Slab| match &slab.pinned {
            Some(pinned) if self.is_asleep => store.lend_host(pinned.clone()),
            _ => store.buffer(slab.len),
        };
        let buffers = slabs.iter().map(buffer).collect::<tiered_storage::Result<Vec<_>>>()?;
        if !self.is_asleep {
            let spans = slabs.iter().map(|slab| vec![slab.span()]).collect();
            store.gather(&buffers, spans, &self.stream).wait()?;
        }
        store.move_to(&buffers, Tier::File).wait()?;
        for (slab, buffer) in slabs.into_iter().zip(buffers) {
            self.totals.saved += slab.len as u64;
            slab.file = Some(buffer);
        }
        Ok(())
    }

    /// All or none.
    pub(crate) fn wake(&mut self) -> Result<()> {
        if !self.is_asleep {
            return Ok(());
        }
        // SAFETY: nobody uses a sleeping region. Only a piece that the driver kept is still there.
        unsafe { self.unmap() }?;
        let loaded = self.load().and_then(|()| self.put_kept_back());
        if let Err(failure) = loaded.and(self.stream.synchronize().map_err(Failure::from)) {
            // SAFETY: as above, and our own copies have ended.
            let _ = unsafe { self.unmap() };
            return Err(failure);
        }
        self.totals.restored += self.sum(|it| it.is_on_host || it.file.is_some());
        self.totals.wakes += 1;
        self.is_asleep = false;
        for slab in self.slabs.values_mut().filter(|it| !it.kept.is_empty()) {
            slab.forget_copies();
            slab.kept = Kept::default();
        }
        self.set_frozen(self.is_frozen);
        Ok(())
    }

    /// It may leave work on the stream, even if it fails.
    fn load(&self) -> Result<()> {
        self.slabs.values().try_for_each(|slab| slab.map(slab.len))?;
        let (mut files, mut spans) = (Vec::new(), Vec::new());
        for slab in self.slabs.values() {
            let to = slab.addresses.ptr();
            match (&slab.pinned, &slab.file) {
                (Some(pinned), _) if slab.is_on_host => {
                    let from = Address::Host(pinned.host_ptr());
                    // SAFETY: both are the slab's, and `wake` waits for the stream.
                    unsafe { self.stream.copy_raw(Address::Device(to), from, slab.len) }?;
                }
                (_, Some(file)) => {
                    files.push(file);
                    spans.push(vec![slab.span()]);
                }
                // SAFETY: as above.
                _ => unsafe { self.stream.fill_raw(to, 0, slab.len) }?,
            }
        }
        if let Some(store) = self.store.as_ref().filter(|_| !files.is_empty()) {
            store.scatter(files, spans, &self.stream).wait()?;
        }
        Ok(())
    }

    /// After `load`, which has filled each discarded slab with zeros or from its file.
    fn put_kept_back(&mut self) -> Result<()> {
        for slab in self.slabs.values_mut().filter(|it| !it.kept.is_empty()) {
            let (stream, start) = (&self.stream, slab.addresses.ptr());
            // SAFETY: the slab is mapped, nobody else uses it yet, and `wake` waits for the stream.
            unsafe {
                if slab.file.is_some() {
                    slab.kept.take_from_device(stream, start)?;
                    stream.fill_raw(start, 0, slab.len)?;
                }
                slab.kept.put_back(stream, start)?;
            }
        }
        Ok(())
    }
}

/// PyTorch frees memory that kernels on any stream may still use, because `cudaFree` would wait for
/// them. Unmapping doesn't wait but unpinning does, so the addresses go as the owner of a pinned page.
fn release_behind_kernels(addresses: Arc<Reservation>) {
    #[repr(align(4096))]
    struct Page([u8; 4096]);

    let device = addresses.device().clone();
    if device.is_host() || addresses.mapped() == 0 {
        return;
    }
    let page = Arc::new(Page([0; 4096]));
    // SAFETY: the owner keeps the page, which is on the heap and is never touched.
    let pinned = unsafe {
        device.register_raw(NonNull::from(&page.0[..]), (page.clone(), addresses.clone()))
    };
    if let Err(error) = &pinned {
        tracing::warn!(%error, "a region's memory may still be in use, and is leaked");
        mem::forget(addresses);
    } else {
        drop(addresses);
    }
}
