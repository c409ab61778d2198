//! Which format and operator serve each type and operation.

use device_backend::DType;

#[cfg(target_arch = "x86_64")]
use super::x86;
use super::{
    Stores, fold,
    format::{Bf16, F16, Format, HalfOf, Plain},
    isa::Isa,
    operator::{Average, BitAnd, BitOr, BitXor, Max, Min, Operator, Product, Sum},
    vector::Portable,
};
use crate::kernels::element::Op;

/// The compiled loops of one kernel.
pub(super) struct Routines {
    /// An instance of [`fold::edge`].
    pub(super) edge: unsafe fn(&[*const u8], &[*mut u8], usize, usize),
    /// An instance of [`fold::lines`], with the fence that it needs.
    pub(super) lines: unsafe fn(&[*const u8], &[*mut u8], usize, usize, Stores),
    pub(super) element_bytes: usize,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub(super) uses_floats: bool,
}

/// One kernel for each instruction set, in the order of [`Isa::ALL`].
type Variants = &'static [Routines; Isa::ALL.len()];

#[inline]
pub(super) fn find(isa: Isa, dtype: DType, op: Op) -> Option<&'static Routines> {
    let variants = match dtype {
        DType::F16 => float::<F16>(op)?,
        DType::BF16 => float::<Bf16>(op)?,
        DType::F32 => float::<Plain<f32>>(op)?,
        DType::F64 => float::<Plain<f64>>(op)?,
        DType::U8 => integer::<Plain<u8>, Plain<u8>, HalfOf<u16>>(op)?,
        DType::U16 => integer::<Plain<u16>, Plain<u16>, HalfOf<u32>>(op)?,
        DType::U32 => integer::<Plain<u32>, Plain<u32>, HalfOf<u64>>(op)?,
        DType::U64 => integer::<Plain<u64>, Plain<u64>, HalfOf<u128>>(op)?,
        DType::I8 => integer::<Plain<i8>, Plain<u8>, HalfOf<i16>>(op)?,
        DType::I16 => integer::<Plain<i16>, Plain<u16>, HalfOf<i32>>(op)?,
        DType::I32 => integer::<Plain<i32>, Plain<u32>, HalfOf<i64>>(op)?,
        DType::I64 => integer::<Plain<i64>, Plain<u64>, HalfOf<i128>>(op)?,
        _ => return None,
    };
    Some(&variants[isa as usize])
}

fn float<F: Format>(op: Op) -> Option<Variants>
where
    Sum: Operator<F::Scalar>,
    Product: Operator<F::Scalar>,
    Min: Operator<F::Scalar>,
    Max: Operator<F::Scalar>,
    Average: Operator<F::Scalar>,
{
    match op {
        Op::Sum => Some(variants::<F, Sum>()),
        Op::Product => Some(variants::<F, Product>()),
        Op::Min => Some(variants::<F, Min>()),
        Op::Max => Some(variants::<F, Max>()),
        Op::Average => Some(variants::<F, Average>()),
        _ => None,
    }
}

/// Wrapping arithmetic ignores the sign, and bitwise operations the width too, so types share them.
fn integer<F: Format, Unsigned: Format, Wide: Format>(op: Op) -> Option<Variants>
where
    Sum: Operator<Unsigned::Scalar>,
    Product: Operator<Unsigned::Scalar>,
    Min: Operator<F::Scalar>,
    Max: Operator<F::Scalar>,
    Average: Operator<Wide::Scalar>,
{
    Some(match op {
        Op::Sum => variants::<Unsigned, Sum>(),
        Op::Product => variants::<Unsigned, Product>(),
        Op::Min => variants::<F, Min>(),
        Op::Max => variants::<F, Max>(),
        Op::Average => variants::<Wide, Average>(),
        Op::BitAnd => variants::<Plain<u8>, BitAnd>(),
        Op::BitOr => variants::<Plain<u8>, BitOr>(),
        Op::BitXor => variants::<Plain<u8>, BitXor>(),
        _ => return None,
    })
}

fn variants<F: Format, O: Operator<F::Scalar>>() -> Variants {
    &const {
        let portable = Routines {
            edge: fold::edge::<Portable, F, O>,
            lines: fold::lines::<Portable, F, O>,
            element_bytes: F::ELEMENT_BYTES,
            uses_floats: O::USES_FLOATS,
        };
        [
            Routines { ..portable },
            #[cfg(target_arch = "x86_64")]
            Routines { edge: x86::edge::<F, O>, lines: x86::lines_avx2::<F, O>, ..portable },
            #[cfg(target_arch = "x86_64")]
            Routines { edge: x86::edge::<F, O>, lines: x86::lines_avx512::<F, O>, ..portable },
        ]
    }
}
