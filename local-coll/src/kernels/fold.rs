//! The loops over sources and targets.
//!
//! Everything here is inlined into a caller that enables an instruction set, so vectors never pass
//! through a closure or an iterator, which might be compiled without it.

#![expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use std::ptr;

use super::{LINE, Stores, format::Format, gap_to_line, operator::Operator, vector::Vector};

/// About as many lines as a core can have on their way.
const CLAIM_AHEAD: usize = 16 * LINE;

/// Reduces `start..end`, a whole number of lines.
///
/// # Safety
///
/// As for [`super::Kernel::run`], over that range. The CPU has the instruction set of `V`, and a
/// store fence follows if `V` streams.
#[inline(always)]
pub(super) unsafe fn lines<V: Vector, F: Format, O: Operator<F::Scalar>>(
    sources: &[*const u8],
    targets: &[*mut u8],
    start: usize,
    end: usize,
    stores: Stores,
) {
    let (mut at, width) = (start, size_of::<V>());
    // SAFETY: Each block ends by `end`, as a line is a whole number of vectors.
    unsafe {
        while stores == Stores::Claimed && end - at >= 4 * width + CLAIM_AHEAD {
            block::<V, F, O, 4>(sources, targets, at, width, Stores::Claimed);
            at += 4 * width;
        }
        let stores = if stores == Stores::Streaming { stores } else { Stores::Cached };
        while end - at >= 4 * width {
            block::<V, F, O, 4>(sources, targets, at, width, stores);
            at += 4 * width;
        }
        while at < end {
            block::<V, F, O, 1>(sources, targets, at, width, stores);
            at += width;
        }
    }
}

/// Reduces `start..end`, which is shorter than a line, in one pass for each bit of its length.
///
/// Overlapping vectors would take fewer passes, but would fold results in again when a target is a
/// source.
///
/// # Safety
///
/// As for [`super::Kernel::run`], over that range. The CPU has the instruction set of `V`.
#[inline(always)]
pub(super) unsafe fn edge<V: Vector, F: Format, O: Operator<F::Scalar>>(
    sources: &[*const u8],
    targets: &[*mut u8],
    start: usize,
    end: usize,
) {
    const { assert!(size_of::<V>() == 16 && LINE == 64) };
    let bytes = end - start;
    macro_rules! pass {
        ($vectors:literal of $width:literal) => {
            if const { $width >= F::ELEMENT_BYTES } && bytes & ($vectors * $width) != 0 {
                let at = start + (bytes & !(2 * $vectors * $width - 1));
                // SAFETY: The block follows those of the higher bits, so it ends by `end`.
                unsafe { block::<V, F, O, $vectors>(sources, targets, at, $width, Stores::Cached) };
            }
        };
    }
    pass!(2 of 16);
    pass!(1 of 16);
    pass!(1 of 8);
    pass!(1 of 4);
    pass!(1 of 2);
    pass!(1 of 1);
}

/// Reduces `N` vectors of `width` bytes each, reading every source before it writes any target.
///
/// # Safety
///
/// As for [`lines`], over `N * width` bytes from `at`. `width` is a whole number of elements and
/// at most a vector, and a whole vector if the stores stream.
#[inline(always)]
unsafe fn block<V: Vector, F: Format, O: Operator<F::Scalar>, const N: usize>(
    sources: &[*const u8],
    targets: &[*mut u8],
    at: usize,
    width: usize,
    stores: Stores,
) {
    #[expect(clippy::cast_possible_truncation, reason = "there are at most 256 sources")]
    let count = sources.len() as u16;
    // SAFETY: There is a first source, every access lies within the block, and streaming stores
    // are whole vectors from a line boundary. The caller vouches for the CPU.
    unsafe {
        let (first, rest) = sources.split_first().unwrap_unchecked();
        let mut folded = [[V::zero(); 2]; N];
        for index in 0..N {
            folded[index] = load::<V, F>(first.add(at).add(index * width), width);
        }
        for source in rest {
            for index in 0..N {
                let next = load::<V, F>(source.add(at).add(index * width), width);
                for part in 0..F::PARTS {
                    let so_far = folded[index][part].keep_whole();
                    folded[index][part] = so_far.zip(next[part], O::combine).keep_whole();
                }
            }
        }

        let mut results = [V::zero(); N];
        for index in 0..N {
            for part in 0..F::PARTS {
                let all = folded[index][part].keep_whole();
                folded[index][part] = all.map(|scalar| O::finish(scalar, count));
            }
            results[index] = F::narrow(folded[index]);
        }

        for target in targets {
            let target = target.add(at);
            if stores == Stores::Claimed {
                for line in 0..N * size_of::<V>() / LINE {
                    V::claim(target.wrapping_add(CLAIM_AHEAD + line * LINE));
                }
            }
            if stores == Stores::Streaming && gap_to_line(target) == 0 {
                for index in 0..N {
                    results[index].stream(target.cast::<V>().add(index));
                }
            } else {
                for index in 0..N {
                    let result = (&raw const results[index]).cast();
                    ptr::copy_nonoverlapping(result, target.add(index * width), width);
                }
            }
        }
    }
}

/// Reads `width` bytes as accumulators. The elements past them come from zeros.
///
/// # Safety
///
/// The bytes are readable and fit in a `V`, whose instruction set the CPU has.
#[inline(always)]
unsafe fn load<V: Vector, F: Format>(source: *const u8, width: usize) -> [V; 2] {
    let mut elements = V::zero();
    // SAFETY: The caller vouches for the bytes and the CPU, and any bits are a valid vector.
    unsafe {
        ptr::copy_nonoverlapping(source, (&raw mut elements).cast(), width);
        F::widen(elements)
    }
}
