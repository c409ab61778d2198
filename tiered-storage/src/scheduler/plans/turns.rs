//! Plans that take turns, such as those of a pipeline's models.
//!
//! One of them has the turn. The others *rest*: they load nothing, and their buffers give way first.

use std::collections::HashSet;

use super::{AreaId, Class, PlanId, Plans, Reach};
use crate::BufferId;

/// So many leases in a row give a resting plan the turn. Fewer may be of a weight that is shared.
const LEASES_FOR_A_TURN: usize = 3;

#[derive(Default)]
pub(super) struct Turns {
    plans: HashSet<PlanId>,
    running: Option<PlanId>,
    /// The one whose pass began last, which alone learns.
    learning: Option<PlanId>,
    /// The resting plan that the last leases were of, and how many they were.
    streak: Option<(PlanId, usize)>,
    /// Whether the turn has passed on since the policies were told.
    has_changed: bool,
}

impl Turns {
    /// The first gets the turn.
    pub(super) fn join(&mut self, id: PlanId) {
        self.plans.insert(id);
        self.running.get_or_insert(id);
    }

    pub(super) fn leave(&mut self, id: PlanId) {
        self.plans.remove(&id);
        self.running.take_if(|it| *it == id);
    }

    #[inline]
    pub(super) fn is_resting(&self, id: PlanId) -> bool {
        self.running != Some(id) && !self.plans.is_empty() && self.plans.contains(&id)
    }

    #[inline]
    pub(super) fn may_learn(&self, id: PlanId) -> bool {
        self.learning == Some(id) || self.plans.is_empty() || !self.plans.contains(&id)
    }
}

impl Plans {
    /// A pass of the plan begins.
    pub(super) fn begin_turn(&mut self, id: PlanId) {
        if self.turns.plans.contains(&id) {
            self.turns.learning = Some(id);
            self.take_turn(id);
        }
    }

    /// A lease was of this plan.
    #[inline]
    pub(super) fn count_towards_turn(&mut self, id: PlanId) {
        let before = self.turns.streak.take().filter(|it| it.0 == id).map_or(0, |it| it.1);
        if self.turns.is_resting(id) {
            self.turns.streak = Some((id, before + 1));
            if before + 1 >= LEASES_FOR_A_TURN {
                self.take_turn(id);
            }
        }
    }

    fn take_turn(&mut self, id: PlanId) {
        let before = self.turns.running.replace(id);
        if before != Some(id) {
            self.active.retain(|it| Some(*it) != before);
            // What it had loaded ahead may have gone while it rested.
            self.plan_mut(id).frontier = 0;
            self.turns.has_changed = true;
            self.follow(id);
        }
    }

    /// Whether the turn has passed on since this was last asked.
    pub(in crate::scheduler) fn has_new_turn(&mut self) -> bool {
        std::mem::take(&mut self.turns.has_changed)
    }

    pub(in crate::scheduler) fn has_turns(&self) -> bool {
        !self.turns.plans.is_empty()
    }

    pub(in crate::scheduler) fn has_resting(&self) -> bool {
        self.turns.plans.len() > usize::from(self.turns.running.is_some())
    }

    /// Whether the plan that ranks the buffer rests.
    pub(in crate::scheduler) fn rests(&self, id: BufferId) -> bool {
        self.owner_of(id).is_some_and(|owner| self.turns.is_resting(owner))
    }

    /// As [`victims`](Self::victims), of the plans that rest.
    pub(in crate::scheduler) fn resting_victims(
        &self,
        area: AreaId,
    ) -> impl Iterator<Item = BufferId> {
        let classes = [Class::Streamed, Class::Other].into_iter().filter(|_| self.has_resting());
        classes.flat_map(move |class| {
            let holding = self.holding[area][class as usize].iter().map(|it| it.1);
            let resting = holding.filter(|&id| self.turns.is_resting(id));
            resting.flat_map(move |id| self.victims_of(id, area, class, Reach::All))
        })
    }
}
