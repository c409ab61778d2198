//! This rank's view of its peers' group buffers.

use std::{os::fd::AsFd, sync::Arc};

use super::{HUGE_PAGE, Heap, Mapping};
use crate::{
    Error, Result,
    error::failed,
    memory::{Memory, span::Target},
};

/// For each peer, a mapping of as much of its share as has been needed.
#[derive(Debug)]
pub(crate) struct Windows {
    heap: Arc<Heap>,
    mappings: Vec<Option<Mapping>>,
}

impl Windows {
    pub(crate) fn new(heap: &Arc<Heap>, size: usize) -> Self {
        Self { heap: heap.clone(), mappings: (0..size).map(|_| None).collect() }
    }

    /// Grows the mapping that [`share`](Self::share) returns to cover `len` bytes at an offset that `rank`
    /// sent.
    #[inline]
    pub(crate) fn reach(&mut self, rank: usize, offset: usize, len: usize) -> Result<()> {
        let end = offset.saturating_add(len);
        if end <= self.share(rank).len() { Ok(()) } else { self.widen(rank, end) }
    }

    #[cold]
    fn widen(&mut self, rank: usize, end: usize) -> Result<()> {
        let share = usize::try_from(self.heap.share).unwrap_or(usize::MAX);
        if end > share {
            return Err(Error::Corrupt {
                reason: format!(
                    "rank {rank} named a buffer that ends at byte {end}, of the {share} that it has"
                ),
            });
        }
        // Each new mapping causes page faults, so grow by doubling to remap rarely.
        let len = end.next_power_of_two().max(32 * HUGE_PAGE).min(share);
        let mapping = Mapping::file(self.heap.as_fd(), self.heap.start_of(rank), len);
        self.mappings[rank] = Some(mapping.map_err(failed("map a peer's group buffers"))?);
        Ok(())
    }

    #[inline]
    pub(crate) fn share(&self, rank: usize) -> Target<'_> {
        self.mappings[rank].as_ref().map_or(Target::EMPTY, Mapping::span)
    }
}
