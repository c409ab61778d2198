//! Safetensors checkpoints as a read-only bottom tier.
//!
//! Opening one reads its index and its headers, and none of its data.

#![expect(dead_code)]

mod file;
mod folder;
mod header;
mod index;
mod problem;
mod shards;

pub use problem::CheckpointProblem;
