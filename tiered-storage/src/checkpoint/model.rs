//! An open checkpoint and its tensors.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Index,
    path::Path,
    sync::Arc,
};

use device_backend::DType;

use super::{
    header::{Shard, TensorHeader},
    shards::read_shards,
};
use crate::{Buffer, Result, Store, file::FileCopy, home::expand_home, scheduler::Origin};

impl Store {
    /// Opens a safetensors checkpoint, whose files become the bottom tier of its tensors.
    ///
    /// Only headers are read. The files are never copied or written to: a tensor that is modified
    /// spills like any other buffer.
    ///
    /// `path` is one of:
    ///
    /// - a safetensors file, or a `*.safetensors.index.json`;
    /// - a folder, which means what it means to `transformers` and `diffusers`: the file that
    ///   `config.json` names, or else the standard name, or else the only checkpoint in it;
    /// - a snapshot in a Hugging Face cache, or its `models--owner--name` folder.
    ///
    /// A leading `~` is the home folder. Symbolic links are followed wherever they lead, but an
    /// index may name neither an absolute path nor `..`.
    ///
    /// # Errors
    ///
    /// [`Error::Checkpoint`](crate::Error::Checkpoint) if the checkpoint is damaged, incomplete,
    /// ambiguous or in another format, and [`Error::Io`](crate::Error::Io) if it can't be read.
    /// [`Error::Corrupt`](crate::Error::Corrupt) if a header fails the checksum that
    /// [`save`](Self::save) gave it. A tensor's checksums are checked at each load.
    pub fn open_checkpoint(&self, path: impl AsRef<Path>) -> Result<Checkpoint> {
        self.open_shards(path.as_ref(), None)
    }

    /// [`open_checkpoint`](Self::open_checkpoint) for one variant in a folder, as `variant=`
    /// chooses it in `from_pretrained`: `"fp16"` means `model.fp16.safetensors`, or its shards.
    ///
    /// # Errors
    ///
    /// Also [`NoSuchVariant`](crate::CheckpointProblem::NoSuchVariant), which lists what the folder
    /// has, and [`Error::Invalid`](crate::Error::Invalid) if `path` is a file.
    pub fn open_checkpoint_variant(
        &self,
        path: impl AsRef<Path>,
        variant: &str,
    ) -> Result<Checkpoint> {
        self.open_shards(path.as_ref(), Some(variant))
    }

    fn open_shards(&self, path: &Path, variant: Option<&str>) -> Result<Checkpoint> {
        self.runtime().check_process()?;
        let shards = read_shards(&expand_home(path)?, variant)?;
        let (mut all, mut merged) = (Vec::new(), BTreeMap::new());
        for Shard { file, path, baseline, tensors, checksums, metadata } in shards {
            let source =
                self.runtime().disk.source_since(file, &path, baseline, checksums.is_some())?;
            let (path, mut checksums) = (Arc::<Path>::from(path), checksums.into_iter().flatten());
            for header in tensors {
                let sums = checksums.next().unwrap_or_default();
                let copy = FileCopy::saved(source.clone(), header.offset, header.len, sums);
                let buffer = self.add_buffer(header.len, Some(&header.name), Origin::File(copy))?;
                all.push(Tensor { header, path: path.clone(), buffer });
            }
            for (key, value) in metadata {
                merged.entry(key).or_insert(value);
            }
        }
        let positions =
            all.iter().enumerate().map(|(at, tensor)| (tensor.name().to_owned(), at)).collect();
        Ok(Checkpoint { tensors: all, positions, metadata: merged })
    }
}

/// A model's tensors by name, from [`Store::open_checkpoint`].
#[derive(Debug, Clone)]
pub struct Checkpoint {
    tensors: Vec<Tensor>,
    positions: HashMap<String, usize>,
    metadata: BTreeMap<String, String>,
}

impl Checkpoint {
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

    /// The headers' `__metadata__`, less what [`Store::save`] adds. Where shards disagree on a key, the first one wins.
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
    header: TensorHeader,
    path: Arc<Path>,
    buffer: Buffer,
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
