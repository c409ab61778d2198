//! Catches panics in users' code.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
};

/// Runs `body`, and returns `None` if it panics. It never unwinds.
///
/// The panic's payload is the user's value too, and its destructor may panic again. That panic is also
/// caught, since it could end a thread that owns the buffers of queued work.
#[inline]
pub fn contain<T>(body: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(body))
        .map_err(|payload| mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload)))))
        .ok()
}
