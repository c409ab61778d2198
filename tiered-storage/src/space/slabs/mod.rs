//! A budget that is divided into extents: the device's one slab, or the host's several.
//!
//! A slab is memory that was allocated or pinned in one piece. No extent crosses from one into
//! another, since a driver refuses a copy that does. Room in a slab can be handed out before its
//! memory is there.

mod limit;
mod seats;

use std::ops::Range;

use pool_alloc::{Extent, Ranges};
use smallvec::SmallVec;

use super::{footprint, growth::Growth, room::Room};
use crate::{BufferId, copy};

/// Each slab's offsets start at its number times this, which is more than any slab holds.
const SLAB_STRIDE: u64 = 1 << 44;
/// The address of an empty copy, which must not be null.
const NOWHERE: u64 = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct SlabId(usize);

impl SlabId {
    pub(crate) fn of(offset: u64) -> Self {
        Self((offset / SLAB_STRIDE) as usize)
    }

    fn start(self) -> u64 {
        self.0 as u64 * SLAB_STRIDE
    }
}

/// Whether a buffer's room may be several extents.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shape {
    OnePiece,
    Any,
}

/// A slab's address, and what keeps its memory.
pub(crate) struct Memory {
    pub(crate) base: u64,
    pub(crate) owner: Box<dyn Send>,
}

struct Slab {
    ranges: Ranges,
    /// Each extent's buffer, by the extent's index.
    owners: Vec<BufferId>,
    /// `None` until it has been pinned.
    memory: Option<Memory>,
    /// Whether it stays when it is empty.
    is_reserved: bool,
    /// Whether it was made as long as one buffer's plain bytes.
    is_single: bool,
}

impl Slab {
    fn is_spare(&self) -> bool {
        self.ranges.used() == 0 && self.memory.is_some() && !self.is_reserved
    }

    /// Whether a plain copy of `len` would waste none of it.
    fn suits(&self, len: u64) -> bool {
        !self.is_single || self.ranges.capacity() == len
    }

    #[inline(always)]
    fn note_owner(&mut self, extent: &Extent, id: BufferId) {
        if extent.index() >= self.owners.len() {
            self.owners.resize(extent.index() + 1, id);
        }
        self.owners[extent.index()] = id;
    }
}

pub(crate) struct Slabs {
    slabs: Vec<Option<Slab>>,
    /// The slab that served last, which is tried first.
    latest: usize,
    budget: u64,
    used: u64,
    /// The part of that which copies are leaving as they [trade places](Self::rearrange).
    vacated: Vec<Range<u64>>,
    /// The sum of the slabs' lengths.
    taken: u64,
    pub(crate) growth: Growth,
    /// What lies beyond the device's budget, since that fell.
    tail: limit::Tail,
    /// New slabs whose memory nobody has been asked for yet, with their lengths.
    pub(crate) to_pin: Vec<(SlabId, u64)>,
    /// The memory of slabs that have gone.
    pub(crate) to_unpin: Vec<Box<dyn Send>>,
}

impl Slabs {
    /// Both lengths are multiples of the alignment. `reserved` is a slab that stays for good.
    pub(crate) fn new(budget: u64, reserved: Option<(u64, Memory)>) -> Self {
        let mut this = Self {
            slabs: Vec::new(),
            latest: 0,
            budget,
            used: 0,
            vacated: Vec::new(),
            taken: 0,
            growth: Growth::new(budget),
            tail: limit::Tail::default(),
            to_pin: Vec::new(),
            to_unpin: Vec::new(),
        };
        if let Some((len, memory)) = reserved {
            this.add(len, Some(memory));
        }
        this
    }

    pub(crate) fn budget(&self) -> u64 {
        self.budget
    }

    pub(crate) fn used(&self) -> u64 {
        self.used
    }

    pub(crate) fn taken(&self) -> u64 {
        self.taken
    }

    /// The longest new slab, if the empty ones went for it.
    pub(crate) fn headroom(&self) -> u64 {
        self.headroom_under(self.growth.limit())
    }

    fn headroom_under(&self, limit: u64) -> u64 {
        limit.saturating_sub(self.taken - self.spare_len()).min(SLAB_STRIDE / 2)
    }

    /// The longest buffer of that shape that would get room now.
    pub(crate) fn longest(&self, shape: Shape) -> u64 {
        let most = match shape {
            Shape::OnePiece => {
                self.live().map(|it| it.ranges.largest_hole()).fold(self.headroom(), u64::max)
            }
            Shape::Any => self.growth.limit().max(self.taken) - self.used,
        };
        most.min(self.budget.saturating_sub(self.used))
    }

    /// Takes one hole if it can, else a new slab, and last several holes.
    #[inline(always)]
    pub(crate) fn alloc(&mut self, id: BufferId, len: u64, shape: Shape) -> Option<Room> {
        let len = footprint(len);
        if len > self.budget.saturating_sub(self.used) {
            return None;
        }
        if len == 0 {
            return Some(Room::default());
        }
        // A large buffer is worth a search for the slab that it fits best.
        let is_quick = len < 1 << 20 || self.slabs.len() == 1;
        match is_quick.then(|| self.take(self.latest, id, len)).flatten() {
            Some(extent) => Some(Room::One(extent)),
            None => self.alloc_elsewhere(id, len, shape),
        }
    }

    #[cold]
    fn alloc_elsewhere(&mut self, id: BufferId, len: u64, shape: Shape) -> Option<Room> {
        let fitting = self.holes().filter(|&(hole, _)| hole >= len).min();
        let slab = match fitting {
            Some((_, slab)) => slab,
            // With so much unused, more shouldn't be pinned.
            None if shape == Shape::Any && self.taken - self.used >= len.max(self.taken / 4) => {
                return Some(self.take_pieces(id, len, |_| true));
            }
            None if self.headroom() >= len => self.grow(len, self.growth.limit()),
            None if shape == Shape::Any && self.longest(shape) >= len => {
                let len_left = self.growth.limit().saturating_sub(self.taken);
                if self.taken - self.used < len {
                    self.add(len_left.next_multiple_of(super::ALIGNMENT), None);
                }
                return Some(self.take_pieces(id, len, |_| true));
            }
            None => return None,
        };
        self.latest = slab;
        self.take(slab, id, len).map(Room::One)
    }

    /// Room for a buffer that moves out of another's way, in the holes of slabs that are in use.
    pub(crate) fn alloc_in_holes(&mut self, id: BufferId, len: u64) -> Option<Room> {
        let is_in_use = |slab: &Slab| slab.ranges.used() > 0 || slab.is_reserved;
        let free = |slab: &Slab| slab.ranges.capacity() - slab.ranges.used();
        let len = footprint(len);
        (self.live().filter(|it| is_in_use(it)).map(free).sum::<u64>() >= len)
            .then(|| self.take_pieces(id, len, is_in_use))
    }

    /// Room for a copy that is coded, or replaces another. It fills long holes before it takes an
    /// empty slab. A new slab holds `plain_len`, so that the copy can be decoded where it lies.
    pub(crate) fn alloc_compactly(
        &mut self,
        id: BufferId,
        len: u64,
        plain_len: u64,
    ) -> Option<Room> {
        let long = |slab: &Slab| Some(slab.ranges.largest_hole()).filter(|&it| it >= len / 8);
        let in_holes: u64 = self.live().filter(|it| it.ranges.used() > 0).filter_map(long).sum();
        match (footprint(len), footprint(plain_len)) {
            (len, _) if len > self.budget.saturating_sub(self.used) => None,
            (len, _) if len <= in_holes => {
                Some(self.take_pieces(id, len, |it| it.ranges.used() > 0))
            }
            (len, plain) => {
                let suits = |it: &Slab| it.suits(plain) && it.ranges.largest_hole() >= len;
                match self.slabs.iter().position(|it| it.as_ref().is_some_and(suits)) {
                    None if self.headroom() < plain => self.alloc(id, len, Shape::Any),
                    slab => {
                        let slab = slab.unwrap_or_else(|| self.grow(plain, self.growth.limit()));
                        self.take(slab, id, len).map(Room::One)
                    }
                }
            }
        }
    }

    /// Adds a slab beyond the budget, if the holes of the others are all that is in a buffer's way.
    pub(crate) fn grow_as_last_resort(&mut self, len: u64) -> bool {
        let limit = self.growth.last_resort();
        let helps = len <= self.budget.saturating_sub(self.used)
            && len > self.longest(Shape::OnePiece)
            && len <= self.headroom_under(limit);
        helps.then(|| self.grow(len, limit)).is_some()
    }

    /// Asks for the next slab before small buffers have to wait for it.
    pub(crate) fn grow_ahead(&mut self, len: u64) {
        let is_shared = self.growth.next_slab(self.taken, len) > len;
        if is_shared && self.growth.is_low(self.taken, self.taken - self.used) {
            self.add(self.growth.next_slab(self.taken, 0), None);
        }
    }

    fn grow(&mut self, len: u64, limit: u64) -> usize {
        while self.taken + len > limit && self.release_one() {}
        let slab_len = self.growth.next_slab(self.taken, len).max(len);
        let at = self.add(slab_len, None);
        self.slab_mut(SlabId(at).start()).is_single = slab_len == len;
        at
    }

    fn add(&mut self, len: u64, memory: Option<Memory>) -> usize {
        let at = self.slabs.iter().position(Option::is_none).unwrap_or(self.slabs.len());
        self.slabs.resize_with(self.slabs.len().max(at + 1), || None);
        let start = SlabId(at).start();
        self.to_pin.extend(memory.is_none().then_some((SlabId(at), len)));
        let (ranges, is_reserved) = (Ranges::new(start..start + len), memory.is_some());
        self.slabs[at] =
            Some(Slab { ranges, owners: Vec::new(), memory, is_reserved, is_single: false });
        self.taken += len;
        at
    }

    #[inline(always)]
    fn take(&mut self, slab: usize, id: BufferId, len: u64) -> Option<Extent> {
        let slab = self.slabs.get_mut(slab)?.as_mut()?;
        let extent = slab.ranges.alloc(len).ok()?;
        slab.note_owner(&extent, id);
        self.used += len;
        Some(extent)
    }

    /// The chosen slabs must have `len` free. Their longest holes go first.
    fn take_pieces(&mut self, id: BufferId, mut len: u64, is_chosen: fn(&Slab) -> bool) -> Room {
        let chosen: Vec<_> =
            self.slabs.iter().map(|it| it.as_ref().is_some_and(is_chosen)).collect();
        let mut room = Vec::new();
        while len > 0 {
            let (hole, slab) = (self.holes().filter(|&(_, slab)| chosen[slab]).max())
                .expect("the slabs have that much free");
            room.push(self.take(slab, id, hole.min(len)).expect("a hole takes its own length"));
            len -= hole.min(len);
        }
        room.into()
    }

    #[inline]
    pub(crate) fn free(&mut self, room: Room) {
        self.free_extents(room);
        while self.taken > self.budget && self.release_one() {}
    }

    #[inline]
    fn free_extents(&mut self, room: Room) {
        let mut free = |extent: Extent| {
            self.used -= extent.len();
            self.slab_mut(extent.offset()).ranges.free(extent);
        };
        match room {
            Room::One(extent) => free(extent),
            Room::Other(extents) => extents.into_iter().for_each(free),
        }
    }

    /// The room has passed to another buffer.
    pub(crate) fn set_owner(&mut self, room: &Room, id: BufferId) {
        room.iter().for_each(|it| self.slab_mut(it.offset()).owners[it.index()] = id);
    }

    /// Lets every empty slab go.
    pub(crate) fn trim(&mut self) {
        while self.release_one() {}
    }

    fn release_one(&mut self) -> bool {
        let spare = self.slabs.iter().position(|it| it.as_ref().is_some_and(Slab::is_spare));
        spare.map(|at| self.remove(SlabId(at))).is_some()
    }

    /// The slab must be empty. Returns its length.
    pub(crate) fn remove(&mut self, id: SlabId) -> u64 {
        let Some(slab) = self.slabs[id.0].take() else { return 0 };
        debug_assert_eq!(slab.ranges.used(), 0);
        self.taken -= slab.ranges.capacity();
        self.to_unpin.extend(slab.memory.map(|it| it.owner));
        slab.ranges.capacity()
    }

    pub(crate) fn pinned(&mut self, id: SlabId, memory: Memory) {
        self.slab_mut(id.start()).memory = Some(memory);
    }

    /// `None` until the extent's slab has its memory.
    #[inline(always)]
    pub(crate) fn address(&self, extent: &Extent) -> Option<u64> {
        Some(self.slab(extent.offset()).memory.as_ref()?.base + extent.offset() % SLAB_STRIDE)
    }

    /// Where the first `len` bytes of a room lie. `None` until its slabs have their memory.
    pub(crate) fn addresses(&self, room: &Room, len: usize) -> Option<SmallVec<[copy::Extent; 1]>> {
        if room.is_empty() {
            return Some(SmallVec::from_buf([copy::Extent { start: NOWHERE, len }]));
        }
        let mut left = len;
        let piece = |extent: &Extent| {
            let len = usize::try_from(extent.len()).map_or(left, |it| it.min(left));
            left -= len;
            Some(copy::Extent { start: self.address(extent)?, len })
        };
        room.iter().map(piece).collect()
    }

    /// The hole that freeing the extent would leave.
    fn reach(&self, extent: &Extent) -> Range<u64> {
        self.slab(extent.offset()).ranges.reach(extent)
    }

    /// The offsets of the slab around `offset`, unless that slab stays when it is empty.
    pub(crate) fn releasable_around(&self, offset: u64) -> Option<Range<u64>> {
        Some(self.slab(offset)).filter(|it| !it.is_reserved).map(|it| it.ranges.range())
    }

    /// The nearest extent on one side and its buffer, if it is part of that buffer's `room_of`.
    pub(crate) fn neighbour<'a>(
        &self,
        extent: &Extent,
        side: usize,
        room_of: impl FnOnce(BufferId) -> &'a Room,
    ) -> Option<(BufferId, &'a Extent)> {
        let slab = self.slab(extent.offset());
        let index = slab.ranges.neighbours(extent)[side]?;
        // Each slab numbers its own extents, so a room in pieces may have an index several times.
        let is_next =
            |it: &&Extent| it.index() == index && slab.ranges.range().contains(&it.offset());
        let id = slab.owners[index];
        Some((id, room_of(id).iter().find(is_next)?))
    }

    /// Takes the holes beside `extent` that lie in `window`, until they are [freed](Self::free).
    pub(crate) fn fence(&mut self, extent: &Extent, window: Range<u64>, fences: &mut Vec<Extent>) {
        let taken = self.slab_mut(extent.offset()).ranges.alloc_beside(extent, window);
        for fence in taken.into_iter().flatten() {
            self.used += fence.len();
            fences.push(fence);
        }
    }

    fn spare_len(&self) -> u64 {
        self.live().filter(|it| it.is_spare()).map(|it| it.ranges.capacity()).sum()
    }

    /// Each slab's longest hole, and its number.
    fn holes(&self) -> impl Iterator<Item = (u64, usize)> {
        let slabs = self.slabs.iter().enumerate();
        slabs.filter_map(|(at, slab)| Some((slab.as_ref()?.ranges.largest_hole(), at)))
    }

    fn live(&self) -> impl Iterator<Item = &Slab> {
        self.slabs.iter().flatten()
    }

    #[inline(always)]
    fn slab(&self, offset: u64) -> &Slab {
        self.slabs[SlabId::of(offset).0].as_ref().expect("a slab outlives its extents")
    }

    #[inline(always)]
    fn slab_mut(&mut self, offset: u64) -> &mut Slab {
        self.slabs[SlabId::of(offset).0].as_mut().expect("a slab outlives its extents")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const ID: BufferId = BufferId(0);

    fn pin_all(slabs: &mut Slabs) {
        for (id, _) in std::mem::take(&mut slabs.to_pin) {
            slabs.pinned(id, Memory { base: id.start() + MIB, owner: Box::new(()) });
        }
    }

    #[test]
    fn memory_is_taken_as_it_is_needed_and_given_back_when_empty() {
        let mut slabs = Slabs::new(1 << 40, None);
        let room = slabs.alloc(ID, 100 * MIB, Shape::OnePiece).unwrap();
        assert_eq!((slabs.taken(), slabs.addresses(&room, 1)), (100 * MIB, None));
        pin_all(&mut slabs);
        slabs.trim();
        assert_eq!(slabs.addresses(&room, 1).unwrap()[0].start, MIB);
        slabs.free(room);
        slabs.trim();
        assert_eq!((slabs.taken(), slabs.to_unpin.len()), (0, 1));
    }

    #[test]
    fn a_copy_in_pieces_needs_no_single_hole() {
        let mut slabs = Slabs::new(8 * MIB, None);
        let rooms: Vec<_> = (0..8).map(|_| slabs.alloc(ID, MIB, Shape::Any).unwrap()).collect();
        pin_all(&mut slabs);
        rooms.into_iter().step_by(2).for_each(|room| slabs.free(room));
        assert!(slabs.alloc(ID, 2 * MIB, Shape::OnePiece).is_none());
        let room = slabs.alloc(ID, 2 * MIB + 1, Shape::Any).unwrap();
        let lens = slabs.addresses(&room, (2 << 20) + 1).unwrap().into_iter().map(|it| it.len);
        assert_eq!(lens.collect::<Vec<_>>(), [1 << 20, 1 << 20, 1]);
    }

    #[test]
    fn empty_slabs_make_way_for_a_longer_one() {
        let mut slabs = Slabs::new(300 * MIB, None);
        let rooms = [(); 3].map(|()| slabs.alloc(ID, 100 * MIB, Shape::OnePiece).unwrap());
        pin_all(&mut slabs);
        rooms.into_iter().for_each(|room| slabs.free(room));
        assert_eq!(slabs.alloc(ID, 150 * MIB, Shape::OnePiece).unwrap().len(), 1);
        assert_eq!((slabs.taken(), slabs.to_unpin.len()), (250 * MIB, 2));
    }

    #[test]
    fn buffers_that_add_up_to_the_budget_all_get_one_piece() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let lens: Vec<_> = (0..300).map(|_| 512 << random.u32(0..18)).collect();
            let mut slabs = Slabs::new(lens.iter().sum(), None);
            for len in lens {
                slabs.grow_as_last_resort(len);
                drop(slabs.alloc(ID, len, Shape::OnePiece).unwrap());
                slabs.grow_ahead(len);
                pin_all(&mut slabs);
            }
            assert!(slabs.taken() <= slabs.budget() / 8 * 9);
        }
    }
}
