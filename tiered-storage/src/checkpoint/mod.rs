//! Safetensors checkpoints: opened as a read-only bottom tier, and saved from buffers.
//!
//! Opening one reads its index and its headers, and none of its data.

mod checksums;
mod config;
mod dtypes;
mod file;
mod folder;
mod header;
mod index;
mod model;
mod names;
mod open;
mod problem;
mod save;
mod shards;
#[cfg(test)]
mod tests;

pub(crate) use file::open as open_regular;
pub use model::{Checkpoint, Tensor};
pub use open::OpenCheckpoint;
pub use problem::CheckpointProblem;
pub use save::Save;
