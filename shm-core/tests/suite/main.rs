//! Segments through the public API, with real processes.

mod access;
mod api;
mod lifetimes;
mod peer;
mod refusals;

type Outcome = Result<(), Box<dyn std::error::Error>>;
