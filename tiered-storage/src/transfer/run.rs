//! Carrying out the scheduler's batches. Nothing is decided here.
//!
//! A batch owns its items' memory from the scheduler's `Start` until it is handed back through
//! `batch_ended`, which is only ever called once nothing can touch that memory. Every `unsafe` block
//! below rests on this.

use std::sync::Arc;

use device_backend::{Device, Reservation, SpanCopy, Stream, process::contain};

use crate::{
    Error, FallbackKind, Result, Tier,
    copy::{BufferCopy, shuffle::shuffle},
    error::contained,
    file::FileCopy,
    runtime::Runtime,
    scheduler::{Batch, BufferMove, Via},
    transfer::{on_cpu, on_device::Work, route::Route, spread::Joint, trace},
};

/// How many copies are listed before the first of them are queued.
const LISTED: usize = 800;
/// The CPU copies fewer bytes than this on one thread.
const WORTH_SPREADING: usize = 8 << 20;

/// The streams for moves between host and device.
pub(crate) struct Streams {
    /// Loads that somebody waits for, which must not queue behind prefetches.
    pub(crate) demand: Stream,
    up: Stream,
    /// Apart from the uploads, so that both directions of the link run at once.
    pub(crate) down: Stream,
}

impl Streams {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        Ok(Self { demand: device.stream()?, up: device.stream()?, down: device.stream()? })
    }

    fn stream_for(&self, batch: &Batch) -> &Stream {
        match batch.to {
            Tier::Device if batch.urgency.is_demand() => &self.demand,
            Tier::Device => &self.up,
            _ => &self.down,
        }
    }
}

impl Runtime {
    /// Returns at once, and ends the batch on this thread only if it has failed already.
    pub(crate) fn launch(self: &Arc<Self>, mut batch: Batch) {
        batch.span = Some(trace::span(
            batch.source(),
            batch.to,
            batch.bytes,
            batch.items.len(),
            batch.cause(),
        ));
        let this = self.clone();
        if let Some(Via::Spans(exchange)) = batch.via.clone() {
            exchange.ready.when_open(move |ready| this.go_on(batch, ready, Self::start));
        } else if batch.pages.is_empty() {
            self.start(batch);
        } else {
            self.worker.run(move || {
                let mapped = contained(|| this.map_pages(&batch.pages));
                this.go_on(batch, mapped, Self::start);
            });
        }
    }

    pub(super) fn go_on(
        self: &Arc<Self>,
        batch: Batch,
        so_far: Result<()>,
        next: fn(&Arc<Self>, Batch),
    ) {
        match so_far {
            Ok(()) => next(self, batch),
            Err(error) => self.end(batch, Err(error)),
        }
    }

    fn start(self: &Arc<Self>, mut batch: Batch) {
        if let Some(Via::Spans(exchange)) = &batch.via {
            for item in &mut batch.items {
                item.from = Some(exchange.source_of(item.id));
            }
        }
        // The moves of a batch have the same tiers, so those that convert have one route, and the
        // others go beside them.
        let first = batch.items.iter().find(|it| it.converts()).unwrap_or(&batch.items[0]);
        let this = self.clone();
        let is_on_disk = batch.from == Some(Tier::File) || batch.to == Tier::File;
        match (first.route(), batch.via.clone()) {
            (None, _) => {
                let error = Error::Invalid(format!("{} has no route to its next copy", first.id));
                self.end(batch, Err(error));
            }
            // The ring's copies stay on its own streams, or a stalled caller would hold its slots.
            (_, Some(Via::Stream(stream))) if is_on_disk => {
                stream.after(move |outcome| {
                    this.go_on(batch, outcome.map_err(Into::into), Self::run_on_disk);
                });
            }
            _ if is_on_disk => self.run_on_disk(batch),
            _ if batch.is_in_place => self.run_in_place(batch),
            (Some(Route::ZeroDevice | Route::ZeroHost), Some(Via::Nothing)) => {
                self.end(batch, Ok(Vec::new()));
            }
            (Some(route @ (Route::ZeroHost | Route::WithinHost | Route::ConvertOnHost)), _) => {
                self.worker.run(move || this.run_on_cpu(batch, route));
            }
            (Some(route), Some(Via::Stream(stream))) => self.run_on_stream(batch, route, &stream),
            (Some(route), _) => {
                let stream = self.streams.stream_for(&batch);
                self.run_on_stream(batch, route, stream);
            }
        }
    }

    pub(super) fn end(self: &Arc<Self>, mut batch: Batch, outcome: Result<Vec<FileCopy>>) {
        (batch.span, batch.pages) = Default::default();
        // Leases that were granted ahead of the upload get its error only after the scheduler has
        // ended the moves.
        let promised = batch.arrival.take().map(|it| (it, outcome.as_ref().err().cloned()));
        self.update(|scheduler| scheduler.batch_ended(batch, outcome));
        if let Some((arrival, error)) = promised {
            error.iter().for_each(|error| arrival.queued.open(Err(error.clone())));
            arrival.ended.open(error.map_or(Ok(()), Err));
        }
    }

    /// On the worker's thread, which alone maps and unmaps.
    fn map_pages(&self, pages: &[Arc<Reservation>]) -> Result<()> {
        // The room that the batch was given may be theirs.
        self.unmap_retired();
        let mut bare = pages.iter().filter(|page| page.mapped() == 0);
        Ok(bare.try_for_each(|page| page.map(0..page.len()))?)
    }

    /// On the worker's thread.
    pub(crate) fn unmap_retired(&self) {
        let retired = self.lock().take_retired();
        for page in retired {
            // SAFETY: no buffer held room in the page just now, so nothing touches it, and a batch
            // that has taken room since maps it on this thread, after this.
            if let Err(error) = unsafe { page.unmap(0..page.len()) } {
                tracing::warn!(%error, "a stable buffer's memory could not be given back");
            }
        }
    }

    /// Queues the bytes of each source, or else zeros, into its target.
    ///
    /// # Safety
    ///
    /// Each copy must stay valid until the stream has passed this, even after a failure. Nothing else
    /// may write to a source or touch a target meanwhile.
    pub(crate) unsafe fn queue_copies<'a>(
        &self,
        stream: &Stream,
        pairs: impl Iterator<Item = (Option<&'a BufferCopy>, &'a BufferCopy)>,
    ) -> device_backend::Result<()> {
        let (mut listed, mut count) = (Vec::with_capacity(pairs.size_hint().0.min(LISTED)), 0);
        for (from, to) in pairs {
            let Some(from) = from else {
                for extent in &to.extents {
                    // SAFETY: the caller's promise.
                    unsafe { stream.fill_raw(extent.device_ptr(), 0, extent.len) }?;
                }
                continue;
            };
            let before = listed.len();
            from.spans_to(to, |span| listed.push(span));
            count += listed.len() - before;
            if Route::between(Some(from), to) == Some(Route::StreamWithoutKernels) {
                for SpanCopy { dst, src, len } in listed.drain(before..) {
                    // SAFETY: as above.
                    unsafe { stream.copy_raw(dst, src, len) }?;
                }
            } else if listed.len() >= LISTED {
                // SAFETY: as above, and each extent of the store's host memory lies in one pinned slab.
                unsafe { stream.copy_spans_raw(&listed) }?;
                listed.clear();
            }
        }
        // SAFETY: as above.
        let queued = unsafe { stream.copy_spans_raw(&listed) };
        if count > 64 && !self.device.has_kernels() {
            let reason = format!("{} has no kernels", self.device.description());
            // A subscriber's panic would hand the spans back while their copies run.
            contain(|| self.disk.fallbacks.note(FallbackKind::CopyLoop, reason));
        }
        queued
    }

    /// On the worker's thread, which does small moves itself.
    fn run_on_cpu(self: &Arc<Self>, batch: Batch, route: Route) {
        if batch.bytes < WORTH_SPREADING && route != Route::ConvertOnHost {
            // SAFETY: the batch owns the memory.
            batch.items.iter().for_each(|it| unsafe { on_cpu::copy(it.from.as_ref(), &it.to) });
            return self.end(batch, Ok(Vec::new()));
        }
        let pairs: Vec<_> = batch.items.iter().map(|it| (it.from.clone(), it.to.clone())).collect();
        let joint = self.end_with_joint(batch);
        for (from, to) in pairs {
            // SAFETY: the batch owns the memory, and the joint owns the batch.
            unsafe { on_cpu::fill(&self.disk.cores, &joint, from.as_ref(), &to) };
        }
    }

    fn run_in_place(self: &Arc<Self>, mut batch: Batch) {
        let pair = |it: &BufferMove| Some((it.from.clone()?, it.to.clone()));
        let pairs: Vec<_> = batch.items.iter().filter_map(pair).collect();
        let (this, is_urgent) = (self.clone(), batch.urgency.is_demand());
        let joint = Joint::new(is_urgent, move |shuffled| {
            if shuffled.is_ok() {
                // The neighbours are in their places. Only the first may yet be decoded.
                batch.at_stake = 1;
            }
            this.go_on(batch, shuffled, Self::expand_loaded);
        });
        joint.spawn(&self.disk.cores, move || {
            // SAFETY: the joint owns the batch. Its sources and targets are whole rooms, and the
            // scheduler gives what is left of the sources to nobody until it has ended.
            unsafe { shuffle(&pairs) };
            Ok(())
        });
    }

    pub(super) fn end_with_joint(self: &Arc<Self>, batch: Batch) -> Arc<Joint> {
        let (this, is_urgent) = (self.clone(), batch.urgency.is_demand());
        Joint::new(is_urgent, move |outcome| this.end(batch, outcome.map(|()| Vec::new())))
    }

    fn run_on_stream(self: &Arc<Self>, batch: Batch, route: Route, stream: &Stream) {
        let as_they_are = batch.items.iter().filter(|it| !it.converts());
        let pairs = as_they_are.map(|item| (item.from.as_ref(), &item.to));
        // SAFETY: the batch owns the memory and the spans, and is kept until the stream has passed.
        let queued = unsafe { self.queue_copies(stream, pairs) };
        match (route, queued) {
            (Route::Encode, Ok(())) => {
                // SAFETY: as above.
                let work = unsafe { self.coders().encode(stream, &batch.items) };
                self.end_behind(stream, batch, Ok(()), work);
            }
            (Route::StreamAndExpand, Ok(())) => self.upload_coded(batch, stream),
            (_, queued) => self.end_behind(stream, batch, queued, Work::default()),
        }
    }

    /// Queues the moves of a batch whose source is coded.
    fn upload_coded(self: &Arc<Self>, batch: Batch, stream: &Stream) {
        let coders = self.coders();
        let coded = || batch.items.iter().filter_map(|it| Some((it.coded_source()?, &it.to)));
        // As far as the copy is concerned, both sides hold the same bytes.
        let ends: Vec<_> =
            coded().map(|(from, to)| to.end_for(from).coded_by(from.code.as_ref())).collect();
        // SAFETY: the batch owns the memory, and is kept until the stream has passed.
        let queued = unsafe { self.queue_copies(stream, coded().map(|it| Some(it.0)).zip(&ends)) };
        let behind = match batch.via {
            Some(_) => stream,
            None => coders.behind_uploads(batch.urgency.is_demand()),
        };
        match queued.and_then(|()| behind.wait_event(&stream.record())) {
            Ok(()) => {
                // SAFETY: as above, and that stream passes only after the first.
                let work = unsafe { coders.expand(behind, &batch.items) };
                self.end_behind(behind, batch, Ok(()), work);
            }
            failed => self.end_behind(stream, batch, failed, Work::default()),
        }
    }

    /// Ends a batch once `stream` has passed all that was queued for it.
    pub(super) fn end_behind(
        self: &Arc<Self>,
        stream: &Stream,
        batch: Batch,
        queued: device_backend::Result<()>,
        work: Work,
    ) {
        let mut kept = None;
        match (&batch.arrival, queued.is_ok() && work.is_queued()) {
            (Some(arrival), true) => kept = Some((arrival.clone(), stream.record())),
            (Some(_), false) => self.lock().withdraw_promise(&batch),
            (None, _) => {}
        }
        let this = self.clone();
        stream.after(move |outcome| {
            let outcome = queued.and(outcome).and_then(|()| work.outcome());
            this.end(batch, outcome.map(|()| Vec::new()).map_err(Into::into));
        });
        // This comes last: it may run a waker that blocks, and the batch's callback must be queued
        // by then.
        if let Some((arrival, event)) = kept {
            arrival.queued.open(Ok(event));
        }
    }
}
