//! The trait that every backend implements, and the raw types that cross it.

use std::{fmt, ptr::NonNull};

use super::ability::{Collectives, DirectIo, Graphs, Ipc, Kernels, VirtualMemory};
use crate::{Device, Error, Result};

/// An address in a device's memory. The CPU can't dereference it, except on the host backend.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct DevicePtr(u64);

impl DevicePtr {
    /// Wraps an address from the vendor's API.
    pub const fn new(addr: u64) -> Self {
        Self(addr)
    }

    /// The address, for the vendor's API.
    pub const fn addr(self) -> u64 {
        self.0
    }

    /// The address `bytes` further on.
    #[must_use]
    pub const fn add(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes as u64))
    }

    /// The address as a pointer, for C interfaces and for code that runs on the host backend.
    #[expect(clippy::cast_possible_truncation, reason = "pointers have 64 bits")]
    pub fn as_ptr(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.0 as usize)
    }

    pub(crate) fn of_host(ptr: *mut u8) -> Self {
        Self(ptr.expose_provenance() as u64)
    }
}

impl fmt::Debug for DevicePtr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DevicePtr({:#x})", self.0)
    }
}

/// One side of a copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Address {
    /// Host memory. Copies of pinned memory are asynchronous and several times as fast.
    Host(*mut u8),
    /// The device's memory.
    Device(DevicePtr),
}

// SAFETY: an address is only a number; everything that reads through it is `unsafe`.
unsafe impl Send for Address {}
// SAFETY: as above.
unsafe impl Sync for Address {}

/// The vendor's handle to a stream, such as a `CUstream`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RawStream(pub usize);

/// The vendor's handle to an event, such as a `CUevent`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RawEvent(pub usize);

/// How much memory a device has, over all processes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// The bytes that can still be allocated.
    pub free: u64,
    /// The bytes in all.
    pub total: u64,
}

impl MemoryInfo {
    /// Makes the value that a backend reports.
    pub const fn new(free: u64, total: u64) -> Self {
        Self { free, total }
    }
}

/// A function that runs on the host, in stream order. It doesn't unwind.
pub type HostFn = Box<dyn FnOnce() + Send>;

/// One device, as its driver offers it.
///
/// The types above this trait check arguments and take the [driver lock](crate::driver_lock), so
/// a backend does neither. Lengths are never zero. Any method may be called from any thread.
/// The methods that offer an optional ability give the same answer every time.
///
/// # Safety
///
/// Safe code frees and reuses memory, relying on these promises:
///
/// - Work on one stream runs in the order in which it was queued.
/// - A call that queues work and fails has queued nothing.
/// - [`sync_stream`](Self::sync_stream) and [`sync_event`](Self::sync_event) return, even with an
///   error, only when the work that they wait for can no longer touch memory.
/// - Work that fails after it was queued makes every later wait for it fail.
/// - No wait unwinds.
/// - An allocation is aligned to 256 bytes, overlaps no other, and is valid until it is freed.
///
/// Callers of the `unsafe` methods pass only handles that this backend made or accepted and that
/// are not yet destroyed, besides what each method states.
#[expect(clippy::missing_safety_doc, reason = "the rule for handles is stated once, above")]
pub unsafe trait Backend: Send + Sync + 'static {
    /// The backend's short name, such as `cuda`.
    fn name(&self) -> &'static str;

    /// The device as a person would name it.
    fn description(&self) -> String;

    /// Whether the CPU can read and write the device's memory at its device addresses.
    fn is_host(&self) -> bool {
        false
    }

    /// Where the device is on the PCI bus, such as `0000:3b:00.0`. It tells the NUMA node.
    fn pci_address(&self) -> Option<String> {
        None
    }

    /// The device's free and total memory.
    fn memory_info(&self) -> Result<MemoryInfo>;

    /// Allocates device memory, whose contents are arbitrary.
    fn alloc(&self, len: usize) -> Result<DevicePtr>;

    /// Frees a whole allocation that no queued work touches.
    unsafe fn free(&self, ptr: DevicePtr, len: usize) -> Result<()>;

    /// Pins host memory, which stays mapped until it is unregistered, and returns the address at
    /// which the device sees it.
    unsafe fn register(&self, host: NonNull<u8>, len: usize) -> Result<DevicePtr>;

    /// Undoes a [`register`](Self::register) of memory that no queued work touches.
    unsafe fn unregister(&self, host: NonNull<u8>) -> Result<()>;

    /// The address at which the device sees a byte of pinned memory, whichever library pinned it.
    /// Override this only if [`register`](Self::register) returns addresses that differ from the
    /// host's.
    fn address_of_pinned(&self, host: *mut u8) -> Result<DevicePtr> {
        Ok(DevicePtr::of_host(host))
    }

    /// Creates a stream whose work runs independently of every other stream's.
    fn create_stream(&self) -> Result<RawStream>;

    /// As [`create_stream`](Self::create_stream), with the greatest priority that the device has.
    fn create_priority_stream(&self) -> Result<RawStream> {
        self.create_stream()
    }

    /// Checks that a live stream of the caller's can be used from any thread, on this device.
    unsafe fn accept_stream(&self, stream: RawStream) -> Result<()>;

    /// Destroys a stream without waiting. Its queued work still runs.
    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()>;

    /// Blocks until the work queued so far has ended.
    unsafe fn sync_stream(&self, stream: RawStream) -> Result<()>;

    /// Makes an event, which has passed until it is first recorded.
    fn create_event(&self) -> Result<RawEvent>;

    /// Destroys an event. Streams that were told to wait for it still do.
    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()>;

    /// Makes `event` stand for the work queued on `stream` so far.
    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()>;

    /// Makes later work on `stream` wait for what `event` stands for now.
    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()>;

    /// Whether the event has passed.
    unsafe fn query_event(&self, event: RawEvent) -> Result<bool>;

    /// Sleeps until the event has passed.
    unsafe fn sync_event(&self, event: RawEvent) -> Result<()>;

    /// Queues a copy between two ranges that don't overlap and stay valid until it has ended.
    unsafe fn copy(&self, stream: RawStream, dst: Address, src: Address, len: usize) -> Result<()>;

    /// Queues the setting of every byte in a range that stays valid until that has ended.
    unsafe fn fill(&self, stream: RawStream, dst: DevicePtr, byte: u8, len: usize) -> Result<()>;

    /// Queues a host function. Later work on the stream waits for it to return.
    unsafe fn call(&self, stream: RawStream, function: HostFn) -> Result<()>;

    /// Events for all the device's work, if the backend has them.
    fn all_work(&self) -> Option<&dyn AllWork> {
        None
    }

    /// Virtual memory, if the device has it.
    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        None
    }

    /// Kernels, if the device has them.
    fn kernels(&self) -> Option<&dyn Kernels> {
        None
    }

    /// The error that left the device without [`kernels`](Self::kernels), if loading them failed.
    fn why_no_kernels(&self) -> Option<Error> {
        None
    }

    /// Graphs, if the device has them.
    fn graphs(&self) -> Option<&dyn Graphs> {
        None
    }

    /// Why the device has no [`graphs`](Self::graphs), if the backend can give a reason.
    fn why_no_graphs(&self) -> Option<String> {
        None
    }

    /// Memory that other processes can reach, if the device may have it.
    fn ipc(&self) -> Option<&dyn Ipc> {
        None
    }

    /// The vendor's collective library, if the device may have one. It can still fail to load.
    fn collectives(&self) -> Option<&dyn Collectives> {
        None
    }

    /// Direct file I/O, if the device may have it. It can still refuse each file.
    fn direct_io(&self) -> Option<&dyn DirectIo> {
        None
    }
}

/// The work on all of a device's streams, including those of other libraries.
///
/// # Safety
///
/// An event that [`record_all`](Self::record_all) has recorded passes only when that work can no
/// longer touch memory, and a wait for it keeps the promises of [`Backend`].
pub unsafe trait AllWork: Send + Sync {
    /// Makes `event` stand for all work queued on the device so far. It may wait for that work.
    ///
    /// # Safety
    ///
    /// The event must be a live one of this backend.
    unsafe fn record_all(&self, event: RawEvent) -> Result<()>;

    /// The other devices that may have work of this process, and can reach this one's pinned memory.
    fn others_in_use(&self) -> Result<Vec<Device>> {
        Ok(Vec::new())
    }
}
