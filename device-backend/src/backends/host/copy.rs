//! The host's copy engine.
//!
//! An ordinary store first reads the cache line that it writes. Non-temporal stores bypass the cache
//! and skip that read, which makes a large copy about twice as fast. The C library uses them only for
//! hundreds of MiB.

use std::ptr;

use crate::Address;

/// From here up, a copy to the device is more likely to flush the cache than to be found in it.
const TO_DEVICE: usize = 256 << 10;
/// The same limit for a copy to the host. It is higher, since those bytes are usually read at once.
const TO_HOST: usize = 8 << 20;

/// # Safety
///
/// Both ranges must be valid host memory that nothing else uses, and must not overlap.
pub(super) unsafe fn copy(dst: Address, src: Address, len: usize) {
    let least = if matches!(dst, Address::Device(_)) { TO_DEVICE } else { TO_HOST };
    let [dst, src] = [dst, src].map(|address| match address {
        Address::Host(ptr) => ptr,
        Address::Device(ptr) => ptr.as_ptr(),
    });
    #[cfg(target_arch = "x86_64")]
    if len >= least && is_x86_feature_detected!("avx") {
        // SAFETY: the caller's promise, and the CPU has the feature.
        return unsafe { round_the_cache(dst, src, len) };
    }
    let _ = least;
    // SAFETY: the caller's promise.
    unsafe { ptr::copy_nonoverlapping(src, dst, len) }
}

/// # Safety
///
/// As for [`copy`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn round_the_cache(dst: *mut u8, src: *const u8, len: usize) {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
    const LINE: usize = 64;
    let head = (dst.addr().wrapping_neg() % LINE).min(len);
    let tail = head + (len - head) / LINE * LINE;
    // SAFETY: every access lies in the ranges, the streaming stores are aligned, and the fence
    // orders them before whatever tells another thread that the copy has ended.
    unsafe {
        ptr::copy_nonoverlapping(src, dst, head);
        for line in (head..tail).step_by(LINE) {
            for at in [line, line + LINE / 2] {
                _mm256_stream_si256(dst.add(at).cast(), _mm256_loadu_si256(src.add(at).cast()));
            }
        }
        _mm_sfence();
        ptr::copy_nonoverlapping(src.add(tail), dst.add(tail), len - tail);
    }
}
