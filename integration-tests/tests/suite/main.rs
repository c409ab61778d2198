//! Tests that span crates, or run the programs as a user does.

mod demo;
mod graph;
mod sent_buffer;
mod soak;
