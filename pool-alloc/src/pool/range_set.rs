//! A set of addresses, kept as the fewest ranges.

use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Debug, Default)]
pub(super) struct RangeSet {
    /// From start to end. No two ranges overlap or touch.
    ranges: BTreeMap<u64, u64>,
    /// The range that the last insertion fell into.
    recent: Range<u64>,
}

impl RangeSet {
    pub(super) fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// Adds a range that isn't empty. One that is in the set already costs at most one look-up,
    /// which is the steady state of a stream that reuses its own memory.
    #[inline]
    pub(super) fn insert(&mut self, range: Range<u64>) {
        if range.start < self.recent.start || self.recent.end < range.end {
            self.recent = self.merge(range);
        }
    }

    /// Returns the range that holds it afterwards.
    fn merge(&mut self, range: Range<u64>) -> Range<u64> {
        let Range { mut start, mut end } = range;
        while let Some((&other_start, &other_end)) = self.ranges.range(..=end).next_back() {
            if other_start <= start && end <= other_end {
                return other_start..other_end;
            }
            if other_end < start {
                break;
            }
            self.ranges.remove(&other_start);
            (start, end) = (start.min(other_start), end.max(other_end));
        }
        self.ranges.insert(start, end);
        start..end
    }

    pub(super) fn absorb(&mut self, other: Self) {
        for (start, end) in other.ranges {
            self.insert(start..end);
        }
    }

    /// Where the last range that overlaps `range` ends, if one does.
    pub(super) fn overlap_end(&self, range: &Range<u64>) -> Option<u64> {
        let (_, &end) = self.ranges.range(..range.end).next_back()?;
        (end > range.start).then_some(end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_bitmap() {
        let bits = |range: &Range<u64>| (1_u128 << range.end) - (1 << range.start);
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut random = || {
                let start = rng.u64(..100);
                start..start + rng.u64(1..12)
            };
            let (mut set, mut model) = (RangeSet::default(), 0);
            for _ in 0..30 {
                let (added, probe) = (random(), random());
                model |= bits(&added);
                set.insert(added);

                let runs = (model & !(model << 1)).count_ones();
                assert_eq!(set.ranges.len(), runs as usize);
                let last = (model & bits(&probe)).checked_ilog2();
                let end = last.map(|bit| u64::from(bit + (model >> bit).trailing_ones()));
                assert_eq!(set.overlap_end(&probe), end);
            }
        }
    }
}
