//! Finding contiguous room for a copy where other copies lie, and finding other room for those.

use std::{iter, mem, ops::Range};

use pool_alloc::Extent;

use super::{Slab, Slabs};
use crate::{BufferId, space::room::Room};

impl Slabs {
    /// The start of the shortest run that holds `len` and nothing that is `fixed`, which is sorted.
    /// If `is_picky`, a slab for one buffer only takes one of its own length. Of runs that are as
    /// good, it is the one around `near`.
    pub(crate) fn find_seat(
        &self,
        len: u64,
        fixed: &[Range<u64>],
        is_picky: bool,
        near: u64,
    ) -> Option<u64> {
        let suits = |it: &&Slab| !is_picky || it.suits(len);
        let runs = self.live().filter(suits).flat_map(|slab| {
            let Range { start, end } = slab.ranges.range();
            let [first, last] = [start, end].map(|at| fixed.partition_point(|it| it.start < at));
            let starts = [start].into_iter().chain(fixed[first..last].iter().map(|it| it.end));
            starts.zip(fixed[first..last].iter().map(|it| it.start).chain([end]))
        });
        let rank = |&(start, end): &(u64, u64)| (end - start, !(start..end).contains(&near));
        runs.filter(|(start, end)| end - start >= len).min_by_key(rank).map(|run| run.0)
    }

    /// Adds a slab for a seat of `len`, if the limit allows it.
    pub(crate) fn grow_for_seat(&mut self, len: u64, is_last_resort: bool) -> bool {
        let limit = if is_last_resort { self.growth.last_resort() } else { self.growth.limit() };
        (len <= self.headroom_under(limit)).then(|| self.grow(len, limit)).is_some()
    }

    /// The offsets of a slab that holds nothing `fixed`, and whose copies fit the holes of the others.
    /// The empty slabs go if there is one, so that no copy moves into those.
    pub(crate) fn slab_to_empty(&mut self, fixed: &[Range<u64>]) -> Option<Range<u64>> {
        let free = self.pinned_free() - self.spare_len();
        let can_go = |it: &&Slab| {
            let range = it.ranges.range();
            let next = fixed.get(fixed.partition_point(|it| it.start < range.start));
            (!it.is_reserved && it.memory.is_some() && it.ranges.used() > 0)
                && it.ranges.capacity() <= free
                && next.is_none_or(|it| it.start >= range.end)
        };
        let range = self.live().filter(can_go).min_by_key(|it| it.ranges.used())?.ranges.range();
        self.trim();
        Some(range)
    }

    /// Adds a slab for a neighbour of a seat, as long as its plain bytes if the limit allows it.
    pub(crate) fn grow_for_neighbour(&mut self, plain_len: u64) -> bool {
        let len = self.growth.limit().saturating_sub(self.taken).min(plain_len);
        let len = len - len % super::super::ALIGNMENT;
        (len > 0).then(|| self.grow(len, self.growth.limit())).is_some()
    }

    pub(crate) fn is_pinning(&self) -> bool {
        self.live().any(|it| it.memory.is_none())
    }

    pub(crate) fn is_pinned_at(&self, offset: u64) -> bool {
        self.slab(offset).memory.is_some()
    }

    /// The sum of the holes in the slabs that have their memory.
    pub(crate) fn pinned_free(&self) -> u64 {
        let pinned = self.live().filter(|it| it.memory.is_some());
        pinned.map(|it| it.ranges.capacity() - it.ranges.used()).sum()
    }

    pub(crate) fn take_at(&mut self, id: BufferId, at: Range<u64>) -> Option<Extent> {
        let slab = self.slab_mut(at.start);
        let extent = slab.ranges.alloc_at(at.start, at.end - at.start)?;
        slab.note_owner(&extent, id);
        self.used += extent.len();
        Some(extent)
    }

    /// Makes `seat` the first of `rooms`. The others are all that lies in it, and get pinned memory
    /// in place of their part of it: there must be enough.
    ///
    /// Returns the memory that the first has left and nobody has got. That is kept from others
    /// until it is [given back](Self::give_back).
    pub(crate) fn rearrange(
        &mut self,
        seat: Range<u64>,
        rooms: &mut [(BufferId, Room)],
    ) -> Vec<Extent> {
        const FREE: &str = "it has just been freed";
        let is_inside = |part: &Range<u64>| seat.contains(&part.start);
        let cut = |it: &Extent| {
            let Range { start, end } = it.range();
            let [low, high] = [seat.start, seat.end].map(|at| at.clamp(start, end));
            [start..low, low..high, high..end].into_iter().filter(|part| !part.is_empty())
        };
        let parts: Vec<Vec<_>> =
            rooms.iter().map(|it| it.1.iter().flat_map(cut).collect()).collect();
        rooms.iter_mut().for_each(|it| self.free_extents(mem::take(&mut it.1)));
        let Some(((first, room), others)) = rooms.split_first_mut() else { return Vec::new() };
        *room = Room::One(self.take_at(*first, seat.clone()).expect(FREE));

        // All take back what they keep, before any looks for more.
        let mut keep = |id, part: &Range<u64>| match is_inside(part) {
            true => Err(part.end - part.start),
            false => Ok(self.take_at(id, part.clone()).expect(FREE)),
        };
        let kept: Vec<Vec<_>> = (others.iter().zip(&parts[1..]))
            .map(|((id, _), parts)| parts.iter().map(|part| keep(*id, part)).collect())
            .collect();
        for ((id, room), kept) in others.iter_mut().zip(kept) {
            let mut extents = Vec::new();
            for part in kept {
                match part {
                    Ok(extent) => extents.push(extent),
                    Err(len) => match self.take_pieces(*id, len, |it| it.memory.is_some()) {
                        Room::One(extent) => extents.push(extent),
                        Room::Other(pieces) => extents.extend(pieces),
                    },
                }
            }
            *room = extents.into();
        }

        let mut taken: Vec<_> =
            others.iter().flat_map(|it| it.1.iter().map(Extent::range)).collect();
        taken.sort_by_key(|it| it.start);
        let mut vacated = Vec::new();
        for Range { mut start, end } in parts[0].iter().filter(|it| !is_inside(it)).cloned() {
            for next in taken.iter().cloned().chain(iter::once(end..end)) {
                if start < next.start.min(end) {
                    vacated.push(self.take_at(*first, start..next.start.min(end)).expect(FREE));
                }
                start = start.max(next.end);
            }
        }
        self.vacated.extend(vacated.iter().map(Extent::range));
        vacated
    }

    /// As [`rearrange`](Self::rearrange), but `slab` is nobody's seat, and is vacated.
    pub(crate) fn empty(
        &mut self,
        slab: Range<u64>,
        rooms: &mut Vec<(BufferId, Room)>,
    ) -> Vec<Extent> {
        rooms.insert(0, (rooms[0].0, Room::default()));
        self.rearrange(slab.clone(), rooms);
        let Room::One(extent) = rooms.remove(0).1 else { unreachable!("a seat is one piece") };
        self.vacated.push(slab);
        vec![extent]
    }

    pub(crate) fn give_back(&mut self, vacated: Vec<Extent>) {
        self.vacated.retain(|range| vacated.iter().all(|it| it.range() != *range));
        self.free(vacated.into());
    }

    pub(crate) fn vacated(&self) -> impl Iterator<Item = Range<u64>> {
        self.vacated.iter().cloned()
    }

    /// The sum of the buffers' rooms.
    #[inline]
    pub(crate) fn in_rooms(&self) -> u64 {
        self.used - self.vacated().map(|it| it.end - it.start).sum::<u64>()
    }
}
