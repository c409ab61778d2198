//! What a communicator can be asked to do.

use crate::{DType, DevicePtr, Error, Op, Result, backend::Collectives};

/// One part of a [launch](crate::Communicator::launch_raw), on device memory.
///
/// `len` counts bytes and `count` elements. A collective works in place if `src` is `dst`, or,
/// where their lengths differ, if the shorter is this rank's part of the longer.
///
/// A reduction's bits are the library's, not those that [`Op`] describes: it adds in an order of
/// its own, may round half types at each step, and may drop a NaN from a minimum or maximum.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Operation {
    /// Sends `src` to `peer`. There are no tags: each pair of ranks matches them in order.
    Send { src: DevicePtr, len: usize, peer: usize },
    /// Receives the next message from `peer`, which must be `len` long.
    Recv { dst: DevicePtr, len: usize, peer: usize },
    /// Combines every rank's `src` into every rank's `dst`.
    AllReduce { src: DevicePtr, dst: DevicePtr, count: usize, dtype: DType, op: Op },
    /// Combines every rank's `src` into the `dst` of `root`.
    Reduce { src: DevicePtr, dst: DevicePtr, count: usize, dtype: DType, op: Op, root: usize },
    /// Combines every rank's `src`, which has `count` for each rank, and puts its own in `dst`.
    ReduceScatter { src: DevicePtr, dst: DevicePtr, count: usize, dtype: DType, op: Op },
    /// Puts `len` from every rank's `src` into every rank's `dst`, in rank order.
    AllGather { src: DevicePtr, dst: DevicePtr, len: usize },
    /// Copies the `src` of `root` into every rank's `dst`.
    Broadcast { src: DevicePtr, dst: DevicePtr, len: usize, root: usize },
}

impl Operation {
    pub(crate) fn is_empty(&self) -> bool {
        use Operation::*;
        match *self {
            Send { len, .. } | Recv { len, .. } => len == 0,
            AllGather { len, .. } | Broadcast { len, .. } => len == 0,
            AllReduce { count, .. } | Reduce { count, .. } => count == 0,
            ReduceScatter { count, .. } => count == 0,
        }
    }

    pub(crate) fn check(&self, library: &dyn Collectives, size: usize) -> Result<()> {
        use Operation::*;
        if let Send { peer: rank, .. }
        | Recv { peer: rank, .. }
        | Reduce { root: rank, .. }
        | Broadcast { root: rank, .. } = *self
            && rank >= size
        {
            return Err(Error::Invalid(format!("there is no rank {rank} among {size}")));
        }
        if let AllReduce { src, dst, dtype, op, .. }
        | Reduce { src, dst, dtype, op, .. }
        | ReduceScatter { src, dst, dtype, op, .. } = *self
        {
            library.check_reduction(dtype, op)?;
            let width = dtype.bits().div_ceil(8) as u64;
            if let Some(ptr) = [src, dst].iter().find(|ptr| !ptr.addr().is_multiple_of(width)) {
                return Err(Error::Invalid(format!("{ptr:?} isn't aligned for {dtype}")));
            }
        }
        Ok(())
    }
}
