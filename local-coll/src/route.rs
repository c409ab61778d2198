//! How ranks reach each other.

use std::fmt;

/// How ranks reach each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// Through the memory of one host, and from device to device there.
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
