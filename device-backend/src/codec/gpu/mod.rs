//! Turns the coder's calls into kernel launches. A *team* is a block of threads.

pub(super) mod arguments;
pub(crate) mod slots;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod trial;

use std::{ops::Range, sync::Arc};

use super::{BLOCK, Header, Layout, Queued, Recipe};
use crate::{DevicePtr, Error, Result, Stream, contract::ability::CODING};
use arguments::{CodecCall, Encoding, Expansion, MOST_BLOCKS, PIECE, Survey, TURNS, narrow, piece};
use slots::Slots;
pub(super) use slots::{PinnedSlot, TurnsSlot};

/// A kind that no header has, which marks the headers that a survey hasn't written.
const UNWRITTEN: u8 = 0xfe;

/// The limits of one launch.
#[derive(Debug, Clone, Copy)]
struct Limits {
    blocks: usize,
    survey_teams: usize,
    encode_teams: usize,
    expand_teams: usize,
}

const LIMITS: Limits = Limits {
    blocks: MOST_BLOCKS,
    survey_teams: MOST_BLOCKS,
    // The encoder runs for as long as its writes take to cross the link, so it leaves most of the GPU
    // to other work.
    encode_teams: 64,
    // About as many as run at once on a large card.
    expand_teams: 512,
};

/// Kernels that have passed their trial, with their memory.
///
/// The safety of each method is as for that of [`Coder`](super::Coder), which checks the arguments.
#[derive(Debug, Clone)]
pub(super) struct Gpu {
    slots: Arc<Slots>,
    limits: Limits,
}

impl Gpu {
    /// Divides blocks evenly among as few launches as can take them.
    fn launches(&self, blocks: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let (first, len) = (blocks.start, blocks.len());
        let count = len.div_ceil(self.limits.blocks);
        (0..count).map(move |it| first + len * it / count..first + len * (it + 1) / count)
    }

    pub(super) unsafe fn survey(
        &self,
        stream: &Stream,
        plain: DevicePtr,
        len: usize,
    ) -> Queued<Recipe> {
        let mut slots = Vec::new();
        let queued = self.launches(0..len / BLOCK).try_for_each(|blocks| {
            let slot = self.slots.pinned(blocks.len() * Header::LEN, UNWRITTEN)?;
            let (plain, headers) = (plain.add(blocks.start * BLOCK), slot.device_ptr());
            slots.push(slot);
            let survey = Survey { plain, headers, blocks: blocks.len() };
            let teams = blocks.len().min(self.limits.survey_teams);
            // SAFETY: the caller vouches for the blocks, and the outcome keeps the slot.
            unsafe { launch(stream, CodecCall::Survey(&survey), teams) }
        });
        Queued::new(queued, move || {
            let mut headers = Vec::with_capacity(len / BLOCK);
            for bytes in slots.iter_mut().flat_map(|slot| slot.bytes().as_chunks().0) {
                headers.push(surveyed(bytes)?);
            }
            Ok(Recipe::new(len, headers))
        })
    }

    pub(super) unsafe fn encode(
        &self,
        stream: &Stream,
        plain: DevicePtr,
        recipe: &Recipe,
        part: Range<usize>,
        out: DevicePtr,
    ) -> Queued<()> {
        let changed = match self.flag() {
            Ok(flag) => flag,
            Err(error) => return Queued::refused(error),
        };
        let layout = recipe.layout();
        let (whole, mut pieces) = (layout.blocks(), layout.blocks_in(&part));
        if !part.is_empty() && part.end > layout.start(whole) {
            pieces.end = whole + 1;
        }
        let mut tables = Vec::new();
        let queued = self.launches(pieces).try_for_each(|pieces| {
            let from = layout.start(pieces.start).max(part.start);
            let to =
                if pieces.end > whole { part.end } else { layout.start(pieces.end).min(part.end) };
            let mut table = self.slots.pinned(pieces.len() * PIECE, 0)?;
            for (row, block) in table.bytes().as_chunks_mut().0.iter_mut().zip(pieces.clone()) {
                let header = recipe.headers().get(block).copied().unwrap_or(Header::PLAIN);
                *row = piece(header, layout.start(block), from);
            }
            let encoding = Encoding {
                plain: plain.add(pieces.start * BLOCK),
                pieces: table.device_ptr(),
                out: out.add(from - part.start),
                changed: changed.device_ptr(),
                piece_count: narrow(pieces.len()),
                len: narrow(to - from),
            };
            tables.push(table);
            let fewest = pieces.len().div_ceil(CodecCall::THREADS as usize);
            let teams = self.limits.encode_teams.clamp(fewest, pieces.len());
            // SAFETY: the caller vouches for both ranges, and the outcome keeps the slots.
            unsafe { launch(stream, CodecCall::Encode(&encoding), teams) }
        });
        unless_raised(queued, changed, Error::Changed, tables)
    }

    pub(super) unsafe fn expand(
        &self,
        stream: &Stream,
        memory: DevicePtr,
        layout: &Layout,
    ) -> Queued<()> {
        // SAFETY: the outcome keeps the slot.
        let turns = || unsafe { self.slots.turns(stream) };
        let (damaged, turns) = match self.flag().and_then(|it| Ok((it, turns()?))) {
            Ok(slots) => slots,
            Err(error) => return Queued::refused(error),
        };
        let places = (memory, memory.add(layout.saved()));
        // SAFETY: the outcome keeps the slots, and the caller vouches for the memory.
        let queued = unsafe { self.expand_blocks(stream, places, layout, &turns, &damaged) };
        unless_raised(queued, damaged, Error::Damaged, turns)
    }

    /// Decodes the whole blocks. `places` are where the plain and the stored bytes start. The slots
    /// must be kept until the stream has passed, and `turns` be this stream's alone.
    pub(super) unsafe fn expand_blocks(
        &self,
        stream: &Stream,
        places: (DevicePtr, DevicePtr),
        layout: &Layout,
        turns: &TurnsSlot,
        damaged: &PinnedSlot,
    ) -> Result<()> {
        self.launches(0..layout.blocks()).try_for_each(|blocks| {
            let teams = blocks.len().min(self.limits.expand_teams);
            let expansion =
                Expansion::new(places, layout, blocks, turns.ptr(), damaged.device_ptr());
            // SAFETY: the caller's promise. No plain bytes cover a later block's stored ones, so the
            // launches go in order.
            unsafe { launch(stream, CodecCall::Expand(&expansion), teams) }
        })
    }

    /// Takes a slot for a stream whose work may be captured, and so may never run. The slot is cleared
    /// by queued work, so it must be kept until the stream has finished.
    pub(super) unsafe fn own_turns(&self, stream: &Stream) -> Result<TurnsSlot> {
        let slot = self.slots.idle_turns()?;
        // SAFETY: the range is this slot's alone, and the caller keeps that.
        unsafe { stream.fill_raw(slot.ptr(), 0, TURNS) }.map(|()| slot)
    }

    /// A word that a kernel sets to report a failure.
    pub(super) fn flag(&self) -> Result<PinnedSlot> {
        self.slots.pinned(size_of::<u32>(), 0)
    }
}

/// # Safety
///
/// As for [`CodecKernels::launch`](crate::backend::CodecKernels::launch).
unsafe fn launch(stream: &Stream, call: CodecCall<'_>, teams: usize) -> Result<()> {
    let kernels = stream.device().kernels_for(CODING)?;
    // SAFETY: the caller's promise.
    unsafe { kernels.codec()?.launch(stream.raw(), call, narrow(teams)) }
}

/// The outcome of work that uses `kept`, and that fails with `error` if it raises `flag`.
fn unless_raised(
    queued: Result<()>,
    mut flag: PinnedSlot,
    error: Error,
    kept: impl Send + 'static,
) -> Queued<()> {
    Queued::new(queued, move || {
        drop(kept);
        if flag.bytes().iter().all(|&byte| byte == 0) { Ok(()) } else { Err(error) }
    })
}

/// Parses a header from the survey kernel, and rejects an impossible one, since the encoders and the
/// layout rely on it.
fn surveyed(bytes: &[u8; Header::LEN]) -> Result<Header> {
    let header = Header::from_bytes(bytes);
    let is_sound =
        header.shape().map_or(header == Header::PLAIN || header == Header::ZEROS, |shape| {
            let [second, third, last] = header.escapes.map(usize::from);
            [last, third, second, shape.values()].is_sorted() && header.stored_len() < BLOCK
        });
    let message = || format!("it gave the impossible header {bytes:02x?}");
    is_sound.then_some(header).ok_or_else(|| Error::Driver {
        call: "the kernel that surveys",
        code: 0,
        message: message(),
    })
}
