//! A store's plans: which buffers they expect soon, and which of their buffers are needed latest.
//!
//! Each buffer is ranked by one plan, its *owner*: the last that it was used or loaded for. A plan
//! indexes only the buffers that it owns and that are in memory. So no call here walks over other
//! plans, or over buffers that are elsewhere.

mod learner;
mod order;
mod turns;

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    ops::Range,
};

use smallvec::SmallVec;

pub(crate) use self::order::Use;
use self::{learner::Learner, order::Order, turns::Turns};
use super::area::AreaId;
use crate::{BufferId, Tier};

/// How many plans load ahead at once: those that were followed last.
const ACTIVE: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PlanId(u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PlanKind {
    Declared,
    /// It replaces its order with that of each pass.
    Learning,
    /// It learns, and [takes turns](turns) with the others of its kind.
    InTurn,
}

/// What it would take to evict a buffer's copy in one area.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Standing {
    #[default]
    Absent,
    Clean,
    Modified,
}

/// The two indexes of a plan's buffers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    /// Clean on the device, and used once a pass. Evicting any buffer of one use costs one load, so
    /// these go first: then the same few stream in every pass, and only they need a copy elsewhere.
    Streamed,
    Other,
}

/// Where a plan's buffers may be evicted from.
#[derive(Clone, Copy)]
pub(super) enum Reach {
    All,
    BeyondLookAhead,
    /// Those that are needed later than this one.
    After(BufferId),
}

pub(super) struct Plans {
    plans: HashMap<PlanId, Plan>,
    members: Vec<Member>,
    /// The one that was followed last comes first.
    active: VecDeque<PlanId>,
    /// By area and class, the plans that have buffers there, the one followed longest ago first.
    holding: [[BTreeSet<(u64, PlanId)>; 2]; AreaId::ALL.len()],
    learners: Vec<(PlanId, Learner)>,
    turns: Turns,
    /// Counts new plans, and changes of the plan that is followed.
    clock: u64,
    /// On the device and on the host.
    pub(super) look_ahead: [u64; 2],
    /// Buffers that have joined their first plan, or left their last.
    pub(super) changed: Vec<BufferId>,
}

struct Plan {
    order: Order,
    followed: u64,
    /// The tier of its last lease, which stands for the steps that have had none.
    tier: Option<Tier>,
    /// The positions before this one have been loaded, or passed over.
    frontier: usize,
    /// By area and class, the steps of the buffers that it owns there.
    held: [[BTreeSet<usize>; 2]; AreaId::ALL.len()],
}

#[derive(Default)]
struct Member {
    plans: SmallVec<[PlanId; 1]>,
    owner: Option<PlanId>,
    standing: [Standing; AreaId::ALL.len()],
}

impl Plans {
    pub(super) fn new(look_ahead: [u64; 2]) -> Self {
        Self {
            plans: HashMap::new(),
            members: Vec::new(),
            active: VecDeque::new(),
            holding: Default::default(),
            learners: Vec::new(),
            turns: Turns::default(),
            clock: 0,
            look_ahead,
            changed: Vec::new(),
        }
    }

    pub(super) fn add(&mut self, uses: &[Use], kind: PlanKind) -> PlanId {
        self.clock += 1;
        let id = PlanId(self.clock);
        if kind == PlanKind::InTurn {
            self.turns.join(id);
        }
        self.install(id, uses);
        self.learners.extend((kind != PlanKind::Declared).then(|| (id, Learner::default())));
        id
    }

    pub(super) fn remove(&mut self, id: PlanId) {
        self.uninstall(id);
        self.learners.retain(|(it, _)| *it != id);
        self.turns.leave(id);
    }

    fn install(&mut self, id: PlanId, uses: &[Use]) {
        // A store that has one tier to lease in needs no lease to show which.
        let tier = match self.look_ahead {
            [_, 0] => Some(Tier::Device),
            [0, _] => Some(Tier::Host),
            _ => None,
        };
        let order = Order::new(uses);
        let members: Vec<_> = order.members().collect();
        let plan = Plan { order, followed: 0, tier, frontier: 0, held: Default::default() };
        self.plans.insert(id, plan);
        // One that rests takes no buffer from the one that runs.
        let is_resting = self.turns.is_resting(id);
        self.follow(id);
        for member in members {
            if member.index() >= self.members.len() {
                self.members.resize_with(member.index() + 1, Member::default);
            }
            let plans = &mut self.members[member.index()].plans;
            self.changed.extend(plans.is_empty().then_some(member));
            plans.push(id);
            if !is_resting || !self.has(member) {
                self.set_owner(member, Some(id));
            }
        }
    }

    fn uninstall(&mut self, id: PlanId) {
        let members: Vec<_> = self.plans[&id].order.members().collect();
        for buffer in members {
            let member = &mut self.members[buffer.index()];
            member.plans.retain(|it| *it != id);
            let heir = member.plans.last().copied();
            if member.owner == Some(id) {
                self.set_owner(buffer, heir);
            }
            if heir.is_none() {
                self.members[buffer.index()] = Member::default();
                self.changed.push(buffer);
            }
        }
        self.plans.remove(&id);
        self.active.retain(|it| *it != id);
    }

    pub(super) fn has(&self, id: BufferId) -> bool {
        self.owner_of(id).is_some()
    }

    fn owner_of(&self, id: BufferId) -> Option<PlanId> {
        self.members.get(id.index())?.owner
    }

    /// The buffer has gone. Only a learned plan can still name it.
    pub(super) fn forget(&mut self, id: BufferId) {
        self.learners.iter_mut().for_each(|(_, it)| it.forget(id));
        if self.has(id) {
            self.set_owner(id, None);
            for plan in std::mem::take(&mut self.members[id.index()]).plans {
                self.plan_mut(plan).order.forget(id);
            }
        }
    }

    /// The buffer must be in a plan.
    pub(super) fn set_standing(&mut self, id: BufferId, area: AreaId, standing: Standing) {
        if self.members[id.index()].standing[area] != standing {
            self.index(id, area, false);
            self.members[id.index()].standing[area] = standing;
            self.index(id, area, true);
        }
    }

    pub(super) fn set_owner(&mut self, id: BufferId, owner: Option<PlanId>) {
        if self.members[id.index()].owner != owner {
            AreaId::ALL.into_iter().for_each(|area| self.index(id, area, false));
            self.members[id.index()].owner = owner;
            AreaId::ALL.into_iter().for_each(|area| self.index(id, area, true));
        }
    }

    /// Enters the buffer into its owner's index, or takes it out.
    fn index(&mut self, id: BufferId, area: AreaId, is_in: bool) {
        let Member { owner, standing, .. } = self.members[id.index()];
        let Some(owner) = owner.filter(|_| standing[area] != Standing::Absent) else { return };
        let plan = self.plans.get_mut(&owner).expect("an owner is a plan");
        let steps = plan.order.steps_of(id);
        let streams = area != AreaId::Host && standing[area] == Standing::Clean && steps.len() == 1;
        let class = if streams { Class::Streamed } else { Class::Other } as usize;
        let (held, holding) = (&mut plan.held[area][class], &mut self.holding[area][class]);
        if is_in {
            if held.is_empty() {
                holding.insert((plan.followed, owner));
            }
            held.extend(steps);
        } else {
            steps.iter().for_each(|step| _ = held.remove(step));
            if held.is_empty() {
                holding.remove(&(plan.followed, owner));
            }
        }
    }

    fn follow(&mut self, id: PlanId) {
        if self.active.front() == Some(&id) || self.turns.is_resting(id) {
            return;
        }
        self.active.retain(|it| *it != id);
        self.active.push_front(id);
        self.active.truncate(ACTIVE);
        self.clock += 1;
        let before = std::mem::replace(
            &mut self.plans.get_mut(&id).expect("it is a plan").followed,
            self.clock,
        );
        for holding in self.holding.as_flattened_mut() {
            if holding.remove(&(before, id)) {
                holding.insert((self.clock, id));
            }
        }
    }

    pub(super) fn is_learning(&self) -> bool {
        !self.learners.is_empty()
    }

    /// Notes a lease, and says whether its plan expected it now, for the only time in a pass.
    pub(super) fn note_use(&mut self, id: BufferId, len: usize, tier: Tier) -> bool {
        let was_expected = self.advance(id, tier);
        for index in 0..self.learners.len() {
            let (plan, learner) = &mut self.learners[index];
            if !self.turns.may_learn(*plan) {
                continue;
            }
            let (plan, pass) = (*plan, learner.note(Use { id, len, tier: Some(tier) }));
            if let Some(pass) = pass.filter(|it| self.replace(plan, it)) {
                // The next pass is two uses old.
                let (look_ahead, order) =
                    (self.look_ahead[tier as usize], &mut self.plan_mut(plan).order);
                pass.iter()
                    .take(2)
                    .for_each(|it| order.advance(it.id, it.tier.unwrap_or(tier), look_ahead));
            }
        }
        was_expected
    }

    fn advance(&mut self, id: BufferId, tier: Tier) -> bool {
        let Some(owner) = self.owner_of(id) else { return false };
        let candidates = || self.active.iter().copied().chain([owner]);
        let order = |plan: &PlanId| &self.plans[plan].order;
        let plan = (candidates().find(|it| order(it).expects(id)))
            .or_else(|| candidates().find(|it| !order(it).steps_of(id).is_empty()))
            .unwrap_or(owner);
        self.count_towards_turn(plan);
        self.follow(plan);
        self.set_owner(id, Some(plan));
        let (look_ahead, plan) = (self.look_ahead[tier as usize], self.plan_mut(plan));
        let was_expected = plan.order.expects_once(id);
        plan.order.advance(id, tier, look_ahead);
        plan.tier = Some(tier);
        was_expected
    }

    /// A pass begins. With `keeps_last`, a plan that learns takes the order of the one that ended.
    pub(super) fn next_pass(&mut self, id: PlanId, keeps_last: bool) {
        let learner = self.learners.iter_mut().find(|(it, _)| *it == id);
        if let Some(pass) = learner.map(|(_, it)| it.end_pass()).filter(|_| keeps_last) {
            self.replace(id, &pass);
        }
        self.plan_mut(id).order.restart();
        if !keeps_last {
            self.begin_turn(id);
        }
    }

    /// Says whether the order was another.
    fn replace(&mut self, id: PlanId, uses: &[Use]) -> bool {
        let differs = !uses.is_empty() && !self.plans[&id].order.is_same_as(uses);
        if differs {
            self.uninstall(id);
            self.install(id, uses);
        }
        differs
    }

    /// The plans that load ahead, the one that was followed last first.
    pub(super) fn active(&self, index: usize) -> Option<PlanId> {
        self.active.get(index).copied()
    }

    /// The positions that the plan should load now, and hasn't.
    pub(super) fn to_load(&self, id: PlanId) -> Range<usize> {
        let plan = &self.plans[&id];
        let window = self.window(plan);
        plan.frontier.max(window.start)..window.end
    }

    pub(super) fn loaded_up_to(&mut self, id: PlanId, frontier: usize) {
        self.plan_mut(id).frontier = frontier;
    }

    /// The buffer at a position, and the tier that it is wanted in.
    pub(super) fn at(&self, id: PlanId, position: usize) -> Option<(BufferId, Tier)> {
        let plan = &self.plans[&id];
        let it = plan.order.at(position)?;
        Some((it.id, it.tier.or(plan.tier)?))
    }

    fn window(&self, plan: &Plan) -> Range<usize> {
        let tier = plan.tier.or_else(|| plan.order.at(0)?.tier);
        plan.order.window(tier.map_or(0, |tier| self.look_ahead[tier as usize]))
    }

    /// The position from which a plan's buffers are within `reach`.
    fn start_of(&self, id: PlanId, reach: Reach) -> usize {
        let plan = &self.plans[&id];
        match reach {
            Reach::BeyondLookAhead if self.active.contains(&id) => self.window(plan).end,
            Reach::After(buffer) => plan.order.next_use(buffer).unwrap_or(0),
            _ => 0,
        }
    }

    /// Whether the buffer is in no plan, or within `reach` in its owner's.
    pub(super) fn reaches(&self, id: BufferId, reach: Reach) -> bool {
        self.owner_of(id).is_none_or(|owner| {
            self.plans[&owner].order.next_use(id) >= Some(self.start_of(owner, reach))
        })
    }

    /// The plans' buffers in an area. The plan that was followed longest ago comes first, and in each
    /// plan the buffer that is needed latest.
    pub(super) fn victims(
        &self,
        area: AreaId,
        class: Class,
        reach: Reach,
    ) -> impl Iterator<Item = BufferId> {
        let holding = self.holding[area][class as usize].iter();
        holding.flat_map(move |&(_, id)| self.victims_of(id, area, class, reach))
    }

    fn victims_of(
        &self,
        id: PlanId,
        area: AreaId,
        class: Class,
        reach: Reach,
    ) -> impl Iterator<Item = BufferId> {
        let plan = &self.plans[&id];
        let ranges = plan.order.steps_from(self.start_of(id, reach));
        let steps = move |range| plan.held[area][class as usize].range(range).rev();
        ranges.into_iter().flat_map(steps).filter_map(|&step| plan.order.next_used_at(step))
    }

    fn plan_mut(&mut self, id: PlanId) -> &mut Plan {
        self.plans.get_mut(&id).expect("a plan is used only until it is removed")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(plans: &mut Plans, ids: &[u32]) -> PlanId {
        let uses: Vec<_> =
            ids.iter().map(|&id| Use { id: BufferId(id), len: 1, tier: None }).collect();
        let plan = plans.add(&uses, PlanKind::Declared);
        uses.iter().for_each(|it| plans.set_standing(it.id, AreaId::Device, Standing::Modified));
        plan
    }

    fn victims(plans: &Plans, class: Class) -> Vec<u32> {
        plans.victims(AreaId::Device, class, Reach::All).map(|id| id.0).collect()
    }

    #[test]
    fn only_what_is_in_memory_is_offered_and_an_idle_plan_gives_way_first() {
        let mut plans = Plans::new([2, 0]);
        add(&mut plans, &[0, 1, 2]);
        add(&mut plans, &[3, 4, 5]);
        plans.note_use(BufferId(0), 1, Tier::Device);
        plans.set_standing(BufferId(4), AreaId::Device, Standing::Absent);
        plans.set_standing(BufferId(1), AreaId::Device, Standing::Clean);
        assert_eq!(victims(&plans, Class::Other), [5, 3, 0, 2]);
        assert_eq!(victims(&plans, Class::Streamed), [1]);
    }

    #[test]
    fn a_buffer_in_two_plans_is_offered_once_and_outlives_either() {
        let mut plans = Plans::new([2, 0]);
        let (first, second) = (add(&mut plans, &[0, 1]), add(&mut plans, &[1, 0, 2]));
        assert_eq!(victims(&plans, Class::Other), [2, 0, 1]);
        plans.remove(second);
        assert_eq!(victims(&plans, Class::Other), [1, 0]);
        plans.remove(first);
        assert!(!plans.has(BufferId(0)) && victims(&plans, Class::Other).is_empty());
    }
}
