//! The driver's IPC handles.

use std::ffi::c_uint;

use cudarc::driver::sys::{CUipcMem_flags, CUresult};

use super::{context::Context, driver::CudaCode};
use crate::{
    DevicePtr, Result,
    backend::RawIpcHandle,
    backends::vendor::{Exports, Handles, checked},
};

const ALREADY_ENABLED: CudaCode = CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as CudaCode;

/// A `CUipcMemHandle`, which the driver takes by value.
#[repr(C)]
pub(super) struct Handle([u8; 64]);

// SAFETY: the driver counts the opens of a handle, keeps the memory for them, and reports the length.
#[expect(
    clippy::undocumented_unsafe_blocks,
    reason = "the driver checks handles and addresses, and the pointers are to locals"
)]
unsafe impl Handles for Context {
    fn exports() -> &'static Exports<Self> {
        static EXPORTS: Exports<Context> = Exports::new(std::collections::BTreeMap::new());
        &EXPORTS
    }

    fn alloc_block(&self, len: usize) -> Result<DevicePtr> {
        let mut ptr = 0;
        // The driver rounds the length up without looking for overflow.
        let capped = len.min(1 << 56);
        let allocated = self.enter(|d| unsafe { checked!(d, cuMemAlloc_v2(&raw mut ptr, capped)) });
        allocated.map(|()| DevicePtr::new(ptr)).map_err(|error| self.explain(error, len))
    }

    unsafe fn free_block(&self, ptr: DevicePtr) -> Result<()> {
        self.enter(|d| unsafe { checked!(d, cuMemFree_v2(ptr.addr())) })
    }

    fn handle_of(&self, ptr: DevicePtr) -> Result<RawIpcHandle> {
        let mut handle = Handle([0; 64]);
        self.enter(|d| unsafe { checked!(d, cuIpcGetMemHandle(&raw mut handle, ptr.addr())) })?;
        Ok(RawIpcHandle::new(&handle.0))
    }

    fn open_handle(&self, raw: &RawIpcHandle) -> Result<(DevicePtr, DevicePtr, usize)> {
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as c_uint;
        let handle = Handle(raw.to_array()?);
        let (mut ptr, mut base, mut len) = (0, 0, 0);
        self.enter(|d| unsafe {
            checked!(d, cuIpcOpenMemHandle_v2(&raw mut ptr, handle, flags))?;
            checked!(d, cuMemGetAddressRange_v2(&raw mut base, &raw mut len, ptr))
                .inspect_err(|_| _ = (d.cuIpcCloseMemHandle)(ptr))
        })?;
        Ok((DevicePtr::new(ptr), DevicePtr::new(base), len))
    }

    unsafe fn close_handle(&self, ptr: DevicePtr) -> Result<()> {
        self.enter(|d| unsafe { checked!(d, cuIpcCloseMemHandle(ptr.addr())) })
    }

    fn reach(&self, owner: &Self) -> Result<()> {
        self.enter(|d| match unsafe { (d.cuCtxEnablePeerAccess)(owner.handle, 0) } {
            ALREADY_ENABLED => Ok(()),
            code => d.check("cuCtxEnablePeerAccess", code),
        })
    }
}
