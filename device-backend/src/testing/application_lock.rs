//! A driver lock such as an application would install.

use std::{
    sync::{
        Condvar, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, ThreadId},
};

use crate::{
    driver_lock::DriverLock,
    sync::{lock, wait_while},
};

static WAS_TAKEN: AtomicBool = AtomicBool::new(false);

/// A re-entrant lock: a stack of its holder's id.
#[derive(Debug, Default)]
pub struct ApplicationLock(Mutex<Vec<ThreadId>>, Condvar);

impl ApplicationLock {
    /// Whether this process has ever taken one.
    pub fn was_taken() -> bool {
        WAS_TAKEN.load(Relaxed)
    }
}

// SAFETY: one thread at a time holds it.
unsafe impl DriverLock for ApplicationLock {
    fn lock(&self) {
        let id = thread::current().id();
        let is_taken = |holds: &mut Vec<_>| holds.last().is_some_and(|&holder| holder != id);
        wait_while(&self.1, lock(&self.0), is_taken).push(id);
        WAS_TAKEN.store(true, Relaxed);
    }

    unsafe fn unlock(&self) {
        lock(&self.0).pop();
        self.1.notify_all();
    }
}
