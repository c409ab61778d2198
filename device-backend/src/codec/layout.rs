//! Where the blocks of a coded copy lie.

use std::{ops::Range, sync::Arc};

use super::{BLOCK, Header, decode_block, encode_block, survey_block};
use crate::{Error, Result};

/// Where each block lies among a copy's stored bytes. Decoders trust it, and not those bytes.
///
/// The whole blocks come first, end to end, and then the plain bytes that follow the last of them.
#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    plain_len: usize,
    /// Of each block, and then of the plain rest.
    starts: Box<[usize]>,
}

impl Layout {
    /// The length of the bytes that were coded.
    pub fn plain_len(&self) -> usize {
        self.plain_len
    }

    /// The length of the code, which is never more.
    pub fn stored_len(&self) -> usize {
        self.start(self.blocks()) + self.plain_len % BLOCK
    }

    /// The difference of the two, a multiple of 16. Stored bytes start there to be expanded.
    pub fn saved(&self) -> usize {
        self.plain_len - self.stored_len()
    }

    /// The number of whole blocks.
    pub fn blocks(&self) -> usize {
        self.starts.len() - 1
    }

    /// Where a block starts among the stored bytes. The one after the last is the plain rest.
    pub fn start(&self, block: usize) -> usize {
        self.starts[block]
    }

    /// The whole blocks that a range of the stored bytes touches.
    pub fn blocks_in(&self, stored: &Range<usize>) -> Range<usize> {
        let first = self.starts[1..].partition_point(|&end| end <= stored.start);
        let end = self.starts[..self.blocks()].partition_point(|&start| start < stored.end);
        first..if stored.is_empty() { first } else { end }
    }

    /// The stored bytes that hold a range of the plain ones, and their layout as a copy of their
    /// own. `None` unless the range starts at a block, and ends at one or at the end.
    pub fn slice(&self, plain: Range<usize>) -> Option<(Range<usize>, Self)> {
        let is_cut = |at: usize| at.is_multiple_of(BLOCK) && at <= self.plain_len;
        let ends_well = is_cut(plain.end) || plain.end == self.plain_len;
        (is_cut(plain.start) && ends_well && plain.start <= plain.end).then_some(())?;
        let starts = &self.starts[plain.start / BLOCK..=plain.end / BLOCK];
        let part = Self {
            plain_len: plain.len(),
            starts: starts.iter().map(|it| it - starts[0]).collect(),
        };
        Some((starts[0]..starts[0] + part.stored_len(), part))
    }

    /// The blocks from `first` on that can be expanded side by side once those before have been: their
    /// plain bytes lie before all stored bytes that are left. It is empty near the end.
    pub fn wave(&self, first: usize) -> Range<usize> {
        first..((self.saved() + self.start(first)) / BLOCK).min(self.blocks())
    }

    /// Decodes in place. `memory` has the plain length, and ends with the stored bytes.
    ///
    /// # Errors
    ///
    /// [`Error::Damaged`] if a block contradicts itself or the layout. Other damage gives other
    /// bytes: only a checksum can tell.
    pub fn expand(&self, memory: &mut [u8]) -> Result<()> {
        check_len(memory.len(), self.plain_len)?;
        let mut spare = [0; BLOCK];
        for block in 0..self.blocks() {
            let stored = self.saved() + self.start(block)..self.saved() + self.start(block + 1);
            let (start, end) = (block * BLOCK, (block + 1) * BLOCK);
            if stored.len() == BLOCK {
                if stored.start != start {
                    memory.copy_within(stored, start);
                }
                continue;
            }
            // No block is longer than its plain bytes, so these can only overlap its own stored ones.
            let (plain, stored) = if stored.start < end {
                let spare = &mut spare[..stored.len()];
                spare.copy_from_slice(&memory[stored]);
                (&mut memory[start..], &*spare)
            } else {
                let (front, back) = memory.split_at_mut(stored.start);
                (&mut front[start..], &back[..stored.len()])
            };
            decode_block(stored, plain.first_chunk_mut().expect("the block is whole"))?;
        }
        Ok(())
    }
}

/// What a survey has found: all that an encoder needs besides the plain bytes.
#[derive(Debug)]
pub struct Recipe {
    headers: Vec<Header>,
    layout: Arc<Layout>,
}

impl Recipe {
    /// Surveys bytes on this thread.
    pub fn survey(plain: &[u8]) -> Self {
        let mut before = Header::PLAIN;
        let survey = |block| {
            before = survey_block(block, &before);
            before
        };
        Self::new(plain.len(), plain.as_chunks().0.iter().map(survey).collect())
    }

    /// Puts together what [`survey_block`] gave for each whole block of `plain_len` bytes.
    ///
    /// # Panics
    ///
    /// If there are more or fewer headers than that.
    pub fn new(plain_len: usize, headers: Vec<Header>) -> Self {
        assert_eq!(headers.len(), plain_len / BLOCK, "each whole block has one header");
        let ends = headers.iter().scan(0, |end, header| {
            *end += header.stored_len();
            Some(*end)
        });
        let layout = Layout { plain_len, starts: [0].into_iter().chain(ends).collect() };
        Self { headers, layout: Arc::new(layout) }
    }

    /// One for each whole block.
    pub fn headers(&self) -> &[Header] {
        &self.headers
    }

    /// That of the copy which it makes.
    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    /// Writes a range of the stored bytes to `out`, on this thread.
    ///
    /// # Errors
    ///
    /// [`Error::Changed`] if the recipe doesn't suit the bytes.
    pub fn encode(&self, plain: &[u8], part: Range<usize>, out: &mut [u8]) -> Result<()> {
        let layout = &self.layout;
        check_len(plain.len(), layout.plain_len)?;
        check_len(part.len(), out.len())?;
        self.check_part(&part)?;
        let (blocks, rest) = plain.as_chunks();
        for block in layout.blocks_in(&part) {
            let (start, end) = (layout.start(block), layout.start(block + 1));
            let (from, to) = (start.max(part.start), end.min(part.end));
            let out = &mut out[from - part.start..to - part.start];
            if out.len() == end - start {
                encode_block(&blocks[block], &self.headers[block], out)?;
            } else {
                let whole = &mut [0; BLOCK][..end - start];
                encode_block(&blocks[block], &self.headers[block], whole)?;
                out.copy_from_slice(&whole[from - start..to - start]);
            }
        }
        let rest_at = layout.start(layout.blocks());
        let from = rest_at.max(part.start);
        if from < part.end {
            out[from - part.start..].copy_from_slice(&rest[from - rest_at..part.end - rest_at]);
        }
        Ok(())
    }

    pub(super) fn check_part(&self, part: &Range<usize>) -> Result<()> {
        let len = self.layout.stored_len();
        if part.start <= part.end && part.end <= len {
            return Ok(());
        }
        Err(Error::Invalid(format!("{part:?} isn't a part of {len} stored bytes")))
    }
}

fn check_len(from: usize, to: usize) -> Result<()> {
    if from == to { Ok(()) } else { Err(Error::LengthMismatch { from, to }) }
}

#[cfg(test)]
mod tests;
