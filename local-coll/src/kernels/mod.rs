//! Reductions and copies over raw memory, which other processes may be writing.
//!
//! A kernel is a [`format`](mod@format), which says how elements become accumulators, and an
//! [`operator`], which is scalar code for one element. The loops in [`fold`] apply both to whole
//! [`vector`]s, and are compiled once for each instruction set. So every instruction set and every
//! position in a buffer runs the same arithmetic, and gives the same bits.

mod element;
mod fold;
mod format;
mod isa;
#[cfg(target_arch = "x86_64")]
mod mxcsr;
mod operator;
#[cfg(test)]
mod reference;
mod table;
#[cfg(test)]
mod tests;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::{fmt, ptr};

use device_backend::DType;

use self::{isa::Isa, table::Routines};
pub(crate) use element::OPS;
pub use element::{Element, Op};

/// The size of a cache line.
const LINE: usize = 64;

/// Below this many bytes, an extra pass to align the stores costs more than split stores do.
const ALIGN_FROM: usize = 1024;

/// Whether the processor is AMD's, whose caches favour other stores than Intel's.
pub(crate) fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx == u32::from_le_bytes(*b"Auth");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Where stores leave their data.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stores {
    /// In this core's cache.
    Cached,
    /// There too, and the lines are asked for ahead, because other cores have them.
    Claimed,
    /// In memory, without first reading the lines, as far as alignment and the CPU allow.
    Streaming,
}

/// One operation on one type, for one instruction set that this CPU has.
#[derive(Clone, Copy)]
pub(crate) struct Kernel(&'static Routines);

impl Kernel {
    /// The fastest kernel, or `None` if `op` isn't defined for `dtype`.
    #[inline]
    pub(crate) fn find(dtype: DType, op: Op) -> Option<Self> {
        table::find(Isa::chosen(), dtype, op).map(Self)
    }

    /// Folds the sources in order, element by element, and stores the result to every target.
    ///
    /// # Safety
    ///
    /// There are 1 to 256 sources, readable for `bytes`, and at least one target, writable for
    /// `bytes`, which is a whole number of elements. A target either is exactly a source or
    /// overlaps none, and targets don't overlap each other. No pointer need be aligned.
    #[inline(always)]
    pub(crate) unsafe fn run(
        self,
        sources: &[*const u8],
        targets: &[*mut u8],
        bytes: usize,
        stores: Stores,
    ) {
        debug_assert!((1..=256).contains(&sources.len()) && !targets.is_empty());
        debug_assert!(bytes.is_multiple_of(self.0.element_bytes));
        let work = move || {
            // SAFETY: The caller vouches for the memory, and `Isa` for the CPU.
            unsafe {
                if bytes < LINE {
                    (self.0.edge)(sources, targets, 0, bytes);
                } else {
                    self.run_long(sources, targets, bytes, stores);
                }
            }
        };
        #[cfg(target_arch = "x86_64")]
        if self.0.uses_floats && !mxcsr::is_default() {
            return mxcsr::with_default(work);
        }
        work();
    }

    /// Splits the work into a head that aligns the first target, whole lines, and a tail.
    ///
    /// # Safety
    ///
    /// As for [`Self::run`].
    unsafe fn run_long(
        self,
        sources: &[*const u8],
        targets: &[*mut u8],
        bytes: usize,
        stores: Stores,
    ) {
        let Routines { edge, lines, element_bytes, .. } = *self.0;
        let gap = gap_to_line(targets[0]);
        // A mask, because a remainder by a variable is a division.
        let whole_elements = gap & (element_bytes - 1) == 0;
        let start = if bytes >= ALIGN_FROM && whole_elements { gap } else { 0 };
        let end = bytes - (bytes - start) % LINE;
        // SAFETY: The three ranges are whole elements and make up `0..bytes`. The middle one is
        // whole lines, and the others are shorter than a line.
        unsafe {
            if start > 0 {
                edge(sources, targets, 0, start);
            }
            lines(sources, targets, start, end, stores);
            if end < bytes {
                edge(sources, targets, end, bytes);
            }
        }
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel").finish_non_exhaustive()
    }
}

/// Copies `bytes` from `source` to `target`.
///
/// # Safety
///
/// As for [`ptr::copy_nonoverlapping`].
#[inline]
pub(crate) unsafe fn copy(source: *const u8, target: *mut u8, bytes: usize, stores: Stores) {
    // SAFETY: The contracts are the same.
    unsafe {
        match stores {
            Stores::Cached | Stores::Claimed => ptr::copy_nonoverlapping(source, target, bytes),
            Stores::Streaming => copy_streaming(Isa::chosen(), source, target, bytes),
        }
    }
}

/// # Safety
///
/// As for [`copy`], and the CPU has `isa`.
unsafe fn copy_streaming(isa: Isa, source: *const u8, target: *mut u8, bytes: usize) {
    // SAFETY: The contracts are the same.
    unsafe {
        match isa {
            Isa::Portable => ptr::copy_nonoverlapping(source, target, bytes),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => x86::copy_avx2(source, target, bytes),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => x86::copy_avx512(source, target, bytes),
        }
    }
}

/// The instruction set in use: `avx512`, `avx2` or `portable`.
pub(crate) fn instruction_set() -> &'static str {
    Isa::chosen().name()
}

/// The bytes from `pointer` to the first line boundary at or after it.
#[inline(always)]
fn gap_to_line(pointer: *mut u8) -> usize {
    pointer.addr().wrapping_neg() % LINE
}
