//! Leases: the only way to a buffer's address.

use std::{
    fmt,
    marker::PhantomData,
    ops::{Deref, DerefMut},
    slice,
    sync::Arc,
    thread,
    time::Duration,
};

use device_backend::{
    Completer, Device, DeviceBuffer, DeviceBufferMut, DevicePtr, HostBuffer, HostBufferMut, Stream,
    in_host_function,
};

use crate::{
    Buffer, BufferId, Error, Pending, Result, Tier,
    copy::Extent,
    runtime::Runtime,
    scheduler::{Arrival, Grant, Via},
    state::{Access, Goal},
};

/// Leases on a set of buffers, which end together.
struct Held {
    runtime: Arc<Runtime>,
    buffers: Vec<BufferId>,
    extents: Vec<Extent>,
    access: Access,
    /// `None` on the host.
    stream: Option<Stream>,
    /// The uploads that were in flight when they were granted.
    arrivals: Option<Arc<[Arrival]>>,
}

impl Held {
    /// Asks for leases on the device if there is a stream, and on the host otherwise.
    fn request<'a, T: Send + 'static>(
        runtime: &Arc<Runtime>,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        access: Access,
        stream: Option<&Stream>,
        wrap: fn(Self) -> T,
    ) -> Pending<T> {
        Self::request_via(runtime, buffers, access, stream, None, wrap)
    }

    fn request_via<'a, T: Send + 'static>(
        runtime: &Arc<Runtime>,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        access: Access,
        stream: Option<&Stream>,
        via: Option<Via>,
        wrap: fn(Self) -> T,
    ) -> Pending<T> {
        if let Some(Err(error)) = stream.map(|stream| runtime.check_stream(stream)) {
            return Pending::ready(Err(error));
        }
        let stream = stream.cloned();
        let goal = Goal::Lease(if stream.is_some() { Tier::Device } else { Tier::Host }, access);
        runtime.submit(
            goal,
            buffers,
            via,
            move |runtime, Grant { buffers, extents, after, arrivals, .. }| {
                let (runtime, arrivals) =
                    (runtime.clone(), (!arrivals.is_empty()).then(|| arrivals.into()));
                let held = Self { runtime, buffers, extents, access, stream, arrivals };
                if let Some(stream) = &held.stream {
                    after.iter().try_for_each(|event| stream.wait_event(event))?;
                    for outcome in held.arrivals().iter().filter_map(|it| it.queued.outcome()) {
                        stream.wait_event(&outcome?)?;
                    }
                }
                Ok(wrap(held))
            },
        )
    }

    fn arrivals(&self) -> &[Arrival] {
        self.arrivals.as_deref().unwrap_or_default()
    }

    fn arrived(&self) -> Pending<()> {
        if let Err(error) = self.runtime.check_process() {
            return Pending::ready(Err(error));
        }
        let (pending, completer) = Pending::channel();
        complete_after(self.arrivals().to_vec(), completer);
        pending
    }

    fn device_span(&self, index: usize) -> Option<(DevicePtr, usize)> {
        self.extents.get(index).map(|it| (it.device_ptr(), it.len))
    }

    /// The one buffer of a single lease.
    fn only(&self) -> Extent {
        self.extents[0]
    }

    /// The same leases, each of which ends by itself.
    fn split(mut self) -> impl Iterator<Item = Self> {
        let buffers = std::mem::take(&mut self.buffers).into_iter().enumerate();
        buffers.map(move |(index, id)| Self {
            runtime: self.runtime.clone(),
            buffers: vec![id],
            extents: vec![self.extents[index]],
            access: self.access,
            stream: self.stream.clone(),
            arrivals: self.arrivals.clone(),
        })
    }

    fn order_on(&self, other: &Stream) -> device_backend::Result<()> {
        match &self.stream {
            Some(stream) if stream.id() != other.id() => other.wait_event(&stream.record()),
            _ => Ok(()),
        }
    }
}

/// Completes once all have ended, or with the error of one.
fn complete_after(mut arrivals: Vec<Arrival>, completer: Completer<(), Error>) {
    while let Some(last) = arrivals.last().cloned() {
        match last.ended.outcome() {
            None => return last.ended.when_open(move |_| complete_after(arrivals, completer)),
            Some(Ok(())) => drop(arrivals.pop()),
            Some(failed) => return completer.complete(failed),
        }
    }
    completer.complete(Ok(()));
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.runtime.leak_if_inherited() {
            return std::mem::forget(self.stream.take());
        }
        if self.buffers.is_empty() {
            return;
        }
        let (buffers, access) = (std::mem::take(&mut self.buffers), self.access);
        match self.stream.take() {
            None => self.runtime.update(|it| it.leases_ended(&buffers, Tier::Host, access, true)),
            Some(stream) if in_host_function() => {
                let runtime = self.runtime.clone();
                self.runtime.worker.run(move || end_on_stream(&runtime, buffers, access, &stream));
            }
            Some(stream) => end_on_stream(&self.runtime, buffers, access, &stream),
        }
    }
}

/// Ends device leases behind the work that is queued on their stream.
pub(crate) fn end_on_stream(
    runtime: &Arc<Runtime>,
    buffers: Vec<BufferId>,
    access: Access,
    stream: &Stream,
) {
    if stream.is_capturing() {
        return end_after_capture(runtime.clone(), buffers, access, stream.clone());
    }
    let fence = stream.record();
    if fence.is_done() {
        let ok = fence.wait().is_ok();
        return runtime.update(|it| it.leases_ended(&buffers, Tier::Device, access, ok));
    }
    // Only noted for now: the callback must be queued before any waker can block.
    runtime.lock().leases_dropped(&buffers, Tier::Device, access, Some(&fence));
    let later = runtime.clone();
    stream.after(move |_| {
        let ok = fence.wait().is_ok();
        later.update(|scheduler| scheduler.leases_passed(&buffers, access, &fence, ok));
    });
    runtime.update(|_| {});
}

/// A mark in a capture says nothing of the work that was queued before it, and nothing tells when a
/// capture ends. So a thread asks until it has.
#[cold]
fn end_after_capture(runtime: Arc<Runtime>, ids: Vec<BufferId>, access: Access, stream: Stream) {
    let kept = runtime.clone();
    let end = move || {
        while stream.is_capturing() {
            thread::sleep(Duration::from_millis(1));
        }
        end_on_stream(&runtime, ids, access, &stream);
    };
    if let Err(error) = thread::Builder::new().name("memlane-lease".into()).spawn(end) {
        // Earlier work may still use the memory.
        std::mem::forget(kept);
        tracing::warn!(%error, "a lease that was dropped in a capture never ends");
    }
}

impl fmt::Debug for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.buffers).finish()
    }
}

macro_rules! device_lease {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        ///
        /// Work that you queue on the lease's stream sees the bytes. Drop the lease as soon as that
        /// work is queued: the memory stays until the stream has passed the drop. Work on any other
        /// stream must be ordered against the lease's by you, and end before the drop does.
        #[derive(Debug)]
        pub struct $name(Held);

        impl $name {
            /// The first byte's address, aligned to at least 256 bytes unless the memory was lent.
            pub fn ptr(&self) -> DevicePtr {
                self.0.only().device_ptr()
            }

            /// The length in bytes.
            pub fn len(&self) -> usize {
                self.0.only().len
            }

            /// Whether the length is zero.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }
        }

        // SAFETY: a leased copy is neither moved nor written by the store or by other leases, and
        // earlier work on it is ordered before the lease's stream.
        unsafe impl DeviceBuffer for $name {
            fn device(&self) -> &Device {
                &self.0.runtime.device
            }

            fn ptr(&self) -> DevicePtr {
                self.ptr()
            }

            fn len(&self) -> usize {
                self.len()
            }

            fn order_on(&self, stream: &Stream) -> device_backend::Result<()> {
                self.0.order_on(stream)
            }
        }
    };
}

device_lease! {
    /// Keeps a buffer on the device, for reading.
    ReadLease
}

device_lease! {
    /// Keeps a buffer on the device, for reading and writing by its holder alone.
    WriteLease
}

impl ReadLease {
    /// Resolves once the upload that the lease was handed out ahead of has ended, if there was one.
    /// The stream waits for that by itself, so this only serves to hear of a failure.
    ///
    /// # Errors
    ///
    /// `Device`, if the upload failed or met a damaged coded copy. The lease's bytes may then be wrong.
    pub fn arrived(&self) -> Pending<()> {
        self.0.arrived()
    }
}

// SAFETY: a write lease excludes every other lease and every move.
unsafe impl DeviceBufferMut for WriteLease {}

macro_rules! host_lease {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name(Held);

        impl Deref for $name {
            type Target = [u8];

            fn deref(&self) -> &[u8] {
                // SAFETY: the lease keeps the memory, and only its own `&mut` can write to it.
                unsafe { slice::from_raw_parts(self.0.only().host_ptr(), self.0.only().len) }
            }
        }

        // SAFETY: as in `deref`.
        unsafe impl HostBuffer for $name {
            fn as_ptr(&self) -> *const u8 {
                self.0.only().host_ptr()
            }

            fn len(&self) -> usize {
                self.0.only().len
            }
        }
    };
}

host_lease! {
    /// Keeps a buffer in pinned host memory, for reading. It derefs to the bytes.
    HostReadLease
}

host_lease! {
    /// Keeps a buffer in pinned host memory, for its holder alone. It derefs to the bytes.
    HostWriteLease
}

impl DerefMut for HostWriteLease {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: a write lease excludes every other lease and every move.
        unsafe { slice::from_raw_parts_mut(self.0.only().host_ptr(), self.0.only().len) }
    }
}

// SAFETY: as in `deref_mut`.
unsafe impl HostBufferMut for HostWriteLease {}

macro_rules! lease_set {
    ($(#[$doc:meta])* $name:ident of $single:ident, $access:expr) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name(Held);

        impl $name {
            pub(crate) fn request<'a>(
                runtime: &Arc<Runtime>,
                buffers: impl IntoIterator<Item = &'a Buffer>,
                stream: &Stream,
            ) -> Pending<Self> {
                Held::request(runtime, buffers, $access, Some(stream), Self)
            }

            /// How many buffers were named.
            pub fn len(&self) -> usize {
                self.0.extents.len()
            }

            /// Whether none was.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The address of the buffer that was named at `index`.
            pub fn ptr(&self, index: usize) -> Option<DevicePtr> {
                self.0.device_span(index).map(|(ptr, _)| ptr)
            }

            /// Each buffer's address and length, in the order in which they were named.
            pub fn iter(&self) -> impl Iterator<Item = (DevicePtr, usize)> {
                (0..self.len()).filter_map(|index| self.0.device_span(index))
            }

            /// The buffer that was named at `index`, for a blocking copy or collective to read.
            pub fn get(&self, index: usize) -> Option<Member<'_, &Self>> {
                Member::of(&self.0, index)
            }

            /// A lease of its own for each buffer, in the order in which they were named. Unlike a
            /// [`Member`], it can be handed to a call that doesn't block.
            pub fn into_leases(self) -> Vec<$single> {
                self.0.split().map($single).collect()
            }
        }
    };
}

lease_set! {
    /// Keeps several buffers on the device for reading, as a [`ReadLease`] on each would.
    LeaseSet of ReadLease, Access::Read
}

lease_set! {
    /// Keeps several buffers on the device for its holder alone, as a [`WriteLease`] on each would.
    WriteLeaseSet of WriteLease, Access::Write
}

impl LeaseSet {
    /// As [`ReadLease::arrived`], for all of them.
    pub fn arrived(&self) -> Pending<()> {
        self.0.arrived()
    }
}

impl WriteLeaseSet {
    /// The buffer that was named at `index`, for a blocking copy or collective to write.
    pub fn get_mut(&mut self, index: usize) -> Option<Member<'_, &mut Self>> {
        Member::of(&self.0, index)
    }
}

/// One buffer of a set of leases. `Set` is the borrow that it came from, and says whether it can be
/// written.
#[derive(Debug)]
pub struct Member<'a, Set> {
    held: &'a Held,
    extent: Extent,
    set: PhantomData<Set>,
}

impl<'a, Set> Member<'a, Set> {
    fn of(held: &'a Held, index: usize) -> Option<Self> {
        Some(Self { held, extent: *held.extents.get(index)?, set: PhantomData })
    }
}

// SAFETY: as for a single lease, which the borrowed set stands for.
unsafe impl<Set> DeviceBuffer for Member<'_, Set> {
    fn device(&self) -> &Device {
        &self.held.runtime.device
    }

    fn ptr(&self) -> DevicePtr {
        self.extent.device_ptr()
    }

    fn len(&self) -> usize {
        self.extent.len
    }

    fn order_on(&self, stream: &Stream) -> device_backend::Result<()> {
        self.held.order_on(stream)
    }
}

// SAFETY: the set's write leases exclude all else, and it is borrowed exclusively.
unsafe impl DeviceBufferMut for Member<'_, &mut WriteLeaseSet> {}

/// # Leases
///
/// A lease brings the buffer to its tier if need be, and keeps it there. It resolves once every
/// disk and checksum step has succeeded; only a device copy may still be pending, and the stream
/// waits for that. Readers share a buffer. A writer has it alone, and makes its other copies stale.
/// A buffer with no data can't be read, and is zeroed for a writer.
///
/// A lease that other leases are in the way of waits for at most the store's
/// [`lease_timeout`](crate::StoreBuilder::lease_timeout).
///
/// # Errors
///
/// | [`Error`](crate::Error) | When |
/// |---|---|
/// | `TooLarge` | The buffer can never fit the tier's budget |
/// | `NoRoom`, `Leased` | Other leases or pins were in the way until the timeout |
/// | `Empty` | A reader finds no data |
/// | `ReadOnly` | A writer finds memory that was lent for reading |
/// | `NoSpillDir`, `DiskFull` | What had to make room had nowhere to go |
/// | `Io`, `Corrupt`, `FileChanged`, `Device` | A move failed, and its source stands |
impl Buffer {
    /// Leases the buffer on the device for reading, ordered on `stream`.
    ///
    /// # Errors
    ///
    /// As for [every lease](Self#leases).
    pub fn read(&self, stream: &Stream) -> Result<ReadLease> {
        self.read_async(stream).wait()
    }

    /// Leases the buffer on the device for writing, ordered on `stream`.
    ///
    /// # Errors
    ///
    /// As for [every lease](Self#leases).
    pub fn write(&self, stream: &Stream) -> Result<WriteLease> {
        self.write_async(stream).wait()
    }

    /// As [`write`](Self::write), but a buffer with no data isn't zeroed first.
    pub(crate) fn write_uninit(&self, stream: &Stream) -> Result<WriteLease> {
        let (stream, via) = (Some(stream), Some(Via::Nothing));
        Held::request_via(self.runtime(), [self], Access::Write, stream, via, WriteLease).wait()
    }

    /// Leases the buffer on the host for reading.
    ///
    /// # Errors
    ///
    /// As for [every lease](Self#leases).
    pub fn read_host(&self) -> Result<HostReadLease> {
        self.read_host_async().wait()
    }

    /// Leases the buffer on the host for writing.
    ///
    /// # Errors
    ///
    /// As for [every lease](Self#leases).
    pub fn write_host(&self) -> Result<HostWriteLease> {
        self.write_host_async().wait()
    }

    /// [`read`](Self::read), without blocking.
    pub fn read_async(&self, stream: &Stream) -> Pending<ReadLease> {
        Held::request(self.runtime(), [self], Access::Read, Some(stream), ReadLease)
    }

    /// [`write`](Self::write), without blocking.
    pub fn write_async(&self, stream: &Stream) -> Pending<WriteLease> {
        Held::request(self.runtime(), [self], Access::Write, Some(stream), WriteLease)
    }

    /// [`read_host`](Self::read_host), without blocking.
    pub fn read_host_async(&self) -> Pending<HostReadLease> {
        Held::request(self.runtime(), [self], Access::Read, None, HostReadLease)
    }

    /// [`write_host`](Self::write_host), without blocking.
    pub fn write_host_async(&self) -> Pending<HostWriteLease> {
        Held::request(self.runtime(), [self], Access::Write, None, HostWriteLease)
    }
}
