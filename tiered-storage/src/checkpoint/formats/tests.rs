//! Mutated GGUF and PyTorch files. `safetensors/` holds its own against the reference reader.

use std::{fs, os::unix::fs::FileExt, path::Path};

use device_backend::testing::fuzz;

use super::Shard;
use crate::{Error, checkpoint::header::TensorHeader};

pub(super) const ZIP: &[u8] = include_bytes!("../../../tests/written/zip.pt");
pub(super) const MODULE: &[u8] = include_bytes!("../../../tests/written/module.pt");
const LEGACY: &[u8] = include_bytes!("../../../tests/written/legacy.pt");
const GGUF: &[u8] = include_bytes!("../../../tests/written/model.gguf");

/// Truncating a file to nothing, as `fs::write` does, makes some file systems flush it.
pub(super) fn overwrite(path: &Path, bytes: &[u8]) {
    let file = fs::File::options().create(true).write(true).truncate(false).open(path).unwrap();
    file.write_all_at(bytes, 0).and_then(|()| file.set_len(bytes.len() as u64)).unwrap();
}

/// A lease hands out the shape and the strides with no further check.
pub(super) fn assert_lies_within(tensor: &TensorHeader, len: usize) {
    let TensorHeader { dtype, shape, strides, offset, .. } = tensor;
    let extents = shape.iter().map(|&extent| extent as u128);
    let elements = match strides {
        Some(strides) => {
            1 + extents.zip(strides).map(|(n, &by)| (n - 1) * by as u128).sum::<u128>()
        }
        None => extents.product(),
    };
    assert_eq!(elements * dtype.bits() as u128, tensor.len as u128 * 8, "{tensor:?}");
    assert!(u128::from(*offset) + tensor.len as u128 <= len as u128, "{tensor:?}");
}

fn fuzz_files(samples: &[&[u8]]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fuzz::bytes(samples, |bytes| {
        overwrite(file.path(), bytes);
        match Shard::read(file.path()) {
            Err(Error::Checkpoint { path, .. }) if path == file.path() => false,
            shard => {
                let tensors = shard.unwrap().contents.tensors;
                tensors.iter().for_each(|tensor| assert_lies_within(tensor, bytes.len()));
                true
            }
        }
    });
}

#[test]
fn a_mutated_gguf_file_is_refused_or_has_its_tensors_inside() {
    fuzz_files(&[GGUF]);
}

#[test]
fn a_mutated_zip_archive_is_refused_or_has_its_tensors_inside() {
    fuzz_files(&[ZIP]);
}

#[test]
fn a_mutated_legacy_file_is_refused_or_has_its_tensors_inside() {
    fuzz_files(&[LEGACY]);
}
