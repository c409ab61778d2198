//! What collectives and channels between hosts share.
//!
//! Ranks meet through a user's [`Rendezvous`] (`roll.rs`). All data then goes through the vendor's
//! library: on one [`Wire`] for the collectives, and one for each sender and receiver that talk. A
//! rank's wires belong to a [`Fabric`], and fail together.

mod deadline;
mod fabric;
mod note;
mod rendezvous;
mod roll;
mod shared_dir;
mod store;
mod wire;

use std::fmt;

pub(crate) use deadline::{Deadline, doze};
pub(crate) use fabric::Fabric;
pub use rendezvous::Rendezvous;
pub(crate) use roll::{Card, Roll};
pub use shared_dir::SharedDir;
pub(crate) use store::Store;
pub(crate) use wire::Wire;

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
