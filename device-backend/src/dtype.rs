//! The element types that tensors carry.

use std::fmt;

macro_rules! dtypes {
    ($($variant:ident $bits:literal $name:literal $doc:literal,)*) => {
        /// The type of a tensor's elements.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = $doc] $variant,)*
        }

        impl DType {
            /// The width of one element. Some types pack several into a byte.
            pub const fn bits(self) -> usize {
                match self {
                    $(Self::$variant => $bits,)*
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }
    };
}

dtypes! {
    Bool 8 "bool" "A byte that is 0 or 1.",
    U8 8 "u8" "An unsigned 8-bit integer.",
    U16 16 "u16" "An unsigned 16-bit integer.",
    U32 32 "u32" "An unsigned 32-bit integer.",
    U64 64 "u64" "An unsigned 64-bit integer.",
    I8 8 "i8" "A signed 8-bit integer.",
    I16 16 "i16" "A signed 16-bit integer.",
    I32 32 "i32" "A signed 32-bit integer.",
    I64 64 "i64" "A signed 64-bit integer.",
    F4 4 "f4" "A 4-bit float with 2 exponent bits and 1 mantissa bit.",
    F6E2M3 6 "f6e2m3" "A 6-bit float with 2 exponent and 3 mantissa bits.",
    F6E3M2 6 "f6e3m2" "A 6-bit float with 3 exponent and 2 mantissa bits.",
    F8E4M3 8 "f8e4m3" "An 8-bit float with 4 exponent and 3 mantissa bits.",
    F8E4M3Fnuz 8 "f8e4m3fnuz" "`F8E4M3` with no infinity and no negative zero.",
    F8E5M2 8 "f8e5m2" "An 8-bit float with 5 exponent and 2 mantissa bits.",
    F8E5M2Fnuz 8 "f8e5m2fnuz" "`F8E5M2` with no infinity and no negative zero.",
    F8E8M0 8 "f8e8m0" "An 8-bit power of two, used as a block's scale.",
    F16 16 "f16" "An IEEE 754 half-precision float.",
    BF16 16 "bf16" "A 16-bit float with the exponent range of `F32`.",
    F32 32 "f32" "An IEEE 754 single-precision float.",
    F64 64 "f64" "An IEEE 754 double-precision float.",
    C64 64 "c64" "A complex number made of two `F32`.",
    C128 128 "c128" "A complex number made of two `F64`.",
}
