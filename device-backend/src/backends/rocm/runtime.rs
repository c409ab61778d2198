//! HIP's functions, resolved at run time. hip-sys gives the types and constants.
//!
//! Every signature here is the same from 5.2 to 7. `hipMemoryType` and the device properties are
//! not, so nothing uses them.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_ulonglong, c_void},
    mem,
    sync::OnceLock,
};

use hip_sys::hiprt::{
    hipDeviceAttribute_t, hipError_t, hipEvent_t, hipFunction_t, hipIpcMemHandle_t,
    hipMemAccessDesc, hipMemAllocationGranularity_flags, hipMemAllocationProp,
    hipMemGenericAllocationHandle_t, hipMemcpyKind, hipModule_t, hipStream_t,
};

use crate::{
    Error, Result,
    backends::vendor::{Names, checked, functions},
};

/// A `hipError_t`.
pub(super) type HipCode = c_int;
/// A `hipStreamCaptureMode`.
pub(super) type CaptureMode = c_uint;
/// A `hipStreamCallback_t`.
pub(super) type HipCallback = unsafe extern "C" fn(hipStream_t, HipCode, *mut c_void);

pub(super) const INVALID_VALUE: HipCode = hipError_t::hipErrorInvalidValue as HipCode;
pub(super) const OUT_OF_MEMORY: HipCode = hipError_t::hipErrorOutOfMemory as HipCode;
pub(super) const NOT_READY: HipCode = hipError_t::hipErrorNotReady as HipCode;

const HIP: Names = Names {
    product: "ROCm 5.2 or later",
    setting: "MEMLANE_HIP_LIBRARY",
    // The last is the only name that PyTorch's wheels ship.
    files: &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"],
    toolkit: Some(super::TOOLKIT),
    in_wheel: "torch/lib",
};

functions!(Runtime {
    hipGetErrorString(HipCode) -> *const c_char;
    hipGetLastError();
    hipRuntimeGetVersion(*mut c_int);
    hipGetDeviceCount(*mut c_int);
    hipDeviceGetName(*mut c_char, c_int, c_int);
    hipDeviceGetPCIBusId(*mut c_char, c_int, c_int);
    hipDeviceGetAttribute(*mut c_int, hipDeviceAttribute_t, c_int);
    hipGetDevice(*mut c_int);
    hipSetDevice(c_int);
    hipDeviceSynchronize();
    hipDevicePrimaryCtxGetState(c_int, *mut c_uint, *mut c_int);
    hipDeviceCanAccessPeer(*mut c_int, c_int, c_int);
    hipDeviceEnablePeerAccess(c_int, c_uint);
    hipThreadExchangeStreamCaptureMode(*mut CaptureMode);
    hipMemGetInfo(*mut usize, *mut usize);
    hipMalloc(*mut *mut c_void, usize);
    hipFree(*mut c_void);
    hipMemGetAddressRange(*mut *mut c_void, *mut usize, *mut c_void);
    hipIpcGetMemHandle(*mut hipIpcMemHandle_t, *mut c_void);
    hipIpcOpenMemHandle(*mut *mut c_void, hipIpcMemHandle_t, c_uint);
    hipIpcCloseMemHandle(*mut c_void);
    hipHostRegister(*mut c_void, usize, c_uint);
    hipHostUnregister(*mut c_void);
    hipHostGetDevicePointer(*mut *mut c_void, *mut c_void, c_uint);
    hipStreamCreateWithFlags(*mut hipStream_t, c_uint);
    hipStreamCreateWithPriority(*mut hipStream_t, c_uint, c_int);
    hipDeviceGetStreamPriorityRange(*mut c_int, *mut c_int);
    hipGetStreamDeviceId(hipStream_t) -> c_int;
    hipStreamDestroy(hipStream_t);
    hipStreamQuery(hipStream_t);
    hipStreamSynchronize(hipStream_t);
    hipStreamWaitEvent(hipStream_t, hipEvent_t, c_uint);
    hipStreamAddCallback(hipStream_t, HipCallback, *mut c_void, c_uint);
    hipEventCreateWithFlags(*mut hipEvent_t, c_uint);
    hipEventDestroy(hipEvent_t);
    hipEventRecord(hipEvent_t, hipStream_t);
    hipEventQuery(hipEvent_t);
    hipMemcpyAsync(*mut c_void, *const c_void, usize, hipMemcpyKind, hipStream_t);
    hipMemsetAsync(*mut c_void, c_int, usize, hipStream_t);
    hipMemGetAllocationGranularity(
        *mut usize, *const hipMemAllocationProp, hipMemAllocationGranularity_flags
    );
    hipMemAddressReserve(*mut *mut c_void, usize, usize, *mut c_void, c_ulonglong);
    hipMemAddressFree(*mut c_void, usize);
    hipMemCreate(
        *mut hipMemGenericAllocationHandle_t, usize, *const hipMemAllocationProp, c_ulonglong
    );
    hipMemRelease(hipMemGenericAllocationHandle_t);
    hipMemMap(*mut c_void, usize, usize, hipMemGenericAllocationHandle_t, c_ulonglong);
    hipMemSetAccess(*mut c_void, usize, *const hipMemAccessDesc, usize);
    hipMemUnmap(*mut c_void, usize);
    hipModuleLoadData(*mut hipModule_t, *const c_void);
    hipModuleGetFunction(*mut hipFunction_t, hipModule_t, *const c_char);
    hipModuleLaunchKernel(
        hipFunction_t, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, hipStream_t,
        *mut *mut c_void, *mut *mut c_void
    );
});

/// The major and the minor number.
pub(super) type Version = (c_int, c_int);

/// Decodes `HIP_VERSION`.
pub(super) const fn version_of(number: c_int) -> Version {
    (number / 10_000_000, number / 100_000 % 100)
}

impl Runtime {
    /// The first call's outcome stands for the life of the process.
    pub(super) fn get() -> Result<&'static Self> {
        static RUNTIME: OnceLock<Result<Runtime>> = OnceLock::new();
        let load = || {
            Self::resolve(HIP.open().map_err(unavailable)?).map_err(|symbol| {
                let Names { product, setting, .. } = HIP;
                unavailable(format!(
                    "the library found for HIP lacks {symbol}; set {setting} to that of {product}"
                ))
            })
        };
        RUNTIME.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    pub(super) fn version(&self) -> Result<Version> {
        let mut number = 0;
        // SAFETY: the pointer is to a local.
        unsafe { checked!(self, hipRuntimeGetVersion(&raw mut number)) }?;
        Ok(version_of(number))
    }

    /// The file that was loaded. A machine often has several.
    pub(super) fn path(&self) -> String {
        // SAFETY: zeros are a valid `Dl_info`, and its name lives as long as the library.
        unsafe {
            let mut info: libc::Dl_info = mem::zeroed();
            match libc::dladdr(self.hipMalloc as *const c_void, &raw mut info) {
                0 => HIP.files[0].into(),
                _ => CStr::from_ptr(info.dli_fname).to_string_lossy().into_owned(),
            }
        }
    }

    /// HIP keeps a failure as the thread's last error, which a framework would take for its own at
    /// its next launch. So this clears it.
    pub(super) fn check(&self, call: &'static str, code: HipCode) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: neither has a precondition, and a text is a static C string.
        let message = unsafe {
            (self.hipGetLastError)();
            match (self.hipGetErrorString)(code) {
                text if text.is_null() => "an unknown error".into(),
                text => CStr::from_ptr(text).to_string_lossy().into_owned(),
            }
        };
        Err(Error::Driver { call, code, message })
    }

    /// [`check`](Self::check), for a call to which `no` is an answer and not a failure.
    pub(super) fn ask(&self, call: &'static str, code: HipCode, no: HipCode) -> Result<bool> {
        if code != no {
            return self.check(call, code).map(|()| true);
        }
        // SAFETY: no precondition.
        unsafe { (self.hipGetLastError)() };
        Ok(false)
    }
}

pub(super) fn unavailable(reason: String) -> Error {
    Error::Unavailable { backend: "rocm".into(), reason }
}

/// Adds what to try to an error that has this code.
pub(super) fn advise(mut error: Error, on: HipCode, advice: &str) -> Error {
    if let Error::Driver { code, message, .. } = &mut error
        && *code == on
    {
        *message = format!("{message}; {advice}");
    }
    error
}
