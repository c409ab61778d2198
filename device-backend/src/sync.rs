//! Helpers for locking, starting threads and polling.

use std::{
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use crate::{Error, Result, memory::reclaim};

/// Ignores poison: no critical section in this crate leaves its data half-changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn wait_while<'a, T>(
    condvar: &Condvar,
    guard: MutexGuard<'a, T>,
    condition: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    condvar.wait_while(guard, condition).unwrap_or_else(PoisonError::into_inner)
}

/// Starts a thread that other threads may wait for. Driver memory that it drops is freed on the
/// reclaiming thread, since a free can block.
pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new()
        .name(name.into())
        .spawn(|| reclaim::freeing_later(body))
        .map(drop)
        .map_err(|error| Error::system("pthread_create", &error))
}

/// Polls `is_done`, and sleeps longer between polls as the wait grows. The wait ends at most a few
/// percent late, and a long one costs a thousand wake-ups a second.
pub(crate) fn doze_until(mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_done()? {
        let nap = start.elapsed() / 64;
        thread::sleep(nap.clamp(Duration::from_micros(1), Duration::from_millis(1)));
    }
    Ok(())
}
