//! Hints to the CPU's caches.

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

/// Doubles a table's capacity, on huge pages once it is large: walking it at random otherwise
/// spends more time on page tables than on its contents.
pub(crate) fn grow<T>(table: &mut Vec<T>) {
    const HUGE_PAGE: usize = 2 << 20;
    let mut larger = Vec::<T>::with_capacity((2 * table.capacity()).max(16));
    let start = larger.as_mut_ptr().cast::<u8>();
    let skip = start.addr().wrapping_neg() % HUGE_PAGE;
    let len = (larger.capacity() * size_of::<T>()).saturating_sub(skip) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the range lies in the allocation, and this advice changes no contents.
        unsafe { libc::madvise(start.add(skip).cast(), len, libc::MADV_HUGEPAGE) };
    }
    larger.append(table);
    *table = larger;
}
