//! Where memory goes back to the driver.
//!
//! A free takes the driver lock and waits for every running kernel. On a thread that completes
//! other work that would stall the work, or deadlock against whoever holds the lock and awaits it.
//! In a host function the driver may not be called at all. From those places a free is handed to
//! one thread that does nothing else.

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
/// For a thread that others wait for, and that runs or drops what its callers give it.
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

/// Drops `value` soon, on the thread that may block in the driver.
///
/// For whatever owns device or pinned memory, on a thread that others wait for. Values are dropped
/// in the order in which they came, and a panic in a destructor goes no further.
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

/// Keeps every thread from handing a free over.
pub(crate) struct PausedFrees(MutexGuard<'static, Option<Reclaimer>>);

pub(crate) fn pause() -> PausedFrees {
    PausedFrees(lock(&RECLAIMER))
}

impl PausedFrees {
    /// For a forked child, in which those frees are its parent's.
    pub(crate) fn forget(mut self) {
        mem::forget(self.0.take());
    }
}
