//! What a message says about its tensor.

use std::fmt;

use smallvec::SmallVec;

use crate::{DType, Error, Result, error::require};

pub(crate) const MAX_DIMS: usize = 24;

/// A type's place here is its code in a message.
const DTYPES: [DType; 23] = {
    use DType::*;
    [
        Bool, U8, U16, U32, U64, I8, I16, I32, I64, F4, F6E2M3, F6E3M2, F8E4M3, F8E4M3Fnuz, F8E5M2,
        F8E5M2Fnuz, F8E8M0, F16, BF16, F32, F64, C64, C128,
    ]
};

/// A tensor's element type and shape.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct TensorSpec {
    code: u8,
    shape: SmallVec<[usize; 4]>,
    bytes: usize,
}

impl TensorSpec {
    /// Describes a tensor with up to 24 dimensions. An empty shape is a scalar, and a shape that
    /// contains a zero has no elements.
    ///
    /// A shape whose size in bytes overflows gives an error.
    pub fn new(dtype: DType, shape: &[usize]) -> Result<Self> {
        let (code, dims) = ((0..).zip(DTYPES).find(|known| known.1 == dtype), shape.len());
        let Some((code, _)) = code else {
            return Err(Error::Invalid(format!("a channel can't carry {dtype}")));
        };
        require!(dims <= MAX_DIMS, "a shape has at most {MAX_DIMS} dimensions, not {dims}");
        Self::from_code(code, shape.into()).ok_or_else(|| {
            Error::Invalid(format!("{dtype}{shape:?} has more bytes than an address space"))
        })
    }

    #[inline]
    pub(crate) fn from_code(code: u8, shape: SmallVec<[usize; 4]>) -> Option<Self> {
        let bits = DTYPES.get(usize::from(code))?.bits();
        let bits = match shape.contains(&0) {
            true => 0,
            false => shape.iter().try_fold(bits, |bits, &len| bits.checked_mul(len))?,
        };
        Some(Self { code, shape, bytes: bits.div_ceil(8) })
    }

    #[inline]
    pub(crate) fn code(&self) -> u8 {
        self.code
    }

    /// The type of its elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        DTYPES[usize::from(self.code)]
    }

    /// The length of each dimension.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The length of the tensor's data in bytes. Elements smaller than a byte are packed.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype(), self.shape())
    }
}
