//! Registering host memory.
//!
//! HIP accepts a range that is registered already, and the first unregistration then undoes both. So
//! the ranges are listed here, for all GPUs together.

use std::{
    collections::BTreeMap,
    ffi::c_uint,
    ptr::{self, NonNull},
    sync::Mutex,
};

use hip_sys::hiprt::{hipHostRegisterMapped, hipHostRegisterPortable};

use super::{
    device_ptr,
    gpu::Gpu,
    runtime::{INVALID_VALUE, OUT_OF_MEMORY, Runtime, advise},
};
use crate::{DevicePtr, Error, Result, backends::vendor::checked, process::limits, sync::lock};

pub(super) const FLAGS: c_uint = hipHostRegisterPortable | hipHostRegisterMapped;

/// The end of each range, by its start.
static REGISTERED: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

fn claim(start: usize, len: usize) -> Result<()> {
    let (mut all, end) = (lock(&REGISTERED), start.saturating_add(len));
    if all.range(..end).next_back().is_some_and(|(_, &other_end)| other_end > start) {
        return Err(Error::Invalid(format!("some of {start:#x}..{end:#x} is registered already")));
    }
    all.insert(start, end);
    Ok(())
}

/// Where the current GPU sees a byte of pinned memory. Each GPU may have its own address for it.
pub(super) fn on_device(hip: &Runtime, host: *mut u8) -> Result<DevicePtr> {
    let mut ptr = ptr::null_mut();
    // SAFETY: the address is only looked up, and the result is a local.
    unsafe { checked!(hip, hipHostGetDevicePointer(&raw mut ptr, host.cast(), 0)) }?;
    Ok(device_ptr(ptr))
}

impl Gpu {
    /// # Safety
    ///
    /// As for [`Backend::register`](crate::backend::Backend::register).
    pub(super) unsafe fn register(&self, host: NonNull<u8>, len: usize) -> Result<DevicePtr> {
        let (host, mut ptr) = (host.as_ptr().cast(), ptr::null_mut());
        claim(host as usize, len)?;
        // SAFETY: the caller's promise, and the other pointer is to a local.
        let registered = self.enter(|hip| unsafe {
            checked!(hip, hipHostRegister(host, len, FLAGS))?;
            checked!(hip, hipHostGetDevicePointer(&raw mut ptr, host, 0))
                .inspect_err(|_| _ = checked!(hip, hipHostUnregister(host)))
        });
        registered.map(|()| device_ptr(ptr)).map_err(|error| {
            lock(&REGISTERED).remove(&host.addr());
            match error {
                Error::Driver { code: OUT_OF_MEMORY, .. } => limits::out_of_memory(len),
                _ => advise(error, INVALID_VALUE, "HIP says so too if it can't pin that much RAM"),
            }
        })
    }

    /// # Safety
    ///
    /// As for [`Backend::unregister`](crate::backend::Backend::unregister).
    pub(super) unsafe fn unregister(&self, host: NonNull<u8>) -> Result<()> {
        // SAFETY: the caller's promise.
        self.enter(|hip| unsafe { checked!(hip, hipHostUnregister(host.as_ptr().cast())) })?;
        lock(&REGISTERED).remove(&host.addr().get());
        Ok(())
    }
}
