//! The `memlane` command, with its subcommands `doctor`, `demo` and `cache`.
//!
//! The command is a library so that both this crate's binary and the Python package can [`run`] it.
//! The public modules serve memlane's own benchmarks and tests. Any release may change this API.

mod cache;
pub mod child;
mod command;
mod demo;
mod doctor;
mod output;
pub mod ram;
pub mod scratch;
pub mod synthetic;

pub use command::{Relaunch, run};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
