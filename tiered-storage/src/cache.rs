//! A hint to the CPU's cache.

/// Starts to fetch the first `len` bytes of `value`, where the CPU has a way to ask.
#[inline(always)]
pub(crate) fn prefetch<T>(value: &T, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..len).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every such CPU has the instruction, which never faults.
        unsafe {
            _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(value).cast::<i8>().wrapping_add(offset))
        };
    }
    let _ = (value, len);
}
