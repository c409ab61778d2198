//! A GPU's primary context, and making it current on whichever thread calls.

use std::{ffi::CStr, ptr, thread};

use cudarc::driver::sys::{CUcontext, CUdevice, CUdevice_attribute, CUstreamCaptureMode};

use super::{
    OUT_OF_MEMORY,
    driver::{Driver, unavailable},
};
use crate::{
    Error, MemoryInfo, Result,
    backends::vendor::{InLibrary, checked},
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

/// The ordinal of the calling thread's context, or 0 if it has none.
pub(crate) fn current_ordinal() -> Result<usize> {
    let (driver, mut context, mut device) = (Driver::get()?, ptr::null_mut(), 0);
    let _inside = InLibrary::enter()?;
    // SAFETY: the pointers are to locals.
    unsafe {
        checked!(driver, cuCtxGetCurrent(&raw mut context))?;
        if context.is_null() {
            return Ok(0);
        }
        checked!(driver, cuCtxGetDevice(&raw mut device))?;
    }
    Ok(driver.devices()?.iter().position(|&it| it == device).unwrap_or(0))
}

/// Our own threads keep the first context that they enter, which spares later calls the switch.
fn is_our_thread() -> bool {
    thread::current().name().is_some_and(|name| name.starts_with("memlane-"))
}

impl Context {
    pub(super) fn open(ordinal: usize) -> Result<Self> {
        let driver = Driver::get()?;
        let devices = driver.devices()?;
        let count = devices.len();
        if count == 0 {
            return Err(unavailable("the driver finds no card; check CUDA_VISIBLE_DEVICES".into()));
        }
        let device =
            *devices.get(ordinal).ok_or(Error::NoSuchDevice { backend: "cuda", ordinal, count })?;

        let (mut version, mut handle, mut name) = (0, ptr::null_mut(), [0u8; 256]);
        // SAFETY: the pointers are to locals, and `name` has room for a NUL besides.
        unsafe {
            checked!(driver, cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            checked!(driver, cuDriverGetVersion(&raw mut version))?;
            checked!(driver, cuDevicePrimaryCtxRetain(&raw mut handle, device))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        let (major, minor) = (version / 1000, version % 1000 / 10);
        let description = format!("{name} (device {ordinal}, CUDA {major}.{minor})");
        Ok(Self { driver, device, handle, description })
    }

    pub(super) fn pci_address(&self) -> Option<String> {
        let (_inside, driver, mut text) = (InLibrary::enter().ok()?, self.driver, [0u8; 32]);
        // SAFETY: `text` has room for a NUL besides.
        unsafe { checked!(driver, cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 31, self.device)) }
            .ok()?;
        Some(CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.into())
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

    /// The other GPUs that can reach this one's memory. Asking starts none of them.
    pub(super) fn peers(&self) -> Result<Vec<CUdevice>> {
        let (driver, mut peers) = (self.driver, Vec::new());
        for other in driver.devices()?.into_iter().filter(|&other| other != self.device) {
            let mut can = 0;
            // SAFETY: the pointer is to a local.
            unsafe { checked!(driver, cuDeviceCanAccessPeer(&raw mut can, other, self.device)) }?;
            peers.extend((can != 0).then_some(other));
        }
        Ok(peers)
    }

    pub(super) fn memory_info(&self) -> Result<MemoryInfo> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        self.enter(|d| unsafe { checked!(d, cuMemGetInfo_v2(&raw mut free, &raw mut total)) })?;
        Ok(MemoryInfo::new(free as u64, total as u64))
    }

    /// Turns the driver's "out of memory" into an error that has the requested and the free bytes.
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
            // Restore even a null context. The CUDA runtime would use GPU 0 on such a thread, but our
            // GPU if we left our context current.
            if before != self.handle && !(before.is_null() && is_our_thread()) {
                (driver.cuCtxSetCurrent)(before);
            }
            result
        }
    }
}
