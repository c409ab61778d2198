//! Making buffers, pinning them, and exchanging their contents.

use std::mem::swap;

use device_backend::{DevicePtr, Reservation};

use super::{Scheduler, area::AreaId, entry::Entry};
use crate::{
    BufferId, Error, Result, State, Tier,
    api::lent::Lent,
    file::FileCopy,
    space::{footprint, slabs::Shape},
    state::{Access, Event},
    tier::Tiers,
};

/// What a new buffer starts from.
pub(crate) enum Origin {
    Nothing,
    File(FileCopy),
    /// Device memory starts under a write lease, which stands for the work that its owner queued.
    Memory(Box<Lent>),
}

impl Scheduler {
    /// Fails if every id is taken. [`add_buffer`](Self::add_buffer) must follow under the same lock.
    pub(crate) fn check_vacancy(&self) -> Result<()> {
        let full = || Error::Invalid(format!("a store holds at most {} buffers", u32::MAX));
        self.entries.has_vacancy().then_some(()).ok_or_else(full)
    }

    pub(crate) fn add_buffer(
        &mut self,
        len: usize,
        name: Option<Box<str>>,
        origin: Origin,
    ) -> BufferId {
        let mut entry = Entry { len, name, references: 1, ..Entry::default() };
        match origin {
            Origin::Nothing => {}
            Origin::File(copy) => (entry.state, entry.file) = (State::lent(Tier::File), Some(copy)),
            Origin::Memory(lent) => {
                (entry.state, entry.lent) = (State::lent(lent.tier), Some(lent))
            }
        }
        let on_device = entry.state.is_in(Tier::Device);
        let id = self.entries.insert(entry);
        if on_device {
            self.step(id, Event::Grant(Tier::Device, Access::Write));
        }
        id
    }

    /// The buffer's copy in files that the store was lent, and its name.
    pub(crate) fn lent_copy(&self, id: BufferId) -> Result<(FileCopy, String)> {
        let entry = &self.entries[id];
        match entry.file.as_ref().filter(|_| entry.state.is_in_lent_file()) {
            Some(copy) => {
                Ok((copy.clone(), entry.name.as_deref().map_or_else(|| id.to_string(), Into::into)))
            }
            None => Err(Error::Invalid(format!(
                "nothing can be derived from {}, since its bytes aren't in a checkpoint or a lent \
                 file: it never came from one, or has been written to or discarded since",
                entry.describe(id)
            ))),
        }
    }

    /// How much of the host's budget is free, or would be once the buffer's old bytes had gone.
    pub(crate) fn host_room_for(&self, id: BufferId) -> u64 {
        let entry = &self.entries[id];
        let has_room = entry.state.holds(Tier::Host) && entry.area(Tier::Host).is_some();
        let own = if has_room { footprint(entry.len_in(Tier::Host) as u64) } else { 0 };
        self.spaces.host.longest(Shape::Any) + own
    }

    /// Gives a new buffer of at most half a page an address, if a shared page has one left.
    pub(crate) fn place_in_old_page(&mut self, id: BufferId) -> bool {
        let entry = &mut self.entries[id];
        entry.slot = self.spaces.stable.share(entry.len).map(Box::new);
        entry.slot.is_some()
    }

    pub(crate) fn place_in_new_page(&mut self, id: BufferId, page: Reservation, shared: bool) {
        let entry = &mut self.entries[id];
        entry.slot = Some(Box::new(self.spaces.stable.add(page, entry.len, shared)));
    }

    pub(crate) fn stable_budget(&self) -> u64 {
        self.spaces.budget(AreaId::Stable)
    }

    pub(crate) fn stable_ptr(&self, id: BufferId) -> Option<DevicePtr> {
        self.entries[id].slot.as_ref().map(|slot| slot.ptr)
    }

    /// Gives up a reference. Requests, leases and moves that are under way keep the buffer.
    pub(crate) fn release_buffer(&mut self, id: BufferId) {
        self.entries[id].references -= 1;
        self.changed.push(id);
    }

    pub(crate) fn pin(&mut self, id: BufferId, tier: Tier) {
        self.entries[id].pins[tier as usize] += 1;
        self.rank(id);
    }

    pub(crate) fn unpin(&mut self, id: BufferId, tier: Tier) {
        self.entries[id].pins[tier as usize] -= 1;
        self.rank(id);
        self.areas.iter_mut().for_each(|area| area.changed = true);
        self.unpark();
    }

    /// Both buffers are idle, equally long and not stable.
    pub(super) fn swap_contents(&mut self, ids: [BufferId; 2]) {
        ids.into_iter().for_each(|id| self.set_ranked(id, Tiers::NONE));
        if let Some([a, b]) = self.entries.pair(ids) {
            swap(&mut a.state, &mut b.state);
            swap(&mut a.rooms, &mut b.rooms);
            swap(&mut a.is_seated, &mut b.is_seated);
            swap(&mut a.file, &mut b.file);
            swap(&mut a.lent, &mut b.lent);
            swap(&mut a.coded, &mut b.coded);
            swap(&mut a.finding, &mut b.finding);
            swap(&mut a.is_doubted, &mut b.is_doubted);
            (a.prefetched, b.prefetched) = (Tiers::NONE, Tiers::NONE);
        }
        for id in ids {
            let [on_device, on_host] = &self.entries[id].rooms;
            self.spaces.device.set_owner(on_device, id);
            self.spaces.host.set_owner(on_host, id);
        }
        ids.into_iter().for_each(|id| self.rank(id));
    }
}
