//! What the demo and the benchmarks share.

pub mod scratch;
pub mod synthetic;
