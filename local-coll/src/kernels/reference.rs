//! What the kernels must compute, one element at a time, sharing no code or trick with them.

use std::sync::LazyLock;

use device_backend::DType::{self, BF16, F16, F32, F64, I8, I16, I32, I64};

use crate::kernels::element::Op;

/// The bits of the result, from the bits of each source's element.
pub(super) fn reduce(dtype: DType, op: Op, values: &[u64]) -> u64 {
    match mantissa_bits(dtype) {
        Some(_) => float(dtype, op, values),
        None => integer(dtype, op, values),
    }
}

/// `None` for integers.
pub(super) fn mantissa_bits(dtype: DType) -> Option<usize> {
    match dtype {
        F16 => Some(10),
        BF16 => Some(7),
        F32 => Some(23),
        F64 => Some(52),
        _ => None,
    }
}

/// Every bit of an element.
pub(super) fn mask(dtype: DType) -> u64 {
    u64::MAX >> (64 - dtype.bits())
}

fn integer(dtype: DType, op: Op, values: &[u64]) -> u64 {
    let negative = |bits| matches!(dtype, I8 | I16 | I32 | I64) && bits > mask(dtype) / 2;
    let numbers =
        values.iter().map(|&bits| i128::from(bits) - (i128::from(negative(bits)) << dtype.bits()));
    let result = match op {
        Op::Sum => Some(numbers.sum()),
        Op::Product => numbers.reduce(i128::wrapping_mul),
        Op::Min => numbers.min(),
        Op::Max => numbers.max(),
        Op::Average => Some(numbers.sum::<i128>() / values.len() as i128),
        Op::BitAnd => numbers.reduce(|a, b| a & b),
        Op::BitOr => numbers.reduce(|a, b| a | b),
        Op::BitXor => numbers.reduce(|a, b| a ^ b),
        _ => None,
    };
    u64::try_from(result.unwrap() & i128::from(mask(dtype))).unwrap()
}

#[expect(clippy::cast_possible_truncation, reason = "the casts are the rounding")]
fn float(dtype: DType, op: Op, values: &[u64]) -> u64 {
    // With over twice the digits, a step in `f64` that is then rounded equals a step in `f32`.
    let round = |exact: f64| if dtype == F64 { exact } else { f64::from(exact as f32) };
    let numbers = values.iter().map(|&bits| match dtype {
        F64 => f64::from_bits(bits),
        F32 => f32::from_bits(bits as u32).into(),
        _ => decode_half(dtype, bits as usize),
    });
    let mut result = match op {
        _ if numbers.clone().any(f64::is_nan) => Some(f64::NAN),
        Op::Sum | Op::Average => numbers.reduce(|a, b| round(a + b)),
        Op::Product => numbers.reduce(|a, b| round(a * b)),
        Op::Min => numbers.min_by(f64::total_cmp),
        Op::Max => numbers.max_by(f64::total_cmp),
        _ => None,
    }
    .unwrap();
    if op == Op::Average {
        result = round(result / values.len() as f64);
    }
    match (dtype, result.is_nan()) {
        (F16, true) => 0x7e00,
        (BF16, true) => 0x7fc0,
        (F32, true) => 0x7fc0_0000,
        (_, true) => 0x7ff8_0000_0000_0000,
        (F64, false) => result.to_bits(),
        (F32, false) => (result as f32).to_bits().into(),
        (_, false) => encode_half(dtype, result),
    }
}

/// The value of each positive pattern in order. Infinity comes last, as the next power of two.
fn magnitudes(dtype: DType) -> &'static [f64] {
    static TABLES: LazyLock<[Vec<f64>; 2]> = LazyLock::new(|| {
        [(10, 15), (7, 127)].map(|(mantissa, bias): (i32, i32)| {
            let value = |bits: i32| {
                let exponent = (bits >> mantissa).max(1);
                let digits = bits - ((exponent - 1) << mantissa);
                f64::from(digits) * 2_f64.powi(exponent - bias - mantissa)
            };
            (0..=(2 * bias + 1) << mantissa).map(value).collect()
        })
    });
    &TABLES[usize::from(dtype == BF16)]
}

fn decode_half(dtype: DType, bits: usize) -> f64 {
    let magnitude = match magnitudes(dtype).get(bits & 0x7fff..) {
        Some([_]) => f64::INFINITY,
        Some([finite, ..]) => *finite,
        _ => f64::NAN,
    };
    if bits < 0x8000 { magnitude } else { -magnitude }
}

fn encode_half(dtype: DType, value: f64) -> u64 {
    let table = magnitudes(dtype);
    let above = table.partition_point(|&entry| entry < value.abs()).clamp(1, table.len() - 1);
    let middle = table[above - 1].midpoint(table[above]);
    let up = value.abs() > middle || (value.abs() == middle && above % 2 == 0);
    (above - usize::from(!up)) as u64 | (u64::from(value.is_sign_negative()) << 15)
}
