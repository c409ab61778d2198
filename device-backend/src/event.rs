//! A point in a stream's work.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use crate::{Result, Stream, StreamId, backend::RawEvent};

/// The shortest sleep takes longer than this, so shorter waits are cheaper polled.
const POLL_FOR: Duration = Duration::from_micros(30);

/// The work that was queued on a stream when [`Stream::record`] was called. Clones are cheap.
#[derive(Clone)]
pub struct Event(Arc<Inner>);

struct Inner {
    stream: Stream,
    /// `None` if the driver refused an event. Waiting for the whole stream then stands in for it.
    raw: Option<RawEvent>,
    /// How many host functions it stands for.
    host_fns: u64,
    outcome: OnceLock<Result<()>>,
}

impl Event {
    /// Never blocks. If the event [is missing](Self::is_missing), only `wait` makes it pass.
    pub(crate) fn record(stream: &Stream) -> Self {
        let device = stream.device();
        let raw = device.take_event().ok().filter(|&raw| {
            // SAFETY: both handles are alive, and nothing else names the event.
            let recorded = unsafe { device.backend().record_event(raw, stream.raw()) };
            recorded.inspect_err(|_| device.return_event(raw)).is_ok()
        });
        let host_fns = stream.poison().queued();
        Self(Arc::new(Inner { stream: stream.clone(), raw, host_fns, outcome: OnceLock::new() }))
    }

    pub(crate) fn is_missing(&self) -> bool {
        self.0.raw.is_none()
    }

    /// The stream that the event was recorded on.
    pub fn stream_id(&self) -> StreamId {
        self.0.stream.id()
    }

    /// Whether the work has ended, in success or failure, and so no longer touches memory.
    pub fn is_done(&self) -> bool {
        if self.0.outcome.get().is_some() {
            return true;
        }
        let Some(raw) = self.0.raw.filter(|_| self.may_ask()) else { return false };
        // SAFETY: the event is alive.
        match unsafe { self.0.stream.device().backend().query_event(raw) } {
            Ok(false) => return false,
            Ok(true) => self.settle(Ok(())),
            // A failed query proves nothing about the work. A wait does.
            Err(_) => self.sleep(),
        };
        true
    }

    /// Blocks until the work has ended, and says whether it succeeded.
    pub fn wait(&self) -> Result<()> {
        if !self.0.stream.device().is_host() {
            let start = Instant::now();
            while !self.is_done() && start.elapsed() < POLL_FOR {
                std::hint::spin_loop();
            }
        }
        self.0.outcome.get().unwrap_or_else(|| self.sleep()).clone()
    }

    /// A GPU's driver refuses calls from a host function, and a refusal says nothing of the work.
    fn may_ask(&self) -> bool {
        self.0.stream.device().is_host() || !crate::in_host_function()
    }

    fn sleep(&self) -> &Result<()> {
        assert!(self.may_ask(), "a host function can't wait for a GPU's work");
        let backend = self.0.stream.device().backend();
        // SAFETY: both handles are alive.
        self.settle(unsafe {
            match self.0.raw {
                Some(raw) => backend.sync_event(raw),
                None => backend.sync_stream(self.0.stream.raw()),
            }
        })
    }

    fn settle(&self, outcome: Result<()>) -> &Result<()> {
        self.0
            .outcome
            .get_or_init(|| outcome.and_then(|()| self.0.stream.poison().check(self.0.host_fns)))
    }

    /// Makes later work on `stream` wait for this event.
    pub(crate) fn hold_back(&self, stream: &Stream) -> Result<()> {
        match (self.0.outcome.get(), self.0.raw) {
            (Some(outcome), _) => outcome.clone(),
            (None, _) if stream.id() == self.stream_id() => Ok(()),
            (None, Some(raw)) => {
                stream.check_device(self.0.stream.device(), "an event")?;
                // SAFETY: both handles are alive, and of this backend.
                unsafe { stream.device().backend().wait_event(stream.raw(), raw) }?;
                self.0.stream.poison().pass_on(self.0.host_fns, stream)
            }
            (None, None) => self.wait(),
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Some(raw) = self.raw {
            self.stream.device().return_event(raw);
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
