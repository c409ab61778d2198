//! What a file says of one tensor, in terms that belong to no format.

use device_backend::DType;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct TensorHeader {
    pub(super) name: String,
    pub(super) dtype: DType,
    pub(super) shape: Vec<usize>,
    /// In elements, and only if those aren't in row-major order.
    pub(super) strides: Option<Vec<usize>>,
    pub(super) block_type: Option<BlockType>,
    /// From the start of the file.
    pub(super) offset: u64,
    /// From its first element to the end of its last.
    pub(super) len: usize,
}

impl TensorHeader {
    /// All but the name, which is what tied tensors have in common.
    pub(super) fn view(&self) -> Self {
        Self { name: String::new(), ..self.clone() }
    }
}

/// The most dimensions that a tensor of a GGUF or PyTorch file may have.
pub(super) const MAX_DIMENSIONS: usize = 64;

/// A way to store values that no [`DType`] describes, such as GGUF's `Q4_K`.
///
/// A tensor of such a type has unsigned integers for elements. Each of its rows is a series of blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BlockType {
    pub(super) name: &'static str,
    pub(super) values: usize,
    pub(super) bytes: usize,
}

impl BlockType {
    /// Its name in GGUF or in PyTorch.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// How many values one block stands for.
    pub fn values(self) -> usize {
        self.values
    }

    /// The size of one block.
    pub fn bytes(self) -> usize {
        self.bytes
    }

    /// The shape of the values in a tensor of these blocks, whose elements have `dtype` and `shape`.
    pub fn value_shape(self, dtype: DType, shape: &[usize]) -> Vec<usize> {
        let mut shape = shape.to_vec();
        if let Some(row) = shape.last_mut() {
            let blocks = *row / (self.bytes * 8 / dtype.bits()).max(1);
            *row = blocks.saturating_mul(self.values);
        }
        shape
    }
}

/// The size of a tensor in row-major order, unless it, or a stride, would overflow an `isize`.
pub(super) fn plain_len(shape: &[usize], width: usize) -> Option<usize> {
    let len = shape.iter().try_fold(width, |len, &extent| len.checked_mul(extent.max(1)))?;
    isize::try_from(len).ok().map(|_| if shape.contains(&0) { 0 } else { len })
}

pub(super) fn row_major_strides(shape: &[usize]) -> Vec<usize> {
    let mut strides = vec![1usize; shape.len()];
    for at in (1..shape.len()).rev() {
        strides[at - 1] = strides[at].saturating_mul(shape[at].max(1));
    }
    strides
}
