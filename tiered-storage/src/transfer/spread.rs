//! Work that is spread over streams, the disk or the store's cores, and ends as one.

use std::{
    sync::{Arc, Mutex},
    thread,
};

use crate::{DeviceError, Result, cores::Cores, error::contained, lock};

type Done = Box<dyn FnOnce(Result<()>) + Send>;

/// Joins several pieces of work. Each holds a clone, and the last drop calls `done` with the first
/// error, if there was one.
pub(crate) struct Joint {
    /// The first error.
    outcome: Mutex<Result<()>>,
    done: Mutex<Option<Done>>,
    pub(crate) is_urgent: bool,
    /// Whether a destructor made it during a panic. That panic has cut none of its work short.
    began_in_panic: bool,
}

impl Joint {
    pub(crate) fn new(
        is_urgent: bool,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Arc<Self> {
        let (outcome, done) = (Mutex::new(Ok(())), Mutex::new(Some(Box::new(done) as Done)));
        Arc::new(Self { outcome, done, is_urgent, began_in_panic: thread::panicking() })
    }

    pub(crate) fn spawn(
        self: &Arc<Self>,
        cores: &Cores,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) {
        let this = self.clone();
        let task = move || this.note(contained(work));
        if self.is_urgent { cores.spawn_first(task) } else { cores.spawn(task) }
    }

    pub(crate) fn note(&self, outcome: Result<()>) {
        let mut first = lock(&self.outcome);
        if first.is_ok() {
            *first = outcome;
        }
    }
}

impl Drop for Joint {
    fn drop(&mut self) {
        if thread::panicking() && !self.began_in_panic {
            self.note(Err(DeviceError::Panicked.into()));
        }
        let outcome = std::mem::replace(&mut *lock(&self.outcome), Ok(()));
        if let Some(done) = lock(&self.done).take() {
            done(outcome);
        }
    }
}
