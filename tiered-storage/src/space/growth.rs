//! How much memory the host tier pins, and when.

use std::time::{Duration, Instant};

use super::ALIGNMENT;
use crate::Error;

/// Small buffers share slabs of at least this length, or of a sixteenth of what is pinned already.
/// So the number of slabs grows with the logarithm of the memory.
const LEAST_SHARED: u64 = 32 << 20;
/// For how long the limit stays lowered after the host has refused memory.
const REFUSAL_LASTS: Duration = Duration::from_secs(1);

pub(crate) struct Growth {
    budget: u64,
    refusal: Option<Refusal>,
}

struct Refusal {
    /// The most that is asked for in all, meanwhile.
    ceiling: u64,
    until: Instant,
    error: Error,
}

impl Growth {
    pub(crate) fn new(budget: u64) -> Self {
        Self { budget, refusal: None }
    }

    /// The most that the slabs may take now.
    pub(crate) fn limit(&self) -> u64 {
        self.unless_refused(self.budget)
    }

    /// The limit for a buffer that fits the budget, but none of the holes that other slabs have.
    /// Each shared slab is left with less than an eighth unused, so that much more always does.
    pub(crate) fn last_resort(&self) -> u64 {
        self.unless_refused(self.budget.saturating_add(self.budget / 8))
    }

    fn unless_refused(&self, most: u64) -> u64 {
        self.refusal.as_ref().map_or(most, |it| it.ceiling.min(most))
    }

    /// The length of the next slab, for a buffer that takes `room` or for whichever come next.
    pub(crate) fn next_slab(&self, taken: u64, room: u64) -> u64 {
        let (shared, left) = (shared_len(taken), self.limit().saturating_sub(taken));
        let len = match room {
            // A remainder would be of little use.
            _ if left <= shared * 2 => left,
            // A large buffer has a slab of its own, which leaves no hole behind it.
            _ if room >= shared / 8 => room,
            _ => shared,
        };
        len.min(left) / ALIGNMENT * ALIGNMENT
    }

    /// Whether so little is free that the next shared slab should be on its way.
    pub(crate) fn is_low(&self, taken: u64, free: u64) -> bool {
        free < shared_len(taken) / 4 && self.limit().saturating_sub(taken) >= ALIGNMENT
    }

    /// The host has refused a slab of `len` on top of `taken`. Half of it may still be had.
    pub(crate) fn refused(&mut self, taken: u64, len: u64, error: Error, now: Instant) {
        let ceiling = (taken + len / 2).min(self.limit());
        self.refusal = Some(Refusal { ceiling, until: now + REFUSAL_LASTS, error });
    }

    /// Why the limit is below the budget.
    pub(crate) fn refusal(&self) -> Option<&Error> {
        self.refusal.as_ref().map(|it| &it.error)
    }

    pub(crate) fn forget_old_refusal(&mut self, now: impl FnOnce() -> Instant) {
        self.refusal.take_if(|it| it.until <= now());
    }
}

fn shared_len(taken: u64) -> u64 {
    (taken / 16).max(LEAST_SHARED)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_small_budget_is_one_slab_and_a_large_one_comes_in_steps() {
        assert_eq!(Growth::new(48 * MIB).next_slab(0, 512), 48 * MIB);
        let growth = Growth::new(1 << 40);
        assert_eq!(growth.next_slab(0, 512), 32 * MIB);
        assert_eq!(growth.next_slab(0, 5 * MIB), 5 * MIB);
        assert_eq!(growth.next_slab(16 << 30, 5 * MIB), 1 << 30);
    }

    #[test]
    fn a_refusal_halves_what_is_asked_for_and_passes() {
        let (mut growth, now) = (Growth::new(1 << 40), Instant::now());
        growth.refused(64 * MIB, 32 * MIB, Error::Invalid("no".into()), now);
        growth.forget_old_refusal(|| now);
        assert_eq!((growth.next_slab(64 * MIB, 512), growth.last_resort()), (16 * MIB, 80 * MIB));
        growth.forget_old_refusal(|| now + REFUSAL_LASTS);
        assert_eq!(growth.limit(), 1 << 40);
    }
}
