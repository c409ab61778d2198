//! What can go wrong in a pool.

use device_backend::ByteSize;

use crate::RangeError;

/// The result of an operation on a pool.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a pool failed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No hole can hold the block. Every dropped block counts as free, whatever its streams are
    /// still doing, so waiting for them won't help.
    #[error(
        "the pool has no room for {}: {} of {} is free, and the largest hole is {}; \
         drop some blocks or raise the capacity",
        ByteSize(*asked), ByteSize(*free), ByteSize(*capacity), ByteSize(*largest_hole)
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
    },

    /// A setting or an argument can't be used.
    #[error("{0}")]
    Invalid(String),

    /// The device failed, or has too little memory for the pool.
    #[error(transparent)]
    Device(#[from] device_backend::Error),
}

impl From<RangeError> for Error {
    fn from(error: RangeError) -> Self {
        match error {
            RangeError::NoRoom { asked, free, largest_hole, capacity } => {
                Self::OutOfMemory { asked, free, largest_hole, capacity }
            }
            RangeError::BadAlignment(_) => Self::Invalid(error.to_string()),
        }
    }
}
