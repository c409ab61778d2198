//! Anonymous host memory, on huge pages where the system allows it.

use std::{
    io,
    num::NonZero,
    ptr::{self, NonNull},
    thread,
};

use crate::{
    Error, Result,
    process::limits::{Commitment, out_of_memory, refused},
};

pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// A zeroed, private, page-aligned mapping.
#[derive(Debug)]
pub(crate) struct Mapping {
    base: NonNull<u8>,
    len: usize,
    /// The process that has it, if forked children don't. In one, its addresses may be another's.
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
            let _ = mapping.advise(0, len, libc::MADV_HUGEPAGE);
        }
        Ok(mapping)
    }

    /// Takes `len` bytes of addresses, and no memory.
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

    /// Faults every page in, and hides the mapping from forked children: sharing it with one would
    /// move our pages away from under the device at our next write.
    pub(crate) fn make_resident(&mut self) -> Result<()> {
        self.advise(0, self.len, libc::MADV_DONTFORK)
            .map_err(|error| Error::system("madvise", &error))?;
        self.only_in = Some(std::process::id());
        self.commit()
    }

    /// Faults every page of a new mapping in.
    pub(crate) fn commit(&mut self) -> Result<()> {
        // SAFETY: the mapping is ours alone.
        unsafe { commit(self.base.as_ptr(), self.len) }
    }

    fn advise(&self, start: usize, len: usize, advice: i32) -> io::Result<()> {
        // SAFETY: the range lies in the mapping, and none of our advice changes its contents.
        match unsafe { libc::madvise(self.base.add(start).as_ptr().cast(), len, advice) } {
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

/// Gives a range its pages now, while a lack of them can still be an error.
///
/// # Safety
///
/// The range is page-aligned, writable and still zero, and nothing else uses it.
pub(crate) unsafe fn commit(base: *mut u8, len: usize) -> Result<()> {
    /// Below this, a thread costs more than it saves.
    const LEAST_SHARE: usize = 128 << 20;
    let (commitment, base) = (Commitment::new(len), base.expose_provenance());
    let next_step = || {
        commitment.next_step().map_err(|memory| Error::OutOfMemory {
            kind: "host",
            asked: len as u64,
            free: Some(memory.free),
        })
    };
    let work = || {
        while let Some(step) = next_step()? {
            // SAFETY: the step lies in the caller's range, and no other thread gets it.
            unsafe { populate(ptr::with_exposed_provenance_mut(base + step.start), step.len()) }
                .map_err(|error| refused("madvise", len, &error))?;
        }
        Ok(())
    };
    if len <= LEAST_SHARE {
        return work();
    }
    let cores = thread::available_parallelism().map_or(1, NonZero::get).min(8);
    thread::scope(|scope| {
        // The others do the share of a thread that can't be started.
        let helpers: Vec<_> = (1..cores.min(len.div_ceil(LEAST_SHARE)))
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok())
            .collect();
        work()?;
        helpers.into_iter().try_for_each(|helper| helper.join().unwrap_or(Err(Error::Panicked)))
    })
}

/// # Safety
///
/// As for [`commit`].
unsafe fn populate(start: *mut u8, len: usize) -> io::Result<()> {
    // SAFETY: this advice changes no contents.
    while unsafe { libc::madvise(start.cast(), len, libc::MADV_POPULATE_WRITE) } != 0 {
        let error = io::Error::last_os_error();
        match error.raw_os_error() {
            Some(libc::EINTR) => {}
            // Linux before 5.14
            Some(libc::EINVAL) => {
                for offset in (0..len).step_by(page_size()) {
                    // SAFETY: the byte is in the caller's range, and is zero already.
                    unsafe { start.add(offset).write_volatile(0) }
                }
                break;
            }
            _ => return Err(error),
        }
    }
    Ok(())
}

fn page_size() -> usize {
    // SAFETY: `sysconf` has no precondition.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096)
}
