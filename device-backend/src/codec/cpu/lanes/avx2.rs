//! A line in two registers. `pdep` and `pext` aren't used, as AMD's are microcode before Zen 3.

#![expect(clippy::cast_possible_truncation, clippy::cast_possible_wrap, reason = "bits are cut up")]

use std::{arch::x86_64::*, mem::transmute};

use super::{Job, LINE, Lanes};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::codec::cpu) struct Avx2(());

/// For each byte, the places of its set bits.
static PLACES: [i64; 256] = {
    let (mut table, mut byte) = ([0; 256], 1usize);
    while byte < 256 {
        table[byte] = table[byte & (byte - 1)] << 8 | byte.trailing_zeros() as i64;
        byte += 1;
    }
    table
};

/// A word with 1 in each byte.
const ONES: i64 = 0x0101_0101_0101_0101;

/// Each of these works on half a line.
impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let has_all = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("popcnt");
        has_all.then_some(Self(()))
    }

    #[target_feature(enable = "avx2,bmi1,popcnt")]
    pub(super) fn enter<J: Job, const WIDTH: usize, const EXTRA: usize>(self, job: J) -> J::Output {
        job.run::<Self, WIDTH, EXTRA>(self)
    }

    #[inline(always)]
    fn rotate_half<const WIDTH: usize>(self, half: __m256i, bits: usize) -> __m256i {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let up = _mm_cvtsi32_si128(bits as i32);
            let down = _mm_cvtsi32_si128((8 * WIDTH - bits) as i32);
            if WIDTH == 4 {
                return _mm256_or_si256(_mm256_sll_epi32(half, up), _mm256_srl_epi32(half, down));
            }
            let (up, down) = (_mm256_sll_epi16(half, up), _mm256_srl_epi16(half, down));
            if WIDTH == 2 {
                return _mm256_or_si256(up, down);
            }
            let is_up = _mm256_set1_epi8(-1 << bits);
            _mm256_or_si256(_mm256_and_si256(is_up, up), _mm256_andnot_si256(is_up, down))
        }
    }

    /// The even bytes of a line, and the odd ones.
    #[inline(always)]
    fn unzip_half(self, [a, b]: [__m256i; 2]) -> [__m256i; 2] {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let low = _mm256_set1_epi16(0xff);
            let even = _mm256_packus_epi16(_mm256_and_si256(a, low), _mm256_and_si256(b, low));
            let odd = _mm256_packus_epi16(_mm256_srli_epi16::<8>(a), _mm256_srli_epi16::<8>(b));
            // Packing works within 16 bytes, which leaves the middle quarters swapped.
            [_mm256_permute4x64_epi64::<0xd8>(even), _mm256_permute4x64_epi64::<0xd8>(odd)]
        }
    }

    #[inline(always)]
    fn zip_half(self, even: __m256i, odd: __m256i) -> [__m256i; 2] {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let even = _mm256_permute4x64_epi64::<0xd8>(even);
            let odd = _mm256_permute4x64_epi64::<0xd8>(odd);
            [_mm256_unpacklo_epi8(even, odd), _mm256_unpackhi_epi8(even, odd)]
        }
    }

    /// The top bit of each byte of a line.
    #[inline(always)]
    fn gather(self, first: __m256i, second: __m256i) -> u64 {
        // SAFETY: `self` proves that the CPU has the instruction.
        let bits = unsafe { [_mm256_movemask_epi8(first), _mm256_movemask_epi8(second)] };
        u64::from(bits[0].cast_unsigned()) | u64::from(bits[1].cast_unsigned()) << 32
    }

    /// A byte of -1 or 0 for each bit of the first or the second `half`.
    #[inline(always)]
    fn spread(self, bits: u64, half: i64) -> __m256i {
        let at = 4 * half * ONES;
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let places = _mm256_setr_epi64x(at, at + ONES, at + 2 * ONES, at + 3 * ONES);
            let bytes = _mm256_shuffle_epi8(_mm256_set1_epi64x(bits as i64), places);
            let bit = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
            _mm256_cmpeq_epi8(_mm256_and_si256(bytes, bit), bit)
        }
    }

    #[inline(always)]
    fn look_up_half(
        self,
        [low, high]: [u64; 2],
        table: [u8; 3],
        escaped: &[u8; LINE],
        half: i64,
    ) -> __m256i {
        let (first, second) = (32 * half, 32 * half + 16);
        let [first, second] = [taken(low & high, first), taken(low & high, second)];
        let (low, high) = (self.spread(low, half), self.spread(high, half));
        // SAFETY: `self` proves that the CPU has the instructions, and any bytes are a vector.
        unsafe {
            let escaped = _mm256_setr_m128i(
                transmute::<[u8; 16], __m128i>(*escaped[first..].first_chunk().expect("it's 48")),
                transmute::<[u8; 16], __m128i>(*escaped[second..].first_chunk().expect("or less")),
            );
            // A running sum within each 16 bytes gives each escape's place among them.
            let escapes = _mm256_and_si256(low, high);
            let sum = _mm256_add_epi8(escapes, _mm256_slli_epi64::<8>(escapes));
            let sum = _mm256_add_epi8(sum, _mm256_slli_epi64::<16>(sum));
            let sum = _mm256_add_epi8(sum, _mm256_slli_epi64::<32>(sum));
            let carry = _mm256_shuffle_epi8(sum, _mm256_setr_epi64x(-1, 7 * ONES, -1, 7 * ONES));
            // The sum is negative. This leaves the others a place of -1, which gives a zero.
            let places = _mm256_and_si256(_mm256_add_epi8(sum, carry), escapes);
            let places = _mm256_xor_si256(places, _mm256_set1_epi8(-1));
            let codes = _mm256_abs_epi8(_mm256_add_epi8(_mm256_add_epi8(high, high), low));
            let table = _mm256_set1_epi32(i32::from_le_bytes([table[0], table[1], table[2], 0]));
            _mm256_or_si256(_mm256_shuffle_epi8(table, codes), _mm256_shuffle_epi8(escaped, places))
        }
    }

    /// Compresses the 16 bytes that start at `at`.
    #[inline(always)]
    fn compress_quarter(self, bytes: __m128i, chosen: u64, at: i64, out: &mut [u8; LINE]) {
        let first = PLACES[usize::from((chosen >> at) as u8)];
        let second = PLACES[usize::from((chosen >> (at + 8)) as u8)];
        // SAFETY: `self` proves that the CPU has the instructions, and a vector has no padding.
        let [first, second] = unsafe {
            let places = _mm_or_si128(_mm_set_epi64x(second, first), _mm_set_epi64x(8 * ONES, 0));
            transmute::<__m128i, [[u8; 8]; 2]>(_mm_shuffle_epi8(bytes, places))
        };
        *out[taken(chosen, at)..].first_chunk_mut().expect("it's 56") = first;
        *out[taken(chosen, at + 8)..].first_chunk_mut().expect("or less") = second;
    }
}

/// How many of the lowest `count` bits are set. There are fewer than 64.
#[inline(always)]
fn taken(bits: u64, count: i64) -> usize {
    (bits & ((1 << count) - 1)).count_ones() as usize
}

impl Lanes for Avx2 {
    type Line = [__m256i; 2];
    type Tally = __m256i;
    // SAFETY: any bytes are a vector.
    const NO_TALLY: __m256i = unsafe { transmute([0u8; 32]) };
    const TALLY_LINES: usize = 64;

    #[inline(always)]
    fn load(self, bytes: &[u8; LINE]) -> Self::Line {
        // SAFETY: any bytes are vectors.
        unsafe { transmute(*bytes) }
    }

    #[inline(always)]
    fn store(self, line: Self::Line, bytes: &mut [u8; LINE]) {
        // SAFETY: vectors have no padding.
        *bytes = unsafe { transmute::<Self::Line, [u8; LINE]>(line) };
    }

    #[inline(always)]
    fn rotate<const WIDTH: usize>(self, [a, b]: Self::Line, bits: usize) -> Self::Line {
        [self.rotate_half::<WIDTH>(a, bits), self.rotate_half::<WIDTH>(b, bits)]
    }

    #[inline(always)]
    fn unzip(self, first: Self::Line, second: Self::Line) -> [Self::Line; 2] {
        let (first, second) = (self.unzip_half(first), self.unzip_half(second));
        [[first[0], second[0]], [first[1], second[1]]]
    }

    #[inline(always)]
    fn zip(self, even: Self::Line, odd: Self::Line) -> [Self::Line; 2] {
        [self.zip_half(even[0], odd[0]), self.zip_half(even[1], odd[1])]
    }

    #[inline(always)]
    fn pop_bits(self, [a, b]: Self::Line) -> (Self::Line, u64) {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let bits = self.gather(_mm256_slli_epi16::<7>(a), _mm256_slli_epi16::<7>(b));
            let (a, b) = (_mm256_srli_epi16::<1>(a), _mm256_srli_epi16::<1>(b));
            let kept = _mm256_set1_epi8(0x7f);
            ([_mm256_and_si256(a, kept), _mm256_and_si256(b, kept)], bits)
        }
    }

    #[inline(always)]
    fn push_bits(self, [a, b]: Self::Line, bits: u64) -> Self::Line {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let (a, b) = (_mm256_add_epi8(a, a), _mm256_add_epi8(b, b));
            [_mm256_sub_epi8(a, self.spread(bits, 0)), _mm256_sub_epi8(b, self.spread(bits, 1))]
        }
    }

    #[inline(always)]
    fn tally(self, tally: __m256i, [a, b]: Self::Line, symbol: u8) -> __m256i {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let symbol = _mm256_set1_epi8(symbol as i8);
            let tally = _mm256_sub_epi8(tally, _mm256_cmpeq_epi8(a, symbol));
            _mm256_sub_epi8(tally, _mm256_cmpeq_epi8(b, symbol))
        }
    }

    #[inline(always)]
    fn total(self, tally: __m256i) -> usize {
        // SAFETY: `self` proves that the CPU has the instruction, and a vector has no padding.
        let [a, b, c, d]: [usize; 4] = unsafe { transmute(_mm256_sad_epu8(tally, Self::NO_TALLY)) };
        a + b + c + d
    }

    #[inline(always)]
    fn find(self, [a, b]: Self::Line, symbol: u8) -> u64 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let symbol = _mm256_set1_epi8(symbol as i8);
            self.gather(_mm256_cmpeq_epi8(a, symbol), _mm256_cmpeq_epi8(b, symbol))
        }
    }

    #[inline(always)]
    fn compress(self, line: Self::Line, chosen: u64, out: &mut [u8; LINE]) {
        // SAFETY: both are 64 bytes of any value.
        let [a, b, c, d]: [__m128i; 4] = unsafe { transmute(line) };
        self.compress_quarter(a, chosen, 0, out);
        self.compress_quarter(b, chosen, 16, out);
        self.compress_quarter(c, chosen, 32, out);
        self.compress_quarter(d, chosen, 48, out);
    }

    #[inline(always)]
    fn look_up(self, codes: [u64; 2], table: [u8; 3], escaped: &[u8; LINE]) -> Self::Line {
        [self.look_up_half(codes, table, escaped, 0), self.look_up_half(codes, table, escaped, 1)]
    }
}
