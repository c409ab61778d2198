//! Gives pages to a file that lives in memory, without getting the process killed.

use std::{
    io, mem,
    os::fd::{AsRawFd, BorrowedFd},
};

use super::{Commitment, file_size_limit};
use crate::MemoryInfo;

/// Why [`reserve_pages`] failed.
#[derive(Debug)]
pub enum ReserveFailure {
    /// The host or the control group has only this much memory.
    Memory(MemoryInfo),
    /// The file would grow past `ulimit -f`, which is this many bytes.
    FileSizeLimit(u64),
    /// `fallocate` failed, for example because the mount is full.
    System(io::Error),
}

/// Gives pages to `len` bytes of a memfd or a tmpfs file, from `offset` on. The file grows if it is
/// shorter.
///
/// A single `fallocate` would get the process killed when memory runs out, or at `ulimit -f`.
///
/// # Errors
///
/// After a failure, part of the range may have pages. The caller frees them.
pub fn reserve_pages(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<(), ReserveFailure> {
    let (end, limit) = (offset.saturating_add(len as u64), file_size_limit());
    let grows_past_limit = end > limit && end > length(file).map_err(ReserveFailure::System)?;
    let commitment = Commitment::new(len);
    while let Some(step) = commitment.next_step().map_err(ReserveFailure::Memory)? {
        // A lack of memory is reported first, since raising the limit wouldn't help then.
        if grows_past_limit {
            return Err(ReserveFailure::FileSizeLimit(limit));
        }
        let [at, by] = [offset + step.start as u64, step.len() as u64].map(u64::cast_signed);
        // SAFETY: the call takes no pointer.
        while unsafe { libc::fallocate(file.as_raw_fd(), 0, at, by) } != 0 {
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(ReserveFailure::System(error));
            }
        }
    }
    Ok(())
}

fn length(file: BorrowedFd<'_>) -> io::Result<u64> {
    // SAFETY: `stat` holds only integers, and is writable.
    unsafe {
        let mut status: libc::stat = mem::zeroed();
        match libc::fstat(file.as_raw_fd(), &raw mut status) {
            0 => Ok(status.st_size.cast_unsigned()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
