//! Anonymous host memory, on huge pages where the system allows it.

use std::{
    io,
    ptr::{self, NonNull},
};

use super::populate::commit;
use crate::{
    Error, Result,
    process::limits::{out_of_memory, refused},
};

pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// A zeroed, private, page-aligned mapping.
#[derive(Debug)]
pub(crate) struct Mapping {
    base: NonNull<u8>,
    len: usize,
    /// The id of the owning process, if forked children don't inherit the mapping. A child must not
    /// unmap it, since something else may lie at those addresses there.
    only_in: Option<u32>,
}

// SAFETY: a mapping is plain memory that belongs to no thread.
unsafe impl Send for Mapping {}
// SAFETY: as above, and `&Mapping` gives no safe access to the bytes.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `len` bytes, which must not be zero.
    pub(crate) fn new(len: usize) -> Result<Self> {
        let mapping = Self::with(len, libc::PROT_READ | libc::PROT_WRITE)?;
        if len >= HUGE_PAGE {
            // Only advice: without huge pages everything works, more slowly.
            let _ = mapping.advise(libc::MADV_HUGEPAGE);
        }
        Ok(mapping)
    }

    /// Reserves `len` bytes of addresses, with no memory behind them.
    pub(crate) fn inaccessible(len: usize) -> Result<Self> {
        Self::with(len, libc::PROT_NONE)
    }

    fn with(len: usize, protection: i32) -> Result<Self> {
        // The kernel gives huge pages only to aligned addresses, so map more and trim it.
        let slack = if len >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let pages = len.checked_next_multiple_of(page_size());
        let whole = pages.and_then(|n| n.checked_add(slack)).ok_or_else(|| out_of_memory(len))?;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { libc::mmap(ptr::null_mut(), whole, protection, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(refused("mmap", len, &io::Error::last_os_error()));
        }
        let head = start.addr().next_multiple_of(slack.max(1)) - start.addr();
        // SAFETY: both ends lie in the new mapping and outside the part that is kept. The kernel
        // doesn't map at null.
        let base = unsafe {
            if head > 0 {
                libc::munmap(start, head);
            }
            if slack > head {
                libc::munmap(start.byte_add(whole - (slack - head)), slack - head);
            }
            NonNull::new_unchecked(start.byte_add(head).cast())
        };
        Ok(Self { base, len, only_in: None })
    }

    /// Takes back what [`into_raw`](Self::into_raw) gave.
    ///
    /// # Safety
    ///
    /// `base` and `len` must be those of such a mapping, which nothing else owns.
    pub(crate) unsafe fn from_raw(base: *mut u8, len: usize) -> Self {
        // SAFETY: a mapping's base is not null.
        Self { base: unsafe { NonNull::new_unchecked(base) }, len, only_in: None }
    }

    pub(crate) fn into_raw(self) -> *mut u8 {
        std::mem::ManuallyDrop::new(self).base.as_ptr()
    }

    pub(crate) fn base(&self) -> NonNull<u8> {
        self.base
    }

    pub(crate) fn range(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.base, self.len)
    }

    /// Keeps forked children from inheriting the mapping. Otherwise our next write would copy a page,
    /// and the device would go on using the old one.
    pub(crate) fn hide_from_children(&mut self) -> Result<()> {
        self.advise(libc::MADV_DONTFORK).map_err(|error| Error::system("madvise", &error))?;
        self.only_in = Some(std::process::id());
        Ok(())
    }

    /// Faults every page of a new mapping in.
    pub(crate) fn commit(&mut self) -> Result<()> {
        // SAFETY: the mapping is ours alone.
        unsafe { commit(self.base.as_ptr(), self.len) }
    }

    fn advise(&self, advice: i32) -> io::Result<()> {
        // SAFETY: the range is the mapping, and none of our advice changes its contents.
        match unsafe { libc::madvise(self.base.as_ptr().cast(), self.len, advice) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.only_in.is_some_and(|owner| owner != std::process::id()) {
            return;
        }
        // SAFETY: the mapping is ours, and whatever borrowed it has ended.
        unsafe { libc::munmap(self.base.as_ptr().cast(), self.len) };
    }
}

pub(super) fn page_size() -> usize {
    // SAFETY: `sysconf` has no precondition.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096)
}
