//! Work that is spread over streams, the disk or the store's cores, and ends as one.

use std::sync::{Arc, Mutex};

use device_backend::process::contain;

use crate::{Error, Result, cores::Cores, lock};

type Done = Box<dyn FnOnce(Result<()>) + Send>;

/// Whatever still works on the memory holds this, so its drop is when all work has ended.
pub(crate) struct Joint {
    /// The first error.
    outcome: Mutex<Result<()>>,
    done: Mutex<Option<Done>>,
    pub(crate) is_urgent: bool,
}

impl Joint {
    pub(crate) fn new(
        is_urgent: bool,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Arc<Self> {
        let (outcome, done) = (Mutex::new(Ok(())), Mutex::new(Some(Box::new(done) as Done)));
        Arc::new(Self { outcome, done, is_urgent })
    }

    pub(crate) fn spawn(
        self: &Arc<Self>,
        cores: &Cores,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) {
        let this = self.clone();
        let task = move || this.note(contain(work).unwrap_or_else(|| Err(panicked())));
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
        if std::thread::panicking() {
            self.note(Err(panicked()));
        }
        let outcome = std::mem::replace(&mut *lock(&self.outcome), Ok(()));
        if let Some(done) = lock(&self.done).take() {
            done(outcome);
        }
    }
}

fn panicked() -> Error {
    device_backend::Error::Panicked.into()
}
