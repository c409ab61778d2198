//! Lets a forked child use the host backend, whatever its parent's other threads were doing.
//!
//! The child has none of those threads. So it must not inherit a lock that one of them holds, or pass
//! its frees to one of them.

use std::sync::MutexGuard;

use crate::{
    collective::flights,
    driver_lock,
    memory::reclaim,
    process::{hold_across_forks, registrations},
};

type Held = (
    flights::PausedFlights,
    reclaim::PausedFrees,
    MutexGuard<'static, driver_lock::Holder>,
    MutexGuard<'static, registrations::Ranges>,
);

/// Installs the fork handlers. Call it before any of the locks in [`Held`] is first taken.
pub(crate) fn watch() {
    hold_across_forks!(Held = take_locks(), forget_other_threads);
}

fn take_locks() -> Held {
    (flights::pause(), reclaim::pause(), driver_lock::holder(), registrations::pinned())
}

fn forget_other_threads((flights, frees, mut holder, _pinned): Held) {
    flights.forget();
    frees.forget();
    holder.forget_other_threads();
}
