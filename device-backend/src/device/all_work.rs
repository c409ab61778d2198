//! An event for all of a device's work, whichever library queued it.

use crate::{Device, Error, Event, Result, backend::AllWork, backends::host::Host};

/// `STREAM_CAPTURE_UNSUPPORTED` and `STREAM_CAPTURE_IMPLICIT`, on CUDA and on HIP.
const CAPTURE_CODES: [i32; 2] = [900, 906];

impl Device {
    /// Marks the work queued so far on every stream of this device, whichever library made the
    /// stream, and even if it has been destroyed since.
    ///
    /// On the host, and on CUDA from 12.5, the call doesn't block. On older drivers and on HIP it
    /// waits for the work, and returns an event that has passed.
    ///
    /// # Errors
    ///
    /// While any stream of the device captures a graph, the call fails with an error for which
    /// [`is_graph_capture`](Error::is_graph_capture) is true. On CUDA it also invalidates that capture,
    /// unless the capture is on a blocking stream. CUDA can't be asked whether some other library's
    /// stream is capturing, so don't call this during a capture that you know of.
    ///
    /// [`Error::Unsupported`] for a backend of your own that lacks [`AllWork`].
    pub fn record_all(&self) -> Result<Event> {
        let (all_work, event) = (self.all_work()?, self.take_event()?);
        // SAFETY: this backend made the event, and nothing else names it.
        unsafe { all_work.record_all(event) }.inspect_err(|_| self.return_event(event))?;
        Ok(Event::of_all_work(self, event))
    }

    /// Calls [`record_all`](Self::record_all) on this device, and on every other GPU of its backend
    /// that the process already uses, since any of those can access pinned memory. No other GPU is
    /// initialised.
    ///
    /// # Errors
    ///
    /// As for `record_all`, on any of the devices.
    pub fn record_everywhere(&self) -> Result<Vec<Event>> {
        let others = self.all_work()?.others_in_use()?;
        [self].into_iter().chain(&others).map(Self::record_all).collect()
    }

    pub(crate) fn all_work(&self) -> Result<&dyn AllWork> {
        if *self == Self::host() {
            return Ok(&Host);
        }
        self.backend().all_work().ok_or_else(|| self.lacks("a mark of all work"))
    }
}

impl Error {
    /// Whether the driver refused the call because a stream is capturing a graph. The same call can
    /// succeed after the capture.
    pub fn is_graph_capture(&self) -> bool {
        matches!(self, Self::Driver { code, .. } if CAPTURE_CODES.contains(code))
    }
}
