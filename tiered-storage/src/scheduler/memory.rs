//! Giving one buffer its memory in a tier, and taking it back.

use std::{collections::HashSet, sync::Arc};

use device_backend::Reservation;

use super::{
    Effect, Scheduler,
    area::{AreaId, Space},
};
use crate::{
    BufferId, Tier,
    copy::Place,
    policy::News,
    space::stable::{PageId, Slot},
    tier::Tiers,
};

impl Scheduler {
    /// Says whether there was room.
    #[inline]
    pub(super) fn take_room(&mut self, id: BufferId, tier: Tier) -> bool {
        let entry = &mut self.entries[id];
        let Some(area) = entry.area(tier) else { return true };
        match (&mut self.areas[area].space, &entry.slot) {
            (Space::Extents(ranges), _) => match ranges.alloc(entry.len as u64) {
                Ok(extent) => entry.rooms[tier as usize] = Some(extent),
                Err(_) => return false,
            },
            (Space::Pages { used, capacity }, Some(slot)) => {
                let len = if self.pages.residents(slot.page) == 0 { slot.page_len } else { 0 };
                if len > *capacity - *used {
                    return false;
                }
                *used += len;
                self.pages.enter(slot.page);
            }
            (Space::Pages { .. }, None) => return false,
        }
        let used = match tier {
            Tier::Device => self.areas[AreaId::Device].used() + self.areas[AreaId::Stable].used(),
            _ => self.areas[area].used(),
        };
        let peak = &mut self.stats.tiers[tier as usize].peak;
        *peak = used.max(*peak);
        true
    }

    pub(super) fn release(&mut self, id: BufferId, tiers: Tiers) {
        tiers.iter().for_each(|tier| self.release_in(id, tier));
    }

    fn release_in(&mut self, id: BufferId, tier: Tier) {
        let entry = &mut self.entries[id];
        let Some(area) = entry.area(tier) else {
            match tier {
                Tier::File => entry.file = None,
                _ => self.effects.extend(entry.lent.take().map(|lent| Effect::Drop(lent))),
            }
            return;
        };
        entry.prefetched &= tier != Tier::Device;
        let area = &mut self.areas[area];
        area.leaving.remove(&id);
        area.changed = true;
        match (&mut area.space, &entry.slot, entry.rooms[tier as usize].take()) {
            (Space::Extents(ranges), _, Some(extent)) => _ = ranges.free(extent),
            (Space::Pages { used, .. }, Some(slot), _) if self.pages.leave(slot.page) => {
                *used -= slot.page_len;
                self.note_retired();
            }
            _ => {}
        }
    }

    pub(super) fn vacate(&mut self, slot: Slot) {
        self.pages.vacate(slot);
        self.note_retired();
    }

    /// The first retired page calls the worker, which then sees to all of them.
    fn note_retired(&mut self) {
        if self.pages.retired_count() == 1 {
            self.effects.push(Effect::Unmap);
        }
    }

    /// The pages that should be unmapped. Only the worker may ask.
    pub(crate) fn take_retired(&mut self) -> Vec<Arc<Reservation>> {
        self.pages.take_retired()
    }

    /// Where the buffer's memory in `tier` is, if it has any.
    #[inline(always)]
    pub(super) fn place(&self, id: BufferId, tier: Tier) -> Option<Place> {
        let entry = &self.entries[id];
        match (tier, entry.area(tier)) {
            (Tier::File, _) => entry.file.clone().map(Place::File),
            (_, None) => entry.lent.as_ref().map(|lent| lent.place.clone()),
            (_, Some(AreaId::Stable)) => entry.slot.as_ref().map(|slot| Place::Device(slot.ptr)),
            _ => Some(self.settings.bases.at(tier, entry.rooms[tier as usize].as_ref()?.offset())),
        }
    }

    /// Whether the buffer's room in `area` is not in a page that `seen` has counted already.
    #[inline]
    pub(super) fn counts(&self, id: BufferId, area: AreaId, seen: &mut HashSet<PageId>) -> bool {
        area != AreaId::Stable
            || self.entries[id].slot.as_ref().is_none_or(|it| seen.insert(it.page))
    }

    /// Tells the policies of copies that have become or ceased to be theirs to rank.
    #[inline]
    pub(super) fn rank(&mut self, id: BufferId) {
        let entry = &self.entries[id];
        let present = entry.state.present();
        let ranks =
            |tier| Tiers::only(tier).when(present.has(tier) && entry.pins[tier as usize] == 0);
        let tiers = ranks(Tier::Device) | ranks(Tier::Host);
        // Even an empty stable buffer keeps its page mapped.
        let takes_room = entry.len > 0 || entry.slot.is_some();
        self.set_ranked(id, tiers.when(entry.plans == 0 && takes_room));
    }

    #[inline]
    pub(super) fn set_ranked(&mut self, id: BufferId, tiers: Tiers) {
        let entry = &mut self.entries[id];
        for tier in [Tier::Device, Tier::Host] {
            if tiers.has(tier) != entry.ranked.has(tier)
                && let Some(area) = entry.area(tier)
            {
                let journal = &mut self.areas[area].journal;
                if tiers.has(tier) {
                    journal.note(News::Entered(id, entry.len));
                    entry.ranked = entry.ranked | Tiers::only(tier);
                } else {
                    journal.note(News::Left(id));
                    entry.ranked = entry.ranked - Tiers::only(tier);
                }
            }
        }
    }
}
