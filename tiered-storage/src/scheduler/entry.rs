//! What the scheduler keeps for each buffer.

use std::{num::NonZeroU64, sync::Arc};

use device_backend::{Event, codec::Recipe};
use smallvec::SmallVec;

use super::{
    RequestId, area::AreaId, batches::ArrivalId, coding::Finding, write_behind::AfterWrite,
};
use crate::{
    BufferId, State, Tier,
    api::lent::Lent,
    file::{FileCopy, Urgency},
    space::{footprint, room::Room, stable::Slot},
    state::Access,
    tier::Tiers,
};

/// The fields that a lease from the host touches come first, and fill three cache lines.
#[derive(Default)]
#[repr(C, align(64))]
pub(super) struct Entry {
    pub(super) state: State,
    pub(super) len: usize,
    /// Its memory on the device and on the host.
    pub(super) rooms: [Room; 2],
    /// A stable buffer's place on the device, in place of a room.
    pub(super) slot: Option<Box<Slot>>,
    /// The caller's memory, for as long as it is this buffer's copy in its tier.
    pub(super) lent: Option<Box<Lent>>,

    /// The requests that name this buffer, oldest first. The first has the turn.
    pub(super) queue: SmallVec<[RequestId; 2]>,
    /// Where streams dropped the leases that are draining.
    pub(super) fences: SmallVec<[(Event, Access); 1]>,
    /// Of the upload that is in flight, if it can be leased.
    pub(super) arrival: Option<ArrivalId>,

    /// How many guards keep it from being evicted, by tier.
    pub(super) pins: [u32; 3],
    /// The handle and queued prefetches. With none of them, an idle entry is freed.
    pub(super) references: u32,
    /// Whether a plan ranks it, in place of the policies.
    pub(super) is_planned: bool,
    pub(super) eviction: Option<Eviction>,
    /// Whether the request with the turn waits for the state to change.
    pub(super) watched: bool,
    /// The tiers whose policy knows that the buffer is in them.
    pub(super) ranked: Tiers,
    /// The tiers where searches pass it over until its leases have ended.
    pub(super) set_aside: Tiers,
    /// The tiers that it was loaded into ahead of a use that hasn't come yet.
    pub(super) prefetched: Tiers,
    /// The tiers whose copy is coded, or is being made so. All of them follow the one finding.
    pub(super) coded: Tiers,
    /// How many more uploads it takes to show that nobody needs its plain bytes on the host.
    pub(super) host_uses: u8,
    /// Whether an upload of its coded copy has failed. Leases then wait for the outcome of the next.
    pub(super) is_doubted: bool,
    pub(super) was_leased_on_host: bool,
    /// Whether its host copy waits to be recoded, or is being.
    pub(super) is_recoding: bool,
    /// Whether its host copy was [seated](super::seating) where it lies.
    pub(super) is_seated: bool,
    pub(super) after_write: AfterWrite,

    /// What a survey has found in its present bytes.
    pub(super) finding: Finding,
    pub(super) file: Option<FileCopy>,
    /// Of the disk work that is in flight.
    pub(super) urgency: Option<Urgency>,
    pub(super) name: Option<Box<str>>,
    /// The other room on the host that its copy is moving to.
    pub(super) next_room: Option<Box<NextRoom>>,
    /// How many bytes scatters had read from disk in all, when one last read this buffer there.
    pub(super) last_miss: Option<NonZeroU64>,
}

/// The bytes at the start of an entry that are worth fetching ahead.
const HOT: usize = std::mem::offset_of!(Entry, finding);
const _: () = assert!(HOT <= 3 * 64 && size_of::<Entry>() == 4 * 64);

pub(super) struct NextRoom {
    pub(super) room: Room,
    pub(super) is_coded: bool,
    pub(super) is_seat: bool,
}

/// A buffer is on its way out of a tier, to make room.
#[derive(Clone, Copy)]
pub(super) struct Eviction {
    pub(super) tier: Tier,
    /// Where the bytes go if this is their only copy.
    pub(super) to: Tier,
    /// Whether it stands in line for room in `to`.
    pub(super) in_line: bool,
    pub(super) haste: Haste,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Haste {
    /// It is [written behind](super::write_behind), and nobody counts on its room.
    Optional,
    Background,
    Urgent,
}

impl Entry {
    /// Where its memory in `tier` is counted. Files and lent memory are not the scheduler's to divide.
    #[inline]
    pub(super) fn area(&self, tier: Tier) -> Option<AreaId> {
        match tier {
            _ if self.lent.as_ref().is_some_and(|lent| lent.tier == tier) => None,
            Tier::Device if self.slot.is_some() => Some(AreaId::Stable),
            Tier::Device => Some(AreaId::Device),
            Tier::Host => Some(AreaId::Host),
            Tier::File => None,
        }
    }

    /// The room that its plain bytes take in `area`, which neighbours may share if that is a page.
    #[inline]
    pub(super) fn footprint(&self, area: AreaId) -> u64 {
        match &self.slot {
            Some(slot) if area == AreaId::Stable => slot.page_len,
            _ => footprint(self.len as u64),
        }
    }

    /// Whether it has memory in `area` that only its user can let go of.
    pub(super) fn is_held(&self, area: AreaId) -> bool {
        let tier = area.tier();
        let is_pinned = self.pins[tier as usize] > 0 && self.state.holds(tier);
        self.area(tier) == Some(area) && (is_pinned || self.state.is_leased_in(tier))
    }

    /// Whether its eviction from `area` could start now.
    #[inline]
    pub(super) fn can_give_way(&self, area: AreaId) -> bool {
        let (state, tier) = (&self.state, area.tier());
        // A program that runs ahead of its stream has leased and dropped buffers that haven't
        // arrived yet. Passing them over would evict the very ones that are worth keeping.
        let is_spent = state.is_arriving_in(tier) && !self.prefetched.has(tier);
        let is_resting = state.is_in(tier) && state.moving().is_none();
        (is_resting || is_spent)
            && self.area(tier) == Some(area)
            && !state.is_borrowed()
            && state.coding() != Some(tier)
            && self.eviction.is_none()
            && !self.is_held(area)
            && (state.is_clean(tier) || !state.is_leased())
    }

    /// Whether its copy in `tier` is memory that was lent for reading.
    #[inline]
    pub(super) fn is_read_only_in(&self, tier: Tier) -> bool {
        self.lent.as_ref().is_some_and(|lent| lent.tier == tier && !lent.writable)
    }

    /// Whether its copy on the host is coded or lies in several extents, so that a lease can't use it.
    #[inline]
    pub(super) fn is_unfit_for_lease(&self) -> bool {
        self.rooms[Tier::Host as usize].len() > 1 || self.coded.has(Tier::Host)
    }

    /// The length of a copy of it.
    #[inline(always)]
    pub(super) fn stored_len(&self, is_coded: bool) -> usize {
        self.code(is_coded).map_or(self.len, |it| it.layout().stored_len())
    }

    #[inline(always)]
    pub(super) fn code(&self, is_coded: bool) -> Option<&Arc<Recipe>> {
        if is_coded { self.finding.recipe() } else { None }
    }

    /// The length of the copy that it has in `tier`.
    #[inline(always)]
    pub(super) fn len_in(&self, tier: Tier) -> usize {
        self.stored_len(self.coded.has(tier))
    }

    /// The work of earlier leases that a new one on the device must wait for.
    pub(super) fn work_before(&self, access: Access) -> impl Iterator<Item = &Event> {
        let conflicts = move |kind| access == Access::Write || kind == Access::Write;
        let fences = self.fences.iter().filter(move |(_, kind)| conflicts(*kind));
        fences.map(|(event, _)| event)
    }

    /// How errors speak of the buffer.
    pub(super) fn describe(&self, id: BufferId) -> String {
        self.name.as_ref().map_or_else(|| id.to_string(), |name| format!("{name:?}"))
    }
}

/// Entries by id. Ids are dense, and are reused.
#[derive(Default)]
pub(super) struct Entries {
    slots: Vec<Entry>,
    vacant: Vec<BufferId>,
}

impl Entries {
    pub(super) fn has_vacancy(&self) -> bool {
        !self.vacant.is_empty() || self.slots.len() < u32::MAX as usize
    }

    /// Vacant slots count too.
    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    /// There must be a vacancy.
    pub(super) fn insert(&mut self, entry: Entry) -> BufferId {
        if let Some(id) = self.vacant.pop() {
            self[id] = entry;
            return id;
        }
        let id = BufferId(u32::try_from(self.slots.len()).expect("there is a vacancy"));
        if self.slots.len() == self.slots.capacity() {
            crate::scheduler::cpu_hints::grow(&mut self.slots);
        }
        self.slots.push(entry);
        id
    }

    pub(super) fn remove(&mut self, id: BufferId) -> Entry {
        self.vacant.push(id);
        // The reference keeps a vacant slot from being freed twice.
        std::mem::replace(&mut self[id], Entry { references: 1, ..Entry::default() })
    }

    /// Starts to fetch an entry that a loop over `ids`, now at `index`, will reach soon. A set's
    /// entries lie anywhere, and waiting for each would take longer than all that is done to it.
    #[inline(always)]
    pub(super) fn prefetch(&self, ids: &[BufferId], index: usize) {
        if let Some(entry) = ids.get(index + 16).and_then(|&id| self.get(id)) {
            crate::scheduler::cpu_hints::prefetch(entry, HOT);
        }
    }

    /// `None` if they are the same.
    pub(super) fn pair(&mut self, ids: [BufferId; 2]) -> Option<[&mut Entry; 2]> {
        self.slots.get_disjoint_mut(ids.map(BufferId::index)).ok()
    }

    /// For ids from a policy, which may be anything.
    pub(super) fn get(&self, id: BufferId) -> Option<&Entry> {
        self.slots.get(id.index())
    }

    /// Vacant slots too, which hold nothing.
    pub(super) fn iter(&self) -> impl Iterator<Item = (BufferId, &Entry)> {
        (0..).map(BufferId).zip(&self.slots)
    }
}

impl std::ops::Index<BufferId> for Entries {
    type Output = Entry;

    fn index(&self, id: BufferId) -> &Entry {
        &self.slots[id.index()]
    }
}

impl std::ops::IndexMut<BufferId> for Entries {
    fn index_mut(&mut self, id: BufferId) -> &mut Entry {
        &mut self.slots[id.index()]
    }
}
