//! Where memory goes back to the driver.
//!
//! A free takes the driver lock and waits for every running kernel. On a thread that completes
//! other work that would stall the work, or deadlock against whoever holds the lock and awaits it.
//! In a host function the driver may not be called at all. From those places a free is handed to
//! one thread that does nothing else.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Mutex, mpsc},
    thread,
};

use crate::sync::lock;

type Free = Box<dyn FnOnce() + Send>;

thread_local! {
    static DEFERRING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body`, which must not unwind into a caller that goes on, with its frees put off.
pub(crate) fn deferring(body: impl FnOnce()) {
    let before = DEFERRING.replace(true);
    body();
    DEFERRING.set(before);
}

/// Runs `free` now if this thread may block in the driver, and soon otherwise.
pub(crate) fn release(free: impl FnOnce() + Send + 'static) {
    if DEFERRING.get() { hand_over(Box::new(free)) } else { free() }
}

/// Drops `value` soon, on the thread that may block in the driver.
///
/// For whatever owns device or pinned memory, on a thread that others wait for. Values are dropped
/// in the order in which they came, and a panic in a destructor goes no further.
pub fn drop_later(value: impl Send + 'static) {
    hand_over(Box::new(move || drop(value)));
}

fn hand_over(free: Free) {
    struct Reclaimer {
        queue: mpsc::Sender<Free>,
        /// Kept here until a thread has started, so a refused spawn is tried again next time.
        started: bool,
    }
    static RECLAIMER: Mutex<Option<Reclaimer>> = Mutex::new(None);
    static INBOX: Mutex<Option<mpsc::Receiver<Free>>> = Mutex::new(None);

    let mut reclaimer = lock(&RECLAIMER);
    let reclaimer = reclaimer.get_or_insert_with(|| {
        let (queue, inbox) = mpsc::channel();
        *lock(&INBOX) = Some(inbox);
        Reclaimer { queue, started: false }
    });
    // The receiver lives for ever, in `INBOX` or on the thread.
    let _ = reclaimer.queue.send(free);
    if !reclaimer.started {
        let thread = thread::Builder::new().name("memlane-free".into()).spawn(|| {
            let inbox = lock(&INBOX).take();
            for free in inbox.into_iter().flatten() {
                // An owner's destructor is the user's code.
                let _ = catch_unwind(AssertUnwindSafe(free));
            }
        });
        reclaimer.started = thread.is_ok();
    }
}
