//! What can go wrong in a store.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use device_backend::{ByteSize, process::contain};

use crate::{CheckpointProblem, Failed, Tier};

/// The result of an operation on a store.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a store failed.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device refused or failed.
    #[error(transparent)]
    Device(#[from] device_backend::Error),

    /// What was asked for can never fit the tier's budget.
    #[error(
        "{what} needs {} ({asked} bytes) of {tier} memory, but the budget is {} ({budget} bytes); \
         raise `{setting}`",
        ByteSize(*asked), ByteSize(*budget)
    )]
    #[non_exhaustive]
    TooLarge {
        /// The buffer, or the set of them.
        what: String,
        /// The tier that was asked for.
        tier: Tier,
        /// The bytes that were asked for.
        asked: u64,
        /// The tier's budget.
        budget: u64,
        /// The builder's method that sets that budget.
        setting: &'static str,
    },

    /// Leases and pins left no room in a tier, and `lease_timeout` ran out.
    #[error(
        "no room for {} in one piece in the {tier} budget of {} after {waited:?}: leases and pins \
         hold {} ({holders}); drop some, or raise `{setting}`",
        ByteSize(*asked), ByteSize(*budget), ByteSize(*held)
    )]
    #[non_exhaustive]
    NoRoom {
        /// The tier that was asked for.
        tier: Tier,
        /// The bytes that were needed in one piece.
        asked: u64,
        /// The tier's budget.
        budget: u64,
        /// The bytes that can't be evicted.
        held: u64,
        /// The largest buffers among them.
        holders: String,
        /// How long the request waited.
        waited: Duration,
        /// The builder's method that sets the budget.
        setting: &'static str,
    },

    /// The request conflicts with a lease on the buffer, and `lease_timeout` ran out.
    #[error("{buffer} was still leased after {waited:?}; drop the lease, or raise `lease_timeout`")]
    #[non_exhaustive]
    Leased {
        /// The buffer.
        buffer: String,
        /// How long the request waited.
        waited: Duration,
    },

    /// The buffer was read, but was never written, was discarded, or its last write failed.
    #[error("{buffer} holds no data; write to it first")]
    #[non_exhaustive]
    Empty {
        /// The buffer.
        buffer: String,
    },

    /// A write lease was asked for where the buffer's copy is memory that was lent for reading.
    #[error(
        "{buffer} is in {tier} memory that was lent for reading; lend it mutably, or move the buffer out first"
    )]
    #[non_exhaustive]
    ReadOnly {
        /// The buffer.
        buffer: String,
        /// The tier of the lent memory.
        tier: Tier,
    },

    /// The buffer would have been changed while a [`RowCache`](crate::RowCache) has rows of it.
    #[error("{buffer} can't be changed while a row cache has rows of it; drop the cache first")]
    #[non_exhaustive]
    Cached {
        /// The buffer.
        buffer: String,
    },

    /// An index of a gather was out of range. Its row of the output is filled with zeros.
    #[error("index {index} is out of range for a table of {rows} rows")]
    #[non_exhaustive]
    NoSuchRow {
        /// The call's first index that was out of range.
        index: i64,
        /// How many rows the table has.
        rows: usize,
    },

    /// An argument can't be used, such as a buffer of another store.
    #[error("{0}")]
    Invalid(String),

    /// The operating system refused or failed a call on a file.
    #[error("can't {action} {}: {source}", path.display())]
    #[non_exhaustive]
    Io {
        /// What was tried, such as `read`.
        action: String,
        /// The file, or the directory of a spill file.
        path: PathBuf,
        /// The operating system's error.
        source: Arc<io::Error>,
    },

    /// A checkpoint is damaged, incomplete or in another format.
    #[error("can't load {}: {problem}", path.display())]
    #[non_exhaustive]
    Checkpoint {
        /// The file or the folder that is at fault.
        path: PathBuf,
        /// What is wrong with it.
        problem: CheckpointProblem,
    },

    /// Data had to go to disk, and the store has no spill directory.
    #[error("{} must go to disk, but the store has no spill directory; set `spill_dir`", ByteSize(*asked))]
    #[non_exhaustive]
    NoSpillDir {
        /// The bytes to write.
        asked: u64,
    },

    /// A disk is full, or every spill directory's disk or quota is.
    #[error(
        "no room to write {} to {}: {} are left; free some space, or for a spill raise a quota or \
         add a directory",
        ByteSize(*asked), path.display(), ByteSize(*free)
    )]
    #[non_exhaustive]
    DiskFull {
        /// One of the spill directories, or the file that was being saved.
        path: PathBuf,
        /// The bytes to write.
        asked: u64,
        /// The bytes that were left.
        free: u64,
    },

    /// Spilled or saved data came back different from what was written.
    #[error(
        "data in {} is corrupt at byte {offset}: checksum {found:#010x}, expected \
         {expected:#010x}; {advice}",
        path.display()
    )]
    #[non_exhaustive]
    Corrupt {
        /// The spill directory, or the saved file.
        path: PathBuf,
        /// Where the bad chunk starts in the file.
        offset: u64,
        /// The checksum of what was written.
        expected: u32,
        /// The checksum of what was read.
        found: u32,
        /// What to do about it.
        advice: &'static str,
    },

    /// A file that the store reads was modified in place after it was opened.
    #[error("{} changed after it was opened ({change}); open it again", path.display())]
    #[non_exhaustive]
    FileChanged {
        /// The file.
        path: PathBuf,
        /// What was noticed, such as its size before and after.
        change: String,
    },

    /// A cache lacked some pages of a load, or found them damaged. The others have been loaded.
    #[error(
        "the cache lacks {} of the pages, the first at index {} of the keys; compute them again",
        places.len(), places.first().unwrap_or(&0)
    )]
    #[non_exhaustive]
    PagesMissing {
        /// Their indices in the list of keys, in ascending order.
        places: Vec<usize>,
    },

    /// A call on a cache made no progress for as long as its timeout.
    #[error("the cache has waited {waited:?} for {what}; if that is only slow, raise `timeout`")]
    #[non_exhaustive]
    Timeout {
        /// What it waited for.
        what: String,
        /// For how long.
        waited: Duration,
    },

    /// A cache's directory was made by a later release.
    #[error(
        "{} holds a cache in format {version}, which is newer than this release reads; upgrade \
         memlane, or choose another directory",
        path.display()
    )]
    #[non_exhaustive]
    CacheFormat {
        /// The directory.
        path: PathBuf,
        /// The version of its format.
        version: u32,
    },
}

impl Error {
    pub(crate) fn io(action: &str, path: impl Into<PathBuf>, source: io::Error) -> Self {
        Self::Io { action: action.into(), path: path.into(), source: Arc::new(source) }
    }

    pub(crate) fn corrupt_save(
        path: impl Into<PathBuf>,
        offset: u64,
        expected: u32,
        found: u32,
    ) -> Self {
        let advice = "restore the file from a copy, or if it was edited on purpose, save it again \
                      with the safetensors library, without the metadata key `memlane.checksums`";
        Self::Corrupt { path: path.into(), offset, expected, found, advice }
    }
}

/// Runs `call`, and turns a panic into an error, so that whoever waits for the outcome gets one.
pub(crate) fn contained<T, E: Into<Error>>(call: impl FnOnce() -> Result<T, E>) -> Result<T> {
    contain(call).ok_or(device_backend::Error::Panicked)?.map_err(Into::into)
}

impl<T> From<device_backend::Failed<T>> for Error {
    fn from(failed: device_backend::Failed<T>) -> Self {
        Self::Device(failed.into())
    }
}

impl<T> From<Failed<T>> for Error {
    fn from(failed: Failed<T>) -> Self {
        failed.into_parts().0
    }
}
