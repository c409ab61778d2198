//! Records the leases of one pass, to plan the next.

use std::collections::{HashMap, HashSet};

use super::Use;
use crate::BufferId;

/// A pass that is longer is planned up to here.
const MOST_USES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Learner {
    uses: Vec<Use>,
    distinct: HashSet<BufferId>,
    /// For each buffer that has gone, how many uses there had been. Later ones are another's.
    gone: HashMap<BufferId, usize>,
    /// Whether the program says where passes end.
    is_told: bool,
}

impl Learner {
    /// Unless it is told, a pass ends where its first two uses come again. It returns that pass, and
    /// those two uses are then the start of the next.
    pub(super) fn note(&mut self, it: Use) -> Option<Vec<Use>> {
        let last = self.uses.last().copied();
        if last == Some(it) || (self.is_told && self.uses.len() >= MOST_USES) {
            return None;
        }
        if let Some(last) = last.filter(|_| !self.is_told) {
            let has_ended = self.uses.len() > 2 && self.uses[..2] == [last, it];
            // A start that was never repeated, such as a warm-up, gives way to a later one.
            if has_ended || self.uses.len() >= (8 * self.distinct.len()).min(MOST_USES) {
                let has_gone = self.gone.get(&last.id) == Some(&self.uses.len());
                self.uses.pop();
                let pass = self.take();
                self.record(last);
                if has_gone {
                    self.forget(last.id);
                }
                self.record(it);
                return has_ended.then_some(pass);
            }
        }
        self.record(it);
        None
    }

    /// The uses since it was last told of a pass's start or end.
    pub(super) fn end_pass(&mut self) -> Vec<Use> {
        self.is_told = true;
        self.take()
    }

    pub(super) fn forget(&mut self, id: BufferId) {
        if self.distinct.contains(&id) {
            self.gone.insert(id, self.uses.len());
        }
    }

    fn record(&mut self, it: Use) {
        self.distinct.insert(it.id);
        self.uses.push(it);
    }

    fn take(&mut self) -> Vec<Use> {
        let is_alive = |(at, it): &(usize, Use)| self.gone.get(&it.id).is_none_or(|end| at >= end);
        let pass = self.uses.drain(..).enumerate().filter(is_alive).map(|(_, it)| it).collect();
        self.distinct.clear();
        self.gone.clear();
        pass
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(learner: &mut Learner, ids: impl IntoIterator<Item = u32>) -> Vec<Vec<u32>> {
        let note = |id| learner.note(Use { id: BufferId(id), len: 1, tier: None });
        ids.into_iter().filter_map(note).map(|it| it.iter().map(|it| it.id.0).collect()).collect()
    }

    #[test]
    fn a_pass_ends_where_its_start_comes_again_even_with_a_tied_weight() {
        let uses = [0, 1, 2, 0, 3, 0].repeat(3);
        assert_eq!(passes(&mut Learner::default(), uses), [[0, 1, 2, 0, 3]; 2]);
    }

    #[test]
    fn a_buffer_that_goes_just_as_a_pass_begins_is_not_in_that_pass() {
        let mut learner = Learner::default();
        passes(&mut learner, [0, 1, 2, 0]);
        learner.forget(BufferId(0));
        passes(&mut learner, [1, 2]);
        assert_eq!(learner.end_pass().iter().map(|it| it.id.0).collect::<Vec<_>>(), [1, 2]);
    }

    #[test]
    fn a_warm_up_is_left_behind() {
        let uses = [8, 9].into_iter().chain([0, 1, 2].repeat(20));
        let mut last = passes(&mut Learner::default(), uses).pop().unwrap();
        last.sort_unstable();
        assert_eq!(last, [0, 1, 2]);
    }

    #[test]
    fn a_learner_that_is_told_waits_for_that_and_drops_buffers_that_have_gone() {
        let mut learner = Learner::default();
        learner.end_pass();
        assert!(passes(&mut learner, [0, 1, 2, 0, 1]).is_empty());
        learner.forget(BufferId(0));
        passes(&mut learner, [0]);
        assert_eq!(learner.end_pass().iter().map(|it| it.id.0).collect::<Vec<_>>(), [1, 2, 1, 0]);
    }
}
