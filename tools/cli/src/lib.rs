//! What the `memlane` command shares with the benchmarks and the tests.

pub mod child;
pub mod ram;
pub mod scratch;
pub mod synthetic;
