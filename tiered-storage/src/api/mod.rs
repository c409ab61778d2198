//! The handles that users hold. Each call becomes a request to the scheduler.

mod budget;
pub(crate) mod buffer;
pub(crate) mod builder;
pub(crate) mod bytes;
pub(crate) mod coding;
pub(crate) mod derived;
pub(crate) mod lease;
pub(crate) mod lent;
pub(crate) mod plan;
mod rows;
pub(crate) mod spans;
pub(crate) mod stable;
pub(crate) mod stats;
pub(crate) mod store;
