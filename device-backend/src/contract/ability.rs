//! What a backend may offer besides [`Backend`](crate::backend::Backend), one small trait each.
//!
//! The rules of `Backend` hold here too: arguments have been checked, lengths are never zero, and
//! any thread may call.

use std::os::fd::BorrowedFd;

use crate::{
    CommunicatorId, DType, Device, DevicePtr, Error, Op, Operation, RawStream, Reduction, Result,
    SpanCopy, codec::CodecCall, rows::RowCall,
};

/// Reserving addresses, and mapping memory behind them later.
///
/// Every address and length is a multiple of [`page_size`](Self::page_size). No method may keep
/// other threads from launching while it waits for kernels, since none is called under the driver lock.
///
/// # Safety
///
/// A reservation overlaps no other and no allocation. A mapped piece is device memory like any
/// other, and one copy, fill or kernel may cross from a piece into its neighbour.
pub unsafe trait VirtualMemory: Send + Sync {
    /// The unit of mapping: a power of two, of at least 256.
    fn page_size(&self) -> usize;

    /// Whether one copy or fill may span neighbouring mapped pieces.
    fn joins_pieces(&self) -> bool {
        false
    }

    /// Reserves addresses, with no memory behind them.
    fn reserve(&self, len: usize) -> Result<DevicePtr>;

    /// Gives reserved addresses up.
    ///
    /// # Safety
    ///
    /// The range must be a whole reservation, in which nothing is mapped.
    unsafe fn unreserve(&self, ptr: DevicePtr, len: usize) -> Result<()>;

    /// Puts one piece of memory behind a range. On an error nothing has changed.
    ///
    /// # Safety
    ///
    /// The range must lie in one reservation, and no part of it may be mapped.
    unsafe fn map(&self, ptr: DevicePtr, len: usize) -> Result<()>;

    /// Gives a piece's memory back to the driver.
    ///
    /// # Safety
    ///
    /// The range must be one whole piece, which no queued work touches.
    unsafe fn unmap(&self, ptr: DevicePtr, len: usize) -> Result<()>;
}

/// Kernels of the backend's own.
///
/// # Safety
///
/// They run in stream order, as copies do, and touch no byte outside the ranges that they are given.
pub unsafe trait Kernels: Send + Sync {
    /// Queues many copies, of any alignment and length. On an error some may have been queued.
    ///
    /// # Safety
    ///
    /// The stream must be alive, and the spans as for
    /// [`Stream::copy_spans_raw`](crate::Stream::copy_spans_raw).
    unsafe fn copy_spans(&self, stream: RawStream, spans: &[SpanCopy]) -> Result<()>;

    /// Queues a reduction, with exactly the bits that [`Op`] describes. A backend has it
    /// for every type and operation, or always answers [`Error::Unsupported`]. On an error nothing
    /// was queued.
    ///
    /// # Safety
    ///
    /// The stream must be alive, and the arrays as for
    /// [`Stream::reduce_raw`](crate::Stream::reduce_raw), which must accept the arguments.
    unsafe fn reduce(&self, stream: RawStream, reduction: Reduction<'_>) -> Result<()> {
        let _ = (stream, reduction);
        Err(Error::Unsupported { ability: REDUCE, reason: "the backend has none".into() })
    }

    /// Queues the kernel for a [`fingerprint`](crate::fingerprint) of a range of any alignment. The
    /// kernel writes between one and `room` partial sums to `sums`, and the call returns how many. On
    /// an error nothing was queued.
    ///
    /// Cut the range into little-endian words of 64 bits, and fill the last up with zeros. Word
    /// `i`, from 0, has the term `mix(word + (i + 1) * 0x9e3779b97f4a7c15)`, where `mix` is the
    /// finaliser of `SplitMix64`. The sums must add up to what the terms do, and all arithmetic
    /// wraps. A kernel that gets a known pattern wrong isn't used.
    ///
    /// # Safety
    ///
    /// The stream must be alive, and the source valid until the work has ended. `sums` must be the
    /// device's address of `room` aligned words of pinned memory, which nothing else uses.
    unsafe fn fingerprint(
        &self,
        stream: RawStream,
        src: DevicePtr,
        len: usize,
        sums: DevicePtr,
        room: usize,
    ) -> Result<usize> {
        let _ = (stream, src, len, sums, room);
        Err(Error::Unsupported { ability: FINGERPRINT, reason: "the backend has none".into() })
    }

    /// Loads the kernels of the lossless code, which may wait for running kernels the first time.
    #[doc(hidden)]
    fn codec(&self) -> Result<&dyn CodecKernels> {
        Err(Error::Unsupported {
            ability: CODING,
            reason: "the backend has no such kernels".into(),
        })
    }

    /// Loads the kernels of a row cache, which may wait for running kernels the first time.
    #[doc(hidden)]
    fn rows(&self) -> Result<&dyn RowKernels> {
        Err(Error::Unsupported { ability: ROWS, reason: "the backend has no such kernels".into() })
    }
}

/// The loaded kernels of `kernels/gpu/rows.cu`. Their argument isn't part of the public API.
///
/// # Safety
///
/// As for [`CodecKernels`]. A launch makes no call that a capturing stream refuses.
#[doc(hidden)]
pub unsafe trait RowKernels: Send + Sync {
    /// Queues the kernel whose index in [`RowCall::NAMES`] is `kernel`, on `teams` blocks of threads,
    /// with a copy of `call`.
    ///
    /// # Safety
    ///
    /// The stream must be alive, and the kernel sound with that argument on so many teams.
    unsafe fn launch(
        &self,
        stream: RawStream,
        kernel: usize,
        call: &RowCall,
        teams: u32,
    ) -> Result<()>;

    /// The device that runs the launches, if this only forwards them. That device's test result and
    /// memory are then used.
    fn wrapped(&self) -> Option<&Device> {
        None
    }
}

/// The loaded kernels of `kernels/gpu/codec.cu`. Their arguments aren't part of the public API.
///
/// # Safety
///
/// A launch runs the kernel of that source in stream order. If it fails, it has queued nothing.
#[doc(hidden)]
pub unsafe trait CodecKernels: Send + Sync {
    /// Queues a kernel on `teams` blocks of threads, with a copy of its one argument.
    ///
    /// # Safety
    ///
    /// The stream must be alive, and the kernel sound with that argument on so many teams.
    unsafe fn launch(&self, stream: RawStream, call: CodecCall<'_>, teams: u32) -> Result<()>;

    /// The device that runs the launches, if this only forwards them. That device's test result and
    /// memory are then used.
    fn wrapped(&self) -> Option<&Device> {
        None
    }
}

/// The vendor's handle to a file, such as a `CUfileHandle_t`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RawFile(pub usize);

/// Reads and writes between a file and device memory, with no staging by the caller.
///
/// Pointers, lengths and offsets have any alignment, even if the file was opened with `O_DIRECT`.
/// A range in a file ends at or before `i64::MAX`.
///
/// # Safety
///
/// A read or write returns, even with an error, only when it can no longer touch memory. The count
/// that it returns is at most `len`, and that many bytes from the start have been moved.
pub unsafe trait DirectIo: Send + Sync {
    /// Prepares a file. A refusal is [`Error::Unsupported`].
    ///
    /// # Safety
    ///
    /// The descriptor must stay open until [`close`](Self::close).
    unsafe fn open(&self, fd: BorrowedFd<'_>) -> Result<RawFile>;

    /// Undoes an [`open`](Self::open). It leaves the descriptor open.
    ///
    /// # Safety
    ///
    /// The handle must be open, and not be used again.
    unsafe fn close(&self, file: RawFile);

    /// Reads up to `len` bytes. Zero means the end of the file.
    ///
    /// # Safety
    ///
    /// The handle must be open, and the range as for
    /// [`DirectFile::read_raw`](crate::DirectFile::read_raw).
    unsafe fn read(&self, file: RawFile, dst: DevicePtr, len: usize, offset: u64) -> Result<usize>;

    /// Writes up to `len` bytes.
    ///
    /// # Safety
    ///
    /// The handle must be open, and the range as for
    /// [`DirectFile::write_raw`](crate::DirectFile::write_raw).
    unsafe fn write(&self, file: RawFile, src: DevicePtr, len: usize, offset: u64)
    -> Result<usize>;
}

/// The vendor's name for exported memory, such as a `CUipcMemHandle`. The backend chooses its length.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct RawIpcHandle(Box<[u8]>);

impl RawIpcHandle {
    /// A handle of these bytes.
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }

    /// The bytes that it was made of.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// For a backend whose handles all have one length.
    pub(crate) fn to_array<const N: usize>(&self) -> Result<[u8; N]> {
        self.as_bytes().try_into().map_err(|_| Error::Unsupported {
            ability: IPC,
            reason: format!("the handle has {} bytes, and this backend's have {N}", self.0.len()),
        })
    }
}

/// Device memory that other processes on the host can reach. Every method is called under the
/// driver lock.
///
/// # Safety
///
/// An export is an allocation like any other. An import is valid on this device, for the length
/// that is returned, until it is closed, whatever the exporter does. That holds in the exporter's
/// own process too, and for each of several imports.
pub unsafe trait Ipc: Send + Sync {
    /// Allocates memory that shares its handle with no other allocation.
    fn alloc_exported(&self, len: usize) -> Result<(DevicePtr, RawIpcHandle)>;

    /// Undoes an [`alloc_exported`](Self::alloc_exported).
    ///
    /// # Safety
    ///
    /// The arguments must be those of a live export, which no queued work touches.
    unsafe fn free_exported(&self, ptr: DevicePtr, len: usize, raw: &RawIpcHandle) -> Result<()>;

    /// Maps an export, and gives its true length. The handle may hold any bytes, and any number of
    /// them. One that can't be reached is [`Error::Unsupported`].
    fn import(&self, raw: &RawIpcHandle) -> Result<(DevicePtr, usize)>;

    /// Undoes an [`import`](Self::import).
    ///
    /// # Safety
    ///
    /// The arguments must be those of a live import, which no queued work touches.
    unsafe fn close_import(&self, ptr: DevicePtr, len: usize) -> Result<()>;
}

/// The vendor's handle to a communicator, such as an `ncclComm_t`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RawCommunicator(pub usize);

/// The vendor's collective library. Calls on one communicator never overlap.
///
/// Only `destroy` may wait for a peer without a deadline, and the driver lock is held only for its
/// first few seconds. `create` and `launch` are called under that lock.
///
/// # Safety
///
/// Once [`poll`](Self::poll) says that a launch has settled, its work is on the stream, where it
/// touches no byte outside its ranges. Once [`abort`](Self::abort) returns, nothing more is queued,
/// and what was queued ends without the peers.
pub unsafe trait Collectives: Send + Sync {
    /// Makes an id. A missing library is [`Error::Unsupported`].
    fn unique_id(&self) -> Result<CommunicatorId>;

    /// Answers [`Error::Unsupported`] if the library lacks this reduction.
    fn check_reduction(&self, dtype: DType, op: Op) -> Result<()>;

    /// Starts to join a communicator. `rank` is less than `size`, which fits an `i32`. The id may
    /// hold any bytes, and any number of them but zero.
    fn create(&self, id: &CommunicatorId, rank: usize, size: usize) -> Result<RawCommunicator>;

    /// Starts to queue operations, as one group.
    ///
    /// # Safety
    ///
    /// Both handles must be alive, the last call settled, and the operations as for
    /// [`Communicator::launch_raw`](crate::Communicator::launch_raw), which must accept them.
    unsafe fn launch(
        &self,
        raw: RawCommunicator,
        stream: RawStream,
        operations: &[Operation],
    ) -> Result<()>;

    /// Returns whether the last `create` or `launch` has settled, which means that the library has
    /// finished the call in the background. Returns an asynchronous error if there is one.
    ///
    /// # Safety
    ///
    /// The handle must be alive.
    unsafe fn poll(&self, raw: RawCommunicator) -> Result<bool>;

    /// Aborts a communicator and its work, in any state.
    ///
    /// # Safety
    ///
    /// The handle must be alive, and not be used again.
    unsafe fn abort(&self, raw: RawCommunicator) -> Result<()>;

    /// Destroys a communicator that has no unfinished work.
    ///
    /// # Safety
    ///
    /// As for [`abort`](Self::abort), and its work must have ended.
    unsafe fn destroy(&self, raw: RawCommunicator) -> Result<()>;
}

/// The vendor's handle to a graph that is ready to be launched, such as a `CUgraphExec`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RawGraph(pub usize);

/// A function that runs on the host at each launch of a graph. It doesn't unwind.
pub type RepeatedFn = Box<dyn Fn() + Send + Sync>;

/// Capturing the work that is given to streams, to launch it again and again.
///
/// A capturing stream runs none of the work that it is given. An event that is recorded on it can't
/// be queried or waited for by the host, and a stream that waits for that event joins the capture.
///
/// # Safety
///
/// A launch runs all the captured work, in stream order, and keeps the order that the captured
/// streams and events gave it. If it fails, it has queued nothing.
///
/// Callers of the methods pass only live handles of this backend.
#[expect(clippy::missing_safety_doc, reason = "the rule for handles is stated once, above")]
pub unsafe trait Graphs: Send + Sync {
    /// Returns the id of the capture that the stream is part of, whichever library began it. The id may
    /// change once the capture has been invalidated. The call must not invalidate a capture.
    unsafe fn capture_of(&self, stream: RawStream) -> Result<Option<u64>>;

    /// Begins a capture, which restricts no other stream, and which any thread may end.
    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()>;

    /// Ends the capture that began on this stream, for all its streams, even if it fails.
    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph>;

    /// Adds a host function to the capture that the stream is part of.
    unsafe fn capture_call(&self, stream: RawStream, function: RepeatedFn) -> Result<()> {
        let _ = (stream, function);
        let reason = "this backend's graphs hold only copies, fills and kernels".into();
        Err(Error::Unsupported { ability: "a host function in a graph", reason })
    }

    /// Queues the graph's work, behind its earlier launches too. Its memory must be valid.
    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> Result<()>;

    /// Destroys a graph without waiting. Its queued launches still run.
    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()>;
}

/// The abilities' names in [`Error::Unsupported`].
pub(crate) const VIRTUAL_MEMORY: &str = "virtual memory";
pub(crate) const DIRECT_IO: &str = "direct I/O";
pub(crate) const COLLECTIVES: &str = "the collective library";
pub(crate) const CODING: &str = "coding";
pub(crate) const GRAPHS: &str = "capturing a graph";
pub(crate) const ROWS: &str = "fetching rows in a kernel";
pub(crate) const IPC: &str = "IPC";
pub(crate) const KERNELS: &str = "running kernels";
pub(crate) const FINGERPRINT: &str = "a fingerprint kernel";
pub(crate) const REDUCE: &str = "a reduce kernel";
