//! What can be wrong with a checkpoint.

use std::path::{Path, PathBuf};

use device_backend::{ByteSize, DType};

use crate::Error;

/// Why a file or a folder can't be opened as a checkpoint.
///
/// [`Error::Checkpoint`] carries it, with the path that is at fault.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CheckpointProblem {
    /// The folder holds no checkpoint.
    #[error("the folder has no safetensors, GGUF or PyTorch file, and no index of such files")]
    NoWeights,

    /// The folder holds several checkpoints, or holds them a level down.
    #[error("it isn't clear which checkpoint is meant; open one of {choices:?}")]
    #[non_exhaustive]
    Ambiguous {
        /// The candidates, relative to the folder.
        choices: Vec<PathBuf>,
    },

    /// The folder has no checkpoint of the variant that was asked for.
    #[error("it has no variant {variant:?}, only {choices:?}")]
    #[non_exhaustive]
    NoSuchVariant {
        /// What was asked for.
        variant: String,
        /// The checkpoints that it has, relative to the folder.
        choices: Vec<PathBuf>,
    },

    /// A `config.json` names the weights, and can't be parsed.
    #[error("its `transformers_weights` can't be read: {reason}; open the weights by their name")]
    #[non_exhaustive]
    BadConfig {
        /// What was found.
        reason: String,
    },

    /// An index, or the numbering of the other shards, calls for a file that isn't there.
    #[error("this shard is missing; finish the download or the copy")]
    MissingShard,

    /// A symbolic link leads nowhere, as in a hub snapshot that was copied without its blobs.
    #[error("it links to {target:?}, which doesn't exist; download it again")]
    #[non_exhaustive]
    DanglingLink {
        /// What the link says.
        target: PathBuf,
    },

    /// Something that can't be read at an offset stands in a file's place.
    #[error("it is a {kind}, not a regular file")]
    #[non_exhaustive]
    NotAFile {
        /// What it is, such as `pipe`.
        kind: &'static str,
    },

    /// The repository was cloned without its large files.
    #[error("it is a Git LFS pointer, not the file itself; run `git lfs pull`")]
    LfsPointer,

    /// The file was written by `pickle`, and not by `torch.save`.
    #[error("it is a plain pickle, which only Python can read; save its tensors with `torch.save`")]
    Pickle,

    /// The file ends too soon.
    #[error("it is truncated: it has {len} bytes and needs {needed}; download it again")]
    #[non_exhaustive]
    Truncated {
        /// The file's length.
        len: u64,
        /// The least length that its contents call for.
        needed: u64,
    },

    /// The header is longer than the format allows.
    #[error(
        "its header claims {len} bytes, over the format's limit of {limit}; it is damaged or isn't a safetensors file"
    )]
    #[non_exhaustive]
    HeaderTooLarge {
        /// The length that the file claims for its header.
        len: u64,
        /// The format's limit.
        limit: u64,
    },

    /// The file has no other format's magic number, and its header can't be parsed as safetensors.
    #[error("it isn't a valid safetensors file: {reason}")]
    #[non_exhaustive]
    BadHeader {
        /// What was found.
        reason: String,
    },

    /// A GGUF file's header can't be parsed, or disagrees with the other parts'.
    #[error("it isn't a valid GGUF file: {reason}")]
    #[non_exhaustive]
    BadGguf {
        /// What was found.
        reason: String,
    },

    /// The zip archive or the pickle of a PyTorch file can't be parsed.
    #[error("it isn't a valid PyTorch file: {reason}")]
    #[non_exhaustive]
    BadTorch {
        /// What was found.
        reason: String,
    },

    /// The file may be sound, but its tensors can't be read where they lie.
    #[error("{what}; {remedy}")]
    #[non_exhaustive]
    Unsupported {
        /// What was found.
        what: String,
        /// What to do about it.
        remedy: &'static str,
    },

    /// A GGUF header or a pickle would take more time or memory than any model's does.
    #[error("it is over the limit of {limit} {what}; it is damaged, or holds more than a model")]
    #[non_exhaustive]
    OverLimit {
        /// What is counted.
        what: &'static str,
        /// The most that is read.
        limit: u64,
    },

    /// Two tensors claim the same bytes.
    #[error("tensors {first:?} and {second:?} overlap at byte {offset}")]
    #[non_exhaustive]
    Overlap {
        /// The tensor that starts first.
        first: String,
        /// The tensor that starts inside it.
        second: String,
        /// Where the second starts in the file.
        offset: u64,
    },

    /// A tensor's offsets are reversed, or point outside the data.
    #[error("tensor {name:?} is out of range: it claims bytes {start}..{end} of {data_len}")]
    #[non_exhaustive]
    OutOfRange {
        /// The tensor.
        name: String,
        /// Its start, counted from the end of the header, or from the start of its PyTorch storage.
        start: u64,
        /// Its end, counted likewise.
        end: u64,
        /// The bytes that follow the header, or those of the storage.
        data_len: u64,
    },

    /// Some bytes belong to no tensor, which the format forbids.
    #[error("bytes {start}..{end} belong to no tensor, which the format forbids")]
    #[non_exhaustive]
    Gap {
        /// Where they start in the file.
        start: u64,
        /// Where they end.
        end: u64,
    },

    /// The size that a shape implies doesn't fit in 64 bits.
    #[error("the size of tensor {name:?} overflows: its shape is {shape:?}")]
    #[non_exhaustive]
    ShapeOverflow {
        /// The tensor.
        name: String,
        /// Its shape.
        shape: Vec<usize>,
    },

    /// A tensor's shape and type disagree with its offsets.
    #[error("tensor {name:?} has {len} bytes, which isn't the size of {dtype} {shape:?}")]
    #[non_exhaustive]
    SizeMismatch {
        /// The tensor.
        name: String,
        /// Its element type.
        dtype: DType,
        /// Its shape.
        shape: Vec<usize>,
        /// The distance between its offsets.
        len: usize,
    },

    /// Two tensors have one name.
    #[error("tensor {name:?} is defined twice, first in {first:?}")]
    #[non_exhaustive]
    DuplicateName {
        /// The name.
        name: String,
        /// The file with the first of the two, which may be the same file.
        first: PathBuf,
    },

    /// The index is too long to be one.
    #[error("the index has {}, over the limit of {}", ByteSize(*len), ByteSize(*limit))]
    #[non_exhaustive]
    IndexTooLarge {
        /// Its length.
        len: u64,
        /// The longest that is read.
        limit: u64,
    },

    /// The index can't be parsed.
    #[error("it isn't a valid index of shards: {reason}")]
    #[non_exhaustive]
    BadIndex {
        /// What was found.
        reason: String,
    },

    /// An index, a `config.json` or a hub reference names an absolute path, or one with `..` in it.
    #[error("it names {name:?}, which isn't a path inside its folder")]
    #[non_exhaustive]
    OutsideFolder {
        /// The path as written.
        name: String,
    },

    /// The index places a tensor in a shard that lacks it.
    #[error("the index places tensor {name:?} in this shard, which lacks it")]
    #[non_exhaustive]
    MissingTensor {
        /// The tensor.
        name: String,
    },
}

impl CheckpointProblem {
    pub(super) fn at(self, path: &Path) -> Error {
        Error::Checkpoint { path: path.to_owned(), problem: self }
    }
}
