//! Collectives and channels between hosts.
//!
//! Ranks meet through a user's [`Rendezvous`] (`rank_list.rs`). All data then goes through the vendor's
//! library: on one [`Wire`] for the collectives, and one for each sender and receiver that talk. A
//! rank's wires belong to a [`NetworkGroup`], and fail together.

mod channels;
mod collectives;
mod deadline;
mod group;
mod note;
mod rank_list;
mod rendezvous;
mod shared_dir;
mod store;
mod wire;

pub(crate) use channels::{Relay, Uplink};
pub(crate) use collectives::Collectives;
pub(crate) use deadline::{Deadline, doze};
pub(crate) use group::NetworkGroup;
pub(crate) use rank_list::{RankInfo, RankList};
pub use rendezvous::Rendezvous;
pub use shared_dir::SharedDir;
pub(crate) use store::Store;
pub(crate) use wire::Wire;
