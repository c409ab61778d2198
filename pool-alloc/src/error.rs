//! What can go wrong in a pool.

use std::sync::Arc;

use device_backend::ByteSize;

use crate::{BlockInfo, RangeError};

/// The result of an operation on a pool.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a pool failed.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No hole can hold the block. Every dropped block counts as free, whatever its streams are
    /// still doing, so waiting for them won't help.
    #[error(
        "the pool has no room for {}: {} of {} is free, and the largest hole is {}; {}",
        ByteSize(*asked), ByteSize(*free), ByteSize(*capacity), ByteSize(*largest_hole),
        remedy(*limit, in_the_way)
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The bytes that were asked for.
        asked: u64,
        /// The sum of all holes.
        free: u64,
        /// The length of the longest hole.
        largest_hole: u64,
        /// The pool's capacity.
        capacity: u64,
        /// The most that it may grow to.
        limit: u64,
        /// The blocks in the stretch that is cheapest to clear: the largest eight, largest first.
        in_the_way: Vec<BlockInfo>,
    },

    /// An address isn't that of a block which `into_raw` gave up.
    #[error("can't take back {addr:#x}: {fault}")]
    #[non_exhaustive]
    BadAddress {
        /// The address.
        addr: u64,
        /// What it is instead.
        fault: AddressFault,
    },

    /// The pool's hook refused a new region.
    #[error("the pool's hook refused a region of {}: {source}", ByteSize(*len))]
    #[non_exhaustive]
    Hook {
        /// The region's length.
        len: u64,
        /// The hook's error.
        source: Arc<dyn std::error::Error + Send + Sync>,
    },

    /// A trace's text can't be read.
    #[error("line {line} of the trace: {reason}")]
    #[non_exhaustive]
    Trace {
        /// Counted from 1.
        line: usize,
        /// What is wrong with it.
        reason: String,
    },

    /// A handle's block has been dropped, or its pool has gone.
    #[cfg(feature = "shm")]
    #[error(
        "the handle to {len} bytes at offset {offset} is stale: its block or its pool has gone"
    )]
    #[non_exhaustive]
    Stale {
        /// Where the block was in its segment.
        offset: usize,
        /// Its length.
        len: usize,
    },

    /// A segment can't be made or attached to.
    #[cfg(feature = "shm")]
    #[error(transparent)]
    Segment(#[from] shm_core::Error),

    /// A setting or an argument can't be used.
    #[error("{0}")]
    Invalid(String),

    /// The device failed, or has too little memory for the pool.
    #[error(transparent)]
    Device(#[from] device_backend::Error),
}

/// Why an address can't be freed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AddressFault {
    /// It isn't in the pool.
    #[error("it isn't in this pool")]
    Unknown,
    /// It is inside a block.
    #[error("it is inside the block that starts at {start:#x}")]
    #[non_exhaustive]
    Interior {
        /// That block's address.
        start: u64,
    },
    /// It has been freed already, or was never allocated.
    #[error("it is free already")]
    Free,
    /// It is that of a `Block` that is alive.
    #[error("a `Block` owns it")]
    Owned,
}

fn remedy(limit: u64, in_the_way: &[BlockInfo]) -> String {
    let blocks: Vec<_> = in_the_way.iter().map(BlockInfo::to_string).collect();
    let raise = format!("raise the pool's limit of {}", ByteSize(limit));
    if blocks.is_empty() {
        raise
    } else {
        format!("drop what is in the way ({}), or {raise}", blocks.join(", "))
    }
}

impl From<RangeError> for Error {
    fn from(error: RangeError) -> Self {
        match error {
            RangeError::NoRoom { asked, free, largest_hole, capacity } => Self::OutOfMemory {
                asked,
                free,
                largest_hole,
                capacity,
                limit: capacity,
                in_the_way: Vec::new(),
            },
            RangeError::BadAlignment { .. } => Self::Invalid(error.to_string()),
        }
    }
}

impl<T> From<device_backend::Failed<T>> for Error {
    fn from(failed: device_backend::Failed<T>) -> Self {
        Self::Device(failed.into())
    }
}
