//! Frees memory on behalf of threads that must not block.
//!
//! A free takes the driver lock and waits for every running kernel. On a thread that completes other
//! work, it would stall that work, or deadlock with a thread that holds the lock and waits for the
//! work. A host function may not call the driver at all. Such threads pass their frees to one thread
//! that does nothing else.

use std::{
    cell::Cell,
    mem,
    sync::{Mutex, MutexGuard, mpsc},
    thread,
};

use crate::{process::fork, sync::lock};

type Free = Box<dyn FnOnce() + Send>;

thread_local! {
    static DEFERRING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `free` now if this thread may block in the driver, and soon otherwise.
pub(crate) fn release(free: impl FnOnce() + Send + 'static) {
    if DEFERRING.get() { hand_over(Box::new(free)) } else { free() }
}

/// Runs `body`, and frees the device and pinned memory that it drops as [`drop_later`] would.
///
/// Use it on a thread that other threads wait for, if that thread runs or drops values from its
/// callers.
pub fn freeing_later<R>(body: impl FnOnce() -> R) -> R {
    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            DEFERRING.set(self.0);
        }
    }

    let _restore = Restore(DEFERRING.replace(true));
    body()
}

/// Drops `value` soon, on a background thread that may block in the driver.
///
/// Use it for a value that owns device or pinned memory, on a thread that other threads wait for.
/// Values are dropped in the order of the calls, and a panic in a destructor is caught.
pub fn drop_later(value: impl Send + 'static) {
    hand_over(Box::new(move || drop(value)));
}

struct Reclaimer {
    queue: mpsc::Sender<Free>,
    /// Kept here until the thread takes it, so that a refused spawn can be tried again.
    inbox: Option<mpsc::Receiver<Free>>,
    is_started: bool,
}

static RECLAIMER: Mutex<Option<Reclaimer>> = Mutex::new(None);

pub(crate) fn hand_over(free: Free) {
    fork::watch();
    let mut reclaimer = lock(&RECLAIMER);
    let reclaimer = reclaimer.get_or_insert_with(|| {
        let (queue, inbox) = mpsc::channel();
        Reclaimer { queue, inbox: Some(inbox), is_started: false }
    });
    // The receiver lives for ever.
    let _ = reclaimer.queue.send(free);
    if !reclaimer.is_started {
        let thread = thread::Builder::new().name("memlane-free".into()).spawn(|| {
            let inbox = lock(&RECLAIMER).as_mut().and_then(|it| it.inbox.take());
            for free in inbox.into_iter().flatten() {
                // An owner's destructor is the user's code.
                crate::process::contain(free);
            }
        });
        reclaimer.is_started = thread.is_ok();
    }
}

/// Blocks every thread that tries to pass on a free, for the duration of a fork.
pub(crate) struct PausedFrees(MutexGuard<'static, Option<Reclaimer>>);

pub(crate) fn pause() -> PausedFrees {
    PausedFrees(lock(&RECLAIMER))
}

impl PausedFrees {
    /// Discards the queued frees in a forked child, since they belong to its parent.
    pub(crate) fn forget(mut self) {
        mem::forget(self.0.take());
    }
}
