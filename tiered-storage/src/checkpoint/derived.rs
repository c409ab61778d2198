//! Slices and joins of tensors, which stay in their files.

use std::{borrow::Borrow, ops::Range, path::Path};

use device_backend::DType;

use super::{BlockType, Tensor, header::TensorHeader, packing};
use crate::{
    Buffer, Error, Result, Store,
    api::derived::{joined_name, side_by_side},
    file::{FileCopy, Rows},
};

impl Buffer {
    /// Views the buffer as a row-major tensor, with no copy, so that it can be sliced or joined
    /// along a dimension.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if such a tensor has another length, or the buffer's bytes aren't in a file
    /// that the store was lent.
    pub fn as_tensor(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.as_tensor_with(dtype, shape, None, None)
    }

    /// [`as_tensor`](Self::as_tensor), with [strides](Tensor::strides) or a
    /// [block type](Tensor::block_type).
    pub fn as_tensor_with(
        &self,
        dtype: DType,
        shape: &[usize],
        strides: Option<&[usize]>,
        block_type: Option<BlockType>,
    ) -> Result<Tensor> {
        let ((copy, name), len) = (self.lent_copy()?, self.len());
        let bits = bits_of(dtype, shape);
        let strides = strides.filter(|_| bits != Some(0));
        let bits = strides.map_or(bits, |strides| bits.and(span_of(dtype, shape, strides)));
        if bits.map(|bits| bits.div_ceil(8)) != Some(len) {
            let strides = strides.map(|it| format!(" with strides {it:?}")).unwrap_or_default();
            return Err(Error::Invalid(format!(
                "{name} has {len} bytes, which isn't the size of {dtype} in shape {shape:?}{strides}"
            )));
        }
        let (shape, strides) = (shape.into(), strides.map(Into::into));
        let header = TensorHeader { name, dtype, shape, strides, block_type, offset: 0, len };
        Ok(Tensor::at_start_of(&copy, header, self.clone()))
    }
}

impl Tensor {
    /// The indices `range` of dimension `dim` of its [shape](Self::shape), in a
    /// [derived buffer](Store#derived-buffers).
    ///
    /// The slice has no gaps. Its dimensions lie in memory in the order of this tensor's, so it is
    /// [contiguous](Self::is_contiguous) unless this one is transposed.
    ///
    /// ```no_run
    /// # use tiered_storage::{Device, Store};
    /// let store = Store::builder(&Device::auto()?).device_budget(8 << 30).build()?;
    /// let model = store.open_checkpoint("qwen/")?;
    /// let shard = model["lm_head.weight"].slice(1, 0..2048)?;
    /// let lease = shard.buffer().read(&store.device().stream()?)?;
    /// # Ok::<(), tiered_storage::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if there is no such dimension or range, if the cut would fall inside a byte
    /// or a block, if the tensor's elements overlap, or if its bytes are no longer those of its file.
    pub fn slice(&self, dim: usize, range: Range<usize>) -> Result<Self> {
        let (name, mut shape) = (self.name(), self.shape().to_vec());
        if range.start > range.end || range.end > self.extent(dim)? {
            return Err(Error::Invalid(format!(
                "{range:?} isn't a range of dimension {dim} of {name:?}, whose shape is {shape:?}"
            )));
        }
        shape[dim] = range.len();
        let (name, order) = (format!("{name}[{}{range:?}]", ".., ".repeat(dim)), self.order());
        let copy = self.packed(dim, range, &order)?;
        self.derive(name, shape, &order, copy)
    }

    fn extent(&self, dim: usize) -> Result<usize> {
        self.shape().get(dim).copied().ok_or_else(|| {
            let (name, shape) = (self.name(), self.shape());
            Error::Invalid(format!("{name:?} has no dimension {dim}: its shape is {shape:?}"))
        })
    }

    fn order(&self) -> Vec<usize> {
        match &self.header.strides {
            Some(strides) => packing::memory_order(self.shape(), strides),
            None => (0..self.shape().len()).collect(),
        }
    }

    /// The elements of a slice end to end, with the dimensions in `order`.
    fn packed(&self, dim: usize, range: Range<usize>, order: &[usize]) -> Result<FileCopy> {
        let ((whole, _), mut shape) = (self.buffer.lent_copy()?, self.shape().to_vec());
        shape[dim] = range.len();
        if shape.contains(&0) {
            return Ok(whole.part(0..0));
        }
        let (start, end) = (self.bytes_to(dim, range.start)?, self.bytes_to(dim, range.end)?);
        let count: usize = shape[..dim].iter().product();
        let rows = if self.is_contiguous() && order.is_sorted() {
            let step = if count > 1 { self.bytes_to(dim, self.shape()[dim])? } else { end };
            Vec::from_iter(Rows::new(end - start, count, (start, step), (0, end - start)))
        } else {
            // Only whole bytes have strides, and so another order.
            let (strides, width) = (self.strides(), self.dtype().bits() / 8);
            let dims = order.iter().map(|&it| (shape[it], strides[it]));
            packing::rows(dims, width, range.start * strides[dim] * width).map_err(|why| {
                let (name, shape) = (self.name(), self.shape());
                Error::Invalid(format!(
                    "can't slice or join {name:?}, of shape {shape:?} and strides {strides:?}: {why}"
                ))
            })?
        };
        Ok(FileCopy::derived(count * (end - start), rows.into_iter().map(|it| (whole.clone(), it))))
    }

    /// The bytes of `index` steps along `dim` in row-major order. The tensor must have elements.
    fn bytes_to(&self, dim: usize, index: usize) -> Result<usize> {
        let (name, dtype, shape) = (self.name(), self.dtype(), self.shape());
        let count = index * shape[dim + 1..].iter().product::<usize>();
        // An expanded tensor may have more bits than a `usize` counts, though not more bytes.
        let odd_bits = count % 8 * dtype.bits();
        let bytes = count / 8 * dtype.bits() + odd_bits / 8;
        let inside = match self.block_type() {
            _ if !odd_bits.is_multiple_of(8) => format!("a byte, as its type is {dtype}"),
            Some(block) if !bytes.is_multiple_of(block.bytes()) => {
                format!("a block, as those of {} have {} bytes", block.name(), block.bytes())
            }
            _ => return Ok(bytes),
        };
        Err(Error::Invalid(format!(
            "index {index} of dimension {dim} of {name:?}, of shape {shape:?}, lies inside {inside}"
        )))
    }

    /// A new tensor of this one's type, whose dimensions lie in `order`.
    fn derive(
        &self,
        name: String,
        shape: Vec<usize>,
        order: &[usize],
        copy: FileCopy,
    ) -> Result<Self> {
        let buffer = Store::new(self.buffer.runtime().clone()).derive(&name, copy.clone())?;
        let (strides, len) = (packing::strides_in(order, &shape), buffer.len());
        let header = TensorHeader { name, shape, strides, len, ..self.header };
        Ok(Self::at_start_of(&copy, header, buffer))
    }

    fn at_start_of(copy: &FileCopy, header: TensorHeader, buffer: Buffer) -> Self {
        let (path, offset) = copy.start().unwrap_or((Path::new(""), 0));
        Self::new(TensorHeader { offset, ..header }, path.into(), buffer)
    }
}

impl AsRef<Buffer> for Tensor {
    fn as_ref(&self) -> &Buffer {
        &self.buffer
    }
}

impl Store {
    /// Joins tensors along dimension `dim`, in a [derived buffer](Store#derived-buffers). As with a
    /// [slice](Tensor::slice), the result is contiguous unless they are transposed.
    ///
    /// # Errors
    ///
    /// As for [`concat`](Self::concat) and [`Tensor::slice`]. Also [`Error::Invalid`] if there is no
    /// tensor, or they differ in type, in another dimension or in the order of their dimensions.
    pub fn concat_along(
        &self,
        dim: usize,
        tensors: impl IntoIterator<Item = impl Borrow<Tensor>>,
    ) -> Result<Tensor> {
        let tensors: Vec<_> = tensors.into_iter().collect();
        let tensors: Vec<&Tensor> = tensors.iter().map(Borrow::borrow).collect();
        let Some(&first) = tensors.first() else {
            return Err(Error::Invalid("there are no tensors to join".into()));
        };
        first.extent(dim)?;
        self.runtime().ids(tensors.iter().map(|it| &it.buffer))?;
        tensors.iter().try_for_each(|it| check_alike(first, it, dim))?;
        // One with a single index along `dim` doesn't tell where that lies among the others.
        let order = tensors.iter().max_by_key(|it| it.shape()[dim]).unwrap_or(&first).order();
        let (mut shape, mut copies) = (first.shape().to_vec(), Vec::new());
        shape[dim] = 0;
        for tensor in &tensors {
            copies.push(tensor.packed(dim, 0..tensor.shape()[dim], &order)?);
            shape[dim] = shape[dim].saturating_add(tensor.shape()[dim]);
        }
        if bits_of(first.dtype(), &shape).is_none() {
            return Err(Error::Invalid(format!("a tensor of shape {shape:?} is too large")));
        }
        let count = order.iter().take_while(|&&it| it != dim).map(|&it| shape[it]).product();
        let name = joined_name(Some(first.name()), tensors.len());
        first.derive(name, shape, &order, side_by_side(copies, count)?)
    }
}

fn check_alike(first: &Tensor, other: &Tensor, dim: usize) -> Result<()> {
    let (ours, theirs) = (first.shape(), other.shape());
    let agree = (0..ours.len()).all(|at| at == dim || theirs.get(at) == Some(&ours[at]));
    let kind = |it: &Tensor| (it.dtype(), it.block_type(), it.shape().len());
    if agree && kind(first) == kind(other) {
        return Ok(());
    }
    let describe = |it: &Tensor| {
        let kind = it.block_type().map_or_else(|| it.dtype().to_string(), |it| it.name().into());
        format!("{:?} ({kind}, {:?})", it.name(), it.shape())
    };
    Err(Error::Invalid(format!(
        "can't join {} and {} along dimension {dim}: their types and their other dimensions must be \
         the same",
        describe(first),
        describe(other)
    )))
}

/// `None` if a product of its dimensions could overflow, even where one of them is zero.
fn bits_of(dtype: DType, shape: &[usize]) -> Option<usize> {
    let bits = shape.iter().try_fold(dtype.bits(), |bits, &it| bits.checked_mul(it.max(1)))?;
    Some(if shape.contains(&0) { 0 } else { bits })
}

/// The bits from the first element of a tensor that has some to the end of its last. `None` if those
/// can't be its strides.
fn span_of(dtype: DType, shape: &[usize], strides: &[usize]) -> Option<usize> {
    (strides.len() == shape.len() && dtype.bits().is_multiple_of(8)).then_some(())?;
    let add = |span: usize, (extent, stride): (&usize, &usize)| {
        span.checked_add((extent - 1).checked_mul(*stride)?)
    };
    shape.iter().zip(strides).try_fold(1, add)?.checked_mul(dtype.bits())
}
