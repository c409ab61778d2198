//! A put or a load that is under way.

use std::sync::{Arc, Mutex, OnceLock};

use pyo3::prelude::*;
use tiered_storage::{Error, Transfer};

use crate::{error::Result, lock, process::Local, warnings};

/// A put or a load that is in progress. Dropping this handle doesn't cancel it.
#[pyclass(frozen, module = "memlane")]
pub(crate) struct CacheCall(Local<Arc<Call>>);

struct Call {
    /// A waiter holds the lock until the call has ended, and has no GIL meanwhile.
    running: Mutex<Option<Box<dyn Running>>>,
    outcome: OnceLock<tiered_storage::Result<()>>,
    pages: usize,
}

trait Running: Send {
    fn has_ended(&self) -> bool;
    /// Waits for the end, and lets go of the caller's memory.
    fn finish(self: Box<Self>) -> tiered_storage::Result<()>;
}

impl<T: Send> Running for Transfer<T> {
    fn has_ended(&self) -> bool {
        self.is_done()
    }

    fn finish(self: Box<Self>) -> tiered_storage::Result<()> {
        self.wait().map(drop).map_err(|failed| failed.into_parts().0)
    }
}

impl CacheCall {
    pub(super) fn new<T: Send + 'static>(transfer: Transfer<T>, pages: usize) -> Self {
        let running = Mutex::new(Some(Box::new(transfer) as _));
        Self(Local::new(Arc::new(Call { running, outcome: OnceLock::new(), pages })))
    }
}

impl Call {
    fn has_ended(&self) -> bool {
        let has_ended = |it: &Option<Box<dyn Running>>| it.as_ref().is_none_or(|it| it.has_ended());
        self.outcome.get().is_some() || self.running.try_lock().is_ok_and(|it| has_ended(&it))
    }

    /// It blocks, so call it without the GIL.
    fn finish(&self) -> &tiered_storage::Result<()> {
        let mut running = lock(&self.running);
        self.outcome.get_or_init(|| running.take().map_or(Ok(()), Running::finish))
    }
}

/// The puts that may still be reading their spans. The cache's own flush knows nothing of those.
#[derive(Default)]
pub(super) struct Puts(Mutex<Vec<Arc<Call>>>);

impl Puts {
    pub(super) fn add(&self, put: &CacheCall) -> Result<()> {
        let (put, mut puts) = (put.0.get()?.clone(), lock(&self.0));
        let ended: Vec<_> = puts.extract_if(.., |it| it.has_ended()).collect();
        puts.push(put);
        // Their owners' destructors may use the cache.
        drop(puts);
        drop(ended);
        Ok(())
    }

    /// Blocks until the puts have finished. Their errors are left for their own callers.
    pub(super) fn finish(&self) {
        let puts = lock(&self.0).clone();
        puts.iter().for_each(|put| _ = put.finish());
    }
}

#[pymethods]
impl CacheCall {
    /// Whether the call has ended, in success or failure.
    fn done(&self, py: Python<'_>) -> Result<bool> {
        let call = self.0.get()?;
        let has_ended = call.has_ended();
        if has_ended {
            // This releases the owner, which a caller that never waits would otherwise leave with us.
            py.detach(|| _ = call.finish());
        }
        Ok(has_ended)
    }

    /// Waits for the call, and returns for each page whether it was copied. A missing or damaged page
    /// gives `False`.
    ///
    /// Ctrl-C is raised only after the call has finished, so that the cache no longer uses the caller's
    /// memory.
    pub(super) fn wait(&self, py: Python<'_>) -> Result<Vec<bool>> {
        let call = self.0.get()?;
        let outcome = py.detach(|| call.finish());
        py.check_signals()?;
        warnings::deliver(py)?;
        let mut copied = vec![true; call.pages];
        match outcome {
            Ok(()) => {}
            Err(Error::PagesMissing { places, .. }) => {
                places.iter().for_each(|&place| copied[place] = false);
            }
            Err(error) => return Err(error.clone().into()),
        }
        Ok(copied)
    }
}
