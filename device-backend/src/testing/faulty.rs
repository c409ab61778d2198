//! The backend that wraps another, and does what its [`Faults`] say.

use std::{os::fd::BorrowedFd, ptr::NonNull};

use super::{Ability, Call, Faults};
use crate::{
    Address, Device, DevicePtr, MemoryInfo, RawStream, Reduction, Result, SpanCopy,
    backend::{
        AllWork, Backend, CodecKernels, Collectives, DirectIo, Graphs, HostFn, Ipc, Kernels,
        RawEvent, RawFile, RawGraph, RawIpcHandle, RepeatedFn, RowKernels, VirtualMemory,
    },
    codec::CodecCall,
    rows::RowCall,
};

pub(super) struct Faulty {
    pub(super) inner: Device,
    pub(super) faults: Faults,
    /// Stands in for the inner backend's.
    pub(super) collectives: Option<Box<dyn Collectives>>,
    /// Likewise.
    pub(super) codec: Option<Box<dyn CodecKernels>>,
    /// Likewise.
    pub(super) rows: Option<Box<dyn RowKernels>>,
}

impl Faulty {
    fn inner(&self) -> &dyn Backend {
        self.inner.backend()
    }

    fn inner_codec(&self) -> Result<&dyn CodecKernels> {
        let kernels = self.inner().kernels().expect("offered only if the inner backend has them");
        self.codec.as_deref().map_or_else(|| kernels.codec(), Ok)
    }

    fn inner_rows(&self) -> Result<&dyn RowKernels> {
        let kernels = self.inner().kernels().expect("offered only if the inner backend has them");
        self.rows.as_deref().map_or_else(|| kernels.rows(), Ok)
    }

    /// # Safety
    ///
    /// The stream must be alive.
    unsafe fn before_copy(&self, stream: RawStream) -> Result<()> {
        self.faults.attempt(Call::Copy)?;
        // SAFETY: the caller's promise.
        unsafe { self.delay(stream) }
    }

    /// # Safety
    ///
    /// The stream must be alive.
    unsafe fn delay(&self, stream: RawStream) -> Result<()> {
        let delay = self.faults.delay();
        // SAFETY: the caller's promise.
        let capture =
            || self.inner().graphs().and_then(|it| unsafe { it.capture_of(stream) }.ok()?);
        // A graph is delayed as a whole, at its launch.
        if delay.is_zero() || capture().is_some() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.inner().call(stream, Box::new(move || std::thread::sleep(delay))) }
    }
}

// SAFETY: a call fails before it reaches the inner backend, or is passed on unchanged. Waits fail
// only after the inner wait has returned.
#[expect(clippy::undocumented_unsafe_blocks, reason = "each passes on its caller's promise")]
unsafe impl Backend for Faulty {
    fn name(&self) -> &'static str {
        self.inner().name()
    }

    fn description(&self) -> String {
        format!("{}, with injected faults", self.inner().description())
    }

    fn is_host(&self) -> bool {
        self.inner().is_host()
    }

    fn pci_address(&self) -> Option<String> {
        self.inner().pci_address()
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        self.inner().memory_info().map(|info| self.faults.limited(info))
    }

    fn alloc(&self, len: usize) -> Result<DevicePtr> {
        self.faults.charge(Call::Alloc, len, || self.inner().alloc(len))
    }

    unsafe fn free(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        unsafe { self.inner().free(ptr, len) }.map(|()| self.faults.refund(len))
    }

    unsafe fn register(&self, host: NonNull<u8>, len: usize) -> Result<DevicePtr> {
        self.faults.attempt(Call::Register)?;
        unsafe { self.inner().register(host, len) }
    }

    unsafe fn unregister(&self, host: NonNull<u8>) -> Result<()> {
        unsafe { self.inner().unregister(host) }
    }

    fn address_of_pinned(&self, host: *mut u8) -> Result<DevicePtr> {
        self.inner().address_of_pinned(host)
    }

    fn create_stream(&self) -> Result<RawStream> {
        self.faults.attempt(Call::CreateStream)?;
        self.inner().create_stream()
    }

    fn create_priority_stream(&self) -> Result<RawStream> {
        self.faults.attempt(Call::CreateStream)?;
        self.inner().create_priority_stream()
    }

    unsafe fn accept_stream(&self, stream: RawStream) -> Result<()> {
        unsafe { self.inner().accept_stream(stream) }
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        unsafe { self.inner().destroy_stream(stream) }
    }

    unsafe fn sync_stream(&self, stream: RawStream) -> Result<()> {
        unsafe { self.inner().sync_stream(stream) }.and_then(|()| self.faults.alive())
    }

    fn create_event(&self) -> Result<RawEvent> {
        self.faults.attempt(Call::Record)?;
        self.inner().create_event()
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        unsafe { self.inner().destroy_event(event) }
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        self.faults.attempt(Call::Record)?;
        unsafe { self.inner().record_event(event, stream) }
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        self.faults.attempt(Call::WaitEvent)?;
        unsafe { self.inner().wait_event(stream, event) }
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
        self.faults.alive()?;
        unsafe { self.inner().query_event(event) }
    }

    unsafe fn sync_event(&self, event: RawEvent) -> Result<()> {
        unsafe { self.inner().sync_event(event) }.and_then(|()| self.faults.alive())
    }

    unsafe fn copy(&self, stream: RawStream, dst: Address, src: Address, len: usize) -> Result<()> {
        unsafe { self.before_copy(stream).and_then(|()| self.inner().copy(stream, dst, src, len)) }
    }

    unsafe fn fill(&self, stream: RawStream, dst: DevicePtr, byte: u8, len: usize) -> Result<()> {
        unsafe { self.before_copy(stream).and_then(|()| self.inner().fill(stream, dst, byte, len)) }
    }

    unsafe fn call(&self, stream: RawStream, function: HostFn) -> Result<()> {
        self.faults.alive()?;
        unsafe { self.inner().call(stream, function) }
    }

    fn all_work(&self) -> Option<&dyn AllWork> {
        self.inner.all_work().ok()?;
        Some(self)
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        self.inner().virtual_memory()?;
        self.faults.shows(Ability::VirtualMemory).then_some(self)
    }

    fn kernels(&self) -> Option<&dyn Kernels> {
        self.inner().kernels()?;
        self.faults.shows(Ability::Kernels).then_some(self)
    }

    fn graphs(&self) -> Option<&dyn Graphs> {
        self.inner().graphs()?;
        self.faults.shows(Ability::Graphs).then_some(self)
    }

    fn why_no_graphs(&self) -> Option<String> {
        self.inner().why_no_graphs()
    }

    fn ipc(&self) -> Option<&dyn Ipc> {
        self.inner().ipc()?;
        self.faults.shows(Ability::Ipc).then_some(self)
    }

    fn collectives(&self) -> Option<&dyn Collectives> {
        self.collectives.as_deref().or_else(|| self.inner().collectives())
    }

    fn direct_io(&self) -> Option<&dyn DirectIo> {
        self.inner().direct_io()?;
        self.faults.shows(Ability::DirectIo).then_some(self)
    }
}

// SAFETY: a call fails before it reaches the inner backend, or is passed on unchanged.
#[expect(clippy::undocumented_unsafe_blocks, reason = "each passes on its caller's promise")]
unsafe impl VirtualMemory for Faulty {
    fn page_size(&self) -> usize {
        self.inner.page_size().expect("offered only if the inner backend has it")
    }

    fn joins_pieces(&self) -> bool {
        self.inner().virtual_memory().is_some_and(VirtualMemory::joins_pieces)
    }

    fn reserve(&self, len: usize) -> Result<DevicePtr> {
        self.faults.alive()?;
        self.inner.virtual_memory()?.reserve(len)
    }

    unsafe fn unreserve(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        unsafe { self.inner.virtual_memory()?.unreserve(ptr, len) }
    }

    unsafe fn map(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        self.faults.charge(Call::Map, len, || unsafe { self.inner.virtual_memory()?.map(ptr, len) })
    }

    unsafe fn unmap(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        unsafe { self.inner.virtual_memory()?.unmap(ptr, len) }.map(|()| self.faults.refund(len))
    }
}

// SAFETY: the inner backend gets the spans, or some of them with an error.
#[expect(clippy::undocumented_unsafe_blocks, reason = "each passes on its caller's promise")]
unsafe impl Kernels for Faulty {
    unsafe fn copy_spans(&self, stream: RawStream, spans: &[SpanCopy]) -> Result<()> {
        self.faults.alive()?;
        let kernels = self.inner().kernels().expect("offered only if the inner backend has them");
        let planned = self.faults.attempt(Call::Copy);
        // A real launch can fail after others have been queued, and callers must cope with that.
        let queued = if planned.is_ok() { spans } else { &spans[..spans.len() / 2] };
        unsafe { self.delay(stream).and_then(|()| kernels.copy_spans(stream, queued)) }.and(planned)
    }

    unsafe fn reduce(&self, stream: RawStream, reduction: Reduction<'_>) -> Result<()> {
        let kernels = self.inner().kernels().expect("offered only if the inner backend has them");
        unsafe { self.before_copy(stream).and_then(|()| kernels.reduce(stream, reduction)) }
    }

    unsafe fn fingerprint(
        &self,
        stream: RawStream,
        src: DevicePtr,
        len: usize,
        sums: DevicePtr,
        room: usize,
    ) -> Result<usize> {
        let kernels = self.inner().kernels().expect("offered only if the inner backend has them");
        unsafe { self.before_copy(stream) }?;
        unsafe { kernels.fingerprint(stream, src, len, sums, room) }
    }

    fn codec(&self) -> Result<&dyn CodecKernels> {
        self.inner_codec()?;
        Ok(self)
    }

    fn rows(&self) -> Result<&dyn RowKernels> {
        self.inner_rows()?;
        Ok(self)
    }
}

// SAFETY: a call fails before it reaches the inner backend, or is passed on unchanged.
#[expect(clippy::undocumented_unsafe_blocks, reason = "each passes on its caller's promise")]
unsafe impl RowKernels for Faulty {
    unsafe fn launch(
        &self,
        stream: RawStream,
        kernel: usize,
        call: &RowCall,
        teams: u32,
    ) -> Result<()> {
        unsafe { self.before_copy(stream) }?;
        unsafe { self.inner_rows()?.launch(stream, kernel, call, teams) }
    }

    fn wrapped(&self) -> Option<&Device> {
        self.rows.is_none().then_some(&self.inner)
    }
}

// SAFETY: a call fails before it reaches the inner backend, or is passed on unchanged.
#[expect(clippy::undocumented_unsafe_blocks, reason = "each passes on its caller's promise")]
unsafe impl CodecKernels for Faulty {
    unsafe fn launch(&self, stream: RawStream, call: CodecCall<'_>, teams: u32) -> Result<()> {
        unsafe { self.before_copy(stream) }?;
        unsafe { self.inner_codec()?.launch(stream, call, teams) }
    }

    fn wrapped(&self) -> Option<&Device> {
        self.codec.is_none().then_some(&self.inner)
    }
}

// SAFETY: a call fails before it reaches the inner backend, or is passed on unchanged.
#[expect(clippy::undocumented_unsafe_blocks, reason = "each passes on its caller's promise")]
unsafe impl DirectIo for Faulty {
    unsafe fn open(&self, fd: BorrowedFd<'_>) -> Result<RawFile> {
        unsafe { self.inner.direct_io()?.open(fd) }
    }

    unsafe fn close(&self, file: RawFile) {
        if let Ok(inner) = self.inner.direct_io() {
            unsafe { inner.close(file) }
        }
    }

    unsafe fn read(&self, file: RawFile, dst: DevicePtr, len: usize, offset: u64) -> Result<usize> {
        self.faults.attempt(Call::DirectIo)?;
        unsafe { self.inner.direct_io()?.read(file, dst, len, offset) }
    }

    unsafe fn write(
        &self,
        file: RawFile,
        src: DevicePtr,
        len: usize,
        offset: u64,
    ) -> Result<usize> {
        self.faults.attempt(Call::DirectIo)?;
        unsafe { self.inner.direct_io()?.write(file, src, len, offset) }
    }
}

// SAFETY: a call fails before it reaches the inner backend, or is passed on unchanged.
#[expect(clippy::undocumented_unsafe_blocks, reason = "each passes on its caller's promise")]
unsafe impl Ipc for Faulty {
    fn alloc_exported(&self, len: usize) -> Result<(DevicePtr, RawIpcHandle)> {
        self.faults.charge(Call::Alloc, len, || self.inner.ipc()?.alloc_exported(len))
    }

    unsafe fn free_exported(&self, ptr: DevicePtr, len: usize, raw: &RawIpcHandle) -> Result<()> {
        unsafe { self.inner.ipc()?.free_exported(ptr, len, raw) }.map(|()| self.faults.refund(len))
    }

    fn import(&self, raw: &RawIpcHandle) -> Result<(DevicePtr, usize)> {
        self.faults.attempt(Call::Import)?;
        self.inner.ipc()?.import(raw)
    }

    unsafe fn close_import(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        unsafe { self.inner.ipc()?.close_import(ptr, len) }
    }
}

// SAFETY: a call fails before it reaches the inner backend, or is passed on unchanged.
unsafe impl AllWork for Faulty {
    unsafe fn record_all(&self, event: RawEvent) -> Result<()> {
        self.faults.attempt(Call::Record)?;
        // SAFETY: the caller's promise.
        unsafe { self.inner.all_work()?.record_all(event) }
    }

    fn others_in_use(&self) -> Result<Vec<Device>> {
        self.inner.all_work()?.others_in_use()
    }
}

// SAFETY: a call fails before it reaches the inner backend, or is passed on unchanged.
#[expect(clippy::undocumented_unsafe_blocks, reason = "each passes on its caller's promise")]
unsafe impl Graphs for Faulty {
    unsafe fn capture_of(&self, stream: RawStream) -> Result<Option<u64>> {
        unsafe { self.inner.graphs()?.capture_of(stream) }
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()> {
        self.faults.alive()?;
        unsafe { self.inner.graphs()?.begin_capture(stream) }
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        unsafe { self.inner.graphs()?.end_capture(stream) }
    }

    unsafe fn capture_call(&self, stream: RawStream, function: RepeatedFn) -> Result<()> {
        self.faults.alive()?;
        unsafe { self.inner.graphs()?.capture_call(stream, function) }
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> Result<()> {
        unsafe { self.before_copy(stream) }?;
        unsafe { self.inner.graphs()?.launch_graph(graph, stream) }
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        unsafe { self.inner.graphs()?.destroy_graph(graph) }
    }
}
