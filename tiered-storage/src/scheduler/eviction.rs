//! Evicting victims from their tier, or moving them elsewhere within it.

use super::{
    Scheduler,
    area::{Area, AreaId, Need, Waiter},
    batches::Owner,
    entry::{Entry, Eviction, Haste, NextRoom},
    victims::{self, Choice, Purpose, Search, View},
};
use crate::{
    BufferId, Error, Tier,
    space::{footprint, slabs::Shape},
    state::{Event, Goal, Verdict},
    tier::Tiers,
};

/// A search that has passed over more leased buffers than this sets them aside for later ones.
const MOST_LEASED: usize = 8;

impl Scheduler {
    /// Starts evictions that make room for as many of `needs` as it can, in order. Says whether the
    /// first of them gets some.
    pub(super) fn evict_for(&mut self, needs: &[u64], search: Search) -> bool {
        let Search { area, purpose, .. } = search;
        self.areas[area].journal.catch_up();
        let (entries, spaces, plans) = (&self.entries, &self.spaces, &self.plans);
        let view = View { entries, area: &self.areas[area], spaces, plans };
        let choice = victims::choose(view, needs, search);
        for &id in choice.leased.iter().filter(|_| choice.leased.len() > MOST_LEASED) {
            self.entries[id].set_aside = self.entries[id].set_aside | Tiers::only(area.tier());
            self.rank(id);
        }
        if area == AreaId::Host && !choice.windows.is_empty() {
            self.relocate(&choice, purpose == Purpose::Demand);
        }
        if area == AreaId::Device && !choice.victims.is_empty() {
            self.note_device_is_short();
        }
        choice.victims.iter().for_each(|&id| self.evict(id, area, purpose == Purpose::Demand));
        choice.served > 0
    }

    /// Moves the modified victims into the host's other holes, as far as those go. That costs less
    /// than the disk, and there may be none.
    fn relocate(&mut self, Choice { victims, windows, .. }: &Choice, urgent: bool) {
        let (mut fences, mut placed) = (Vec::new(), Vec::new());
        for extent in
            victims.iter().flat_map(|&id| self.entries[id].rooms[Tier::Host as usize].iter())
        {
            let overlaps = |it: &&std::ops::Range<u64>| {
                it.start < extent.range().end && extent.offset() < it.end
            };
            for window in windows.iter().filter(overlaps) {
                self.spaces.host.fence(extent, window.clone(), &mut fences);
            }
        }
        let fenced: u64 = fences.iter().map(pool_alloc::Extent::len).sum();
        for &id in victims {
            let (entry, host) = (&self.entries[id], &self.spaces.host);
            let (len, is_coded) = (entry.len_in(Tier::Host) as u64, entry.coded.has(Tier::Host));
            if !entry.state.is_clean(Tier::Host)
                && host.used() - fenced + footprint(len) <= host.budget()
                && self.areas[AreaId::Host].leaving.insert(id)
            {
                if let Verdict::Needs(it) = self.step(id, Event::Want(Goal::Relocate))
                    && let Some(room) = self.spaces.host.alloc_in_holes(id, len)
                {
                    self.entries[id].next_room =
                        Some(Box::new(NextRoom { room, is_coded, is_seat: false }));
                    placed.push((id, it));
                } else {
                    self.areas[AreaId::Host].leaving.remove(&id);
                }
            }
        }
        self.spaces.host.free(fences.into());
        for (id, it) in placed {
            self.try_start(id, it, &Owner::eviction(urgent));
        }
    }

    /// Starts an eviction, or hurries one that is under way. A clean, idle copy goes at once.
    pub(super) fn evict(&mut self, id: BufferId, area: AreaId, urgent: bool) {
        self.start_eviction(id, area, if urgent { Haste::Urgent } else { Haste::Background });
    }

    pub(super) fn start_eviction(&mut self, id: BufferId, area: AreaId, haste: Haste) {
        let (entry, tier) = (&mut self.entries[id], area.tier());
        let is_arriving = entry.state.is_arriving_in(tier);
        if self.areas[area].leaving.contains(&id) || !entry.state.present().has(tier) {
            entry.eviction.iter_mut().for_each(|it| it.haste = it.haste.max(haste));
            if haste == Haste::Urgent {
                entry.urgency.iter().for_each(crate::file::Urgency::raise);
            }
            return;
        }
        let has_host = entry.len == 0 || self.spaces.budget(AreaId::Host) > 0;
        let to = if tier == Tier::Device && has_host { Tier::Host } else { Tier::File };
        self.stats.evictions += 1;
        // A stale copy that streams still read is left to drain, and blocks no other tier.
        if entry.state.is_clean(tier) && !is_arriving {
            self.step(id, Event::Want(Goal::Evict { tier, to }));
        } else {
            entry.eviction = Some(Eviction { tier, to, in_line: false, haste });
            self.areas[area].leaving.insert(id);
            self.continue_eviction(id);
        }
    }

    pub(super) fn continue_eviction(&mut self, id: BufferId) {
        if self.entries[id].eviction.is_some_and(|it| !it.in_line) && !self.try_evicting(id, false)
        {
            self.set_in_line(id, true);
            let len = footprint(self.host_len(id) as u64);
            self.join_line(
                AreaId::Host,
                Need { waiter: Waiter::Eviction(id), buffer: Some(id), len, shape: Shape::Any },
            );
        }
    }

    /// The victim is at the head of the host's line. Says whether it can leave the line.
    pub(super) fn serve_eviction(&mut self, id: BufferId) -> bool {
        let served = self.try_evicting(id, true);
        self.set_in_line(id, !served);
        self.areas[AreaId::Host].line[0].len = footprint(self.host_len(id) as u64);
        served
    }

    /// The host has no room for a victim that has just left its line.
    pub(super) fn divert_to_file(&mut self, id: BufferId) {
        if let Some(eviction) = &mut self.entries[id].eviction {
            (eviction.to, eviction.in_line) = (Tier::File, false);
        }
        self.continue_eviction(id);
    }

    /// The victim stays. Whoever needed its room must do with clean copies.
    pub(super) fn fail_eviction(&mut self, id: BufferId, error: Error) {
        if self.entries[id].eviction.is_some_and(|it| it.haste == Haste::Optional) {
            self.write_behind_credit = 0;
            self.cancel_eviction(id);
            return;
        }
        if self.evict_upwards(id) {
            return;
        }
        self.give_up_clearing(id, &error);
        if let Some(area) = self.cancel_eviction(id) {
            area.refusal = area.line.front().map(|head| (head.waiter, error.clone()));
        }
        self.pause_prefetch(&error);
    }

    /// Sends a victim that the disk won't take to the device, if a host lease waits for its room and
    /// the device has some to spare.
    fn evict_upwards(&mut self, id: BufferId) -> bool {
        let (entry, area, shape) = (&self.entries[id], AreaId::Device, Shape::OnePiece);
        let is_for_lease = match self.areas[AreaId::Host].line.front().map(|head| head.waiter) {
            Some(Waiter::Request(request)) => self
                .requests
                .get(&request)
                .is_some_and(|it| matches!(it.command.goal, Goal::Lease(..))),
            _ => false,
        };
        if !is_for_lease
            || entry.eviction.is_none_or(|it| (it.tier, it.to) != (Tier::Host, Tier::File))
            || entry.area(Tier::Device) != Some(area)
            || !self.areas[area].line.is_empty()
        {
            return false;
        }
        let len = entry.footprint(area);
        if self.spaces.longest(area, shape) < len {
            let purpose = Purpose::Demand;
            self.evict_for(
                &[len],
                Search { area, purpose, shape, clean_only: true, preempts: None },
            );
        }
        let goal = Goal::Evict { tier: Tier::Host, to: Tier::Device };
        let Verdict::Needs(it) = self.step(id, Event::Want(goal)) else { return false };
        let has_started = self.try_start(id, it, &Owner::eviction(true));
        if let Some(eviction) = self.entries[id].eviction.as_mut().filter(|_| has_started) {
            eviction.to = Tier::Device;
        }
        has_started
    }

    /// Takes the eviction a step further. False if that needs room on the host, and there is none.
    fn try_evicting(&mut self, id: BufferId, has_turn: bool) -> bool {
        let Some(Eviction { tier, to, haste, .. }) = self.entries[id].eviction else {
            return true;
        };
        let Entry { state, pins, references, queue, .. } = &self.entries[id];
        let has_started =
            !state.present().has(tier) || state.moving().is_some_and(|it| it.to() != tier);
        let urgent = haste == Haste::Urgent;
        let is_forgotten = haste == Haste::Optional && *references == 0 && queue.is_empty();
        if (pins[tier as usize] > 0 || is_forgotten) && !has_started {
            self.cancel_eviction(id);
            return true;
        }
        match self.step(id, Event::Want(Goal::Evict { tier, to })) {
            Verdict::Busy if self.entries[id].state.present().has(tier) => {}
            Verdict::Needs(_) if to == Tier::File && !self.settings.can_spill => {
                self.fail_eviction(id, Error::NoSpillDir { asked: self.entries[id].len as u64 });
            }
            Verdict::Needs(it) if self.survey_first(id, it, &Owner::eviction(urgent)) => {}
            Verdict::Needs(_)
                if to == Tier::Host
                    && footprint(self.host_len(id) as u64) > self.spaces.budget(AreaId::Host) =>
            {
                self.entries[id].eviction.iter_mut().for_each(|it| it.to = Tier::File);
                return self.try_evicting(id, has_turn);
            }
            Verdict::Needs(it) => {
                let may_try =
                    has_turn || to == Tier::File || self.areas[AreaId::Host].line.is_empty();
                return may_try && self.try_start(id, it, &Owner::eviction(urgent));
            }
            Verdict::Leased => _ = self.cancel_eviction(id),
            _ => _ = self.end_eviction(id),
        }
        true
    }

    fn cancel_eviction(&mut self, id: BufferId) -> Option<&mut Area> {
        let area = self.end_eviction(id)?;
        let area = &mut self.areas[area];
        area.leaving.remove(&id);
        area.changed = true;
        Some(area)
    }

    fn end_eviction(&mut self, id: BufferId) -> Option<AreaId> {
        let entry = &mut self.entries[id];
        let eviction = entry.eviction.take()?;
        self.changed.push(id);
        entry.area(eviction.tier)
    }

    fn set_in_line(&mut self, id: BufferId, in_line: bool) {
        self.entries[id].eviction.iter_mut().for_each(|eviction| eviction.in_line = in_line);
    }
}
