//! What can be reduced, and how.

use device_backend::DType;
pub use device_backend::Op;

/// In declaration order, so `OPS[op as usize] == op`.
pub(crate) const OPS: [Op; 8] =
    [Op::Sum, Op::Product, Op::Min, Op::Max, Op::Average, Op::BitAnd, Op::BitOr, Op::BitXor];

/// A type that can be reduced: [`half::f16`], [`half::bf16`], `f32`, `f64`, and the integers of up
/// to 64 bits.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The element type that ranks compare in a call. `usize` and `isize` count as the integers of
    /// their width.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(half::f16 => F16, half::bf16 => BF16, f32 => F32, f64 => F64);
elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64);
elements!(i8 => I8, i16 => I16, i32 => I32, i64 => I64);
#[cfg(target_pointer_width = "32")]
elements!(usize => U32, isize => I32);
#[cfg(target_pointer_width = "64")]
elements!(usize => U64, isize => I64);
