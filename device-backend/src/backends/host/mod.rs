//! The host backend: device memory is ordinary memory, and each stream is a thread.

mod capture;
mod copy;
mod direct_io;
mod graph;
mod ipc;
mod queue;
#[cfg(feature = "host-reduce")]
mod reduce;
mod virtual_memory;

use std::{
    ptr::{self, NonNull},
    sync::{Arc, Mutex},
};

use capture::{Capture, Captured};
use queue::{Mark, Queue};

use crate::{
    Address, DevicePtr, Error, MemoryInfo, RawStream, Reduction, Result, SpanCopy,
    backend::{Backend, DirectIo, Graphs, HostFn, Ipc, Kernels, RawEvent, VirtualMemory},
    memory::mapping::Mapping,
    process::limits::host_memory_info,
    sync::lock,
};

pub(crate) struct Host;

/// What a stream's handle points to.
type HostStream = Arc<Queue>;
/// What an event's handle points to.
type HostEvent = Mutex<Option<Point>>;

/// What an event stands for.
#[derive(Clone)]
enum Point {
    Queued(Mark),
    Captured(Captured),
}

/// Returns the work that an event stands for, or an error if the event was captured.
///
/// # Safety
///
/// The event must be ours, and alive.
unsafe fn mark_of(event: RawEvent) -> Result<Option<Mark>> {
    // SAFETY: the caller's promise.
    let point = lock(unsafe { slot(event) }).clone();
    match point {
        None => Ok(None),
        Some(Point::Queued(mark)) => Ok(Some(mark)),
        Some(Point::Captured(captured)) => Err(captured.refuse_host()),
    }
}

/// Queues work, or adds it to the stream's capture.
///
/// # Safety
///
/// The stream must be ours, and alive.
unsafe fn submit(stream: RawStream, work: impl Fn() + Send + Sync + 'static) -> Result<()> {
    // SAFETY: the caller's promise.
    let queue = unsafe { queue(stream) };
    match Capture::of(queue) {
        Some(capture) => capture.add(queue, Box::new(work))?,
        None => queue.push(Box::new(work)),
    }
    Ok(())
}

fn into_handle<T>(value: T) -> usize {
    Box::into_raw(Box::new(value)).expose_provenance()
}

/// # Safety
///
/// `handle` must come from `into_handle::<T>`, and not be used again.
unsafe fn from_handle<T>(handle: usize) -> Box<T> {
    // SAFETY: the caller's promise.
    unsafe { Box::from_raw(ptr::with_exposed_provenance_mut(handle)) }
}

/// # Safety
///
/// The stream must be ours, and outlive `'a`.
unsafe fn queue<'a>(stream: RawStream) -> &'a HostStream {
    // SAFETY: the caller's promise.
    unsafe { &*ptr::with_exposed_provenance(stream.0) }
}

/// # Safety
///
/// The event must be ours, and outlive `'a`.
unsafe fn slot<'a>(event: RawEvent) -> &'a HostEvent {
    // SAFETY: the caller's promise.
    unsafe { &*ptr::with_exposed_provenance(event.0) }
}

// SAFETY: one thread runs a stream's work in order, and nothing fails once queued. Waits return
// only when that thread has counted the work as ended. Allocations are mappings of their own.
// Every `unsafe` block below that names a handle rests on the trait's rule for handles.
unsafe impl Backend for Host {
    fn name(&self) -> &'static str {
        "host"
    }

    fn description(&self) -> String {
        "the host".into()
    }

    fn is_host(&self) -> bool {
        true
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        host_memory_info()
    }

    fn alloc(&self, len: usize) -> Result<DevicePtr> {
        let mut mapping = Mapping::new(len)?;
        mapping.commit()?;
        Ok(DevicePtr::of_host(mapping.into_raw()))
    }

    unsafe fn free(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        // SAFETY: the caller passes a whole allocation from `alloc`.
        drop(unsafe { Mapping::from_raw(ptr.as_ptr(), len) });
        Ok(())
    }

    unsafe fn register(&self, host: NonNull<u8>, _len: usize) -> Result<DevicePtr> {
        Ok(DevicePtr::of_host(host.as_ptr()))
    }

    unsafe fn unregister(&self, _host: NonNull<u8>) -> Result<()> {
        Ok(())
    }

    fn create_stream(&self) -> Result<RawStream> {
        Ok(RawStream(into_handle::<HostStream>(Queue::start()?)))
    }

    unsafe fn accept_stream(&self, stream: RawStream) -> Result<()> {
        match stream.0 {
            0 => Err(Error::Invalid("the host backend has no default stream".into())),
            _ => Ok(()),
        }
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        // SAFETY: a live handle, at its last use.
        unsafe { from_handle::<HostStream>(stream.0) }.close();
        Ok(())
    }

    unsafe fn sync_stream(&self, stream: RawStream) -> Result<()> {
        // SAFETY: a live handle.
        let queue = unsafe { queue(stream) };
        queue.mark().wait();
        Capture::of(queue).map_or(Ok(()), |it| Err(it.refuse("a wait for the stream")))
    }

    fn create_event(&self) -> Result<RawEvent> {
        Ok(RawEvent(into_handle(HostEvent::default())))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        // SAFETY: a live handle, at its last use.
        drop(unsafe { from_handle::<HostEvent>(event.0) });
        Ok(())
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        // SAFETY: live handles.
        let (slot, queue) = unsafe { (slot(event), queue(stream)) };
        let point = match Capture::of(queue) {
            Some(capture) => Point::Captured(capture.record(queue)?),
            None => Point::Queued(queue.mark()),
        };
        *lock(slot) = Some(point);
        Ok(())
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: live handles.
        let (queue, point) = unsafe { (queue(stream), lock(slot(event)).clone()) };
        match (point, Capture::of(queue)) {
            (Some(Point::Captured(captured)), _) => captured.hold_back(queue)?,
            (Some(Point::Queued(_)), Some(capture)) => {
                return Err(capture.refuse("a wait for work outside the capture"));
            }
            (Some(Point::Queued(mark)), None) if !mark.has_passed() => {
                queue.push(Box::new(move || mark.wait()));
            }
            _ => {}
        }
        Ok(())
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: a live handle.
        Ok(unsafe { mark_of(event) }?.as_ref().is_none_or(Mark::has_passed))
    }

    unsafe fn sync_event(&self, event: RawEvent) -> Result<()> {
        // SAFETY: a live handle.
        unsafe { mark_of(event) }?.iter().for_each(Mark::wait);
        Ok(())
    }

    unsafe fn copy(&self, stream: RawStream, dst: Address, src: Address, len: usize) -> Result<()> {
        // SAFETY: the caller keeps both ranges valid and apart until the work has ended.
        let work = move || unsafe { copy::copy(dst, src, len) };
        // SAFETY: a live handle.
        unsafe { submit(stream, work) }
    }

    unsafe fn fill(&self, stream: RawStream, dst: DevicePtr, byte: u8, len: usize) -> Result<()> {
        // SAFETY: the caller keeps the range valid until the work has ended.
        let work = move || unsafe { dst.as_ptr().write_bytes(byte, len) };
        // SAFETY: a live handle.
        unsafe { submit(stream, work) }
    }

    unsafe fn call(&self, stream: RawStream, function: HostFn) -> Result<()> {
        // SAFETY: a live handle.
        let queue = unsafe { queue(stream) };
        if let Some(capture) = Capture::of(queue) {
            return Err(capture.refuse("a function that runs only once"));
        }
        queue.push(function);
        Ok(())
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        Some(self)
    }

    fn kernels(&self) -> Option<&dyn Kernels> {
        Some(self)
    }

    fn graphs(&self) -> Option<&dyn Graphs> {
        Some(self)
    }

    fn ipc(&self) -> Option<&dyn Ipc> {
        Some(self)
    }

    fn direct_io(&self) -> Option<&dyn DirectIo> {
        Some(self)
    }
}

// SAFETY: a kernel is one piece of work on the stream's thread.
unsafe impl Kernels for Host {
    unsafe fn copy_spans(&self, stream: RawStream, spans: &[SpanCopy]) -> Result<()> {
        let spans = spans.to_vec();
        let work = move || {
            for &SpanCopy { dst, src, len } in &spans {
                // SAFETY: the caller keeps the ranges valid and apart until the work has ended.
                unsafe { copy::copy(dst, src, len) }
            }
        };
        // SAFETY: a live handle.
        unsafe { submit(stream, work) }
    }

    #[cfg(not(feature = "host-reduce"))]
    unsafe fn reduce(&self, _: RawStream, _: Reduction<'_>) -> Result<()> {
        let reason = "device-backend was built without its `host-reduce` feature".into();
        Err(Error::Unsupported { ability: crate::contract::ability::REDUCE, reason })
    }

    #[cfg(feature = "host-reduce")]
    unsafe fn reduce(&self, stream: RawStream, reduction: Reduction<'_>) -> Result<()> {
        let Reduction { dst, sources, count, dtype, op } = reduction;
        let sources = sources.to_vec();
        let work = move || {
            reduce::reset_float_settings();
            // SAFETY: the caller has checked it, and keeps the arrays until the work has ended.
            unsafe { reduce::reduce(Reduction { dst, sources: &sources, count, dtype, op }) }
        };
        // SAFETY: a live handle.
        unsafe { submit(stream, work) }
    }
}
