//! Handing leases out and taking them back.

use device_backend::Event as StreamEvent;

use super::{Arrival, RequestId, Scheduler, area::AreaId};
use crate::{
    BufferId, Tier,
    copy::{BufferCopy, Extent},
    state::{Access, Event},
    tier::Tiers,
};

/// Leases that have been counted, in the order in which their buffers were named.
#[derive(Default)]
pub(crate) struct Grant {
    pub(crate) buffers: Vec<BufferId>,
    /// The memory of each lease.
    pub(crate) extents: Vec<Extent>,
    /// The fastest copy of each borrowed buffer, or the host's of each held one.
    pub(crate) copies: Vec<BufferCopy>,
    /// Stream work that must end before device memory is used.
    pub(crate) after: Vec<StreamEvent>,
    /// Uploads that must have been queued before the leases are handed out, and end before their use.
    pub(crate) arrivals: Vec<Arrival>,
}

impl Scheduler {
    /// Takes the request out of the buffers' queues on the way.
    pub(super) fn grant(
        &mut self,
        request: RequestId,
        buffers: Vec<BufferId>,
        tier: Tier,
        access: Access,
    ) -> Grant {
        let (mut extents, mut after) = (Vec::with_capacity(buffers.len()), Vec::new());
        let mut arrivals = Vec::new();
        for (index, &id) in buffers.iter().enumerate() {
            self.entries.prefetch(&buffers, index);
            self.step(id, Event::Grant(tier, access));
            self.note_lease(id, tier, access);
            let entry = &self.entries[id];
            extents.extend(self.leased_extent(id, tier));
            if let Some(arrival) = entry.arrival.filter(|it| arrivals.last() != Some(it)) {
                arrivals.push(arrival);
            }
            for event in entry.work_before(access).filter(|_| tier == Tier::Device) {
                // Neighbours mostly share their events. Waiting for one twice is only wasteful.
                if !after.iter().rev().take(4).any(|known| known == event) {
                    after.push(event.clone());
                }
            }
            self.leave_queue(request, id);
        }
        arrivals.sort_unstable();
        arrivals.dedup();
        let arrivals = arrivals.into_iter().map(|id| self.batches.arrival(id)).collect();
        Grant { buffers, extents, after, arrivals, ..Grant::default() }
    }

    /// Leases were dropped. Those on the device drain from `fence` until [`Self::leases_passed`].
    pub(crate) fn leases_dropped(
        &mut self,
        buffers: &[BufferId],
        tier: Tier,
        access: Access,
        fence: Option<&StreamEvent>,
    ) {
        for &id in buffers {
            self.step(id, Event::Dropped(tier, access));
            if let Some(fence) = fence {
                self.entries[id].fences.push((fence.clone(), access));
            }
            let entry = &mut self.entries[id];
            if entry.set_aside.has(tier) && !entry.state.is_leased_in(tier) {
                entry.set_aside = entry.set_aside - Tiers::only(tier);
                self.rank(id);
            }
            if tier == Tier::Host {
                self.recode_soon(id, self.entries[id].host_uses == 0);
            }
        }
        self.leases_changed(buffers);
        self.unpark();
    }

    /// Leases were dropped, and no stream uses their memory any more. `ok` is how that work ended.
    pub(crate) fn leases_ended(
        &mut self,
        buffers: &[BufferId],
        tier: Tier,
        access: Access,
        ok: bool,
    ) {
        self.leases_dropped(buffers, tier, access, None);
        for &id in buffers.iter().filter(|_| tier == Tier::Device) {
            self.step(id, Event::Passed { access, ok });
            if access == Access::Write {
                self.write_behind(id);
            }
        }
    }

    pub(crate) fn leases_passed(
        &mut self,
        buffers: &[BufferId],
        access: Access,
        fence: &StreamEvent,
        ok: bool,
    ) {
        for &id in buffers {
            self.step(id, Event::Passed { access, ok });
            let fences = &mut self.entries[id].fences;
            if let Some(index) = fences.iter().position(|(event, _)| event == fence) {
                fences.remove(index);
            }
            if access == Access::Write {
                self.write_behind(id);
            }
        }
        self.leases_changed(buffers);
    }

    /// Grants read leases on the host's copies as they are. Nobody needs their plain bytes there, so
    /// this has no bearing on how they are coded.
    pub(super) fn hold_on_host(&mut self, buffers: Vec<BufferId>) -> Grant {
        let mut copies = Vec::with_capacity(buffers.len());
        for &id in &buffers {
            self.step(id, Event::Grant(Tier::Host, Access::Read));
            copies.extend(self.copy_in(id, Tier::Host));
        }
        Grant { buffers, copies, ..Grant::default() }
    }

    /// Keeps the buffers' copies for the store's own reading, and says where the fastest are.
    pub(super) fn lend_to_store(&mut self, buffers: Vec<BufferId>) -> Grant {
        self.borrowed += buffers.len();
        let mut copies = Vec::with_capacity(buffers.len());
        for &id in &buffers {
            self.step(id, Event::Borrowed);
            copies.extend(self.entries[id].state.tier().and_then(|tier| self.copy_in(id, tier)));
        }
        Grant { buffers, copies, ..Grant::default() }
    }

    pub(crate) fn buffers_returned(&mut self, buffers: &[BufferId]) {
        for &id in buffers {
            self.step(id, Event::Returned);
            if !self.entries[id].state.is_borrowed() && !self.old_rooms.is_empty() {
                let rooms = self.old_rooms.remove(&id).unwrap_or_default();
                rooms.into_iter().for_each(|room| self.spaces.host.free(room));
            }
        }
        self.borrowed -= buffers.len();
        self.leases_changed(buffers);
        self.unpark();
    }

    /// Whether the end of a borrow could make room that leases and pins alone would leave.
    pub(super) fn borrows_block(&self, area: AreaId, asked: u64) -> bool {
        let (mut held, mut any) = (asked, false);
        for (id, entry) in self.entries.iter().take_while(|_| self.borrowed > 0) {
            if entry.is_held(area) {
                held = held.saturating_add(entry.len_in(area.tier()) as u64);
                any |= area == AreaId::Host && self.old_rooms.contains_key(&id);
            } else if entry.state.is_borrowed() && entry.state.holds(area.tier()) {
                any |= entry.area(area.tier()) == Some(area);
            }
        }
        any && held <= self.spaces.budget(area)
    }

    fn leases_changed(&mut self, buffers: &[BufferId]) {
        self.changed.extend(buffers);
        self.areas.iter_mut().for_each(|area| area.changed = true);
    }
}
