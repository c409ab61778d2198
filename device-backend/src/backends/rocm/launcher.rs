//! Compiling, loading and launching our kernels.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    ffi::{CStr, c_void},
    ptr,
    sync::{Arc, Mutex, OnceLock},
};

use super::{bench::PinnedBench, compiler::Compiler, gpu::Gpu, hip_stream, pinned};
use crate::{
    Address, RawStream, Result, SpanCopy,
    backends::vendor::{
        LongCall, checked,
        kernels::{Function, Grid, Launcher, Loaded, Module, Source},
        watch_for_exit,
    },
    sync::lock,
};

/// Compiles the kernels with the machine's own hipRTC. Its version may be untested, so the kernels are
/// tested on a known pattern before use.
pub(super) fn load_kernels(gpu: &Arc<Gpu>) -> Result<Loaded> {
    let compiler = Compiler::get(gpu.runtime)?;
    let launcher = HipLauncher { gpu: gpu.clone(), compiler, codes: Mutex::default() };
    Loaded::new(Arc::new(launcher), Some(Box::new(PinnedBench::new(gpu))))
}

/// A source's code. It is never freed, as HIP may read it long after the load.
type Code = Result<&'static [u8]>;

struct HipLauncher {
    gpu: Arc<Gpu>,
    compiler: &'static Compiler,
    /// By the source's name.
    codes: Mutex<BTreeMap<&'static str, Arc<OnceLock<Code>>>>,
}

impl HipLauncher {
    fn code(&self, source: &'static Source) -> Code {
        let compile = || {
            let code = self.gpu.enter(|_| {
                let _compiling = LongCall::begin();
                self.compiler.compile(source, None)
            });
            // The compiler adds exit handlers as it goes.
            watch_for_exit();
            Ok(&*code?.leak())
        };
        let cell = lock(&self.codes).entry(source.name).or_default().clone();
        cell.get_or_init(compile).clone()
    }
}

// SAFETY: the runtime makes the trait's promises.
unsafe impl Launcher for HipLauncher {
    fn prepare(&self, source: &'static Source) {
        let _ = self.code(source);
    }

    fn load(&self, source: &'static Source) -> Result<Module> {
        let (mut module, code) = (ptr::null_mut(), self.code(source)?.as_ptr().cast());
        // SAFETY: the code is the compiler's, and the other pointer is to a local.
        self.gpu.enter(|hip| unsafe { checked!(hip, hipModuleLoadData(&raw mut module, code)) })?;
        Ok(Module(module.expose_provenance()))
    }

    unsafe fn function(&self, module: Module, name: &CStr) -> Result<Function> {
        let (mut function, module) = (ptr::null_mut(), ptr::with_exposed_provenance_mut(module.0));
        // SAFETY: the caller vouches for the module, and the result is a local.
        self.gpu.enter(|hip| unsafe {
            checked!(hip, hipModuleGetFunction(&raw mut function, module, name.as_ptr()))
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
        let (function, stream) = (ptr::with_exposed_provenance_mut(function.0), hip_stream(stream));
        let (arguments, none) = (arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the caller's promise.
        self.gpu.enter(|hip| unsafe {
            checked!(
                hip,
                hipModuleLaunchKernel(function, x, y, 1, threads, 1, 1, 0, stream, arguments, none)
            )
        })
    }

    fn as_kernels_see<'a>(&self, spans: &'a [SpanCopy]) -> Result<Cow<'a, [SpanCopy]>> {
        self.gpu.enter(|hip| {
            let on_device = |address| match address {
                Address::Host(host) => pinned::on_device(hip, host).map(Address::Device),
                Address::Device(_) => Ok(address),
            };
            let translate = |&SpanCopy { dst, src, len }| {
                Ok(SpanCopy { dst: on_device(dst)?, src: on_device(src)?, len })
            };
            spans.iter().map(translate).collect()
        })
    }
}
