//! A declared, cyclic order of use, and where in it the program is.
//!
//! Positions count on for ever, so that they compare across the end of a pass.

use std::{collections::HashMap, ops::Range};

use smallvec::SmallVec;

use crate::BufferId;

pub(crate) struct Order {
    steps: Vec<Step>,
    pass_bytes: u128,
    positions: HashMap<BufferId, SmallVec<[usize; 1]>>,
    /// The position of the next expected use.
    cursor: usize,
}

struct Step {
    id: BufferId,
    /// How many steps ago this buffer was last used: a whole pass, if it is used once in each.
    since_last: usize,
    bytes_before: u128,
}

impl Order {
    /// `None` if there are no uses.
    pub(crate) fn new(uses: &[(BufferId, usize)]) -> Option<Self> {
        let mut positions = HashMap::<_, SmallVec<[usize; 1]>>::new();
        let (mut steps, mut pass_bytes) = (Vec::with_capacity(uses.len()), 0);
        for (position, &(id, len)) in uses.iter().enumerate() {
            positions.entry(id).or_default().push(position);
            steps.push(Step { id, since_last: 0, bytes_before: pass_bytes });
            pass_bytes += len as u128;
        }
        for at in positions.values() {
            steps[at[0]].since_last = at[0] + uses.len() - at[at.len() - 1];
            at.windows(2).for_each(|pair| steps[pair[1]].since_last = pair[1] - pair[0]);
        }
        (!steps.is_empty()).then_some(Self { steps, pass_bytes, positions, cursor: 0 })
    }

    pub(crate) fn at(&self, position: usize) -> BufferId {
        self.steps[position % self.steps.len()].id
    }

    pub(crate) fn members(&self) -> impl Iterator<Item = BufferId> {
        self.steps.iter().map(|step| step.id)
    }

    /// The position at which `id` is next expected.
    pub(crate) fn next_use(&self, id: BufferId) -> Option<usize> {
        if self.at(self.cursor) == id {
            return Some(self.cursor);
        }
        let (at, within) = (self.positions.get(&id)?, self.cursor % self.steps.len());
        let next = at.get(at.partition_point(|&position| position < within));
        Some(self.cursor - within + next.copied().unwrap_or(at[0] + self.steps.len()))
    }

    /// Notes a use, and says whether the order has the buffer. An unexpected use skips ahead to
    /// where it was expected.
    pub(crate) fn advance(&mut self, id: BufferId) -> bool {
        self.next_use(id).map(|position| self.cursor = position + 1).is_some()
    }

    /// Whether `id` is expected now, for the only time in a pass.
    pub(crate) fn expects_once(&self, id: BufferId) -> bool {
        let step = &self.steps[self.cursor % self.steps.len()];
        step.id == id && step.since_last == self.steps.len()
    }

    /// The positions, at most one pass, that start within `bytes` of the cursor.
    pub(crate) fn window(&self, bytes: u64) -> Range<usize> {
        let n = self.steps.len();
        let before =
            |at: usize| (at / n) as u128 * self.pass_bytes + self.steps[at % n].bytes_before;
        let limit = before(self.cursor) + u128::from(bytes);
        let (mut low, mut high) = (self.cursor, self.cursor + n);
        while low < high {
            let middle = low.midpoint(high);
            if before(middle) < limit { low = middle + 1 } else { high = middle }
        }
        self.cursor..low
    }

    /// The buffers that aren't needed before position `from`, those needed latest first.
    pub(crate) fn latest_first(&self, from: usize) -> impl Iterator<Item = BufferId> {
        (from.max(self.cursor)..self.cursor + self.steps.len()).rev().filter_map(|position| {
            let step = &self.steps[position % self.steps.len()];
            (position < self.cursor + step.since_last).then_some(step.id)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(ids: &[u32]) -> Order {
        Order::new(&ids.iter().map(|&id| (BufferId(id), 10)).collect::<Vec<_>>()).unwrap()
    }

    fn latest_first(order: &Order, from: usize) -> Vec<u32> {
        order.latest_first(from).map(|id| id.0).collect()
    }

    #[test]
    fn the_buffer_just_used_is_needed_latest() {
        let mut order = order(&[0, 1, 2, 3]);
        order.advance(BufferId(0));
        order.advance(BufferId(1));
        assert_eq!(latest_first(&order, 0), [1, 0, 3, 2]);
        assert_eq!(latest_first(&order, order.window(15).end), [1, 0]);
    }

    #[test]
    fn a_tied_buffer_counts_at_its_nearest_use() {
        let mut order = order(&[0, 1, 2, 0, 3]);
        order.advance(BufferId(0));
        assert_eq!(latest_first(&order, 0), [3, 0, 2, 1]);
        assert_eq!(order.next_use(BufferId(0)), Some(3));
    }

    #[test]
    fn an_unexpected_use_skips_ahead_and_a_stranger_changes_nothing() {
        let mut order = order(&[0, 1, 2, 3]);
        order.advance(BufferId(2));
        order.advance(BufferId(9));
        assert_eq!(order.window(20), 3..5);
        order.advance(BufferId(1));
        assert_eq!(order.window(u64::MAX), 6..10);
        assert_eq!(order.window(0), 6..6);
    }
}
