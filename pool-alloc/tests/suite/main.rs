//! The tests of `pool-alloc`, through its public API.

mod ranges;
mod ranges_model;
