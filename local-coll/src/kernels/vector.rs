//! A register's worth of bytes, and scalar functions applied to its elements.

use std::{mem, ptr};

use bytemuck::Pod;
use half::f16;

/// The contents of a vector register.
///
/// # Safety
///
/// Any bits are a valid value, and the size and alignment are multiples of 16.
pub(super) unsafe trait Vector: Copy {
    /// Converts the first and the second half of the `f16` elements to `f32`.
    ///
    /// # Safety
    ///
    /// The CPU has the vector's instruction set.
    unsafe fn widen_f16(self) -> [Self; 2];

    /// The inverse of [`Self::widen_f16`], rounding to nearest even.
    ///
    /// # Safety
    ///
    /// The CPU has the vector's instruction set.
    unsafe fn narrow_f16(halves: [Self; 2]) -> Self;

    /// Stores past the cache, if the vector has a way to.
    ///
    /// # Safety
    ///
    /// The CPU has the vector's instruction set, `target` is aligned and writable, and a store
    /// fence comes before anything else touches it.
    #[inline(always)]
    unsafe fn stream(self, target: *mut Self) {
        // SAFETY: `target` is aligned and writable.
        unsafe { target.write(self) };
    }

    /// Starts to fetch a line for writing, if there is a way to.
    #[inline(always)]
    fn claim(_line: *mut u8) {}

    /// Holds the value in one register, at no cost. Otherwise the compiler may follow single elements
    /// from one step to the next, and fail to put them together again.
    ///
    /// # Safety
    ///
    /// The CPU has the vector's instruction set.
    #[inline(always)]
    unsafe fn keep_whole(self) -> Self {
        self
    }

    #[inline(always)]
    fn zero() -> Self {
        // SAFETY: Any bits are valid.
        unsafe { mem::zeroed() }
    }

    /// Combines two vectors element by element. The compiler turns the loop into vector instructions.
    #[inline(always)]
    fn zip<L: Pod>(mut self, other: Self, combine: impl Fn(L, L) -> L) -> Self {
        const { assert!(align_of::<L>() <= align_of::<Self>()) };
        let ours = ptr::from_mut(&mut self).cast::<L>();
        let theirs = ptr::from_ref(&other).cast::<L>();
        for scalar in 0..size_of::<Self>() / size_of::<L>() {
            // SAFETY: The element is aligned and lies within both locals, and any bits are valid for
            // both types.
            unsafe { *ours.add(scalar) = combine(*ours.add(scalar), *theirs.add(scalar)) };
        }
        self
    }

    #[inline(always)]
    fn map<L: Pod>(self, change: impl Fn(L) -> L) -> Self {
        self.zip(self, |scalar, _| change(scalar))
    }
}

/// Sixteen bytes, which most CPUs can hold in a register.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub(super) struct Portable([u8; 16]);

// SAFETY: It is sixteen plain bytes, aligned to sixteen.
unsafe impl Vector for Portable {
    #[inline]
    unsafe fn widen_f16(self) -> [Self; 2] {
        let scalars: [f16; 8] = bytemuck::cast(self.0);
        bytemuck::cast::<_, [[u8; 16]; 2]>(scalars.map(f16::to_f32)).map(Self)
    }

    #[inline]
    unsafe fn narrow_f16([first, second]: [Self; 2]) -> Self {
        let scalars: [f32; 8] = bytemuck::cast([first.0, second.0]);
        Self(bytemuck::cast(scalars.map(f16::from_f32)))
    }
}
