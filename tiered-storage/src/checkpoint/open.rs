//! Opening a checkpoint, and the settings for that.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Checkpoint, Tensor,
    formats::{Contents, Shard},
    header::TensorHeader,
    shards::read_shards,
};
use crate::{Buffer, Result, Store, file::FileCopy, home::expand_home, scheduler::Origin};

impl Store {
    /// Opens a checkpoint, whose files become the bottom tier of its tensors.
    ///
    /// Each file's contents say whether it is safetensors, GGUF or from `torch.save`. Nothing in a
    /// pickle is imported or called.
    ///
    /// Only headers are read. The files are never copied or written to: a tensor that is modified
    /// spills like any other buffer.
    ///
    /// `path` is one of:
    ///
    /// - a file, any part of a split GGUF file, or the `*.index.json` of shards;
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
        self.open_checkpoint_with(path).open()
    }

    /// Starts the settings for [opening](Self::open_checkpoint) a variant of a checkpoint, or one
    /// whose tensors have stable addresses.
    ///
    /// ```no_run
    /// # use tiered_storage::{Device, Sleep, Store};
    /// let store = Store::builder(&Device::auto()?).stable_budget(16 << 30).build()?;
    /// let model = store.open_checkpoint_with("unet/").variant("fp16").stable().open()?;
    /// store.wake(model.buffers()).wait()?;
    /// store.sleep(model.buffers(), Sleep::File).wait()?; // writes nothing
    /// # Ok::<(), tiered_storage::Error>(())
    /// ```
    pub fn open_checkpoint_with(&self, path: impl AsRef<Path>) -> OpenCheckpoint<'_> {
        OpenCheckpoint { store: self, path: path.as_ref().to_owned(), variant: None, stable: false }
    }
}

/// The settings for opening a [`Checkpoint`], from [`Store::open_checkpoint_with`].
#[derive(Debug)]
#[must_use]
pub struct OpenCheckpoint<'a> {
    store: &'a Store,
    path: PathBuf,
    variant: Option<String>,
    stable: bool,
}

impl OpenCheckpoint<'_> {
    /// Chooses one variant in a folder, as `variant=` does in `from_pretrained`: `"fp16"` means
    /// `model.fp16.safetensors`, or its shards.
    pub fn variant(mut self, variant: impl Into<String>) -> Self {
        self.variant = Some(variant.into());
        self
    }

    /// Gives each tensor a [stable](crate::BufferBuilder::stable) address.
    ///
    /// The files remain the tensors' bottom tier. A tensor that hasn't been modified is evicted, or
    /// put to [sleep](crate::Sleep::File), with nothing written, and comes back to the same address.
    /// Small tensors share a page with their neighbours in the file.
    pub fn stable(mut self) -> Self {
        self.stable = true;
        self
    }

    /// Reads the headers, and makes a buffer for each tensor.
    ///
    /// # Errors
    ///
    /// As for [`Store::open_checkpoint`]. With a variant, also
    /// [`NoSuchVariant`](crate::CheckpointProblem::NoSuchVariant), which lists what the folder has,
    /// and [`Error::Invalid`](crate::Error::Invalid) if the path is a file. With stable addresses,
    /// [`Error::TooLarge`](crate::Error::TooLarge) if a tensor exceeds the stable budget.
    pub fn open(self) -> Result<Checkpoint> {
        let store = self.store;
        store.runtime().check_process()?;
        let shards = read_shards(&expand_home(&self.path)?, self.variant.as_deref())?;
        let prefix = shards.first().map(|it| it.contents.state_dict_prefix.clone());
        let (mut all, mut merged) = (Vec::new(), BTreeMap::new());
        for Shard { file, path, baseline, contents } in shards {
            let Contents { tensors, checksums, metadata, may_have_ties, .. } = contents;
            let source =
                store.runtime().disk.source_since(file, &path, baseline, checksums.is_some())?;
            let (path, mut checksums) = (Arc::<Path>::from(path), checksums.into_iter().flatten());
            let mut ties = HashMap::<_, Buffer>::new();
            for header in tensors {
                let sums = checksums.next().unwrap_or_default();
                let view = (may_have_ties && header.len > 0).then(|| header.view());
                let buffer = match view.as_ref().and_then(|view| ties.get(view)) {
                    Some(tied) => tied.clone(),
                    None => {
                        let copy = FileCopy::saved(source.clone(), header.offset, header.len, sums);
                        self.buffer(&header, copy)?
                    }
                };
                ties.extend(view.map(|view| (view, buffer.clone())));
                all.push(Tensor::new(header, path.clone(), buffer));
            }
            for (key, value) in metadata {
                merged.entry(key).or_insert(value);
            }
        }
        Ok(Checkpoint::new(all, Arc::new(merged), prefix.unwrap_or_default()))
    }

    fn buffer(&self, header: &TensorHeader, copy: FileCopy) -> Result<Buffer> {
        let buffer = self.store.add_buffer(header.len, Some(&header.name), Origin::File(copy))?;
        if self.stable {
            self.store.make_stable(&buffer, || format!("{:?}", header.name))?;
        }
        Ok(buffer)
    }
}
