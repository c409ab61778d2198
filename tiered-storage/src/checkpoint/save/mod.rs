//! Saving buffers as a safetensors file.

mod draft;
mod writer;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    ops::Range,
    path::{self, PathBuf},
    sync::mpsc,
    thread,
};

use device_backend::DType;
use serde::{Serialize, Serializer, ser::SerializeMap};

use self::draft::Draft;
use super::formats::{
    MAX_HEADER,
    safetensors::{TensorInfo, checksums, dtypes},
};
use crate::{Buffer, Error, Pending, Result, Store, file, home::expand_home};

const METADATA: &str = "__metadata__";

/// A safetensors file to be written, from [`Store::save`].
#[derive(Debug)]
#[must_use = "nothing is saved until `write` is called"]
pub struct Save {
    store: Store,
    path: PathBuf,
    tensors: Vec<Entry>,
    metadata: BTreeMap<String, String>,
}

#[derive(Debug)]
struct Entry {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    buffer: Buffer,
}

impl Entry {
    /// Its size in the file.
    fn len(&self) -> usize {
        self.buffer.strided.as_ref().map_or(self.buffer.len(), |strided| strided.len())
    }
}

impl Store {
    /// Starts the description of a safetensors file.
    ///
    /// ```
    /// # use tiered_storage::{DType, Device, Store};
    /// # let dir = tempfile::tempdir()?;
    /// # let path = dir.path().join("model.safetensors");
    /// let store = Store::builder(&Device::host()).host_budget(1 << 20).build()?;
    /// let bias = store.buffer(4 * 768)?;
    /// bias.write_host()?.fill(0);
    /// store.save(&path).tensor("bias", DType::F32, [768], &bias).write().wait()?;
    /// assert_eq!(store.open_checkpoint(&path)?["bias"].shape(), [768]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn save(&self, path: impl Into<PathBuf>) -> Save {
        Save {
            store: self.clone(),
            path: path.into(),
            tensors: Vec::new(),
            metadata: BTreeMap::new(),
        }
    }
}

impl Save {
    /// Adds a tensor. The file keeps their order, except that wider types come first, which aligns
    /// each tensor to its elements.
    ///
    /// The buffer of a tensor that [isn't contiguous](crate::Tensor::is_contiguous) is
    /// saved as that tensor's elements in row-major order. It passes through ordinary memory whole.
    pub fn tensor(
        mut self,
        name: impl Into<String>,
        dtype: DType,
        shape: impl Into<Vec<usize>>,
        buffer: &Buffer,
    ) -> Self {
        self.tensors.push(Entry {
            name: name.into(),
            dtype,
            shape: shape.into(),
            buffer: buffer.clone(),
        });
        self
    }

    /// Sets a key of the header's `__metadata__`. The key `memlane.checksums` is the store's own,
    /// and a value given for it is dropped.
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    /// Writes the file, from whichever tiers the buffers are in, at no cost to the budgets.
    ///
    /// The file holds the buffers as they all were at one moment: a later write to one of them, or
    /// its eviction, waits until that one is on disk. When this resolves the file is durable. Until
    /// then, and after any failure or crash, the path has the old file or the whole new one. A
    /// symbolic link there is replaced, not followed.
    ///
    /// The metadata gets checksums of the header and the data, which a store checks when it loads
    /// them. Other readers ignore them.
    pub fn write(self) -> Pending<()> {
        self.start().unwrap_or_else(|error| Pending::ready(Err(error)))
    }

    fn start(mut self) -> Result<Pending<()>> {
        self.tensors.sort_by_key(|tensor| Reverse(tensor.dtype.bits().max(8)));
        let (mut header, data_len) = self.header()?;
        let summed = self.summed(header.len() as u64).collect();
        let runtime = self.store.runtime().clone();
        let ids = runtime.ids(self.tensors.iter().map(|tensor| &tensor.buffer))?;

        let ((pending, completer), (sender, borrowed)) = (Pending::channel(), mpsc::channel());
        let path = path::absolute(expand_home(&self.path)?)
            .map_err(|error| Error::io("create", &self.path, error))?;
        let store = self.store.clone();
        let layouts = self.tensors.iter().map(|it| it.buffer.strided.clone()).collect();
        let save = move || {
            let (draft, file) =
                Draft::create(&path).map_err(|error| Error::io("create", &path, error))?;
            let target =
                store.runtime().disk.target(file, &path, header.len() as u64 + data_len, summed)?;
            let borrowed: Result<_> =
                borrowed.recv().unwrap_or(Err(device_backend::Error::Panicked.into()));
            writer::write(&mut header, borrowed?, layouts, &target)?;
            checksums::fill(&mut header, &target.checksums());
            target.finish(&header)?;
            draft.publish().map_err(|error| Error::io("replace", &path, error))
        };
        let thread = thread::Builder::new().name("memlane-save".into());
        thread
            .spawn(|| completer.complete(save()))
            .map_err(|error| Error::io("start a thread for", &self.path, error))?;
        runtime.borrow(ids, None, move |outcome| drop(sender.send(outcome)));
        Ok(pending)
    }

    /// The ranges of the file that get a checksum, if the data starts at `offset`.
    fn summed(&self, mut offset: u64) -> impl Iterator<Item = Range<u64>> {
        self.tensors.iter().flat_map(move |entry| {
            let start = offset;
            offset += entry.len() as u64;
            file::pieces(start, entry.len())
        })
    }

    /// Everything before the data, with its checksums left blank, and the length of the data.
    fn header(&self) -> Result<(Vec<u8>, u64)> {
        let (mut infos, mut names, mut end) = (Vec::new(), HashSet::from([METADATA]), 0usize);
        for entry @ Entry { name, dtype, shape, .. } in &self.tensors {
            let refuse = |why: String| Error::Invalid(format!("can't save tensor {name:?}: {why}"));
            if !names.insert(name) {
                return Err(refuse("the name is taken".into()));
            }
            let bits =
                shape.iter().try_fold(dtype.bits(), |bits, &extent| bits.checked_mul(extent));
            if bits.is_none() || bits != entry.len().checked_mul(8) {
                return Err(refuse(format!(
                    "{dtype} of shape {shape:?} isn't {} bytes",
                    entry.len()
                )));
            }
            let dtype = dtypes::name_of(*dtype)
                .map(String::from)
                .ok_or_else(|| refuse(format!("safetensors has no {dtype}")))?;
            let start = end;
            end = end
                .checked_add(entry.len())
                .filter(|&end| end < 1 << 62)
                .ok_or_else(|| refuse("the file would be too long".into()))?;
            infos.push((
                name,
                TensorInfo { dtype, shape: shape.clone(), data_offsets: (start, end) },
            ));
        }

        // The data starts on a block, so it is cut as if it started the file.
        let count = |(_, info): &(_, TensorInfo)| {
            let (start, end) = info.data_offsets;
            file::pieces(start as u64, end - start).len()
        };
        let count: usize = infos.iter().map(count).sum();
        check_header_len(count * checksums::DIGITS)?;
        let metadata = InOrder(checksums::blank(&self.metadata, count));

        let mut bytes = vec![0; 8];
        let mut json = serde_json::Serializer::new(&mut bytes);
        let serialized = json.serialize_map(None).and_then(|mut map| {
            map.serialize_entry(METADATA, &metadata)?;
            infos.iter().try_for_each(|(name, info)| map.serialize_entry(name, info))?;
            map.end()
        });
        serialized.map_err(|error| Error::Invalid(format!("can't write the header: {error}")))?;
        checksums::pad(&mut bytes);
        let len = bytes.len() - 8;
        check_header_len(len)?;
        bytes[..8].copy_from_slice(&(len as u64).to_le_bytes());
        Ok((bytes, end as u64))
    }
}

fn check_header_len(len: usize) -> Result<()> {
    if len as u64 <= MAX_HEADER {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "the header would have at least {len} bytes, and the format allows {MAX_HEADER}; save \
         several smaller files"
    )))
}

/// A JSON object whose keys keep their order.
struct InOrder<'a>(Vec<(&'a str, String)>);

impl Serialize for InOrder<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}
