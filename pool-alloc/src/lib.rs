//! A best-fit memory pool.

mod ranges;

pub use ranges::{DEFAULT_ALIGNMENT, Extent, RangeError, Ranges};
