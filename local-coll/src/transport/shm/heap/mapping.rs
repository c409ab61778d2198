//! Owned memory mappings.

use std::{ffi::c_void, io, ops::Range, os::fd::BorrowedFd, ptr};

use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

use crate::memory::span::Target;

pub(super) const HUGE_PAGE: usize = 2 << 20;

/// Needs Linux 6.1. Unlike `MADV_HUGEPAGE`, it doesn't need huge pages to be switched on for tmpfs.
const MADV_COLLAPSE: i32 = 25;

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

#[derive(Debug)]
pub(crate) struct Mapping {
    reserved: Range<usize>,
    used: Range<usize>,
}

fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

impl Mapping {
    fn anonymous(len: usize, access: ProtFlags, flags: MapFlags) -> io::Result<Self> {
        // SAFETY: the kernel chooses free addresses.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, flags) }?;
        Ok(Self::own(start, len))
    }

    fn own(start: *mut c_void, len: usize) -> Self {
        let used = start.expose_provenance()..start.addr() + len;
        Self { reserved: used.clone(), used }
    }

    /// Moves this mapping to `address`, replacing what is there. A direct `mmap` at that address could unmap
    /// the old pages and then fail for lack of memory.
    ///
    /// # Safety
    ///
    /// The target range must belong to another of our mappings, whose users can use these pages instead.
    unsafe fn move_to(self, address: usize) -> io::Result<()> {
        let (from, len) = (pointer(self.used.start), self.used.len());
        // SAFETY: the source is ours, and the caller vouches for the target.
        unsafe { mm::mremap_fixed(from, len, len, MremapFlags::MAYMOVE, pointer(address)) }?;
        std::mem::forget(self);
        Ok(())
    }

    pub(crate) fn shared(len: usize) -> io::Result<Self> {
        Self::anonymous(len, ACCESS, MapFlags::SHARED)
    }

    /// Maps a part of a file that can't shrink, at an address that suits huge pages.
    pub(super) fn file(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        let mut this = Self::anonymous(len + HUGE_PAGE, ProtFlags::empty(), PRIVATE)?;
        let start = this.reserved.start.next_multiple_of(HUGE_PAGE);
        this.used = start..start + len;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: this replaces only a part of our own new mapping.
        unsafe { mm::mmap(pointer(start), len, ACCESS, flags, file, offset) }?;
        Ok(this)
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.used.clone()
    }

    /// The mapping as a span. Use it only if no Rust slice refers to the mapping.
    #[inline]
    pub(crate) fn span(&self) -> Target<'_> {
        // SAFETY: it is mapped while `self` lives.
        unsafe { Target::from_raw(pointer(self.used.start).cast(), self.used.len()) }
    }

    /// Has the kernel put as much as it can on huge pages.
    pub(super) fn collapse(&self) -> io::Result<()> {
        let len = self.used.len() / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range is ours, and this advice changes no contents.
        match unsafe { libc::madvise(pointer(self.used.start), len, MADV_COLLAPSE) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and nothing borrows it.
        let _ = unsafe { mm::munmap(pointer(self.reserved.start), self.reserved.len()) };
    }
}

/// Replaces the pages of `bytes`, which map `file` from `offset`, with private ones, so that writes to the
/// file are no longer visible there. Returns the part of the file that this process no longer needs.
///
/// Whole pages become zeros, which takes no time. A page at either end is copied, because other
/// threads may be using the rest of it, and none of their writes is lost.
///
/// # Safety
///
/// `bytes` must lie in our mapping of `file`, and nothing in this process but the caller may be using them.
pub(super) unsafe fn make_private(
    bytes: Range<usize>,
    file: BorrowedFd<'_>,
    offset: u64,
) -> io::Result<Range<u64>> {
    let page = rustix::param::page_size();
    let in_file = |address: usize| offset + address as u64 - bytes.start as u64;
    let whole = bytes.start.next_multiple_of(page)..bytes.end / page * page;
    if !whole.is_empty() {
        // SAFETY: these pages are the caller's alone.
        unsafe { Mapping::anonymous(whole.len(), ACCESS, PRIVATE)?.move_to(whole.start) }?;
    }
    let [first, last] = [bytes.start, bytes.end - 1];
    for byte in
        [Some(first), Some(last).filter(|last| last / page != first / page)].into_iter().flatten()
    {
        let start = byte / page * page;
        if !whole.contains(&start) {
            // SAFETY: the page keeps its contents. One byte is rewritten to make the kernel copy the page
            // now, and that byte is the caller's.
            unsafe {
                let copy = mm::mmap(ptr::null_mut(), page, ACCESS, PRIVATE, file, in_file(start))?;
                Mapping::own(copy, page).move_to(start)?;
                let byte = pointer(byte).cast::<u8>();
                byte.write_volatile(byte.read_volatile());
            }
        }
    }
    Ok(in_file(whole.start)..in_file(whole.end.max(whole.start)))
}
