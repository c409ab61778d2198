//! What a store holds and has done.

use std::time::Duration;

use crate::{Fallback, Tier};

/// A store's figures at one moment. Counts run from its creation.
#[derive(Debug, Clone)]
pub struct Stats {
    pub(crate) tiers: [Usage; 3],
    /// By source, then destination.
    pub(crate) moved: [[u64; 3]; 3],
    pub(crate) moved_stored: [[u64; 3]; 3],
    pub(crate) hits: u64,
    pub(crate) misses: u64,
    pub(crate) stalls: u64,
    pub(crate) stall_time: Duration,
    pub(crate) evictions: u64,
    pub(crate) pinned: u64,
    pub(crate) reserved: u64,
    pub(crate) ring_size: u64,
    pub(crate) fallbacks: Vec<Fallback>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Usage {
    pub(crate) used: u64,
    /// How much more its copies would take if they were plain.
    pub(crate) saved: u64,
    pub(crate) peak: u64,
    pub(crate) budget: u64,
}

impl Stats {
    pub(crate) fn new() -> Self {
        Self {
            tiers: Default::default(),
            moved: [[0; 3]; 3],
            moved_stored: [[0; 3]; 3],
            hits: 0,
            misses: 0,
            stalls: 0,
            stall_time: Duration::ZERO,
            evictions: 0,
            pinned: 0,
            reserved: 0,
            ring_size: 0,
            fallbacks: Vec::new(),
        }
    }

    /// The bytes that buffers take up in a tier, as they are stored. The caller's own files and
    /// memory don't count.
    pub fn used(&self, tier: Tier) -> u64 {
        self.tiers[tier as usize].used
    }

    /// What [`used`](Self::used) would be if no copy were [coded](crate::Coding).
    pub fn plain(&self, tier: Tier) -> u64 {
        self.used(tier) + self.tiers[tier as usize].saved
    }

    /// The most that [`used`](Self::used) has been.
    pub fn peak(&self, tier: Tier) -> u64 {
        self.tiers[tier as usize].peak
    }

    /// The most that [`used`](Self::used) can be, which is `u64::MAX` if only the disk limits it.
    /// What buffers still hold beyond a device budget that was lowered counts towards it.
    pub fn budget(&self, tier: Tier) -> u64 {
        self.tiers[tier as usize].budget
    }

    /// The plain bytes that finished moves have carried along one route. A load to the device that
    /// leaves a copy on the host counts towards both, and the caller's spans count as the device.
    pub fn moved(&self, from: Tier, to: Tier) -> u64 {
        self.moved[from as usize][to as usize]
    }

    /// The bytes that were really transferred from one tier to another. They are fewer than
    /// [`moved`](Self::moved) where copies are coded.
    pub fn moved_stored(&self, from: Tier, to: Tier) -> u64 {
        self.moved_stored[from as usize][to as usize]
    }

    /// How many buffers were in the right tier when a lease was asked for, or in memory when a
    /// scatter was.
    pub fn hits(&self) -> u64 {
        self.hits
    }

    /// How many buffers were not yet in that place, including those that were being loaded.
    pub fn misses(&self) -> u64 {
        self.misses
    }

    /// How many requests for leases could not be granted at once.
    pub fn stalls(&self) -> u64 {
        self.stalls
    }

    /// The total time for which those requests waited. A stream's wait for a queued upload doesn't
    /// count.
    pub fn stall_time(&self) -> Duration {
        self.stall_time
    }

    /// How many times a buffer was chosen to leave a tier, to make room.
    pub fn evictions(&self) -> u64 {
        self.evictions
    }

    /// The memory that the driver has given for the device budget, in whole pages.
    pub fn reserved(&self) -> u64 {
        self.reserved
    }

    /// The memory that is pinned for the host tier: what buffers use, and what is kept for the next.
    pub fn pinned(&self) -> u64 {
        self.pinned
    }

    /// The pinned memory that is kept for file transfers, besides the host budget.
    pub fn ring_size(&self) -> u64 {
        self.ring_size
    }

    /// The slower paths that the store has fallen back to, each with its reason.
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.fallbacks
    }
}
