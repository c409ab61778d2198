//! Carrying out the scheduler's batches. Nothing is decided here.
//!
//! A batch owns its items' memory from the scheduler's `Start` until it is handed back through
//! `batch_ended`, which is only ever called once nothing can touch that memory. Every `unsafe` block
//! below rests on this.

use std::sync::Arc;

use device_backend::{Address, Device, DevicePtr, Reservation, SpanCopy, Stream};

use crate::{
    FallbackKind, Result, Tier,
    copy::Place,
    file::{FileCopy, Memory},
    runtime::Runtime,
    scheduler::{Batch, Item, Via},
    transfer::trace,
};

/// How many copies are listed before the first of them are queued.
const LISTED: usize = 800;

/// The streams for moves between host and device.
pub(crate) struct Mover {
    /// Loads that somebody waits for, which must not queue behind prefetches.
    pub(crate) demand: Stream,
    up: Stream,
    /// Apart from the uploads, so that both directions of the link run at once.
    down: Stream,
}

impl Mover {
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
                let mapped = this.map_pages(&batch.pages);
                this.go_on(batch, mapped, Self::start);
            });
        }
    }

    fn go_on(self: &Arc<Self>, batch: Batch, so_far: Result<()>, next: fn(&Arc<Self>, Batch)) {
        match so_far {
            Ok(()) => next(self, batch),
            Err(error) => self.end(batch, Err(error)),
        }
    }

    fn start(self: &Arc<Self>, batch: Batch) {
        let this = self.clone();
        let uses_disk = batch.from == Some(Tier::File) || batch.to == Tier::File;
        match &batch.via {
            // The ring's copies stay on its own streams, or a stalled caller would hold its slots.
            Some(Via::Stream(stream)) if uses_disk => stream.clone().after(move |outcome| {
                this.go_on(batch, outcome.map_err(Into::into), Self::run_on_disk);
            }),
            _ if uses_disk => self.run_on_disk(batch),
            _ if (batch.source(), batch.to) == (None, Tier::Host) => {
                self.worker.run(move || this.zero_on_host(batch))
            }
            Some(Via::Stream(stream)) => {
                let stream = stream.clone();
                self.run_on_stream(batch, &stream);
            }
            _ => {
                let stream = self.mover.stream_for(&batch);
                self.run_on_stream(batch, stream);
            }
        }
    }

    fn end(self: &Arc<Self>, mut batch: Batch, outcome: Result<Vec<FileCopy>>) {
        (batch.span, batch.pages) = Default::default();
        // Those who were promised the upload hear of its failure once the buffers are at rest.
        let broken = batch.arrival.take().zip(outcome.as_ref().err().cloned());
        self.update(|scheduler| scheduler.batch_ended(batch, outcome));
        if let Some((arrival, error)) = broken {
            arrival.open(Err(error));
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

    /// Queues copies between the store's memory, lent memory and the caller's spans.
    ///
    /// # Safety
    ///
    /// As for [`Stream::copy_spans_raw`], except that host memory needn't be pinned.
    pub(crate) unsafe fn queue_copies(
        &self,
        stream: &Stream,
        copies: impl Iterator<Item = SpanCopy>,
    ) -> device_backend::Result<()> {
        // Lent host memory may be pinned for another device, so no kernel may touch it.
        let ours = self.host_range();
        let is_lent = |side| matches!(side, Address::Host(ptr) if !ours.contains(&ptr.addr()));
        let (mut listed, mut count) = (Vec::with_capacity(copies.size_hint().0.min(LISTED)), 0);
        for copy in copies {
            count += 1;
            if is_lent(copy.src) || is_lent(copy.dst) {
                // SAFETY: the caller's promise.
                unsafe { stream.copy_raw(copy.dst, copy.src, copy.len) }?;
            } else if listed.len() < LISTED {
                listed.push(copy);
            } else {
                // SAFETY: as above, and the store's host memory is pinned.
                unsafe { stream.copy_spans_raw(&listed) }?;
                listed.clear();
                listed.push(copy);
            }
        }
        // SAFETY: as above.
        let queued = unsafe { stream.copy_spans_raw(&listed) };
        if count > 64 && !self.device.has_kernels() {
            let reason = format!("{} has no kernels", self.device.description());
            // A subscriber's panic would hand the spans back while their copies run.
            device_backend::contain(|| self.disk.fallbacks.note(FallbackKind::CopyLoop, reason));
        }
        queued
    }

    fn zero_on_host(self: &Arc<Self>, batch: Batch) {
        for item in &batch.items {
            if let Some(Place::Host(host)) = item.to {
                // SAFETY: the batch owns the memory.
                unsafe { host.0.write_bytes(0, item.len) };
            }
        }
        self.end(batch, Ok(Vec::new()));
    }

    fn run_on_stream(self: &Arc<Self>, batch: Batch, stream: &Stream) {
        let address = |place: &Option<Place>| {
            place.as_ref().and_then(Place::address).expect("a batch on a stream has no file")
        };
        let mut items = batch.items.iter();
        // SAFETY: the batch owns the memory and the spans, and the callback below owns the batch.
        let queued = unsafe {
            match (&batch.via, batch.from) {
                (Some(Via::Spans(exchange)), _) => {
                    let gather = |it: &Item| {
                        span_copies(address(&it.to), exchange.spans_of(it.id), Direction::Gather)
                    };
                    self.queue_copies(stream, items.flat_map(gather))
                }
                (_, Some(_)) => {
                    let copy = |it: &Item| SpanCopy {
                        dst: address(&it.to),
                        src: address(&it.from),
                        len: it.len,
                    };
                    self.queue_copies(stream, items.map(copy))
                }
                (_, None) => items.try_for_each(|item| match item.to {
                    Some(Place::Device(to)) => stream.fill_raw(to, 0, item.len),
                    _ => unreachable!("only the device is zeroed on a stream"),
                }),
            }
        };
        let mut kept = None;
        match (&batch.arrival, &queued) {
            (Some(arrival), Ok(())) => kept = Some((arrival.clone(), stream.record())),
            (Some(_), Err(_)) => self.lock().withdraw_promise(&batch),
            (None, _) => {}
        }
        let this = self.clone();
        stream.after(move |outcome| {
            this.end(batch, queued.and(outcome).map(|()| Vec::new()).map_err(Into::into));
        });
        // Only now: the batch must be in its callback before any waker can block.
        if let Some((arrival, event)) = kept {
            arrival.open(Ok(event));
        }
    }

    fn run_on_disk(self: &Arc<Self>, mut batch: Batch) {
        let (this, urgency) = (self.clone(), batch.urgency.clone());
        if batch.to == Tier::File {
            let source = |item: &Item| match &batch.via {
                Some(Via::Spans(exchange)) => {
                    Some(Memory::Spans(exchange.spans_of(item.id).clone()))
                }
                _ => memory(item.from.as_ref()?, item),
            };
            let items = batch.items.iter().filter_map(source).collect();
            // SAFETY: the batch owns the memory, and the callback owns the batch.
            unsafe {
                self.disk.spill(items, urgency, Box::new(move |outcome| this.end(batch, outcome)))
            }
        } else {
            let load = |item: &mut Item| match item.from.take()? {
                Place::File(copy) => Some((copy, memory(item.to.as_ref()?, item)?)),
                _ => None,
            };
            let items = batch.items.iter_mut().filter_map(load).collect();
            let done = move |outcome: Result<()>| this.end(batch, outcome.map(|()| Vec::new()));
            // SAFETY: as above.
            unsafe { self.disk.load(items, urgency, Box::new(done)) }
        }
    }
}

/// The memory side of an item on its way to or from a file.
fn memory(place: &Place, item: &Item) -> Option<Memory> {
    let len = item.len;
    match (place, &item.through) {
        (&Place::Device(device), Some(Place::Host(host))) => {
            Some(Memory::Both { host: host.0, device, len })
        }
        (&Place::Device(ptr), _) => Some(Memory::Device { ptr, len }),
        (Place::Host(host), _) => Some(Memory::Host { ptr: host.0, len }),
        (Place::File(_), _) => None,
    }
}

/// Which way bytes go between a buffer and the caller's spans.
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Gather,
    Scatter,
}

/// The copies between a buffer that starts at `start` and its spans.
pub(crate) fn span_copies(
    start: Address,
    spans: &[(DevicePtr, usize)],
    direction: Direction,
) -> impl Iterator<Item = SpanCopy> {
    spans.iter().scan(0, move |at, &(span, len)| {
        let (span, part) = (
            Address::Device(span),
            match start {
                Address::Host(ptr) => Address::Host(ptr.wrapping_add(*at)),
                Address::Device(ptr) => Address::Device(ptr.add(*at)),
            },
        );
        *at += len;
        Some(match direction {
            Direction::Gather => SpanCopy { dst: part, src: span, len },
            Direction::Scatter => SpanCopy { dst: span, src: part, len },
        })
    })
}
