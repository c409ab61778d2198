//! An ordered queue of work on a device.

pub(crate) mod completions;
pub(crate) mod direct_file;
pub(crate) mod event;
pub(crate) mod graph;
pub(crate) mod host_fn;
pub(crate) mod pending;
pub(crate) mod transfer;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use crate::{
    Address, Device, DevicePtr, Error, Event, RawStream, Result,
    memory::reclaim,
    stream::{completions::Completions, host_fn::Poison},
};

/// A queue of work that runs in order, beside the host and other streams.
///
/// Clones are cheap and name the same stream. Dropping the last one doesn't wait: queued work
/// still runs. Each stream has a host thread, so make or adopt one once and keep it.
#[derive(Clone)]
pub struct Stream(Arc<StreamInner>);

/// Tells streams apart. Unlike a driver's handles, it is never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId(u64);

impl StreamId {
    pub(crate) fn fresh() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

struct StreamInner {
    device: Device,
    raw: RawStream,
    id: StreamId,
    /// What keeps an adopted stream alive. `None` for a stream that this crate created and must
    /// destroy.
    owner: Option<Box<dyn Send + Sync>>,
    completions: Completions,
    poison: Arc<Poison>,
}

impl Device {
    /// Creates a stream whose work runs independently of every other stream's.
    pub fn stream(&self) -> Result<Stream> {
        let completions = Completions::start()?;
        Ok(Stream::new(self, self.backend().create_stream()?, None, completions))
    }

    /// Creates a stream of the highest priority. As the GPU's cores become free, the thread blocks of
    /// its kernels run before those of ordinary streams. Copies are no faster. On a backend without
    /// priorities it is an ordinary stream.
    pub fn priority_stream(&self) -> Result<Stream> {
        let completions = Completions::start()?;
        Ok(Stream::new(self, self.backend().create_priority_stream()?, None, completions))
    }

    /// Wraps a stream that other code created. memlane never destroys that stream, and drops `owner`
    /// once it no longer uses it.
    ///
    /// # Errors
    ///
    /// Refuses a stream of another device or context, and the per-thread default stream, whose
    /// handle names a different stream on each thread.
    ///
    /// # Safety
    ///
    /// `raw` must be a stream of this device's backend that lives for as long as `owner` does.
    /// While it captures a graph, the rule of [`Stream::begin_capture`] holds.
    pub unsafe fn adopt_stream(
        &self,
        raw: RawStream,
        owner: impl Send + Sync + 'static,
    ) -> Result<Stream> {
        // SAFETY: the caller vouches for the handle.
        unsafe { self.backend().accept_stream(raw) }?;
        Ok(Stream::new(self, raw, Some(Box::new(owner)), Completions::start()?))
    }
}

impl Stream {
    fn new(
        device: &Device,
        raw: RawStream,
        owner: Option<Box<dyn Send + Sync>>,
        completions: Completions,
    ) -> Self {
        let (id, device, poison) = (StreamId::fresh(), device.clone(), Poison::new());
        Self(Arc::new(StreamInner { device, raw, id, owner, completions, poison }))
    }

    /// The device that the work runs on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The stream's identity.
    pub fn id(&self) -> StreamId {
        self.0.id
    }

    /// The vendor's handle, for launching your own kernels. It is valid while the stream lives.
    pub fn raw(&self) -> RawStream {
        self.0.raw
    }

    /// Marks the work queued so far.
    ///
    /// This can't fail, so destructors can rely on it: if the driver refuses an event, the call
    /// waits for the stream instead.
    pub fn record(&self) -> Event {
        let event = Event::record(self);
        if event.is_missing() {
            // The outcome is kept in the event.
            let _ = event.wait();
        }
        event
    }

    /// Makes later work on this stream wait for `event`, without blocking the host. The exception is an
    /// event from another device's [`Device::record_all`], for which the calling thread waits.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        event.hold_back(self)
    }

    /// Blocks until the work queued so far has ended, and says whether it succeeded.
    pub fn synchronize(&self) -> Result<()> {
        Event::record(self).wait()
    }

    /// Runs `callback` once the work queued so far has ended, with its outcome.
    ///
    /// The stream doesn't wait for the callback. Callbacks run in order on the stream's own host
    /// thread. They may call the driver, but must not wait for this stream's transfers.
    pub fn after(&self, callback: impl FnOnce(Result<()>) + Send + 'static) {
        self.0.completions.push(Event::record(self), Box::new(callback));
    }

    /// Queues a copy between raw addresses. On an error nothing was queued.
    ///
    /// # Safety
    ///
    /// Both ranges must be valid until the copy has ended, must not overlap, and, if they are
    /// device memory, must be this device's. Until then nothing that isn't ordered against the
    /// copy may write to `src` or touch `dst`.
    pub unsafe fn copy_raw(&self, dst: Address, src: Address, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the stream is alive, and the caller vouches for the ranges.
        unsafe { self.device().backend().copy(self.raw(), dst, src, len) }
    }

    /// Queues the setting of every byte in a raw range. On an error nothing was queued.
    ///
    /// # Safety
    ///
    /// As for the destination of [`copy_raw`](Self::copy_raw).
    pub unsafe fn fill_raw(&self, dst: DevicePtr, byte: u8, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the stream is alive, and the caller vouches for the range.
        unsafe { self.device().backend().fill(self.raw(), dst, byte, len) }
    }

    pub(crate) fn poison(&self) -> &Arc<Poison> {
        &self.0.poison
    }

    pub(crate) fn check_device(&self, device: &Device, what: &str) -> Result<()> {
        if device == self.device() {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "{what} of {} can't be used on a stream of {}",
            device.description(),
            self.device().description()
        )))
    }
}

impl Drop for StreamInner {
    fn drop(&mut self) {
        let (device, raw, owner) = (self.device.clone(), self.raw, self.owner.take());
        reclaim::release(move || {
            if owner.is_none() {
                // SAFETY: the stream is ours, and this was the last handle.
                if let Err(error) = unsafe { device.backend().destroy_stream(raw) } {
                    tracing::warn!(%error, "a stream could not be destroyed");
                }
            }
        });
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("id", &self.0.id.0).field("device", self.device()).finish()
    }
}
