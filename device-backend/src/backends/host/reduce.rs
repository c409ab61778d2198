//! The host's reduce kernel. It works on a few KiB at a time, in loops that the compiler vectorises.

use half::{bf16, f16};

use crate::{DType, DevicePtr, Op, Reduction};

const RUN: usize = 512;

/// # Safety
///
/// The reduction must have been checked, and its arrays be host memory that nothing else writes.
#[expect(clippy::cast_possible_truncation, reason = "a mean fits its type, and 256 any float")]
#[expect(clippy::cast_sign_loss, reason = "a mean of unsigned values isn't negative")]
pub(super) unsafe fn reduce(reduction: Reduction<'_>) {
    let Reduction { dtype, op, sources, .. } = reduction;
    let n = sources.len() as u16;
    macro_rules! fold {
        ($widen:expr, $combine:expr, $finish:expr) => {
            // SAFETY: the caller's promise, and each use below is for the type that `dtype` names.
            unsafe { fold(reduction, $widen, $combine, $finish) }
        };
    }
    macro_rules! integer {
        ($type:ty, $wide:ty) => {{
            let same = |value: $type| value;
            match op {
                Op::Sum => fold!(same, <$type>::wrapping_add, same),
                Op::Product => fold!(same, <$type>::wrapping_mul, same),
                Op::Min => fold!(same, <$type>::min, same),
                Op::Max => fold!(same, <$type>::max, same),
                Op::BitAnd => fold!(same, |a, b| a & b, same),
                Op::BitOr => fold!(same, |a, b| a | b, same),
                Op::BitXor => fold!(same, |a, b| a ^ b, same),
                Op::Average => {
                    fold!(<$wide>::from, |a, b| a + b, |sum| (sum / <$wide>::from(n)) as $type)
                }
            }
        }};
    }
    macro_rules! float {
        ($type:ty, $wide:ty, $narrow:expr, $nan:literal) => {{
            let widen = <$wide as From<$type>>::from;
            let finish = |value: $wide| match value.is_nan() {
                true => <$type>::from_bits($nan),
                false => $narrow(value),
            };
            let pick = |a: $wide, b: $wide, order| {
                if a.is_nan() || (!b.is_nan() && a.total_cmp(&b) == order) { a } else { b }
            };
            match op {
                Op::Sum => fold!(widen, |a, b| a + b, finish),
                Op::Product => fold!(widen, |a, b| a * b, finish),
                Op::Min => fold!(widen, |a, b| pick(a, b, std::cmp::Ordering::Less), finish),
                Op::Max => fold!(widen, |a, b| pick(a, b, std::cmp::Ordering::Greater), finish),
                Op::Average => fold!(widen, |a, b| a + b, |sum| finish(sum / <$wide>::from(n))),
                Op::BitAnd | Op::BitOr | Op::BitXor => unreachable!("floats were refused"),
            }
        }};
    }
    match dtype {
        DType::U8 => integer!(u8, i32),
        DType::U16 => integer!(u16, i32),
        DType::U32 => integer!(u32, i64),
        DType::U64 => integer!(u64, i128),
        DType::I8 => integer!(i8, i32),
        DType::I16 => integer!(i16, i32),
        DType::I32 => integer!(i32, i64),
        DType::I64 => integer!(i64, i128),
        DType::F16 => float!(f16, f32, f16::from_f32, 0x7e00),
        DType::BF16 => float!(bf16, f32, bf16::from_f32, 0x7fc0),
        DType::F32 => float!(f32, f32, f32::from, 0x7fc0_0000),
        DType::F64 => float!(f64, f64, f64::from, 0x7ff8_0000_0000_0000),
        _ => unreachable!("other types were refused"),
    }
}

/// # Safety
///
/// As for [`reduce`], and the elements must be of type `T`.
unsafe fn fold<T: Copy, A: Copy + Default>(
    Reduction { dst, sources, count, .. }: Reduction<'_>,
    widen: impl Fn(T) -> A,
    combine: impl Fn(A, A) -> A,
    finish: impl Fn(A) -> T,
) {
    let mut held = [A::default(); RUN];
    for start in (0..count).step_by(RUN) {
        let held = &mut held[..RUN.min(count - start)];
        let element = |array: DevicePtr, at| array.as_ptr().cast::<T>().wrapping_add(start + at);
        // SAFETY: the elements lie in the arrays, and are aligned.
        let load = |array, at| widen(unsafe { element(array, at).read() });
        for (at, value) in held.iter_mut().enumerate() {
            *value = load(sources[0], at);
        }
        for &source in &sources[1..] {
            for (at, value) in held.iter_mut().enumerate() {
                *value = combine(*value, load(source, at));
            }
        }
        for (at, &value) in held.iter().enumerate() {
            // SAFETY: as above. If this is a source too, the run has been read.
            unsafe { element(dst, at).write(finish(value)) }
        }
    }
}

/// A thread inherits its parent's float settings, which may flush subnormals or round another way.
pub(super) fn reset_float_settings() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the instruction reads four bytes, and these are the settings that Rust assumes.
    unsafe {
        std::arch::asm!("ldmxcsr [{}]", in(reg) &0x1f80_u32, options(nostack));
    }
}
