//! The command line, which also tells a worker its place.

use std::path::PathBuf;

use clap::{Parser, value_parser};

/// Runs all five crates together, under random kills and injected faults.
#[derive(Debug, Parser)]
#[command(name = "soak")]
pub(crate) struct Options {
    /// How long to run. A slow machine gets longer, until there is enough to judge
    #[arg(long, default_value_t = 600)]
    pub(crate) seconds: u32,

    /// Fixes the work, the faults and the kills, though not how they interleave [default: random]
    #[arg(long)]
    pub(crate) seed: Option<u64>,

    /// The number of workers
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u8).range(2..))]
    pub(crate) ranks: u8,

    /// The seconds that a worker may go without a whole round, before that counts as a hang
    #[arg(long, default_value_t = 120)]
    pub(crate) patience: u32,

    #[arg(long, hide = true, requires = "dir")]
    rank: Option<usize>,

    #[arg(long, hide = true)]
    dir: Option<PathBuf>,
}

/// A worker's place in a run.
#[derive(Debug)]
pub(crate) struct Assignment {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// The run's own directory, which has the checkpoint and the cache, and where the stores spill.
    pub(crate) dir: PathBuf,
}

impl Options {
    pub(crate) fn assignment(&self) -> Option<Assignment> {
        Some(Assignment { rank: self.rank?, size: self.ranks.into(), dir: self.dir.clone()? })
    }
}

impl Assignment {
    /// The group's name, which no other run has.
    pub(crate) fn job(&self) -> String {
        self.dir.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub(crate) fn next(&self) -> usize {
        (self.rank + 1) % self.size
    }

    pub(crate) fn previous(&self) -> usize {
        (self.rank + self.size - 1) % self.size
    }
}
