//! What lies beside an extent, for an owner who evicts or moves extents to make a hole.

use std::ops::Range;

use super::spans::{Id, NONE};
use super::{Extent, Ranges};

impl Extent {
    /// A small number that no other live extent of its [`Ranges`] has, for use as an index into a table
    /// of your own. It is zero for an empty allocation.
    #[inline]
    pub fn index(&self) -> usize {
        self.span() as usize
    }
}

impl Ranges {
    /// The [index](Extent::index) of the nearest extent below this one, and of the nearest above.
    pub fn neighbours(&self, extent: &Extent) -> [Option<usize>; 2] {
        if !self.holds(extent) {
            return [None; 2];
        }
        [Self::below as fn(&Self, Id) -> Id, Self::above].map(|step| {
            let next = step(self, extent.span());
            let next = if self.spans[next].is_hole() { step(self, next) } else { next };
            (next != NONE).then_some(next as usize)
        })
    }

    /// Allocates as much of the holes on both sides of `extent` as lies in `within`, whose ends are
    /// rounded outwards to the alignment.
    pub fn alloc_beside(&mut self, extent: &Extent, within: Range<u64>) -> [Option<Extent>; 2] {
        let within = within.start & !self.mask..within.end.saturating_add(self.mask) & !self.mask;
        [Self::below as fn(&Self, Id) -> Id, Self::above].map(|step| {
            let id = self.holds(extent).then(|| step(self, extent.span()))?;
            let hole = self.spans[id];
            let (start, end) = (hole.offset.max(within.start), hole.end().min(within.end));
            (hole.is_hole() && start < end && self.spans.can_split())
                .then(|| self.take_at(id, start, end - start))
        })
    }

    /// Allocates `len` at `offset`, if that is aligned and free. It may look at every hole.
    pub fn alloc_at(&mut self, offset: u64, len: u64) -> Option<Extent> {
        let end = offset.checked_add(len).filter(|_| len > 0 && offset & self.mask == 0)?;
        self.carve(&(offset..end))
    }

    fn below(&self, id: Id) -> Id {
        self.spans[id].before
    }

    fn above(&self, id: Id) -> Id {
        self.spans[id].after
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_are_found_across_holes_and_those_holes_can_be_taken() {
        let mut ranges = Ranges::new(0..8192);
        let [low, gap, middle, high] = [512, 2048, 512, 512].map(|len| ranges.alloc(len).unwrap());
        ranges.free(gap);
        assert_eq!(ranges.neighbours(&low), [None, Some(middle.index())]);
        assert_eq!(ranges.neighbours(&middle), [Some(low.index()), Some(high.index())]);
        assert_eq!(ranges.neighbours(&high), [Some(middle.index()), None]);

        let taken = |it: [Option<Extent>; 2]| it.map(|extent| extent.map(|it| it.range()));
        assert_eq!(taken(ranges.alloc_beside(&middle, 1100..8192)), [Some(1024..2560), None]);
        assert_eq!(taken(ranges.alloc_beside(&high, 0..4000)), [None, Some(3584..4096)]);
        assert_eq!((ranges.used(), ranges.largest_hole()), (3584, 4096));

        for (offset, len) in [(4097, 512), (3584, 1024), (7680, 1024), (4096, 0), (512, u64::MAX)] {
            assert!(ranges.alloc_at(offset, len).is_none(), "{len} at {offset}");
        }
        assert_eq!(ranges.alloc_at(5120, 1).unwrap().range(), 5120..5632);
    }
}
