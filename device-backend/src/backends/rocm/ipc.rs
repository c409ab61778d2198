//! Allocations, and HIP's IPC handles to them.

use std::{collections::BTreeMap, ffi::c_uint, ptr};

use hip_sys::hiprt::{hipError_t, hipIpcMemHandle_t};

use super::{
    device_ptr,
    gpu::Gpu,
    hip_ptr,
    runtime::{HipCode, INVALID_VALUE, Version, advise},
};
use crate::{
    DevicePtr, Result,
    backend::RawIpcHandle,
    backends::vendor::{Exports, Handles, checked},
};

pub(super) const ALREADY_ENABLED: HipCode = hipError_t::hipErrorPeerAccessAlreadyEnabled as HipCode;

const OTHER_MODE: &str = "a kernel driver that shares memory by dma-buf needs HSA_ENABLE_IPC_MODE_LEGACY=0 in each process";

/// `hipIpcMemLazyEnablePeerAccess`, which was renumbered. The runtime takes no other flag.
pub(super) fn open_flag(version: Version) -> c_uint {
    (version >= (6, 0)).into()
}

// SAFETY: the kernel's driver keeps the memory for each open, and the runtime reports the length.
#[expect(
    clippy::undocumented_unsafe_blocks,
    reason = "the runtime checks handles and addresses, and the pointers are to locals"
)]
unsafe impl Handles for Gpu {
    fn exports() -> &'static Exports<Self> {
        static EXPORTS: Exports<Gpu> = Exports::new(BTreeMap::new());
        &EXPORTS
    }

    fn alloc_block(&self, len: usize) -> Result<DevicePtr> {
        // The runtime rounds the length up without looking for overflow.
        let (mut ptr, capped) = (ptr::null_mut(), len.min(1 << 56));
        let allocated = self.enter(|hip| unsafe { checked!(hip, hipMalloc(&raw mut ptr, capped)) });
        allocated.map(|()| device_ptr(ptr)).map_err(|error| self.explain(error, len))
    }

    unsafe fn free_block(&self, ptr: DevicePtr) -> Result<()> {
        self.enter(|hip| unsafe { checked!(hip, hipFree(hip_ptr(ptr))) })
    }

    fn handle_of(&self, ptr: DevicePtr) -> Result<RawIpcHandle> {
        let mut handle = hipIpcMemHandle_t { reserved: [0; _] };
        self.enter(|hip| unsafe {
            checked!(hip, hipIpcGetMemHandle(&raw mut handle, hip_ptr(ptr)))
        })
        .map_err(|error| advise(error, INVALID_VALUE, OTHER_MODE))?;
        Ok(RawIpcHandle::new(&handle.reserved.map(|byte| byte.to_ne_bytes()[0])))
    }

    fn open_handle(&self, raw: &RawIpcHandle) -> Result<(DevicePtr, DevicePtr, usize)> {
        let reserved = raw.to_array()?.map(|byte| std::ffi::c_char::from_ne_bytes([byte]));
        let (handle, flag) = (hipIpcMemHandle_t { reserved }, open_flag(self.version));
        let (mut ptr, mut base, mut len) = (ptr::null_mut(), ptr::null_mut(), 0);
        self.enter(|hip| unsafe {
            checked!(hip, hipIpcOpenMemHandle(&raw mut ptr, handle, flag))?;
            checked!(hip, hipMemGetAddressRange(&raw mut base, &raw mut len, ptr))
                .inspect_err(|_| _ = checked!(hip, hipIpcCloseMemHandle(ptr)))
        })?;
        Ok((device_ptr(ptr), device_ptr(base), len))
    }

    unsafe fn close_handle(&self, ptr: DevicePtr) -> Result<()> {
        self.enter(|hip| unsafe { checked!(hip, hipIpcCloseMemHandle(hip_ptr(ptr))) })
    }

    fn reach(&self, owner: &Self) -> Result<()> {
        self.enter(|hip| {
            let code = unsafe { (hip.hipDeviceEnablePeerAccess)(owner.ordinal, 0) };
            hip.ask("hipDeviceEnablePeerAccess", code, ALREADY_ENABLED).map(drop)
        })
    }
}
