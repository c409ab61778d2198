//! The driver's functions, resolved at run time.
//!
//! cudarc gives the types and constants, but not the calls: how it loads the driver is the user's
//! choice, and it panics on a missing symbol.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    ptr,
    sync::OnceLock,
};

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdeviceptr, CUevent, CUfunction, CUgraph, CUgraphExec, CUhostFn,
    CUmodule, CUstream,
};
use libloading::Library;

use super::{
    ipc::Handle,
    virtual_memory::{Access, Properties},
};
use crate::{
    Error, Result,
    backends::vendor::{checked, functions},
};

/// A `CUresult`.
pub(super) type CudaCode = c_int;

functions!(Driver {
    cuInit(c_uint);
    cuGetErrorString(CudaCode, *mut *const c_char);
    cuDriverGetVersion(*mut c_int);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice);
    cuDeviceGetAttribute(*mut c_int, c_uint, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxGetState(CUdevice, *mut c_uint, *mut c_int);
    cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
    cuCtxGetDevice(*mut CUdevice);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxSetCurrent(CUcontext);
    cuCtxSynchronize();
    cuThreadExchangeStreamCaptureMode(*mut c_uint);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemGetAddressRange_v2(*mut CUdeviceptr, *mut usize, CUdeviceptr);
    cuIpcGetMemHandle(*mut Handle, CUdeviceptr);
    cuIpcOpenMemHandle_v2(*mut CUdeviceptr, Handle, c_uint);
    cuIpcCloseMemHandle(CUdeviceptr);
    cuCtxEnablePeerAccess(CUcontext, c_uint);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, c_uint);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
    cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);
    cuStreamGetCtx(CUstream, *mut CUcontext);
    cuStreamIsCapturing(CUstream, *mut c_uint);
    cuStreamGetCaptureInfo_v2(
        CUstream, *mut c_uint, *mut u64, *mut CUgraph, *mut *const c_void, *mut usize
    );
    cuStreamBeginCapture_v2(CUstream, c_uint);
    cuStreamEndCapture(CUstream, *mut CUgraph);
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    cuGraphDestroy(CUgraph);
    cuGraphLaunch(CUgraphExec, CUstream);
    cuGraphExecDestroy(CUgraphExec);
    cuStreamDestroy_v2(CUstream);
    cuStreamSynchronize(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuLaunchHostFunc(CUstream, CUhostFn, *mut c_void);
    cuMemGetAllocationGranularity(*mut usize, *const Properties, c_uint);
    cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, u64);
    cuMemAddressFree(CUdeviceptr, usize);
    cuMemCreate(*mut u64, usize, *const Properties, u64);
    cuMemRelease(u64);
    cuMemMap(CUdeviceptr, usize, usize, u64, u64);
    cuMemSetAccess(CUdeviceptr, usize, *const Access, usize);
    cuMemUnmap(CUdeviceptr, usize);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
        *mut *mut c_void, *mut *mut c_void
    );
} optional {
    cuCtxRecordEvent(CUcontext, CUevent);
});

impl Driver {
    /// The initialised driver. The first call's outcome stands for the life of the process.
    pub(super) fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(|| Self::load("libcuda.so.1")).as_ref().map_err(Clone::clone)
    }

    fn load(name: &str) -> Result<Self> {
        // SAFETY: the driver's initialisers are meant to be run by `dlopen`.
        let library = unsafe { Library::new(name) }.map_err(|error| {
            let cause =
                std::error::Error::source(&error).map_or(error.to_string(), |e| e.to_string());
            unavailable(format!("{cause}; install the NVIDIA driver"))
        })?;
        let driver = Self::resolve(library).map_err(|symbol| {
            unavailable(format!("{name} lacks {symbol}; update the NVIDIA driver"))
        })?;
        // SAFETY: no precondition.
        if let Err(error) = unsafe { checked!(driver, cuInit(0)) } {
            return Err(unavailable(format!("{error}; check nvidia-smi and CUDA_VISIBLE_DEVICES")));
        }
        Ok(driver)
    }

    /// Every visible GPU, by ordinal.
    pub(super) fn devices(&self) -> Result<Vec<CUdevice>> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { checked!(self, cuDeviceGetCount(&raw mut count)) }?;
        let get = |ordinal| {
            let mut device = 0;
            // SAFETY: the pointer is to a local.
            unsafe { checked!(self, cuDeviceGet(&raw mut device, ordinal)) }.map(|()| device)
        };
        (0..count).map(get).collect()
    }

    pub(super) fn check(&self, call: &'static str, code: CudaCode) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut text = ptr::null();
        // SAFETY: on success the driver gives a static C string.
        let message = unsafe {
            match (self.cuGetErrorString)(code, &raw mut text) {
                0 if !text.is_null() => CStr::from_ptr(text).to_string_lossy().into_owned(),
                _ => "an unknown error".into(),
            }
        };
        Err(Error::Driver { call, code, message })
    }
}

pub(super) fn unavailable(reason: String) -> Error {
    Error::Unavailable { backend: "cuda".into(), reason }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reason(library: &str) -> String {
        match Driver::load(library) {
            Err(Error::Unavailable { reason, .. }) => reason,
            _ => panic!("{library} passed for a driver"),
        }
    }

    #[test]
    fn a_missing_driver_is_named() {
        assert!(reason("libcuda-absent.so.1").contains("libcuda-absent.so.1"));
    }

    #[test]
    fn a_missing_function_is_named() {
        assert!(reason("libc.so.6").contains("lacks cuInit"));
    }
}
