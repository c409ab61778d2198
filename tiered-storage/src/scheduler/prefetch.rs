//! Loading buffers before they are asked for: those in hints, and those that plans expect soon.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    mem,
    num::NonZeroU64,
};

use super::{
    Effect, Grant, PlanId, PlanKind, Reply, Scheduler, Use,
    area::AreaId,
    batches::Owner,
    victims::{Purpose, Search},
};
use crate::{
    BufferId, Error, Tier,
    policy::News,
    space::slabs::Shape,
    state::{Event, Goal, Verdict},
    tier::Tiers,
};

/// Queued copies can't be overtaken, so only enough are in flight to keep the link busy.
const IN_FLIGHT_BYTES: usize = 128 << 20;
/// How many upcoming buffers one search makes room for.
const AHEAD: usize = 256;

#[derive(Default)]
pub(super) struct Prefetcher {
    /// Each buffer with the tier that it is wanted in, and its hint.
    hinted: VecDeque<(BufferId, Tier, u64)>,
    hints: BTreeMap<u64, Hint>,
    next_hint: u64,
    in_flight: usize,
    in_flight_bytes: usize,
    /// Set by a failure and cleared by the next lease, so that a bad disk isn't retried in a loop.
    paused: bool,
    /// Whether a load from disk has found no room for a host copy.
    pub(super) host_is_short: bool,
    /// The room that all the buffers in plans would take.
    pub(super) planned_bytes: u64,
    /// How many bytes scatters have read from disk.
    missed: u64,
}

struct Hint {
    /// Its buffers that are queued or in flight.
    open: usize,
    error: Option<Error>,
    reply: Box<dyn Reply>,
}

/// The number of the store's own hints, which nobody waits for.
const OWN_HINT: u64 = 0;

enum Attempt {
    Started,
    Skipped,
    /// Something in flight must end first.
    Later,
    NoRoom,
}

impl Scheduler {
    pub(crate) fn add_plan(&mut self, uses: &[Use], kind: PlanKind) -> PlanId {
        let id = self.plans.add(uses, kind);
        self.follow_plans();
        id
    }

    pub(crate) fn remove_plan(&mut self, id: PlanId) {
        self.plans.remove(id);
        self.follow_plans();
    }

    /// With `keeps_last`, a plan that learns takes the order of the pass that has ended.
    pub(crate) fn next_pass(&mut self, id: PlanId, keeps_last: bool) {
        self.plans.next_pass(id, keeps_last);
        self.follow_plans();
    }

    /// Passes the ranking of buffers between the policies and the plans.
    fn follow_plans(&mut self) {
        if self.plans.has_new_turn() {
            self.areas.iter_mut().for_each(|area| area.journal.note(News::NewTurn));
        }
        for id in mem::take(&mut self.plans.changed) {
            let is_planned = self.plans.has(id);
            if !self.entries[id].is_planned {
                self.set_ranked(id, Tiers::NONE);
            }
            let entry = &mut self.entries[id];
            let room = |is_planned| entry.footprint(AreaId::Device) * u64::from(is_planned);
            let planned = &mut self.prefetcher.planned_bytes;
            *planned =
                planned.saturating_add(room(is_planned)).saturating_sub(room(entry.is_planned));
            (entry.is_planned, entry.prefetched) = (is_planned, entry.prefetched.when(is_planned));
            self.rank(id);
        }
    }

    pub(crate) fn add_hint(&mut self, buffers: &[BufferId], reply: Box<dyn Reply>) {
        self.prefetcher.next_hint += 1;
        let id = self.prefetcher.next_hint;
        self.prefetcher.hints.insert(id, Hint { open: buffers.len(), error: None, reply });
        buffers.iter().for_each(|&buffer| self.hint(buffer, Tier::Device, id));
        self.close_hint(id, 0, None);
    }

    /// Queues buffers of a hint once more, before their failed loads are counted.
    pub(super) fn hint_again(&mut self, buffers: &[BufferId], tier: Tier, hint: u64) {
        self.prefetcher.hints.entry(hint).and_modify(|it| it.open += buffers.len());
        buffers.iter().for_each(|&buffer| self.hint(buffer, tier, hint));
    }

    fn hint(&mut self, buffer: BufferId, tier: Tier, hint: u64) {
        self.entries[buffer].references += 1;
        self.prefetcher.hinted.push_back((buffer, tier, hint));
    }

    /// Counts a lease request, in the statistics, the policies and the plans.
    #[inline]
    pub(super) fn note_use(&mut self, id: BufferId, tier: Tier) {
        let entry = &mut self.entries[id];
        let (state, len) = (entry.state, entry.len);
        let stayed =
            !mem::take(&mut entry.prefetched).has(Tier::Device) && state.is_in(Tier::Device);
        if state.is_in(tier) {
            self.stats.hits += 1
        } else {
            self.stats.misses += 1
        }
        self.prefetcher.paused = false;
        self.note_stay(id, stayed);
        let entry = &self.entries[id];
        if !entry.is_planned {
            for area in [Tier::Device, Tier::Host].into_iter().filter_map(|tier| entry.area(tier)) {
                self.areas[area].journal.note(News::Used(id));
            }
            if !self.plans.is_learning() {
                return;
            }
        }
        let whole_pass = self.plans.note_use(id, len, tier);
        self.follow_plans();
        // The device kept it for a whole pass, so its host copy would serve another buffer better.
        let entry = &self.entries[id];
        if stayed
            && whole_pass
            && self.prefetcher.host_is_short
            && tier == Tier::Device
            && state.is_in(Tier::File)
            && entry.area(Tier::Host).is_some()
            && !entry.is_held(AreaId::Host)
            && entry.queue.len() == 1
        {
            self.step(id, Event::Want(Goal::Evict { tier: Tier::Host, to: Tier::File }));
        }
    }

    /// Counts a gather into the buffer, or a scatter from it.
    pub(super) fn note_exchange(&mut self, id: BufferId, goal: Goal) {
        self.areas[AreaId::Host].journal.note(News::Used(id));
        self.note_spans(id, goal);
        match (goal, self.entries[id].state.tier()) {
            (Goal::Borrow, Some(Tier::File)) => self.note_miss(id),
            (Goal::Borrow, Some(_)) => self.stats.hits += 1,
            _ => {}
        }
    }

    /// A buffer that scatters keep reading from disk rises to the host: if there is room, or if the
    /// host could have held all that was read in between, which a scan's buffers never pass.
    fn note_miss(&mut self, id: BufferId) {
        self.stats.misses += 1;
        let (entry, host) = (&mut self.entries[id], &self.spaces.host);
        let len = entry.footprint(AreaId::Host);
        self.prefetcher.missed += len;
        let now = self.prefetcher.missed;
        let is_hot = |last: NonZeroU64| {
            now - last.get() <= host.budget() / 2 || len <= host.longest(Shape::Any)
        };
        if mem::replace(&mut entry.last_miss, NonZeroU64::new(now)).is_some_and(is_hot) {
            self.hint(id, Tier::Host, OWN_HINT);
        }
    }

    /// Starts what prefetches it can, and says whether that gave the scheduler more to do.
    pub(super) fn prefetch(&mut self) -> bool {
        if self.serve_hints() && !self.prefetcher.paused {
            let mut index = 0;
            while let Some(plan) = self.plans.active(index) {
                self.serve_plan(plan);
                index += 1;
            }
        }
        !self.changed.is_empty() || self.areas.iter().any(|area| area.changed)
    }

    /// Says whether none is left.
    fn serve_hints(&mut self) -> bool {
        while let Some(&(id, tier, hint)) = self.prefetcher.hinted.front() {
            let upcoming = |this: &Self| {
                this.prefetcher.hinted.iter().take(AHEAD).map(|&(id, tier, _)| (id, tier)).collect()
            };
            let attempt = self.try_prefetch(id, tier, Some(hint), upcoming);
            match attempt {
                Attempt::Later => return false,
                // It may have failed just now, and a failure empties the queue.
                _ if self.prefetcher.hinted.front() != Some(&(id, tier, hint)) => continue,
                Attempt::Started => {}
                Attempt::Skipped | Attempt::NoRoom => self.close_hint(hint, 1, None),
            }
            self.prefetcher.hinted.pop_front();
            self.release_buffer(id);
        }
        true
    }

    fn serve_plan(&mut self, plan: PlanId) {
        let window = self.plans.to_load(plan);
        for position in window.clone() {
            if let Some((id, tier)) = self.plans.at(plan, position) {
                let upcoming = |this: &Self| {
                    (position..window.end)
                        .take(AHEAD)
                        .filter_map(|at| this.plans.at(plan, at))
                        .collect()
                };
                self.plans.set_owner(id, Some(plan));
                if let Attempt::Later | Attempt::NoRoom =
                    self.try_prefetch(id, tier, None, upcoming)
                {
                    return;
                }
            }
            self.plans.loaded_up_to(plan, position + 1);
        }
    }

    /// `upcoming` lists `id` and the buffers behind it, in case room must be made.
    fn try_prefetch(
        &mut self,
        id: BufferId,
        tier: Tier,
        hint: Option<u64>,
        upcoming: impl FnOnce(&Self) -> Vec<(BufferId, Tier)>,
    ) -> Attempt {
        let Some((area, len)) = self.room_to_prefetch(id, tier) else { return Attempt::Skipped };
        let Verdict::Needs(it) = self.verdict(id, Goal::Load(tier)) else {
            return Attempt::Skipped;
        };
        let Prefetcher { in_flight, in_flight_bytes, .. } = self.prefetcher;
        if !self.areas[area].line.is_empty()
            || (in_flight >= 2 && in_flight_bytes >= IN_FLIGHT_BYTES)
        {
            return Attempt::Later;
        }
        // A plan loads for a lease, and the store's own hint for a scatter.
        let shape = if hint == Some(OWN_HINT) { Shape::Any } else { Shape::OnePiece };
        if self.try_start(id, it, &Owner::prefetch(hint, shape)) {
            self.entries[id].prefetched = Tiers::only(tier);
            self.prefetcher.in_flight += 1;
            self.prefetcher.in_flight_bytes += self.entries[id].len;
            return Attempt::Started;
        }
        let (mut bytes, mut pages) = (0, HashSet::new());
        let needs: Vec<_> = (upcoming(self).into_iter())
            .filter(|&(id, _)| {
                !self.entries[id].state.holds(tier) && self.counts(id, area, &mut pages)
            })
            .filter_map(|(id, tier)| self.room_to_prefetch(id, tier))
            .filter_map(|it| (it.0 == area).then_some(it.1))
            .take_while(|len| {
                let before = bytes;
                bytes += len;
                before < IN_FLIGHT_BYTES as u64
            })
            .collect();
        let (purpose, shape) = (Purpose::Prefetch, self.shape_to_clear(area, len, shape));
        let search = Search { area, purpose, shape, clean_only: false, preempts: None };
        if self.evict_for(&needs, search) || self.areas[area].is_settling() {
            Attempt::Later
        } else {
            Attempt::NoRoom
        }
    }

    /// Where the buffer would need how much room, if it is worth prefetching.
    fn room_to_prefetch(&self, id: BufferId, tier: Tier) -> Option<(AreaId, u64)> {
        let entry = &self.entries[id];
        let area = entry.area(tier)?;
        let len = entry.footprint(area);
        let is_wanted = entry.state.has_data() && !entry.state.holds(tier);
        (is_wanted && entry.queue.is_empty() && len <= self.spaces.budget(area))
            .then_some((area, len))
    }

    pub(super) fn prefetch_ended(
        &mut self,
        hint: Option<u64>,
        count: usize,
        bytes: usize,
        error: Option<Error>,
    ) {
        self.prefetcher.in_flight -= count;
        self.prefetcher.in_flight_bytes -= bytes;
        match hint {
            Some(hint) => self.close_hint(hint, count, error),
            None => self.prefetcher.paused |= error.is_some(),
        }
    }

    /// A write-back failed. Prefetching on would only ask for it again.
    pub(super) fn pause_prefetch(&mut self, error: &Error) {
        self.prefetcher.paused = true;
        while let Some((id, _, hint)) = self.prefetcher.hinted.pop_front() {
            self.close_hint(hint, 1, Some(error.clone()));
            self.release_buffer(id);
        }
    }

    /// `count` of a hint's buffers have been seen to.
    fn close_hint(&mut self, id: u64, count: usize, error: Option<Error>) {
        let Some(hint) = self.prefetcher.hints.get_mut(&id) else { return };
        hint.open -= count;
        hint.error = hint.error.take().or(error);
        if hint.open == 0
            && let Some(Hint { error, reply, .. }) = self.prefetcher.hints.remove(&id)
        {
            self.effects.push(Effect::Reply(reply, error.map_or(Ok(Grant::default()), Err)));
        }
    }
}
