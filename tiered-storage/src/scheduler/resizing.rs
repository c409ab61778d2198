//! Changing the device's budget, and evicting the buffers that then lie beyond it.

use std::{collections::BTreeSet, mem, ops::Range};

use super::{Effect, Grant, Reply, Scheduler, area::AreaId};
use crate::{BufferId, Error, Result, Tier, space::room::Room};

/// What is left to do since the budget fell.
#[derive(Default)]
pub(super) struct Shrinking {
    /// The offsets of the stranded rooms, but for those whose bytes have found no other place.
    to_clear: BTreeSet<u64>,
    /// Why some haven't.
    error: Option<Error>,
    /// Those who wait until only leases and pins hold memory beyond the budget.
    replies: Vec<Box<dyn Reply>>,
    /// Those who only wait for the memory to go back.
    answered: Vec<(Box<dyn Reply>, Result<Grant>)>,
    /// Whether an [`Effect::Shrink`] is on its way.
    is_announced: bool,
}

/// The device memory that must stay, and who waits for the rest to go.
pub(crate) struct Needed {
    pub(crate) budget: u64,
    /// In order.
    pub(crate) stranded: Vec<Range<u64>>,
    pub(crate) replies: Vec<(Box<dyn Reply>, Result<Grant>)>,
}

impl Scheduler {
    /// Without the stable budget and the stranded rooms, which the statistics add to it.
    pub(crate) fn device_budget(&self) -> u64 {
        self.spaces.device.budget()
    }

    /// There must be memory behind the first `budget` bytes from `base` on.
    pub(crate) fn set_device_budget(&mut self, budget: u64, base: u64, reply: Box<dyn Reply>) {
        let rooms = self.entries.iter().map(|(_, it)| &it.rooms[Tier::Device as usize]);
        self.spaces.device.set_budget(budget, base, rooms);
        self.shrinking.to_clear = self.spaces.device.stranded().map(|it| it.start).collect();
        self.shrinking.error = None;
        self.shrinking.replies.push(reply);
        self.areas[AreaId::Device].journal.resize(budget);
        self.areas[AreaId::Device].changed = true;
        self.plans.look_ahead = self.spaces.look_ahead(self.settings.look_ahead);
        self.unpark();
    }

    /// Evicts the stranded buffers that can go, and says whether that gave the scheduler more to do.
    #[inline]
    pub(super) fn clear_stranded(&mut self) -> bool {
        (!self.shrinking.to_clear.is_empty() || !self.shrinking.replies.is_empty())
            && self.evict_stranded()
    }

    #[cold]
    fn evict_stranded(&mut self) -> bool {
        let (area, mut is_waiting) = (AreaId::Device, false);
        for offset in self.shrinking.to_clear.clone() {
            let Some(id) = self.spaces.device.stranded_at(offset) else { continue };
            let entry = &self.entries[id];
            if entry.queue.is_empty() && entry.can_give_way(area) {
                self.evict(id, area, true);
            }
            let entry = &self.entries[id];
            // A lease on the host keeps a modified copy from being written there.
            let is_held = entry.is_held(area)
                || (entry.state.is_leased() && !entry.state.is_clean(Tier::Device));
            is_waiting |= !is_held && self.shrinking.to_clear.contains(&offset);
        }
        if !is_waiting && !self.shrinking.replies.is_empty() {
            let Shrinking { error, replies, answered, .. } = &mut self.shrinking;
            let outcome = || error.clone().map_or_else(|| Ok(Grant::default()), Err);
            answered.extend(replies.drain(..).map(|reply| (reply, outcome())));
            self.announce_shrinking();
        }
        !self.changed.is_empty() || self.areas.iter().any(|area| area.changed)
    }

    /// A victim stays on the device. If it is stranded, it is left there until the next change.
    pub(super) fn give_up_clearing(&mut self, id: BufferId, error: &Error) {
        let entry = &self.entries[id];
        if entry.eviction.is_some_and(|it| it.tier == Tier::Device)
            && let Some(extent) = entry.rooms[Tier::Device as usize].first()
            && self.shrinking.to_clear.remove(&extent.offset())
        {
            self.shrinking.error = Some(error.clone());
        }
    }

    #[cold]
    pub(super) fn free_stranded(&mut self, room: Room) {
        room.iter().for_each(|extent| _ = self.shrinking.to_clear.remove(&extent.offset()));
        self.spaces.device.free_stranded(room);
        self.announce_shrinking();
    }

    fn announce_shrinking(&mut self) {
        if !mem::replace(&mut self.shrinking.is_announced, true) {
            self.effects.push(Effect::Shrink);
        }
    }

    /// The answer to [`Effect::Shrink`]. It holds until the budget is next set.
    pub(crate) fn needed_on_device(&mut self) -> Needed {
        self.shrinking.is_announced = false;
        let (device, replies) = (&self.spaces.device, mem::take(&mut self.shrinking.answered));
        Needed { budget: device.budget(), stranded: device.stranded().collect(), replies }
    }
}
