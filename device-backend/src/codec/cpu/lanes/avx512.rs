//! A line in one register. VBMI2 came with Ice Lake and Zen 4.

#![expect(clippy::cast_possible_truncation, clippy::cast_possible_wrap, reason = "all are small")]

use std::{arch::x86_64::*, mem::transmute};

use super::{Job, LINE, Lanes};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::codec::cpu) struct Avx512(());

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let has_all = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512vbmi2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("popcnt");
        has_all.then_some(Self(()))
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512vbmi,avx512vbmi2,bmi1,popcnt")]
    pub(super) fn enter<J: Job, const WIDTH: usize, const EXTRA: usize>(self, job: J) -> J::Output {
        job.run::<Self, WIDTH, EXTRA>(self)
    }

    /// Picks bytes from two lines, whose places count from 0 to 127.
    #[inline(always)]
    fn pick(self, first: __m512i, second: __m512i, places: &[u8; LINE]) -> __m512i {
        // SAFETY: `self` proves that the CPU has the instruction.
        unsafe { _mm512_permutex2var_epi8(first, self.load(places), second) }
    }
}

/// Places that begin at `start`. Each odd one is `odd` after the one before, and each pair is `pair`
/// after the one before.
const fn places(start: u8, odd: u8, pair: u8) -> [u8; LINE] {
    let (mut places, mut at) = ([0; LINE], 0);
    while at < LINE as u8 {
        places[at as usize] = start + at % 2 * odd + at / 2 * pair;
        at += 1;
    }
    places
}

impl Lanes for Avx512 {
    type Line = __m512i;
    type Tally = __m512i;
    // SAFETY: any bytes are a vector.
    const NO_TALLY: __m512i = unsafe { transmute([0u8; LINE]) };
    const TALLY_LINES: usize = 128;

    #[inline(always)]
    fn load(self, bytes: &[u8; LINE]) -> __m512i {
        // SAFETY: any bytes are a vector.
        unsafe { transmute(*bytes) }
    }

    #[inline(always)]
    fn store(self, line: __m512i, bytes: &mut [u8; LINE]) {
        // SAFETY: a vector has no padding.
        *bytes = unsafe { transmute::<__m512i, [u8; LINE]>(line) };
    }

    #[inline(always)]
    fn rotate<const WIDTH: usize>(self, line: __m512i, bits: usize) -> __m512i {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            match WIDTH {
                4 => _mm512_rolv_epi32(line, _mm512_set1_epi32(bits as i32)),
                2 => _mm512_shldv_epi16(line, line, _mm512_set1_epi16(bits as i16)),
                _ => {
                    let up = _mm512_sll_epi16(line, _mm_cvtsi32_si128(bits as i32));
                    let down = _mm512_srl_epi16(line, _mm_cvtsi32_si128(8 - bits as i32));
                    let is_up = _mm512_set1_epi8(-1 << bits);
                    _mm512_or_si512(_mm512_and_si512(is_up, up), _mm512_andnot_si512(is_up, down))
                }
            }
        }
    }

    #[inline(always)]
    fn unzip(self, first: __m512i, second: __m512i) -> [__m512i; 2] {
        let [even, odd] = &const { [places(0, 2, 4), places(1, 2, 4)] };
        [self.pick(first, second, even), self.pick(first, second, odd)]
    }

    #[inline(always)]
    fn zip(self, even: __m512i, odd: __m512i) -> [__m512i; 2] {
        let [first, second] = &const { [places(0, 64, 1), places(32, 64, 1)] };
        [self.pick(even, odd, first), self.pick(even, odd, second)]
    }

    #[inline(always)]
    fn pop_bits(self, line: __m512i) -> (__m512i, u64) {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let halves = _mm512_and_si512(_mm512_srli_epi16::<1>(line), _mm512_set1_epi8(0x7f));
            (halves, _mm512_test_epi8_mask(line, _mm512_set1_epi8(1)))
        }
    }

    #[inline(always)]
    fn push_bits(self, line: __m512i, bits: u64) -> __m512i {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let doubled = _mm512_add_epi8(line, line);
            _mm512_mask_add_epi8(doubled, bits, doubled, _mm512_set1_epi8(1))
        }
    }

    #[inline(always)]
    fn tally(self, tally: __m512i, line: __m512i, symbol: u8) -> __m512i {
        // A plain masked addition would do, but the compiler makes two instructions of that.
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm512_mask_adds_epu8(tally, self.find(line, symbol), tally, _mm512_set1_epi8(1)) }
    }

    #[inline(always)]
    fn total(self, tally: __m512i) -> usize {
        // SAFETY: `self` proves that the CPU has the instructions.
        let total = unsafe { _mm512_reduce_add_epi64(_mm512_sad_epu8(tally, Self::NO_TALLY)) };
        total.cast_unsigned() as usize
    }

    #[inline(always)]
    fn find(self, line: __m512i, symbol: u8) -> u64 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm512_cmpeq_epi8_mask(line, _mm512_set1_epi8(symbol as i8)) }
    }

    #[inline(always)]
    fn compress(self, line: __m512i, chosen: u64, out: &mut [u8; LINE]) {
        // Zen 4 is very slow to compress straight to memory. Keeping `line` in the other lanes
        // avoids the wait for an unrelated register that zeroing them has there.
        // SAFETY: `self` proves that the CPU has the instruction.
        self.store(unsafe { _mm512_mask_compress_epi8(line, chosen, line) }, out);
    }

    #[inline(always)]
    fn look_up(self, [low, high]: [u64; 2], table: [u8; 3], escaped: &[u8; LINE]) -> __m512i {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let symbols = _mm512_set1_epi8(table[0] as i8);
            let symbols = _mm512_mask_mov_epi8(symbols, low, _mm512_set1_epi8(table[1] as i8));
            let symbols = _mm512_mask_mov_epi8(symbols, high, _mm512_set1_epi8(table[2] as i8));
            _mm512_mask_expand_epi8(symbols, low & high, self.load(escaped))
        }
    }
}
