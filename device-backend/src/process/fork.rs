//! Lets a forked child use the host backend, whatever its parent's other threads were doing.
//!
//! It has none of those threads. So it must not inherit a lock that one holds, or leave its frees to
//! one.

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
    /// Held across a fork, so that the child finds them whole.
    static FORKING: RefCell<Option<Held>> = const { RefCell::new(None) };
}

/// Call it before any of those locks is first taken.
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
