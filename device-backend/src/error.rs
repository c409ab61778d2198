//! What can go wrong on a device.

use std::{fmt, time::Duration};

use crate::ByteSize;

/// The result of an operation on a device.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a device failed.
///
/// A backend in another crate can construct the variants that it may have to return.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The backend isn't compiled in, its driver is missing, or the machine has no card for it.
    Unavailable {
        /// The backend that was asked for.
        backend: String,
        /// What is missing, and what to change.
        reason: String,
    },

    /// The machine has devices, but none with this ordinal.
    NoSuchDevice {
        /// The backend that was asked for.
        backend: &'static str,
        /// The ordinal that was asked for.
        ordinal: usize,
        /// How many devices there are.
        count: usize,
    },

    /// The device lacks an optional ability, or refuses it in this case.
    Unsupported {
        /// The name of the ability, such as `virtual memory` or `direct I/O`.
        ability: &'static str,
        /// What is missing, or what was refused.
        reason: String,
    },

    /// The driver or the operating system has too little memory.
    OutOfMemory {
        /// `device`, `host`, or `virtual` for addresses.
        kind: &'static str,
        /// The bytes that were asked for.
        asked: u64,
        /// The bytes that were free, if that is known.
        free: Option<u64>,
    },

    /// The two sides of a copy differ in length.
    #[non_exhaustive]
    LengthMismatch {
        /// The source's length.
        from: usize,
        /// The destination's length.
        to: usize,
    },

    /// An argument can't be used, such as memory of another device.
    Invalid(String),

    /// A call into the driver or the operating system failed.
    Driver {
        /// The function that failed.
        call: &'static str,
        /// Its numeric result.
        code: i32,
        /// The driver's description of that result.
        message: String,
    },

    /// A peer didn't do its part in time.
    #[non_exhaustive]
    Timeout {
        /// What was waited for.
        what: &'static str,
        /// The timeout that ran out.
        waited: Duration,
    },

    /// The communicator was aborted, or dropped with work in flight.
    Aborted,

    /// A block of the lossless code is corrupt: its bytes don't match its header or its length.
    Damaged,

    /// The bytes were modified between the encoder's two passes, the survey and the encoding.
    Changed,

    /// The thread that ran the work panicked.
    Panicked,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unavailable { backend, reason } => {
                write!(f, "the {backend} backend is unavailable: {reason}")
            }
            Self::NoSuchDevice { backend, ordinal, count } => write!(
                f,
                "there is no {backend} device {ordinal}: this machine has {count}, numbered from 0"
            ),
            Self::Unsupported { ability, reason } => write!(f, "{ability} is unsupported: {reason}"),
            Self::OutOfMemory { kind, asked, free } => {
                write!(f, "out of {kind} memory: asked for {}", ByteSize(*asked))?;
                let Some(free) = free else { return Ok(()) };
                write!(f, ", with {} free", ByteSize(*free))?;
                if *kind == "host" {
                    f.write_str(" (a container's or cgroup's limit counts too)")?;
                }
                Ok(())
            }
            Self::LengthMismatch { from, to } => {
                write!(f, "can't copy {from} bytes into {to} bytes: the lengths must be equal")
            }
            Self::Invalid(message) => f.write_str(message),
            Self::Driver { call, code, message } => {
                write!(f, "{call} failed: {message} (code {code})")
            }
            Self::Timeout { what, waited } => write!(
                f,
                "{what} timed out after {waited:?}: check that every rank is running and reachable"
            ),
            Self::Aborted => f.write_str("the communicator was aborted; make a new one"),
            Self::Damaged => {
                f.write_str("a coded block is damaged; check the memory or the disk that held it")
            }
            Self::Changed => f.write_str(
                "the bytes changed while they were being encoded; let the work that writes them end first",
            ),
            Self::Panicked => f.write_str("the work was interrupted by a panic"),
        }
    }
}

impl std::error::Error for Error {}

impl Error {
    pub(crate) fn system(call: &'static str, error: &std::io::Error) -> Self {
        Self::Driver { call, code: error.raw_os_error().unwrap_or(0), message: error.to_string() }
    }

    /// Turns any error into the reason why `ability` is unsupported, so that callers fall back.
    pub(crate) fn into_unsupported(self, ability: &'static str) -> Self {
        match self {
            Self::Unsupported { reason, .. } => Self::Unsupported { ability, reason },
            other => Self::Unsupported { ability, reason: other.to_string() },
        }
    }

    pub(crate) fn out_of_addresses(len: usize) -> Self {
        Self::OutOfMemory { kind: "virtual", asked: len as u64, free: None }
    }
}

#[cfg(any(feature = "cuda", feature = "rocm"))]
impl Error {
    pub(crate) fn out_of_device_memory(len: usize, now: Result<crate::MemoryInfo>) -> Self {
        Self::OutOfMemory { kind: "device", asked: len as u64, free: now.ok().map(|it| it.free) }
    }

    pub(crate) fn per_thread_stream() -> Self {
        Self::Invalid(
            "the per-thread default stream is a different stream on each thread, so it can't be \
             adopted; create a stream and pass that"
                .into(),
        )
    }
}

/// An error that returns the buffers which the failed call owned. `?` turns it into the plain error.
pub struct Failed<T, E = Error> {
    error: E,
    taken: Option<Box<T>>,
}

impl<T, E> Failed<T, E> {
    /// Pairs an error with the buffers to return. No queued work may touch `taken` any more.
    pub fn new(error: E, taken: T) -> Self {
        Self { error, taken: Some(Box::new(taken)) }
    }

    /// Why the call failed.
    pub fn error(&self) -> &E {
        &self.error
    }

    /// Returns the buffers that the call owned, which no queued work touches any more. It returns
    /// `None` if a panic lost them.
    pub fn into_inner(self) -> Option<T> {
        self.taken.map(|taken| *taken)
    }

    /// Both [`error`](Self::error) and [`into_inner`](Self::into_inner).
    pub fn into_parts(self) -> (E, Option<T>) {
        (self.error, self.taken.map(|taken| *taken))
    }
}

impl<T, E: From<Error>> From<Error> for Failed<T, E> {
    fn from(error: Error) -> Self {
        Self { error: error.into(), taken: None }
    }
}

impl<T> From<Failed<T>> for Error {
    fn from(failed: Failed<T>) -> Self {
        failed.error
    }
}

impl<T, E: fmt::Debug> fmt::Debug for Failed<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failed").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<T, E: fmt::Display> fmt::Display for Failed<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T, E: std::error::Error> std::error::Error for Failed<T, E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}
