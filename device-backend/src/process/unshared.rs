//! Descriptors that a forked child doesn't keep.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    io,
    os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd},
    sync::{Mutex, MutexGuard, Once},
};

use super::Birth;
use crate::sync::lock;

static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// The lock is held across a fork, so that the child finds the set consistent and can unlock it.
    static FORKING: RefCell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> = const { RefCell::new(None) };
}

fn open_set() -> MutexGuard<'static, BTreeSet<RawFd>> {
    lock(&OPEN)
}

extern "C" fn before_fork() {
    let _ = FORKING.try_with(|held| held.replace(Some(open_set())));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(RefCell::take);
}

extern "C" fn in_child() {
    if let Ok(Some(mut open)) = FORKING.try_with(RefCell::take) {
        // SAFETY: their owners find themselves inherited, and never use or close them again.
        open.iter().for_each(|&fd| _ = unsafe { libc::close(fd) });
        // The allocator may not be usable yet.
        std::mem::forget(std::mem::take(&mut *open));
    }
}

fn watch() {
    static WATCHING: Once = Once::new();
    WATCHING.call_once(|| {
        // SAFETY: the handlers live as long as the process.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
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
        watch();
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
