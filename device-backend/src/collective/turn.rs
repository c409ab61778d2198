//! Has a process's launches take turns, for a library that fails when two overlap.
//!
//! A launch that connects waits for its peer, who may be waiting for our next launch. So a turn runs out.

use std::{
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use crate::sync::doze_until;

const LONGEST: Duration = Duration::from_millis(200);

/// When the current turn runs out, in nanoseconds from the first.
static ENDS: AtomicU64 = AtomicU64::new(0);

pub(super) struct Turn(u64);

impl Turn {
    pub(super) fn take() -> Self {
        static FIRST: LazyLock<Instant> = LazyLock::new(Instant::now);
        let nanoseconds = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        let mut own = 0;
        let _ = doze_until(|| {
            let now = nanoseconds(FIRST.elapsed());
            own = now + nanoseconds(LONGEST);
            Ok(ENDS.fetch_update(SeqCst, SeqCst, |ends| (ends <= now).then_some(own)).is_ok())
        });
        Self(own)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let _ = ENDS.compare_exchange(self.0, 0, SeqCst, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_that_is_kept_runs_out_and_its_end_leaves_the_next_alone() {
        let began = Instant::now();
        let (first, second) = (Turn::take(), Turn::take());
        assert!(began.elapsed() >= LONGEST);
        drop(first);
        assert_eq!(ENDS.load(SeqCst), second.0);
        drop(second);
        assert_eq!(ENDS.load(SeqCst), 0);
    }
}
