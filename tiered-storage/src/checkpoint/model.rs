//! An open checkpoint and its tensors.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Index,
    path::Path,
    sync::Arc,
};

use device_backend::DType;

use super::header::TensorHeader;
use crate::Buffer;

/// A model's tensors by name, from [`Store::open_checkpoint`](crate::Store::open_checkpoint).
#[derive(Debug, Clone)]
pub struct Checkpoint {
    tensors: Vec<Tensor>,
    positions: HashMap<String, usize>,
    metadata: BTreeMap<String, String>,
}

impl Checkpoint {
    pub(super) fn new(tensors: Vec<Tensor>, metadata: BTreeMap<String, String>) -> Self {
        let positions = tensors.iter().enumerate().map(|(at, it)| (it.name().to_owned(), at));
        Self { positions: positions.collect(), tensors, metadata }
    }

    /// The tensors in file order, shard after shard.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The tensors' buffers, in the same order.
    pub fn buffers(&self) -> impl ExactSizeIterator<Item = &Buffer> + DoubleEndedIterator + Clone {
        self.tensors.iter().map(Tensor::buffer)
    }

    /// The tensor called `name`, if there is one.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.positions.get(name).map(|&at| &self.tensors[at])
    }

    /// The number of tensors.
    pub fn len(&self) -> usize {
        self.tensors.len()
    }

    /// Whether there are no tensors.
    pub fn is_empty(&self) -> bool {
        self.tensors.is_empty()
    }

    /// The size of all the tensors together.
    pub fn total_bytes(&self) -> u64 {
        self.buffers().map(|buffer| buffer.len() as u64).sum()
    }

    /// The headers' `__metadata__`, less what [`Store::save`](crate::Store::save) adds. Where shards
    /// disagree on a key, the first one wins.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }
}

impl Index<&str> for Checkpoint {
    type Output = Tensor;

    /// # Panics
    ///
    /// If there is no such tensor, as a map's index does. [`Checkpoint::get`] doesn't.
    #[track_caller]
    fn index(&self, name: &str) -> &Tensor {
        match self.get(name) {
            Some(tensor) => tensor,
            None => panic!("none of the checkpoint's {} tensors is called {name:?}", self.len()),
        }
    }
}

/// One tensor of a [`Checkpoint`].
#[derive(Debug, Clone)]
pub struct Tensor {
    pub(super) header: TensorHeader,
    pub(super) path: Arc<Path>,
    pub(super) buffer: Buffer,
}

impl Tensor {
    /// Its name, which is unique in the checkpoint.
    pub fn name(&self) -> &str {
        &self.header.name
    }

    /// The type of its elements, which are little-endian and in row-major order.
    pub fn dtype(&self) -> DType {
        self.header.dtype
    }

    /// Its dimensions. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.header.shape
    }

    /// Its bytes. A clone of the buffer may outlive the checkpoint.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The file that it comes from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where its bytes start, counted from the start of that file.
    pub fn offset(&self) -> u64 {
        self.header.offset
    }
}
