//! The command line.

use std::{num::NonZeroU32, path::PathBuf};

use clap::Parser;
use device_backend::ByteSize;

use crate::Result;

/// Streams a model through budgets smaller than it, verifies it, and reports the speed.
///
/// It uses a GPU if there is one. MEMLANE_BACKEND=host or cuda forces the choice.
#[derive(Debug, Parser)]
#[command(name = "demo", after_help = "Sizes read like 512MiB, '1.5 GB', 8g or plain bytes.")]
pub(crate) struct Options {
    /// A safetensors file, an index, a model folder or a hub cache folder [default: generate one]
    pub(crate) checkpoint: Option<PathBuf>,

    /// Device memory for tensors [default: a quarter to a half of the model]
    #[arg(long, value_name = "SIZE")]
    pub(crate) device_budget: Option<ByteSize>,

    /// Host memory for tensors [default: up to a quarter of the model]
    #[arg(long, value_name = "SIZE")]
    pub(crate) host_budget: Option<ByteSize>,

    /// Where spilled tensors and a generated model go [default: a temporary folder on a disk]
    #[arg(long, value_name = "DIR")]
    pub(crate) spill_dir: Option<PathBuf>,

    /// How many times to bring every tensor to the device
    #[arg(long, value_name = "N", default_value = "3", value_parser = count)]
    pub(crate) passes: NonZeroU32,

    /// Treat each tensor as modified, so that it spills. The checkpoint is never written to
    #[arg(long)]
    pub(crate) rewrite: bool,

    /// Write a JSON object from tensor name to the CRC-32 of the bytes read back from the device
    #[arg(long, value_name = "FILE")]
    pub(crate) crc: Option<PathBuf>,
}

impl Options {
    pub(crate) fn read() -> Result<Self> {
        Self::try_parse().map_err(|error| {
            if !error.use_stderr() {
                error.exit();
            }
            let text = error.to_string();
            let cause = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
            format!("{cause} (see --help)").into()
        })
    }
}

fn count(text: &str) -> std::result::Result<NonZeroU32, &'static str> {
    text.parse().map_err(|_| "it must be a whole number, 1 or more")
}
