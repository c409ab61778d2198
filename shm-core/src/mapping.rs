//! A segment's file in this process's memory.

use std::{fs::File, io, os::fd::AsRawFd, ptr::NonNull, sync::atomic::AtomicU32};

use memmap2::{MmapOptions, MmapRaw};

use crate::{
    error::check,
    header::{DATA, Header},
};

/// Linux 6.1. Unlike `MADV_HUGEPAGE`, it doesn't need huge pages to be switched on for tmpfs.
const MADV_COLLAPSE: i32 = 25;

#[derive(Debug)]
pub(crate) struct Mapping {
    map: MmapRaw,
    /// Where the file starts in `map`.
    skip: usize,
    header: Header,
}

impl Mapping {
    pub(crate) fn new(file: &File, header: Header) -> io::Result<Self> {
        let (len, alignment) = (header.file_len(), header.alignment());
        if !header.huge_pages {
            return Ok(Self { map: MmapOptions::new().len(len).map_raw(file)?, skip: 0, header });
        }
        // A huge page needs an aligned address, which only a place inside a larger mapping assures.
        let map =
            MmapRaw::from(MmapOptions::new().len(len + alignment).no_reserve_swap().map_anon()?);
        let this = Self { skip: map.as_ptr().addr().wrapping_neg() % alignment, map, header };
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: this replaces only a part of our own new mapping.
        match unsafe { libc::mmap(this.start().cast(), len, access, flags, file.as_raw_fd(), 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            _ => Ok(this),
        }
    }

    /// Has the kernel put the whole file on huge pages.
    pub(crate) fn collapse(&self) -> io::Result<()> {
        let advise = || {
            // SAFETY: the range is ours, and this advice changes no contents.
            check(unsafe {
                libc::madvise(self.start().cast(), self.header.file_len(), MADV_COLLAPSE)
            })
        };
        // Pages that are busy for a moment fail it.
        advise().or_else(|_| advise()).or_else(|_| advise()).map(drop)
    }

    fn start(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.skip)
    }

    pub(crate) fn data(&self) -> NonNull<[u8]> {
        // SAFETY: an address inside a mapping isn't null.
        let start = unsafe { NonNull::new_unchecked(self.start().wrapping_add(DATA)) };
        NonNull::slice_from_raw_parts(start, self.header.len)
    }

    /// One of the header's atomic fields.
    pub(crate) fn field<const OFFSET: usize>(&self) -> &AtomicU32 {
        const { assert!(OFFSET.is_multiple_of(4) && OFFSET < DATA) };
        // SAFETY: it is aligned and mapped, and is only ever used as an atomic.
        unsafe { AtomicU32::from_ptr(self.start().add(OFFSET).cast()) }
    }
}
