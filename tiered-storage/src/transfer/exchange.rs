//! One gather or scatter: the caller's spans, and who still uses them.

use std::{
    mem,
    sync::{Arc, Mutex},
};

use device_backend::{DevicePtr, Stream};

use crate::{BufferId, Error, Result, lock, transfer::once::OnceResult};

/// One buffer's bytes in the caller's device memory, end to end.
pub(crate) type Spans = Arc<[(DevicePtr, usize)]>;

type Finish = Box<dyn FnOnce(Result<()>) + Send>;

/// Whatever can touch the spans holds this, so its drop is when the caller gets them back.
pub(crate) struct Exchange {
    /// Sorted by buffer.
    spans: Vec<(BufferId, Spans)>,
    /// Copies wait here, on the host, for the caller's stream. Making one of the store's own
    /// streams wait for it would let one stalled caller stall every other.
    pub(crate) ready: OnceResult<()>,
    /// The first error.
    outcome: Mutex<Result<()>>,
    finish: Mutex<Option<Finish>>,
}

impl Exchange {
    /// The spans may be used once the work that is queued on `stream` has ended.
    pub(crate) fn new(
        mut spans: Vec<(BufferId, Spans)>,
        stream: &Stream,
        finish: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Arc<Self> {
        spans.sort_unstable_by_key(|&(id, _)| id);
        let this = Arc::new(Self {
            spans,
            ready: OnceResult::new(),
            outcome: Mutex::new(Ok(())),
            finish: Mutex::new(Some(Box::new(finish))),
        });
        let ready = stream.record();
        if ready.is_done() {
            this.ready.open(ready.wait().map_err(Into::into));
        } else {
            let this = this.clone();
            stream.after(move |outcome| this.ready.open(outcome.map_err(Into::into)));
        }
        this
    }

    /// A buffer that has two lists of spans.
    pub(crate) fn repeated(&self) -> Option<BufferId> {
        self.spans.windows(2).find(|pair| pair[0].0 == pair[1].0).map(|pair| pair[0].0)
    }

    pub(crate) fn spans_of(&self, id: BufferId) -> &Spans {
        &self.spans[self.spans.partition_point(|&(other, _)| other < id)].1
    }

    pub(crate) fn fail(&self, error: Error) {
        let mut outcome = lock(&self.outcome);
        if outcome.is_ok() {
            *outcome = Err(error);
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.fail(device_backend::Error::Panicked.into());
        }
        let outcome = mem::replace(&mut *lock(&self.outcome), Ok(()));
        if let Some(finish) = lock(&self.finish).take() {
            finish(outcome);
        }
    }
}
