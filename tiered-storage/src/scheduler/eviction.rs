//! Seeing a victim out of its tier.

use super::{
    Scheduler,
    area::{Area, AreaId, Need, Waiter, footprint},
    batches::Owner,
    entry::{Entry, Eviction},
};
use crate::{
    BufferId, Error, Tier,
    state::{Event, Goal, Verdict},
};

impl Scheduler {
    /// Starts an eviction, or hurries one that is under way. A clean, idle copy goes at once.
    pub(super) fn evict(&mut self, id: BufferId, area: AreaId, urgent: bool) {
        let (entry, tier) = (&mut self.entries[id], area.tier());
        let is_arriving = entry.state.is_arriving_in(tier);
        if self.areas[area].leaving.contains(&id) || !entry.state.present().has(tier) {
            if urgent {
                entry.eviction.iter_mut().for_each(|eviction| eviction.urgent = true);
                entry.urgency.iter().for_each(crate::file::Urgency::raise);
            }
            return;
        }
        let fits_host = footprint(entry.len as u64) <= self.areas[AreaId::Host].capacity();
        let to = if tier == Tier::Device && fits_host { Tier::Host } else { Tier::File };
        self.stats.evictions += 1;
        // A stale copy that streams still read is left to drain, and blocks no other tier.
        if entry.state.is_clean(tier) && !is_arriving {
            self.step(id, Event::Want(Goal::Evict { tier, to }));
        } else {
            entry.eviction = Some(Eviction { tier, to, in_line: false, urgent });
            self.areas[area].leaving.insert(id);
            self.continue_eviction(id);
        }
    }

    pub(super) fn continue_eviction(&mut self, id: BufferId) {
        if self.entries[id].eviction.is_some_and(|it| !it.in_line) && !self.try_evicting(id, false)
        {
            self.set_in_line(id, true);
            let len = footprint(self.entries[id].len as u64);
            self.join_line(
                AreaId::Host,
                Need { waiter: Waiter::Eviction(id), buffer: Some(id), len },
            );
        }
    }

    /// The victim is at the head of the host's line. Says whether it can leave the line.
    pub(super) fn serve_eviction(&mut self, id: BufferId) -> bool {
        let served = self.try_evicting(id, true);
        self.set_in_line(id, !served);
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
        if let Some(area) = self.cancel_eviction(id) {
            area.refusal = area.line.front().map(|head| (head.waiter, error.clone()));
        }
        self.pause_prefetch(&error);
    }

    /// Takes the eviction a step further. False if that needs room on the host, and there is none.
    fn try_evicting(&mut self, id: BufferId, has_turn: bool) -> bool {
        let Some(Eviction { tier, to, urgent, .. }) = self.entries[id].eviction else {
            return true;
        };
        let Entry { state, pins, .. } = &self.entries[id];
        let has_started =
            !state.present().has(tier) || state.moving().is_some_and(|it| it.to() != tier);
        if pins[tier as usize] > 0 && !has_started {
            self.cancel_eviction(id);
            return true;
        }
        match self.step(id, Event::Want(Goal::Evict { tier, to })) {
            Verdict::Busy if self.entries[id].state.present().has(tier) => {}
            Verdict::Needs(_) if to == Tier::File && !self.settings.can_spill => {
                self.fail_eviction(id, Error::NoSpillDir { asked: self.entries[id].len as u64 });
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
