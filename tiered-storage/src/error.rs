//! What can go wrong in a store.

use std::{io, path::PathBuf, sync::Arc};

use device_backend::ByteSize;

use crate::CheckpointProblem;

/// The result of an operation on a store.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a store failed.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device refused or failed.
    #[error(transparent)]
    Device(#[from] device_backend::Error),

    /// The operating system refused or failed a call on a file.
    #[error("can't {action} {}: {source}", path.display())]
    #[non_exhaustive]
    Io {
        /// What was tried, such as `read`.
        action: &'static str,
        /// The file, or the directory of a spill file.
        path: PathBuf,
        /// The system's answer.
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

    /// The disk or the quota of a spill directory is full.
    #[error(
        "no room to spill {} in {}, which has {} left; free some space or add a spill directory",
        ByteSize(*asked), path.display(), ByteSize(*free)
    )]
    #[non_exhaustive]
    DiskFull {
        /// The spill directory.
        path: PathBuf,
        /// The bytes to write.
        asked: u64,
        /// The bytes that were left.
        free: u64,
    },

    /// Spilled data came back different from what was written.
    #[error(
        "spilled data in {} is corrupt at byte {offset}: checksum {found:#010x}, expected {expected:#010x}",
        path.display()
    )]
    #[non_exhaustive]
    Corrupt {
        /// The spill directory.
        path: PathBuf,
        /// Where the bad chunk starts in the spill file.
        offset: u64,
        /// The checksum of what was written.
        expected: u32,
        /// The checksum of what was read.
        found: u32,
    },

    /// A file that the store reads was modified in place after it was opened.
    #[error("{} changed after it was opened ({change}); open it again", path.display())]
    #[non_exhaustive]
    FileChanged {
        /// The file.
        path: PathBuf,
        /// What differs: its size or its modification time, before and after.
        change: String,
    },
}

impl Error {
    pub(crate) fn io(action: &'static str, path: impl Into<PathBuf>, source: io::Error) -> Self {
        Self::Io { action, path: path.into(), source: Arc::new(source) }
    }
}
