//! The thread that tells the host when a stream's work has ended.
//!
//! The driver's own callbacks aren't used, because they block the stream and may not call the driver.
//! They are also skipped after a failure, which would leave a waiter asleep.

use std::sync::mpsc;

use crate::{Event, Result, sync};

type Callback = Box<dyn FnOnce(Result<()>) + Send>;

/// A queue of callbacks, each of which runs after an event. The thread ends when this is dropped. That
/// can't happen while events are queued, since they keep their stream alive.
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
