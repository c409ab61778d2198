//! What a run measured, as plain data that a rank can hand to the launcher.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};
use tiered_storage::{Stats, Tier};

use super::footprint::Footprint;

/// The order of the arrays below.
const TIERS: [Tier; 3] = [Tier::File, Tier::Host, Tier::Device];

/// The size of some data, and what it takes where some of it is coded.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Bytes {
    pub(crate) plain: u64,
    pub(crate) stored: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Figures {
    pub(crate) passes: Vec<Duration>,
    /// From tier to tier, in the timed passes.
    pub(crate) moved: [[Bytes; 3]; 3],
    /// In each tier, after the timed passes.
    pub(crate) held: [Bytes; 3],
    pub(crate) peaks: [u64; 3],
    pub(crate) budgets: [u64; 3],
    pub(crate) ring: u64,
    pub(crate) fallbacks: BTreeSet<String>,
    /// Each message counts at both of its ends.
    pub(crate) ipc_messages: u64,
    /// Before the store was built.
    pub(crate) before: Footprint,
    pub(crate) after: Footprint,
}

impl Figures {
    /// `timed` is from after the passes, and `overall` from after the verification too.
    pub(crate) fn new(
        passes: Vec<Duration>,
        timed: &Stats,
        overall: &Stats,
        [before, after]: [Footprint; 2],
    ) -> Self {
        let moved =
            |from, to| Bytes { plain: timed.moved(from, to), stored: timed.moved_stored(from, to) };
        Self {
            passes,
            moved: TIERS.map(|from| TIERS.map(|to| moved(from, to))),
            held: TIERS.map(|tier| Bytes { plain: timed.plain(tier), stored: timed.used(tier) }),
            peaks: TIERS.map(|tier| overall.peak(tier)),
            budgets: TIERS.map(|tier| overall.budget(tier)),
            ring: overall.ring_size(),
            fallbacks: overall.fallbacks().iter().map(ToString::to_string).collect(),
            ipc_messages: 0,
            before,
            after,
        }
    }

    /// Adds another rank's. Bytes add up, while times and peaks are the greater of the two.
    pub(crate) fn merge(mut self, other: Self) -> Self {
        keep_greater(&mut self.passes, &other.passes);
        keep_greater(&mut self.peaks, &other.peaks);
        add(self.moved.as_flattened_mut(), other.moved.as_flattened());
        add(&mut self.held, &other.held);
        self.fallbacks.extend(other.fallbacks);
        self.ipc_messages += other.ipc_messages;
        self.after.peak_rss = self.after.peak_rss.max(other.after.peak_rss);
        self
    }
}

fn add(sums: &mut [Bytes], others: &[Bytes]) {
    for (sum, other) in sums.iter_mut().zip(others) {
        *sum = Bytes { plain: sum.plain + other.plain, stored: sum.stored + other.stored };
    }
}

fn keep_greater<T: Ord + Copy>(kept: &mut [T], others: &[T]) {
    kept.iter_mut().zip(others).for_each(|(kept, &other)| *kept = other.max(*kept));
}
