//! The ROCm backend.

#[cfg(test)]
mod abi;
mod all_work;
mod bench;
mod collectives;
mod compiler;
mod gpu;
mod ipc;
mod launcher;
mod pinned;
mod runtime;
mod virtual_memory;

use std::{
    ffi::{c_uint, c_void},
    ptr::{self, NonNull},
    sync::{Arc, Mutex, OnceLock},
};

use gpu::Gpu;
pub(crate) use gpu::current_ordinal;
use hip_sys::hiprt::{
    hipEvent_t, hipEventDisableTiming, hipEventReleaseToSystem, hipMemcpyKind, hipStream_t,
    hipStreamNonBlocking,
};
use runtime::{HipCode, NOT_READY, Runtime};
use virtual_memory::HipMapper;

use crate::{
    Address, DevicePtr, Error, MemoryInfo, RawStream, Result,
    backend::{AllWork, Backend, Collectives, HostFn, Ipc, Kernels, RawEvent, VirtualMemory},
    backends::vendor::{ByHandle, Handles, checked, kernels::Loaded, nccl::Nccl, outlast_exit},
    sync::{self, lock},
};

/// The variable that names ROCm's folder, and where that is otherwise.
const TOOLKIT: (&str, &str) = ("ROCM_PATH", "/opt/rocm");

const LEGACY_STREAM: RawStream = RawStream(1);
const PER_THREAD_STREAM: RawStream = RawStream(2);

/// Without `hipEventReleaseToSystem`, an event may pass while a kernel's writes to host memory are
/// still in the GPU's cache.
const EVENT_FLAGS: c_uint = hipEventDisableTiming | hipEventReleaseToSystem;
/// The runtime knows each address's side. A stated direction could only contradict it, for the device
/// address of registered memory.
const ANY_DIRECTION: hipMemcpyKind = hipMemcpyKind::hipMemcpyDefault;

pub(crate) struct Rocm {
    gpu: Arc<Gpu>,
    mapper: OnceLock<Option<HipMapper>>,
    kernels: Result<Loaded>,
    ipc: ByHandle<Gpu>,
    rccl: Nccl<Arc<Gpu>>,
    /// `hipStreamDestroy` waits for the stream's work, so a busy stream waits here instead.
    retired: Mutex<Vec<RawStream>>,
}

fn hip_stream(stream: RawStream) -> hipStream_t {
    // It is the null stream's other name, which not every version and call knows.
    ptr::with_exposed_provenance_mut(if stream == LEGACY_STREAM { 0 } else { stream.0 })
}

fn hip_event(event: RawEvent) -> hipEvent_t {
    ptr::with_exposed_provenance_mut(event.0)
}

fn hip_ptr(ptr: DevicePtr) -> *mut c_void {
    ptr.as_ptr().cast()
}

fn device_ptr(ptr: *mut c_void) -> DevicePtr {
    DevicePtr::of_host(ptr.cast())
}

impl Rocm {
    pub(crate) fn new(ordinal: usize) -> Result<Self> {
        let gpu = Arc::new(Gpu::open(ordinal)?);
        let (ipc, rccl) = (ByHandle(gpu.clone()), Nccl(gpu.clone()));
        let kernels = launcher::load_kernels(&gpu).inspect_err(
            |error| tracing::warn!(%error, "copies and the CPU will do the kernels' work"),
        );
        Ok(Self { gpu, mapper: OnceLock::new(), kernels, ipc, rccl, retired: Mutex::default() })
    }

    /// Runs a wait. It can fail while the work runs on, so a failure waits for the whole device.
    fn wait(&self, wait: impl FnOnce(&Runtime) -> Result<()>) -> Result<()> {
        // SAFETY: no precondition.
        let wait_for_all = |hip: &Runtime| unsafe { checked!(hip, hipDeviceSynchronize()) };
        self.gpu
            .enter(wait)
            .inspect_err(|_| _ = self.gpu.enter(wait_for_all).inspect_err(|_| outlast_exit()))
    }

    fn destroy_idle_streams(&self, hip: &Runtime) -> Result<()> {
        let is_idle = |stream: &mut RawStream| {
            // SAFETY: a stream on the list is alive.
            let code = unsafe { (hip.hipStreamQuery)(hip_stream(*stream)) };
            hip.ask("hipStreamQuery", code, NOT_READY) == Ok(true)
        };
        let idle: Vec<_> = lock(&self.retired).extract_if(.., is_idle).collect();
        // SAFETY: only the list named it.
        let destroy = |stream| unsafe { checked!(hip, hipStreamDestroy(hip_stream(stream))) };
        idle.into_iter().map(destroy).fold(Ok(()), Result::and)
    }
}

// SAFETY: the runtime makes each of the trait's promises, but for failed waits, which `wait` mends.
#[expect(
    clippy::undocumented_unsafe_blocks,
    reason = "each passes on its caller's promise, with pointers to locals for the results"
)]
unsafe impl Backend for Rocm {
    fn name(&self) -> &'static str {
        "rocm"
    }

    fn description(&self) -> String {
        self.gpu.description.clone()
    }

    fn pci_address(&self) -> Option<String> {
        self.gpu.pci_address()
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        self.gpu.memory_info()
    }

    fn alloc(&self, len: usize) -> Result<DevicePtr> {
        self.gpu.alloc_block(len)
    }

    unsafe fn free(&self, ptr: DevicePtr, _len: usize) -> Result<()> {
        unsafe { self.gpu.free_block(ptr) }
    }

    unsafe fn register(&self, host: NonNull<u8>, len: usize) -> Result<DevicePtr> {
        unsafe { self.gpu.register(host, len) }
    }

    unsafe fn unregister(&self, host: NonNull<u8>) -> Result<()> {
        unsafe { self.gpu.unregister(host) }
    }

    fn address_of_pinned(&self, host: *mut u8) -> Result<DevicePtr> {
        self.gpu.enter(|hip| pinned::on_device(hip, host))
    }

    fn create_stream(&self) -> Result<RawStream> {
        let mut stream = ptr::null_mut();
        self.gpu.enter(|hip| unsafe {
            let _ = self.destroy_idle_streams(hip);
            checked!(hip, hipStreamCreateWithFlags(&raw mut stream, hipStreamNonBlocking))
        })?;
        Ok(RawStream(stream.expose_provenance()))
    }

    fn create_priority_stream(&self) -> Result<RawStream> {
        let (mut stream, mut least, mut greatest) = (ptr::null_mut(), 0, 0);
        self.gpu.enter(|hip| unsafe {
            let _ = self.destroy_idle_streams(hip);
            checked!(hip, hipDeviceGetStreamPriorityRange(&raw mut least, &raw mut greatest))?;
            checked!(
                hip,
                hipStreamCreateWithPriority(&raw mut stream, hipStreamNonBlocking, greatest)
            )
        })?;
        Ok(RawStream(stream.expose_provenance()))
    }

    unsafe fn accept_stream(&self, stream: RawStream) -> Result<()> {
        if stream == PER_THREAD_STREAM {
            return Err(Error::per_thread_stream());
        }
        let stream = hip_stream(stream);
        let ordinal = self.gpu.enter(|hip| Ok(unsafe { (hip.hipGetStreamDeviceId)(stream) }))?;
        if ordinal == self.gpu.ordinal {
            return Ok(());
        }
        Err(Error::Invalid(format!("the stream isn't one of {}", self.gpu.description)))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        lock(&self.retired).push(stream);
        self.gpu.enter(|hip| self.destroy_idle_streams(hip))
    }

    unsafe fn sync_stream(&self, stream: RawStream) -> Result<()> {
        self.wait(|hip| unsafe { checked!(hip, hipStreamSynchronize(hip_stream(stream))) })
    }

    fn create_event(&self) -> Result<RawEvent> {
        let mut event = ptr::null_mut();
        self.gpu.enter(|hip| unsafe {
            checked!(hip, hipEventCreateWithFlags(&raw mut event, EVENT_FLAGS))
        })?;
        Ok(RawEvent(event.expose_provenance()))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        self.gpu.enter(|hip| unsafe { checked!(hip, hipEventDestroy(hip_event(event))) })
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        let (event, stream) = (hip_event(event), hip_stream(stream));
        self.gpu.enter(|hip| unsafe { checked!(hip, hipEventRecord(event, stream)) })
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        let (stream, event) = (hip_stream(stream), hip_event(event));
        self.gpu.enter(|hip| unsafe { checked!(hip, hipStreamWaitEvent(stream, event, 0)) })
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
        self.gpu.enter(|hip| {
            hip.ask("hipEventQuery", unsafe { (hip.hipEventQuery)(hip_event(event)) }, NOT_READY)
        })
    }

    unsafe fn sync_event(&self, event: RawEvent) -> Result<()> {
        // The runtime's own wait would spin a whole core.
        self.wait(|_| sync::doze_until(|| unsafe { self.query_event(event) }))
    }

    unsafe fn copy(&self, stream: RawStream, dst: Address, src: Address, len: usize) -> Result<()> {
        let [dst, src] = [dst, src].map(|address| match address {
            Address::Host(ptr) => ptr.cast(),
            Address::Device(ptr) => hip_ptr(ptr),
        });
        self.gpu.enter(|hip| unsafe {
            checked!(hip, hipMemcpyAsync(dst, src, len, ANY_DIRECTION, hip_stream(stream)))
        })
    }

    unsafe fn fill(&self, stream: RawStream, dst: DevicePtr, byte: u8, len: usize) -> Result<()> {
        let (dst, stream) = (hip_ptr(dst), hip_stream(stream));
        self.gpu
            .enter(|hip| unsafe { checked!(hip, hipMemsetAsync(dst, byte.into(), len, stream)) })
    }

    unsafe fn call(&self, stream: RawStream, function: HostFn) -> Result<()> {
        unsafe extern "C" fn run(_: hipStream_t, status: HipCode, function: *mut c_void) {
            // After a failure it would see wrong bytes, and dropping it here might call the runtime.
            if status == 0 {
                // SAFETY: the box from below. The runtime calls once.
                (unsafe { Box::from_raw(function.cast::<HostFn>()) })();
            }
        }
        let (stream, function) = (hip_stream(stream), Box::into_raw(Box::new(function)));
        // Not `hipLaunchHostFunc`, which 5.2 lacks.
        let queue = |hip: &Runtime| unsafe {
            checked!(hip, hipStreamAddCallback(stream, run, function.cast(), 0))
        };
        // SAFETY: nothing was queued, so the box is still ours.
        self.gpu.enter(queue).inspect_err(|_| drop(unsafe { Box::from_raw(function) }))
    }

    fn why_no_graphs(&self) -> Option<String> {
        let reason = "memlane's ROCm backend has no graphs, since nothing shows that its threads can \
                      work beside a capture of HIP's; run the work without a graph";
        Some(reason.into())
    }

    fn all_work(&self) -> Option<&dyn AllWork> {
        Some(&*self.gpu)
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        let try_out = || {
            let warn =
                |error: &Error| tracing::warn!(%error, "buffers can't have stable addresses");
            HipMapper::try_out(&self.gpu, self).inspect_err(warn).ok()
        };
        Some(self.mapper.get_or_init(try_out).as_ref()?)
    }

    fn kernels(&self) -> Option<&dyn Kernels> {
        Some(self.kernels.as_ref().ok()?)
    }

    fn why_no_kernels(&self) -> Option<Error> {
        self.kernels.as_ref().err().cloned()
    }

    fn ipc(&self) -> Option<&dyn Ipc> {
        Some(&self.ipc)
    }

    fn collectives(&self) -> Option<&dyn Collectives> {
        // Load and test the kernels now. Later the test could wait behind a receive whose peer never
        // sends.
        self.kernels.iter().for_each(Loaded::load_all);
        Some(&self.rccl)
    }
}
