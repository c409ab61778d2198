//! Giving one buffer its memory in a tier, and taking it back.

use std::{collections::HashSet, mem, sync::Arc};

use device_backend::Reservation;

use super::{Effect, Scheduler, area::AreaId, entry::NextRoom, plans::Standing};
use crate::{
    BufferId, Result, Tier,
    copy::{BufferCopy, Extent, Space},
    policy::News,
    space::{
        room::Room,
        slabs::{Memory, Shape, SlabId},
        stable::{PageId, Slot},
    },
    tier::Tiers,
};

impl Scheduler {
    /// Says whether there was room. A copy that is on the host already gets a second room there.
    #[inline(always)]
    pub(super) fn take_room(
        &mut self,
        id: BufferId,
        tier: Tier,
        shape: Shape,
        is_coded: bool,
    ) -> bool {
        let entry = &mut self.entries[id];
        let len = entry.stored_len(is_coded) as u64;
        match entry.area(tier) {
            None => {
                self.set_coded(id, tier, is_coded);
                return true;
            }
            Some(AreaId::Device) => {
                let Some(room) = self.spaces.device.alloc(id, len, Shape::OnePiece) else {
                    return false;
                };
                entry.rooms[tier as usize] = room;
            }
            Some(AreaId::Stable) => {
                if !entry.slot.as_ref().is_some_and(|slot| self.spaces.stable.enter(slot)) {
                    return false;
                }
            }
            Some(AreaId::Host) if entry.next_room.is_some() => {}
            Some(AreaId::Host) => {
                self.spaces.host.growth.forget_old_refusal(|| self.clock.now());
                let host = &mut self.spaces.host;
                // Most stable buffers are a region's, which are never leased on the host.
                let room = match is_coded && entry.slot.is_none() {
                    true => host.alloc_compactly(id, len, entry.len as u64),
                    false => host.alloc(id, len, shape),
                };
                let Some(room) = room else { return false };
                host.grow_ahead(entry.len as u64);
                if entry.state.holds(tier) {
                    entry.next_room = Some(Box::new(NextRoom { room, is_coded, is_seat: false }));
                } else {
                    (entry.rooms[tier as usize], entry.is_seated) = (room, false);
                    self.set_coded(id, tier, is_coded);
                }
            }
        }
        self.note_peak(tier);
        true
    }

    #[inline(always)]
    pub(super) fn note_peak(&mut self, tier: Tier) {
        let used = match tier {
            Tier::Device => {
                let device = &self.spaces.device;
                device.used() + device.excess() + self.spaces.stable.used()
            }
            _ => self.spaces.host.in_rooms(),
        };
        let peak = &mut self.stats.tiers[tier as usize].peak;
        *peak = used.max(*peak);
    }

    /// A move within the host has ended. The room that doesn't hold the bytes goes, once no borrow
    /// can be reading it.
    pub(super) fn end_relocation(&mut self, id: BufferId, has_moved: bool) {
        let entry = &mut self.entries[id];
        let Some(mut other) = entry.next_room.take() else { return };
        if has_moved {
            mem::swap(&mut other.room, &mut entry.rooms[Tier::Host as usize]);
            entry.is_seated = other.is_seat;
            self.set_coded(id, Tier::Host, other.is_coded);
        }
        match has_moved && self.entries[id].state.is_borrowed() {
            true => self.old_rooms.entry(id).or_default().push(other.room),
            false => self.spaces.host.free(other.room),
        }
        self.areas[AreaId::Host].leaving.remove(&id);
    }

    /// Whether some of the host memory that the buffer's bytes are on their way to lies in `slab`.
    pub(super) fn is_moving_into(&self, id: BufferId, slab: SlabId) -> bool {
        let entry = &self.entries[id];
        let room =
            entry.next_room.as_ref().map_or(&entry.rooms[Tier::Host as usize], |it| &it.room);
        room.iter().any(|extent| SlabId::of(extent.offset()) == slab)
    }

    pub(super) fn release(&mut self, id: BufferId, tiers: Tiers) {
        tiers.iter().for_each(|tier| self.release_in(id, tier));
        if !self.entries[id].state.has_data() {
            self.forget_finding(id);
        }
    }

    fn release_in(&mut self, id: BufferId, tier: Tier) {
        self.set_coded(id, tier, false);
        let entry = &mut self.entries[id];
        let Some(area) = entry.area(tier) else {
            match tier {
                Tier::File => entry.file = None,
                _ => self.effects.extend(entry.lent.take().map(|lent| Effect::Drop(lent))),
            }
            return;
        };
        entry.prefetched = entry.prefetched - Tiers::only(tier);
        self.areas[area].leaving.remove(&id);
        self.areas[area].changed = true;
        if let Some(slabs) = self.spaces.slabs_mut(area) {
            match mem::take(&mut entry.rooms[tier as usize]) {
                room if slabs.is_stranded(&room) => self.free_stranded(room),
                room => slabs.free(room),
            }
        } else if entry.slot.as_ref().is_some_and(|slot| self.spaces.stable.leave(slot)) {
            self.note_retired();
        }
    }

    pub(super) fn vacate(&mut self, slot: Slot) {
        self.spaces.stable.vacate(slot);
        self.note_retired();
    }

    /// The first retired page calls the worker, which then sees to all of them.
    fn note_retired(&mut self) {
        if self.spaces.stable.retired_count() == 1 {
            self.effects.push(Effect::Unmap);
        }
    }

    /// The pages that should be unmapped. Only the worker may ask.
    pub(crate) fn take_retired(&mut self) -> Vec<Arc<Reservation>> {
        self.spaces.stable.take_retired()
    }

    /// Asks for the memory of the host's new slabs, and lets that of the old ones go.
    #[inline]
    pub(super) fn announce_slabs(&mut self) {
        let host = &mut self.spaces.host;
        if !host.to_unpin.is_empty() {
            self.effects.push(Effect::Unpin(mem::take(&mut host.to_unpin)));
        }
        // Like a move, each changes what there is room for when it ends.
        self.areas[AreaId::Host].moves += host.to_pin.len();
        if !host.to_pin.is_empty() {
            self.effects.push(Effect::Pin(mem::take(&mut host.to_pin)));
        }
    }

    /// The answer to [`Effect::Pin`]. After a refusal, the slab's buffers look for room again.
    pub(crate) fn slab_pinned(&mut self, slab: SlabId, memory: Result<Memory>) {
        self.areas[AreaId::Host].moves -= 1;
        self.areas[AreaId::Host].changed = true;
        match memory {
            Ok(memory) => {
                self.spaces.host.pinned(slab, memory);
                self.launch_pinned();
                self.launch_pinned_recodings(None);
            }
            Err(error) => {
                self.abandon_batches_in(slab, &error);
                self.launch_pinned_recodings(Some(slab));
                let (len, host) = (self.spaces.host.remove(slab), &mut self.spaces.host);
                host.growth.refused(host.taken(), len, error, self.clock.now());
            }
        }
    }

    /// Takes out the pinned memory that no buffer uses.
    pub(crate) fn trim(&mut self) -> Vec<Box<dyn Send>> {
        self.spaces.host.trim();
        mem::take(&mut self.spaces.host.to_unpin)
    }

    /// The buffer's copy in a tier where it holds memory. `None` while that is being pinned.
    #[inline(always)]
    pub(super) fn copy_in(&self, id: BufferId, tier: Tier) -> Option<BufferCopy> {
        let entry = &self.entries[id];
        let (len, code) = (entry.len_in(tier), entry.code(entry.coded.has(tier)));
        match (tier, entry.area(tier)) {
            (Tier::File, _) => {
                let space = entry.file.clone().map_or(Space::Spill, Space::File);
                Some(BufferCopy::on_disk(space, len).coded_by(code))
            }
            (_, None) => entry.lent.as_ref().map(|lent| lent.copy.clone()),
            (_, Some(AreaId::Stable)) => Some(BufferCopy::in_one_piece(
                Space::Stable,
                entry.slot.as_ref()?.ptr.addr(),
                entry.len,
            )),
            (_, Some(area)) => {
                Some(self.copy_of(&entry.rooms[tier as usize], area, len)?.coded_by(code))
            }
        }
    }

    #[inline(always)]
    pub(super) fn copy_of(&self, room: &Room, area: AreaId, len: usize) -> Option<BufferCopy> {
        let slabs = self.spaces.slabs(area)?;
        let space = if area == AreaId::Host { Space::Host } else { Space::Device };
        Some(match room {
            Room::One(extent) => BufferCopy::in_one_piece(space, slabs.address(extent)?, len),
            Room::Other(_) => BufferCopy::in_pieces(space, slabs.addresses(room, len)?),
        })
    }

    /// The memory that a lease gets, in a tier where it can be granted.
    #[inline(always)]
    pub(super) fn leased_extent(&self, id: BufferId, tier: Tier) -> Option<Extent> {
        let entry = &self.entries[id];
        match (entry.area(tier).and_then(|it| self.spaces.slabs(it)), &entry.rooms[tier as usize]) {
            (Some(slabs), Room::One(extent)) => {
                Some(Extent { start: slabs.address(extent)?, len: entry.len })
            }
            _ => Some(self.copy_in(id, tier)?.extents[0]),
        }
    }

    /// Whether the buffer's room in `area` is not in a page that `seen` has counted already.
    #[inline]
    pub(super) fn counts(&self, id: BufferId, area: AreaId, seen: &mut HashSet<PageId>) -> bool {
        area != AreaId::Stable
            || self.entries[id].slot.as_ref().is_none_or(|it| seen.insert(it.page))
    }

    /// Tells the policies or the plans of copies that have become or ceased to be theirs to rank.
    #[inline]
    pub(super) fn rank(&mut self, id: BufferId) {
        let entry = &self.entries[id];
        let present = entry.state.present() - entry.set_aside;
        let ranks =
            |tier| Tiers::only(tier).when(present.has(tier) && entry.pins[tier as usize] == 0);
        // Even an empty stable buffer keeps its page mapped.
        let takes_room = entry.len > 0 || entry.slot.is_some();
        self.set_ranked(id, (ranks(Tier::Device) | ranks(Tier::Host)).when(takes_room));
    }

    #[inline]
    pub(super) fn set_ranked(&mut self, id: BufferId, tiers: Tiers) {
        let entry = &mut self.entries[id];
        for tier in [Tier::Device, Tier::Host] {
            let Some(area) = entry.area(tier) else { continue };
            if entry.is_planned {
                let standing = match (tiers.has(tier), entry.state.is_clean(tier)) {
                    (false, _) => Standing::Absent,
                    (true, true) => Standing::Clean,
                    (true, false) => Standing::Modified,
                };
                self.plans.set_standing(id, area, standing);
            } else if tiers.has(tier) && !entry.ranked.has(tier) {
                self.areas[area].journal.note(News::Entered(id, entry.len_in(tier)));
                entry.ranked = entry.ranked | Tiers::only(tier);
            } else if !tiers.has(tier) && entry.ranked.has(tier) {
                self.areas[area].journal.note(News::Left(id));
                entry.ranked = entry.ranked - Tiers::only(tier);
            }
        }
    }
}
