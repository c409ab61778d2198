//! Serving an area's line: giving room to its head, and evicting until there is some.

use std::collections::HashSet;

use super::{
    Request, RequestId, Scheduler,
    area::{Area, AreaId, Need, Waiter},
    batches::Owner,
    victims::{Purpose, Search},
    waiting::Obstacle,
};
use crate::{
    Error, Tier,
    space::{footprint, slabs::Shape},
    state::{Goal, Verdict},
};

/// How far down the line evictions run ahead, so that write-backs overlap the loads before them.
const AHEAD_BYTES: u64 = 256 << 20;
const AHEAD_NEEDS: usize = 2048;
/// Each waiter that joins or is served may cause a search, so this bounds the cost of a long line.
const AHEAD_WAITERS: usize = 256;
/// Needs up to this length cost more in calls than in bytes, so their evictions are gathered.
const SMALL: u64 = 256 << 10;

impl Scheduler {
    pub(super) fn join_line(&mut self, area: AreaId, need: Need) {
        let area = &mut self.areas[area];
        area.line.push_back(need);
        area.changed |= area.line.len() <= AHEAD_WAITERS;
    }

    pub(super) fn serve_line(&mut self, area: AreaId) {
        while let Some(&head) = self.areas[area].line.front() {
            self.areas[area].refusal.take_if(|(refused, _)| *refused != head.waiter);
            if !self.try_serve(area, head) {
                return self.make_room(area, self.areas[area].line[0]);
            }
        }
        self.areas[area].refusal = None;
    }

    /// Says whether the head has left the line. If not, its length is brought up to date, since the
    /// form of a copy is only settled as its move starts.
    fn try_serve(&mut self, area: AreaId, head: Need) -> bool {
        let id = match head.waiter {
            Waiter::Request(id) => id,
            Waiter::Eviction(buffer) => {
                let served = self.serve_eviction(buffer);
                self.areas[area].line.drain(..usize::from(served));
                return served;
            }
        };
        let Some(member) = head.buffer else {
            let fits = self.spaces.longest(area, head.shape) >= head.len;
            if fits {
                self.restart(id);
            }
            return fits;
        };
        let request = &self.requests[&id];
        let (goal, owner) = (request.goal_for(member), Owner::of(id, &request.command));
        match goal.map_or(Verdict::Ready, |goal| self.verdict(member, goal)) {
            Verdict::Needs(it) if self.try_start(member, it, &owner) => {
                self.entries[member].watched = true;
                // An upload can be leased from its start.
                self.changed.extend(self.entries[member].arrival.is_some().then_some(member));
            }
            Verdict::Needs(it) => {
                self.areas[area].line[0].len = self.room_for(member, area, it, &owner);
                return false;
            }
            // Its state has changed while it stood in line.
            _ => self.look_again(id, member),
        }
        self.areas[area].line.pop_front();
        self.requests.entry(id).and_modify(|request| request.in_line[area] -= 1);
        true
    }

    /// Evicts for the head and those behind it, or finds out that the head can't be served.
    fn make_room(&mut self, area: AreaId, head: Need) {
        if area == AreaId::Host && (self.recoder.makes_room() || self.awaits_seat(head)) {
            return;
        }
        // While half of the line's victims are under way, more would leave one at a time.
        let Area { line, leaving, moves, .. } = &self.areas[area];
        if head.len <= SMALL
            && *moves >= 4
            && 2 * leaving.len() > line.len().clamp(8, AHEAD_WAITERS)
        {
            return;
        }
        let refusal = self.areas[area].refusal.as_ref().map(|(_, error)| error.clone());
        let needs =
            if refusal.is_some() { vec![head.len] } else { self.needs_ahead(area, head.shape) };
        let purpose = match head.waiter {
            Waiter::Eviction(id) if self.settings.can_spill => Purpose::Demotion(id),
            _ => Purpose::Demand,
        };
        let shape = self.shape_to_clear(area, head.len, head.shape);
        let search = Search { area, purpose, shape, clean_only: refusal.is_some(), preempts: None };
        if self.evict_for(&needs, search) {
            return;
        }
        if let Purpose::Demotion(id) = purpose {
            self.areas[area].line.pop_front();
            self.areas[area].changed = true;
            return self.divert_to_file(id);
        }
        if self.areas[area].is_settling() {
            return;
        }
        match head.waiter {
            Waiter::Request(id) => {
                let preempts = Some((id, head.buffer.is_none()));
                if self.evict_for(&[head.len], Search { preempts, ..search })
                    || self.clear(area, id)
                    || self.fill_on_disk(id)
                    || (area == AreaId::Host && self.find_one_piece(id, head))
                {
                    return;
                }
                match self.host_refusal(area).or(refusal) {
                    Some(error) => self.finish(id, Err(error)),
                    None => self.park(id, Obstacle::Room { area, asked: head.len }),
                }
            }
            Waiter::Eviction(_) if self.borrows_block(area, head.len) => {}
            Waiter::Eviction(id) => {
                self.areas[area].line.pop_front();
                self.areas[area].changed = true;
                let error =
                    self.host_refusal(area).unwrap_or(Error::NoSpillDir { asked: head.len });
                self.fail_eviction(id, error);
            }
        }
    }

    /// Slabs beyond the budget may have a hole that the budget has no room for. Then any victim helps.
    pub(super) fn shape_to_clear(&self, area: AreaId, len: u64, shape: Shape) -> Shape {
        let host = &self.spaces.host;
        let is_over = host.taken() > host.budget() && host.used() + len > host.budget();
        if area == AreaId::Host && is_over { Shape::Any } else { shape }
    }

    /// Why the host has less memory than its budget.
    fn host_refusal(&self, area: AreaId) -> Option<Error> {
        self.spaces.host.growth.refusal().filter(|_| area == AreaId::Host).cloned()
    }

    /// The last resorts for a host lease, in order: take a seat; pin a slab a little beyond the
    /// budget; evict and reload a copy that has no room to be joined or decoded; load the buffer in
    /// pieces and seat it from there.
    fn find_one_piece(&mut self, id: RequestId, head: Need) -> bool {
        if self.seat_as_last_resort(id, head) {
            return true;
        }
        if head.shape == Shape::OnePiece && self.spaces.host.grow_as_last_resort(head.len) {
            self.areas[AreaId::Host].changed = true;
            return true;
        }
        let Some(buffer) = head.buffer.filter(|_| head.shape == Shape::OnePiece) else {
            return false;
        };
        let is_first_try = |it: &mut Request| !std::mem::replace(&mut it.cleared, true);
        if self.entries[buffer].is_unfit_for_lease()
            && self.requests.get_mut(&id).is_some_and(is_first_try)
        {
            self.evict(buffer, AreaId::Host, true);
            self.rewind(id);
            return true;
        }
        self.fetch_for_seat(id, buffer)
    }

    /// The lengths that the front of the line needs room of one shape for, the head's first.
    fn needs_ahead(&self, area: AreaId, shape: Shape) -> Vec<u64> {
        let (mut spare, mut pages) = (self.spaces.longest(area, shape), HashSet::new());
        let (mut needs, mut bytes, mut waiters, mut last) = (Vec::new(), 0, 0, None);
        for need in
            self.areas[area].line.iter().take(AHEAD_NEEDS).take_while(|it| it.shape == shape)
        {
            waiters += usize::from(last.replace(need.waiter) != Some(need.waiter));
            if waiters > AHEAD_WAITERS || (bytes >= AHEAD_BYTES && needs.len() >= 2) {
                break;
            }
            if need.buffer.is_some_and(|id| !self.counts(id, area, &mut pages)) {
                continue;
            }
            // A tally counts the free room itself.
            if need.len <= spare && !needs.is_empty() && shape == Shape::OnePiece {
                spare -= need.len;
            } else {
                needs.push(need.len);
                bytes += need.len;
            }
        }
        needs
    }

    /// Sends a gather that finds no room on the host to disk, and says whether it was one.
    fn fill_on_disk(&mut self, id: RequestId) -> bool {
        let goal = self.requests.get_mut(&id).map(|request| &mut request.command.goal);
        let Some(goal) =
            goal.filter(|it| **it == Goal::Fill(Tier::Host) && self.settings.can_spill)
        else {
            return false;
        };
        *goal = Goal::Fill(Tier::File);
        self.rewind(id);
        true
    }

    /// A set's own buffers may lie so that the rest of it can't fit. Asks, once, for one hole that
    /// holds them all, even at the price of moving some out and in again.
    fn clear(&mut self, area: AreaId, id: RequestId) -> bool {
        let Some(request) = self.requests.get_mut(&id) else { return false };
        if request.members.len() == 1
            || area != AreaId::Device
            || std::mem::replace(&mut request.cleared, true)
        {
            return false;
        }
        let members = request.members.iter().map(|&member| &self.entries[member]);
        let movable = members.filter(|it| it.area(area.tier()) == Some(area) && !it.is_held(area));
        let len = movable.map(|entry| footprint(entry.len as u64)).sum();
        request.leave_lines(id, &mut self.areas);
        request.in_line[area] = 1;
        self.areas[area].line.push_front(Need {
            waiter: Waiter::Request(id),
            buffer: None,
            len,
            shape: Shape::OnePiece,
        });
        true
    }
}
