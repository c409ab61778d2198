//! Streams, events and memory on the host or a GPU.

mod dtype;
mod error;
mod size;

pub use dtype::DType;
pub use error::{Error, Result};
pub use size::{ByteSize, ParseSizeError};
