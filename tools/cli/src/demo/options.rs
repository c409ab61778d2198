//! The command line.

use std::{
    num::NonZeroU32,
    path::{Path, PathBuf},
};

use clap::{
    Args,
    builder::{PathBufValueParser, PossibleValuesParser, TypedValueParser},
};
use device_backend::ByteSize;
use tiered_storage::{Checkpoint, Coding, Store};

use super::Result;

/// The most that a group has.
const MOST_RANKS: usize = 256;

/// Streams a model through budgets smaller than it, verifies it, and reports the speed.
///
/// It uses a GPU if there is one. MEMLANE_BACKEND=host, cuda or rocm forces the choice.
#[derive(Debug, Args)]
#[command(after_help = "Sizes read like 512MiB, '1.5 GB', 8g or plain bytes.")]
pub(crate) struct Options {
    /// A safetensors, GGUF or PyTorch file, an index, a model folder or a hub cache folder [default: generate one]
    pub(crate) checkpoint: Option<PathBuf>,

    /// The variant of the model in its folder, such as fp16
    #[arg(long, value_name = "NAME")]
    pub(crate) variant: Option<String>,

    /// Device memory for tensors [default: a quarter to a half of the model]
    #[arg(long, value_name = "SIZE")]
    pub(crate) device_budget: Option<ByteSize>,

    /// Host memory for tensors [default: up to a quarter of the model]
    #[arg(long, value_name = "SIZE")]
    pub(crate) host_budget: Option<ByteSize>,

    /// Where spilled tensors and a generated model go [default: a temporary folder on a disk]
    #[arg(long, value_name = "DIR", value_parser = path())]
    pub(crate) spill_dir: Option<PathBuf>,

    /// Whether tensors on the host and in the spill file are kept in a lossless code
    #[arg(long, value_name = "WHEN", default_value = "auto", value_parser = coding())]
    pub(crate) coding: Coding,

    /// How many times to bring every tensor to the device
    #[arg(long, value_name = "N", default_value = "3", value_parser = count)]
    pub(crate) passes: NonZeroU32,

    /// Split the model among N processes, each with these budgets, that hand tensors to the next
    #[arg(long, value_name = "N", default_value = "1", value_parser = ranks)]
    pub(crate) ranks: usize,

    /// Treat each tensor as modified, so that it spills. The checkpoint is never written to
    #[arg(long)]
    pub(crate) rewrite: bool,

    /// Write a JSON object from tensor name to the CRC-32 of the bytes read back from the device
    #[arg(long, value_name = "FILE", value_parser = path())]
    pub(crate) crc: Option<PathBuf>,

    /// Serves as this rank of `--group`
    #[arg(long, hide = true, requires = "group")]
    pub(crate) rank: Option<usize>,

    #[arg(long, hide = true, requires = "rank")]
    pub(crate) group: Option<String>,
}

impl Options {
    /// Opens the variant that was asked for.
    pub(crate) fn open(&self, store: &Store, path: &Path) -> Result<Checkpoint> {
        Ok(match &self.variant {
            Some(variant) => store.open_checkpoint_with(path).variant(variant).open()?,
            None => store.open_checkpoint(path)?,
        })
    }
}

/// A shell leaves the `~` of `--spill-dir=~/spill` as it is.
fn path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| device_backend::process::expand_home(&path))
}

fn coding() -> impl TypedValueParser<Value = Coding> {
    PossibleValuesParser::new(["auto", "always", "never"]).try_map(|text| text.parse())
}

fn ranks(text: &str) -> std::result::Result<usize, String> {
    let ranks = text.parse().ok().filter(|ranks| (1..=MOST_RANKS).contains(ranks));
    ranks.ok_or_else(|| format!("it must be a whole number from 1 to {MOST_RANKS}"))
}

fn count(text: &str) -> std::result::Result<NonZeroU32, &'static str> {
    text.parse().map_err(|_| "it must be a whole number, 1 or more")
}
