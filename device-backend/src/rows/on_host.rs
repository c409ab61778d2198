//! What the host backend has in place of the kernels.

use std::{ops::Range, slice};

use super::{Gather, Lru, Mishap, Mishaps, Shape, Slots, Source, Table, Tally};
use crate::{
    DevicePtr, Result,
    codec::{BLOCK, decode_block},
};

/// One cache's books, and the way into its table.
#[derive(Debug)]
pub(super) struct OnHost {
    shape: Shape,
    table: Table,
    /// Where each extent starts among the stored bytes.
    starts: Vec<usize>,
    pub(super) lru: Lru,
    tally: Tally,
}

impl OnHost {
    pub(super) fn new(shape: Shape, table: Table, tally: Tally) -> Self {
        let start = |end: &mut usize, it: &(u64, usize)| Some(std::mem::replace(end, *end + it.1));
        let starts = table.extents.iter().scan(0, start).collect();
        Self { shape, table, starts, lru: Lru::default(), tally }
    }

    /// # Safety
    ///
    /// As for [`Fetcher::gather`](super::Fetcher::gather), on the stream's thread.
    pub(super) unsafe fn gather(&mut self, gather: &Gather, slots: Slots, mishaps: &Mishaps) {
        let (shape, len) = (self.shape, self.shape.row_len);
        let indices_len = gather.count * gather.index_type.size();
        // SAFETY: the caller vouches for the indices, of which there are some.
        let indices = unsafe { slice::from_raw_parts(gather.indices.as_ptr(), indices_len) };
        let indices = gather.index_type.parse(indices);
        let plan = self.lru.plan(shape, slots, &indices, gather.skip_negative);
        let out = |position: usize| gather.out.add(position * len).as_ptr();
        let slot = |slot| slots.at(slot, shape).as_ptr();

        let mut bytes = 0;
        for miss in &plan.misses {
            // SAFETY: the caller vouches for the output and the table.
            let row = unsafe { slice::from_raw_parts_mut(out(miss.position), len) };
            // SAFETY: as above.
            if unsafe { self.read(miss.row * len, row, &mut bytes) }.is_err() {
                row.fill(0);
                self.lru.forget();
                mishaps.note(Mishap::Damage);
            }
            if let Some(it) = miss.slot {
                // SAFETY: the caller vouches for the slots.
                unsafe { slot(it).copy_from_nonoverlapping(row.as_ptr(), len) };
            }
        }
        for &(position, source) in &plan.copies {
            // SAFETY: as above, and no row of the output is its own source.
            unsafe {
                match source {
                    Source::Slot(it) => out(position).copy_from_nonoverlapping(slot(it), len),
                    Source::Position(it) => out(position).copy_from_nonoverlapping(out(it), len),
                    Source::Zeros => out(position).write_bytes(0, len),
                }
            }
        }
        plan.bad_index.into_iter().for_each(|it| mishaps.note(Mishap::BadIndex(it)));
        self.tally.count(plan.hits, plan.misses.len(), bytes);
    }

    /// Fills `out` with the plain bytes from `start` on, and adds the stored ones to `bytes`.
    ///
    /// # Safety
    ///
    /// The table's memory must be valid.
    unsafe fn read(&self, start: usize, out: &mut [u8], bytes: &mut usize) -> Result<()> {
        let mut copy = |from: usize, out: &mut [u8]| {
            *bytes += out.len();
            // SAFETY: the caller's promise.
            unsafe { self.copy_stored(from..from + out.len(), out) }
        };
        let Some(layout) = &self.table.layout else {
            copy(start, out);
            return Ok(());
        };
        let (mut stored, mut plain, end) = ([0; BLOCK], [0; BLOCK], start + out.len());
        for block in start / BLOCK..end.div_ceil(BLOCK) {
            let (from, to) = (start.max(block * BLOCK), end.min((block + 1) * BLOCK));
            let (out, at) = (&mut out[from - start..to - start], layout.start(block));
            let len = if block < layout.blocks() { layout.start(block + 1) - at } else { BLOCK };
            if len == BLOCK {
                copy(at + from % BLOCK, out);
                continue;
            }
            copy(at, &mut stored[..len]);
            decode_block(&stored[..len], &mut plain)?;
            out.copy_from_slice(&plain[from % BLOCK..][..to - from]);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`read`](Self::read).
    unsafe fn copy_stored(&self, range: Range<usize>, out: &mut [u8]) {
        let first = self.starts.partition_point(|&start| start <= range.start) - 1;
        let extents = self.starts[first..].iter().zip(&self.table.extents[first..]);
        for (&start, &(host, len)) in extents.take_while(|it| *it.0 < range.end) {
            let (from, to) = (range.start.max(start), range.end.min(start + len));
            let source = DevicePtr::new(host).add(from - start).as_ptr();
            // SAFETY: the bytes lie in the extent, for which the caller vouches.
            let source = unsafe { slice::from_raw_parts(source, to - from) };
            out[from - range.start..to - range.start].copy_from_slice(source);
        }
    }
}
