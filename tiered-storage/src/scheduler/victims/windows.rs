//! Choosing which neighbours to evict so that a hole of some length appears.
//!
//! Evicting in a policy's order until something fits would empty much of a fragmented tier for
//! nothing. Here candidates are only marked, in that order, until marked blocks and holes touch
//! over a long enough run. Only the blocks in that window are evicted.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use crate::BufferId;

#[derive(Default)]
pub(super) struct Windows {
    /// Maximal runs of holes and marked blocks, from start to end.
    runs: BTreeMap<u64, u64>,
    /// The same runs, as length and start.
    by_length: BTreeSet<(u64, u64)>,
    /// Marked blocks that aren't chosen yet, by their end.
    blocks: BTreeMap<u64, Block>,
    /// The runs that fill their slab, from start to end.
    whole_slabs: BTreeMap<u64, u64>,
    /// The longest new slab, if those went.
    headroom: u64,
}

struct Block {
    id: BufferId,
    start: u64,
    cost: u64,
}

impl Windows {
    /// `headroom` is the length of a slab that could be added as things are.
    pub(super) fn new(headroom: u64) -> Self {
        Self { headroom, ..Self::default() }
    }

    /// Marks a block. `reach` is the block with the holes on both its sides, and `slab` is what
    /// lies around it, if that could be given up for a longer slab.
    pub(super) fn mark(
        &mut self,
        id: BufferId,
        block: Range<u64>,
        reach: Range<u64>,
        slab: Option<Range<u64>>,
        cost: u64,
    ) {
        self.blocks.insert(block.end, Block { id, start: block.start, cost });
        let mut run = reach;
        while let Some((&start, &end)) = self.runs.range(..=run.end).next_back()
            && end >= run.start
        {
            self.remove_run(start..end);
            run = run.start.min(start)..run.end.max(end);
        }
        if slab.as_ref() == Some(&run) {
            self.whole_slabs.insert(run.start, run.end);
            self.headroom += run.end - run.start;
        }
        self.add_run(run);
    }

    /// Whether the block is marked, and in no window yet.
    pub(super) fn is_marked(&self, block: Range<u64>) -> bool {
        self.blocks.contains_key(&block.end)
    }

    pub(super) fn has(&self, len: u64) -> bool {
        self.by_length.last().is_some_and(|&(length, _)| length >= len) || self.headroom >= len
    }

    /// Sets room for `len` aside if there is some, as one window or as whole slabs. It adds those to
    /// `windows`, and the blocks in them to `victims`.
    pub(super) fn take(
        &mut self,
        len: u64,
        victims: &mut Vec<BufferId>,
        windows: &mut Vec<Range<u64>>,
    ) -> bool {
        let first = windows.len();
        if let Some(&(length, start)) = self.by_length.range((len, 0)..).next() {
            let end = start + length;
            let cost = |window: Range<u64>| self.within(window).map(|(_, it)| it.cost).sum::<u64>();
            let (window, rest) = if cost(start..start + len) <= cost(end - len..end) {
                (start..start + len, start + len..end)
            } else {
                (end - len..end, start..end - len)
            };
            self.remove_run(start..end);
            self.add_run(rest);
            windows.push(window);
        } else if self.headroom >= len {
            let left = self.headroom - len;
            for (start, end) in std::mem::take(&mut self.whole_slabs) {
                self.remove_run(start..end);
                windows.push(start..end);
            }
            self.headroom = left;
        } else {
            return false;
        }
        for window in &windows[first..] {
            loop {
                let Some((&key, block)) = self.within(window.clone()).next() else { break };
                victims.push(block.id);
                self.blocks.remove(&key);
            }
        }
        true
    }

    fn within(&self, window: Range<u64>) -> impl Iterator<Item = (&u64, &Block)> {
        self.blocks.range(window.start + 1..).take_while(move |(_, it)| it.start < window.end)
    }

    fn add_run(&mut self, run: Range<u64>) {
        if !run.is_empty() {
            self.runs.insert(run.start, run.end);
            self.by_length.insert((run.end - run.start, run.start));
        }
    }

    fn remove_run(&mut self, run: Range<u64>) {
        self.runs.remove(&run.start);
        if let Some(end) = self.whole_slabs.remove(&run.start) {
            self.headroom -= end - run.start;
        }
        self.by_length.remove(&(run.end - run.start, run.start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Marks blocks of 10 by their index, with no holes, until every need has a window.
    fn victims(order: &[u32], needs: &[u64]) -> Option<Vec<u32>> {
        let (mut windows, mut victims, mut served) = (Windows::default(), Vec::new(), 0);
        for &id in order {
            let block = u64::from(id) * 10..u64::from(id) * 10 + 10;
            windows.mark(BufferId(id), block.clone(), block, None, 10);
            while windows.take(needs[served], &mut victims, &mut Vec::new()) {
                served += 1;
                if served == needs.len() {
                    return Some(victims.iter().map(|id| id.0).collect());
                }
            }
        }
        None
    }

    #[test]
    fn only_the_neighbours_that_make_the_hole_are_evicted() {
        assert_eq!(victims(&[0, 5, 8, 3, 4], &[20]), Some(vec![3, 4]));
    }

    #[test]
    fn one_victim_serves_several_small_needs() {
        assert_eq!(victims(&[7, 1, 2], &[4, 4, 4]), Some(vec![7, 1]));
    }

    #[test]
    fn scattered_blocks_make_no_window() {
        assert_eq!(victims(&[0, 2, 4, 6], &[11]), None);
    }

    #[test]
    fn whole_slabs_make_way_for_a_longer_one() {
        let (mut windows, mut victims, mut cleared) = (Windows::new(5), Vec::new(), Vec::new());
        for (id, slab) in [(0, 0..10), (1, 100..115), (2, 200..210)] {
            assert!(!windows.has(25));
            let block = slab.start..slab.start + 10;
            windows.mark(BufferId(id), block.clone(), block, Some(slab), 10);
        }
        assert!(windows.take(25, &mut victims, &mut cleared));
        assert_eq!((victims, cleared), (vec![BufferId(0), BufferId(2)], vec![0..10, 200..210]));
    }

    #[test]
    fn holes_count_and_the_cheaper_end_is_taken() {
        let (mut windows, mut victims) = (Windows::default(), Vec::new());
        windows.mark(BufferId(0), 0..10, 0..10, None, 10);
        windows.mark(BufferId(1), 10..20, 10..35, None, 10);
        assert!(windows.take(25, &mut victims, &mut Vec::new()));
        assert_eq!(victims, [BufferId(1)]);
    }
}
