//! A pool's figures at one moment.

/// A pool's figures at one moment. Sizes are bytes, with blocks rounded up to the alignment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stats {
    pub(super) capacity: u64,
    pub(super) peak_capacity: u64,
    pub(super) limit: u64,
    pub(super) used: u64,
    pub(super) peak: u64,
    pub(super) largest_hole: u64,
    pub(super) blocks: usize,
    pub(super) peak_blocks: usize,
    pub(super) stream_waits: u64,
    pub(super) host_waits: u64,
}

impl Stats {
    pub(super) fn new(limit: u64) -> Self {
        Self {
            capacity: 0,
            peak_capacity: 0,
            limit,
            used: 0,
            peak: 0,
            largest_hole: 0,
            blocks: 0,
            peak_blocks: 0,
            stream_waits: 0,
            host_waits: 0,
        }
    }

    /// The memory that the pool has now.
    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// The highest that [`capacity`](Self::capacity) has been.
    pub fn peak_capacity(&self) -> u64 {
        self.peak_capacity
    }

    /// The most that the pool may grow to.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// What the live blocks add up to.
    pub fn used(&self) -> u64 {
        self.used
    }

    /// The highest that [`used`](Self::used) has been.
    pub fn peak(&self) -> u64 {
        self.peak
    }

    /// The largest block that could be allocated without growing.
    pub fn largest_hole(&self) -> u64 {
        self.largest_hole
    }

    /// How many blocks are alive.
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// The highest that [`blocks`](Self::blocks) has been.
    pub fn peak_blocks(&self) -> usize {
        self.peak_blocks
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
