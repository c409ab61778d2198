//! Layers whose weights stay on the device or stream, with the results of candle's own.

use std::sync::Arc;

use candle_core::{DType, Device, Module, Result, Shape, Tensor, bail};
use tiered_storage::{IndexType, ReadLease, RowCache, Tensor as StoredTensor};

use crate::{
    Weights,
    division::Need,
    error::During,
    lending::Loan,
    loading::dtype_of,
    weights::{Home, Model},
};

/// A weight that a layer of your own uses whole, such as a convolution's.
#[derive(Debug, Clone)]
pub struct Weight {
    model: Arc<Model>,
    index: usize,
    name: String,
    shape: Shape,
    stored: DType,
    /// The type in which the layer gets it.
    dtype: DType,
}

/// A linear layer, like `candle_nn::Linear`.
#[derive(Debug, Clone)]
pub struct Linear {
    weight: Weight,
    bias: Option<Tensor>,
}

/// An embedding, like `candle_nn::Embedding`. If its table doesn't stay, only the rows that are asked for are uploaded.
#[derive(Debug, Clone)]
pub struct Embedding(Weight);

impl Weights {
    /// The tensor of that name, for a layer of your own.
    pub fn weight(&self, name: &str) -> Result<Weight> {
        Weight::new(self, self.stored(name)?, |need| need.uses += 1)
    }

    /// The layer whose tensors are `weight` and, if there is one, `bias`. On an embedding's prefix, it is a tied head.
    pub fn linear(&self) -> Result<Linear> {
        let weight = Weight::new(self, self.matrix()?, |need| need.uses += 1)?;
        Ok(Linear { weight, bias: self.contains("bias").then(|| self.tensor("bias")).transpose()? })
    }

    /// The embedding whose table is `weight`.
    pub fn embedding(&self) -> Result<Embedding> {
        let table = self.matrix()?;
        Weight::new(self, table, |need| need.rows = Some(table.shape()[0])).map(Embedding)
    }

    fn matrix(&self) -> Result<&StoredTensor> {
        let stored = self.unquantized("weight")?;
        if stored.shape().len() != 2 {
            bail!("{} has the shape {:?}, and isn't a matrix", stored.name(), stored.shape());
        }
        Ok(stored)
    }
}

impl Weight {
    pub(crate) fn new(
        weights: &Weights,
        stored: &StoredTensor,
        note: impl FnOnce(&mut Need),
    ) -> Result<Self> {
        let (model, name, shape) =
            (weights.model.clone(), stored.name().into(), stored.shape().into());
        let (index, dtype) = (model.want(stored, note)?, model.dtype_for(stored)?);
        Ok(Self { model, index, name, shape, stored: dtype_of(stored)?, dtype })
    }

    pub(crate) fn named(self, name: String) -> Self {
        Self { name, ..self }
    }

    pub(crate) fn device(&self) -> &Device {
        self.model.bridge.candle()
    }

    /// Its dimensions.
    pub fn dims(&self) -> &[usize] {
        self.shape.dims()
    }

    /// The weight, for one use. A streamed weight is copied on the device, which costs little beside its upload, so drop
    /// the tensor soon. A weight that stays is shared, as candle's own are.
    pub fn tensor(&self) -> Result<Tensor> {
        self.reading(|it| if self.streams()? { it.copy() } else { Ok(it.clone()) })
    }

    fn streams(&self) -> Result<bool> {
        Ok(matches!(self.model.home(self.index)?, Home::Streams(..)))
    }

    /// Calls `work`, which only reads, and only on the bridge's stream. It waits for the upload, but not for the work.
    fn reading<T>(&self, work: impl FnOnce(&Tensor) -> Result<T>) -> Result<T> {
        let lease = match self.model.home(self.index)? {
            Home::Stays(tensor) => return work(tensor),
            Home::Streams(buffer, _) => self.lease(buffer)?,
        };
        let loan = Loan::new(&self.model.bridge, &lease, self.stored, &self.shape)?;
        let result = work(&loan.tensor.to_dtype(self.dtype)?)?;
        let arrived = lease.arrived();
        drop(loan);
        // Its room is then free for the next upload as soon as the work has ended.
        drop(lease);
        arrived.wait().during(format_args!("uploading {}", self.name)).map(|()| result)
    }

    fn lease(&self, buffer: &tiered_storage::Buffer) -> Result<ReadLease> {
        buffer.read(self.model.bridge.ordering()?).during(format_args!("leasing {}", self.name))
    }

    pub(crate) fn cache(&self) -> Result<Option<&RowCache>> {
        Ok(match self.model.home(self.index)? {
            Home::Streams(_, cache) => cache.as_ref(),
            Home::Stays(_) => None,
        })
    }

    /// A matrix's rows at a list of indices, in a new tensor.
    pub(crate) fn rows(&self, indices: &Tensor) -> Result<Tensor> {
        let (bridge, count) = (&self.model.bridge, indices.dims1()?);
        let Some(cache) = self.cache()? else {
            return self.reading(|it| it.index_select(indices, 0));
        };
        if !indices.dtype().is_int() {
            bail!("the indices into {} are {:?}, and must be integers", self.name, indices.dtype());
        }
        let (rows, out) = bridge.blank(self.stored, &(count, self.dims()[1]).into())?;
        if count > 0 {
            // SAFETY: it is a new copy, which nothing else uses.
            let indices =
                unsafe { bridge.memory_of(&indices.to_dtype(DType::I64)?.force_contiguous()?) }?;
            let gathered = cache.gather(indices, IndexType::I64, out, bridge.ordering()?);
            gathered.wait().during(format_args!("fetching rows of {}", self.name))?;
        }
        rows.to_dtype(self.dtype)
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if !x.device().same_device(self.weight.device()) {
            bail!("the input of {} isn't on the bridge's `candle()`", self.weight.name);
        }
        let streams = self.weight.streams()?;
        self.weight.reading(|weight| {
            // A backward pass needs the weight after its lease has ended.
            let weight = if streams && x.track_op() { weight.copy()? } else { weight.clone() };
            candle_nn::Linear::new(weight, self.bias.clone()).forward(x)
        })
    }
}

impl Module for Embedding {
    fn forward(&self, indices: &Tensor) -> Result<Tensor> {
        self.0
            .rows(&indices.flatten_all()?)?
            .reshape([indices.dims(), &self.0.dims()[1..]].concat())
    }
}
