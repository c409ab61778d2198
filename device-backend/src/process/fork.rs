//! Lets a forked child use the host backend, whatever its parent's other threads were doing.
//!
//! The child has none of those threads. So it must not inherit a lock that one of them holds, or pass
//! its frees to one of them.

use std::{
    cell::RefCell,
    sync::{MutexGuard, Once},
};

use crate::{collective::flights, driver_lock, memory::reclaim, process::registrations};

type Held = (
    flights::PausedFlights,
    reclaim::PausedFrees,
    MutexGuard<'static, driver_lock::Holder>,
    MutexGuard<'static, registrations::Ranges>,
);

thread_local! {
    /// The locks are held across a fork, so that the child finds their data consistent.
    static FORKING: RefCell<Option<Held>> = const { RefCell::new(None) };
}

/// Installs the fork handlers. Call it before any of the locks in [`Held`] is first taken.
pub(crate) fn watch() {
    static WATCHING: Once = Once::new();
    WATCHING.call_once(|| {
        // SAFETY: the handlers live as long as this code is loaded, and libc forgets them after that.
        unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) };
    });
}

extern "C" fn before() {
    let _ = FORKING.try_with(|held| {
        held.replace(Some((
            flights::pause(),
            reclaim::pause(),
            driver_lock::holder(),
            registrations::pinned(),
        )))
    });
}

extern "C" fn parent() {
    let _ = FORKING.try_with(RefCell::take);
}

extern "C" fn child() {
    if let Ok(Some((flights, frees, mut holder, _pinned))) = FORKING.try_with(RefCell::take) {
        flights.forget();
        frees.forget();
        holder.forget_other_threads();
    }
}
