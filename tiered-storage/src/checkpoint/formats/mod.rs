//! The readers of each format. A file's first bytes choose among them, and its name doesn't.

pub(super) mod gguf;
pub(super) mod safetensors;
#[cfg(test)]
mod tests;
mod torch;

use std::{
    collections::{BTreeMap, HashSet},
    fs::File,
    path::{Path, PathBuf},
};

use super::{CheckpointProblem as Problem, MetadataValue, file, header::TensorHeader};
use crate::{Error, Result, file::Baseline};

/// The limit that safetensors sets on a header. We hold the other formats to it too.
pub(super) const MAX_HEADER: u64 = 100_000_000;
/// As many of a file's first bytes as tell its format.
const START: u64 = 64;

/// An open file whose header has been checked against its length.
#[derive(Debug)]
pub(super) struct Shard {
    pub(super) file: File,
    pub(super) path: PathBuf,
    /// Taken before the header was read.
    pub(super) baseline: Baseline,
    pub(super) contents: Contents,
}

/// What a reader finds in a file.
#[derive(Debug, Default)]
pub(super) struct Contents {
    /// In file order.
    pub(super) tensors: Vec<TensorHeader>,
    /// Those of each tensor, if we saved the file.
    pub(super) checksums: Option<Vec<Vec<u32>>>,
    pub(super) metadata: BTreeMap<String, MetadataValue>,
    /// How the names of the model's own tensors start, in a file that wraps them in a dict.
    pub(super) state_dict_prefix: String,
    /// Whether two names can stand for the same bytes.
    pub(super) may_have_ties: bool,
    /// Its place among the parts of a split GGUF file.
    pub(super) part: Option<gguf::Part>,
}

/// A file that is being read.
#[derive(Clone, Copy)]
struct Input<'a> {
    file: &'a File,
    path: &'a Path,
    len: u64,
}

impl Input<'_> {
    /// Reads `len` bytes, a number that the caller has bounded.
    fn read(self, offset: u64, len: u64) -> Result<Vec<u8>> {
        self.check_reaches(offset.saturating_add(len))?;
        file::read(self.file, self.path, offset, len)
    }

    fn check_reaches(self, needed: u64) -> Result<()> {
        if needed > self.len {
            return Err(Problem::Truncated { len: self.len, needed }.at(self.path));
        }
        Ok(())
    }
}

#[derive(PartialEq)]
enum Format {
    /// Safetensors has no magic number, so a file in no other format is read as one.
    Safetensors,
    Gguf,
    TorchZip,
    TorchLegacy,
}

impl Format {
    fn of(start: &[u8]) -> Self {
        match start {
            // The length of a header can spell a magic number.
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Self::Safetensors,
            [b'G', b'G', b'U', b'F', ..] => Self::Gguf,
            [b'P', b'K', 3, 4, ..] => Self::TorchZip,
            _ if torch::is_legacy(start) => Self::TorchLegacy,
            _ => Self::Safetensors,
        }
    }
}

/// Whether a file with a suffix that any program might use, such as `.bin`, starts as weights do.
/// One that can't be read counts, so that opening it says what is wrong.
pub(super) fn may_hold_weights(path: &Path) -> bool {
    let start = file::open(path).and_then(|(it, len)| file::read(&it, path, 0, len.min(START)));
    let Ok(start) = start else { return !path.is_dir() };
    Format::of(&start) != Format::Safetensors
        || start.get(8..10) == Some(b"{\"")
        || file::foreign_format(&start) == Some(Problem::LfsPointer)
}

impl Shard {
    pub(super) fn read(path: &Path) -> Result<Self> {
        Self::read_part(path, None)
    }

    /// `first` is the first part of the split GGUF file that this one belongs to.
    fn read_part(path: &Path, first: Option<gguf::Part>) -> Result<Self> {
        let (file, _) = file::open(path)?;
        let baseline = Baseline::take(&file).map_err(|error| Error::io("inspect", path, error))?;
        let input = Input { file: &file, path, len: baseline.size() };
        let start = input.read(0, input.len.min(START))?;
        let contents = match Format::of(&start) {
            Format::Safetensors => safetensors::read(input, &start),
            Format::Gguf => gguf::read(input, first),
            Format::TorchZip => torch::read_zip(input),
            Format::TorchLegacy => torch::read_legacy(input),
        }?;
        Ok(Self { file, path: path.into(), baseline, contents })
    }
}

fn check_unique<'a>(mut names: impl Iterator<Item = &'a String>, path: &Path) -> Result<()> {
    let mut seen = HashSet::new();
    match names.find(|&name| !seen.insert(name)) {
        Some(name) => {
            Err(Problem::DuplicateName { name: name.clone(), first: path.into() }.at(path))
        }
        None => Ok(()),
    }
}

/// Text from a file, cut to a length that suits a message.
fn excerpt(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(200)]).into_owned()
}
