//! Loading buffers before they are asked for: those in hints, and those that plans expect soon.

use std::collections::{BTreeMap, HashSet, VecDeque};

use super::{
    Effect, Grant, Reply, Scheduler,
    area::AreaId,
    batches::Owner,
    victims::{Purpose, Search},
};
use crate::{
    BufferId, Error, Tier,
    policy::News,
    scheduler::order::Order,
    state::{Event, Goal, Verdict},
};

/// Queued copies can't be overtaken, so only enough are in flight to keep the link busy.
const IN_FLIGHT_BYTES: usize = 128 << 20;
/// How many upcoming buffers one search makes room for.
const AHEAD: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PlanId(u64);

#[derive(Default)]
pub(super) struct Prefetcher {
    /// The plan that was followed least recently comes first.
    plans: Vec<Planned>,
    hinted: VecDeque<(BufferId, u64)>,
    hints: BTreeMap<u64, Hint>,
    next_id: u64,
    in_flight: usize,
    in_flight_bytes: usize,
    /// Set by a failure and cleared by the next lease, so that a bad disk isn't retried in a loop.
    paused: bool,
    /// Whether a load from disk has found no room for a host copy.
    pub(super) host_is_short: bool,
}

struct Planned {
    id: PlanId,
    order: Order,
    /// The positions before this one have been seen to.
    frontier: usize,
}

struct Hint {
    /// Its buffers that are queued or in flight.
    open: usize,
    error: Option<Error>,
    reply: Box<dyn Reply>,
}

enum Attempt {
    Started,
    Skipped,
    /// Something in flight must end first.
    Later,
    NoRoom,
}

impl Prefetcher {
    pub(super) fn orders(&self) -> impl Iterator<Item = &Order> {
        self.plans.iter().map(|plan| &plan.order)
    }

    fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }
}

impl Scheduler {
    /// The caller keeps the order's buffers alive until [`Self::remove_plan`].
    pub(crate) fn add_plan(&mut self, order: Order) -> PlanId {
        for id in order.members() {
            self.entries[id].plans += 1;
            self.rank(id);
        }
        let id = PlanId(self.prefetcher.new_id());
        self.prefetcher.plans.push(Planned { id, order, frontier: 0 });
        id
    }

    pub(crate) fn remove_plan(&mut self, id: PlanId) {
        let plans = &mut self.prefetcher.plans;
        let Some(index) = plans.iter().position(|plan| plan.id == id) else { return };
        for id in plans.remove(index).order.members() {
            self.entries[id].plans -= 1;
            self.entries[id].prefetched = false;
            self.rank(id);
        }
    }

    pub(crate) fn add_hint(&mut self, buffers: &[BufferId], reply: Box<dyn Reply>) {
        let id = self.prefetcher.new_id();
        self.prefetcher.hints.insert(id, Hint { open: buffers.len(), error: None, reply });
        for &buffer in buffers {
            self.entries[buffer].references += 1;
            self.prefetcher.hinted.push_back((buffer, id));
        }
        self.close_hint(id, 0, None);
    }

    /// Counts a lease request, in the statistics, the policies and the plans.
    #[inline]
    pub(super) fn note_use(&mut self, id: BufferId, tier: Tier) {
        let entry = &mut self.entries[id];
        let state = entry.state;
        let stayed = !std::mem::take(&mut entry.prefetched) && state.is_in(Tier::Device);
        if state.is_in(tier) {
            self.stats.hits += 1
        } else {
            self.stats.misses += 1
        }
        self.prefetcher.paused = false;
        if entry.plans == 0 {
            for area in [Tier::Device, Tier::Host].into_iter().filter_map(|tier| entry.area(tier)) {
                self.areas[area].journal.note(News::Used(id));
            }
            return;
        }
        let plans = &mut self.prefetcher.plans;
        let whole_pass = plans.iter().any(|plan| plan.order.expects_once(id));
        if let Some(index) = plans.iter_mut().rposition(|plan| plan.order.advance(id)) {
            plans[index..].rotate_left(1);
        }
        // The device kept it for a whole pass, so its host copy would serve another buffer better.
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
        match (goal, self.entries[id].state.tier()) {
            (Goal::Borrow, Some(Tier::File)) => self.stats.misses += 1,
            (Goal::Borrow, Some(_)) => self.stats.hits += 1,
            _ => {}
        }
    }

    /// Starts what prefetches it can, and says whether that gave the scheduler more to do.
    pub(super) fn prefetch(&mut self) -> bool {
        if self.serve_hints() && !self.prefetcher.paused {
            for index in (0..self.prefetcher.plans.len()).rev() {
                self.serve_plan(index);
            }
        }
        !self.changed.is_empty() || self.areas.iter().any(|area| area.changed)
    }

    /// Says whether none is left.
    fn serve_hints(&mut self) -> bool {
        while let Some(&(id, hint)) = self.prefetcher.hinted.front() {
            let upcoming = |this: &Self| {
                this.prefetcher.hinted.iter().take(AHEAD).map(|&(id, _)| id).collect()
            };
            let attempt = self.try_prefetch(id, Some(hint), upcoming);
            match attempt {
                Attempt::Later => return false,
                // It may have failed just now, and a failure empties the queue.
                _ if self.prefetcher.hinted.front() != Some(&(id, hint)) => continue,
                Attempt::Started => {}
                Attempt::Skipped | Attempt::NoRoom => self.close_hint(hint, 1, None),
            }
            self.prefetcher.hinted.pop_front();
            self.release_buffer(id);
        }
        true
    }

    fn serve_plan(&mut self, index: usize) {
        let plan = &self.prefetcher.plans[index];
        let window = plan.order.window(self.settings.look_ahead);
        for position in plan.frontier.max(window.start)..window.end {
            let id = self.prefetcher.plans[index].order.at(position);
            let upcoming = |this: &Self| {
                let order = &this.prefetcher.plans[index].order;
                (position..window.end).take(AHEAD).map(|at| order.at(at)).collect()
            };
            if let Attempt::Later | Attempt::NoRoom = self.try_prefetch(id, None, upcoming) {
                return;
            }
            self.prefetcher.plans[index].frontier = position + 1;
        }
    }

    /// `upcoming` lists `id` and the buffers behind it, in case room must be made.
    fn try_prefetch(
        &mut self,
        id: BufferId,
        hint: Option<u64>,
        upcoming: impl FnOnce(&Self) -> Vec<BufferId>,
    ) -> Attempt {
        let Some((area, _)) = self.room_to_prefetch(id) else { return Attempt::Skipped };
        let Verdict::Needs(it) = self.verdict(id, Goal::Load) else { return Attempt::Skipped };
        let Prefetcher { in_flight, in_flight_bytes, .. } = self.prefetcher;
        if !self.areas[area].line.is_empty()
            || (in_flight >= 2 && in_flight_bytes >= IN_FLIGHT_BYTES)
        {
            return Attempt::Later;
        }
        if self.try_start(id, it, &Owner::prefetch(hint)) {
            self.entries[id].prefetched = true;
            self.prefetcher.in_flight += 1;
            self.prefetcher.in_flight_bytes += self.entries[id].len;
            return Attempt::Started;
        }
        let (mut bytes, mut pages) = (0, HashSet::new());
        let needs: Vec<_> = (upcoming(self).into_iter())
            .filter(|&id| {
                !self.entries[id].state.holds(Tier::Device) && self.counts(id, area, &mut pages)
            })
            .filter_map(|id| self.room_to_prefetch(id).filter(|it| it.0 == area).map(|it| it.1))
            .take_while(|len| {
                let before = bytes;
                bytes += len;
                before < IN_FLIGHT_BYTES as u64
            })
            .collect();
        let search = Search { area, purpose: Purpose::Prefetch, clean_only: false, robs: None };
        if self.evict_for(&needs, search) || self.areas[area].is_settling() {
            Attempt::Later
        } else {
            Attempt::NoRoom
        }
    }

    /// Where the buffer would need how much room, if it is worth prefetching.
    fn room_to_prefetch(&self, id: BufferId) -> Option<(AreaId, u64)> {
        let entry = &self.entries[id];
        let area = entry.area(Tier::Device)?;
        let len = entry.footprint(area);
        let is_wanted = entry.state.tier().is_some() && !entry.state.holds(Tier::Device);
        (is_wanted && entry.queue.is_empty() && len <= self.areas[area].capacity())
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
        while let Some((id, hint)) = self.prefetcher.hinted.pop_front() {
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
