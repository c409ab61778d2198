//! Parses the command line, runs a subcommand, and prints its report or its error.

use std::{
    ffi::OsString,
    io::{self, Write},
    iter,
    process::Command,
};

use clap::{Parser, error::ErrorKind};

use crate::{
    Result, cache, demo, doctor,
    output::{self, Output},
};

const NAME: &str = "memlane";

/// Returns a [`Command`] that starts `memlane` in a new process, with no subcommand yet.
///
/// `doctor` and `demo --ranks` start their other ranks with it. Under Python, the running
/// executable is the interpreter, so only the caller knows how to do that.
pub type Relaunch<'a> = &'a dyn Fn() -> io::Result<Command>;

/// Tries memlane on this machine, and looks after its caches.
#[derive(Parser)]
#[command(name = NAME, version)]
struct Arguments {
    #[command(subcommand)]
    subcommand: Subcommand,

    /// Print the report as one JSON object
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Subcommand {
    Doctor(doctor::Options),
    Demo(demo::Options),
    Cache(cache::Options),
}

/// Runs the command with the `arguments` that follow its name, and returns its exit status.
///
/// It flushes all that it prints, and never exits the process itself.
pub fn run(arguments: impl IntoIterator<Item = OsString>, relaunch: Relaunch<'_>) -> u8 {
    let status = match Arguments::try_parse_from(iter::once(NAME.into()).chain(arguments)) {
        Ok(arguments) => execute(arguments, relaunch),
        Err(error) => help_or_mistake(&error),
    };
    status.unwrap_or_else(|error| {
        // `eprintln!` would panic on a closed pipe.
        let _ = writeln!(io::stderr(), "error: {error}");
        1
    })
}

fn execute(Arguments { subcommand, json }: Arguments, relaunch: Relaunch<'_>) -> Result<u8> {
    let output = match subcommand {
        Subcommand::Doctor(options) => match &options.join {
            Some(group) => return doctor::serve(group).map(|()| 0),
            None => doctor::run(options, relaunch),
        },
        Subcommand::Demo(options) => match (&options.group, options.rank) {
            (Some(group), Some(rank)) => return demo::serve(group, rank, &options).map(|()| 0),
            _ => demo::run(&options, relaunch)?,
        },
        Subcommand::Cache(options) => cache::run(options)?,
    };
    let Output { text, fields, failed } = output;
    output::print(&if json { format!("{fields:#}\n") } else { text })?;
    Ok(failed.into())
}

/// Prints the help or the version, or turns a mistake into an error of one line, like any other.
fn help_or_mistake(error: &clap::Error) -> Result<u8> {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        output::check_printed(error.print().and_then(|()| io::stdout().flush()))?;
        return Ok(error.exit_code().try_into()?);
    }
    let text = error.to_string();
    let cause: Vec<_> = text.lines().map(str::trim).take_while(|line| !line.is_empty()).collect();
    Err(format!("{} (see --help)", cause.join(" ").trim_start_matches("error: ")).into())
}
