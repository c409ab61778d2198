//! Counts a segment's holders by locks on its file, which the kernel releases when their process ends.
//!
//! The locked bytes are only numbers, and have nothing to do with the data there.
//!
//! - Each holder locks one slot: a byte from 2 up, which is never merged with byte 0. The creator
//!   has the first.
//! - A holder locks byte 0 while it removes the name.
//! - Whoever reclaims a name locks every byte, which succeeds only if there is no holder, and keeps
//!   new ones out meanwhile.

use std::{
    fs::File,
    io::{self, ErrorKind},
    os::fd::{AsRawFd, RawFd},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use device_backend::process::Unshared;

use crate::{error::check, file::link_of};

/// A range of bytes to lock. A length of zero means "to the end", in requests and in answers.
#[derive(Clone, Copy, PartialEq)]
struct Bytes {
    start: i64,
    len: i64,
}

const NAME: Bytes = Bytes { start: 0, len: 1 };
const SLOTS: Bytes = Bytes { start: 2, len: 1 << 32 };
const ALL: Bytes = Bytes { start: 0, len: 0 };

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Life {
    Held,
    BeingReclaimed,
    Dead,
}

/// One open file's locks, which end when this is dropped.
#[derive(Debug)]
pub(crate) struct Locks(Unshared);

impl Locks {
    pub(crate) fn new(file: &File) -> io::Result<Self> {
        // Opened anew, it shares no lock with any other descriptor or mapping.
        let reopen = || Ok(File::options().read(true).write(true).open(link_of(file))?.into());
        Unshared::open(reopen).map(Self)
    }

    /// Whether this is a forked child, where the locks are the parent's.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.0.fd().is_none()
    }

    /// Becomes a holder, unless the segment is being reclaimed.
    pub(crate) fn hold(&self, next_slot: &AtomicU32) -> io::Result<bool> {
        // A peer could overwrite the hint at any time, so it is read only once.
        let mut slot = next_slot.fetch_add(1, Relaxed);
        loop {
            let bytes = Bytes { start: SLOTS.start + i64::from(slot), len: 1 };
            if self.try_lock(bytes)? {
                return Ok(true);
            }
            if conflict(self.fd()?, bytes)?.is_some_and(|found| found != bytes) {
                return Ok(false);
            }
            slot = slot.wrapping_add(1);
        }
    }

    pub(crate) fn try_lock_all(&self) -> io::Result<bool> {
        self.try_lock(ALL)
    }

    /// Runs `remove` unless another holder is doing the same.
    pub(crate) fn with_name<T>(
        &self,
        remove: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        if !self.try_lock(NAME)? {
            return Ok(None);
        }
        let removed = remove();
        call(self.fd()?, libc::F_OFD_SETLK, libc::F_UNLCK, NAME)?;
        removed.map(Some)
    }

    fn try_lock(&self, bytes: Bytes) -> io::Result<bool> {
        match call(self.fd()?, libc::F_OFD_SETLK, libc::F_WRLCK, bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            other => other.map(|_| true),
        }
    }

    fn fd(&self) -> io::Result<RawFd> {
        self.0.fd().ok_or_else(|| io::Error::other("a forked child isn't a holder"))
    }
}

impl Drop for Locks {
    /// Closing isn't enough: a child that is being spawned shares the file until its `exec`.
    fn drop(&mut self) {
        let _ = self.fd().and_then(|fd| call(fd, libc::F_OFD_SETLK, libc::F_UNLCK, ALL));
    }
}

/// `file` must hold no lock itself.
pub(crate) fn life(file: &File) -> io::Result<Life> {
    Ok(match conflict(file.as_raw_fd(), SLOTS)? {
        None => Life::Dead,
        Some(ALL) => Life::BeingReclaimed,
        Some(_) => Life::Held,
    })
}

/// `file` must hold no lock itself.
pub(crate) fn has_creator(file: &File) -> io::Result<bool> {
    let first = Bytes { start: SLOTS.start, len: 1 };
    Ok(conflict(file.as_raw_fd(), first)? == Some(first))
}

/// `file` must hold no lock itself.
pub(crate) fn count(file: &File) -> io::Result<usize> {
    let (mut unsearched, mut count) = (vec![SLOTS], 0);
    while let Some(bytes) = unsearched.pop() {
        // The kernel names any one lock in the range, so both sides of it are still to search.
        if let Some(Bytes { start, len: 1 }) = conflict(file.as_raw_fd(), bytes)? {
            count += 1;
            let below = Bytes { start: bytes.start, len: start - bytes.start };
            let above = Bytes { start: start + 1, len: bytes.start + bytes.len - (start + 1) };
            unsearched.extend([below, above].into_iter().filter(|side| side.len > 0));
        }
    }
    Ok(count)
}

fn conflict(fd: RawFd, bytes: Bytes) -> io::Result<Option<Bytes>> {
    let found = call(fd, libc::F_OFD_GETLK, libc::F_WRLCK, bytes)?;
    Ok((i32::from(found.l_type) != libc::F_UNLCK)
        .then_some(Bytes { start: found.l_start, len: found.l_len }))
}

#[expect(clippy::cast_possible_truncation, reason = "the kinds of lock are 0 to 2")]
fn call(fd: RawFd, command: i32, kind: i32, bytes: Bytes) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: 0,
        l_start: bytes.start,
        l_len: bytes.len,
        l_pid: 0,
    };
    // SAFETY: `lock` is what these commands take.
    check(unsafe { libc::fcntl(fd, command, &raw mut lock) }).map(|_| lock)
}
