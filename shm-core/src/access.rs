//! Reading and writing memory that other processes may write at any moment.

use std::{
    slice,
    sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::Relaxed},
};

use crate::{Error, Result, Segment};

/// # Access
///
/// Copies are unordered, and one that races with a write may see a mix of old and new bytes. To
/// hand data over, write it, then store to an atomic with `Release`; the reader loads that with
/// `Acquire`, and then reads. Use each atomic's bytes only through atomics of its width: hardware
/// defines a race between accesses of different widths, but Rust's memory model doesn't.
impl Segment {
    /// Copies the bytes at `offset` into `to`.
    pub fn read(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        let from = self.at(offset, to.len())?;
        // SAFETY: the range lies in the mapping, which only `unsafe` code can have a slice of.
        unsafe { copy::<true>(to.as_mut_ptr(), from, to.len()) };
        Ok(())
    }

    /// Copies `from` to the bytes at `offset`.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        let to = self.at(offset, from.len())?;
        // SAFETY: as in `read`.
        unsafe { copy::<false>(to, from.as_ptr(), from.len()) };
        Ok(())
    }

    /// The atomic at `offset`, which must be a multiple of 4.
    pub fn atomic_u32(&self, offset: usize) -> Result<&AtomicU32> {
        // SAFETY: it is aligned, and lies in the mapping.
        self.word(offset).map(|ptr| unsafe { AtomicU32::from_ptr(ptr) })
    }

    /// The atomic at `offset`, which must be a multiple of 8.
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicU64> {
        // SAFETY: it is aligned, and lies in the mapping.
        self.word(offset).map(|ptr| unsafe { AtomicU64::from_ptr(ptr) })
    }

    /// The first byte's address, a multiple of 4 KiB. It is valid while a clone of this handle lives.
    pub fn host_ptr(&self) -> *mut u8 {
        self.0.mapping.data().cast().as_ptr()
    }

    /// Borrows `len` bytes at `offset`.
    ///
    /// # Safety
    ///
    /// While the slice lives, no thread, process or device may write to those bytes.
    pub unsafe fn slice(&self, offset: usize, len: usize) -> Result<&[u8]> {
        // SAFETY: the range lies in the mapping, and the caller vouches for the rest.
        self.at(offset, len).map(|ptr| unsafe { slice::from_raw_parts(ptr, len) })
    }

    /// Borrows `len` bytes at `offset`, for writing.
    ///
    /// # Safety
    ///
    /// While the slice lives, nothing else in any thread, process or device may use those bytes.
    #[expect(clippy::mut_from_ref, reason = "no handle is exclusive, so the caller must be")]
    pub unsafe fn slice_mut(&self, offset: usize, len: usize) -> Result<&mut [u8]> {
        // SAFETY: as in `slice`.
        self.at(offset, len).map(|ptr| unsafe { slice::from_raw_parts_mut(ptr, len) })
    }

    fn at(&self, offset: usize, len: usize) -> Result<*mut u8> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len() => Ok(self.host_ptr().wrapping_add(offset)),
            _ => Err(Error::OutOfBounds { offset, len, size: self.len() }),
        }
    }

    fn word<T>(&self, offset: usize) -> Result<*mut T> {
        let width = size_of::<T>();
        if !offset.is_multiple_of(width) {
            return Err(Error::Invalid(format!(
                "an atomic of {width} bytes can't be at offset {offset}"
            )));
        }
        self.at(offset, width).map(<*mut u8>::cast)
    }
}

/// A copy that may race with others, which `memcpy` may not. If it `READS`, the source is the
/// shared side.
///
/// # Safety
///
/// Both ranges must be valid, and must not overlap.
unsafe fn copy<const READS: bool>(to: *mut u8, from: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= 64 {
        // SAFETY: the caller's promise. To the compiler this is a relaxed copy of each byte.
        return unsafe {
            std::arch::asm!(
                "rep movsb",
                inout("rdi") to => _, inout("rsi") from => _, inout("rcx") len => _,
                options(nostack, preserves_flags),
            );
        };
    }
    for at in 0..len {
        // SAFETY: the caller's promise. Only the shared side is used as an atomic.
        unsafe {
            let (to, from) = (to.add(at), from.add(at));
            if READS {
                to.write(AtomicU8::from_ptr(from.cast_mut()).load(Relaxed));
            } else {
                AtomicU8::from_ptr(to).store(from.read(), Relaxed);
            }
        }
    }
}
