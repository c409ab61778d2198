//! Runs all five crates together in several processes, under random kills and injected faults.
//!
//! It fails on a wrong byte, an error that nothing explains, a crash, a hang, debris, a cache over
//! its disk budget, a kind of work that is never done, or growth in the one worker that is never killed.

mod cache_dir;
mod checkpoint;
mod debris;
mod footprint;
mod options;
mod report;
mod supervisor;
mod work;
mod worker;

use std::{error::Error, process::ExitCode};

use clap::Parser;

use options::Options;

type Result<T = (), E = Box<dyn Error>> = std::result::Result<T, E>;

fn main() -> ExitCode {
    let options = Options::parse();
    let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let outcome = match options.assignment() {
        Some(assignment) => {
            worker::run(&assignment, seed).map_err(|it| format!("rank {}: {it}", assignment.rank))
        }
        None => supervisor::run(&options, seed).map_err(|it| format!("with --seed {seed}: {it}")),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("FAILED {error}");
            ExitCode::FAILURE
        }
    }
}
