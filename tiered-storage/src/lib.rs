//! Buffers that move between device, host and file.

mod checkpoint;
mod error;

pub use checkpoint::CheckpointProblem;
pub use error::{Error, Result};
