//! Requests: one goal for a set of buffers, reached for all of them or for none.
//!
//! A request takes its place in every buffer's queue at once, so requests are ordered alike on all
//! buffers and can't wait for each other in a circle. One that finds a lease in its way leaves the
//! queues and is parked, so that it never blocks the thread that would drop that lease.

use std::time::{Duration, Instant};

use device_backend::Stream;

use super::{
    Effect, Grant, Scheduler,
    area::{Area, AreaId, Need, Waiter, footprint},
    jobs::Owner,
};
use crate::{
    BufferId, Error, Result, Tier,
    shared::Shared,
    state::{Access, Event, Goal, Verdict},
};

/// Older requests sort first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RequestId(u64);

/// What a caller asks for.
pub(crate) struct Wish {
    pub(crate) goal: Goal,
    pub(crate) buffers: Vec<BufferId>,
    /// The stream that the moves are ordered on, in place of the store's own.
    pub(crate) stream: Option<Stream>,
    pub(crate) reply: Box<dyn Reply>,
}

/// Where a request's outcome goes.
pub(crate) trait Reply: Send {
    /// Called without the lock. A grant of leases must be turned into something that drops them.
    fn send(self: Box<Self>, shared: &std::sync::Arc<Shared>, outcome: Result<Grant>);

    /// Whether nobody will see the outcome.
    fn is_detached(&self) -> bool;
}

pub(super) struct Request {
    pub(super) wish: Wish,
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
    patience: Duration,
}

pub(super) struct Parked {
    obstacle: Obstacle,
    deadline: Option<Instant>,
}

/// What a parked request waits for.
#[derive(Clone, Copy)]
pub(super) enum Obstacle {
    Lease(BufferId),
    Room { area: AreaId, asked: u64 },
}

impl Request {
    pub(super) fn leave_lines(&mut self, id: RequestId, areas: &mut [Area]) {
        for (area, count) in areas.iter_mut().zip(std::mem::take(&mut self.in_line)) {
            area.withdraw(Waiter::Request(id), count);
        }
    }
}

impl Scheduler {
    pub(crate) fn submit(&mut self, wish: Wish) {
        let id = RequestId(self.next_request);
        self.next_request += 1;
        let mut request = Request {
            members: wish.buffers.clone(),
            wish,
            behind: 0,
            todo: Vec::new(),
            waiting: 0,
            in_line: Default::default(),
            cleared: false,
            patience: self.settings.lease_timeout,
        };
        self.enqueue(id, &mut request);
        let checked = self.check(&request);
        if let (Ok(()), Goal::Lease(tier, _)) = (&checked, request.wish.goal) {
            request.members.iter().for_each(|&member| self.note_use(member, tier));
        }
        self.requests.insert(id, request);
        if let Err(error) = checked {
            self.finish(id, Err(error));
        }
    }

    /// Refuses what no amount of waiting would make possible.
    fn check(&self, request: &Request) -> Result<()> {
        let tier = match request.wish.goal {
            Goal::Lease(_, Access::Write) if request.members.len() < request.wish.buffers.len() => {
                return Err(Error::Invalid("a buffer is named twice in one write lease".into()));
            }
            Goal::Lease(tier, _) | Goal::MoveTo(tier) => tier,
            Goal::Load => Tier::Device,
            Goal::Evict { .. } | Goal::Discard => return Ok(()),
        };
        let mut totals = [(0u64, 0u64); AreaId::ALL.len()];
        for entry in request.members.iter().map(|&id| &self.entries[id]) {
            if let Some(area) = entry.area(tier) {
                let (asked, room) = &mut totals[area];
                *asked = asked.saturating_add(entry.len as u64);
                *room = room.saturating_add(footprint(entry.len as u64));
            }
        }
        for area in AreaId::ALL {
            let ((asked, room), budget) = (totals[area], self.areas[area].ranges.capacity());
            if room > budget {
                let what = match request.members[..] {
                    [id] => self.entries[id].describe(id),
                    _ => format!("a set of {} buffers", request.members.len()),
                };
                let asked = if asked > budget { asked } else { room };
                return Err(Error::TooLarge { what, tier, asked, budget, setting: area.setting() });
            }
        }
        Ok(())
    }

    fn enqueue(&mut self, id: RequestId, request: &mut Request) {
        let mut behind = 0;
        request.members.retain(|&member| {
            let queue = &mut self.entries[member].queue;
            let is_new = queue.last() != Some(&id);
            if is_new {
                behind += usize::from(!queue.is_empty());
                queue.push(id);
            }
            is_new
        });
        (request.behind, request.waiting, request.cleared) = (behind, 0, false);
        request.todo.clone_from(&request.members);
        self.runnable.push_back(id);
    }

    /// Takes a request out of every queue and line, and passes its turns on.
    fn dequeue(&mut self, id: RequestId, request: &mut Request) {
        request.leave_lines(id, &mut self.areas);
        for &member in &request.members {
            let entry = &mut self.entries[member];
            let Some(position) = entry.queue.iter().position(|&it| it == id) else { continue };
            entry.queue.remove(position);
            if position > 0 {
                continue;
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
        if let Some(request) = self.requests.get_mut(&id) {
            request.leave_lines(id, &mut self.areas);
            request.waiting = 0;
            request.todo.clone_from(&request.members);
            request.members.iter().for_each(|&member| self.entries[member].watched = false);
            self.advance_with(id, true);
        }
    }

    fn advance_with(&mut self, id: RequestId, jumps_line: bool) {
        let can_run = |request: &Request| request.behind == 0 && !self.parked.contains_key(&id);
        if !self.requests.get(&id).is_some_and(can_run) {
            return;
        }
        let Some(mut request) = self.requests.remove(&id) else { return };
        let outcome = self.pursue(id, &mut request, jumps_line);
        self.requests.insert(id, request);
        match outcome {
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
        let todo = std::mem::take(&mut request.todo);
        for &member in &todo {
            self.pursue_member(id, request, member, jumps_line)?;
        }
        if request.waiting == 0 && todo.len() < request.members.len() {
            // An older request may have evicted a member since it was found ready.
            for index in 0..request.members.len() {
                let member = request.members[index];
                self.pursue_member(id, request, member, jumps_line)?;
            }
        }
        Ok(request.waiting == 0)
    }

    #[inline]
    fn pursue_member(
        &mut self,
        id: RequestId,
        request: &mut Request,
        member: BufferId,
        jumps_line: bool,
    ) -> Result<(), Stop> {
        let goal = request.wish.goal;
        match self.verdict(member, goal) {
            Verdict::Ready => return Ok(()),
            Verdict::Leased => return Err(Stop::Parked(Obstacle::Lease(member))),
            Verdict::Empty => {
                let buffer = self.entries[member].describe(member);
                return Err(Stop::Failed(Error::Empty { buffer }));
            }
            Verdict::Busy | Verdict::Impossible => {
                let entry = &mut self.entries[member];
                entry.watched = true;
                if let (Goal::Lease(..), Some(urgency)) = (goal, &entry.urgency) {
                    urgency.raise();
                }
            }
            Verdict::Needs(it) => {
                let entry = &self.entries[member];
                let (area, len) = (entry.area(it.to()), entry.len as u64);
                if area.is_none() && !self.settings.can_spill {
                    return Err(Stop::Failed(Error::NoSpillDir { asked: len }));
                }
                let may_try = jumps_line || area.is_none_or(|it| self.areas[it].line.is_empty());
                if may_try && self.try_start(member, it, &Owner::of(id, &request.wish)) {
                    self.entries[member].watched = true;
                } else if let Some(area) = area {
                    let (waiter, len) = (Waiter::Request(id), footprint(len));
                    self.join_line(area, Need { waiter, buffer: Some(member), len });
                    request.in_line[area] += 1;
                }
            }
        }
        request.waiting += 1;
        Ok(())
    }

    /// What the state machine says to a request's goal. An eviction is never interrupted.
    #[inline]
    pub(super) fn verdict(&mut self, member: BufferId, goal: Goal) -> Verdict {
        match self.entries[member].eviction {
            Some(_) => Verdict::Busy,
            None => self.step(member, Event::Want(goal)),
        }
    }

    /// Ends a request. On success its goal must hold for every member.
    pub(super) fn finish(&mut self, id: RequestId, outcome: Result<()>) {
        let Some(mut request) = self.requests.remove(&id) else { return };
        if self.parked.remove(&id).is_some() {
            request.members.iter().for_each(|&member| self.release_buffer(member));
        }
        let wish = &mut request.wish;
        let outcome = outcome.and_then(|()| match wish.goal {
            Goal::Lease(..) if wish.reply.is_detached() => Err(Error::Invalid("detached".into())),
            Goal::Lease(tier, access) => {
                Ok(self.grant(std::mem::take(&mut wish.buffers), tier, access))
            }
            _ => Ok(Grant::default()),
        });
        self.dequeue(id, &mut request);
        // Its buffers may have been what a parked request found in the way.
        self.unpark();
        self.effects.push(Effect::Reply(request.wish.reply, outcome));
        self.effects.extend(request.wish.stream.map(|it| Effect::Drop(Box::new(it))));
    }

    /// Sets a request aside until a lease is dropped or another request lets go.
    pub(super) fn park(&mut self, id: RequestId, obstacle: Obstacle) {
        let Some(mut request) = self.requests.remove(&id) else { return };
        // The queues no longer keep its buffers alive.
        request.members.iter().for_each(|&member| self.entries[member].references += 1);
        self.dequeue(id, &mut request);
        let (now, patience) = (Instant::now(), request.patience);
        let deadline = now.checked_add(patience);
        self.requests.insert(id, request);
        // Younger requests could not evict its buffers until now. Waking older ones as well would
        // let two of them evict each other's for ever.
        self.unpark_from(id);
        self.parked.insert(id, Parked { obstacle, deadline });
        if patience.is_zero() {
            self.give_up(id, obstacle);
        } else if let Some(deadline) = deadline {
            self.set_alarm(deadline);
        }
    }

    fn set_alarm(&mut self, at: Instant) {
        if self.alarm.is_none_or(|set| at < set) {
            self.alarm = Some(at);
            self.effects.push(Effect::Alarm(at));
        }
    }

    /// Gives every parked request another try, oldest first.
    pub(super) fn unpark(&mut self) {
        self.unpark_from(RequestId(0));
    }

    fn unpark_from(&mut self, oldest: RequestId) {
        for (id, Parked { deadline, .. }) in self.parked.split_off(&oldest) {
            let Some(mut request) = self.requests.remove(&id) else { continue };
            if let Some(deadline) = deadline {
                request.patience = deadline.saturating_duration_since(Instant::now());
            }
            self.enqueue(id, &mut request);
            request.members.iter().for_each(|&member| self.entries[member].references -= 1);
            self.requests.insert(id, request);
        }
    }

    /// Fails the parked requests whose time is up.
    pub(crate) fn expire(&mut self) {
        let now = Instant::now();
        self.alarm = None;
        let deadline = |(&id, it): (&RequestId, &Parked)| Some((id, it.obstacle, it.deadline?));
        for (id, obstacle, at) in self.parked.iter().filter_map(deadline).collect::<Vec<_>>() {
            if at <= now { self.give_up(id, obstacle) } else { self.set_alarm(at) }
        }
    }

    fn give_up(&mut self, id: RequestId, obstacle: Obstacle) {
        let error = match obstacle {
            Obstacle::Lease(member) => Error::Leased {
                buffer: self.entries[member].describe(member),
                waited: self.settings.lease_timeout,
            },
            Obstacle::Room { area, asked } => self.no_room(area, asked),
        };
        self.finish(id, Err(error));
    }
}

enum Stop {
    Parked(Obstacle),
    Failed(Error),
}
