//! The loops compiled for AVX2 and AVX-512, and the few steps that need their intrinsics.

use std::{
    arch::{asm, x86_64::*},
    ptr,
};

use super::{LINE, Stores, fold, format::Format, gap_to_line, operator::Operator, vector::Vector};

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;

pub(super) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

pub(super) fn has_avx512() -> bool {
    has_avx2()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

/// [`fold::edge`] for both instruction sets, as less than a line gains nothing from wider vectors.
///
/// # Safety
///
/// As for that function.
#[target_feature(enable = "avx2,f16c")]
pub(super) unsafe fn edge<F: Format, O: Operator<F::Scalar>>(
    sources: &[*const u8],
    targets: &[*mut u8],
    start: usize,
    end: usize,
) {
    // SAFETY: The contracts are the same.
    unsafe { fold::edge::<__m128i, F, O>(sources, targets, start, end) };
}

macro_rules! instruction_set {
    ($features:literal, $vector:ty, $lines:ident, $copy:ident) => {
        /// # Safety
        ///
        /// As for [`fold::lines`], but the fence is included.
        #[target_feature(enable = $features)]
        pub(super) unsafe fn $lines<F: Format, O: Operator<F::Scalar>>(
            sources: &[*const u8],
            targets: &[*mut u8],
            start: usize,
            end: usize,
            stores: Stores,
        ) {
            // SAFETY: The contracts are the same, and the fence follows.
            unsafe { fold::lines::<$vector, F, O>(sources, targets, start, end, stores) };
            if stores == Stores::Streaming {
                _mm_sfence();
            }
        }

        /// Copies with streaming stores.
        ///
        /// # Safety
        ///
        /// As for [`ptr::copy_nonoverlapping`], and the CPU has the instruction set.
        #[target_feature(enable = $features)]
        pub(super) unsafe fn $copy(source: *const u8, target: *mut u8, bytes: usize) {
            let start = gap_to_line(target).min(bytes);
            let end = bytes - (bytes - start) % LINE;
            // SAFETY: The three ranges make up `0..bytes`, the middle one is whole lines of the
            // target, and the fence follows.
            unsafe {
                ptr::copy_nonoverlapping(source, target, start);
                for line in 0..(end - start) / LINE {
                    let from = source.add(start + line * LINE).cast::<$vector>();
                    let to = target.add(start + line * LINE).cast::<$vector>();
                    for index in 0..LINE / size_of::<$vector>() {
                        from.add(index).read_unaligned().stream(to.add(index));
                    }
                }
                ptr::copy_nonoverlapping(source.add(end), target.add(end), bytes - end);
            }
            _mm_sfence();
        }
    };
}

instruction_set!("avx2,f16c", __m256i, lines_avx2, copy_avx2);
instruction_set!("avx512f,avx512bw,avx512dq,avx512vl", __m512i, lines_avx512, copy_avx512);

macro_rules! in_assembly {
    ($feature:literal, $class:ident) => {
        #[inline(always)]
        fn claim(line: *mut u8) {
            // SAFETY: A prefetch never faults, and every CPU with AVX2 knows this one.
            unsafe { asm!("prefetchw [{}]", in(reg) line, options(readonly, nostack, preserves_flags)) };
        }


        #[inline]
        #[target_feature(enable = $feature)]
        unsafe fn keep_whole(mut self) -> Self {
            // SAFETY: There is no instruction.
            unsafe { asm!("/* {} */", inout($class) self, options(pure, nomem, nostack)) };
            self
        }
    };
}

// SAFETY: It is 16 plain bytes, aligned to its size.
unsafe impl Vector for __m128i {
    in_assembly!("avx2", xmm_reg);

    #[inline(always)]
    unsafe fn widen_f16(self) -> [Self; 2] {
        // SAFETY: The caller vouches for the CPU.
        unsafe {
            let second = _mm_unpackhi_epi64(self, self);
            [_mm_castps_si128(_mm_cvtph_ps(self)), _mm_castps_si128(_mm_cvtph_ps(second))]
        }
    }

    #[inline(always)]
    unsafe fn narrow_f16([first, second]: [Self; 2]) -> Self {
        // SAFETY: The caller vouches for the CPU.
        unsafe {
            let first = _mm_cvtps_ph::<NEAREST>(_mm_castsi128_ps(first));
            let second = _mm_cvtps_ph::<NEAREST>(_mm_castsi128_ps(second));
            _mm_unpacklo_epi64(first, second)
        }
    }
}

// SAFETY: It is 32 plain bytes, aligned to its size.
unsafe impl Vector for __m256i {
    in_assembly!("avx2", ymm_reg);

    #[inline(always)]
    unsafe fn widen_f16(self) -> [Self; 2] {
        // SAFETY: The caller vouches for the CPU.
        unsafe {
            let first = _mm256_cvtph_ps(_mm256_castsi256_si128(self));
            let second = _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(self));
            [_mm256_castps_si256(first), _mm256_castps_si256(second)]
        }
    }

    #[inline(always)]
    unsafe fn narrow_f16([first, second]: [Self; 2]) -> Self {
        // SAFETY: The caller vouches for the CPU.
        unsafe {
            let first = _mm256_cvtps_ph::<NEAREST>(_mm256_castsi256_ps(first));
            let second = _mm256_cvtps_ph::<NEAREST>(_mm256_castsi256_ps(second));
            _mm256_inserti128_si256::<1>(_mm256_castsi128_si256(first), second)
        }
    }

    #[inline(always)]
    unsafe fn stream(self, target: *mut Self) {
        // SAFETY: The contracts are the same.
        unsafe { _mm256_stream_si256(target, self) };
    }
}

// SAFETY: It is 64 plain bytes, aligned to its size.
unsafe impl Vector for __m512i {
    in_assembly!("avx512f", zmm_reg);

    #[inline(always)]
    unsafe fn widen_f16(self) -> [Self; 2] {
        // SAFETY: The caller vouches for the CPU.
        unsafe {
            let first = _mm512_cvtph_ps(_mm512_castsi512_si256(self));
            let second = _mm512_cvtph_ps(_mm512_extracti64x4_epi64::<1>(self));
            [_mm512_castps_si512(first), _mm512_castps_si512(second)]
        }
    }

    #[inline(always)]
    unsafe fn narrow_f16([first, second]: [Self; 2]) -> Self {
        // SAFETY: The caller vouches for the CPU.
        unsafe {
            let first = _mm512_cvtps_ph::<NEAREST>(_mm512_castsi512_ps(first));
            let second = _mm512_cvtps_ph::<NEAREST>(_mm512_castsi512_ps(second));
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(first), second)
        }
    }

    #[inline(always)]
    unsafe fn stream(self, target: *mut Self) {
        // SAFETY: The contracts are the same.
        unsafe { _mm512_stream_si512(target, self) };
    }
}
