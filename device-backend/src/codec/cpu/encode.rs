//! From a block's plain bytes to its stored ones.

use super::{
    group::{Group, present},
    is_zeros,
    lanes::{Isa, Job, LINE, Lanes, fetch_ahead},
    scratch::Scratch,
};
use crate::{
    Error, Result,
    codec::header::{BLOCK, Header, LEVELS, Shape, level_len},
};

pub(super) fn encode(isa: Isa, plain: &[u8; BLOCK], header: &Header, out: &mut [u8]) -> Result<()> {
    if header.stored_len() != out.len() {
        return Err(Error::LengthMismatch { from: header.stored_len(), to: out.len() });
    }
    if out.len() == BLOCK {
        out.copy_from_slice(plain);
        return Ok(());
    }
    let (head, body) = out.split_at_mut(Header::LEN);
    head.copy_from_slice(&header.to_bytes());
    let suits = match header.shape() {
        Some(shape) => isa.run(shape, Encode { plain, header, body }).is_some(),
        None => is_zeros(plain),
    };
    if suits { Ok(()) } else { Err(Error::Changed) }
}

struct Encode<'a> {
    plain: &'a [u8; BLOCK],
    header: &'a Header,
    /// What follows the header, at the length that it gives.
    body: &'a mut [u8],
}

impl Job for Encode<'_> {
    /// `None` unless as many values escape each level as the header says.
    type Output = Option<()>;

    #[inline(always)]
    fn run<L: Lanes, const WIDTH: usize, const EXTRA: usize>(self, lanes: L) -> Option<()> {
        let Self { plain, header: &Header { symbols: tables, escapes, .. }, body } = self;
        let values = Shape { width: WIDTH, extra: EXTRA }.values();
        let groups = values / LINE;
        let (low, rest) = body.split_at_mut(values * (WIDTH - 1));
        let (extra, rest) = rest.split_at_mut(values / 8 * EXTRA);
        let (codes, mut rest) = rest.split_at_mut(level_len(values));
        let (low, extra) = (low.as_chunks_mut().0, extra.as_chunks_mut().0);
        let (plain, codes) = (plain.as_chunks().0.as_chunks().0, codes.as_chunks_mut().0);

        let mut scratch = Scratch::new();
        let (escaped, mut count) = (scratch.take(escapes[0].into())?, 0);
        for at in 0..groups {
            let group = Group::<L, EXTRA>::split::<WIDTH>(lanes, &plain[at]);
            for byte in 0..WIDTH - 1 {
                fetch_ahead(&low[byte * groups + at]);
                lanes.store(group.low[byte], &mut low[byte * groups + at]);
            }
            for bit in 0..EXTRA {
                extra[bit * groups + at] = group.extra[bit].to_le_bytes();
            }
            let escaped = escaped.get_mut(count..)?.first_chunk_mut()?;
            count += code(lanes, group.symbols, u64::MAX, tables[0], &mut codes[at], escaped);
        }

        // Each further level thins the symbols out in place. It writes no further than it has read.
        for level in 1..LEVELS {
            (count == usize::from(escapes[level - 1])).then_some(())?;
            let (len, codes) = (std::mem::take(&mut count), std::mem::take(&mut rest));
            let (codes, after) = codes.split_at_mut(level_len(len));
            rest = after;
            for (at, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
                let symbols = lanes.load(escaped[at * LINE..].first_chunk()?);
                let escaped = escaped[count..].first_chunk_mut()?;
                count +=
                    code(lanes, symbols, present(len - at * LINE), tables[level], codes, escaped);
            }
        }
        (count == usize::from(escapes[LEVELS - 1])).then_some(())?;
        let (last, padding) = rest.split_at_mut(count);
        last.copy_from_slice(&escaped[..count]);
        padding.fill(0);
        Some(())
    }
}

/// Writes the codes of the symbols that are `present`, and those that escape. Returns how many do.
#[inline(always)]
fn code<L: Lanes>(
    lanes: L,
    symbols: L::Line,
    present: u64,
    table: [u8; 3],
    codes: &mut [u8; 16],
    escaped: &mut [u8; LINE],
) -> usize {
    // A table may have a symbol twice, and then its first place counts.
    let past_first = present & !lanes.find(symbols, table[0]);
    let high = past_first & !lanes.find(symbols, table[1]);
    let low = past_first & !(high & lanes.find(symbols, table[2]));
    *codes = (u128::from(low) | u128::from(high) << 64).to_le_bytes();
    lanes.compress(symbols, low & high, escaped);
    (low & high).count_ones() as usize
}
