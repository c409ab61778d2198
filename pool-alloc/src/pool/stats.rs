//! A pool's figures at one moment.

/// A pool's figures at one moment. Sizes are bytes, with blocks rounded up to the alignment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stats {
    pub(super) capacity: u64,
    pub(super) used: u64,
    pub(super) peak: u64,
    pub(super) largest_hole: u64,
    pub(super) blocks: usize,
    pub(super) stream_waits: u64,
    pub(super) host_waits: u64,
}

impl Stats {
    /// The most that the blocks can add up to.
    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// What the live blocks add up to.
    pub fn used(&self) -> u64 {
        self.used
    }

    /// The highest that [`used`](Self::used) has been.
    pub fn peak(&self) -> u64 {
        self.peak
    }

    /// The largest block that could be allocated.
    pub fn largest_hole(&self) -> u64 {
        self.largest_hole
    }

    /// How many blocks are alive.
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// How many allocations made their stream wait for another.
    pub fn stream_waits(&self) -> u64 {
        self.stream_waits
    }

    /// How many allocations made the calling thread wait for a stream.
    pub fn host_waits(&self) -> u64 {
        self.host_waits
    }
}
