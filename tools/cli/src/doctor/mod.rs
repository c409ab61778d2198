//! Says what this machine offers, and what to change.

mod backends;
mod disk;
mod findings;
mod groups;
mod limits;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use clap::Args;

use findings::Findings;

/// Says what this machine offers, and what to change.
///
/// The exit status is 1 only if the backend that MEMLANE_BACKEND asks for, or the directory, can't
/// be used at all.
#[derive(Args)]
pub(crate) struct Options {
    /// The directory that a store would spill to [default: a temporary directory on a real disk]
    dir: Option<PathBuf>,

    /// Be the second rank of that group
    #[arg(long, hide = true)]
    join: Option<String>,
}

pub(crate) fn run(Options { dir, join }: Options) -> ExitCode {
    if let Some(name) = join {
        return groups::join(&name, 1).map_or(ExitCode::FAILURE, |_| ExitCode::SUCCESS);
    }
    let dir = dir.unwrap_or_else(memlane_cli::scratch::default_dir);
    let mut findings = Findings::default();
    backends::examine(&mut findings);
    disk::examine(&mut findings, &dir);
    groups::examine(&mut findings);
    limits::examine(&mut findings);
    // A reader such as `head` may leave early.
    if let Err(error) = write!(io::stdout(), "{findings}")
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        eprintln!("error: can't print the report: {error}");
        return ExitCode::FAILURE;
    }
    if findings.is_fatal() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
