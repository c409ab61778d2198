//! What a pool needs besides allocating and freeing: cutting and joining extents, and a walk.
//!
//! Unlike an empty allocation, an empty extent from here is a real span, so it keeps the holes on
//! its two sides from merging.

use std::ops::Range;

use super::spans::NONE;
use super::{Extent, Ranges};

impl Ranges {
    /// Cuts off and returns the part of `extent` below `at`.
    pub(crate) fn split(&mut self, extent: &mut Extent, at: u64) -> Extent {
        let (offset, len) = (extent.offset, at - extent.offset);
        self.resize(extent, at..extent.range().end);
        let span = self.spans.insert_before(extent.span(), offset, len);
        Extent::new(offset, len, span, self.owner)
    }

    /// Makes one extent of two that touch.
    pub(crate) fn join(&mut self, low: Extent, mut high: Extent) -> Extent {
        debug_assert_eq!(self.spans[low.span()].after, high.span());
        self.spans.remove(low.span());
        let whole = low.offset..high.range().end;
        self.resize(&mut high, whole);
        high
    }

    /// Adds the holes on both sides to `extent`.
    pub(crate) fn widen(&mut self, extent: &mut Extent) {
        let (reach, span) = (self.reach(extent), self.spans[extent.span()]);
        for side in [span.before, span.after] {
            if self.spans[side].is_hole() {
                self.used += self.spans[side].len;
                self.holes.remove(&mut self.spans, side);
                self.spans.remove(side);
            }
        }
        self.resize(extent, reach);
    }

    /// Allocates exactly `range`, if it is free.
    pub(crate) fn carve(&mut self, range: &Range<u64>) -> Option<Extent> {
        self.alloc_placed(range.end - range.start, usize::MAX, |hole, _| {
            hole.contains(&range.start).then_some(range.start)
        })
    }

    /// Every hole and extent from the lowest up, the extents with their [index](Extent::index).
    pub(crate) fn walk(&self) -> impl Iterator<Item = (Range<u64>, Option<usize>)> {
        let next = |&id: &u32| Some(self.spans[id].after).filter(|&after| after != NONE);
        std::iter::successors(next(&NONE), next).map(|id| {
            let span = &self.spans[id];
            (span.offset..span.end(), (!span.is_hole()).then_some(id as usize))
        })
    }

    fn resize(&mut self, extent: &mut Extent, to: Range<u64>) {
        let span = &mut self.spans[extent.span()];
        (span.offset, span.len) = (to.start, to.end - to.start);
        (extent.offset, extent.len) = (span.offset, span.len);
    }
}
