//! Reserved addresses, with physical allocations mapped behind them.

use std::{ptr, sync::Arc};

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED as RDMA,
    CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED as SUPPORTED,
};

use super::{OUT_OF_MEMORY, context::Context};
use crate::{
    DevicePtr, Error, Result,
    backend::VirtualMemory,
    backends::vendor::{checked, grant},
};

/// A `CUmemAllocationProp`. cudarc's own has other field names from one CUDA version to the next.
#[repr(C)]
pub(super) struct Properties {
    kind: u32,
    handle_kinds: u32,
    location: Location,
    win32: usize,
    compression: u8,
    rdma: u8,
    reserved: [u16; 3],
}

/// A `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct Access {
    location: Location,
    flags: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Location {
    kind: u32,
    ordinal: i32,
}

const _: () = {
    use cudarc::driver::sys::{CUmemAccessDesc, CUmemAllocationProp};
    assert!(size_of::<Properties>() == size_of::<CUmemAllocationProp>());
    assert!(size_of::<Access>() == size_of::<CUmemAccessDesc>());
};

const PINNED: u32 = 1;
const ON_DEVICE: u32 = 1;
const READ_WRITE: u32 = 3;

pub(super) struct CudaMapper {
    context: Arc<Context>,
    properties: Properties,
    page: usize,
    /// For the owner, and then for each peer.
    access: Vec<Access>,
}

impl CudaMapper {
    pub(super) fn new(context: &Arc<Context>) -> Option<Self> {
        context.has(SUPPORTED).then_some(())?;
        let properties = Properties {
            kind: PINNED,
            handle_kinds: 0,
            location: Location { kind: ON_DEVICE, ordinal: context.device },
            win32: 0,
            compression: 0,
            rdma: context.has(RDMA).into(),
            reserved: [0; 3],
        };
        let mut page = 0;
        // SAFETY: the pointers are to locals. The last argument asks for the minimum.
        let asked = context.enter(|d| unsafe {
            checked!(d, cuMemGetAllocationGranularity(&raw mut page, &raw const properties, 0))
        });
        let access = [context.device].into_iter().chain(context.peers().ok()?).map(|ordinal| {
            Access { location: Location { kind: ON_DEVICE, ordinal }, flags: READ_WRITE }
        });
        let access = access.collect();
        asked.ok().map(|()| Self { context: context.clone(), properties, page, access })
    }
}

// SAFETY: these are the driver's own promises.
#[expect(clippy::undocumented_unsafe_blocks, reason = "each passes on its caller's promise")]
unsafe impl VirtualMemory for CudaMapper {
    fn page_size(&self) -> usize {
        self.page
    }

    fn joins_pieces(&self) -> bool {
        true
    }

    fn reserve(&self, len: usize) -> Result<DevicePtr> {
        let mut ptr = 0;
        match self
            .context
            .enter(|d| unsafe { checked!(d, cuMemAddressReserve(&raw mut ptr, len, 0, 0, 0)) })
        {
            Ok(()) => Ok(DevicePtr::new(ptr)),
            // A length past the address space is an "invalid value".
            Err(Error::Driver { code: OUT_OF_MEMORY | 1, .. }) => Err(Error::out_of_addresses(len)),
            Err(other) => Err(other),
        }
    }

    unsafe fn unreserve(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        self.context.enter(|d| unsafe { checked!(d, cuMemAddressFree(ptr.addr(), len)) })
    }

    unsafe fn map(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        let mut memory = 0;
        let mapped = self.context.enter(|d| unsafe {
            checked!(d, cuMemCreate(&raw mut memory, len, ptr::from_ref(&self.properties), 0))?;
            let mapped = checked!(d, cuMemMap(ptr.addr(), len, 0, memory, 0));
            // The mapping keeps the memory, so unmapping alone gives it back.
            (d.cuMemRelease)(memory);
            mapped?;
            grant(&self.access, |to| {
                checked!(d, cuMemSetAccess(ptr.addr(), len, to.as_ptr(), to.len()))
            })
            .inspect_err(|_| _ = (d.cuMemUnmap)(ptr.addr(), len))
        });
        mapped.map_err(|error| self.context.explain(error, len))
    }

    unsafe fn unmap(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        self.context.enter(|d| unsafe { checked!(d, cuMemUnmap(ptr.addr(), len)) })
    }
}
