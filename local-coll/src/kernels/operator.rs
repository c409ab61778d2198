//! The arithmetic of each operation, for one element, written without branches so that it vectorises.

pub(super) trait Operator<L> {
    /// Whether the thread's float settings can affect it.
    const USES_FLOATS: bool;

    fn combine(so_far: L, next: L) -> L;

    /// Turns the fold of that many sources into the result.
    #[inline(always)]
    fn finish(folded: L, _sources: u16) -> L {
        folded
    }
}

pub(super) struct Sum;
pub(super) struct Product;
pub(super) struct Min;
pub(super) struct Max;
pub(super) struct Average;
pub(super) struct BitAnd;
pub(super) struct BitOr;
pub(super) struct BitXor;

/// Implements an operator for each of the scalar types, which its closures know as `L`.
macro_rules! operator {
    ($name:ident for $($scalar:ty),+; $items:tt) => {$(
        const _: () = {
            type L = $scalar;
            operator!(@implement $name $items);
        };
    )+};
    (@implement $name:ident {
        floats: $floats:literal,
        combine: |$a:ident, $b:ident| $combine:expr,
        $(finish: |$folded:ident, $sources:pat_param| $finish:expr,)?
    }) => {
        impl Operator<L> for $name {
            const USES_FLOATS: bool = $floats;

            #[inline(always)]
            fn combine($a: L, $b: L) -> L {
                $combine
            }

            $(#[inline(always)]
            fn finish($folded: L, $sources: u16) -> L {
                $finish
            })?
        }
    };
}

trait Float {
    /// Replaces any NaN by the positive quiet one with no payload.
    fn canonical(self) -> Self;

    /// The minimum that propagates NaN and puts `-0.0` first.
    fn least(self, other: Self) -> Self;

    /// The maximum that propagates NaN and puts `0.0` last.
    fn greatest(self, other: Self) -> Self;
}

macro_rules! float {
    ($float:ty, $nan:literal) => {
        impl Float for $float {
            #[inline(always)]
            fn canonical(self) -> Self {
                Self::from_bits(if self.is_nan() { $nan } else { self.to_bits() })
            }

            #[inline(always)]
            fn least(self, other: Self) -> Self {
                // The two differ only for a pair of zeros or with a NaN, and then they are the two
                // inputs. Joining their bits keeps a zero's minus sign, and keeps a NaN a NaN.
                let one = if self < other { self } else { other };
                let two = if other < self { other } else { self };
                Self::from_bits(one.to_bits() | two.to_bits())
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                // Keeping only the common bits drops a zero's minus sign, but could undo a NaN.
                let one = if self > other { self } else { other };
                let two = if other > self { other } else { self };
                let common = one.to_bits() & two.to_bits();
                Self::from_bits(if self.is_nan() | other.is_nan() { !0 } else { common })
            }
        }
    };
}

float!(f32, 0x7fc0_0000);
float!(f64, 0x7ff8_0000_0000_0000);

operator!(Sum for f32, f64; {
    floats: true,
    combine: |a, b| a + b,
    finish: |sum, _| sum.canonical(),
});
operator!(Product for f32, f64; {
    floats: true,
    combine: |a, b| a * b,
    finish: |product, _| product.canonical(),
});
operator!(Min for f32, f64; {
    floats: true,
    combine: |a, b| a.least(b),
    finish: |least, _| least.canonical(),
});
operator!(Max for f32, f64; {
    floats: true,
    combine: |a, b| a.greatest(b),
    finish: |greatest, _| greatest.canonical(),
});
operator!(Average for f32, f64; {
    floats: true,
    combine: |a, b| a + b,
    finish: |sum, sources| (sum / L::from(sources)).canonical(),
});

operator!(Sum for u8, u16, u32, u64; { floats: false, combine: |a, b| a.wrapping_add(b), });
operator!(Product for u8, u16, u32, u64; { floats: false, combine: |a, b| a.wrapping_mul(b), });
operator!(Min for u8, u16, u32, u64, i8, i16, i32, i64; {
    floats: false,
    combine: |a, b| if a < b { a } else { b },
});
operator!(Max for u8, u16, u32, u64, i8, i16, i32, i64; {
    floats: false,
    combine: |a, b| if a > b { a } else { b },
});
operator!(BitAnd for u8; { floats: false, combine: |a, b| a & b, });
operator!(BitOr for u8; { floats: false, combine: |a, b| a | b, });
operator!(BitXor for u8; { floats: false, combine: |a, b| a ^ b, });

// Vectors divide only floats. That is exact here: the float has 8 bits more than an element, so it
// holds the sum, and a quotient at least 1/256 short of a whole number can't round up to it.
operator!(Average for u16, i16, u32, i32; {
    floats: true,
    combine: |a, b| a.wrapping_add(b),
    // SAFETY: There is at least one source, so the mean is finite and no larger than the sum.
    finish: |sum, sources| unsafe { (sum as f32 / f32::from(sources)).to_int_unchecked() },
});
operator!(Average for u64, i64; {
    floats: true,
    combine: |a, b| a.wrapping_add(b),
    // SAFETY: There is at least one source, so the mean is finite and no larger than the sum.
    finish: |sum, sources| unsafe { (sum as f64 / f64::from(sources)).to_int_unchecked() },
});
operator!(Average for u128, i128; {
    floats: false,
    combine: |a, b| a.wrapping_add(b),
    finish: |sum, sources| sum / L::from(sources),
});
