//! One gather or scatter: the caller's spans, and who still uses them.

use std::sync::Arc;

use device_backend::{DevicePtr, Stream};

use crate::{
    BufferId, Error, Result, Tier,
    copy::BufferCopy,
    transfer::{once::OnceResult, spread::Joint},
};

/// One buffer's bytes in the caller's device memory, end to end.
pub(crate) type Spans = Arc<[(DevicePtr, usize)]>;

/// All work that can touch the spans holds this, so the caller gets them back when it is dropped.
pub(crate) struct Exchange {
    joint: Arc<Joint>,
    /// Sorted by buffer.
    spans: Vec<(BufferId, Spans)>,
    /// In place of spans, the host memory that fills the one buffer.
    host: Option<BufferCopy>,
    /// Copies wait here, on the host, for the caller's stream. Making one of the store's own
    /// streams wait for it would let one stalled caller stall every other.
    pub(crate) ready: OnceResult<()>,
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
            joint: Joint::new(true, finish),
            spans,
            host: None,
            ready: OnceResult::new(),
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

    /// For a gather of one buffer from host memory, which may be read at once.
    pub(crate) fn from_host(
        source: BufferCopy,
        finish: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Arc<Self> {
        let (joint, ready) = (Joint::new(true, finish), OnceResult::new());
        ready.open(Ok(()));
        Arc::new(Self { joint, spans: Vec::new(), host: Some(source), ready })
    }

    /// Where the caller's memory is.
    pub(crate) fn tier(&self) -> Tier {
        self.host.as_ref().map_or(Tier::Device, BufferCopy::tier)
    }

    /// A buffer that has two lists of spans.
    pub(crate) fn repeated(&self) -> Option<BufferId> {
        self.spans.windows(2).find(|pair| pair[0].0 == pair[1].0).map(|pair| pair[0].0)
    }

    pub(crate) fn source_of(&self, id: BufferId) -> BufferCopy {
        let spans = || &self.spans[self.spans.partition_point(|&(other, _)| other < id)].1;
        self.host.clone().unwrap_or_else(|| BufferCopy::of_spans(spans()))
    }

    pub(crate) fn fail(&self, error: Error) {
        self.joint.note(Err(error));
    }
}
