//! How a rank waits: it spins, then yields, then sleeps, and in the end gives up.

use std::{
    hint, thread,
    time::{Duration, Instant},
};

use super::{Pace, Pause};
use crate::interrupt;

/// How many times a wait spins, which takes about ten microseconds in all.
const SPINS: u32 = 400;

/// A yield that takes longer than this has run another thread, so this core is shared.
const SWITCH: Duration = Duration::from_nanos(1500);

/// How long a wait yields. Waking from a sleep takes about a tenth of it.
const YIELDING: Duration = Duration::from_micros(500);

/// A yield that takes longer than `SLICE` has lost a whole time slice to a busy thread. A sleeping thread
/// would have got the core back when it was woken, so the next `SHY_WAITS` waits sleep without yielding.
const SLICE: Duration = Duration::from_millis(1);
const SHY_WAITS: u32 = 16;

/// A sleeping rank wakes this often, in case the rank that should have woken it was stopped.
const TICK: Duration = Duration::from_millis(250);

/// Every wait lasts at least this long, even if the call's time is up. This rank may itself have been
/// stopped, and would otherwise blame a peer that is only slightly behind.
const LEAST_WAIT: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub(crate) struct Patience {
    timeout: Duration,
    /// The clock isn't read until a spin has failed.
    call_began: Option<Instant>,
    wait_began: Option<Instant>,
    is_core_shared: bool,
    shy_waits: u32,
}

impl Patience {
    #[inline]
    pub(crate) fn begin_call(&mut self, timeout: Duration) {
        (self.timeout, self.call_began) = (timeout, None);
    }

    /// How much longer a call may wait, if it has run for `taken`, and its current wait has lasted `waited`.
    pub(crate) fn time_left(timeout: Duration, taken: Duration, waited: Duration) -> Duration {
        timeout.saturating_sub(taken).max(timeout.min(LEAST_WAIT).saturating_sub(waited))
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
    }
}

impl Pace for Patience {
    #[inline]
    fn spin(&mut self, mut is_over: impl FnMut() -> bool) -> bool {
        for _ in 0..if self.is_core_shared { 1 } else { SPINS } {
            if is_over() {
                return true;
            }
            hint::spin_loop();
        }
        self.wait_began = None;
        false
    }

    fn pause(&mut self) -> Pause {
        let now = Instant::now();
        let waited = now
            - *self.wait_began.get_or_insert_with(|| {
                self.shy_waits = self.shy_waits.saturating_sub(1);
                now
            });
        let taken = now - *self.call_began.get_or_insert(now);
        let left = Self::time_left(self.timeout, taken, waited);
        if left.is_zero() {
            return Pause::GiveUp;
        }
        if waited >= YIELDING || self.shy_waits > 0 {
            let sleep = |limit| Pause::Sleep(left.min(TICK).min(limit));
            return interrupt::limit(taken).map_or(Pause::GiveUp, sleep);
        }
        thread::yield_now();
        let took = now.elapsed();
        self.is_core_shared = took > SWITCH;
        if took > SLICE {
            self.shy_waits = SHY_WAITS;
        }
        Pause::Over
    }
}
