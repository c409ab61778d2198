//! Requests: one goal for a set of buffers, reached for all of them or for none.
//!
//! A request takes its place in every buffer's queue at once, so requests are ordered alike on all
//! buffers and can't wait for each other in a circle. One that finds a lease in its way leaves the
//! queues and is parked, so that it never blocks the thread that would drop that lease.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::{
    Command, Effect, Grant, Scheduler, Via,
    area::{Area, AreaId, Need, Waiter},
    batches::Owner,
    entry::Haste,
    refusals::Totals,
    waiting::Obstacle,
};
use crate::{
    BufferId, Error, Result, Tier,
    state::{Access, Event, Goal, Verdict},
};

/// Older requests sort first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RequestId(pub(super) u64);

pub(super) struct Request {
    pub(super) command: Command,
    /// What it pursues now: a fill first discards, a set that fits the host only if it is coded is
    /// first surveyed, and a failed wake undoes its loads.
    stage: Stage,
    /// The buffers, each once.
    pub(super) members: Vec<BufferId>,
    /// How many members have an earlier request in their queue.
    behind: usize,
    /// Members to put to the state machine.
    todo: Vec<BufferId>,
    /// Members that are watched or in line.
    waiting: usize,
    /// How many needs it has in each area's line.
    pub(super) in_line: [usize; AreaId::ALL.len()],
    /// Whether one hole for all its members has been asked for, since it last entered the queues.
    pub(super) cleared: bool,
    /// How much longer it may be parked. Time spent on disks and streams doesn't count.
    pub(super) patience: Duration,
    /// Since when it has had to wait.
    pub(super) stalled: Option<Instant>,
    /// For each buffer that a wake has loaded, the goal that puts it back.
    undo: HashMap<BufferId, Goal>,
}

enum Stage {
    Discarding,
    Surveying,
    Command,
    Undoing(Box<Error>),
}

impl Request {
    /// `None` if nothing is wanted of this member now.
    #[inline]
    pub(super) fn goal_for(&self, member: BufferId) -> Option<Goal> {
        match self.stage {
            Stage::Discarding => Some(Goal::Discard),
            Stage::Surveying => Some(Goal::Survey),
            Stage::Command => Some(self.command.goal),
            Stage::Undoing(_) => self.undo.get(&member).copied(),
        }
    }

    pub(super) fn is_undoing(&self) -> bool {
        matches!(self.stage, Stage::Undoing(_))
    }

    pub(super) fn leave_lines(&mut self, id: RequestId, areas: &mut [Area]) {
        for (area, count) in areas.iter_mut().zip(std::mem::take(&mut self.in_line)) {
            area.withdraw(Waiter::Request(id), count);
        }
    }
}

impl Scheduler {
    pub(crate) fn submit(&mut self, command: Command) {
        let id = RequestId(self.next_request);
        self.next_request += 1;
        let mut request = Request {
            members: command.buffers.clone(),
            command,
            stage: Stage::Command,
            behind: 0,
            todo: Vec::new(),
            waiting: 0,
            in_line: Default::default(),
            cleared: false,
            patience: self.settings.lease_timeout,
            stalled: None,
            undo: HashMap::new(),
        };
        let (goal, mut totals) = (request.command.goal, Totals::default());
        let has_spans =
            matches!(&request.command.via, Some(Via::Spans(it)) if it.tier() == Tier::Device);
        // All in one pass, since a large set's entries don't stay in the cache for a second.
        self.enqueue(id, &mut request, |this, member| {
            this.add_up(&mut totals, member, goal);
            match goal {
                Goal::Lease(tier, _) => this.note_use(member, tier),
                // This is the last chance for a plain copy to be encoded.
                Goal::Hold if !this.entries[member].coded.has(Tier::Host) => {
                    this.recode_soon(member, false);
                }
                _ if has_spans => this.note_exchange(member, goal),
                _ => {}
            }
        });
        let mut checked = self.check(&request, &totals);
        if checked.is_err() && totals.may_shrink {
            (request.stage, checked) = (Stage::Surveying, Ok(()));
        }
        self.requests.insert(id, request);
        if let Err(error) = checked {
            self.finish(id, Err(error));
        }
    }

    /// Calls `joined` for each member, once the request stands in its queue.
    pub(super) fn enqueue(
        &mut self,
        id: RequestId,
        request: &mut Request,
        mut joined: impl FnMut(&mut Self, BufferId),
    ) {
        let (mut behind, mut index) = (0, 0);
        request.members.retain(|&member| {
            self.entries.prefetch(&request.command.buffers, index);
            index += 1;
            let queue = &mut self.entries[member].queue;
            let is_new = queue.last() != Some(&id);
            if is_new {
                behind += usize::from(!queue.is_empty());
                queue.push(id);
                joined(self, member);
            }
            is_new
        });
        (request.behind, request.waiting, request.cleared) = (behind, 0, false);
        if behind > 0 {
            request.stalled.get_or_insert_with(|| self.clock.now());
        }
        if let Goal::Fill(_) = request.command.goal {
            // Others may have written to its buffers while it was out of their queues.
            request.stage = Stage::Discarding;
        }
        request.todo.clear();
        self.runnable.push_back(id);
    }

    /// Takes a request out of every queue and line, and passes its turns on.
    pub(super) fn dequeue(&mut self, id: RequestId, request: &mut Request) {
        request.leave_lines(id, &mut self.areas);
        request.members.iter().for_each(|&member| self.leave_queue(id, member));
    }

    #[inline(always)]
    pub(super) fn leave_queue(&mut self, id: RequestId, member: BufferId) {
        let entry = &mut self.entries[member];
        match entry.queue.iter().position(|&it| it == id) {
            None => return,
            Some(0) if entry.queue.len() == 1 => entry.queue.clear(),
            Some(0) => _ = entry.queue.remove(0),
            Some(later) => {
                entry.queue.remove(later);
                return;
            }
        }
        entry.watched = false;
        if let Some(&next) = entry.queue.first()
            && let Some(request) = self.requests.get_mut(&next)
        {
            request.behind -= 1;
            self.runnable.push_back(next);
        } else if entry.references == 0 {
            self.changed.push(member);
        }
    }

    /// A member that the request waited for is worth another look.
    pub(super) fn look_again(&mut self, id: RequestId, member: BufferId) {
        if let Some(request) = self.requests.get_mut(&id) {
            request.waiting -= 1;
            request.todo.push(member);
            if request.todo.len() == 1 {
                self.runnable.push_back(id);
            }
        }
    }

    pub(super) fn advance(&mut self, id: RequestId) {
        self.advance_with(id, false);
    }

    /// Starts over with every member, ahead of the line: a hole has been cleared for them.
    pub(super) fn restart(&mut self, id: RequestId) {
        self.rewind(id);
        self.advance_with(id, true);
    }

    /// Makes a request that has its turn look at every member afresh.
    pub(super) fn rewind(&mut self, id: RequestId) {
        if let Some(request) = self.requests.get_mut(&id) {
            request.leave_lines(id, &mut self.areas);
            request.waiting = 0;
            request.todo.clear();
            request.members.iter().for_each(|&member| self.entries[member].watched = false);
            self.runnable.push_back(id);
        }
    }

    fn advance_with(&mut self, id: RequestId, jumps_line: bool) {
        let can_run = |request: &Request| request.behind == 0 && !self.waiting.is_parked(id);
        if !self.requests.get(&id).is_some_and(can_run) {
            return;
        }
        let Some(mut request) = self.requests.remove(&id) else { return };
        let mut outcome = self.pursue(id, &mut request, jumps_line);
        let is_prepared =
            matches!((&outcome, &request.stage), (Ok(true), Stage::Discarding | Stage::Surveying));
        if is_prepared {
            if let Stage::Surveying = std::mem::replace(&mut request.stage, Stage::Command) {
                outcome = self.check_again(&request).map(|()| true).map_err(Stop::Failed);
            }
        } else if let Ok(false) = outcome {
            request.stalled.get_or_insert_with(|| self.clock.now());
        }
        self.requests.insert(id, request);
        match outcome {
            Ok(true) if is_prepared => self.rewind(id),
            Ok(true) => self.finish(id, Ok(())),
            Ok(false) => {}
            Err(Stop::Parked(obstacle)) => self.park(id, obstacle),
            Err(Stop::Failed(error)) => self.finish(id, Err(error)),
        }
    }

    /// Says whether the goal now holds for every member at once.
    fn pursue(
        &mut self,
        id: RequestId,
        request: &mut Request,
        jumps_line: bool,
    ) -> Result<bool, Stop> {
        self.check_tables(request).map_err(Stop::Failed)?;
        if self.waiting.has_claims()
            && let Some(until) = self.held_back_until(id, request)
        {
            return Err(Stop::Parked(Obstacle::Turn(until)));
        }
        let mut todo = std::mem::take(&mut request.todo);
        // With nothing left to wait for, one look at them all is enough.
        let looks_at_all = request.waiting == 0;
        if looks_at_all {
            todo.clone_from(&request.members);
            // One that must wait for a lease has lost no data meanwhile. No lease comes after this.
            let discards =
                |id| !request.is_undoing() && request.goal_for(id) == Some(Goal::Discard);
            let mut doomed = todo.iter().take_while(|&&id| discards(id));
            if let Some(&leased) = doomed.find(|&&id| self.entries[id].state.is_leased()) {
                return Err(Stop::Parked(Obstacle::Lease(leased)));
            }
        }
        let owner = Owner::of(id, &request.command);
        for (index, &member) in todo.iter().enumerate() {
            self.entries.prefetch(&todo, index);
            self.pursue_member(id, request, member, &owner, jumps_line)?;
        }
        if request.waiting == 0 && !looks_at_all {
            // An older request may have evicted a member since it was found ready.
            return self.pursue(id, request, jumps_line);
        }
        Ok(request.waiting == 0)
    }

    /// Only leases and borrows hold memory after they end, and so can keep an older request waiting.
    fn held_back_until(&self, id: RequestId, request: &Request) -> Option<Instant> {
        let tier = match request.command.goal {
            Goal::Lease(tier, _) => Some(tier),
            Goal::Hold => Some(Tier::Host),
            Goal::Borrow => None,
            _ => return None,
        };
        self.waiting.held_back_until(id, tier, &request.members, self.clock.now())
    }

    #[inline(always)]
    fn pursue_member(
        &mut self,
        id: RequestId,
        request: &mut Request,
        member: BufferId,
        owner: &Owner,
        jumps_line: bool,
    ) -> Result<(), Stop> {
        let Some(goal) = request.goal_for(member) else { return Ok(()) };
        match self.verdict(member, goal) {
            Verdict::Ready if goal == Goal::Survey && self.can_shrink_now(member) => {
                self.survey(member, Tier::Device);
                self.entries[member].watched = true;
            }
            // Only at its first look: a copy that was made for it has only just got its room.
            Verdict::Ready
                if matches!(goal, Goal::Lease(Tier::Host, _))
                    && request.stalled.is_none()
                    && self.seat_plain(member, owner) =>
            {
                self.entries[member].watched = true;
            }
            Verdict::Ready => {
                return match (goal, &self.entries[member]) {
                    (Goal::Lease(tier, Access::Write), entry) if entry.is_read_only_in(tier) => {
                        Err(Stop::Failed(Error::ReadOnly { buffer: entry.describe(member), tier }))
                    }
                    _ => Ok(()),
                };
            }
            Verdict::Leased => return Err(Stop::Parked(Obstacle::Lease(member))),
            Verdict::Empty => {
                let buffer = self.entries[member].describe(member);
                return Err(Stop::Failed(Error::Empty { buffer }));
            }
            Verdict::Busy | Verdict::Impossible => {
                let entry = &mut self.entries[member];
                entry.watched = true;
                if let Some(urgency) =
                    entry.urgency.as_ref().filter(|_| request.command.is_urgent())
                {
                    urgency.raise();
                }
                if let Some(it) = entry.eviction.as_mut().filter(|_| request.command.is_urgent()) {
                    it.haste = Haste::Urgent;
                }
            }
            Verdict::Needs(it) => {
                let entry = &self.entries[member];
                let (area, len) = (entry.area(it.to()), entry.len as u64);
                if area.is_none() && !self.settings.can_spill {
                    return Err(Stop::Failed(Error::NoSpillDir { asked: len }));
                }
                if self.survey_first(member, it, owner) {
                    self.entries[member].watched = true;
                    request.waiting += 1;
                    return Ok(());
                }
                if goal == Goal::Load(Tier::Device) {
                    let evict = Goal::Evict { tier: Tier::Device, to: Tier::Host };
                    request
                        .undo
                        .entry(member)
                        .or_insert(it.from().map_or(Goal::Discard, |_| evict));
                }
                let may_try = jumps_line || area.is_none_or(|it| self.areas[it].line.is_empty());
                if may_try && self.try_start(member, it, owner) {
                    let entry = &mut self.entries[member];
                    if goal == Goal::Lease(Tier::Device, Access::Read) && entry.arrival.is_some() {
                        return Ok(());
                    }
                    entry.watched = true;
                } else if let Some(area) = area {
                    let (waiter, len) =
                        (Waiter::Request(id), self.room_for(member, area, it, owner));
                    self.join_line(
                        area,
                        Need {
                            waiter,
                            buffer: Some(member),
                            len,
                            shape: request.command.shape_in(area),
                        },
                    );
                    request.in_line[area] += 1;
                }
            }
        }
        request.waiting += 1;
        Ok(())
    }

    /// What the state machine says to a request's goal. An eviction is never interrupted.
    #[inline(always)]
    pub(super) fn verdict(&mut self, member: BufferId, goal: Goal) -> Verdict {
        if self.entries[member].eviction.is_some() {
            return Verdict::Busy;
        }
        match (self.step(member, Event::Want(goal)), goal) {
            (Verdict::Ready, Goal::Lease(Tier::Host, _))
                if self.entries[member].is_unfit_for_lease() =>
            {
                self.step(member, Event::Want(Goal::Relocate))
            }
            (Verdict::Ready, Goal::MoveTo(Tier::Host) | Goal::Hold)
                if self.entries[member].is_recoding =>
            {
                Verdict::Busy
            }
            (verdict, _) => verdict,
        }
    }

    /// Ends a request. On success its goal must hold for every member.
    pub(super) fn finish(&mut self, id: RequestId, outcome: Result<()>) {
        if let (Some(request), Err(error)) = (self.requests.get_mut(&id), &outcome)
            && !request.undo.is_empty()
            && !request.is_undoing()
        {
            request.stage = Stage::Undoing(Box::new(error.clone()));
            return self.rewind(id);
        }
        let Some(mut request) = self.requests.remove(&id) else { return };
        if self.waiting.end(id) {
            request.members.iter().for_each(|&member| self.release_buffer(member));
        }
        let outcome = match &request.stage {
            Stage::Undoing(cause) => Err((**cause).clone()),
            _ => outcome.and_then(|()| self.fulfil(id, &mut request)),
        };
        let is_use = matches!(request.command.goal, Goal::Lease(..) | Goal::Hold | Goal::Borrow);
        if let (Goal::Lease(..), Some(since)) = (request.command.goal, request.stalled) {
            self.stats.stalls += 1;
            self.stats.stall_time += self.clock.now().saturating_duration_since(since);
        }
        let unmaps = !is_use && request.members.iter().any(|&it| self.entries[it].slot.is_some());
        self.dequeue(id, &mut request);
        // Its buffers may have been what a parked request found in the way.
        self.unpark();
        let reply = if unmaps { Effect::ReplyUnmapped } else { Effect::Reply };
        self.effects.push(reply(request.command.reply, outcome));
        self.effects.extend(request.command.via.map(|it| Effect::Drop(Box::new(it))));
    }

    /// Does what the command was for, now that its goal holds.
    fn fulfil(&mut self, id: RequestId, request: &mut Request) -> Result<Grant> {
        let command = &mut request.command;
        let buffers = std::mem::take(&mut command.buffers);
        match (command.goal, &buffers[..]) {
            (Goal::Lease(..), _) if command.reply.is_detached() => {
                Err(Error::Invalid("detached".into()))
            }
            (Goal::Lease(tier, access), _) => {
                request.members.clear();
                Ok(self.grant(id, buffers, tier, access))
            }
            (Goal::Hold, _) => Ok(self.hold_on_host(buffers)),
            (Goal::Borrow, _) => Ok(self.lend_to_store(buffers)),
            // A region asks for this when it has written to its slabs with no lease.
            (Goal::Evict { .. }, _) => {
                buffers.iter().for_each(|&id| self.forget_finding(id));
                Ok(Grant::default())
            }
            (Goal::Idle, &[a, b]) => {
                self.swap_contents([a, b]);
                Ok(Grant::default())
            }
            _ => Ok(Grant::default()),
        }
    }
}

enum Stop {
    Parked(Obstacle),
    Failed(Error),
}
