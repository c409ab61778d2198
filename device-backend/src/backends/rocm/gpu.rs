//! One GPU, and making it current on whichever thread calls.

use std::ffi::{CStr, c_int};

use hip_sys::hiprt::{hipDeviceAttribute_t, hipStreamCaptureMode};

use super::runtime::{CaptureMode, OUT_OF_MEMORY, Runtime, Version, unavailable};
use crate::{
    Error, MemoryInfo, Result,
    backends::vendor::{InLibrary, checked},
};

pub(super) const RELAXED: CaptureMode = hipStreamCaptureMode::hipStreamCaptureModeRelaxed as _;

pub(super) struct Gpu {
    pub(super) runtime: &'static Runtime,
    pub(super) ordinal: c_int,
    pub(super) version: Version,
    pub(super) description: String,
}

/// The runtime, and how many GPUs it has: at least one.
fn start() -> Result<(&'static Runtime, usize)> {
    let (hip, mut count) = (Runtime::get()?, 0);
    // This starts the runtime. With no card, `hipInit` answers differently in each version.
    // SAFETY: the pointer is to a local.
    let counted = unsafe { checked!(hip, hipGetDeviceCount(&raw mut count)) };
    let count = usize::try_from(count).unwrap_or(0);
    if counted.is_err() || count == 0 {
        let path = hip.path();
        let cause = counted.err().map_or(String::new(), |error| format!(" ({error})"));
        return Err(unavailable(format!(
            "{path} finds no card{cause}; check HIP_VISIBLE_DEVICES, and that this user may \
                 open /dev/kfd and /dev/dri"
        )));
    }
    Ok((hip, count))
}

/// The calling thread's current GPU.
pub(crate) fn current_ordinal() -> Result<usize> {
    let (_inside, (hip, _), mut ordinal) = (InLibrary::enter()?, start()?, 0);
    // SAFETY: the pointer is to a local.
    unsafe { checked!(hip, hipGetDevice(&raw mut ordinal)) }?;
    Ok(usize::try_from(ordinal).unwrap_or(0))
}

impl Gpu {
    pub(super) fn open(ordinal: usize) -> Result<Self> {
        let (hip, count) = start()?;
        let path = hip.path();
        let index = c_int::try_from(ordinal).ok().filter(|_| ordinal < count);
        let ordinal = index.ok_or(Error::NoSuchDevice { backend: "rocm", ordinal, count })?;

        let (version @ (major, minor), mut name) = (hip.version()?, [0u8; 256]);
        // SAFETY: `name` has room for a NUL besides.
        unsafe { checked!(hip, hipDeviceGetName(name.as_mut_ptr().cast(), 255, ordinal)) }?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        let description = format!("{name} (device {ordinal}, HIP {major}.{minor} in {path})");
        Ok(Self { runtime: hip, ordinal, version, description })
    }

    pub(super) fn pci_address(&self) -> Option<String> {
        let (_inside, hip, mut text) = (InLibrary::enter().ok()?, self.runtime, [0u8; 32]);
        // SAFETY: `text` has room for a NUL besides.
        unsafe { checked!(hip, hipDeviceGetPCIBusId(text.as_mut_ptr().cast(), 31, self.ordinal)) }
            .ok()?;
        Some(CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.into())
    }

    /// The ordinals of the other visible GPUs.
    pub(super) fn others(&self) -> Result<Vec<c_int>> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        self.enter(|hip| unsafe { checked!(hip, hipGetDeviceCount(&raw mut count)) })?;
        Ok((0..count).filter(|&other| other != self.ordinal).collect())
    }

    /// The other GPUs that can reach this one's memory.
    pub(super) fn peers(&self) -> Result<Vec<c_int>> {
        let mut peers = Vec::new();
        for other in self.others()? {
            let mut can = 0;
            // SAFETY: the pointer is to a local.
            self.enter(|hip| unsafe {
                checked!(hip, hipDeviceCanAccessPeer(&raw mut can, other, self.ordinal))
            })?;
            peers.extend((can != 0).then_some(other));
        }
        Ok(peers)
    }

    pub(super) fn attribute(&self, which: hipDeviceAttribute_t) -> Result<c_int> {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        unsafe {
            checked!(self.runtime, hipDeviceGetAttribute(&raw mut value, which, self.ordinal))
        }?;
        Ok(value)
    }

    pub(super) fn memory_info(&self) -> Result<MemoryInfo> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        self.enter(|hip| unsafe { checked!(hip, hipMemGetInfo(&raw mut free, &raw mut total)) })?;
        Ok(MemoryInfo::new(free as u64, total as u64))
    }

    /// Turns the runtime's "out of memory" into an error that has the requested and the free bytes.
    pub(super) fn explain(&self, error: Error, asked: usize) -> Error {
        match error {
            Error::Driver { code: OUT_OF_MEMORY, .. } => {
                Error::out_of_device_memory(asked, self.memory_info())
            }
            other => other,
        }
    }

    /// Runs calls on this GPU, and leaves the thread's choice of device as it was. HIP has no
    /// contexts: each thread has a current device, which starts as 0.
    ///
    /// They run in relaxed capture mode, so that they can't ruin another thread's capture of a graph.
    pub(super) fn enter<T>(&self, calls: impl FnOnce(&Runtime) -> Result<T>) -> Result<T> {
        let _inside = InLibrary::enter()?;
        let (hip, mut before, mut mode) = (self.runtime, 0, RELAXED);
        // SAFETY: the pointers are to locals.
        unsafe {
            checked!(hip, hipGetDevice(&raw mut before))?;
            if before != self.ordinal {
                checked!(hip, hipSetDevice(self.ordinal))?;
            }
            let exchanged = checked!(hip, hipThreadExchangeStreamCaptureMode(&raw mut mode));
            let result = calls(hip);
            if exchanged.is_ok() {
                let _ = checked!(hip, hipThreadExchangeStreamCaptureMode(&raw mut mode));
            }
            if before != self.ordinal {
                let _ = checked!(hip, hipSetDevice(before));
            }
            result
        }
    }
}
