//! Descriptors that a forked child doesn't keep.
//!
//! A lock, or a socket's name, belongs to an open file, which a child shares. Left alone, a child
//! would keep its dead parent counted as alive.
//!
//! What is public here is for `local-coll`, and no part of this crate's API.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd},
    sync::{Mutex, MutexGuard, Once, PoisonError},
};

use device_backend::Birth;

static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// Held across a fork, so that the child finds the set whole and unlocked.
    static FORKING: RefCell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> = const { RefCell::new(None) };
}

fn open_set() -> MutexGuard<'static, BTreeSet<RawFd>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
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
#[derive(Debug)]
pub struct Unshared {
    fd: RawFd,
    birth: Birth,
}

impl Unshared {
    /// No fork comes between `open` and the descriptor's being noted, so `open` must not block.
    pub fn open(open: impl FnOnce() -> io::Result<OwnedFd>) -> io::Result<Self> {
        let birth = Birth::now();
        watch();
        let mut all = open_set();
        let fd = open()?.into_raw_fd();
        all.insert(fd);
        Ok(Self { fd, birth })
    }

    /// Opens `file` anew, so that it shares no lock with any other descriptor or mapping.
    pub(crate) fn reopen(file: &File) -> io::Result<Self> {
        Self::open(|| Ok(File::options().read(true).write(true).open(link_of(file))?.into()))
    }

    /// `None` in a forked child.
    #[inline]
    pub(crate) fn fd(&self) -> Option<RawFd> {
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

/// A path to an open file, with or without a name.
pub(crate) fn link_of(file: &File) -> String {
    format!("/proc/thread-self/fd/{}", file.as_raw_fd())
}
