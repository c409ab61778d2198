//! Checkpoints: opened as a read-only bottom tier from any of `formats/`, and saved from buffers.
//!
//! Opening one reads its index and its headers, and none of its data.

mod config;
mod derived;
mod file;
mod folder;
mod formats;
mod header;
mod index;
mod metadata;
mod model;
mod names;
mod open;
mod packing;
mod problem;
mod save;
mod shards;
mod strided;

pub(crate) use file::open as open_regular;
pub use header::BlockType;
pub use metadata::MetadataValue;
pub use model::{Checkpoint, Tensor};
pub use open::OpenCheckpoint;
pub use problem::CheckpointProblem;
pub use save::Save;
pub(crate) use strided::Strided;
