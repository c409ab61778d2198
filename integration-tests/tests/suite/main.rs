//! Tests that span crates and processes.

mod graph;
mod sent_buffer;
mod soak;
