//! What the CPU does to copies on the host: zeros, copies, surveys, encoding and decoding, each in
//! tasks for the store's cores.

use std::{
    ops::Range,
    slice,
    sync::{Arc, Mutex},
};

use device_backend::{
    Address,
    codec::{BLOCK, Header, Recipe},
};

use super::spread::Joint;
use crate::{
    copy::{
        BufferCopy,
        coded::{self, Form},
    },
    cores::Cores,
    lock,
};

/// The plain bytes of a task: about a millisecond's work.
const TASK: usize = 4 << 20;

fn tasks(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let first = range.start / TASK * TASK;
    (first..range.end).step_by(TASK).map(move |at| at.max(range.start)..range.end.min(at + TASK))
}

/// Fills `to` from `from`, whichever of them is coded, or else with zeros.
///
/// # Safety
///
/// Both must be host memory that stays valid until the joint has ended. Until then nothing may write
/// to `from`, or else touch `to`.
pub(crate) unsafe fn fill(
    cores: &Cores,
    joint: &Arc<Joint>,
    from: Option<&BufferCopy>,
    to: &BufferCopy,
) {
    match (from, from.and_then(|it| it.code.as_ref()), &to.code) {
        (Some(from), Some(recipe), None) => {
            // SAFETY: the caller's promise.
            unsafe { decode(cores, joint, recipe, (from, 0), 0..to.stored_len, to) }
        }
        (Some(from), None, Some(recipe)) => {
            for plain in tasks(0..from.stored_len) {
                let part = Form::Plain.source_of(recipe.layout(), &plain);
                let (source, target) = (from.part(plain), to.part(part.clone()));
                let recipe = recipe.clone();
                // SAFETY: the caller's promise, and no two tasks' targets overlap.
                joint.spawn(cores, move || unsafe {
                    coded::convert(&recipe, Form::Stored, part, &source, &target)
                });
            }
        }
        _ => {
            for part in tasks(0..to.stored_len) {
                let (source, target) = (from.map(|it| it.part(part.clone())), to.part(part));
                joint.spawn(cores, move || {
                    // SAFETY: as above.
                    unsafe { copy(source.as_ref(), &target) };
                    Ok(())
                });
            }
        }
    }
}

/// Copies the stored bytes as they are, or else writes zeros, on this thread.
///
/// # Safety
///
/// As for [`fill`], during the call.
pub(crate) unsafe fn copy(from: Option<&BufferCopy>, to: &BufferCopy) {
    let Some(from) = from else {
        // SAFETY: the caller's promise.
        return to.extents.iter().for_each(|it| unsafe { it.host_ptr().write_bytes(0, it.len) });
    };
    from.spans_to(to, |span| {
        if let (Address::Host(src), Address::Host(dst)) = (span.src, span.dst) {
            // SAFETY: as above, and two rooms never overlap.
            unsafe { dst.copy_from_nonoverlapping(src, span.len) };
        }
    });
}

/// Writes `part` of the plain bytes to `to`. `from` has the stored ones from byte `start` on.
///
/// # Safety
///
/// As for [`fill`].
pub(crate) unsafe fn decode(
    cores: &Cores,
    joint: &Arc<Joint>,
    recipe: &Arc<Recipe>,
    (from, start): (&BufferCopy, usize),
    part: Range<usize>,
    to: &BufferCopy,
) {
    for plain in tasks(part.clone()) {
        let stored = Form::Plain.source_of(recipe.layout(), &plain);
        let source = from.part(stored.start - start..stored.end - start);
        let (target, recipe) =
            (to.part(plain.start - part.start..plain.end - part.start), recipe.clone());
        // SAFETY: the caller's promise, and no two tasks' targets overlap.
        joint.spawn(cores, move || unsafe {
            coded::convert(&recipe, Form::Plain, plain, &source, &target)
        });
    }
}

/// Decodes in place from block `first` on: `memory` is one piece, and ends with the stored bytes.
///
/// It goes a [wave](device_backend::codec::Layout::wave) at a time, and the last few blocks in order.
///
/// # Safety
///
/// As for the target of [`fill`].
pub(crate) unsafe fn expand(
    cores: &Arc<Cores>,
    joint: Arc<Joint>,
    recipe: Arc<Recipe>,
    memory: BufferCopy,
    first: usize,
) {
    let (layout, len) = (recipe.layout(), memory.stored_len);
    let end = layout.wave(first).end;
    if (end - first) * BLOCK <= TASK {
        let (_, layout) = layout.slice(first * BLOCK..len).expect("it starts at a block");
        let rest = memory.part(first * BLOCK..len).extents.first().copied();
        return joint.spawn(cores, move || {
            // SAFETY: the caller's promise.
            let rest = rest.map(|it| unsafe { slice::from_raw_parts_mut(it.host_ptr(), it.len) });
            Ok(layout.expand(rest.unwrap_or_default())?)
        });
    }
    let part = first * BLOCK..end * BLOCK;
    let (stored, target) = (memory.part(layout.saved()..len), memory.part(part.clone()));
    let (same_cores, same_recipe) = (cores.clone(), recipe.clone());
    let wave = Joint::new(joint.is_urgent, move |outcome| match outcome {
        // SAFETY: the caller's promise, and this wave has ended.
        Ok(()) => unsafe { expand(&same_cores, joint, same_recipe, memory, end) },
        failed => joint.note(failed),
    });
    // SAFETY: as above, and the wave reads only what lies behind all that it writes.
    unsafe { decode(cores, &wave, &recipe, (&stored, 0), part, &target) };
}

/// Calls `done` with a recipe, or with none after a panic.
///
/// # Safety
///
/// `plain` must be host memory that stays valid and unchanged until then.
pub(crate) unsafe fn survey(
    cores: &Cores,
    plain: &BufferCopy,
    done: impl FnOnce(Option<Recipe>) + Send + 'static,
) {
    let len = plain.stored_len;
    let headers = Arc::new(Mutex::new(vec![Header::PLAIN; len / BLOCK]));
    let all = headers.clone();
    let joint = Joint::new(false, move |outcome| {
        done(outcome.ok().map(|()| Recipe::new(len, std::mem::take(&mut *lock(&all)))));
    });
    for part in tasks(0..len) {
        let (first, source, headers) = (part.start / BLOCK, plain.part(part), headers.clone());
        joint.spawn(cores, move || {
            // SAFETY: the caller's promise.
            let found = unsafe { coded::survey(&source) };
            lock(&headers)[first..][..found.len()].copy_from_slice(&found);
            Ok(())
        });
    }
}
