//! What can go wrong in a group.

use std::{fmt, io, sync::Arc, time::Duration};

use device_backend::ByteSize;

use crate::{Failed, TensorSpec};

/// The result of an operation on a group.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why joining a group, or a call on one, failed.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A rank's process ended while it was in the group.
    #[error("rank {rank} died")]
    #[non_exhaustive]
    Died {
        /// The rank.
        rank: usize,
    },

    /// A rank dropped its group, and so can't take part in the call.
    #[error("rank {rank} has left the group")]
    #[non_exhaustive]
    Left {
        /// The rank.
        rank: usize,
    },

    /// A deadline passed, this rank's or another's.
    #[error("timed out after {waited:.1?} waiting for {}", Ranks(missing))]
    #[non_exhaustive]
    Timeout {
        /// The ranks that didn't arrive. On the network route, a collective lists all its peers.
        ///
        /// The list is empty only if a join got no answer from the first rank to arrive, and couldn't
        /// tell which rank that is.
        missing: Vec<usize>,
        /// The timeout that ran out.
        waited: Duration,
    },

    /// A rank used its [`AbortHandle`](crate::AbortHandle).
    #[error("rank {rank} aborted the group")]
    #[non_exhaustive]
    Aborted {
        /// The rank.
        rank: usize,
    },

    /// Another rank failed with a local error, such as an invalid argument.
    #[error("rank {rank} failed, and its own error says why")]
    #[non_exhaustive]
    PeerFailed {
        /// The rank.
        rank: usize,
    },

    /// Two ranks made different calls.
    #[error("rank {rank} called {call}, but rank {other_rank} called {other_call}")]
    #[non_exhaustive]
    Mismatch {
        /// One rank.
        rank: usize,
        /// A description of its call.
        call: String,
        /// A rank that disagrees.
        other_rank: usize,
        /// That rank's call.
        other_call: String,
    },

    /// The next message isn't what the receiver expects, or doesn't fit. It stays in the channel.
    #[error("the next message on {key:?} is {found}, and the receiver expects {expected}")]
    #[non_exhaustive]
    Unexpected {
        /// The channel's key.
        key: String,
        /// A description of what the receiver expects.
        expected: String,
        /// The message.
        found: Box<TensorSpec>,
    },

    /// On the network route, the next message from that rank has another key. The message isn't
    /// consumed.
    #[error(
        "the next message from rank {rank} is for {next:?}, not {key:?}: between hosts, keys are received in the order in which they are sent"
    )]
    #[non_exhaustive]
    OutOfTurn {
        /// The key that was asked for, followed by ` (reverse)` for a reverse channel.
        key: String,
        /// The next message's key, in the same form.
        next: String,
        /// The sender.
        rank: usize,
    },

    /// On the network route, NCCL or RCCL has failed or lost a connection. This is how a rank's death
    /// is reported there.
    #[error("lost the connection to {}: {source}", Ranks(ranks))]
    #[non_exhaustive]
    Unreachable {
        /// The other ranks of the call. The library doesn't report which of them failed.
        ranks: Vec<usize>,
        /// The library's error.
        source: device_backend::Error,
    },

    /// Two ranks gave different sizes for one group.
    #[error(
        "rank {rank} joined with a group size of {size}, but rank {other_rank} with {other_size}"
    )]
    #[non_exhaustive]
    SizeMismatch {
        /// One rank.
        rank: usize,
        /// The size that it gave.
        size: usize,
        /// A rank that disagrees.
        other_rank: usize,
        /// The size that the other rank gave.
        other_size: usize,
    },

    /// A running process has already joined the group with that rank. The existing group isn't
    /// affected.
    #[error("rank {rank} of the group {name:?} is taken; give each job a name of its own")]
    #[non_exhaustive]
    RankTaken {
        /// The group's name.
        name: String,
        /// The rank.
        rank: usize,
    },

    /// A process of another Unix user owns the socket at which the group meets.
    #[error("the group {name:?} belongs to user {owner}, and this is user {user}")]
    #[non_exhaustive]
    NotOurs {
        /// The group's name.
        name: String,
        /// The user id of that process.
        owner: u32,
        /// This process's effective user id.
        user: u32,
    },

    /// A message from a peer, or the group's shared memory, holds invalid data.
    #[error("invalid data from a peer: {reason}")]
    #[non_exhaustive]
    Corrupt {
        /// What is wrong with it.
        reason: String,
    },

    /// The group or the channel can no longer be used. Any failed call ends a group, and a failure in
    /// the middle of a message ends a channel.
    #[error("the group or channel has ended, because an earlier call failed: {cause}")]
    #[non_exhaustive]
    Ended {
        /// That call's error.
        cause: Box<Error>,
    },

    /// There is too little memory for a group buffer or a message. The group and its channels remain
    /// usable.
    #[error("no room for a buffer of {}: {place} has {} free", ByteSize(*asked), ByteSize(*free))]
    #[non_exhaustive]
    OutOfMemory {
        /// The bytes that were asked for.
        asked: u64,
        /// The memory or the limit that is too small.
        place: &'static str,
        /// The bytes that it has left.
        free: u64,
    },

    /// An argument, or a launcher's environment variable, can't be used.
    #[error("{0}")]
    Invalid(String),

    /// The operating system refused or failed a call.
    #[error("can't {action}: {source}")]
    #[non_exhaustive]
    Io {
        /// The action that failed.
        action: String,
        /// The operating system's error.
        source: Arc<io::Error>,
    },

    /// The group's shared memory couldn't be made or mapped.
    #[error(transparent)]
    Segment(#[from] shm_core::Error),

    /// The device refused or failed, or submitted work panicked.
    #[error(transparent)]
    Device(#[from] device_backend::Error),
}

impl Error {
    /// Translates the ranks in a subgroup's error. The subgroup's rank `r` is `ranks[r]` in the whole
    /// group.
    pub(crate) fn renumbered(mut self, ranks: &[usize]) -> Self {
        let renumber = |rank: &mut usize| *rank = ranks.get(*rank).copied().unwrap_or(*rank);
        match &mut self {
            Self::Died { rank }
            | Self::Left { rank }
            | Self::Aborted { rank }
            | Self::PeerFailed { rank } => renumber(rank),
            Self::Timeout { missing, .. } => missing.iter_mut().for_each(renumber),
            Self::Ended { cause } => **cause = cause.clone().renumbered(ranks),
            _ => {}
        }
        self
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.into_parts().0
    }
}

impl<T> From<device_backend::Failed<T>> for Error {
    fn from(failed: device_backend::Failed<T>) -> Self {
        Self::Device(failed.into())
    }
}

struct Ranks<'a>(&'a [usize]);

impl fmt::Display for Ranks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((first, rest)) = self.0.split_first() else {
            return f.write_str("the first rank to join, which doesn't answer");
        };
        write!(f, "rank {first}")?;
        rest.iter().try_for_each(|rank| write!(f, ", rank {rank}"))
    }
}

/// For `map_err`.
pub(crate) fn failed<E: Into<io::Error>>(action: impl fmt::Display) -> impl FnOnce(E) -> Error {
    move |source| Error::Io { action: action.to_string(), source: Arc::new(source.into()) }
}

/// Returns [`Error::Invalid`] with that message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($message)*)));
        }
    };
}
pub(crate) use require;
