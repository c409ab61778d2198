//! A GPU's primary context, and making it current on whichever thread calls.

use std::{ffi::CStr, ptr};

use cudarc::driver::sys::{CUcontext, CUdevice, CUdevice_attribute, CUstreamCaptureMode};

use super::{
    OUT_OF_MEMORY,
    driver::{Driver, unavailable},
};
use crate::{
    Error, MemoryInfo, Result,
    vendor::{InLibrary, checked},
};

/// Retained for the life of the process.
pub(super) struct Context {
    pub(super) driver: &'static Driver,
    pub(super) device: CUdevice,
    pub(super) handle: CUcontext,
    pub(super) description: String,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(super) fn open(ordinal: usize) -> Result<Self> {
        let driver = Driver::get()?;
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { checked!(driver, cuDeviceGetCount(&raw mut count)) }?;
        let count = usize::try_from(count).unwrap_or(0);
        if count == 0 {
            return Err(unavailable("the driver finds no card; check CUDA_VISIBLE_DEVICES".into()));
        }
        let index = i32::try_from(ordinal).ok().filter(|_| ordinal < count);
        let index = index.ok_or(Error::NoSuchDevice { backend: "cuda", ordinal, count })?;

        let (mut device, mut version, mut handle, mut name) = (0, 0, ptr::null_mut(), [0u8; 256]);
        // SAFETY: the pointers are to locals, and `name` has room for a NUL besides.
        unsafe {
            checked!(driver, cuDeviceGet(&raw mut device, index))?;
            checked!(driver, cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            checked!(driver, cuDriverGetVersion(&raw mut version))?;
            checked!(driver, cuDevicePrimaryCtxRetain(&raw mut handle, device))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        let (major, minor) = (version / 1000, version % 1000 / 10);
        let description = format!("{name} (device {ordinal}, CUDA {major}.{minor})");
        Ok(Self { driver, device, handle, description })
    }

    /// A driver that is too old to know the attribute answers no.
    pub(super) fn has(&self, attribute: CUdevice_attribute) -> bool {
        let (driver, mut value) = (self.driver, 0);
        // SAFETY: the pointer is to a local.
        let asked = unsafe {
            checked!(driver, cuDeviceGetAttribute(&raw mut value, attribute as u32, self.device))
        };
        asked.is_ok() && value != 0
    }

    pub(super) fn memory_info(&self) -> Result<MemoryInfo> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        self.enter(|d| unsafe { checked!(d, cuMemGetInfo_v2(&raw mut free, &raw mut total)) })?;
        Ok(MemoryInfo::new(free as u64, total as u64))
    }

    /// Gives the driver's "out of memory" its numbers.
    pub(super) fn explain(&self, error: Error, asked: usize) -> Error {
        match error {
            Error::Driver { code: OUT_OF_MEMORY, .. } => {
                Error::out_of_device_memory(asked, self.memory_info())
            }
            other => other,
        }
    }

    /// Runs driver calls in this context, and leaves the thread's choice of device as it was.
    ///
    /// They run in relaxed capture mode. Otherwise, while any thread captures a graph, our waits
    /// and allocations on unrelated streams would fail and ruin that capture.
    pub(super) fn enter<T>(&self, calls: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        let _inside = InLibrary::enter()?;
        let (driver, mut before) = (self.driver, ptr::null_mut());
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        // SAFETY: the pointers are to locals, and both contexts are alive.
        unsafe {
            checked!(driver, cuCtxGetCurrent(&raw mut before))?;
            if before != self.handle {
                checked!(driver, cuCtxSetCurrent(self.handle))?;
            }
            let exchanged = (driver.cuThreadExchangeStreamCaptureMode)(&raw mut mode) == 0;
            let result = calls(driver);
            if exchanged {
                (driver.cuThreadExchangeStreamCaptureMode)(&raw mut mode);
            }
            // A thread that had no context keeps ours, which spares later calls the switch.
            if before != self.handle && !before.is_null() {
                (driver.cuCtxSetCurrent)(before);
            }
            result
        }
    }
}
