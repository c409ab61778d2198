//! Carrying out the scheduler's surveys and recodings. Their copies stay until it hears of the end.

use std::sync::Arc;

use device_backend::{codec::Queued, process::contain};

use super::{on_cpu, spread::Joint};
use crate::{
    FallbackKind, Tier,
    runtime::Runtime,
    scheduler::{BufferMove, Survey},
};

impl Runtime {
    pub(crate) fn survey(self: &Arc<Self>, Survey { tier, items, .. }: Survey) {
        if tier == Tier::Host {
            for (id, copy) in items {
                let this = self.clone();
                let done = move |recipe| this.update(|it| it.survey_ended(id, recipe));
                // SAFETY: see the module's comment.
                unsafe { on_cpu::survey(&self.disk.cores, &copy, done) };
            }
            return;
        }
        let coders = self.coders();
        let stream = &coders.at_once;
        let mut queued = Vec::with_capacity(items.len());
        for (id, copy) in items {
            let (plain, len) = (copy.extents[0].device_ptr(), copy.stored_len);
            // SAFETY: see the module's comment. Only aligned copies are surveyed, and the callback
            // keeps the result.
            queued.push((id, unsafe { coders.coder.survey(stream, plain, len) }));
        }
        let this = self.clone();
        stream.after(move |passed| {
            let found = |(id, it): (_, Queued<_>)| {
                let found = passed.clone().and_then(|()| it.outcome());
                let note = |error| {
                    this.disk
                        .fallbacks
                        .note(FallbackKind::Uncoded, format!("a survey failed: {error}"))
                };
                // A subscriber's panic would leave the buffers waiting for their survey.
                (id, found.map_err(|error| contain(|| note(error))).ok())
            };
            let found: Vec<_> = queued.into_iter().map(found).collect();
            this.update(|it| {
                found.into_iter().for_each(|(id, recipe)| it.survey_ended(id, recipe))
            });
        });
    }

    pub(crate) fn recode(self: &Arc<Self>, BufferMove { id, from, to, .. }: BufferMove) {
        let this = self.clone();
        let joint = Joint::new(false, move |outcome| {
            this.update(|it| it.recoding_ended(id, outcome.is_ok()));
        });
        // SAFETY: see the module's comment.
        unsafe { on_cpu::fill(&self.disk.cores, &joint, from.as_ref(), &to) };
    }
}
