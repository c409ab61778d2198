//! Which page is the least useful, on the host and on disk alike.
//!
//! A page is new until it has been loaded, and then reused. The least recently used page goes first,
//! except that reused pages stay while they fill no more than half of the tier. So a scan, whose pages
//! are never loaded, leaves them there.

use std::{
    sync::atomic::{AtomicI64, Ordering::Relaxed},
    time::{SystemTime, UNIX_EPOCH},
};

/// When a page was last used, in nanoseconds since 1970, which processes agree on well enough.
pub(super) type Rank = i64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Use {
    pub(super) rank: Rank,
    pub(super) is_reused: bool,
}

impl Use {
    pub(super) fn and(self, other: Self) -> Self {
        Self { rank: self.rank.max(other.rank), is_reused: self.is_reused || other.is_reused }
    }
}

#[derive(Debug, Default)]
pub(super) struct Clock(AtomicI64);

impl Clock {
    /// The uses of one call's keys, by their places. The first is the latest, so that a prefix's head
    /// outlasts its tail.
    pub(super) fn uses(&self, count: usize, is_reused: bool) -> impl Fn(usize) -> Use + use<> {
        let number = |count: usize| Rank::try_from(count).unwrap_or(0);
        let now = now();
        let next = |last: Rank| now.max(last + number(count));
        let (Ok(last) | Err(last)) = self.0.try_update(Relaxed, Relaxed, |last| Some(next(last)));
        let head = next(last);
        move |place| Use { rank: head - number(place), is_reused }
    }
}

fn now() -> Rank {
    let since = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Rank::try_from(since.as_nanos()).unwrap_or(0)
}

/// Later than any rank that has been given, unless the clock has been set back.
pub(super) fn soon() -> Rank {
    now().saturating_add(1_000_000_000)
}

/// Whether the next page to go is the oldest reused one, given the oldest rank of each kind.
pub(super) fn takes_reused(new: Option<Rank>, reused: Option<Rank>, held: u64, size: u64) -> bool {
    held > size / 2 && reused.is_some_and(|reused| new.is_none_or(|new| reused < new))
}
