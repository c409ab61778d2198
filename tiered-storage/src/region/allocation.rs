//! The handles to a part of a region.

use std::{
    fmt, mem,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use device_backend::{Device, DeviceBuffer, DeviceBufferMut, DevicePtr};

use super::{
    Region,
    slabs::{Place, Slab, room_for},
};
use crate::{Error, Result, Tier, lock};

/// Bytes of a [`Region`] that have one address for life. It keeps its region alive.
///
/// Dropping it doesn't wait, and its memory may be reused or unmapped at once. If you queue work
/// of your own on [`ptr`](Self::ptr), keep it until that has ended, or call [`free`](Self::free).
pub struct Allocation(Arc<Owned>);

/// Exclusive access to an [`Allocation`]'s bytes, which safe copies and collectives accept.
///
/// Its region can't sleep while it lives. In an [`Arc`], several copies can read it at once.
pub struct AllocationLease(Arc<Owned>);

struct Owned {
    region: Region,
    ptr: DevicePtr,
    len: usize,
    /// `None` once it has been given back.
    place: Option<Place>,
    is_leased: AtomicBool,
}

impl Region {
    /// Allocates `len` bytes, aligned to 512. Their contents are arbitrary.
    ///
    /// Allocations under 16 MiB share slabs, and a slab goes back with the last of them. The call
    /// queues nothing on any stream, so it is safe while a graph is being captured, provided that
    /// no other stable buffer has to be evicted.
    ///
    /// # Errors
    ///
    /// [`Error::TooLarge`] or [`Error::NoRoom`] if the stable budget is short, [`Error::Device`] if
    /// the device's memory is, and [`Error::Invalid`] if the region is asleep.
    pub fn allocate(&self, len: usize) -> Result<Allocation> {
        let (_turn, room) = (self.keep_awake()?, room_for(len)?);
        let found = lock(&self.0.slabs).place(room);
        let place = found.map_or_else(|| self.place_in_new_slab(room), Ok)?;
        Ok(Allocation(Arc::new(Owned {
            region: self.clone(),
            ptr: place.ptr(),
            len,
            place: Some(place),
            is_leased: AtomicBool::new(false),
        })))
    }

    fn place_in_new_slab(&self, room: usize) -> Result<Place> {
        let page = self.store().device().page_size().unwrap_or(1);
        let [best, least] = lock(&self.0.slabs).lens_for(room, page);
        let slab = match Slab::new(self.store(), best) {
            Err(_) if least < best => Slab::new(self.store(), least),
            outcome => outcome,
        }?;
        Ok(lock(&self.0.slabs).add(slab, room))
    }
}

impl Allocation {
    /// The first byte's address. Memory is behind it whenever the region is awake.
    pub fn ptr(&self) -> DevicePtr {
        self.0.ptr
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The region that it lies in.
    pub fn region(&self) -> &Region {
        &self.0.region
    }

    /// Keeps the region awake, and gives the bytes to the lease's holder alone.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the region is asleep, or another lease on this allocation is alive.
    pub fn lease(&self) -> Result<AllocationLease> {
        let _turn = self.region().keep_awake()?;
        if self.0.is_leased.swap(true, SeqCst) {
            return Err(Error::Invalid(
                "the allocation is leased already; drop that lease, or share it in an `Arc`".into(),
            ));
        }
        self.region().0.leases.fetch_add(1, SeqCst);
        Ok(AllocationLease(self.0.clone()))
    }

    /// Frees the allocation after the kernels on every stream of a GPU have ended, as `cudaFree`
    /// does.
    ///
    /// It is for an allocator whose callers free memory that their kernels may still use. If this
    /// was its slab's last allocation, the driver has the memory back when the call returns. While
    /// a lease lives or a collective is in flight, the call returns first and the free follows.
    pub fn free(self) {
        let (Self(owned), page) = (self, Arc::new(Page([0; 4096])));
        if owned.region.is_inherited() {
            return;
        }
        let device = owned.region.store().device();
        if !device.is_host() && !owned.region.is_asleep() {
            // Unpinning waits for all kernels, and unlike a wait for the device it ruins no capture.
            // SAFETY: the owner keeps the page, which is on the heap and is never touched.
            let pinned = unsafe {
                device.register_raw(NonNull::from(&page.0[..]), (page.clone(), owned.clone()))
            };
            if let Err(error) = pinned {
                tracing::warn!(%error, "a region's memory may still be in use, and is leaked");
                return mem::forget(owned);
            }
        }
        if let Some(mut owned) = Arc::into_inner(owned) {
            // The handle resolves once the pages are unmapped. Dropping the slab frees them anyway.
            owned.give_back(|slab| _ = slab.buffer.discard().wait());
        }
    }
}

#[repr(align(4096))]
struct Page([u8; 4096]);

impl Owned {
    /// `last` sees a slab that is left empty, unless a sleep or a wake is still moving it.
    fn give_back(&mut self, last: impl FnOnce(&Slab)) {
        let Some(place) = self.place.take().filter(|_| !self.region.is_inherited()) else { return };
        let emptied = lock(&self.region.0.slabs).free(place);
        let Some(slab) = emptied.and_then(Arc::into_inner) else { return };
        let was_on_host = slab.is_in(Tier::Host);
        last(&slab);
        drop(slab);
        if was_on_host {
            drop(self.region.store().trim());
        }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.give_back(|_| {});
    }
}

impl Drop for AllocationLease {
    fn drop(&mut self) {
        self.0.is_leased.store(false, SeqCst);
        self.0.region.0.leases.fetch_sub(1, SeqCst);
    }
}

// SAFETY: the lease keeps the allocation, its region can't sleep, and the store evicts no slab.
unsafe impl DeviceBuffer for AllocationLease {
    fn device(&self) -> &Device {
        self.0.region.store().device()
    }

    fn ptr(&self) -> DevicePtr {
        self.0.ptr
    }

    fn len(&self) -> usize {
        self.0.len
    }
}

// SAFETY: allocations don't overlap, and each has at most one lease, which isn't `Clone`.
unsafe impl DeviceBufferMut for AllocationLease {}

impl fmt::Debug for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Allocation").field("ptr", &self.0.ptr).field("len", &self.0.len).finish()
    }
}

impl fmt::Debug for AllocationLease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Owned { ptr, len, .. } = &*self.0;
        f.debug_struct("AllocationLease").field("ptr", ptr).field("len", len).finish()
    }
}
