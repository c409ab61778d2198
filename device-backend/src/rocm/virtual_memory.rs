//! Reserved addresses, with physical allocations mapped behind them.
//!
//! HIP calls this a beta, and its versions fail in different ways. Some refuse pieces of unequal
//! sizes, some a copy across two pieces, and some keep the memory of an unmapped piece. So it is tried
//! out before it is offered.

use std::{ptr, sync::Arc};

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
    ability::VIRTUAL_MEMORY,
    backend::{Backend, VirtualMemory},
    vendor::checked,
};

/// Before it the calls exist and do nothing, and their structures have another layout.
pub(super) const SINCE: Version = (5, 4);
pub(super) const SUPPORTED: hipDeviceAttribute_t =
    hipDeviceAttribute_t::hipDeviceAttributeVirtualMemoryManagementSupported;
pub(super) const MINIMUM: hipMemAllocationGranularity_flags =
    hipMemAllocationGranularity_flags::hipMemAllocationGranularityMinimum;

/// The runtime would map 4 KiB, but the GPU is slow on memory in smaller fragments than this.
const LEAST_PAGE: usize = 2 << 20;
const TRIAL_PAGES: usize = 16;
/// Other threads and processes change the free memory too.
const TRIALS: usize = 5;

pub(super) struct Mapper {
    gpu: Arc<Gpu>,
    page: usize,
    /// Whether each page is an allocation of its own, so that all have one size.
    is_paged: bool,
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

impl Mapper {
    pub(super) fn try_out(gpu: &Arc<Gpu>, backend: &dyn Backend) -> Result<Self> {
        let (mut is_supported, mut page, properties) = (0, 0, properties(gpu));
        if gpu.version >= SINCE {
            // SAFETY: the pointer is to a local.
            gpu.enter(|hip| unsafe {
                checked!(hip, hipDeviceGetAttribute(&raw mut is_supported, SUPPORTED, gpu.ordinal))
            })?;
        }
        if is_supported == 0 {
            return Err(unsupported(format!("{} doesn't have it", gpu.description)));
        }
        // SAFETY: the pointers are to locals.
        gpu.enter(|hip| unsafe {
            let properties = &raw const properties;
            checked!(hip, hipMemGetAllocationGranularity(&raw mut page, properties, MINIMUM))
        })?;
        let page = page.max(LEAST_PAGE).next_power_of_two();
        let mut mapper = Self { gpu: gpu.clone(), page, is_paged: false };
        for _ in 0..TRIALS {
            match mapper.gives_memory_back(backend) {
                Ok(true) => return Ok(mapper),
                Ok(false) => {}
                // A full device says nothing of the runtime, and equal pieces suit every version.
                Err(Error::OutOfMemory { .. }) => return Ok(Self { is_paged: true, ..mapper }),
                Err(_) if !mapper.is_paged => mapper.is_paged = true,
                Err(error) => return Err(unsupported(error.to_string())),
            }
        }
        Err(unsupported(format!("{} keeps the memory that is unmapped", gpu.description)))
    }

    /// Maps two unequal pieces, copies across their border, and unmaps them.
    fn gives_memory_back(&self, backend: &dyn Backend) -> Result<bool> {
        let (page, len) = (self.page, TRIAL_PAGES * self.page);
        let (base, mut mapped) = (self.reserve(len)?, Vec::new());
        let in_use = [(base, page), (base.add(page), len - page)]
            .into_iter()
            // SAFETY: they are apart, in a new reservation.
            .try_for_each(|it| unsafe { self.map(it.0, it.1) }.map(|()| mapped.push(it)))
            .and_then(|()| {
                let stream = backend.create_stream()?;
                let [dst, src] = [base.add(3 * page), base.add(page / 2)].map(Address::Device);
                // SAFETY: the ranges are mapped and apart, and the stream is ours.
                unsafe {
                    let copied = backend.copy(stream, dst, src, page);
                    copied.and(backend.sync_stream(stream)).and(backend.destroy_stream(stream))?;
                }
                self.gpu.memory_info()
            });
        // SAFETY: whole pieces, whose work has ended.
        mapped.into_iter().try_for_each(|it| unsafe { self.unmap(it.0, it.1) })?;
        let unused = self.gpu.memory_info();
        // SAFETY: nothing is mapped any more.
        unsafe { self.unreserve(base, len) }?;
        Ok(in_use?.free + len as u64 / 2 <= unused?.free)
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
        let (ptr, properties, mut memory) = (hip_ptr(ptr), properties(&self.gpu), ptr::null_mut());
        let flags = hipMemAccessFlags::hipMemAccessFlagsProtReadWrite;
        let access = hipMemAccessDesc { location: properties.location, flags };
        // SAFETY: the caller's promise, and the other pointers are to locals.
        self.gpu.enter(|hip| unsafe {
            checked!(hip, hipMemCreate(&raw mut memory, len, &raw const properties, 0))?;
            let mapped = checked!(hip, hipMemMap(ptr, len, 0, memory, 0));
            // The mapping keeps the memory, so unmapping alone gives it back.
            let _ = checked!(hip, hipMemRelease(memory));
            mapped?;
            checked!(hip, hipMemSetAccess(ptr, len, &raw const access, 1))
                .inspect_err(|_| _ = checked!(hip, hipMemUnmap(ptr, len)))
        })
    }

    /// # Safety
    ///
    /// It must be one whole part, which no queued work touches.
    unsafe fn unmap_part(&self, (ptr, len): (DevicePtr, usize)) -> Result<()> {
        // SAFETY: the caller's promise.
        self.gpu.enter(|hip| unsafe { checked!(hip, hipMemUnmap(hip_ptr(ptr), len)) })
    }
}

// SAFETY: these are the runtime's own promises, and `try_out` has seen a copy cross two pieces.
#[expect(clippy::undocumented_unsafe_blocks, reason = "each passes on its caller's promise")]
unsafe impl VirtualMemory for Mapper {
    fn page_size(&self) -> usize {
        self.page
    }

    fn reserve(&self, len: usize) -> Result<DevicePtr> {
        let mut ptr = ptr::null_mut();
        let reserved = self.gpu.enter(|hip| unsafe {
            checked!(hip, hipMemAddressReserve(&raw mut ptr, len, self.page, ptr::null_mut(), 0))
        });
        reserved.map(|()| device_ptr(ptr)).map_err(|error| match error {
            Error::Driver { code: OUT_OF_MEMORY | INVALID_VALUE, .. } => {
                Error::out_of_addresses(len)
            }
            other => other,
        })
    }

    unsafe fn unreserve(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        self.gpu.enter(|hip| unsafe { checked!(hip, hipMemAddressFree(hip_ptr(ptr), len)) })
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
