//! An open checkpoint and its tensors.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ops::Index,
    path::Path,
    sync::Arc,
};

use device_backend::DType;

use super::{
    BlockType, MetadataValue, Strided,
    header::{TensorHeader, row_major_strides},
};
use crate::Buffer;

/// A model's tensors by name, from [`Store::open_checkpoint`](crate::Store::open_checkpoint).
#[derive(Debug, Clone)]
pub struct Checkpoint {
    tensors: Vec<Tensor>,
    positions: HashMap<String, usize>,
    metadata: BTreeMap<String, String>,
    typed_metadata: Arc<BTreeMap<String, MetadataValue>>,
    state_dict_prefix: String,
}

impl Checkpoint {
    pub(super) fn new(
        tensors: Vec<Tensor>,
        typed_metadata: Arc<BTreeMap<String, MetadataValue>>,
        state_dict_prefix: String,
    ) -> Self {
        let positions = tensors.iter().enumerate().map(|(at, it)| (it.name().to_owned(), at));
        let texts =
            typed_metadata.iter().filter_map(|(key, it)| Some((key.clone(), it.to_text()?)));
        let (positions, metadata) = (positions.collect(), texts.collect());
        Self { tensors, positions, metadata, typed_metadata, state_dict_prefix }
    }

    /// The tensors in file order, shard after shard.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The tensors' buffers, in the same order. Tied tensors share one, which comes once for each.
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

    /// The size of all the tensors together. Tied ones count once.
    pub fn total_bytes(&self) -> u64 {
        let mut seen = HashSet::new();
        self.buffers().filter(|it| seen.insert(it.id())).map(|buffer| buffer.len() as u64).sum()
    }

    /// The strings, numbers and truth values of [`typed_metadata`](Self::typed_metadata), as text.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// What the files hold beside their tensors. Where shards disagree on a key, the first one wins.
    ///
    /// - Of safetensors, the `__metadata__`, less what [`Store::save`](crate::Store::save) adds.
    /// - Of GGUF, every key.
    /// - Of a PyTorch file, the numbers, strings and lists of those in its dicts, by their paths.
    pub fn typed_metadata(&self) -> &BTreeMap<String, MetadataValue> {
        &self.typed_metadata
    }

    /// The prefix of the model's own tensors, such as `state_dict.`, in a PyTorch file that keeps
    /// them under one of the usual keys. It is empty for every other checkpoint.
    pub fn state_dict_prefix(&self) -> &str {
        &self.state_dict_prefix
    }

    /// Only the tensors whose names start with the [prefix](Self::state_dict_prefix), named without it.
    pub fn state_dict(&self) -> Self {
        let renamed = |tensor: &Tensor| {
            let name = tensor.name().strip_prefix(&self.state_dict_prefix)?.into();
            Some(Tensor {
                header: TensorHeader { name, ..tensor.header.clone() },
                ..tensor.clone()
            })
        };
        let tensors = self.tensors.iter().filter_map(renamed).collect();
        Self::new(tensors, self.typed_metadata.clone(), String::new())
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
    pub(super) fn new(header: TensorHeader, path: Arc<Path>, mut buffer: Buffer) -> Self {
        buffer.strided =
            header.strides.clone().filter(|_| !header.shape.is_empty()).map(|strides| {
                let (shape, width) = (header.shape.clone(), header.dtype.bits() / 8);
                Arc::new(Strided { shape, strides, width })
            });
        Self { header, path, buffer }
    }

    /// Its name, which is unique in the checkpoint.
    pub fn name(&self) -> &str {
        &self.header.name
    }

    /// The type of its elements, which are little-endian. With a [block type](Self::block_type), it
    /// is an unsigned integer.
    pub fn dtype(&self) -> DType {
        self.header.dtype
    }

    /// Its dimensions. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.header.shape
    }

    /// Whether its elements lie in row-major order, with no gaps. Only a PyTorch file can have
    /// tensors that don't.
    pub fn is_contiguous(&self) -> bool {
        self.header.strides.is_none()
    }

    /// The step from one index to the next along each dimension, in elements.
    pub fn strides(&self) -> Vec<usize> {
        self.header.strides.clone().unwrap_or_else(|| row_major_strides(self.shape()))
    }

    /// How its values are stored, if they are quantized in blocks or no [`DType`] describes them.
    pub fn block_type(&self) -> Option<BlockType> {
        self.header.block_type
    }

    /// The shape of the values that its blocks stand for. With no block type, that is its shape.
    pub fn value_shape(&self) -> Vec<usize> {
        let of_blocks = |block: BlockType| block.value_shape(self.dtype(), self.shape());
        self.block_type().map_or_else(|| self.shape().into(), of_blocks)
    }

    /// Its bytes, from its first element to its last. A clone of the buffer may outlive the checkpoint.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The file that it comes from. For a slice or a join, that is the file of its first byte, and
    /// empty if it has none.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where its bytes start, counted from the start of that file.
    pub fn offset(&self) -> u64 {
        self.header.offset
    }
}
