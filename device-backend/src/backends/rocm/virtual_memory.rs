//! Reserved addresses, with physical allocations mapped behind them.
//!
//! HIP calls this a beta, and its versions fail in different ways. Some refuse pieces of unequal
//! sizes, some a copy across two pieces, and some keep the memory of an unmapped piece. So it is tried
//! out before it is offered.

use std::{
    collections::BTreeMap,
    ptr,
    sync::{Arc, Mutex},
};

use hip_sys::hiprt::{
    hipDeviceAttribute_t, hipMemAccessDesc, hipMemAccessFlags, hipMemAllocationGranularity_flags,
    hipMemAllocationHandleType, hipMemAllocationProp, hipMemAllocationType, hipMemLocation,
    hipMemLocationType,
};

use super::{
    device_ptr,
    gpu::Gpu,
    hip_ptr,
    runtime::{INVALID_VALUE, OUT_OF_MEMORY, Version},
};
use crate::{
    Address, DevicePtr, Error, Result,
    backend::{Backend, VirtualMemory},
    backends::vendor::{checked, grant},
    contract::ability::VIRTUAL_MEMORY,
    sync::lock,
};

/// The first version with virtual memory. In earlier ones the calls do nothing, and their structures
/// have another layout.
pub(super) const SINCE: Version = (5, 4);
pub(super) const SUPPORTED: hipDeviceAttribute_t =
    hipDeviceAttribute_t::hipDeviceAttributeVirtualMemoryManagementSupported;
pub(super) const GENERATION: hipDeviceAttribute_t =
    hipDeviceAttribute_t::hipDeviceAttributeComputeCapabilityMajor;
/// These cards are reported to lose writes for some milliseconds after a mapping, which no trial
/// would reliably see.
const GFX12: i32 = 12;
pub(super) const MINIMUM: hipMemAllocationGranularity_flags =
    hipMemAllocationGranularity_flags::hipMemAllocationGranularityMinimum;

/// The runtime would map 4 KiB, but the GPU is slow on memory in smaller fragments than this.
const LEAST_PAGE: usize = 2 << 20;
const TRIAL_PAGES: usize = 16;
/// The bytes that the trial writes across a border.
const ACROSS: usize = 4096;
/// Other threads and processes change the free memory too. So it takes this many trials in which it
/// hardly changed to say that memory is kept.
const TRIALS: usize = 5;
/// The most trials in all, counting those in which the free memory fell, which prove nothing. Ranks
/// that start together cause long runs of those.
const MOST_TRIALS: usize = 100;

pub(super) struct HipMapper {
    gpu: Arc<Gpu>,
    page: usize,
    /// The ordinals of the owner, and then of each peer.
    users: Vec<i32>,
    /// Whether each page is an allocation of its own, so that all have one size.
    is_paged: bool,
    /// Where each reservation truly starts. The runtime ignores the alignment that it is asked for.
    starts: Mutex<BTreeMap<DevicePtr, DevicePtr>>,
    /// The handle of each mapped allocation. Older runtimes free one that is released, mapped or not.
    handles: Mutex<BTreeMap<DevicePtr, usize>>,
}

/// What a trial saw across its unmapping.
enum FreeMemory {
    Rose,
    Stayed,
    Fell,
}

fn unsupported(reason: String) -> Error {
    Error::Unsupported { ability: VIRTUAL_MEMORY, reason }
}

fn properties(gpu: &Gpu) -> hipMemAllocationProp {
    hipMemAllocationProp {
        type_: hipMemAllocationType::hipMemAllocationTypePinned,
        requestedHandleType: hipMemAllocationHandleType::hipMemHandleTypeNone,
        location: hipMemLocation {
            type_: hipMemLocationType::hipMemLocationTypeDevice,
            id: gpu.ordinal,
        },
        win32HandleMetaData: ptr::null_mut(),
        allocFlags: Default::default(),
    }
}

/// # Safety
///
/// [`ACROSS`] bytes at `ptr` must be free to write.
unsafe fn fill_and_read(backend: &dyn Backend, ptr: DevicePtr) -> Result<()> {
    const BYTE: u8 = 0xa5;
    let (stream, mut found) = (backend.create_stream()?, [0; ACROSS]);
    let (dst, src) = (Address::Host(found.as_mut_ptr()), Address::Device(ptr));
    // SAFETY: the stream is ours, and both ranges outlive the wait.
    unsafe {
        let queued = (backend.fill(stream, ptr, BYTE, ACROSS))
            .and_then(|()| backend.copy(stream, dst, src, ACROSS));
        queued.and(backend.sync_stream(stream)).and(backend.destroy_stream(stream))?;
    }
    let wrong = || unsupported("bytes written across two pieces came back wrong".into());
    (found == [BYTE; ACROSS]).then_some(()).ok_or_else(wrong)
}

impl HipMapper {
    pub(super) fn try_out(gpu: &Arc<Gpu>, backend: &dyn Backend) -> Result<Self> {
        let (mut page, properties) = (0, properties(gpu));
        if gpu.version < SINCE || gpu.attribute(SUPPORTED)? == 0 {
            return Err(unsupported(format!("{} doesn't have it", gpu.description)));
        }
        if gpu.attribute(GENERATION)? == GFX12 {
            return Err(unsupported("gfx12 cards can lose writes to a fresh mapping".into()));
        }
        // SAFETY: the pointers are to locals.
        gpu.enter(|hip| unsafe {
            let properties = &raw const properties;
            checked!(hip, hipMemGetAllocationGranularity(&raw mut page, properties, MINIMUM))
        })?;
        let page = page.max(LEAST_PAGE).next_power_of_two();
        let (starts, handles) = Default::default();
        let users = [vec![gpu.ordinal], gpu.peers()?].concat();
        let mut mapper = Self { gpu: gpu.clone(), page, users, is_paged: false, starts, handles };
        let mut kept = 0;
        for _ in 0..MOST_TRIALS {
            match mapper.trial(backend) {
                Ok(FreeMemory::Rose) => return Ok(mapper),
                Ok(FreeMemory::Stayed) => kept += 1,
                Ok(FreeMemory::Fell) => {}
                Err(_) if !mapper.is_paged => mapper.is_paged = true,
                Err(error) => return Err(unsupported(error.to_string())),
            }
            if kept == TRIALS {
                break;
            }
        }
        Err(unsupported(format!("{} doesn't show unmapped memory as free", gpu.description)))
    }

    /// Maps two unequal pieces, works across their border, and unmaps them.
    fn trial(&self, backend: &dyn Backend) -> Result<FreeMemory> {
        let (page, len) = (self.page, TRIAL_PAGES * self.page);
        let (base, mut mapped) = (self.reserve(len)?, Vec::new());
        let in_use = [(base, page), (base.add(page), len - page)]
            .into_iter()
            // SAFETY: they are apart, in a new reservation.
            .try_for_each(|it| unsafe { self.map(it.0, it.1) }.map(|()| mapped.push(it)))
            // SAFETY: the range is mapped, and ours.
            .and_then(|()| unsafe { fill_and_read(backend, base.add(page - ACROSS / 2)) })
            .and_then(|()| self.gpu.memory_info());
        // SAFETY: whole pieces, whose work has ended.
        mapped.into_iter().map(|it| unsafe { self.unmap(it.0, it.1) }).fold(Ok(()), Result::and)?;
        let unused = self.gpu.memory_info();
        // SAFETY: nothing is mapped any more.
        unsafe { self.unreserve(base, len) }?;
        let (before, after) = (in_use?.free, unused?.free);
        Ok(match before.abs_diff(after) < len as u64 / 2 {
            true => FreeMemory::Stayed,
            false if after > before => FreeMemory::Rose,
            false => FreeMemory::Fell,
        })
    }

    /// The allocations that make up a piece.
    fn parts(&self, ptr: DevicePtr, len: usize) -> impl Iterator<Item = (DevicePtr, usize)> {
        let step = if self.is_paged { self.page } else { len };
        (0..len).step_by(step).map(move |offset| (ptr.add(offset), step))
    }

    /// # Safety
    ///
    /// As for [`VirtualMemory::map`].
    unsafe fn map_part(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        let (at, properties, mut memory) = (hip_ptr(ptr), properties(&self.gpu), ptr::null_mut());
        let flags = hipMemAccessFlags::hipMemAccessFlagsProtReadWrite;
        let of = |&id| hipMemAccessDesc {
            location: hipMemLocation { id, ..properties.location },
            flags,
        };
        let access: Vec<_> = self.users.iter().map(of).collect();
        // SAFETY: the caller's promise, and the other pointers are to locals.
        self.gpu.enter(|hip| unsafe {
            checked!(hip, hipMemCreate(&raw mut memory, len, &raw const properties, 0))?;
            let mapped = checked!(hip, hipMemMap(at, len, 0, memory, 0)).and_then(|()| {
                grant(&access, |to| checked!(hip, hipMemSetAccess(at, len, to.as_ptr(), to.len())))
                    .inspect_err(|_| _ = checked!(hip, hipMemUnmap(at, len)))
            });
            mapped.inspect_err(|_| _ = checked!(hip, hipMemRelease(memory)))
        })?;
        lock(&self.handles).insert(ptr, memory.expose_provenance());
        Ok(())
    }

    /// # Safety
    ///
    /// It must be one whole part, which no queued work touches.
    unsafe fn unmap_part(&self, (ptr, len): (DevicePtr, usize)) -> Result<()> {
        // SAFETY: the caller's promise, and the handle was that part's.
        self.gpu.enter(|hip| unsafe {
            checked!(hip, hipMemUnmap(hip_ptr(ptr), len))?;
            let memory = lock(&self.handles).remove(&ptr).unwrap_or(0);
            // An error would tell the caller that the part is still mapped.
            if let Err(error) =
                checked!(hip, hipMemRelease(ptr::with_exposed_provenance_mut(memory)))
            {
                tracing::warn!(%error, len, "unmapped memory could not be freed");
            }
            Ok(())
        })
    }
}

// SAFETY: these are the runtime's own promises, and `try_out` has seen a copy cross two pieces.
#[expect(clippy::undocumented_unsafe_blocks, reason = "each passes on its caller's promise")]
unsafe impl VirtualMemory for HipMapper {
    fn page_size(&self) -> usize {
        self.page
    }

    fn reserve(&self, len: usize) -> Result<DevicePtr> {
        let (mut start, padded) = (ptr::null_mut(), len + self.page);
        let reserved = self.gpu.enter(|hip| unsafe {
            checked!(hip, hipMemAddressReserve(&raw mut start, padded, 0, ptr::null_mut(), 0))
        });
        if let Err(Error::Driver { code: OUT_OF_MEMORY | INVALID_VALUE, .. }) = reserved {
            return Err(Error::out_of_addresses(len));
        }
        let start = reserved.map(|()| device_ptr(start))?;
        let aligned = DevicePtr::new(start.addr().next_multiple_of(self.page as u64));
        lock(&self.starts).insert(aligned, start);
        Ok(aligned)
    }

    unsafe fn unreserve(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        let start = hip_ptr(lock(&self.starts).remove(&ptr).unwrap_or(ptr));
        self.gpu.enter(|hip| unsafe { checked!(hip, hipMemAddressFree(start, len + self.page)) })
    }

    unsafe fn map(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        for (done, part) in self.parts(ptr, len).enumerate() {
            if let Err(error) = unsafe { self.map_part(part.0, part.1) } {
                self.parts(ptr, len)
                    .take(done)
                    .for_each(|part| _ = unsafe { self.unmap_part(part) });
                return Err(self.gpu.explain(error, len));
            }
        }
        Ok(())
    }

    unsafe fn unmap(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        for (done, part) in self.parts(ptr, len).enumerate() {
            match unsafe { self.unmap_part(part) } {
                // An error tells the caller that the piece is still whole.
                Err(error) if done == 0 => return Err(error),
                Err(error) => tracing::warn!(%error, "a page could not be unmapped"),
                Ok(()) => {}
            }
        }
        Ok(())
    }
}
