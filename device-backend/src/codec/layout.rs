//! Where the blocks of a coded copy lie.

use std::{ops::Range, sync::Arc};

use super::{BLOCK, Header, decode_block, encode_block, survey_block};
use crate::{Error, Result};

/// The offset of each block in the stored bytes. Decoders take offsets from here, and never from the
/// stored bytes, which may be corrupt.
///
/// The whole blocks come first, end to end. The remaining bytes follow them, uncoded.
#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    plain_len: usize,
    /// The offset of each block, and then that of the uncoded remainder.
    starts: Box<[usize]>,
}

impl Layout {
    /// The length of the bytes that were coded.
    pub fn plain_len(&self) -> usize {
        self.plain_len
    }

    /// The length of the stored bytes, which is never more than the plain length.
    pub fn stored_len(&self) -> usize {
        self.start(self.blocks()) + self.plain_len % BLOCK
    }

    /// The plain length less the stored length, which is a multiple of 16. To decode in place, put the
    /// stored bytes at this offset.
    pub fn saved(&self) -> usize {
        self.plain_len - self.stored_len()
    }

    /// The number of whole blocks.
    pub fn blocks(&self) -> usize {
        self.starts.len() - 1
    }

    /// The offset of a block in the stored bytes. For the index [`blocks`](Self::blocks), it is the
    /// offset of the uncoded remainder.
    pub fn start(&self, block: usize) -> usize {
        self.starts[block]
    }

    /// The whole blocks that a range of the stored bytes touches.
    pub fn blocks_in(&self, stored: &Range<usize>) -> Range<usize> {
        let first = self.starts[1..].partition_point(|&end| end <= stored.start);
        let end = self.starts[..self.blocks()].partition_point(|&start| start < stored.end);
        first..if stored.is_empty() { first } else { end }
    }

    /// Returns the range of stored bytes that holds a range of plain bytes, and a layout for that range
    /// alone. Returns `None` unless `plain` starts at a block's boundary, and ends at one or at the
    /// end.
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

    /// Returns the blocks from `first` on that can be decoded in place in parallel, once all earlier
    /// blocks have been. Their plain bytes end before the remaining stored bytes start. Near the end
    /// the range is empty.
    pub fn wave(&self, first: usize) -> Range<usize> {
        first..((self.saved() + self.start(first)) / BLOCK).min(self.blocks())
    }

    /// Decodes in place. `memory` has the plain length, and ends with the stored bytes.
    ///
    /// # Errors
    ///
    /// [`Error::Damaged`] if a block doesn't match its header or the layout. Other corruption decodes
    /// to wrong bytes, which only a checksum can detect.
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

/// The result of a survey: everything that an encoder needs besides the plain bytes.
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

    /// Makes a recipe from the header that [`survey_block`] returned for each whole block of
    /// `plain_len` bytes.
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

    /// The header of each whole block.
    pub fn headers(&self) -> &[Header] {
        &self.headers
    }

    /// The layout of the stored bytes that this recipe produces.
    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    /// Writes a range of the stored bytes to `out`, on this thread.
    ///
    /// # Errors
    ///
    /// [`Error::Changed`] if the recipe doesn't match the bytes, as when they changed after the survey.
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
