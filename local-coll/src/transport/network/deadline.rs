//! Polling with a deadline, for events that wake no thread.

use std::{
    thread,
    time::{Duration, Instant},
};

use crate::{Error, Result};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Deadline {
    began: Instant,
    timeout: Duration,
}

impl Deadline {
    pub(crate) fn after(timeout: Duration) -> Self {
        Self { began: Instant::now(), timeout }
    }

    pub(crate) fn left(self) -> Duration {
        self.timeout.saturating_sub(self.began.elapsed())
    }

    pub(crate) fn check(self, missing: impl FnOnce() -> Vec<usize>) -> Result<()> {
        if self.left().is_zero() { Err(self.missed(missing())) } else { Ok(()) }
    }

    pub(crate) fn missed(self, missing: Vec<usize>) -> Error {
        Error::Timeout { missing, waited: self.timeout }
    }
}

/// Polls until there is a result. Each sleep is a fraction of the time waited so far, which bounds the
/// added delay.
pub(crate) fn doze<T>(
    longest_nap: Duration,
    mut look: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let began = Instant::now();
    loop {
        if let Some(found) = look()? {
            return Ok(found);
        }
        thread::sleep((began.elapsed() / 16).min(longest_nap));
    }
}
