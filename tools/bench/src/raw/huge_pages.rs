//! Anonymous memory on transparent huge pages, where the system grants them.

use std::{
    io,
    ops::{Deref, DerefMut},
    ptr, slice,
};

use crate::Result;

const HUGE_PAGE: usize = 2 << 20;

pub(super) struct HugePages {
    mapping: *mut libc::c_void,
    /// The first huge-page boundary in the mapping.
    start: *mut u8,
    len: usize,
}

impl HugePages {
    /// Maps `len` bytes and faults them in.
    pub(super) fn new(len: usize) -> Result<Self> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping, at an address that the kernel picks.
        let mapping =
            unsafe { libc::mmap(ptr::null_mut(), len + HUGE_PAGE, protection, flags, -1, 0) };
        if mapping == libc::MAP_FAILED {
            return Err(format!("can't map {len} bytes: {}", io::Error::last_os_error()).into());
        }
        let start = mapping.cast::<u8>().map_addr(|addr| addr.next_multiple_of(HUGE_PAGE));
        // SAFETY: the range is ours, and this advice changes no content. A refusal leaves small
        // pages, which are then all that the system gives anyone.
        unsafe { libc::madvise(start.cast(), len, libc::MADV_HUGEPAGE) };
        let mut pages = Self { mapping, start, len };
        pages.iter_mut().step_by(4096).for_each(|byte| *byte = 1);
        Ok(pages)
    }
}

impl Deref for HugePages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is initialised, and a huge page longer than `len` to allow for `start`.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for HugePages {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for HugePages {
    fn drop(&mut self) {
        // SAFETY: this is the mapping of `new`, and no borrow of it is left.
        unsafe { libc::munmap(self.mapping, self.len + HUGE_PAGE) };
    }
}
