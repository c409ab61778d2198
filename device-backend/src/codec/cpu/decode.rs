//! From a block's stored bytes, which may be anything, to its plain ones.

use super::{
    group::{Group, present},
    lanes::{Isa, Job, LINE, Lanes, fetch_ahead},
    scratch::Scratch,
};
use crate::{
    Error, Result,
    codec::header::{BLOCK, Header, LEVELS, Shape, level_len},
};

pub(super) fn decode(isa: Isa, stored: &[u8], plain: &mut [u8; BLOCK]) -> Result<()> {
    if stored.len() == BLOCK {
        plain.copy_from_slice(stored);
        return Ok(());
    }
    let (header, body) = stored.split_first_chunk().ok_or(Error::Damaged)?;
    let header = Header::from_bytes(header);
    if header.stored_len() != stored.len() {
        return Err(Error::Damaged);
    }
    let Some(shape) = header.shape() else {
        plain.fill(0);
        return Ok(());
    };
    isa.run(shape, Decode { header, body, plain }).ok_or(Error::Damaged)
}

struct Decode<'a> {
    header: Header,
    /// What follows the header, at the length that it gives.
    body: &'a [u8],
    plain: &'a mut [u8; BLOCK],
}

impl Job for Decode<'_> {
    /// `None` unless as many codes escape each level as the header says.
    type Output = Option<()>;

    #[inline(always)]
    fn run<L: Lanes, const WIDTH: usize, const EXTRA: usize>(self, lanes: L) -> Option<()> {
        let Self { header: Header { symbols: tables, escapes, .. }, body, plain } = self;
        let values = Shape { width: WIDTH, extra: EXTRA }.values();
        let groups = values / LINE;
        let (low, rest) = body.split_at(values * (WIDTH - 1));
        let (extra, rest) = rest.split_at(values / 8 * EXTRA);
        let (codes, rest) = rest.split_at(level_len(values));
        let (low, extra, codes) = (low.as_chunks().0, extra.as_chunks().0, codes.as_chunks().0);

        // The symbols that escape a level lie before `end`, and those of the level itself replace
        // them in place, from further back. That never overtakes the reading unless counts are wrong.
        let (mut scratch, end) = (Scratch::new(), usize::from(escapes[0]));
        let escaped = scratch.take(end)?;
        let count = usize::from(escapes[LEVELS - 1]);
        let (mut rest, last) = rest.split_at(rest.len() - count.next_multiple_of(16));
        let mut next = end.checked_sub(count)?;
        escaped[next..end].copy_from_slice(&last[..count]);
        for level in (1..LEVELS).rev() {
            let len = usize::from(escapes[level - 1]);
            let (start, codes);
            (start, (rest, codes)) =
                (end.checked_sub(len)?, rest.split_at(rest.len() - level_len(len)));
            for (at, codes) in codes.as_chunks().0.iter().enumerate() {
                let present = present(len - at * LINE);
                let symbols = symbols(lanes, codes, present, tables[level], escaped, &mut next)?;
                lanes.store(symbols, escaped[start + at * LINE..].first_chunk_mut()?);
            }
            (next == end).then_some(())?;
            next = start;
        }

        let plain = plain.as_chunks_mut().0.as_chunks_mut().0;
        for at in 0..groups {
            let symbols = symbols(lanes, &codes[at], u64::MAX, tables[0], escaped, &mut next)?;
            let mut group = Group::<L, EXTRA> { low: [symbols; 3], extra: [0; EXTRA], symbols };
            for byte in 0..WIDTH - 1 {
                fetch_ahead(&low[byte * groups + at]);
                group.low[byte] = lanes.load(&low[byte * groups + at]);
            }
            for bit in 0..EXTRA {
                group.extra[bit] = u64::from_le_bytes(extra[bit * groups + at]);
            }
            group.join::<WIDTH>(lanes, &mut plain[at]);
        }
        (next == end).then_some(())
    }
}

/// The symbols for the codes that are `present`. Escapes take theirs from `next` on, and move it.
#[inline(always)]
fn symbols<L: Lanes>(
    lanes: L,
    codes: &[u8; 16],
    present: u64,
    table: [u8; 3],
    escaped: &[u8],
    next: &mut usize,
) -> Option<L::Line> {
    let words = codes.as_chunks().0;
    let (low, high) = (u64::from_le_bytes(words[0]) & present, u64::from_le_bytes(words[1]));
    let escaped = escaped.get(*next..)?.first_chunk()?;
    *next += (low & high).count_ones() as usize;
    Some(lanes.look_up([low, high], table, escaped))
}
