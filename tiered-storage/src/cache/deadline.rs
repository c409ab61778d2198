//! Deadlines for the cache's waits.

use std::{
    sync::mpsc::Receiver,
    thread,
    time::{Duration, Instant},
};

use crate::{Error, Result};

#[derive(Debug, Clone, Copy)]
pub(super) struct Deadline {
    start: Instant,
    timeout: Duration,
}

impl Deadline {
    pub(super) fn after(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout }
    }

    pub(super) fn left(self) -> Duration {
        self.timeout.saturating_sub(self.start.elapsed())
    }

    pub(super) fn error(self, what: &str) -> Error {
        Error::Timeout { what: what.into(), waited: self.start.elapsed() }
    }

    pub(super) fn check(self, what: &str) -> Result<()> {
        if self.left().is_zero() { Err(self.error(what)) } else { Ok(()) }
    }

    /// Sleeps before another try at something that another process has.
    pub(super) fn pause(self, what: &str) -> Result<()> {
        self.check(what)?;
        let (least, most) = (Duration::from_micros(50), Duration::from_millis(2));
        thread::sleep((self.start.elapsed() / 8).clamp(least, most));
        Ok(())
    }

    pub(super) fn receive<T>(self, receiver: &Receiver<T>, what: &str) -> Result<T> {
        receiver.recv_timeout(self.left()).map_err(|_| self.error(what))
    }
}
