//! Reductions of device memory.

use crate::{DType, DevicePtr, Error, Op, Result, Stream, contract::ability::REDUCE};

/// The most sources of one reduction, which fit in a kernel's parameters with room to spare.
pub(crate) const MAX_SOURCES: usize = 256;

/// The arguments of [`Stream::reduce_raw`].
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Reduction<'a> {
    /// Where the result goes.
    pub dst: DevicePtr,
    /// From 1 to 256 arrays, in the order in which they are combined.
    pub sources: &'a [DevicePtr],
    /// The elements in each.
    pub count: usize,
    /// An integer type, or `F16`, `BF16`, `F32` or `F64`.
    pub dtype: DType,
    /// How they are combined.
    pub op: Op,
}

impl<'a> Reduction<'a> {
    /// Combines `count` elements of each of `sources` into `dst`.
    pub fn new(
        dst: DevicePtr,
        sources: &'a [DevicePtr],
        count: usize,
        dtype: DType,
        op: Op,
    ) -> Self {
        Self { dst, sources, count, dtype, op }
    }

    fn check(&self) -> Result<()> {
        use DType::*;
        let Self { dst, sources, dtype, op, .. } = *self;
        let is_defined = match dtype {
            U8 | U16 | U32 | U64 | I8 | I16 | I32 | I64 => true,
            F16 | BF16 | F32 | F64 => !matches!(op, Op::BitAnd | Op::BitOr | Op::BitXor),
            _ => false,
        };
        if !is_defined {
            return Err(Error::Invalid(format!("there is no {op} of {dtype}")));
        }
        let (given, size) = (sources.len(), dtype.bits() as u64 / 8);
        if !(1..=MAX_SOURCES).contains(&given) {
            let limit = format!("a reduction takes 1 to {MAX_SOURCES} sources, not {given}");
            return Err(Error::Invalid(limit));
        }
        match sources.iter().chain([&dst]).find(|ptr| !ptr.addr().is_multiple_of(size)) {
            Some(ptr) => Err(Error::Invalid(format!("{ptr:?} isn't aligned for {dtype}"))),
            None => Ok(()),
        }
    }
}

impl Stream {
    /// Queues a reduction, element by element, whose bits are those that [`Op`] describes. On an
    /// error nothing was queued.
    ///
    /// The first reduction on a device may compile and load the kernel, which takes the driver lock and
    /// may wait for every kernel that is running.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the device has no such kernel. Refuses an operation that the type
    /// lacks, and an address that isn't a multiple of the element's size.
    ///
    /// # Safety
    ///
    /// As for [`copy_raw`](Self::copy_raw), for each array, except that `dst` may be exactly one
    /// of the sources.
    pub unsafe fn reduce_raw(&self, reduction: Reduction<'_>) -> Result<()> {
        reduction.check()?;
        if reduction.count == 0 {
            return Ok(());
        }
        let kernels = self.device().kernels_for(REDUCE)?;
        // SAFETY: the stream is alive, and the caller vouches for the arrays.
        unsafe { kernels.reduce(self.raw(), reduction) }
    }
}
