//! The few operations that the code needs from an instruction set, on lines of 64 bytes.
//!
//! All that is generic over [`Lanes`] is `#[inline(always)]`, and keeps lines out of closures. Only
//! so is it compiled with the instruction set of the function that [`Isa::run`] enters.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

use std::{env, sync::LazyLock};

use crate::codec::header::Shape;

/// The bytes of a line, and the values of a group: a `u64` has a bit for each, the first lowest.
pub(super) const LINE: usize = 64;

/// A value of such a type proves that the CPU has its instructions.
pub(super) trait Lanes: Copy {
    /// 64 bytes.
    type Line: Copy;
    /// A count, spread over lanes.
    type Tally: Copy;
    const NO_TALLY: Self::Tally;
    /// How many lines a tally can take before a lane could overflow.
    const TALLY_LINES: usize;

    fn load(self, bytes: &[u8; LINE]) -> Self::Line;
    fn store(self, line: Self::Line, bytes: &mut [u8; LINE]);

    /// Rotates each little-endian value of `WIDTH` bytes left, by less than its bits.
    fn rotate<const WIDTH: usize>(self, line: Self::Line, bits: usize) -> Self::Line;
    /// The even bytes of two lines, and the odd ones.
    fn unzip(self, first: Self::Line, second: Self::Line) -> [Self::Line; 2];
    /// The inverse of [`unzip`](Self::unzip).
    fn zip(self, even: Self::Line, odd: Self::Line) -> [Self::Line; 2];

    /// Halves each byte, and gives the bits that fall out.
    fn pop_bits(self, line: Self::Line) -> (Self::Line, u64);
    /// Doubles each byte, and adds its bit.
    fn push_bits(self, line: Self::Line, bits: u64) -> Self::Line;

    /// Adds the bytes that equal `symbol`.
    fn tally(self, tally: Self::Tally, line: Self::Line, symbol: u8) -> Self::Tally;
    fn total(self, tally: Self::Tally) -> usize;

    /// Which bytes equal `symbol`.
    fn find(self, line: Self::Line, symbol: u8) -> u64;
    /// Writes the `chosen` bytes to the start of `out`, and anything to the rest.
    fn compress(self, line: Self::Line, chosen: u64, out: &mut [u8; LINE]);
    /// The symbol for each code, given as low bits and high bits. Each 3 takes the next of `escaped`.
    fn look_up(self, codes: [u64; 2], table: [u8; 3], escaped: &[u8; LINE]) -> Self::Line;
}

/// Asks the cache for the line that a pass which is at `line` will need soon. The CPU's own
/// prefetcher starts over at each page, and a block comes from memory as a rule.
#[inline(always)]
pub(super) fn fetch_ahead<T>(line: &T) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        const AHEAD: usize = 2048;
        // SAFETY: a prefetch is a hint, which reads nothing and faults at no address.
        unsafe {
            _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(line).wrapping_byte_add(AHEAD).cast())
        };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = line;
}

/// Work on a block, which is compiled for each instruction set and each [`Shape`].
pub(super) trait Job {
    type Output;

    fn run<L: Lanes, const WIDTH: usize, const EXTRA: usize>(self, lanes: L) -> Self::Output;
}

/// An instruction set that this CPU has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Isa {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
}

impl Isa {
    /// Each one's name, and itself if the CPU has it. The best is last.
    pub(super) fn all() -> Vec<(&'static str, Option<Self>)> {
        vec![
            ("portable", Some(Self::Portable)),
            #[cfg(target_arch = "x86_64")]
            ("avx2", avx2::Avx2::detect().map(Self::Avx2)),
            #[cfg(target_arch = "x86_64")]
            ("avx512", avx512::Avx512::detect().map(Self::Avx512)),
        ]
    }

    /// The best that `MEMLANE_SIMD` allows.
    pub(super) fn chosen() -> Self {
        static CHOSEN: LazyLock<Isa> =
            LazyLock::new(|| Isa::best_up_to(&env::var("MEMLANE_SIMD").unwrap_or_default()));
        *CHOSEN
    }

    /// The best, and no better than `cap` if that names one.
    pub(super) fn best_up_to(cap: &str) -> Self {
        let mut all = Self::all();
        all.truncate(all.iter().position(|it| it.0 == cap).map_or(all.len(), |last| last + 1));
        all.iter().rev().find_map(|it| it.1).unwrap_or(Self::Portable)
    }

    pub(super) fn run<J: Job>(self, shape: Shape, job: J) -> J::Output {
        match (shape.width, shape.extra) {
            (2, 0) => self.enter::<J, 2, 0>(job),
            (4, 0) => self.enter::<J, 4, 0>(job),
            (2, 3) => self.enter::<J, 2, 3>(job),
            (1, 4) => self.enter::<J, 1, 4>(job),
            (1, 3) => self.enter::<J, 1, 3>(job),
            _ => unreachable!("no kind has {shape:?}"),
        }
    }

    fn enter<J: Job, const WIDTH: usize, const EXTRA: usize>(self, job: J) -> J::Output {
        match self {
            Self::Portable => portable::Portable.enter::<J, WIDTH, EXTRA>(job),
            // SAFETY: the value proves that the CPU has the instructions.
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(lanes) => unsafe { lanes.enter::<J, WIDTH, EXTRA>(job) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(lanes) => unsafe { lanes.enter::<J, WIDTH, EXTRA>(job) },
        }
    }
}
