//! Estimates a block's kind and symbols from a sample.

use super::survey::{Counts, SYMBOLS};
use crate::codec::header::{BLOCK, Shape};

/// The symbol of the value that starts a little-endian word.
#[inline(always)]
fn symbol(word: u32, Shape { width, extra }: Shape) -> u8 {
    (word << (33 - 8 * width) >> (24 + extra)).to_le_bytes()[0]
}

/// Pieces of `LEN` bytes, one from each of `count` equal parts of a block. Their places in the parts
/// vary, or they would all be the same columns of a matrix.
#[inline(always)]
pub(super) fn pieces<const LEN: usize>(
    plain: &[u8; BLOCK],
    count: usize,
) -> impl Iterator<Item = &[u8; LEN]> {
    let (pieces, in_part) = (plain.as_chunks().0, BLOCK / LEN / count);
    (0..count).map(move |part| &pieces[part * in_part + (part * 23 + 5) % in_part])
}

/// Eight cache lines of a block: enough to tell which kinds can't suit it.
pub(super) struct Glance([[u32; 16]; 8]);

impl Glance {
    pub(super) fn at(plain: &[u8; BLOCK]) -> Self {
        let mut lines = [[0; 16]; 8];
        for (line, piece) in lines.iter_mut().zip(pieces::<64>(plain, 8)) {
            for (word, bytes) in line.iter_mut().zip(piece.as_chunks().0) {
                *word = u32::from_le_bytes(*bytes);
            }
        }
        Self(lines)
    }

    /// Whether two values have the same symbol clearly more often than in noise. In weights, one pair
    /// in five has. A code pays only from about one in twelve.
    ///
    /// Only the first value of each word is looked at. If the true type is wider, that one is part of
    /// a mantissa, and looks like noise.
    pub(super) fn suggests(&self, shape: Shape) -> bool {
        const PAIRS: usize = 8 * 7 / 2 * 16;
        let mut symbols = [[0; 16]; 8];
        for (out, &word) in symbols.as_flattened_mut().iter_mut().zip(self.0.as_flattened()) {
            *out = symbol(word, shape);
        }
        let mut same = [0u8; 16];
        for (at, first) in symbols.iter().enumerate() {
            for second in &symbols[..at] {
                for lane in 0..16 {
                    same[lane] = same[lane].wrapping_add(u8::from(first[lane] == second[lane]));
                }
            }
        }
        let by_chance = PAIRS >> (8 - shape.extra);
        same.into_iter().map(usize::from).sum::<usize>() > by_chance + PAIRS / 24
    }
}

/// The commonest symbols in a sixteenth of a block, with their counts scaled to the whole.
pub(super) fn commonest(plain: &[u8; BLOCK], shape: Shape) -> Counts {
    const SHARE: usize = 16;
    let mut counts = [0u32; 256];
    for piece in pieces::<32>(plain, BLOCK / SHARE / 32) {
        for word in piece.as_chunks().0 {
            let word = u32::from_le_bytes(*word);
            for at in (0..4).step_by(shape.width) {
                counts[usize::from(symbol(word >> (8 * at), shape))] += 1;
            }
        }
    }
    // Each count gets its symbol as a low byte, so that plain numbers are sorted.
    let ranks = &mut counts[..256 >> shape.extra];
    ranks.iter_mut().zip(0..).for_each(|(count, symbol)| *count = *count << 8 | symbol);
    let (_, _, best) = ranks.select_nth_unstable(ranks.len() - SYMBOLS - 1);
    std::array::from_fn(|at| (best[at].to_le_bytes()[0], (best[at] >> 8) as usize * SHARE))
}
