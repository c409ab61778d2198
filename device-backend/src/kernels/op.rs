//! The operations of a reduction.

use std::fmt;

/// How a reduction combines the ranks' values.
///
/// Values are combined in rank order, so the result has the same bits on every rank, at every
/// message size, on every instruction set and on every device.
///
/// Floats round to nearest even and keep subnormals, on x86-64 even if the calling thread has
/// asked for something else. `f16` and `bf16` accumulate in `f32` and round once, at the end. A NaN
/// among the values makes the result NaN, and every NaN result is the type's positive quiet NaN
/// with no payload, even in a group of one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// The sum. Integers wrap. A float sum is `-0.0` only if every value is.
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The least value. Unlike [`f32::min`] it propagates NaN, and `-0.0` is less than `0.0`.
    Min,
    /// The greatest value. Unlike [`f32::max`] it propagates NaN, and `0.0` is greater than `-0.0`.
    Max,
    /// The sum divided by the number of ranks.
    ///
    /// For integers it is the exact mean rounded toward zero, which never overflows. For floats it
    /// is infinite if the accumulated sum is.
    Average,
    /// The bitwise and. Integers only.
    BitAnd,
    /// The bitwise or. Integers only.
    BitOr,
    /// The bitwise exclusive or. Integers only.
    BitXor,
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::Average => "average",
            Self::BitAnd => "bitwise and",
            Self::BitOr => "bitwise or",
            Self::BitXor => "bitwise xor",
        })
    }
}
