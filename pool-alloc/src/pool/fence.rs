//! An event that is promised under the pool's lock and recorded outside it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use device_backend::{Event, Stream};

/// Passes once a stream has ended at least the work that it had when the fence was made.
///
/// Recording late only covers more work, so whichever thread needs the event first records it.
pub(super) struct Fence {
    stream: Stream,
    event: OnceLock<Event>,
    passed: AtomicBool,
}

impl Fence {
    pub(super) fn new(stream: &Stream) -> Self {
        Self { stream: stream.clone(), event: OnceLock::new(), passed: AtomicBool::new(false) }
    }

    /// What the last poll or wait found. Unlike the other methods, it never calls the driver.
    pub(super) fn has_passed(&self) -> bool {
        self.passed.load(Ordering::Acquire)
    }

    pub(super) fn poll(&self) -> bool {
        let done = self.event().is_done();
        if done {
            self.passed.store(true, Ordering::Release);
        }
        done
    }

    pub(super) fn wait(&self) {
        // Work that failed no longer touches memory, and its failure isn't the next owner's.
        let _ = self.event().wait();
        self.passed.store(true, Ordering::Release);
    }

    pub(super) fn event(&self) -> &Event {
        self.event.get_or_init(|| self.stream.record())
    }
}
