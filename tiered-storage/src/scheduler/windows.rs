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
}

struct Block {
    id: BufferId,
    start: u64,
    cost: u64,
}

impl Windows {
    /// Marks a block. `reach` is the block with the holes on both its sides.
    pub(super) fn mark(&mut self, id: BufferId, block: Range<u64>, reach: Range<u64>, cost: u64) {
        self.blocks.insert(block.end, Block { id, start: block.start, cost });
        let mut run = reach;
        while let Some((&start, &end)) = self.runs.range(..=run.end).next_back()
            && end >= run.start
        {
            self.remove_run(start..end);
            run = run.start.min(start)..run.end.max(end);
        }
        self.add_run(run);
    }

    /// Sets a window of `len` aside if there is one, and adds the blocks in it to `victims`.
    pub(super) fn take(&mut self, len: u64, victims: &mut Vec<BufferId>) -> bool {
        let Some(&(length, start)) = self.by_length.range((len, 0)..).next() else { return false };
        let end = start + length;
        let cost = |window: Range<u64>| self.within(window).map(|(_, it)| it.cost).sum::<u64>();
        let (window, rest) = if cost(start..start + len) <= cost(end - len..end) {
            (start..start + len, start + len..end)
        } else {
            (end - len..end, start..end - len)
        };
        self.remove_run(start..end);
        self.add_run(rest);
        loop {
            let Some((&key, block)) = self.within(window.clone()).next() else { return true };
            victims.push(block.id);
            self.blocks.remove(&key);
        }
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
            windows.mark(BufferId(id), block.clone(), block, 10);
            while windows.take(needs[served], &mut victims) {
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
    fn holes_count_and_the_cheaper_end_is_taken() {
        let (mut windows, mut victims) = (Windows::default(), Vec::new());
        windows.mark(BufferId(0), 0..10, 0..10, 10);
        windows.mark(BufferId(1), 10..20, 10..35, 10);
        assert!(windows.take(25, &mut victims));
        assert_eq!(victims, [BufferId(1)]);
    }
}
