//! The sizes at which one algorithm gives way to another. They change speed, never results.
//!
//! All ranks must choose the same algorithm, so that depends on nothing but the call and the group's
//! size. How a rank stores is its own affair.

use super::control::PAYLOAD;
use crate::{
    call::{Kind, Move},
    kernels::Stores,
    memory::Memory,
};

/// Below this, staging costs less than the closing step of a call that skips it.
pub(super) const DIRECT_FROM: usize = 4 << 10;

/// Below this, streaming stores cost more in latency than they gain.
pub(crate) const LEAST_STREAMED: usize = 4 << 10;

/// An output this long would only push everything else out of the caches.
const STREAMING_FROM: usize = 16 << 20;

/// Up to how many bytes each rank folds everything, which saves a step but reads more.
pub(super) fn whole_until(size: usize) -> usize {
    if size <= 2 { 32 << 10 } else { PAYLOAD.max((4 << 10) / size) }
}

/// The same for each of a call's strips, whose steps cost more.
pub(super) fn whole_strips_until(size: usize) -> usize {
    if size <= 2 { 64 << 10 } else { 0 }
}

/// No strip has less of a piece.
pub(super) const LEAST_STRIP: usize = 2 << 10;

/// Whether the kernel's one copy beats the two of staging, for pieces of that length. It has to
/// pin each page first, and readers of one process contend for that.
pub(super) fn is_single_copy_better(
    work: &Move<'_, impl Memory, impl Memory>,
    size: usize,
) -> bool {
    match work.call.kind {
        // Staging would leave the root alone with half of all the copying.
        Kind::Scatter => work.longest >= 64 << 10,
        _ => {
            work.is_personal()
                && !work.swaps()
                && (256 << 10..STREAMING_FROM / size).contains(&work.longest)
        }
    }
}

/// How to write an output of that length. One that was the input is in the cache already.
#[inline]
pub(crate) fn stores(len: usize, is_in_place: bool) -> Stores {
    if len >= STREAMING_FROM && !is_in_place { Stores::Streaming } else { Stores::Cached }
}

/// How to stage into lines that another core has read.
///
/// Between two core complexes of a Zen 4, streaming is six times as fast, and within one a little
/// faster. On a Xeon it is a fifth slower.
#[inline]
pub(super) fn overwriting(len: usize, is_amd: bool) -> Stores {
    if is_amd && len >= LEAST_STREAMED { Stores::Streaming } else { Stores::Cached }
}

/// How to write a part of that length into all ranks' buffers, unless it is streamed.
///
/// A short one is over before fetching ahead pays. AMD's own prefetcher does better on a long one.
pub(super) fn spreading(len: usize, is_amd: bool) -> Stores {
    if len < 8 << 10 || is_amd && len > 512 << 10 { Stores::Cached } else { Stores::Claimed }
}
