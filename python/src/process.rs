//! Keeps a forked child, such as a DataLoader's worker, away from its parent's objects.
//!
//! The child has none of their threads, may find their locks held, and may not call the driver.

use std::{
    mem::ManuallyDrop,
    sync::{
        Once,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::error::{Result, invalid};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// How many forks lie between this process and the one that first asked.
pub(crate) fn generation() -> u64 {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
    }
    static WATCHING: Once = Once::new();
    // SAFETY: Python never unloads an extension.
    WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    FORKS.load(Relaxed)
}

/// A value that a forked child can't use, and doesn't drop.
pub(crate) struct Local<T> {
    value: ManuallyDrop<T>,
    generation: u64,
}

impl<T> Local<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), generation: generation() }
    }

    pub(crate) fn get(&self) -> Result<&T> {
        if self.generation == FORKS.load(Relaxed) {
            return Ok(&self.value);
        }
        Err(invalid("a forked child can't use its parent's memlane objects; make its own"))
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.generation == FORKS.load(Relaxed) {
            // SAFETY: it is never used again.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}
