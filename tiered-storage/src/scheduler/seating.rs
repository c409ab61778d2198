//! Where a leased copy lies on a host that has coded ones.
//!
//! A leased copy can't move, so one that lay wherever the coded copies had left a hole would be in
//! the way of later leases. Instead it gets a *seat*: the room that it would get if the host held only
//! the copies that were seated before it. Whatever lies there trades places with it, and it is
//! decoded in place. So a lease needs no more room than its plain bytes, and no other tier.

use std::{mem, ops::Range};

use pool_alloc::Extent;

use super::{
    BufferMove, RequestId, Scheduler,
    area::{AreaId, Need},
    batches::{Cause, Owner},
    entry::{Entry, NextRoom},
};
use crate::{
    BufferId, Move,
    Tier::Host,
    space::{room::Room, slabs::Shape},
    state::{self, Event, Goal, Verdict},
};

/// Finding a seat takes a look at every buffer. Among more than this, that is too slow for a lease
/// that has nothing to decode.
const MOST_FOR_PLAIN: usize = 4096;

pub(super) enum Seating {
    /// Its move has started.
    Moves,
    /// A slab must be pinned first.
    Waits,
    /// It lies in its seat, or there is none.
    Stays,
}

enum Place {
    /// A seat starts at this offset.
    Seat(u64),
    /// This slab has no seat, and once it is empty it can make way for one that has.
    InTheWay(Range<u64>),
}

impl Scheduler {
    /// Whether the owner is a lease for which the copy should be seated. A host that is mostly empty
    /// has room anyway, and one that holds more than it could plain evicts as usual.
    #[inline]
    pub(super) fn wants_seat(&self, id: BufferId, owner: &Owner) -> bool {
        let (host, saved) = (&self.spaces.host, self.stats.tiers[Host as usize].saved);
        (saved > 0 || self.has_seated)
            && (host.budget() / 4..=host.budget()).contains(&(host.used() + saved))
            && matches!((owner.cause, owner.shape), (Cause::Request(_), Shape::OnePiece))
            && self.entries[id].next_room.is_none()
    }

    /// Says whether a copy that could be leased where it lies moves to a seat first.
    pub(super) fn seat_plain(&mut self, id: BufferId, owner: &Owner) -> bool {
        let entry = &self.entries[id];
        // One that keeps coming back for leases would pay for the move each time.
        let is_due = !entry.is_seated
            && entry.host_uses == 0
            && self.entries.len() <= MOST_FOR_PLAIN
            && self.wants_seat(id, owner);
        let it = is_due.then(|| self.shift_of(entry, id)).flatten();
        it.is_some_and(|it| matches!(self.seat(id, it, owner, false), Seating::Moves))
    }

    /// Nothing can be evicted for the head of the line. Says whether it gets a seat all the same.
    pub(super) fn seat_as_last_resort(&mut self, id: RequestId, head: Need) -> bool {
        let Some(buffer) = head.buffer.filter(|_| head.shape == Shape::OnePiece) else {
            return false;
        };
        let entry = &self.entries[buffer];
        let Some(it) = self.shift_of(entry, buffer).filter(|_| entry.is_unfit_for_lease()) else {
            return false;
        };
        let owner = Owner::of(id, &self.requests[&id].command);
        match self.seat(buffer, it, &owner, true) {
            // The request leaves the line, and finds its buffer moving.
            Seating::Moves => self.rewind(id),
            Seating::Waits => {}
            Seating::Stays => return false,
        }
        true
    }

    /// The head of the line isn't on the host, where coded copies have left it no one hole. Says
    /// whether it comes in pieces, to be seated from there.
    pub(super) fn fetch_for_seat(&mut self, id: RequestId, buffer: BufferId) -> bool {
        let (command, state) = (&self.requests[&id].command, self.entries[buffer].state);
        let (goal, mut owner) = (command.goal, Owner::of(id, command));
        if !state.has_data() || state.holds(Host) || !self.wants_seat(buffer, &owner) {
            return false;
        }
        owner.shape = Shape::Any;
        let Verdict::Needs(it) = self.verdict(buffer, goal) else { return false };
        let has_started = self.try_start(buffer, it, &owner);
        if has_started {
            self.rewind(id);
        }
        has_started
    }

    /// Whether the head of the line may need nothing but a slab that is being pinned.
    pub(super) fn awaits_seat(&self, head: Need) -> bool {
        let is_unfit = |id| self.entries[id].is_unfit_for_lease();
        head.shape == Shape::OnePiece
            && head.buffer.is_some_and(is_unfit)
            && self.spaces.host.is_pinning()
    }

    /// Starts `it`, which moves the buffer's copy within the host, towards a seat.
    #[cold]
    pub(super) fn seat(&mut self, id: BufferId, it: Move, owner: &Owner, is_last: bool) -> Seating {
        let (entry, host) = (&self.entries[id], &self.spaces.host);
        let len = entry.footprint(AreaId::Host);
        let more = len - extents(entry).map(|it| it.end - it.start).sum::<u64>();
        if self.shift_of(entry, id).is_none() || host.used() + more > host.budget() {
            return Seating::Stays;
        }
        let fits_twice = host.used() + len <= host.budget();
        self.has_seated |= entry.coded.has(Host);
        let start = match self.find_place(id, len, is_last) {
            Some(Place::Seat(start)) => start,
            Some(slab @ Place::InTheWay(_)) => return self.trade_places(id, slab, it, owner),
            None => return Seating::Stays,
        };
        let (seat, entry) = (start..start + len, &mut self.entries[id]);
        if !entry.is_unfit_for_lease() && extents(entry).eq([seat.clone()]) {
            entry.is_seated = true;
            return Seating::Stays;
        }
        if let Some(extent) =
            fits_twice.then(|| self.spaces.host.take_at(id, seat.clone())).flatten()
        {
            let room = NextRoom { room: Room::One(extent), is_coded: false, is_seat: true };
            entry.next_room = Some(Box::new(room));
            let has_started = self.try_start(id, it, owner);
            debug_assert!(has_started, "it has its room");
            return Seating::Moves;
        }

        if self.spaces.host.is_pinned_at(start) && self.spaces.host.pinned_free() >= more {
            return self.trade_places(id, Place::Seat(start), it, owner);
        }
        let neighbour = self.others_in(&seat, id).next();
        let neighbour = neighbour.map(|id| self.entries[id].footprint(AreaId::Host));
        let host = &mut self.spaces.host;
        match host.is_pinning() || neighbour.is_some_and(|len| host.grow_for_neighbour(len)) {
            true => Seating::Waits,
            false => Seating::Stays,
        }
    }

    /// The best that there is, in the order of the memory that it wastes. It may add a slab.
    fn find_place(&mut self, id: BufferId, len: u64, is_last_resort: bool) -> Option<Place> {
        let near = extents(&self.entries[id]).next()?.start;
        let fixed = self.fixed(id, |entry| entry.is_seated);
        let find = |this: &Self, fixed: &[_], is_picky| {
            this.spaces.host.find_seat(len, fixed, is_picky, near).map(Place::Seat)
        };
        let grow = |this: &mut Self, is_last_resort| {
            let has_grown = this.spaces.host.grow_for_seat(len, is_last_resort);
            has_grown.then(|| find(this, &fixed, true)).flatten()
        };
        find(self, &fixed, true)
            .or_else(|| grow(self, false))
            .or_else(|| self.spaces.host.slab_to_empty(&fixed).map(Place::InTheWay))
            .or_else(|| find(self, &fixed, false))
            .or_else(|| find(self, &self.fixed(id, |_| false), false))
            .or_else(|| is_last_resort.then(|| grow(self, true)).flatten())
    }

    /// In order, the host memory of other buffers that can't move now, or that `stays`.
    fn fixed(&self, id: BufferId, stays: fn(&Entry) -> bool) -> Vec<Range<u64>> {
        let held = self.old_rooms.values().flatten().flat_map(|room| room.iter());
        let mut fixed: Vec<_> = held.map(Extent::range).chain(self.spaces.host.vacated()).collect();
        for (other, entry) in self.entries.iter().filter(|it| it.0 != id && it.1.state.holds(Host))
        {
            if stays(entry) || self.shift_of(entry, other).is_none() {
                fixed.extend(extents(entry));
                fixed.extend(
                    entry.next_room.iter().flat_map(|it| it.room.iter().map(Extent::range)),
                );
            }
        }
        fixed.sort_unstable_by_key(|it| it.start);
        fixed
    }

    /// The move within the host, if nothing uses the buffer's room there or is about to free it.
    fn shift_of(&self, entry: &Entry, id: BufferId) -> Option<Move> {
        let is_idle = !entry.rooms[Host as usize].is_empty()
            && !entry.state.is_borrowed()
            && entry.eviction.is_none()
            && !self.areas[AreaId::Host].leaving.contains(&id);
        match is_idle.then(|| state::step(entry.state, Event::Want(Goal::Relocate)).1.verdict) {
            Some(Verdict::Needs(it)) => Some(it),
            _ => None,
        }
    }

    fn others_in(&self, range: &Range<u64>, id: BufferId) -> impl Iterator<Item = BufferId> {
        let is_inside = |it: Range<u64>| it.start < range.end && range.start < it.end;
        self.entries
            .iter()
            .filter(move |it| it.0 != id && extents(it.1).any(is_inside))
            .map(|it| it.0)
    }

    /// Starts the batch that clears the place, and puts the buffer there if it is a seat. All have
    /// their new rooms from now on, and nobody looks at those until it has ended.
    fn trade_places(&mut self, id: BufferId, place: Place, it: Move, owner: &Owner) -> Seating {
        let (range, seated) = match place {
            Place::Seat(start) => {
                (start..start + self.entries[id].footprint(AreaId::Host), Some(id))
            }
            Place::InTheWay(slab) => (slab, None),
        };
        let ids: Vec<_> = [id].into_iter().chain(self.others_in(&range, id)).collect();
        let sources: Vec<_> = ids.iter().map(|&id| self.copy_in(id, Host)).collect();
        let take = |&id: &BufferId| (id, mem::take(&mut self.entries[id].rooms[Host as usize]));
        let mut rooms: Vec<_> = ids.iter().map(take).collect();
        let vacated = match seated {
            Some(_) => self.spaces.host.rearrange(range, &mut rooms),
            None => self.spaces.host.empty(range, &mut rooms),
        };
        seated.into_iter().for_each(|id| self.set_coded(id, Host, false));
        self.note_peak(Host);
        let mut items = Vec::new();
        for ((id, room), from) in rooms.into_iter().zip(sources) {
            let entry = &mut self.entries[id];
            (entry.rooms[Host as usize], entry.is_seated) = (room, seated == Some(id));
            self.step(id, Event::Start(it));
            self.areas[AreaId::Host].moves += 1;
            let to = self.copy_in(id, Host).expect("its slabs are pinned");
            items.push(BufferMove { id, from, to, through: None });
        }
        let batch = self.batches.in_place(it, owner, &*self.mover);
        batch.bytes = items.iter().map(|it| it.to.plain_len()).sum();
        (batch.at_stake, batch.items, batch.vacated) = (items.len(), items, vacated);
        Seating::Moves
    }
}

/// The offsets of a buffer's room on the host.
fn extents(entry: &Entry) -> impl Iterator<Item = Range<u64>> {
    entry.rooms[Host as usize].iter().map(Extent::range)
}
