//! The lock on a pool's books.
//!
//! The lock is held for tens of nanoseconds. A `Mutex` needs an atomic operation to unlock, to learn
//! whether a thread sleeps, and under contention a system call, which takes far longer than the wait
//! that it ends. Here unlocking is a plain store, and waiters poll.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;
use std::{hint, thread};

/// A waiter spins this many times, twice as long each time, and then sleeps between tries: by then the
/// holder is walking over every block, or has been preempted.
const SPINS: u32 = 8;
const NAP: Duration = Duration::from_micros(20);
/// After this many sleeps, a waiter makes other threads sleep before they lock. Otherwise a thread that
/// locks again as soon as it has unlocked could starve it.
const PATIENT_NAPS: u32 = 4;

pub(super) struct Lock<T> {
    is_held: AtomicBool,
    is_overdue: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time reaches the value.
unsafe impl<T: Send> Sync for Lock<T> {}

pub(super) struct Guard<'a, T>(&'a Lock<T>, PhantomData<&'a mut T>);

impl<T> Lock<T> {
    pub(super) fn new(value: T) -> Self {
        Self { is_held: false.into(), is_overdue: false.into(), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Guard<'_, T> {
        if self.is_overdue.load(Relaxed) || self.is_held.swap(true, Acquire) {
            self.wait();
        }
        Guard(self, PhantomData)
    }

    #[cold]
    fn wait(&self) {
        if self.is_overdue.load(Relaxed) {
            thread::sleep(NAP);
            self.is_overdue.store(false, Relaxed);
        }
        let mut tries = 0_u32;
        while self.is_held.load(Relaxed) || self.is_held.swap(true, Acquire) {
            if tries < SPINS {
                (0..1 << tries).for_each(|_| hint::spin_loop());
            } else {
                if tries >= SPINS + PATIENT_NAPS {
                    self.is_overdue.store(true, Relaxed);
                }
                thread::sleep(NAP);
            }
            tries = tries.saturating_add(1);
        }
    }

    pub(super) fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock, and is borrowed exclusively.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.is_held.store(false, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_update_is_lost_even_when_the_holder_gives_up_its_core() {
        let lock = Lock::new(0);
        let count = || {
            for step in 0..5000 {
                let mut total = lock.lock();
                let before = hint::black_box(*total);
                if step % 100 == 0 {
                    thread::sleep(NAP);
                }
                *total = before + 1;
            }
        };
        thread::scope(|scope| [0; 4].map(|_| drop(scope.spawn(count))));
        assert_eq!(*lock.lock(), 20_000);
    }

    #[test]
    fn a_waiter_that_is_kept_out_asks_for_its_turn_and_gets_it() {
        let lock = Lock::new(0);
        thread::scope(|scope| {
            let held = lock.lock();
            scope.spawn(|| *lock.lock() += 1);
            let asked = (0..100_000).any(|_| {
                thread::sleep(NAP);
                lock.is_overdue.load(Relaxed)
            });
            drop(held);
            assert!(asked);
        });
        assert_eq!(*lock.lock(), 1);
        assert!(!lock.is_overdue.load(Relaxed), "one newcomer standing back settles it");
    }
}
