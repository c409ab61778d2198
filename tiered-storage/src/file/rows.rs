//! Equal runs of bytes at equal distances, and where they go. Pure.
//!
//! One [`Rows`] describes a range, a column slice or one side of a join, however many runs that has.

use std::ops::Range;

/// Runs that lie no further apart than this are read together.
pub(super) const CLOSE: usize = 32 << 10;

/// Takes `count` runs of `len` bytes from a source to a target. Neither number is zero, and no step is
/// less than `len`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Rows {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) len: usize,
    pub(super) count: usize,
    pub(super) from_step: usize,
    pub(super) to_step: usize,
}

impl Rows {
    pub(super) fn run(from: usize, to: usize, len: usize) -> Self {
        Self { from, to, len, count: 1, from_step: len, to_step: len }
    }

    /// Each side is its first run's start, and the step to the next. `None` if there are no bytes.
    pub(crate) fn new(
        len: usize,
        count: usize,
        (from, from_step): (usize, usize),
        (to, to_step): (usize, usize),
    ) -> Option<Self> {
        assert!(count < 2 || len <= from_step.min(to_step), "runs of {len} bytes overlap");
        (len > 0 && count > 0).then(|| Self { from, to, len, count, from_step, to_step }.joined())
    }

    /// As one run, if it is one.
    fn joined(self) -> Self {
        let is_one = self.count == 1 || (self.from_step, self.to_step) == (self.len, self.len);
        if is_one { Self::run(self.from, self.to, self.bytes()) } else { self }
    }

    pub(super) fn bytes(self) -> usize {
        self.len * self.count
    }

    /// From the start of its first run to the end of its last.
    pub(super) fn source(self) -> Range<usize> {
        self.from..self.from + (self.count - 1) * self.from_step + self.len
    }

    pub(super) fn target(self) -> Range<usize> {
        self.reversed().source()
    }

    fn reversed(self) -> Self {
        let Self { from, to, from_step, to_step, .. } = self;
        Self { from: to, to: from, from_step: to_step, to_step: from_step, ..self }
    }

    /// The same bytes, from a source in which they start at `from` and lie end to end.
    pub(super) fn packed_at(self, from: usize) -> Self {
        Self { from, from_step: self.len, ..self }.joined()
    }

    fn row(self, row: usize) -> Self {
        Self::run(self.from + row * self.from_step, self.to + row * self.to_step, self.len)
    }

    pub(super) fn runs(self) -> impl Iterator<Item = Self> {
        (0..self.count).map(move |row| self.row(row))
    }

    /// Those of its bytes that come from `range`: the end of a run, whole runs, and the start of one.
    pub(super) fn within(self, range: &Range<usize>) -> impl Iterator<Item = Self> + use<> {
        let (start, end) = (range.start.max(self.from), range.end.min(self.source().end));
        let first = (start - self.from).div_ceil(self.from_step);
        let after = end.checked_sub(self.from + self.len).map_or(0, |it| it / self.from_step + 1);
        let cut = |row: usize| {
            let run = (row < self.count).then(|| self.row(row))?;
            let (from, to) = (run.from.max(start), run.source().end.min(end));
            (from < to).then(|| Self::run(from, run.to + (from - run.from), to - from))
        };
        let whole = (first < after).then(|| {
            let Self { from, to, .. } = self.row(first);
            Self { from, to, count: after - first, ..self }.joined()
        });
        [first.checked_sub(1).and_then(cut), whole, cut(first.max(after))].into_iter().flatten()
    }

    /// Both as one, if each run of `next` carries on one of its own.
    pub(super) fn followed_by(self, next: Self) -> Option<Self> {
        let steps = |it: Self| (it.count, it.from_step, it.to_step);
        let len = self.len + next.len;
        let is_alike = (self.count, next.count) == (1, 1)
            || (steps(self) == steps(next) && len <= self.from_step.min(self.to_step));
        (is_alike && (next.from, next.to) == (self.from + self.len, self.to + self.len))
            .then(|| Self { len, ..self }.joined())
    }

    /// Adds to `out` what becomes of its bytes if `next` takes them on from its target.
    pub(super) fn then(self, next: Self, out: &mut Vec<Self>) {
        let mut shared = self.to.max(next.from)..self.target().end.min(next.source().end);
        if shared.is_empty() {
            return;
        }
        if let Some(period) = self.short_period(next, shared.len()) {
            let (mut once, count) = (Vec::new(), shared.len() / period);
            self.then_by_runs(next, &(shared.start..shared.start + period), &mut once);
            let from_step = period / self.to_step * self.from_step;
            let to_step = period / next.from_step * next.to_step;
            let runs = once.into_iter().flat_map(Self::runs);
            out.extend(runs.map(|run| Self { count, from_step, to_step, ..run }.joined()));
            shared.start += count * period;
        }
        self.then_by_runs(next, &shared, out);
    }

    /// After how many bytes the two meet in the same way again, if that describes `shared` bytes more
    /// briefly than run by run.
    fn short_period(self, next: Self, shared: usize) -> Option<usize> {
        let (ours, theirs) = (self.to_step, next.from_step);
        let period =
            (ours / gcd(ours, theirs)).checked_mul(theirs).filter(|&it| it <= shared / 2)?;
        let runs = period / ours + period / theirs;
        // A load lists each run of rows that lie far apart, so many such rows would save nothing.
        let is_close = period / ours * self.from_step <= CLOSE;
        (runs < shared / ours.max(theirs) && (is_close || runs <= 8)).then_some(period)
    }

    /// Goes through the runs of whichever has fewer in `shared`, and cuts the other to each.
    fn then_by_runs(self, next: Self, shared: &Range<usize>, out: &mut Vec<Self>) {
        let has_fewer = self.count == 1 || (next.count > 1 && self.to_step >= next.from_step);
        let (few, many) = if has_fewer { (self.reversed(), next) } else { (next, self.reversed()) };
        for run in few.within(shared).flat_map(Self::runs) {
            for rows in many.within(&run.source()) {
                let rows = Self { from: run.to + (rows.from - run.from), ..rows };
                out.push(if has_fewer { rows } else { rows.reversed() });
            }
        }
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Each byte's place in the source and in the target, in order.
    fn pairs(rows: impl IntoIterator<Item = Rows>) -> Vec<(usize, usize)> {
        let check = |it: &Rows| assert!(it.bytes() > 0 && it.len <= it.from_step.min(it.to_step));
        let runs = rows.into_iter().inspect(check).flat_map(Rows::runs);
        let mut all: Vec<_> = runs.flat_map(|it| it.source().zip(it.target())).collect();
        all.sort_unstable();
        all
    }

    fn random(rng: &mut Rng) -> Rows {
        let (len, count) = (rng.usize(1..7), rng.usize(1..60));
        let mut side = || (rng.usize(..30), len + rng.usize(..5) * rng.usize(..3));
        Rows::new(len, count, side(), side()).unwrap()
    }

    #[test]
    fn cuts_and_compositions_move_each_byte_as_their_parts_do() {
        let mut rng = Rng::with_seed(1);
        for _ in 0..3000 {
            let (first, next) = (random(&mut rng), random(&mut rng));
            let (range, mut wanted) = (rng.usize(..90)..rng.usize(..300), pairs([first]));
            wanted.retain(|it| range.contains(&it.0));
            assert_eq!(pairs(first.within(&range)), wanted, "{first:?} in {range:?}");

            let (onward, mut both) = (pairs([next]), Vec::new());
            let follow = |(from, between)| {
                Some((from, onward[onward.binary_search_by_key(&between, |it| it.0).ok()?].1))
            };
            let wanted: Vec<_> = pairs([first]).into_iter().filter_map(follow).collect();
            first.then(next, &mut both);
            assert_eq!(pairs(both), wanted, "{first:?} then {next:?}");
        }
    }

    #[test]
    fn a_slice_of_a_slice_takes_a_few_rows_whatever_its_size() {
        let slice = |count, step, range: Range<usize>| {
            Rows::new(range.len(), count, (range.start, step), (0, range.len())).unwrap()
        };
        let (outer, mut both) = (1 << 30, Vec::new());
        // Of [outer, 4, 8], the last dimension and then the one before it.
        slice(outer * 4, 8, 2..5).then(slice(outer, 12, 3..9), &mut both);
        assert!(both.len() <= 6, "{both:?}");
        assert_eq!(both.iter().map(|it| it.bytes()).sum::<usize>(), outer * 6);
    }
}
