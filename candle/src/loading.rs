//! Loads a checkpoint's tensors into tensors that candle owns.

use std::{collections::HashMap, path::Path};

use candle_core::{DType, Device, Error, Result, Shape, Tensor, bail};
use candle_nn::{Init, VarBuilder, var_builder::SimpleBackend};
use tiered_storage::{Checkpoint, DType as Stored, Store, Tensor as StoredTensor};

use crate::{Bridge, error::During};

/// Tensors that must be converted are loaded so many bytes at a time, since both forms take memory meanwhile.
const BATCH: usize = 256 << 20;

/// candle's type for a tensor that it can use as it lies in its file.
pub(crate) fn dtype_of(tensor: &StoredTensor) -> Result<DType> {
    let name = tensor.name();
    if let Some(blocks) = tensor.block_type() {
        bail!("{name} is quantized as {}, which candle can't take from a lease", blocks.name());
    }
    if !tensor.is_contiguous() {
        bail!("{name} isn't contiguous in its file; save the model as safetensors");
    }
    Ok(match tensor.dtype() {
        Stored::U8 => DType::U8,
        Stored::U32 => DType::U32,
        Stored::I16 => DType::I16,
        Stored::I32 => DType::I32,
        Stored::I64 => DType::I64,
        Stored::F8E4M3 => DType::F8E4M3,
        Stored::BF16 => DType::BF16,
        Stored::F16 => DType::F16,
        Stored::F32 => DType::F32,
        Stored::F64 => DType::F64,
        other => bail!("{name} has the type {other}, which candle lacks"),
    })
}

pub(crate) fn find<'a>(checkpoint: &'a Checkpoint, name: &str) -> Result<&'a StoredTensor> {
    checkpoint.get(name).ok_or_else(|| Error::CannotFindTensor { path: name.into() }.bt())
}

/// Loads the tensors straight into candle's memory, many at a time, and gives each the type that comes with it.
pub(crate) fn load(
    bridge: &Bridge,
    store: &Store,
    wanted: &[(&StoredTensor, DType)],
) -> Result<Vec<Tensor>> {
    let mut loaded = Vec::with_capacity(wanted.len());
    while loaded.len() < wanted.len() {
        let (mut tensors, mut buffers, mut spans, mut to_convert) =
            (Vec::new(), Vec::new(), Vec::new(), 0);
        for &(stored, dtype) in &wanted[loaded.len()..] {
            let (tensor, memory) = bridge.blank(dtype_of(stored)?, &stored.shape().into())?;
            to_convert += if tensor.dtype() == dtype { 0 } else { memory.len() };
            tensors.push((tensor, dtype));
            if !memory.is_empty() {
                buffers.push(stored.buffer());
                spans.push(vec![memory]);
            }
            if to_convert >= BATCH {
                break;
            }
        }
        store.scatter(buffers, spans, bridge.ordering()?).wait().during("loading a checkpoint")?;
        for (tensor, dtype) in tensors {
            loaded.push(tensor.to_dtype(dtype)?);
        }
    }
    Ok(loaded)
}

struct Loaded {
    bridge: Bridge,
    store: Store,
    checkpoint: Checkpoint,
    ready: HashMap<String, Tensor>,
}

impl SimpleBackend for Loaded {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let got = Shape::from(find(&self.checkpoint, name)?.shape());
        if got != shape {
            let msg = format!("shape mismatch for {name}");
            return Err(Error::UnexpectedShape { msg, expected: shape, got }.bt());
        }
        self.get_unchecked(name, dtype, device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let tensor = match self.ready.get(name) {
            Some(tensor) => tensor.to_dtype(dtype)?,
            None => load(&self.bridge, &self.store, &[(find(&self.checkpoint, name)?, dtype)])?
                .remove(0),
        };
        tensor.to_device(device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.checkpoint.get(name).is_some()
    }
}

impl Bridge {
    /// A `VarBuilder` for any stock model that fits the device, in place of `from_mmaped_safetensors`.
    ///
    /// `path` is a file or a model's folder, as for [`Store::open_checkpoint`]. All tensors that are stored as `dtype`
    /// are loaded now, in one transfer. One of another type is loaded and converted when the model asks for it. Drop the
    /// builder once the model is built, to free the tensors that it didn't take.
    pub fn var_builder(&self, path: impl AsRef<Path>, dtype: DType) -> Result<VarBuilder<'static>> {
        let store = Store::builder(self.device()).build().during("making a store")?;
        let checkpoint = store.open_checkpoint(path).during("opening a checkpoint")?.state_dict();
        let as_stored =
            checkpoint.tensors().iter().filter(|it| dtype_of(it).is_ok_and(|it| it == dtype));
        let wanted = Vec::from_iter(as_stored.map(|it| (it, dtype)));
        let names = wanted.iter().map(|it| it.0.name().to_owned());
        let ready = names.zip(load(self, &store, &wanted)?).collect();
        let loaded = Loaded { bridge: self.clone(), store, checkpoint, ready };
        Ok(VarBuilder::from_backend(Box::new(loaded), dtype, self.candle().clone()))
    }
}
