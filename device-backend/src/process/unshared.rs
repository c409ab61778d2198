//! Descriptors that a forked child doesn't keep.

use std::{
    collections::BTreeSet,
    io,
    os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd},
    sync::{Mutex, MutexGuard},
};

use super::{Birth, hold_across_forks};
use crate::sync::lock;

static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

type OpenSet = MutexGuard<'static, BTreeSet<RawFd>>;

fn open_set() -> OpenSet {
    lock(&OPEN)
}

fn close_in_child(mut open: OpenSet) {
    // SAFETY: their owners find themselves inherited, and never use or close them again.
    open.iter().for_each(|&fd| _ = unsafe { libc::close(fd) });
    // The allocator may not be usable yet.
    std::mem::forget(std::mem::take(&mut *open));
}

/// A descriptor that is closed in a forked child.
///
/// A file lock or a socket's name lasts as long as the open file, which a forked child shares. If the
/// child kept the descriptor, other processes would take its parent for alive after the parent had
/// died.
#[derive(Debug)]
pub struct Unshared {
    fd: RawFd,
    birth: Birth,
}

impl Unshared {
    /// Calls `open`, and takes over the descriptor that it returns. Forks are blocked during the call,
    /// so `open` must not block, fork, or make or drop another `Unshared`.
    pub fn open(open: impl FnOnce() -> io::Result<OwnedFd>) -> io::Result<Self> {
        let birth = Birth::now();
        hold_across_forks!(OpenSet = open_set(), close_in_child);
        let mut all = open_set();
        let fd = open()?.into_raw_fd();
        all.insert(fd);
        Ok(Self { fd, birth })
    }

    /// The descriptor, or `None` in a forked child.
    #[inline]
    pub fn fd(&self) -> Option<RawFd> {
        (!self.birth.is_inherited()).then_some(self.fd)
    }
}

/// Panics in a forked child.
impl AsFd for Unshared {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: in this process it stays open until the drop.
        unsafe { BorrowedFd::borrow_raw(self.fd().expect("a forked child has closed it")) }
    }
}

impl Drop for Unshared {
    fn drop(&mut self) {
        if let Some(fd) = self.fd() {
            let mut open = open_set();
            open.remove(&fd);
            // SAFETY: the descriptor is ours.
            unsafe { libc::close(fd) };
        }
    }
}
