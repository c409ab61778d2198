//! The CUDA backend.

mod all_work;
mod collectives;
mod context;
mod cufile;
mod driver;
mod graphs;
#[cfg(feature = "cudarc-0_19")]
mod interop;
mod ipc;
mod launcher;
mod virtual_memory;

use std::{
    ffi::c_void,
    ptr::{self, NonNull},
    sync::{Arc, Mutex},
};

use context::Context;
pub(crate) use context::current_ordinal;
use cudarc::driver::sys::{
    CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE, CUevent, CUevent_flags, CUresult,
    CUstream, CUstream_flags,
};
use driver::{CudaCode, Driver};

use crate::{
    Address, DevicePtr, Error, MemoryInfo, RawStream, Result,
    backend::{
        AllWork, Backend, Collectives, DirectIo, Graphs, HostFn, Ipc, Kernels, RawEvent,
        VirtualMemory,
    },
    backends::vendor::{ByHandle, Handles, checked, kernels::Loaded, nccl::Nccl, outlast_exit},
    process::limits,
    sync,
};

const OUT_OF_MEMORY: CudaCode = CUresult::CUDA_ERROR_OUT_OF_MEMORY as CudaCode;
const NOT_READY: CudaCode = CUresult::CUDA_ERROR_NOT_READY as CudaCode;
const PER_THREAD_STREAM: RawStream = RawStream(2);

pub(crate) struct Cuda {
    context: Arc<Context>,
    mapper: Option<virtual_memory::CudaMapper>,
    kernels: Result<Loaded>,
    ipc: ByHandle<Context>,
    nccl: Nccl<Arc<Context>>,
    /// Streams that were dropped while they were part of a capture, which destroying them might
    /// invalidate. They are destroyed along with the first stream that is dropped after the capture.
    retired: Mutex<Vec<RawStream>>,
}

fn cu_stream(stream: RawStream) -> CUstream {
    ptr::with_exposed_provenance_mut(stream.0)
}

fn cu_event(event: RawEvent) -> CUevent {
    ptr::with_exposed_provenance_mut(event.0)
}

impl Cuda {
    pub(crate) fn new(ordinal: usize) -> Result<Self> {
        let context = Arc::new(Context::open(ordinal)?);
        let kernels = launcher::load_kernels(&context)
            .inspect_err(|error| tracing::warn!(%error, "small spans will be copied one by one"));
        Ok(Self {
            mapper: virtual_memory::CudaMapper::new(&context),
            kernels,
            ipc: ByHandle(context.clone()),
            nccl: Nccl(context.clone()),
            retired: Mutex::default(),
            context,
        })
    }

    /// Runs a wait. A crashed kernel fails it only once the context has stopped, but other causes
    /// fail it while the work runs on, so a failure waits for the whole context.
    fn wait(&self, wait: impl FnOnce(&Driver) -> Result<()>) -> Result<()> {
        // SAFETY: no precondition.
        let wait_for_all = |d: &Driver| unsafe { checked!(d, cuCtxSynchronize()) };
        self.context
            .enter(wait)
            .inspect_err(|_| _ = self.context.enter(wait_for_all).inspect_err(|_| outlast_exit()))
    }
}

// SAFETY: the driver makes each of the trait's promises, but for failed waits, which `wait` mends.
#[expect(
    clippy::undocumented_unsafe_blocks,
    reason = "each passes on its caller's promise, with pointers to locals for the results"
)]
unsafe impl Backend for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn description(&self) -> String {
        self.context.description.clone()
    }

    fn pci_address(&self) -> Option<String> {
        self.context.pci_address()
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        self.context.memory_info()
    }

    fn alloc(&self, len: usize) -> Result<DevicePtr> {
        self.context.alloc_block(len)
    }

    unsafe fn free(&self, ptr: DevicePtr, _len: usize) -> Result<()> {
        unsafe { self.context.free_block(ptr) }
    }

    unsafe fn register(&self, host: NonNull<u8>, len: usize) -> Result<DevicePtr> {
        let (host, mut ptr) = (host.as_ptr().cast(), 0);
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        let registered = self.context.enter(|d| unsafe {
            checked!(d, cuMemHostRegister_v2(host, len, flags))?;
            checked!(d, cuMemHostGetDevicePointer_v2(&raw mut ptr, host, 0))
                .inspect_err(|_| _ = (d.cuMemHostUnregister)(host))
        });
        registered.map(|()| DevicePtr::new(ptr)).map_err(|error| match error {
            Error::Driver { code: OUT_OF_MEMORY, .. } => limits::out_of_memory(len),
            other => other,
        })
    }

    unsafe fn unregister(&self, host: NonNull<u8>) -> Result<()> {
        self.context.enter(|d| unsafe { checked!(d, cuMemHostUnregister(host.as_ptr().cast())) })
    }

    fn create_stream(&self) -> Result<RawStream> {
        let (mut stream, flags) = (ptr::null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        self.context.enter(|d| unsafe { checked!(d, cuStreamCreate(&raw mut stream, flags)) })?;
        Ok(RawStream(stream.expose_provenance()))
    }

    fn create_priority_stream(&self) -> Result<RawStream> {
        let (mut stream, flags) = (ptr::null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        let (mut least, mut greatest) = (0, 0);
        self.context.enter(|d| unsafe {
            checked!(d, cuCtxGetStreamPriorityRange(&raw mut least, &raw mut greatest))?;
            checked!(d, cuStreamCreateWithPriority(&raw mut stream, flags, greatest))
        })?;
        Ok(RawStream(stream.expose_provenance()))
    }

    unsafe fn accept_stream(&self, stream: RawStream) -> Result<()> {
        if stream == PER_THREAD_STREAM {
            return Err(Error::per_thread_stream());
        }
        // Asking a capturing stream for its context may invalidate the capture, so skip the check. If
        // the stream is of another context, the first event that is recorded on it fails.
        if let Ok(Some(_)) = unsafe { self.context.capture_of(stream) } {
            return Ok(());
        }
        let mut context = ptr::null_mut();
        self.context.enter(|d| unsafe {
            checked!(d, cuStreamGetCtx(cu_stream(stream), &raw mut context))
        })?;
        if context == self.context.handle {
            return Ok(());
        }
        let device = self.description();
        Err(Error::Invalid(format!("the stream isn't in the primary context of {device}")))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        let mut streams = std::mem::take(&mut *sync::lock(&self.retired));
        streams.push(stream);
        let destroy = |stream| {
            if let Ok(Some(_)) = unsafe { self.context.capture_of(stream) } {
                sync::lock(&self.retired).push(stream);
                return Ok(());
            }
            self.context.enter(|d| unsafe { checked!(d, cuStreamDestroy_v2(cu_stream(stream))) })
        };
        streams.into_iter().map(destroy).fold(Ok(()), Result::and)
    }

    unsafe fn sync_stream(&self, stream: RawStream) -> Result<()> {
        self.wait(|d| unsafe { checked!(d, cuStreamSynchronize(cu_stream(stream))) })
    }

    fn create_event(&self) -> Result<RawEvent> {
        // Not `CU_EVENT_BLOCKING_SYNC`: with 56 such events ahead of a busy stream, recording one
        // more blocks the thread that queues the work.
        let (mut event, flags) = (ptr::null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        self.context.enter(|d| unsafe { checked!(d, cuEventCreate(&raw mut event, flags)) })?;
        Ok(RawEvent(event.expose_provenance()))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        self.context.enter(|d| unsafe { checked!(d, cuEventDestroy_v2(cu_event(event))) })
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        self.context
            .enter(|d| unsafe { checked!(d, cuEventRecord(cu_event(event), cu_stream(stream))) })
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        let (stream, event) = (cu_stream(stream), cu_event(event));
        self.context.enter(|d| unsafe { checked!(d, cuStreamWaitEvent(stream, event, 0)) })
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
        self.context.enter(|d| match unsafe { (d.cuEventQuery)(cu_event(event)) } {
            NOT_READY => Ok(false),
            code => d.check("cuEventQuery", code).map(|()| true),
        })
    }

    unsafe fn sync_event(&self, event: RawEvent) -> Result<()> {
        // The driver's own wait would spin a whole core.
        self.wait(|_| sync::doze_until(|| unsafe { self.query_event(event) }))
    }

    unsafe fn copy(&self, stream: RawStream, dst: Address, src: Address, len: usize) -> Result<()> {
        use Address::{Device, Host};
        let stream = cu_stream(stream);
        self.context.enter(|d| unsafe {
            match (dst, src) {
                (Device(dst), Host(src)) => {
                    checked!(d, cuMemcpyHtoDAsync_v2(dst.addr(), src.cast(), len, stream))
                }
                (Host(dst), Device(src)) => {
                    checked!(d, cuMemcpyDtoHAsync_v2(dst.cast(), src.addr(), len, stream))
                }
                (Device(dst), Device(src)) => {
                    checked!(d, cuMemcpyDtoDAsync_v2(dst.addr(), src.addr(), len, stream))
                }
                (Host(dst), Host(src)) => {
                    let [dst, src] = [dst, src].map(|ptr| DevicePtr::of_host(ptr).addr());
                    checked!(d, cuMemcpyAsync(dst, src, len, stream))
                }
            }
        })
    }

    unsafe fn fill(&self, stream: RawStream, dst: DevicePtr, byte: u8, len: usize) -> Result<()> {
        let stream = cu_stream(stream);
        self.context
            .enter(|d| unsafe { checked!(d, cuMemsetD8Async(dst.addr(), byte, len, stream)) })
    }

    unsafe fn call(&self, stream: RawStream, function: HostFn) -> Result<()> {
        unsafe extern "C" fn run(function: *mut c_void) {
            // SAFETY: the box from below. The driver calls at most once.
            (unsafe { Box::from_raw(function.cast::<HostFn>()) })();
        }
        let (stream, function) = (cu_stream(stream), Box::into_raw(Box::new(function)));
        self.context
            .enter(|d| unsafe { checked!(d, cuLaunchHostFunc(stream, Some(run), function.cast())) })
            // SAFETY: nothing was queued, so the box is still ours.
            .inspect_err(|_| drop(unsafe { Box::from_raw(function) }))
    }

    fn all_work(&self) -> Option<&dyn AllWork> {
        Some(&*self.context)
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        Some(self.mapper.as_ref()?)
    }

    fn kernels(&self) -> Option<&dyn Kernels> {
        Some(self.kernels.as_ref().ok()?)
    }

    fn why_no_kernels(&self) -> Option<Error> {
        self.kernels.as_ref().err().cloned()
    }

    fn graphs(&self) -> Option<&dyn Graphs> {
        Some(&*self.context)
    }

    fn ipc(&self) -> Option<&dyn Ipc> {
        Some(&self.ipc)
    }

    fn collectives(&self) -> Option<&dyn Collectives> {
        // Load the kernels now. Loading waits for running kernels, and later one of those could be a
        // receive whose peer never sends.
        self.kernels.iter().for_each(Loaded::load_all);
        Some(&self.nccl)
    }

    fn direct_io(&self) -> Option<&dyn DirectIo> {
        Some(self)
    }
}
