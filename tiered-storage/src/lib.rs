//! Buffers that move between device, host and file.

mod error;

pub use error::{Error, Result};
