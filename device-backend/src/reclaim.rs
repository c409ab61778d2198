//! Where memory goes back to the driver.
//!
//! A free takes the driver lock and waits for every running kernel. On a thread that completes
//! other work that would stall the work, or deadlock against whoever holds the lock and awaits it.
//! In a host function the driver may not be called at all. From those places a free is handed to
//! one thread that does nothing else.
//!
//! A communicator's kernel runs until its peer acts, and the peer may be waiting for our next
//! launch. A free that waited for that kernel would hold the lock which the launch needs, so frees
//! are put off while any such work is in flight.

use std::{
    cell::Cell,
    mem,
    sync::{Condvar, Mutex, MutexGuard, mpsc},
    thread,
};

use crate::{
    driver_lock::{self, Guard},
    fork,
    sync::{lock, wait_while},
};

type Free = Box<dyn FnOnce() + Send>;

thread_local! {
    static DEFERRING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `free` now if this thread may block in the driver, and soon otherwise.
pub(crate) fn release(free: impl FnOnce() + Send + 'static) {
    if DEFERRING.get() { hand_over(Box::new(free)) } else { free() }
}

struct Flights {
    count: usize,
    put_off: Vec<Box<dyn FnOnce(Guard) + Send>>,
}

static FLIGHTS: Mutex<Flights> = Mutex::new(Flights { count: 0, put_off: Vec::new() });
static NONE_IN_FLIGHT: Condvar = Condvar::new();

/// Work that waits for a peer. Frees are put off for as long as one of these lives.
pub(crate) struct Flight(());

impl Flight {
    /// Under the driver lock, so that none begins between a free's check and its call.
    pub(crate) fn begin(_: &Guard) -> Self {
        lock(&FLIGHTS).count += 1;
        Self(())
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        let mut flights = lock(&FLIGHTS);
        // A forked child has forgotten its parent's.
        flights.count = flights.count.saturating_sub(1);
        if flights.count == 0 {
            NONE_IN_FLIGHT.notify_all();
            for call in flights.put_off.drain(..) {
                hand_over(Box::new(|| free_or_put_off(call)));
            }
        }
    }
}

/// As [`release`], for a call that waits for every kernel: it gets the driver lock, at a time when
/// nothing is in flight.
pub(crate) fn free(call: impl FnOnce(Guard) + Send + 'static) {
    release(|| free_or_put_off(Box::new(call)));
}

fn free_or_put_off(call: Box<dyn FnOnce(Guard) + Send>) {
    loop {
        let mut flights = lock(&FLIGHTS);
        if flights.count > 0 {
            return flights.put_off.push(call);
        }
        drop(flights);
        if let Some(guard) = lock_unless_in_flight() {
            return call(guard);
        }
    }
}

/// Blocks until nothing is in flight, and takes the driver lock. For a free that can't be put off.
pub(crate) fn wait_to_free() -> Guard {
    loop {
        drop(wait_while(&NONE_IN_FLIGHT, lock(&FLIGHTS), |flights| flights.count > 0));
        if let Some(guard) = lock_unless_in_flight() {
            return guard;
        }
    }
}

fn lock_unless_in_flight() -> Option<Guard> {
    let guard = driver_lock::lock();
    let count = lock(&FLIGHTS).count;
    (count == 0).then_some(guard)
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

fn hand_over(free: Free) {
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
                crate::contain(free);
            }
        });
        reclaimer.is_started = thread.is_ok();
    }
}

/// Keeps every thread from handing a free over or putting one off.
pub(crate) struct Paused(MutexGuard<'static, Flights>, MutexGuard<'static, Option<Reclaimer>>);

pub(crate) fn pause() -> Paused {
    Paused(lock(&FLIGHTS), lock(&RECLAIMER))
}

impl Paused {
    /// For a forked child, in which those frees and flights are its parent's.
    pub(crate) fn forget(mut self) {
        self.0.count = 0;
        mem::forget((mem::take(&mut self.0.put_off), self.1.take()));
    }
}
