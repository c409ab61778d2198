//! A cyclic order of use, the program's position in it, and how far ahead it is trusted.
//!
//! Positions count on for ever, so that they compare across the end of a pass.

use std::{collections::HashMap, ops::Range};

use smallvec::SmallVec;

use crate::{BufferId, Tier};

/// One lease in a pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Use {
    pub(crate) id: BufferId,
    pub(crate) len: usize,
    /// Where it is leased. `None` until a lease has shown that.
    pub(crate) tier: Option<Tier>,
}

pub(super) struct Order {
    steps: Vec<Step>,
    pass_bytes: u128,
    positions: HashMap<BufferId, SmallVec<[usize; 1]>>,
    /// The position of the next expected use.
    cursor: usize,
    /// How many bytes ahead the order is trusted. Uses in order raise this and skips lower it, so a
    /// wrong order loads little in vain.
    trust: u64,
    /// The step of the last use, if that one was out of order.
    stray: Option<usize>,
}

struct Step {
    it: Use,
    /// Whether its buffer has gone.
    is_void: bool,
    /// How many steps ago this buffer was last used: a whole pass, if it is used once in each.
    since_last: usize,
    bytes_before: u128,
}

impl Order {
    pub(super) fn new(uses: &[Use]) -> Self {
        let mut positions = HashMap::<_, SmallVec<[usize; 1]>>::new();
        let (mut steps, mut pass_bytes) = (Vec::with_capacity(uses.len()), 0);
        for (position, &it) in uses.iter().enumerate() {
            positions.entry(it.id).or_default().push(position);
            steps.push(Step { it, is_void: false, since_last: 0, bytes_before: pass_bytes });
            pass_bytes += it.len as u128;
        }
        for at in positions.values() {
            steps[at[0]].since_last = at[0] + uses.len() - at[at.len() - 1];
            at.windows(2).for_each(|pair| steps[pair[1]].since_last = pair[1] - pair[0]);
        }
        Self { steps, pass_bytes, positions, cursor: 0, trust: u64::MAX, stray: None }
    }

    pub(super) fn is_same_as(&self, uses: &[Use]) -> bool {
        self.steps.iter().map(|it| (!it.is_void).then_some(&it.it)).eq(uses.iter().map(Some))
    }

    pub(super) fn at(&self, position: usize) -> Option<Use> {
        let step = &self.steps[position.checked_rem(self.steps.len())?];
        (!step.is_void).then_some(step.it)
    }

    /// Each buffer once.
    pub(super) fn members(&self) -> impl Iterator<Item = BufferId> {
        let firsts = self.steps.iter().enumerate().filter(|(at, step)| step.since_last > *at);
        firsts.filter(|(_, step)| !step.is_void).map(|(_, step)| step.it.id)
    }

    /// The steps of one pass at which the buffer is used.
    pub(super) fn steps_of(&self, id: BufferId) -> &[usize] {
        self.positions.get(&id).map_or(&[], |it| it)
    }

    /// The buffer has gone, and its id may come back as another's.
    pub(super) fn forget(&mut self, id: BufferId) {
        for step in self.positions.remove(&id).into_iter().flatten() {
            self.steps[step].is_void = true;
        }
    }

    pub(super) fn expects(&self, id: BufferId) -> bool {
        self.at(self.cursor).is_some_and(|it| it.id == id)
    }

    /// Whether `id` is expected now, for the only time in a pass.
    pub(super) fn expects_once(&self, id: BufferId) -> bool {
        self.expects(id)
            && self.steps[self.cursor % self.steps.len()].since_last == self.steps.len()
    }

    /// The position at which `id` is next expected.
    pub(super) fn next_use(&self, id: BufferId) -> Option<usize> {
        if self.expects(id) {
            return Some(self.cursor);
        }
        let (at, within) = (self.positions.get(&id)?, self.cursor % self.steps.len());
        let next = at.get(at.partition_point(|&position| position < within));
        Some(self.cursor - within + next.copied().unwrap_or(at[0] + self.steps.len()))
    }

    /// Notes a use. The order follows a skip within what it loads ahead, and a longer jump once a
    /// second use has confirmed it. A lone use out of order changes nothing.
    pub(super) fn advance(&mut self, id: BufferId, tier: Tier, look_ahead: u64) {
        let Some(mut position) = self.next_use(id) else { return };
        let (n, trust) = (self.steps.len(), self.trust.min(look_ahead));
        // Passing over buffers that have gone is no mistake.
        while self.steps[self.cursor % n].is_void {
            self.cursor += 1;
        }
        let skipped = self.bytes_before(position) - self.bytes_before(self.cursor);
        let stray = self.stray.take();
        if position == self.cursor {
            self.trust = trust.saturating_add(self.steps[position % n].it.len as u64);
        } else if skipped < u128::from(trust) {
            self.trust = trust.saturating_sub(u64::try_from(2 * skipped).unwrap_or(u64::MAX));
        } else if let Some(next) = stray.filter(|&at| self.at(at + 1).is_some_and(|it| it.id == id))
        {
            position = self.cursor + (next + 1 + n - self.cursor % n) % n;
            self.trust = 0;
        } else {
            self.stray = Some(position % n);
            return;
        }
        self.steps[position % n].it.tier = Some(tier);
        self.cursor = position + 1;
    }

    /// A pass begins, however the last one ended.
    pub(super) fn restart(&mut self) {
        self.cursor = self.cursor.next_multiple_of(self.steps.len().max(1));
    }

    /// The positions, at most one pass, that start within `bytes` of the cursor and are believed.
    pub(super) fn window(&self, bytes: u64) -> Range<usize> {
        let limit = self.bytes_before(self.cursor) + u128::from(bytes.min(self.trust));
        let (mut low, mut high) = (self.cursor, self.cursor + self.steps.len());
        while low < high {
            let middle = low.midpoint(high);
            if self.bytes_before(middle) < limit { low = middle + 1 } else { high = middle }
        }
        self.cursor..low
    }

    fn bytes_before(&self, position: usize) -> u128 {
        let n = self.steps.len();
        let Some(passes) = position.checked_div(n) else { return 0 };
        passes as u128 * self.pass_bytes + self.steps[position % n].bytes_before
    }

    /// The steps of the coming pass from position `from` on, as two ranges, the later one first.
    pub(super) fn steps_from(&self, from: usize) -> [Range<usize>; 2] {
        let n = self.steps.len();
        let within = self.cursor.checked_rem(n).unwrap_or(0);
        let start = within + from.saturating_sub(self.cursor).min(n);
        [start.saturating_sub(n)..within, start.min(n)..n]
    }

    /// The buffer of a step, if that step is its next use.
    pub(super) fn next_used_at(&self, step: usize) -> Option<BufferId> {
        let n = self.steps.len();
        let distance = (step + n - self.cursor % n) % n;
        (distance < self.steps[step].since_last).then_some(self.steps[step].it.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(ids: impl IntoIterator<Item = u32>) -> Order {
        let step = |id| Use { id: BufferId(id), len: 10, tier: None };
        Order::new(&ids.into_iter().map(step).collect::<Vec<_>>())
    }

    fn follow(order: &mut Order, ids: &[u32]) -> Range<usize> {
        ids.iter().for_each(|&id| order.advance(BufferId(id), Tier::Device, 40));
        order.window(40)
    }

    fn latest_first(order: &Order, from: usize) -> Vec<u32> {
        let steps = order.steps_from(from).into_iter().flat_map(Iterator::rev);
        steps.filter_map(|step| order.next_used_at(step)).map(|id| id.0).collect()
    }

    #[test]
    fn the_buffer_just_used_is_needed_latest() {
        let mut order = order(0..4);
        follow(&mut order, &[0, 1]);
        assert_eq!(latest_first(&order, 0), [1, 0, 3, 2]);
        assert_eq!(latest_first(&order, order.window(15).end), [1, 0]);
        assert_eq!(latest_first(&order, order.window(25).end), [1]);
    }

    #[test]
    fn a_tied_buffer_counts_at_its_nearest_use() {
        let mut order = order([0, 1, 2, 0, 3]);
        follow(&mut order, &[0]);
        assert_eq!(latest_first(&order, 0), [3, 0, 2, 1]);
        assert_eq!(order.next_use(BufferId(0)), Some(3));
        assert_eq!(order.members().map(|id| id.0).collect::<Vec<_>>(), [0, 1, 2, 3]);
    }

    #[test]
    fn a_lone_stray_or_a_stranger_changes_nothing() {
        assert_eq!(follow(&mut order(0..100), &[0, 50, 999, 1, 1, 70]), 2..6);
    }

    #[test]
    fn a_jump_is_followed_once_it_is_confirmed_and_trust_grows_back() {
        let mut order = order(0..100);
        assert_eq!(follow(&mut order, &[0, 50, 51]), 52..52);
        assert_eq!(follow(&mut order, &[52]), 53..54);
        assert_eq!(follow(&mut order, &[53, 54, 55, 56, 57]), 58..62);
        assert_eq!(follow(&mut order, &[99, 0]), 101..101);
    }

    #[test]
    fn buffers_that_have_gone_cost_no_trust() {
        let mut order = order(0..100);
        (1..50).for_each(|id| order.forget(BufferId(id)));
        assert_eq!(follow(&mut order, &[0, 50]), 51..55);
    }

    #[test]
    fn skips_spend_trust() {
        assert_eq!(follow(&mut order(0..100), &[1]), 2..4);
        assert_eq!(follow(&mut order(0..100), &[1, 3]), 4..4);
    }
}
