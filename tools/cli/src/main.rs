//! The `memlane` command.

mod cache;
mod demo;
mod doctor;

use std::process::ExitCode;

use clap::{Parser, error::ErrorKind};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Tries memlane on this machine, and looks after its caches.
#[derive(Parser)]
#[command(name = "memlane", version)]
enum Command {
    Demo(demo::Options),
    Doctor(doctor::Options),
    Cache(cache::Options),
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run() -> Result<ExitCode> {
    match Command::try_parse().map_err(in_one_line)? {
        Command::Demo(options) => demo::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Doctor(options) => Ok(doctor::run(options)),
        Command::Cache(options) => cache::run(options),
    }
}

/// Words a mistake like any other error. If help was asked for, prints it and exits.
fn in_one_line(error: clap::Error) -> String {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.to_string();
    let cause = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
    format!("{cause} (see --help)")
}
