//! The file that `--crc` writes.

use std::{collections::BTreeMap, fs, path::Path};

use tiered_storage::{Checkpoint, Tensor};

use super::Result;

const CHECKPOINT_SUFFIXES: [&str; 7] =
    [".safetensors", ".index.json", ".gguf", ".bin", ".pt", ".pth", ".ckpt"];

/// Refuses a path that would fail only after the whole run, or that would destroy a model.
pub(crate) fn check(path: &Path) -> Result {
    let name = path.to_string_lossy();
    let reason = if path.is_dir() {
        "it is a folder"
    } else if !path.with_file_name(".").is_dir() {
        "its folder doesn't exist"
    } else if CHECKPOINT_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) {
        // `demo --crc model.safetensors` is an easy slip.
        "that is a checkpoint's name, and --crc takes the file to write"
    } else {
        return Ok(());
    };
    Err(format!("can't write checksums to {name}: {reason}").into())
}

/// `checksums` are in the order of the model's tensors.
pub(crate) fn write(path: &Path, model: &Checkpoint, checksums: &[u32]) -> Result {
    let by_name: BTreeMap<_, _> = model.tensors().iter().map(Tensor::name).zip(checksums).collect();
    fs::write(path, serde_json::to_string_pretty(&by_name)? + "\n")
        .map_err(|error| format!("can't write checksums to {}: {error}", path.display()).into())
}
