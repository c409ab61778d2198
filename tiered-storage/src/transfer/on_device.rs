//! Copies that are encoded as they leave the device, and expanded once they have reached it.

use std::{ops::Range, sync::Arc};

use device_backend::{
    Device, Stream,
    codec::{Coder, Queued, Recipe},
};

use crate::{
    FallbackKind, Result,
    copy::{
        BufferCopy,
        coded::{self, Form},
    },
    fallback::Fallbacks,
    file::Producer,
    scheduler::BufferMove,
};

/// The device's coder, and the streams that it works on.
pub(crate) struct Coders {
    pub(crate) coder: Coder,
    /// For work that waits for no copy: surveys, and the expansion of what has come from disk.
    pub(crate) at_once: Stream,
    /// Each follows one stream of uploads, so that the link never waits for a kernel.
    demand: Stream,
    background: Stream,
}

impl Coders {
    /// `None`, with a fallback, if the device has no kernels for the code that work.
    pub(crate) fn start(device: &Device, fallbacks: &Fallbacks) -> Result<Option<Self>> {
        let note =
            |error: device_backend::Error| fallbacks.note(FallbackKind::Uncoded, error.to_string());
        let Ok(coder) = device.coder().map_err(note) else { return Ok(None) };
        let stream = || device.priority_stream();
        Ok(Some(Self { coder, at_once: stream()?, demand: stream()?, background: stream()? }))
    }

    pub(crate) fn behind_uploads(&self, is_demand: bool) -> &Stream {
        if is_demand { &self.demand } else { &self.background }
    }

    /// Queues the expansion of each coded source, whose stored bytes lie at the end of its target.
    ///
    /// # Safety
    ///
    /// The targets and the result must be kept until the stream has passed, and nothing else may
    /// touch the targets meanwhile.
    pub(crate) unsafe fn expand(&self, stream: &Stream, items: &[BufferMove]) -> Work {
        let expand = |item: &BufferMove| {
            let layout = item.coded_source()?.code.as_ref()?.layout();
            // SAFETY: the caller's promise. The store's device memory is in one piece, and aligned.
            Some(unsafe { self.coder.expand(stream, item.to.extents[0].device_ptr(), layout) })
        };
        Work(items.iter().filter_map(expand).collect())
    }

    /// Queues the encoding of each source whose target is coded.
    ///
    /// # Safety
    ///
    /// As for [`expand`](Self::expand), and nothing may write to the sources.
    pub(crate) unsafe fn encode(&self, stream: &Stream, items: &[BufferMove]) -> Work {
        let mut work = Vec::new();
        for BufferMove { from, to, .. } in items {
            let (Some(from), Some(recipe)) = (from, &to.code) else { continue };
            let (plain, mut at) = (from.extents[0].device_ptr(), 0);
            for extent in &to.extents {
                let (part, out) = (at..at + extent.len, extent.host_ptr());
                at = part.end;
                // SAFETY: the caller's promise. Only aligned sources are surveyed, and each extent
                // lies aligned in one pinned slab.
                work.push(unsafe { self.coder.encode_to_host(stream, plain, recipe, part, out) });
            }
        }
        Work(work)
    }
}

/// Kernels on a stream, which report what came of them once it has passed.
#[derive(Default)]
pub(crate) struct Work(Vec<Queued<()>>);

impl Work {
    pub(crate) fn is_queued(&self) -> bool {
        self.0.iter().all(Queued::is_queued)
    }

    pub(crate) fn outcome(self) -> device_backend::Result<()> {
        self.0.into_iter().try_for_each(Queued::outcome)
    }
}

/// The stored bytes of a plain copy, for the file tier.
#[derive(Debug)]
pub(crate) struct Encoder {
    pub(crate) plain: BufferCopy,
    pub(crate) recipe: Arc<Recipe>,
    pub(crate) coder: Coder,
}

impl Producer for Encoder {
    fn len(&self) -> usize {
        self.recipe.layout().stored_len()
    }

    fn is_on_device(&self) -> bool {
        self.plain.tier() == crate::Tier::Device
    }

    unsafe fn queue(&self, stream: &Stream, part: Range<usize>, out: *mut u8) -> Queued<()> {
        let plain = self.plain.extents[0].device_ptr();
        // SAFETY: the caller's promise, and only aligned sources are surveyed.
        unsafe { self.coder.encode_to_host(stream, plain, &self.recipe, part, out) }
    }

    unsafe fn write(&self, part: Range<usize>, out: &mut [u8]) -> Result<()> {
        let source = self.plain.part(Form::Stored.source_of(self.recipe.layout(), &part));
        let target = BufferCopy::of_host(out.as_mut_ptr(), out.len());
        // SAFETY: the caller's promise, and `out` is borrowed exclusively.
        unsafe { coded::convert(&self.recipe, Form::Stored, part, &source, &target) }
    }
}
