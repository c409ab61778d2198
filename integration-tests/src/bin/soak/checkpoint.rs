//! The checkpoint that the supervisor saves and all workers read: matrices of bytes, most of them
//! compressible.

use std::path::{Path, PathBuf};

use device_backend::{
    DType, Device,
    testing::{
        pattern,
        weights::{self, Float},
    },
};
use tiered_storage::Store;

use crate::Result;

pub(crate) const LAYERS: usize = 18;

/// Rows are shorter and longer than a coded block, and some are not aligned.
const SHAPES: [[usize; 2]; 6] =
    [[640, 1024], [16, 48 << 10], [300, 1001], [7, 90], [1024, 1100], [48, 4096]];

/// One matrix, with the bytes that it should have.
pub(crate) struct Matrix {
    pub(crate) name: String,
    pub(crate) rows: usize,
    pub(crate) row_len: usize,
    pub(crate) bytes: Vec<u8>,
}

impl Matrix {
    pub(crate) fn of_layer(layer: usize) -> Self {
        let ([rows, row_len], seed) = (SHAPES[layer % SHAPES.len()], layer as u64);
        let bytes = match layer % 5 {
            0 => pattern(rows * row_len, seed),
            1 => weights::mixture(rows * row_len, seed),
            _ => weights::normal(Float::Bf16, rows * row_len, seed),
        };
        Self { name: format!("layers.{layer}"), rows, row_len, bytes }
    }

    pub(crate) fn row(&self, index: usize) -> &[u8] {
        &self.bytes[index * self.row_len..][..self.row_len]
    }
}

pub(crate) fn path(run_dir: &Path) -> PathBuf {
    run_dir.join("model.safetensors")
}

pub(crate) fn save(run_dir: &Path) -> Result {
    let store = Store::builder(&Device::host()).host_budget(32 << 20).build()?;
    let mut save = store.save(path(run_dir));
    for Matrix { name, rows, row_len, bytes } in (0..LAYERS).map(Matrix::of_layer) {
        let buffer = store.buffer(bytes.len())?;
        buffer.write_from(&bytes)?;
        save = save.tensor(name, DType::U8, [rows, row_len], &buffer);
    }
    Ok(save.write().wait()?)
}
