//! Defers frees while work that waits for a peer is in flight.
//!
//! A communicator's kernel runs until its peer acts, and the peer may be waiting for our next
//! launch. A free that waited for that kernel would hold the lock which the launch needs, so frees
//! are put off while any such work is in flight.

use std::{
    mem,
    sync::{Condvar, Mutex, MutexGuard},
};

use crate::{
    driver_lock::{self, Guard},
    memory::reclaim::{hand_over, release},
    sync::{lock, wait_while},
};

struct Flights {
    count: usize,
    put_off: Vec<Box<dyn FnOnce(Guard) + Send>>,
}

static FLIGHTS: Mutex<Flights> = Mutex::new(Flights { count: 0, put_off: Vec::new() });
static NONE_IN_FLIGHT: Condvar = Condvar::new();

/// Work that waits for a peer. Frees are put off for as long as one of these lives.
pub(crate) struct Flight(());

impl Flight {
    /// Needs the driver lock, so that no flight begins between a free's check for flights and the free
    /// itself.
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

/// Like [`release`], for a call that waits for every kernel. The call runs under the driver lock, once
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

/// Blocks every thread that tries to begin or end a flight, for the duration of a fork.
pub(crate) struct PausedFlights(MutexGuard<'static, Flights>);

pub(crate) fn pause() -> PausedFlights {
    PausedFlights(lock(&FLIGHTS))
}

impl PausedFlights {
    /// Discards the flights and the deferred frees in a forked child, since they belong to its parent.
    pub(crate) fn forget(mut self) {
        self.0.count = 0;
        mem::forget(mem::take(&mut self.0.put_off));
    }
}
