//! A layer of a mixture of experts, of which only the chosen ones reach the device.

use candle_core::{DType, Result, Shape, Tensor, bail};
use tiered_storage::{RowStats, Tensor as StoredTensor};

use crate::{Weight, Weights, error::During};

/// How many experts [`Experts::forward`] fetches at a time, which bounds its memory on a long prompt.
const AT_ONCE: usize = 8;

/// The experts of one layer. The most recently used stay on the device, in what the dense weights leave of the budget.
///
/// An expert has several *parts*, such as its gate, up and down projections, which are fetched together.
#[derive(Debug, Clone)]
pub struct Experts {
    /// A row for each expert, with its parts end to end.
    table: Weight,
    parts: Vec<Shape>,
}

impl Weights {
    /// The experts whose tensors are named `0.PART`, `1.PART` and so on, as in `0.gate_proj.weight`.
    pub fn experts(&self, count: usize, parts: &[&str]) -> Result<Experts> {
        let of = |expert| {
            parts.iter().map(move |part| self.unquantized(&format!("{expert}.{part}")).cloned())
        };
        Experts::new(self, &(0..count).flat_map(of).collect::<Result<Vec<_>>>()?, parts.len(), 0)
    }

    /// The experts that lie along the first dimension of one tensor for each part, such as `gate_up_proj`.
    pub fn stacked_experts(&self, parts: &[&str]) -> Result<Experts> {
        let stacks = parts.iter().map(|part| self.unquantized(part)).collect::<Result<Vec<_>>>()?;
        let count_in = |stack: &&StoredTensor| stack.shape().first().copied().unwrap_or(0);
        let count = stacks.iter().map(count_in).max().unwrap_or(0);
        let of = |n| {
            stacks
                .iter()
                .map(move |it| it.slice(0, n..n + 1).during(format_args!("slicing {}", it.name())))
        };
        Experts::new(self, &(0..count).flat_map(of).collect::<Result<Vec<_>>>()?, parts.len(), 1)
    }
}

impl Experts {
    /// `tensors` has each expert's parts in turn. Their first `extra` dimensions are of length 1, and are dropped.
    fn new(
        weights: &Weights,
        tensors: &[StoredTensor],
        parts: usize,
        extra: usize,
    ) -> Result<Self> {
        let Some(first) = tensors.first() else {
            bail!("a layer needs at least one expert and one part")
        };
        for (tensor, like) in tensors.iter().zip(tensors[..parts].iter().cycle()) {
            if tensor.shape() != like.shape() || tensor.dtype() != first.dtype() {
                bail!("{} differs from the first expert in its type or shape", tensor.name());
            }
        }
        let count = tensors.len() / parts;
        let parts =
            Vec::from_iter(tensors[..parts].iter().map(|it| Shape::from(&it.shape()[extra..])));
        let shape = [count, parts.iter().map(Shape::elem_count).sum()];
        let table =
            weights.store().concat(tensors).and_then(|it| it.as_tensor(first.dtype(), &shape));
        let table = table.during(format_args!("joining the experts beside {}", first.name()))?;
        let table = Weight::new(weights, &table, |need| {
            (need.rows, need.has_experts) = (Some(count), true)
        })?;
        Ok(Self { table: table.named(format!("the experts beside {}", first.name())), parts })
    }

    /// The parts of each of those experts. They are copies, which you may keep.
    pub fn fetch(&self, experts: &[u32]) -> Result<Vec<Vec<Tensor>>> {
        let rows = self.table.rows(&Tensor::new(experts, self.table.device())?)?;
        let parts_of = |row| {
            let (row, mut start) = (rows.get(row)?, 0);
            let part = |shape: &Shape| {
                start += shape.elem_count();
                row.narrow(0, start - shape.elem_count(), shape.elem_count())?.reshape(shape)
            };
            self.parts.iter().map(part).collect()
        };
        (0..experts.len()).map(parts_of).collect()
    }

    /// Runs each token through its experts, and sums their scaled results, in the order of the experts' numbers.
    ///
    /// `x` has a row for each token. `chosen` and `scales` have one too, with a column for each of its experts. `expert`
    /// gets the rows of `x` that chose one expert, and that expert's parts, and returns as many rows of the same width.
    pub fn forward(
        &self,
        x: &Tensor,
        chosen: &Tensor,
        scales: &Tensor,
        mut expert: impl FnMut(&Tensor, &[Tensor]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (count, device) = (self.table.dims()[0], x.device());
        if chosen.dims2()?.0 != x.dims2()?.0
            || chosen.shape() != scales.shape()
            || !chosen.dtype().is_int()
        {
            bail!(
                "{chosen:?} and {scales:?} aren't the experts' numbers and scales for the tokens of {x:?}"
            );
        }
        let (chosen, scales) =
            (chosen.to_dtype(DType::I64)?.to_vec2::<i64>()?, scales.to_dtype(DType::F32)?);
        let mut routes = vec![(Vec::new(), Vec::new()); count];
        for ((token, chosen), scales) in (0u32..).zip(chosen).zip(scales.to_vec2::<f32>()?) {
            for (number, scale) in chosen.into_iter().zip(scales) {
                let Some(route) = usize::try_from(number).ok().and_then(|it| routes.get_mut(it))
                else {
                    bail!("token {token} chose expert {number} of {count}")
                };
                route.0.push(token);
                route.1.push(scale);
            }
        }
        let used =
            Vec::from_iter((0u32..).zip(&routes).filter(|it| !it.1.0.is_empty()).map(|it| it.0));
        let mut sum = x.zeros_like()?;
        for batch in used.chunks(AT_ONCE) {
            for (&number, parts) in batch.iter().zip(self.fetch(batch)?) {
                let (tokens, scales) = &routes[number as usize];
                let tokens = Tensor::new(&tokens[..], device)?;
                let scales = Tensor::new(&scales[..], device)?.unsqueeze(1)?.to_dtype(x.dtype())?;
                let result =
                    expert(&x.index_select(&tokens, 0)?, &parts)?.broadcast_mul(&scales)?;
                sum = sum.index_add(&tokens, &result, 0)?;
            }
        }
        Ok(sum)
    }

    /// The experts that were found on the device, those that were uploaded, and their bytes.
    pub fn stats(&self) -> Result<RowStats> {
        Ok(self.table.cache()?.map(|it| it.stats()).unwrap_or_default())
    }
}
