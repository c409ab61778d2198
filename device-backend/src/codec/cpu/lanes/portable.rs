//! A line in eight words, or in loops over bytes that compilers make vector code of.

use super::{Job, LINE, Lanes};

#[derive(Clone, Copy)]
pub(super) struct Portable;

/// A word with 1 in each byte.
const ONES: u64 = 0x0101_0101_0101_0101;

impl Portable {
    pub(super) fn enter<J: Job, const WIDTH: usize, const EXTRA: usize>(self, job: J) -> J::Output {
        job.run::<Self, WIDTH, EXTRA>(self)
    }
}

/// Replaces each word by what `change` makes of it and of its place.
#[inline(always)]
fn each_word(mut line: [u8; LINE], mut change: impl FnMut(u64, usize) -> u64) -> [u8; LINE] {
    for (at, word) in line.as_chunks_mut().0.iter_mut().enumerate() {
        *word = change(u64::from_le_bytes(*word), at).to_le_bytes();
    }
    line
}

/// The lowest bit of each byte.
#[inline(always)]
fn gather(line: &[u8; LINE]) -> u64 {
    let mut bits = 0;
    for (at, word) in line.as_chunks().0.iter().enumerate() {
        // Each bit lands in the top byte once, and no two products meet.
        let byte = (u64::from_le_bytes(*word) & ONES).wrapping_mul(0x0102_0408_1020_4080) >> 56;
        bits |= byte << (8 * at);
    }
    bits
}

/// For each bit of the byte `at`, a byte of 1 or 0.
#[inline(always)]
fn spread(bits: u64, at: usize) -> u64 {
    static WORDS: [u64; 256] = {
        let (mut table, mut byte) = ([0; 256], 1);
        while byte < 256 {
            table[byte] = table[byte / 2] << 8 | byte as u64 & 1;
            byte += 1;
        }
        table
    };
    WORDS[usize::from(bits.to_le_bytes()[at])]
}

/// Calls `visit` with the count of set bits before each, and its place.
#[inline(always)]
fn each_bit(mut bits: u64, mut visit: impl FnMut(usize, usize)) {
    let mut count = 0;
    while bits != 0 {
        visit(count % LINE, bits.trailing_zeros() as usize);
        (count, bits) = (count + 1, bits & (bits - 1));
    }
}

impl Lanes for Portable {
    type Line = [u8; LINE];
    type Tally = [u8; 16];
    const NO_TALLY: [u8; 16] = [0; 16];
    const TALLY_LINES: usize = 32;

    #[inline(always)]
    fn load(self, bytes: &[u8; LINE]) -> Self::Line {
        *bytes
    }

    #[inline(always)]
    fn store(self, line: Self::Line, bytes: &mut [u8; LINE]) {
        *bytes = line;
    }

    #[inline(always)]
    fn rotate<const WIDTH: usize>(self, line: Self::Line, bits: usize) -> Self::Line {
        let is_down = u64::MAX / ((1 << (8 * WIDTH)) - 1) * ((1 << bits) - 1);
        each_word(line, |word, _| word << bits & !is_down | word >> (8 * WIDTH - bits) & is_down)
    }

    #[inline(always)]
    fn unzip(self, first: Self::Line, second: Self::Line) -> [Self::Line; 2] {
        let (both, mut even, mut odd) = ([first, second], [0; LINE], [0; LINE]);
        for (at, pair) in both.as_flattened().as_chunks().0.iter().enumerate() {
            let pair = u16::from_le_bytes(*pair);
            (even[at], odd[at]) = ((pair & 0xff) as u8, (pair >> 8) as u8);
        }
        [even, odd]
    }

    #[inline(always)]
    fn zip(self, even: Self::Line, odd: Self::Line) -> [Self::Line; 2] {
        let mut both = [[0; LINE]; 2];
        for (at, pair) in both.as_flattened_mut().as_chunks_mut().0.iter_mut().enumerate() {
            *pair = (u16::from(even[at]) | u16::from(odd[at]) << 8).to_le_bytes();
        }
        both
    }

    #[inline(always)]
    fn pop_bits(self, line: Self::Line) -> (Self::Line, u64) {
        (each_word(line, |word, _| (word & !ONES) >> 1), gather(&line))
    }

    #[inline(always)]
    fn push_bits(self, line: Self::Line, bits: u64) -> Self::Line {
        each_word(line, |word, at| word << 1 & !ONES | spread(bits, at))
    }

    #[inline(always)]
    fn tally(self, mut tally: [u8; 16], line: Self::Line, symbol: u8) -> [u8; 16] {
        for quarter in line.as_chunks::<16>().0 {
            for lane in 0..16 {
                tally[lane] = tally[lane].wrapping_add(u8::from(quarter[lane] == symbol));
            }
        }
        tally
    }

    #[inline(always)]
    fn total(self, tally: [u8; 16]) -> usize {
        tally.into_iter().map(usize::from).sum()
    }

    #[inline(always)]
    fn find(self, line: Self::Line, symbol: u8) -> u64 {
        !gather(&each_word(line, |word, _| {
            // A byte's top bit ends up set unless all of its bits agree with the symbol's.
            let differing = word ^ (ONES * u64::from(symbol));
            (((differing & (0x7f * ONES)) + 0x7f * ONES) | differing) >> 7
        }))
    }

    #[inline(always)]
    fn compress(self, line: Self::Line, chosen: u64, out: &mut [u8; LINE]) {
        each_bit(chosen, |count, at| out[count] = line[at]);
    }

    #[inline(always)]
    fn look_up(self, [low, high]: [u64; 2], table: [u8; 3], escaped: &[u8; LINE]) -> Self::Line {
        let first = ONES * u64::from(table[0]);
        let (second, third) = (u64::from(table[0] ^ table[1]), u64::from(table[0] ^ table[2]));
        let mut line = each_word([0; LINE], |_, at| {
            first ^ (spread(low, at) * second) ^ (spread(high, at) * third)
        });
        each_bit(low & high, |count, at| line[at] = escaped[count]);
        line
    }
}
