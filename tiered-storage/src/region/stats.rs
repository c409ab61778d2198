//! What a region holds and has done.

use super::Region;
use crate::{Tier, lock, space::footprint};

/// A region's figures at one moment. Counts run from its creation.
#[derive(Debug, Clone, Default)]
pub struct RegionStats {
    size: u64,
    used: [u64; 3],
    plain: [u64; 3],
    totals: Totals,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Totals {
    pub(super) sleeps: u64,
    pub(super) wakes: u64,
    pub(super) saved: u64,
    pub(super) restored: u64,
}

impl Region {
    /// What the region holds and has done. In a forked child every figure is zero.
    pub fn stats(&self) -> RegionStats {
        let mut stats = RegionStats::default();
        if self.is_inherited() {
            return stats;
        }
        stats.totals = *lock(&self.0.totals);
        let page = self.store().device().page_size().unwrap_or(1);
        let slabs = lock(&self.0.slabs).all();
        for slab in &slabs {
            let (id, scheduler) = (slab.buffer.id(), self.store().runtime().lock());
            stats.size += slab.len() as u64;
            for tier in Tier::ALL.into_iter().filter(|&tier| scheduler.state(id).is_in(tier)) {
                let room = |len: usize| match tier {
                    Tier::Device => len.next_multiple_of(page) as u64,
                    Tier::Host => footprint(len as u64),
                    Tier::File => len as u64,
                };
                stats.used[tier as usize] += room(scheduler.len_in(id, tier));
                stats.plain[tier as usize] += room(slab.len());
            }
        }
        stats
    }
}

impl RegionStats {
    /// The bytes that a sleep has to save: those of the slabs, with the room that is free in them.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The bytes that the slabs take up in a tier, as they are stored. An awake region keeps its
    /// room on the host for the next sleep, until its store needs that for something else.
    pub fn used(&self, tier: Tier) -> u64 {
        self.used[tier as usize]
    }

    /// What [`used`](Self::used) would be if no copy were [coded](crate::Coding).
    pub fn plain(&self, tier: Tier) -> u64 {
        self.plain[tier as usize]
    }

    /// How many times it has fallen asleep.
    pub fn sleeps(&self) -> u64 {
        self.totals.sleeps
    }

    /// How many times it has woken.
    pub fn wakes(&self) -> u64 {
        self.totals.wakes
    }

    /// The plain bytes that its sleeps have copied.
    pub fn saved(&self) -> u64 {
        self.totals.saved
    }

    /// The plain bytes that its wakes have copied.
    pub fn restored(&self) -> u64 {
        self.totals.restored
    }
}
