//! Starting moves, and committing them when their batch has ended.

use std::{mem, sync::Arc};

use super::{
    Batch, BufferMove, Effect, Scheduler,
    area::AreaId,
    batches::{Cause, Owner},
    entry::NextRoom,
    seating::Seating,
    victims::{Purpose, Search},
};
use crate::{
    BufferId, Error, Move, Result, Tier,
    copy::{BufferCopy, Space},
    file::FileCopy,
    space::{
        footprint,
        slabs::{Shape, SlabId},
    },
    state::Event,
    tier::Tiers,
};

impl Scheduler {
    /// Starts a move that the state machine asked for, if there is room for it.
    #[inline(always)]
    pub(super) fn try_start(&mut self, id: BufferId, mut it: Move, owner: &Owner) -> bool {
        if it.is_within_host() && self.wants_seat(id, owner) {
            match self.seat(id, it, owner, false) {
                Seating::Moves => return true,
                Seating::Waits => return false,
                Seating::Stays => {}
            }
        }
        let is_coded = self.codes(&self.entries[id], it, owner);
        let is_put_off = it.to() == Tier::Host && self.takes_reserve(id, is_coded);
        if is_put_off || !self.take_room(id, it.to(), owner.shape, is_coded) {
            return false;
        }
        let caches = it.passes_host() && owner.caches && self.take_cache_room(id);
        if caches {
            it = it.through_host();
        }
        if owner.via.is_none() && !self.entries[id].is_doubted {
            it = it.promised();
        }
        self.step(id, Event::Start(it));
        for tier in [Tier::Device, Tier::Host] {
            if let Some(area) = self.entries[id].area(tier).filter(|_| it.tiers().has(tier)) {
                self.areas[area].moves += 1;
            }
        }

        let (len, to) = (self.entries[id].len, self.target_in(id, it.to()));
        let through = caches.then(|| self.target_in(id, Tier::Host));
        let is_unpinned = to.is_none() || matches!(through, Some(None));
        let unpinned = || BufferCopy::in_pieces(Space::Host, []);
        let item = BufferMove {
            id,
            from: match it.from() {
                Some(from) => self.copy_in(id, from),
                None => None,
            },
            to: to.unwrap_or_else(unpinned),
            through: through.map(|copy| Box::new(copy.unwrap_or_else(unpinned))),
        };
        let entry = &mut self.entries[id];
        let batch = self.batches.for_move(it, len, owner, &*self.mover);
        if it.tiers().has(Tier::File) && !owner.urgent {
            entry.urgency = Some(batch.urgency.clone());
        }
        if let Some(slot) = entry.slot.as_ref().filter(|_| it.to() == Tier::Device) {
            let page = self.spaces.stable.addresses(slot.page);
            if !batch.pages.last().is_some_and(|last| Arc::ptr_eq(last, page)) {
                batch.pages.push(page.clone());
            }
        }
        entry.arrival = batch.arrival_id;
        batch.is_unpinned |= is_unpinned;
        batch.bytes += len;
        batch.items.push(item);
        true
    }

    /// The copy that a move in flight makes in `tier`. `None` while its memory is being pinned.
    #[inline(always)]
    pub(super) fn target_in(&self, id: BufferId, tier: Tier) -> Option<BufferCopy> {
        let entry = &self.entries[id];
        if tier == Tier::Host
            && let Some(NextRoom { room, is_coded, .. }) = entry.next_room.as_deref()
        {
            let copy = self.copy_of(room, AreaId::Host, entry.stored_len(*is_coded))?;
            return Some(copy.coded_by(entry.code(*is_coded)));
        }
        self.copy_in(id, tier)
    }

    /// Room on the host for a copy of what comes from disk, if it costs nothing that is better.
    fn take_cache_room(&mut self, id: BufferId) -> bool {
        let (entry, area, shape) = (&self.entries[id], AreaId::Host, Shape::Any);
        let (len, is_coded) =
            (footprint(entry.len_in(Tier::File) as u64), entry.coded.has(Tier::File));
        if self.is_direct() || !self.areas[area].line.is_empty() || len > self.spaces.budget(area) {
            return false;
        }
        // Plans in turn stand for a whole program. If the device holds all of that, nothing leaves.
        let all_stay = self.prefetcher.planned_bytes <= self.spaces.device.budget();
        if entry.is_planned && self.plans.has_turns() && all_stay {
            return false;
        }
        // A load can't wait to see whether the reserve is needed, so the last survey decides.
        if self.recoder.has_paid && self.takes_reserve(id, is_coded) {
            return false;
        }
        let search =
            Search { area, purpose: Purpose::Cache, shape, clean_only: true, preempts: None };
        // In a cycle, keeping what came first hits as often as any other choice, and costs least.
        let may_evict = !entry.is_planned || (self.plans.has_resting() && !self.plans.rests(id));
        let found = self.take_room(id, Tier::Host, shape, is_coded)
            || (may_evict
                && self.evict_for(&[len], search)
                && self.take_room(id, Tier::Host, shape, is_coded));
        self.prefetcher.host_is_short |= !found;
        found
    }

    /// Launches the batches whose host memory is all there now.
    pub(super) fn launch_pinned(&mut self) {
        for mut batch in mem::take(&mut self.batches.unpinned) {
            let fill_in = |item: &mut BufferMove| {
                let copy = item.through.as_deref_mut().unwrap_or(&mut item.to);
                if copy.tier() == Tier::Host && copy.extents.is_empty() {
                    *copy = self.target_in(item.id, Tier::Host)?;
                }
                Some(())
            };
            match batch.items.iter_mut().try_for_each(fill_in) {
                Some(()) => self.effects.push(Effect::Launch(batch)),
                None => self.batches.unpinned.push(batch),
            }
        }
    }

    /// Ends the batches that wait for a slab which can't be had. Their owners try again.
    pub(super) fn abandon_batches_in(&mut self, slab: SlabId, error: &Error) {
        let unpinned = mem::take(&mut self.batches.unpinned);
        let needs_it =
            |batch: &Batch| batch.items.iter().any(|it| self.is_moving_into(it.id, slab));
        let (abandoned, others): (Vec<_>, _) = unpinned.into_iter().partition(needs_it);
        self.batches.unpinned = others;
        for mut batch in abandoned {
            let ids = self.commit(&mut batch, None);
            if let Cause::Prefetch(hint) = batch.cause {
                // A hint needs no host copy, so it goes on without. Plans pause.
                hint.into_iter().for_each(|hint| self.hint_again(&ids, batch.to, hint));
                let error = hint.is_none().then(|| error.clone());
                self.prefetch_ended(hint, ids.len(), batch.bytes, error);
            }
        }
    }

    /// An upload's copies couldn't all be queued, so no further lease may count on it.
    pub(crate) fn withdraw_promise(&mut self, batch: &Batch) {
        for item in &batch.items {
            self.step(item.id, Event::Withdrawn);
            self.entries[item.id].arrival = None;
        }
    }

    /// Nothing touches the batch's memory any more. A batch to a file brings a copy for each item.
    pub(crate) fn batch_ended(&mut self, mut batch: Batch, outcome: Result<Vec<FileCopy>>) {
        let error = outcome.as_ref().err().cloned();
        let ids = self.commit(&mut batch, outcome.ok());
        match (batch.cause, error) {
            (Cause::Prefetch(hint), error) => {
                self.prefetch_ended(hint, ids.len(), batch.bytes, error)
            }
            // A wake that is being undone has its error, and must wait for its other loads.
            (Cause::Request(id), _)
                if batch.to == Tier::Device
                    && self.requests.get(&id).is_some_and(|it| it.is_undoing()) => {}
            (Cause::Request(id), Some(error)) => self.finish(id, Err(error)),
            (Cause::Eviction, Some(error)) => {
                ids.into_iter().for_each(|id| self.fail_eviction(id, error.clone()));
            }
            (_, None) => {}
        }
    }

    /// Ends each move, as a success if there is a list of file copies. Returns the buffers.
    fn commit(&mut self, batch: &mut Batch, copies: Option<Vec<FileCopy>>) -> Vec<BufferId> {
        batch.arrival_id.and_then(|id| self.batches.arrivals.remove(&id));
        let (has_moved, mut copies) = (copies.is_some(), copies.into_iter().flatten());
        if let Some(from) = batch.source().filter(|_| has_moved) {
            for copy in batch.items.iter().filter_map(|it| it.through.as_ref()) {
                self.count_moved(from, Tier::Host, copy.plain_len(), copy.stored_len);
            }
            let stored = batch.items.iter().map(BufferMove::stored_len).sum();
            self.count_moved(from, batch.to, batch.bytes, stored);
        }
        // Their file copies go too, so that an extent is free by the time its move is reported.
        let ids: Vec<_> = batch.items.drain(..).map(|item| item.id).collect();
        if batch.is_in_place {
            self.spaces.host.give_back(mem::take(&mut batch.vacated));
        }
        let is_within_host = (batch.from, batch.to) == (Some(Tier::Host), Tier::Host);
        for (index, &id) in ids.iter().enumerate() {
            self.entries.prefetch(&ids, index);
            let entry = &mut self.entries[id];
            (entry.arrival, entry.urgency) = (None, None);
            if let Some(copy) = copies.next() {
                entry.file = Some(copy);
            }
            let tiers = entry.state.moving().map_or(Tiers::NONE, |it| it.tiers());
            for tier in [Tier::Device, Tier::Host] {
                if let Some(area) = entry.area(tier).filter(|_| tiers.has(tier)) {
                    self.areas[area].moves -= 1;
                    self.areas[area].changed = true;
                }
            }
            if is_within_host {
                self.end_relocation(id, has_moved);
            }
            let end = match has_moved {
                true => Event::Finished,
                false if index < batch.at_stake => Event::Spoiled,
                false => Event::Failed,
            };
            self.step(id, end);
            if (batch.from, batch.to) == (Some(Tier::Host), Tier::Device) {
                let entry = &mut self.entries[id];
                entry.is_doubted = !has_moved && entry.coded.has(Tier::Host);
                entry.host_uses = entry.host_uses.saturating_sub(1);
                self.recode_after_upload(id);
            } else if !has_moved && batch.from != Some(Tier::File) {
                self.forget_finding(id);
            } else if matches!(batch.from, None | Some(Tier::File)) && !batch.is_for_host_lease {
                self.recode_soon(id, true);
            }
        }
        self.changed.extend(ids.iter().rev());
        self.effects.extend(batch.via.take().map(|via| Effect::Drop(Box::new(via))));
        ids
    }
}
