//! Marking all of a device's work, whoever queued it.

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
    /// While a stream of the device captures a graph, it fails with an error that
    /// [`is_graph_capture`](Error::is_graph_capture), and works again once the capture has ended.
    /// CUDA invalidates that capture, unless it is on a blocking stream, and offers no way to ask
    /// about streams that we can't name. So put the call off while you know of a capture.
    ///
    /// [`Error::Unsupported`] for a backend of your own that lacks [`AllWork`].
    pub fn record_all(&self) -> Result<Event> {
        let (all_work, event) = (self.all_work()?, self.take_event()?);
        // SAFETY: this backend made the event, and nothing else names it.
        unsafe { all_work.record_all(event) }.inspect_err(|_| self.return_event(event))?;
        Ok(Event::of_all_work(self, event))
    }

    /// [`record_all`](Self::record_all) on this device, and on every other GPU of its backend that
    /// the process has started to use. It starts no other. Each of them can reach pinned memory.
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
