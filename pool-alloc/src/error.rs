//! What can go wrong in a pool.

use std::fmt;
use std::sync::Arc;

use device_backend::ByteSize;

use crate::{BlockInfo, RangeError};

/// The result of an operation on a pool.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a pool failed.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Error {
    /// No hole can hold the block. Every dropped block counts as free, whatever its streams are
    /// still doing, so waiting for them won't help.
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
        /// The blocks to drop to make room with the fewest bytes freed. Only the largest eight are
        /// listed, largest first.
        in_the_way: Vec<BlockInfo>,
    },

    /// The address wasn't returned by `into_raw`, or has been taken back already.
    #[non_exhaustive]
    BadAddress {
        /// The address.
        addr: u64,
        /// What is wrong with the address.
        fault: AddressFault,
    },

    /// The pool's hook refused a new region.
    #[non_exhaustive]
    Hook {
        /// The region's length.
        len: u64,
        /// The hook's error.
        source: Arc<dyn std::error::Error + Send + Sync>,
    },

    /// A trace's text can't be read.
    #[non_exhaustive]
    Trace {
        /// Counted from 1.
        line: usize,
        /// What is wrong with it.
        reason: String,
    },

    /// A handle's block has been dropped, or its pool has gone.
    #[cfg(feature = "shm")]
    #[non_exhaustive]
    Stale {
        /// Where the block was in its segment.
        offset: usize,
        /// Its length.
        len: usize,
    },

    /// A segment can't be made or attached to.
    #[cfg(feature = "shm")]
    Segment(shm_core::Error),

    /// A setting or an argument can't be used.
    Invalid(String),

    /// The device failed, or has too little memory for the pool.
    Device(device_backend::Error),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutOfMemory { asked, free, largest_hole, capacity, limit, in_the_way } => {
                let [asked, free, hole, capacity] =
                    [*asked, *free, *largest_hole, *capacity].map(ByteSize);
                write!(
                    f,
                    "the pool has no room for {asked}: {free} of {capacity} is free, and the \
                     largest hole is {hole}; {}",
                    remedy(*limit, in_the_way)
                )
            }
            Self::BadAddress { addr, fault } => write!(f, "can't take back {addr:#x}: {fault}"),
            Self::Hook { len, source } => {
                write!(f, "the pool's hook refused a region of {}: {source}", ByteSize(*len))
            }
            Self::Trace { line, reason } => write!(f, "line {line} of the trace: {reason}"),
            #[cfg(feature = "shm")]
            Self::Stale { offset, len } => write!(
                f,
                "the handle to {len} bytes at offset {offset} is stale: its block or its pool has gone"
            ),
            #[cfg(feature = "shm")]
            Self::Segment(error) => error.fmt(f),
            Self::Invalid(message) => f.write_str(message),
            Self::Device(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Hook { source, .. } => Some(&**source),
            #[cfg(feature = "shm")]
            Self::Segment(error) => error.source(),
            Self::Device(error) => error.source(),
            _ => None,
        }
    }
}

/// Why an address can't be freed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum AddressFault {
    /// It isn't in the pool.
    Unknown,
    /// It is inside a block.
    #[non_exhaustive]
    Interior {
        /// That block's address.
        start: u64,
    },
    /// It has been freed already, or was never allocated.
    Free,
    /// It is that of a `Block` that is alive.
    Owned,
}

impl fmt::Display for AddressFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown => f.write_str("it isn't in this pool"),
            Self::Interior { start } => {
                write!(f, "it is inside the block that starts at {start:#x}")
            }
            Self::Free => f.write_str("it is free already"),
            Self::Owned => f.write_str("a `Block` owns it"),
        }
    }
}

impl std::error::Error for AddressFault {}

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

#[cfg(feature = "shm")]
impl From<shm_core::Error> for Error {
    fn from(error: shm_core::Error) -> Self {
        Self::Segment(error)
    }
}

impl From<device_backend::Error> for Error {
    fn from(error: device_backend::Error) -> Self {
        Self::Device(error)
    }
}

impl<T> From<device_backend::Failed<T>> for Error {
    fn from(failed: device_backend::Failed<T>) -> Self {
        Self::Device(failed.into())
    }
}
