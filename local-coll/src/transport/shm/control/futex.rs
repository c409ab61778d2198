//! Sleeping on a word that processes share.

use std::{sync::atomic::AtomicU32, time::Duration};

use rustix::thread::futex::{self, Flags, Timespec};

use super::Bell;

/// A `Bell` that is just one futex word.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Doorbell<'a>(pub(crate) &'a AtomicU32);

impl Bell for Doorbell<'_> {
    #[inline]
    fn bell(&self) -> &AtomicU32 {
        self.0
    }

    fn sleep(&self, bell: u32, limit: Duration) {
        wait(self.0, bell, Some(limit));
    }

    fn wake(&self) {
        wake_all(self.0);
    }
}

/// Sleeps while `word` holds `expected`. It may return early, for a signal say.
pub(super) fn wait(word: &AtomicU32, expected: u32, limit: Option<Duration>) {
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    let _ = futex::wait(word, Flags::empty(), expected, limit.as_ref());
}

pub(super) fn wake_all(word: &AtomicU32) {
    let _ = futex::wake(word, Flags::empty(), i32::MAX.cast_unsigned());
}
