//! Copying borrowed buffers into the caller's spans.

use std::{ops::Range, sync::Arc};

use super::{
    borrow::Borrowed,
    exchange::{Exchange, Spans},
    spread::Joint,
    trace,
};
use crate::{
    Result, Tier,
    copy::{BufferCopy, Space},
    file::{Memory, Urgency},
};

/// Coded copies are decoded this much at a time, into ordinary host memory.
const WINDOW: usize = 16 << 20;

/// A scatter whose buffers are borrowed. Each of its copies holds it until that has ended.
pub(crate) struct Scatter {
    /// Dropped first, so that the buffers are free by the time the caller hears of the end.
    pub(crate) borrowed: Borrowed,
    pub(crate) exchange: Arc<Exchange>,
}

/// A part of the plain bytes of the borrowed copy with this index, and the spans that it goes to.
type Window = (usize, Range<usize>, BufferCopy);

impl Scatter {
    pub(crate) fn start(self: Arc<Self>, spans: &[Spans]) {
        [Tier::File, Tier::Host, Tier::Device].into_iter().for_each(|it| self.copy_from(it, spans));
        let mut windows = Vec::new();
        for (index, copy) in
            self.borrowed.copies.iter().enumerate().filter(|it| it.1.code.is_some())
        {
            let (target, len) = (BufferCopy::of_spans(&spans[index]), copy.plain_len());
            let parts = (0..len).step_by(WINDOW).map(|at| at..len.min(at + WINDOW));
            windows.extend(parts.map(|part| (index, part.clone(), target.part(part))));
        }
        self.decode_next(windows.into_iter(), Vec::new());
    }

    /// Starts the plain copies that are in one tier.
    fn copy_from(self: &Arc<Self>, from: Tier, spans: &[Spans]) {
        let runtime = self.borrowed.runtime();
        let is_source = move |it: &(&BufferCopy, _)| it.0.tier() == from && it.0.code.is_none();
        let sources = || self.borrowed.copies.iter().zip(spans).filter(is_source);
        let (count, bytes) =
            sources().fold((0, 0), |(count, bytes), it| (count + 1, bytes + it.0.stored_len));
        if count == 0 {
            return;
        }
        let (this, span) =
            (self.clone(), trace::span(Some(from), Tier::Device, bytes, count, "scatter"));
        let done = move |outcome: Result<()>| {
            drop(span);
            match outcome {
                Ok(()) => this.count(from, bytes, bytes),
                Err(error) => this.exchange.fail(error),
            }
        };
        if from == Tier::File {
            let load = |(copy, spans): (&BufferCopy, &Spans)| match &copy.space {
                Space::File(copy) => Some((copy.clone(), Memory::Spans(spans.clone()))),
                _ => None,
            };
            let items = sources().filter_map(load).collect();
            // SAFETY: the pieces are exclusively the exchange's, which `done` holds.
            unsafe { runtime.disk.load(items, Urgency::demand(), Box::new(done)) };
        } else {
            let targets: Vec<_> = sources().map(|it| BufferCopy::of_spans(it.1)).collect();
            let copies = sources().map(|it| Some(it.0)).zip(&targets);
            let stream = &runtime.streams.demand;
            // SAFETY: as above, and `done` holds the borrow too.
            let queued = unsafe { runtime.queue_copies(stream, copies) };
            stream.after(|outcome| done(queued.and(outcome).map_err(Into::into)));
        }
    }

    /// Decodes one window and uploads it, and then goes on to the next.
    fn decode_next(self: Arc<Self>, mut rest: std::vec::IntoIter<Window>, mut staging: Vec<u8>) {
        let Some((index, part, target)) = rest.next() else { return };
        let copy = &self.borrowed.copies[index];
        let (from, len) = (copy.tier(), part.len());
        staging.resize(staging.len().max(len), 0);
        let plain = BufferCopy::of_host(staging.as_mut_ptr(), len);
        let span = trace::span(Some(from), Tier::Device, len, 1, "scatter");
        let (this, source) = (self.clone(), plain.clone());
        let upload = move |decoded: Result<()>| {
            if let Err(error) = decoded {
                return this.exchange.fail(error);
            }
            let runtime = this.borrowed.runtime().clone();
            let stream = &runtime.streams.demand;
            // SAFETY: the callback holds the staging memory and the exchange.
            let queued =
                unsafe { runtime.queue_copies(stream, [(Some(&source), &target)].into_iter()) };
            stream.after(move |outcome| {
                drop(span);
                match queued.and(outcome) {
                    Ok(()) => this.count(from, len, len),
                    Err(error) => return this.exchange.fail(error.into()),
                }
                this.decode_next(rest, staging);
            });
        };
        let joint = Joint::new(true, upload);
        // SAFETY: the joint's end holds the borrow and the staging memory.
        unsafe {
            self.borrowed.runtime().decode_part(copy, part, plain, Urgency::demand(), &joint)
        };
    }

    fn count(&self, from: Tier, plain: usize, stored: usize) {
        self.borrowed.runtime().lock().count_moved(from, Tier::Device, plain, stored);
    }
}
