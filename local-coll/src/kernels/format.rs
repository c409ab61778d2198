//! How a vector of elements becomes accumulators, and back.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::vector::Vector;

pub(super) trait Format {
    /// The accumulator of one element.
    type Scalar: Pod;

    /// The vectors of accumulators for each vector of elements: 1 or 2. With 1, the second vector
    /// of each pair is ignored.
    const PARTS: usize;

    const ELEMENT_BYTES: usize = size_of::<Self::Scalar>() / Self::PARTS;

    /// # Safety
    ///
    /// The CPU has the instruction set of `V`.
    unsafe fn widen<V: Vector>(elements: V) -> [V; 2];

    /// # Safety
    ///
    /// The CPU has the instruction set of `V`.
    unsafe fn narrow<V: Vector>(parts: [V; 2]) -> V;
}

/// Elements that are their own accumulators.
pub(super) struct Plain<L>(PhantomData<L>);

impl<L: Pod> Format for Plain<L> {
    type Scalar = L;
    const PARTS: usize = 1;

    #[inline(always)]
    unsafe fn widen<V: Vector>(elements: V) -> [V; 2] {
        [elements, V::zero()]
    }

    #[inline(always)]
    unsafe fn narrow<V: Vector>([elements, _]: [V; 2]) -> V {
        elements
    }
}

pub(super) struct F16;

impl Format for F16 {
    type Scalar = f32;
    const PARTS: usize = 2;

    #[inline(always)]
    unsafe fn widen<V: Vector>(elements: V) -> [V; 2] {
        // SAFETY: The contracts are the same.
        unsafe { elements.widen_f16() }
    }

    #[inline(always)]
    unsafe fn narrow<V: Vector>(parts: [V; 2]) -> V {
        // SAFETY: The contracts are the same.
        unsafe { V::narrow_f16(parts) }
    }
}

/// Split into even and odd elements, which takes no shuffle.
pub(super) struct Bf16;

impl Format for Bf16 {
    type Scalar = f32;
    const PARTS: usize = 2;

    #[inline(always)]
    unsafe fn widen<V: Vector>(elements: V) -> [V; 2] {
        [elements.map(|pair: u32| pair << 16), elements.map(|pair: u32| pair & 0xffff_0000)]
    }

    #[inline(always)]
    unsafe fn narrow<V: Vector>([low, high]: [V; 2]) -> V {
        // To nearest even. The only NaN that gets here is the canonical one, which doesn't carry.
        let round = |bits: u32| bits.wrapping_add(0x7fff + ((bits >> 16) & 1));
        low.zip(high, |low, high| (round(low) >> 16) | (round(high) & 0xffff_0000))
    }
}

/// Integers half as wide as `L`, which holds the sum of 256 of them. Split like [`Bf16`].
pub(super) struct HalfOf<L>(PhantomData<L>);

macro_rules! half_of {
    ($($scalar:ty),*) => {$(
        impl Format for HalfOf<$scalar> {
            type Scalar = $scalar;
            const PARTS: usize = 2;

            #[inline(always)]
            unsafe fn widen<V: Vector>(elements: V) -> [V; 2] {
                const HALF: u32 = <$scalar>::BITS / 2;
                [
                    elements.map(|pair: $scalar| (pair << HALF) >> HALF),
                    elements.map(|pair: $scalar| pair >> HALF),
                ]
            }

            #[inline(always)]
            unsafe fn narrow<V: Vector>([low, high]: [V; 2]) -> V {
                const HALF: u32 = <$scalar>::BITS / 2;
                low.zip(high, |low: $scalar, high| (low & ((1 << HALF) - 1)) | (high << HALF))
            }
        }
    )*};
}

half_of!(u16, u32, u64, u128, i16, i32, i64, i128);
