//! Buffers that move between device, host and file.

mod checkpoint;
mod disk;
mod error;

pub use checkpoint::CheckpointProblem;
pub use disk::{DiskReport, Fallback, FallbackKind, probe};
pub use error::{Error, Result};
