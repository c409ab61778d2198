//! Which addresses a pool has, and which of them are handed out. Pure.
//!
//! One [`Ranges`] covers every address there is. What the pool lacks is held as *gaps*: extents that
//! are never handed out. Adding memory frees a part of a gap, and removing memory makes one.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{Extent, RangeError, Ranges};

pub(super) struct Layout {
    pub(super) ranges: Ranges,
    /// By their start. No two touch, and an empty one is a seam that no block may cross.
    gaps: BTreeMap<u64, Extent>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stretch {
    Gap,
    Hole,
    /// With its extent's index.
    Block(usize),
}

impl Layout {
    pub(super) fn new(alignment: u64) -> Result<Self, RangeError> {
        let mut ranges = Ranges::with_alignment(0..u64::MAX, alignment)?;
        let all = ranges.alloc(ranges.capacity())?;
        Ok(Self { ranges, gaps: BTreeMap::from([(0, all)]) })
    }

    /// Adds aligned addresses, and says whether they were all new. They merge with their
    /// neighbours unless they are to stay `apart`.
    #[must_use]
    pub(super) fn add(&mut self, range: &Range<u64>, apart: bool) -> bool {
        let around = self.gaps.range(..=range.start).next_back();
        let around =
            around.filter(|(_, gap)| range.end <= gap.range().end).map(|(&start, _)| start);
        let Some(mut high) = around.and_then(|start| self.gaps.remove(&start)) else {
            return false;
        };
        let low = self.ranges.split(&mut high, range.start);
        let mut added = self.ranges.split(&mut high, range.end);
        if apart || !low.is_empty() {
            self.gaps.insert(low.offset(), low);
        } else {
            added = self.ranges.join(low, added);
        }
        if apart || !high.is_empty() {
            self.gaps.insert(high.offset(), high);
        } else {
            added = self.ranges.join(added, high);
        }
        self.ranges.free(added)
    }

    pub(super) fn is_free(&mut self, range: &Range<u64>) -> bool {
        self.ranges.carve(range).is_some_and(|extent| self.ranges.free(extent))
    }

    /// Removes addresses, and says whether they were all free.
    #[must_use]
    pub(super) fn remove(&mut self, range: &Range<u64>) -> bool {
        let Some(mut gap) = self.ranges.carve(range) else { return false };
        let below = self.gaps.range(..=range.start).next_back();
        let below = below.filter(|(_, it)| it.range().end == range.start).map(|(&start, _)| start);
        if let Some(low) = below.and_then(|start| self.gaps.remove(&start)) {
            gap = self.ranges.join(low, gap);
        }
        if let Some(high) = self.gaps.remove(&range.end) {
            gap = self.ranges.join(gap, high);
        }
        self.gaps.insert(gap.offset(), gap);
        true
    }

    /// Where adding the fewest whole `unit`s, inside `bounds`, makes a hole of `len`: the addresses
    /// that it takes, and how far those could be extended.
    pub(super) fn cheapest_growth(
        &self,
        len: u64,
        bounds: &Range<u64>,
        unit: u64,
    ) -> Option<(Range<u64>, u64)> {
        let option = |gap: &Extent| {
            let (whole, reach) = (gap.range(), self.ranges.reach(gap));
            let (start, end) = (whole.start.max(bounds.start), whole.end.min(bounds.end));
            let (before, after) = (whole.start - reach.start, reach.end - whole.end);
            let room = end.checked_sub(start).filter(|room| before + room + after >= len)?;
            let needed = len.saturating_sub(before).checked_next_multiple_of(unit)?.min(room);
            (needed > 0).then_some((start..start + needed, end))
        };
        self.gaps.values().filter_map(option).min_by_key(|(needed, _)| needed.end - needed.start)
    }

    /// Every address, from the lowest up.
    pub(super) fn walk(&self) -> impl Iterator<Item = (Range<u64>, Stretch)> {
        let mut gaps = self.gaps.values().map(Extent::index).peekable();
        self.ranges.walk().map(move |(range, index)| match index {
            None => (range, Stretch::Hole),
            Some(index) if gaps.next_if_eq(&index).is_some() => (range, Stretch::Gap),
            Some(index) => (range, Stretch::Block(index)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_that_come_and_go_merge_unless_they_are_apart() {
        for (seed, apart) in (0..100).zip([true, false].into_iter().cycle()) {
            let (mut rng, mut layout) = (fastrand::Rng::with_seed(seed), Layout::new(1).unwrap());
            let mut has = [false; 12];
            for _ in 0..60 {
                let part = rng.usize(..has.len());
                let range = part as u64 * 10..part as u64 * 10 + 10;
                if has[part] {
                    assert!(!layout.add(&range, apart) && layout.remove(&range));
                } else {
                    assert!(!layout.remove(&range) && layout.add(&range, apart));
                }
                has[part] ^= true;
                let run = has.split(|has| !has).map(<[bool]>::len).max().unwrap() as u64;
                assert_eq!(layout.ranges.largest_hole(), 10 * if apart { run.min(1) } else { run });
                assert!(layout.walk().all(|(_, stretch)| !matches!(stretch, Stretch::Block(_))));
            }
        }
    }

    #[test]
    fn growth_builds_on_the_holes_beside_a_gap() {
        let mut layout = Layout::new(1).unwrap();
        assert!(layout.add(&(100..120), false) && layout.add(&(130..140), false));
        let growth = |len| layout.cheapest_growth(len, &(100..200), 10);
        assert_eq!([growth(40), growth(41)], [Some((120..130, 130)), Some((140..180, 200))]);
        assert_eq!(growth(71), None);
    }
}
