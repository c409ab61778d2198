//! Safetensors checkpoints as a read-only bottom tier.
//!
//! Opening one reads its index and its headers, and none of its data.

mod file;
mod folder;
mod header;
mod index;
mod model;
mod problem;
mod shards;

pub use model::{Checkpoint, Tensor};
pub use problem::CheckpointProblem;
