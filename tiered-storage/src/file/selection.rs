//! The bytes that a derived copy takes from one plain copy.

use std::{collections::HashMap, ops::Range, sync::Arc};

use super::{
    FileCopy,
    rows::{CLOSE, Rows},
};

/// Rows of one copy that isn't itself derived. Their targets are in the derived copy.
#[derive(Debug)]
pub(super) struct Selection {
    pub(super) whole: FileCopy,
    /// By the start of their source, each with the furthest end of its own and all earlier sources.
    rows: Box<[(Rows, usize)]>,
}

impl FileCopy {
    /// Its rows of `len` bytes from `starts` on, end to end, if it is derived. Only its selections know
    /// which of those share a checksum.
    pub(crate) fn rows_if_derived(&self, starts: &[usize], len: usize) -> Option<Self> {
        self.selections()?;
        let row = |(row, &start)| Rows::new(len, 1, (start, len), (row * len, len));
        let rows = starts.iter().enumerate().filter_map(row);
        Some(Self::derived(starts.len() * len, rows.map(|it| (self.clone(), it))))
    }
}

impl Selection {
    fn new(whole: FileCopy, mut rows: Vec<Rows>) -> Self {
        rows.sort_unstable_by_key(|it| it.from);
        rows.dedup_by(|next, last| last.followed_by(*next).map(|both| *last = both).is_some());
        let reach = |end: &mut usize, rows: Rows| {
            *end = rows.source().end.max(*end);
            Some((rows, *end))
        };
        let rows: Box<[_]> = rows.into_iter().scan(0, reach).collect();
        assert!(rows.last().is_some_and(|it| it.1 <= whole.len()), "rows lie within their copy");
        Self { whole, rows }
    }

    /// What each of `parts` takes from its copy, with one selection for each plain copy behind them.
    /// So however often that is named, its bytes are read and verified once.
    pub(super) fn of(parts: impl IntoIterator<Item = (FileCopy, Rows)>) -> Box<[Arc<Self>]> {
        let (mut lists, mut places) = (Vec::<(FileCopy, Vec<Rows>)>::new(), HashMap::new());
        let mut add = |whole: &FileCopy, rows: &mut Vec<Rows>| {
            if !rows.is_empty() {
                let place = *places.entry(whole.identity()).or_insert_with(|| {
                    lists.push((whole.clone(), Vec::new()));
                    lists.len() - 1
                });
                lists[place].1.append(rows);
            }
        };
        let mut found = Vec::new();
        for (copy, next) in parts {
            let Some(selections) = copy.selections() else {
                found.push(next);
                add(&copy, &mut found);
                continue;
            };
            for selection in selections {
                selection.all().for_each(|rows| rows.then(next, &mut found));
                add(&selection.whole, &mut found);
            }
        }
        lists.into_iter().map(|(whole, rows)| Arc::new(Self::new(whole, rows))).collect()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = Rows> {
        self.rows.iter().map(|it| it.0)
    }

    /// What it takes from a range of the whole.
    pub(super) fn within(&self, range: Range<usize>) -> impl Iterator<Item = Rows> {
        let rest = &self.rows[self.rows.partition_point(|it| it.1 <= range.start)..];
        let rest = rest.iter().take_while(move |it| it.0.from < range.end);
        rest.flat_map(move |it| it.0.within(&range))
    }

    /// The ranges of the whole that a load reads, in order: its runs, the short gaps between them,
    /// and all that is under a checksum with them.
    pub(super) fn ranges(&self) -> Vec<Range<usize>> {
        let mut ranges = Vec::new();
        for rows in self.all() {
            match rows.from_step - rows.len {
                ..=CLOSE => ranges.push(self.whole.widen(&rows.source())),
                _ => ranges.extend(rows.runs().map(|run| self.whole.widen(&run.source()))),
            }
        }
        ranges.sort_unstable_by_key(|it| it.start);
        ranges.dedup_by(|next, last| {
            let is_close = next.start <= last.end + CLOSE;
            last.end = if is_close { last.end.max(next.end) } else { last.end };
            is_close
        });
        ranges
    }
}
