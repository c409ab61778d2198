//! How ranks reach each other.

use std::fmt;

/// How ranks reach each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// Within one host: through shared memory, and directly between its devices.
    SharedMemory,
    /// Through the vendor's collective library, such as NCCL.
    Network,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SharedMemory => "shared memory",
            Self::Network => "the network",
        })
    }
}
