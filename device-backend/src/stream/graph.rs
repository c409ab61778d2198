//! Capturing a stream's work in a graph, and launching that again and again.

use std::{fmt, mem::ManuallyDrop};

use crate::{
    Device, Error, Result, Stream, StreamId,
    backend::{Graphs, RawEvent, RawGraph},
    contract::ability::GRAPHS,
    memory::reclaim,
};

/// Work that was captured once, and is launched as a whole at the cost of one call.
///
/// A graph holds only the addresses of the memory that it uses, and doesn't keep that memory alive.
/// Dropping a graph doesn't block, and its queued launches still run.
///
/// ```
/// let device = device_backend::Device::host();
/// let (stream, memory) = (device.stream()?, device.alloc(4)?);
/// // SAFETY: only a raw fill uses the stream meanwhile, and the memory outlives the launch.
/// unsafe {
///     let capturing = stream.begin_capture()?;
///     stream.fill_raw(memory.ptr(), 7, 4)?;
///     capturing.end()?.launch(&stream)?;
/// }
/// let mut bytes = [0; 4];
/// stream.read(&memory, &mut bytes)?;
/// assert_eq!(bytes, [7; 4]);
/// # Ok::<(), device_backend::Error>(())
/// ```
pub struct Graph {
    device: Device,
    raw: RawGraph,
}

/// A capture that [`Stream::begin_capture`] began. Dropping it ends the capture, and keeps no graph.
#[derive(Debug)]
#[must_use = "the capture ends when this is dropped"]
pub struct Capturing<'a>(&'a Stream);

/// A point in a capture, from [`Stream::record_captured`]. It only adds dependencies to the graph, so
/// the host can't wait for it. It may be dropped at any time.
pub struct CapturedEvent {
    device: Device,
    /// A new event. The device's spare events aren't used, since the host can't query a captured one.
    raw: RawEvent,
    stream: StreamId,
}

impl Device {
    /// Succeeds if the device can capture graphs, and otherwise returns the reason that it can't.
    pub fn check_graphs(&self) -> Result<()> {
        self.graphs().map(drop)
    }

    pub(crate) fn graphs(&self) -> Result<&dyn Graphs> {
        self.backend().graphs().ok_or_else(|| match self.backend().why_no_graphs() {
            Some(reason) => Error::Unsupported { ability: GRAPHS, reason },
            None => self.lacks(GRAPHS),
        })
    }
}

/// # Graphs
impl Stream {
    /// Whether the stream's work goes into a graph, whoever began the capture. It is false on a
    /// device without graphs, and for the default stream.
    pub fn is_capturing(&self) -> bool {
        self.capture_id().is_some()
    }

    /// The id of the capture that the stream is part of, if any. All streams of one capture have the
    /// same id.
    pub fn capture_id(&self) -> Option<u64> {
        // SAFETY: the stream is alive.
        unsafe { self.device().backend().graphs()?.capture_of(self.raw()) }.ok()?
    }

    /// Starts to capture the stream's work in a graph instead of running it. Raw copies and fills,
    /// kernels and [`call_repeatedly`](Self::call_repeatedly) can be captured. Another stream joins the
    /// capture with [`wait_captured`](Self::wait_captured), and this stream must wait for that one
    /// before the capture ends.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] on a device without graphs, and [`Error::Invalid`] if the stream is
    /// capturing already.
    ///
    /// # Safety
    ///
    /// Until the capture has ended, nothing may record an event on any of its streams or wait for one
    /// of them, since that wouldn't cover the work that was queued before the capture. This rules out
    /// [`record`](Self::record), [`after`](Self::after), [`synchronize`](Self::synchronize), the safe
    /// transfers, and dropping a pool's block on such a stream. No other thread may be queueing work on
    /// the stream as the capture begins, since that work's check for a capture would come too early.
    pub unsafe fn begin_capture(&self) -> Result<Capturing<'_>> {
        let graphs = self.device().graphs()?;
        self.check_not_capturing("begin a capture")?;
        // SAFETY: the stream is alive.
        unsafe { graphs.begin_capture(self.raw()) }.map(|()| Capturing(self))
    }

    /// Marks the work that this stream has captured so far.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the stream isn't capturing.
    pub fn record_captured(&self) -> Result<CapturedEvent> {
        let device = self.device();
        device.check_graphs()?;
        if !self.is_capturing() {
            return Err(Error::Invalid("the stream isn't capturing a graph".into()));
        }
        let raw = device.backend().create_event()?;
        let event = CapturedEvent { device: device.clone(), raw, stream: self.id() };
        // SAFETY: both handles are alive.
        unsafe { device.backend().record_event(raw, self.raw()) }.map(|()| event)
    }

    /// Makes the work that this stream captures from now on follow `event`. A stream that wasn't
    /// capturing joins the event's capture.
    ///
    /// # Safety
    ///
    /// The rule of [`begin_capture`](Self::begin_capture) applies to this stream too, from now on.
    pub unsafe fn wait_captured(&self, event: &CapturedEvent) -> Result<()> {
        self.check_device(&event.device, "an event")?;
        // SAFETY: both handles are alive, and of this backend.
        unsafe { self.device().backend().wait_event(self.raw(), event.raw) }
    }

    pub(crate) fn check_not_capturing(&self, action: &str) -> Result<()> {
        if self.is_capturing() {
            return Err(Error::Invalid(format!(
                "a stream can't {action} while it captures a graph"
            )));
        }
        Ok(())
    }
}

impl Capturing<'_> {
    /// Ends the capture, for all its streams, and prepares the graph.
    ///
    /// # Errors
    ///
    /// [`Error::Driver`] if a forbidden call has invalidated the capture, or if this stream hasn't
    /// waited for all the work of the capture's other streams. The capture ends even then.
    pub fn end(self) -> Result<Graph> {
        ManuallyDrop::new(self).end_once()
    }

    fn end_once(&self) -> Result<Graph> {
        let device = self.0.device();
        // SAFETY: the stream is alive.
        let raw = unsafe { device.graphs()?.end_capture(self.0.raw()) }?;
        Ok(Graph { device: device.clone(), raw })
    }
}

impl Drop for Capturing<'_> {
    fn drop(&mut self) {
        // The graph is discarded, so an error doesn't matter.
        let _ = self.end_once();
    }
}

impl Graph {
    /// Queues the captured work on a stream. It runs after the graph's earlier launches, on any stream.
    ///
    /// # Safety
    ///
    /// The memory of each captured call must meet that call's safety requirements until this launch has
    /// ended.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        stream.check_device(&self.device, "a graph")?;
        stream.check_not_capturing("launch a graph")?;
        // SAFETY: both handles are alive, and the caller vouches for the memory.
        unsafe { self.device.graphs()?.launch_graph(self.raw, stream.raw()) }?;
        if self.device.is_host() {
            stream.report_repeated_calls();
        }
        Ok(())
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let (device, raw) = (self.device.clone(), self.raw);
        reclaim::release(move || {
            // SAFETY: the graph is ours, and this was its one handle.
            if let Err(error) = device.graphs().and_then(|it| unsafe { it.destroy_graph(raw) }) {
                tracing::warn!(%error, "a graph could not be destroyed");
            }
        });
    }
}

impl CapturedEvent {
    /// The stream that the event was recorded on.
    pub fn stream_id(&self) -> StreamId {
        self.stream
    }
}

impl Drop for CapturedEvent {
    fn drop(&mut self) {
        let (device, raw) = (self.device.clone(), self.raw);
        // SAFETY: this backend made the event, and nothing else names it.
        reclaim::release(move || _ = unsafe { device.backend().destroy_event(raw) });
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("device", &self.device).finish_non_exhaustive()
    }
}

impl fmt::Debug for CapturedEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CapturedEvent").field("stream", &self.stream).finish_non_exhaustive()
    }
}
