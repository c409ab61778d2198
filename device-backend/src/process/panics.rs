//! Keeps the panics of users' code out of ours.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
};

/// Runs `body`, and gives `None` if it panics. It never unwinds.
///
/// What a panic carries is the user's too, and may panic again as it is dropped. That would end a
/// thread that owns the buffers of queued work.
#[inline]
pub fn contain<T>(body: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(body))
        .map_err(|payload| mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload)))))
        .ok()
}
