//! A point in a stream's work.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use crate::{Device, Result, Stream, StreamId, backend::RawEvent};

/// The shortest sleep takes longer than this, so shorter waits are cheaper polled.
const POLL_FOR: Duration = Duration::from_micros(30);

/// The work that was queued on a stream when [`Stream::record`] was called, or on a whole device
/// at [`Device::record_all`]. Clones are cheap.
#[derive(Clone)]
pub struct Event(Arc<EventInner>);

struct EventInner {
    source: Source,
    /// `None` if the driver failed to make or record the event. `wait` then waits for the whole stream.
    raw: Option<RawEvent>,
    outcome: OnceLock<Result<()>>,
}

enum Source {
    /// The stream, and how many host functions had been queued on it when the event was recorded.
    Stream(Stream, u64),
    AllWork(Device, StreamId),
}

impl EventInner {
    fn device(&self) -> &Device {
        match &self.source {
            Source::Stream(stream, _) => stream.device(),
            Source::AllWork(device, _) => device,
        }
    }
}

impl Event {
    /// Never blocks. If the driver [gave no event](Self::is_missing), the result is done only after a
    /// call to `wait`.
    pub(crate) fn record(stream: &Stream) -> Self {
        let device = stream.device();
        let raw = device.take_event().ok().filter(|&raw| {
            // SAFETY: both handles are alive, and nothing else names the event.
            let recorded = unsafe { device.backend().record_event(raw, stream.raw()) };
            recorded.inspect_err(|_| device.return_event(raw)).is_ok()
        });
        let source = Source::Stream(stream.clone(), stream.poison().queued());
        Self(Arc::new(EventInner { source, raw, outcome: OnceLock::new() }))
    }

    pub(crate) fn of_all_work(device: &Device, raw: RawEvent) -> Self {
        let source = Source::AllWork(device.clone(), StreamId::fresh());
        Self(Arc::new(EventInner { source, raw: Some(raw), outcome: OnceLock::new() }))
    }

    fn is_all_work(&self) -> bool {
        matches!(self.0.source, Source::AllWork(..))
    }

    pub(crate) fn is_missing(&self) -> bool {
        self.0.raw.is_none()
    }

    /// The stream that the event was recorded on. An event of a whole device has an id of its own.
    pub fn stream_id(&self) -> StreamId {
        match &self.0.source {
            Source::Stream(stream, _) => stream.id(),
            Source::AllWork(_, id) => *id,
        }
    }

    /// Whether the work has ended, in success or failure, and so no longer touches memory.
    pub fn is_done(&self) -> bool {
        if self.0.outcome.get().is_some() {
            return true;
        }
        let Some(raw) = self.0.raw.filter(|_| self.may_ask()) else { return false };
        // SAFETY: the event is alive.
        match unsafe { self.0.device().backend().query_event(raw) } {
            Ok(false) => return false,
            Ok(true) => self.settle(Ok(())),
            // A failed query proves nothing about the work. A wait does.
            Err(_) => self.sleep(),
        };
        true
    }

    /// Blocks until the work has ended, and says whether it succeeded.
    pub fn wait(&self) -> Result<()> {
        if !self.0.device().is_host() {
            let start = Instant::now();
            while !self.is_done() && start.elapsed() < POLL_FOR {
                std::hint::spin_loop();
            }
        }
        self.0.outcome.get().unwrap_or_else(|| self.sleep()).clone()
    }

    /// Runs `callback` once the event's work has ended, as [`Stream::after`] does. This call doesn't
    /// use the driver, so it is allowed while the stream captures a graph. For an event from
    /// [`Device::record_all`], it waits and runs `callback` on the calling thread.
    pub fn after(&self, callback: impl FnOnce(Result<()>) + Send + 'static) {
        match &self.0.source {
            Source::Stream(stream, _) => {
                stream.0.completions.push(self.clone(), Box::new(callback))
            }
            Source::AllWork(..) => callback(self.wait()),
        }
    }

    /// Whether the driver may be asked about the event. A GPU's driver fails any call from a host
    /// function, whether or not the work has ended.
    fn may_ask(&self) -> bool {
        self.0.device().is_host() || !crate::in_host_function()
    }

    fn sleep(&self) -> &Result<()> {
        assert!(self.may_ask(), "a host function can't wait for a GPU's work");
        let backend = self.0.device().backend();
        // SAFETY: both handles are alive.
        self.settle(unsafe {
            match (self.0.raw, &self.0.source) {
                (Some(raw), _) => backend.sync_event(raw),
                (None, Source::Stream(stream, _)) => backend.sync_stream(stream.raw()),
                (None, Source::AllWork(..)) => unreachable!("it is made with an event"),
            }
        })
    }

    fn settle(&self, outcome: Result<()>) -> &Result<()> {
        self.0.outcome.get_or_init(|| match &self.0.source {
            Source::Stream(stream, host_fns) => {
                outcome.and_then(|()| stream.poison().check(*host_fns))
            }
            Source::AllWork(..) => outcome,
        })
    }

    /// Makes later work on `stream` wait for this event.
    pub(crate) fn hold_back(&self, stream: &Stream) -> Result<()> {
        match (self.0.outcome.get(), self.0.raw) {
            (Some(outcome), _) => outcome.clone(),
            (None, _) if stream.id() == self.stream_id() => Ok(()),
            (None, _) if self.is_all_work() && stream.device() != self.0.device() => self.wait(),
            (None, Some(raw)) => {
                stream.check_device(self.0.device(), "an event")?;
                // SAFETY: both handles are alive, and of this backend.
                unsafe { stream.device().backend().wait_event(stream.raw(), raw) }?;
                match &self.0.source {
                    Source::Stream(ours, host_fns) => ours.poison().pass_on(*host_fns, stream),
                    Source::AllWork(..) => Ok(()),
                }
            }
            (None, None) => self.wait(),
        }
    }
}

impl Drop for EventInner {
    fn drop(&mut self) {
        if let Some(raw) = self.raw {
            self.device().return_event(raw);
        }
    }
}

/// An event equals its clones.
impl PartialEq for Event {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Event {}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("stream", &self.stream_id()).finish_non_exhaustive()
    }
}
