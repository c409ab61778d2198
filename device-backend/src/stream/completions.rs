//! The thread that tells the host when a stream's work has ended.
//!
//! A driver's own callbacks won't do: they hold the stream up, may not call the driver, and are
//! skipped after a failure, which would leave a waiter asleep.

use std::sync::mpsc;

use crate::{Event, Result, sync};

type Callback = Box<dyn FnOnce(Result<()>) + Send>;

/// A queue of callbacks, each behind an event. The thread ends when this is dropped, which the
/// queued events put off by keeping their stream alive.
pub(crate) struct Completions(mpsc::Sender<(Event, Callback)>);

impl Completions {
    pub(crate) fn start() -> Result<Self> {
        let (queue, inbox) = mpsc::channel::<(Event, Callback)>();
        sync::spawn("memlane-done", move || {
            for (event, callback) in inbox {
                let outcome = event.wait();
                // One caller's panic must not strand the callbacks behind it.
                crate::process::contain(|| callback(outcome));
            }
        })?;
        Ok(Self(queue))
    }

    pub(crate) fn push(&self, event: Event, callback: Callback) {
        if let Err(unsent) = self.0.send((event, callback)) {
            // Only a panic inside a backend ends the thread early. The callback owns memory that
            // queued work may still touch.
            std::mem::forget(unsent);
        }
    }
}
