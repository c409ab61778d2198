//! Safe forms of the calls on files that `std` lacks.

use std::{fs::File, io, mem, ops::Range, os::fd::AsRawFd};

use smallvec::SmallVec;

/// The same on every architecture that we build for. `libc` names it for only some.
pub(super) const SYS_CACHESTAT: libc::c_long = 451;

fn check(result: impl Into<i64>) -> io::Result<()> {
    if result.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn count(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// As `pread`, into memory that needn't be initialised. Unless it `may_wait`, it gives only what is
/// in the page cache.
///
/// # Safety
///
/// The memory must be writable, and touched by nothing else.
pub(super) unsafe fn read(
    file: &File,
    to: *mut u8,
    len: usize,
    offset: u64,
    may_wait: bool,
) -> io::Result<usize> {
    let (fd, offset) = (file.as_raw_fd(), offset.cast_signed());
    let memory = libc::iovec { iov_base: to.cast(), iov_len: len };
    // SAFETY: the descriptor is open, and the caller vouches for the memory.
    count(unsafe {
        match may_wait {
            true => libc::pread(fd, to.cast(), len, offset),
            false => libc::preadv2(fd, &raw const memory, 1, offset, libc::RWF_NOWAIT),
        }
    })
}

/// Has the kernel copy the bytes. It stops at a page that can't be allocated, where a copy of our
/// own would raise `SIGBUS`.
///
/// # Safety
///
/// No reference may lead into the memory at `to`, which must not hold any of the program's values.
pub(super) unsafe fn copy_by_kernel(bytes: &[u8], to: *mut u8) -> io::Result<usize> {
    let from = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let to = libc::iovec { iov_base: to.cast(), iov_len: bytes.len() };
    // The process's own id names its first thread, which may have ended.
    let thread = rustix::thread::gettid().as_raw_nonzero().get();
    // SAFETY: `bytes` is only read, and the caller vouches for the rest.
    count(unsafe { libc::process_vm_writev(thread, &raw const from, 1, &raw const to, 1, 0) })
}

/// How many of the pages that a range touches are in the page cache, by `cachestat`.
pub(super) fn cached_pages(file: &File, range: Range<u64>) -> io::Result<u64> {
    let (asked, mut counts) = ([range.start, range.end - range.start], [0u64; 5]);
    // SAFETY: the arrays have the layouts of `cachestat_range` and `cachestat`.
    check(unsafe {
        libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), &raw const asked, &raw mut counts, 0)
    })?;
    Ok(counts[0])
}

/// Whether `mincore` finds every page of a mapped range, which starts at one.
pub(super) fn is_resident(start: *const u8, len: usize) -> io::Result<bool> {
    let mut pages = SmallVec::<[u8; 1024]>::from_elem(0, len.div_ceil(rustix::param::page_size()));
    // SAFETY: the call touches no page of the range, and writes one byte for each.
    check(unsafe { libc::mincore(start.cast_mut().cast(), len, pages.as_mut_ptr()) })?;
    Ok(pages.iter().all(|page| page & 1 == 1))
}

/// Turns direct I/O on or off, for every descriptor that shares the file's description.
pub(super) fn set_direct(file: &File, direct: bool) -> io::Result<()> {
    // SAFETY: the call takes an open descriptor and no pointer.
    let flags = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETFL) };
    check(flags)?;
    let flags = if direct { flags | libc::O_DIRECT } else { flags & !libc::O_DIRECT };
    // SAFETY: as above.
    check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFL, flags) })
}

/// What direct I/O asks of offsets and of addresses, if the kernel says. Zeros mean that the file
/// takes no direct I/O.
pub(super) fn direct_alignment(file: &File) -> Option<(usize, usize)> {
    // SAFETY: `statx` holds only integers.
    let mut status: libc::statx = unsafe { mem::zeroed() };
    // SAFETY: the path is a C string and `status` is writable. The raw call also works with a C
    // library that is older than its wrapper.
    let result = unsafe {
        libc::syscall(
            libc::SYS_statx,
            file.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            libc::STATX_DIOALIGN,
            &raw mut status,
        )
    };
    (result == 0 && status.stx_mask & libc::STATX_DIOALIGN != 0)
        .then_some((status.stx_dio_offset_align as usize, status.stx_dio_mem_align as usize))
}

/// Reserves disk blocks for a range, and extends the file over it.
pub(super) fn fallocate(file: &File, offset: u64, len: u64) -> io::Result<()> {
    fallocate_as(0, file, offset, len)
}

/// As [`fallocate`]. Where the file system can't reserve blocks, it only extends the file.
pub(super) fn extend(file: &File, offset: u64, len: u64) -> io::Result<()> {
    match fallocate(file, offset, len) {
        Err(error) if !is_full(&error) => file.set_len(offset + len),
        outcome => outcome,
    }
}

/// Gives a range's disk blocks back.
pub(super) fn punch_hole(file: &File, offset: u64, len: u64) -> io::Result<()> {
    fallocate_as(libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE, file, offset, len)
}

fn fallocate_as(mode: i32, file: &File, offset: u64, len: u64) -> io::Result<()> {
    loop {
        // SAFETY: the call takes an open descriptor and no pointer.
        let result = unsafe {
            libc::fallocate(file.as_raw_fd(), mode, offset.cast_signed(), len.cast_signed())
        };
        match check(result) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

/// The file system that holds a file.
#[derive(Debug, Clone, Copy)]
pub(super) struct FileSystem {
    /// The bytes that an ordinary user may still take, unless the file system keeps no count.
    pub free: Option<u64>,
    pub in_ram: bool,
    /// Whether its files' pages may be cached as those of another file system.
    pub is_stacked: bool,
    /// Whether it is known to be one that no other machine writes to.
    pub is_local: bool,
}

pub(super) fn file_system(file: &File) -> io::Result<FileSystem> {
    const TMPFS: i128 = 0x0102_1994;
    const RAMFS: i128 = 0x8584_58f6;
    const OVERLAY: i128 = 0x794c_7630;
    const FUSE: i128 = 0x6573_5546;
    /// ext4, XFS, Btrfs, F2FS, ZFS, bcachefs and overlayfs.
    const ON_DISK: [i128; 7] =
        [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x2fc1_2fc1, 0xca45_1a4e, OVERLAY];
    // SAFETY: `statfs` holds only integers.
    let mut status: libc::statfs = unsafe { mem::zeroed() };
    // SAFETY: the descriptor is open and `status` is writable.
    check(unsafe { libc::fstatfs(file.as_raw_fd(), &raw mut status) })?;
    let unit = u64::try_from(i128::from(status.f_frsize)).unwrap_or(0);
    let kind = i128::from(status.f_type);
    let in_ram = matches!(kind, TMPFS | RAMFS);
    Ok(FileSystem {
        free: (status.f_blocks > 0 && unit > 0).then(|| status.f_bavail.saturating_mul(unit)),
        in_ram,
        is_stacked: matches!(kind, OVERLAY | FUSE),
        is_local: in_ram || ON_DISK.contains(&kind),
    })
}

/// How much more a file of `size` bytes may take.
pub(super) fn room(file: &File, size: u64) -> u64 {
    let free = file_system(file).ok().and_then(|system| system.free);
    free.unwrap_or(u64::MAX).min(device_backend::process::file_size_limit().saturating_sub(size))
}

pub(super) fn is_full(error: &io::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}
