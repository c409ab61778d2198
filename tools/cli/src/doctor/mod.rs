//! Says what this machine offers, and what to change.

mod backends;
mod disk;
mod findings;
mod groups;
mod limits;

use std::path::PathBuf;

use clap::Args;

use self::findings::Findings;
pub(crate) use self::groups::serve;
use crate::{Relaunch, output::Output, scratch};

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
    pub(crate) join: Option<String>,
}

pub(crate) fn run(options: Options, relaunch: Relaunch<'_>) -> Output {
    let mut findings = Findings::default();
    backends::examine(&mut findings);
    disk::examine(&mut findings, &options.dir.unwrap_or_else(scratch::default_dir));
    groups::examine(&mut findings, relaunch);
    limits::examine(&mut findings);
    findings.into_output()
}
