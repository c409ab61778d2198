//! What can go wrong with a segment.

use std::{fmt, io, sync::Arc, time::Duration};

use device_backend::ByteSize;

/// The result of an operation on a segment.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a segment failed.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Error {
    /// There is too little memory for the segment's pages.
    #[non_exhaustive]
    NoSpace {
        /// The bytes that were asked for.
        asked: u64,
        /// What is too small: `/dev/shm`, the host's memory, or the limit on a file's size.
        place: &'static str,
        /// The bytes that it has left.
        free: u64,
        /// The bytes that it has in all.
        total: u64,
        /// What to change.
        remedy: &'static str,
    },

    /// A segment of that name has a holder that is alive.
    #[non_exhaustive]
    Exists {
        /// The name.
        name: String,
    },

    /// No segment of that name, with a live holder and room for a peer, appeared in time.
    #[non_exhaustive]
    NotFound {
        /// The name.
        name: String,
        /// How long the call waited.
        waited: Duration,
    },

    /// The name belongs to another user.
    #[non_exhaustive]
    NotOurs {
        /// The name.
        name: String,
        /// The id of the file's owner.
        owner: u32,
        /// This process's effective user id.
        user: u32,
    },

    /// The file isn't a whole segment of this version. It is left as it is.
    #[non_exhaustive]
    Foreign {
        /// The file's path, or the descriptor.
        what: String,
        /// What is wrong with it.
        reason: String,
    },

    /// An access doesn't lie inside the segment.
    #[non_exhaustive]
    OutOfBounds {
        /// Where the access starts.
        offset: usize,
        /// Its length.
        len: usize,
        /// The segment's length.
        size: usize,
    },

    /// A name, a size or another argument can't be used.
    Invalid(String),

    /// The operating system refused or failed a call.
    #[non_exhaustive]
    Io {
        /// What was tried.
        action: String,
        /// The system's answer.
        source: Arc<io::Error>,
    },

    /// The device refused or failed.
    Device(device_backend::Error),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoSpace { asked, place, free, total, remedy } => {
                let [asked, free, total] = [*asked, *free, *total].map(ByteSize);
                write!(
                    f,
                    "no room for a segment of {asked}: {place} has {free} free of {total}; {remedy}"
                )
            }
            Self::Exists { name } => write!(
                f,
                "the segment {name:?} exists and is in use; attach to it, or choose another name"
            ),
            Self::NotFound { name, waited } => write!(
                f,
                "no segment {name:?} appeared within {waited:?}; its creator may have ended, or \
                 all the peers that it expects may have attached"
            ),
            Self::NotOurs { name, owner, user } => {
                write!(f, "the segment {name:?} belongs to user {owner}, and this is user {user}")
            }
            Self::Foreign { what, reason } => write!(f, "{what} isn't a usable segment: {reason}"),
            Self::OutOfBounds { offset, len, size } => {
                write!(f, "{len} bytes at offset {offset} don't fit in {size} bytes")
            }
            Self::Invalid(message) => f.write_str(message),
            Self::Io { action, source } => write!(f, "can't {action}: {source}"),
            Self::Device(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Io { source, .. } => Some(&**source),
            Self::Device(error) => error.source(),
            _ => None,
        }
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

/// For `map_err`.
pub(crate) fn failed(action: impl fmt::Display) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Io { action: action.to_string(), source: Arc::new(source) }
}

/// The result of a system call that answers with a negative number and `errno`.
pub(crate) fn check(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
