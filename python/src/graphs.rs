//! A store's uploads, as part of a graph that the caller's library captures and launches.

use std::sync::{
    Mutex, OnceLock,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use device_backend::{DevicePtr, Error as DeviceError, Stream};
use pyo3::prelude::*;
use tiered_storage::{Capture, Error as StoreError, Replay};

use crate::{
    buffer::Buffer,
    device::Place,
    error::{Result, invalid},
    lock,
    process::Local,
    store::Store,
    wait::TICK,
    warnings,
};

/// The streams on which recordings have begun.
static CAPTURED_ON: Mutex<Vec<Stream>> = Mutex::new(Vec::new());
/// How many [`CaptureNotice`]s there are.
static NOTICES: AtomicUsize = AtomicUsize::new(0);

/// While it lives, a graph is being captured, and leases whose tensors are dropped end only after the
/// capture. This is the only sign of a capture that has no [`Recording`].
#[pyclass(frozen, module = "memlane._native")]
pub(crate) struct CaptureNotice(());

#[pymethods]
impl CaptureNotice {
    #[new]
    fn new() -> Self {
        NOTICES.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for CaptureNotice {
    fn drop(&mut self) {
        NOTICES.fetch_sub(1, SeqCst);
    }
}

/// Returns an error while a graph is being captured. Recording an event after all the GPU's work would
/// then fail in the driver, and would invalidate the capture too.
pub(crate) fn check_no_capture() -> Result<()> {
    if NOTICES.load(SeqCst) > 0 || lock(&CAPTURED_ON).iter().any(Stream::is_capturing) {
        let (call, message) =
            ("recording an event after all work", "a graph is being captured".into());
        return Err(DeviceError::Driver { call, code: 900, message }.into());
    }
    Ok(())
}

/// Keeps alive everything in a store that one graph uses. Dropping it never blocks.
#[pyclass(frozen, module = "memlane._native")]
pub(crate) struct Recording(Local<Inner>);

struct Inner {
    place: Place,
    /// Locked only without the GIL, since a load waits under it.
    capture: Mutex<Option<Capture>>,
    /// Set when the capture ends.
    outcome: OnceLock<std::result::Result<tiered_storage::Recording, StoreError>>,
    replay: Mutex<Option<Replay>>,
}

impl Inner {
    fn in_capture<T: Send>(
        &self,
        py: Python<'_>,
        step: impl FnOnce(&Capture) -> tiered_storage::Result<T> + Send,
    ) -> Result<T> {
        py.detach(|| match (&*lock(&self.capture), self.outcome.get()) {
            (Some(capture), _) => Ok(step(capture)?),
            (None, Some(Err(error))) => Err(error.clone().into()),
            (None, _) => Err(invalid("the recording has been finished, and takes no more loads")),
        })
    }

    fn end_capture(
        &self,
        py: Python<'_>,
        end: impl FnOnce(Capture) -> tiered_storage::Result<tiered_storage::Recording> + Send,
    ) {
        py.detach(|| {
            let mut capture = lock(&self.capture);
            if let Some(capture) = capture.take() {
                self.outcome.get_or_init(|| end(capture));
            }
        });
    }

    fn load(&self, py: Python<'_>, buffer: &Buffer, address: u64, stream: usize) -> Result<()> {
        // This doesn't wait for the reaper. Ending a lease records an event after all the GPU's work,
        // which would invalidate the capture.
        let (buffer, stream) = (&buffer.inner.get()?.0, self.place.stream(stream)?);
        while !self.in_capture(py, |capture| capture.prepare(buffer, TICK))? {
            py.check_signals()?;
        }
        // SAFETY: Python's side vouches for the address at every replay.
        self.in_capture(py, |it| unsafe { it.load_raw(buffer, DevicePtr::new(address), &stream) })
    }

    fn recording(&self) -> Result<&tiered_storage::Recording> {
        match self.outcome.get() {
            Some(outcome) => Ok(outcome.as_ref().map_err(Clone::clone)?),
            None => Err(invalid("the recording can't be replayed until it has been finished")),
        }
    }
}

#[pymethods]
impl Recording {
    /// Joins the capture that has just begun on the stream with that handle. `staging` is the length
    /// of the store's staging ring, if this recording has to make it.
    #[new]
    fn new(py: Python<'_>, store: &Store, stream: usize, staging: usize) -> Result<Self> {
        let shared = store.0.get()?;
        let (place, stream) = (shared.place.clone(), shared.place.stream(stream)?);
        let capture = Mutex::new(Some(py.detach(|| shared.store.capture(&stream, staging))?));
        let mut known = lock(&CAPTURED_ON);
        if known.iter().all(|it| it.id() != stream.id()) {
            known.push(stream);
        }
        let (outcome, replay) = Default::default();
        Ok(Self(Local::new(Inner { place, capture, outcome, replay })))
    }

    /// Captures the work that puts the buffer's bytes at `address`, on the capturing stream or one that
    /// was forked from it. If it raises, the recording releases its resources, and can't be replayed.
    fn load(&self, py: Python<'_>, buffer: &Buffer, address: u64, stream: usize) -> Result<()> {
        let inner = self.0.get()?;
        inner.load(py, buffer, address, stream).inspect_err(|_| {
            let reason = "a load into this graph failed or was interrupted; capture it again";
            inner.end_capture(py, |it| it.finish().and(Err(StoreError::Invalid(reason.into()))));
        })?;
        Ok(warnings::deliver(py)?)
    }

    /// Ends the loads. If a load failed, the error is raised by a replay, and not here.
    fn finish(&self, py: Python<'_>) -> Result<()> {
        self.0.get()?.end_capture(py, Capture::finish);
        Ok(())
    }

    /// Makes the stream wait for the store's last replay. If this raises, the graph must not be
    /// launched.
    fn before_replay(&self, py: Python<'_>, stream: usize) -> Result<()> {
        let inner = self.0.get()?;
        let (recording, stream) = (inner.recording()?, inner.place.stream(stream)?);
        // It may wait for another thread, which needs the GIL to close its replay.
        let replay = py.detach(|| recording.begin_replay(&stream))?;
        // An earlier one is still there if its thread was interrupted.
        drop(lock(&inner.replay).replace(replay));
        Ok(())
    }

    /// Closes the replay, whose graph has been launched on the stream that `before_replay` was given.
    fn after_replay(&self, stream: usize) -> Result<()> {
        let inner = self.0.get()?;
        let replay = lock(&inner.replay).take();
        if let Some(replay) = replay
            && replay.stream().id() != inner.place.stream(stream)?.id()
        {
            return Err(invalid("`after_replay` must name the same stream as `before_replay`"));
        }
        self.check()
    }

    /// Raises once a replay has met a damaged copy. It doesn't wait.
    fn check(&self) -> Result<()> {
        Ok(self.0.get()?.recording()?.check()?)
    }
}
