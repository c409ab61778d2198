//! Loading and launching our kernels, which are embedded as PTX so that building needs no toolkit.

use std::{
    ffi::{CStr, c_void},
    ptr,
    sync::Arc,
};

use cudarc::driver::sys::CUdevice_attribute;

use super::{context::Context, cu_stream};
use crate::{
    Error, RawStream, Result,
    backends::vendor::{
        checked,
        kernels::{Function, Grid, Launcher, Loaded, Module, Source},
    },
    contract::ability::KERNELS,
};

pub(super) fn load_kernels(context: &Arc<Context>) -> Result<Loaded> {
    use CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM as SAME;
    if !context.has(SAME) {
        let reason = "the device sees pinned memory at other addresses than the host".into();
        return Err(Error::Unsupported { ability: KERNELS, reason });
    }
    Loaded::new(context.clone(), None)
}

// SAFETY: the driver makes the trait's promises.
unsafe impl Launcher for Context {
    fn load(&self, source: &'static Source) -> Result<Module> {
        let (mut module, ptx) = (ptr::null_mut(), source.ptx.as_ptr().cast());
        // SAFETY: the PTX ends in a NUL, and the other pointer is to a local.
        self.enter(|d| unsafe { checked!(d, cuModuleLoadData(&raw mut module, ptx)) })?;
        Ok(Module(module.expose_provenance()))
    }

    unsafe fn function(&self, module: Module, name: &CStr) -> Result<Function> {
        let (mut function, module) = (ptr::null_mut(), ptr::with_exposed_provenance_mut(module.0));
        // SAFETY: the caller vouches for the module, and the result is a local.
        self.enter(|d| unsafe {
            checked!(d, cuModuleGetFunction(&raw mut function, module, name.as_ptr()))
        })?;
        Ok(Function(function.expose_provenance()))
    }

    unsafe fn launch(
        &self,
        stream: RawStream,
        function: Function,
        Grid { blocks: [x, y], threads }: Grid,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let (function, stream) = (ptr::with_exposed_provenance_mut(function.0), cu_stream(stream));
        let (arguments, none) = (arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the caller's promise.
        self.enter(|d| unsafe {
            checked!(
                d,
                cuLaunchKernel(function, x, y, 1, threads, 1, 1, 0, stream, arguments, none)
            )
        })
    }
}
