//! The sizes at which calls switch algorithms. They change speed, never results.
//!
//! All ranks must choose the same algorithm, so the choice depends only on the call and the group's size.
//! Each rank may choose its own kind of store instructions.

use super::control::PAYLOAD;
use crate::{
    call::{Kind, Move},
    kernels::Stores,
    memory::Memory,
};

/// Below this size, staging costs less than the extra final step that a call needs to skip staging.
pub(super) const DIRECT_FROM: usize = 4 << 10;

/// Below this, streaming stores cost more in latency than they gain.
pub(crate) const LEAST_STREAMED: usize = 4 << 10;

/// Outputs of this size or more use streaming stores, since they would only evict everything else from the
/// caches.
const STREAMING_FROM: usize = 16 << 20;

/// The largest size in bytes at which each rank reduces the whole input, which saves a step but reads more.
pub(super) fn whole_until(size: usize) -> usize {
    if size <= 2 { 32 << 10 } else { PAYLOAD.max((4 << 10) / size) }
}

/// As `whole_until`, for each strip of a call that is cut into strips. Such a call's steps cost more.
pub(super) fn whole_strips_until(size: usize) -> usize {
    if size <= 2 { 64 << 10 } else { 0 }
}

/// The fewest bytes of a piece that are worth a strip.
pub(super) const LEAST_STRIP: usize = 2 << 10;

/// Whether one copy by the kernel is faster than the two copies of staging, for this move's pieces. The
/// kernel has to pin each page first, and ranks that read from the same process contend for that.
pub(super) fn is_single_copy_better(
    work: &Move<'_, impl Memory, impl Memory>,
    size: usize,
) -> bool {
    match work.call.kind {
        // With staging, the root alone would do half of all the copying.
        Kind::Scatter => work.longest >= 64 << 10,
        _ => {
            work.is_personal()
                && !work.swaps()
                && (256 << 10..STREAMING_FROM / size).contains(&work.longest)
        }
    }
}

/// Chooses the stores for an output of `len` bytes. An in-place output is already in the cache.
#[inline]
pub(crate) fn stores(len: usize, is_in_place: bool) -> Stores {
    if len >= STREAMING_FROM && !is_in_place { Stores::Streaming } else { Stores::Cached }
}

/// Chooses the stores for staging into cache lines that another core has read.
///
/// Between two core complexes of a Zen 4, streaming is six times as fast, and within one a little
/// faster. On a Xeon it is a fifth slower.
#[inline]
pub(super) fn overwriting(len: usize, is_amd: bool) -> Stores {
    if is_amd && len >= LEAST_STREAMED { Stores::Streaming } else { Stores::Cached }
}

/// Chooses the stores for writing a part of `len` bytes to all ranks' buffers, when it isn't streamed.
///
/// Prefetching doesn't pay off on a short part. On a long one, AMD's hardware prefetcher does better.
pub(super) fn spreading(len: usize, is_amd: bool) -> Stores {
    if len < 8 << 10 || is_amd && len > 512 << 10 { Stores::Cached } else { Stores::Claimed }
}
