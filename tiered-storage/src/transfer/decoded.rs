//! The plain bytes of a borrowed copy that is coded, for a save or a scatter.

use std::{ops::Range, sync::Arc};

use super::{on_cpu, spread::Joint};
use crate::{
    Result,
    copy::{BufferCopy, Space, coded::Form},
    file::{Memory, Urgency},
    runtime::Runtime,
};

impl Runtime {
    /// Writes `part` of the plain bytes to `out`. What comes from disk is verified first.
    ///
    /// # Safety
    ///
    /// The copy must be coded, and borrowed until the joint has ended. `out` must be host memory of
    /// the part's length, which nothing else touches until then.
    pub(crate) unsafe fn decode_part(
        self: &Arc<Self>,
        copy: &BufferCopy,
        part: Range<usize>,
        out: BufferCopy,
        urgency: Urgency,
        joint: &Arc<Joint>,
    ) {
        let recipe = copy.code.clone().expect("the copy is coded");
        let Space::File(file) = &copy.space else {
            // SAFETY: the caller's promise.
            return unsafe {
                on_cpu::decode(&self.disk.cores, joint, &recipe, (copy, 0), part, &out)
            };
        };
        let wide = file.widen(&Form::Plain.source_of(recipe.layout(), &part));
        let mut stored = vec![0u8; wide.len()];
        let (ptr, len, start) = (stored.as_mut_ptr(), wide.len(), wide.start);
        let (this, joint, source) = (self.clone(), joint.clone(), BufferCopy::of_host(ptr, len));
        let decode = move |outcome: Result<()>| {
            if outcome.is_err() {
                return joint.note(outcome);
            }
            let decoded = Joint::new(false, move |outcome| {
                drop(stored);
                joint.note(outcome);
            });
            let cores = &this.disk.cores;
            // SAFETY: the caller's promise, and the inner joint keeps the stored bytes and the outer.
            unsafe { on_cpu::decode(cores, &decoded, &recipe, (&source, start), part, &out) }
        };
        let items = vec![(file.slice(wide), Memory::Host { ptr, len })];
        // SAFETY: the callback owns the memory.
        unsafe { self.disk.load(items, urgency, Box::new(decode)) }
    }
}
