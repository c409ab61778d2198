//! What a region holds and has done.

use super::Region;
use crate::{Tier, lock};

/// A region's figures at one moment. Counts run from its creation.
#[derive(Debug, Clone, Default)]
pub struct RegionStats {
    size: u64,
    used: [u64; 3],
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
        for slab in lock(&self.0.slabs).all() {
            let (len, state) = (slab.len(), slab.buffer.state());
            stats.size += len as u64;
            for tier in [Tier::Device, Tier::Host, Tier::File] {
                let room = if tier == Tier::Device { len.next_multiple_of(page) } else { len };
                stats.used[tier as usize] += if state.is_in(tier) { room as u64 } else { 0 };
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

    /// The bytes that the slabs take up in a tier. An awake region keeps its room on the host for
    /// the next sleep, until its store needs that for something else.
    pub fn used(&self, tier: Tier) -> u64 {
        self.used[tier as usize]
    }

    /// How many times it has fallen asleep.
    pub fn sleeps(&self) -> u64 {
        self.totals.sleeps
    }

    /// How many times it has woken.
    pub fn wakes(&self) -> u64 {
        self.totals.wakes
    }

    /// The bytes that its sleeps have copied.
    pub fn saved(&self) -> u64 {
        self.totals.saved
    }

    /// The bytes that its wakes have copied.
    pub fn restored(&self) -> u64 {
        self.totals.restored
    }
}
