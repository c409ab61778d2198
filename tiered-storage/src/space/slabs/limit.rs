//! The device's budget as it changes. It is always the start of the one slab.
//!
//! All that lies beyond the budget is *closed*: it is allocated to nobody, so that no search finds
//! it. A room that reaches there when the budget falls is *stranded* until it is freed.

use std::{collections::BTreeMap, mem, ops::Range};

use pool_alloc::Extent;

use super::{Growth, Memory, Slabs};
use crate::{BufferId, space::room::Room};

#[derive(Default)]
pub(super) struct Tail {
    closed: Vec<Extent>,
    /// The end and the index of each stranded extent, by its start.
    stranded: BTreeMap<u64, (u64, usize)>,
    /// How much of them lies beyond the budget. That part isn't counted as used.
    pub(super) excess: u64,
}

impl Slabs {
    /// One slab, whose memory is kept by somebody else.
    pub(crate) fn of_device(budget: u64, base: u64) -> Self {
        Self::new(budget, Some((budget, Memory { base, owner: Box::new(()) })))
    }

    /// `rooms` must be every room in the slab. There must be none if `base` is another than before.
    pub(crate) fn set_budget<'a>(
        &mut self,
        budget: u64,
        base: u64,
        rooms: impl Iterator<Item = &'a Room>,
    ) {
        let Tail { closed, excess, .. } = mem::take(&mut self.tail);
        let slab = self.slab_mut(0);
        slab.memory.iter_mut().for_each(|it| it.base = base);
        closed.into_iter().for_each(|extent| _ = slab.ranges.free(extent));
        slab.ranges.extend(budget);
        let (mut tail, end) = (Tail::default(), slab.ranges.range().end);
        for extent in rooms.flat_map(|it| it.iter()).filter(|it| it.range().end > budget) {
            tail.stranded.insert(extent.offset(), (extent.range().end, extent.index()));
            tail.excess += extent.range().end - extent.offset().max(budget);
            tail.closed.extend(slab.ranges.alloc_beside(extent, budget..end).into_iter().flatten());
        }
        if tail.stranded.is_empty() {
            tail.closed.extend(slab.ranges.alloc_at(budget, end - budget));
        }
        // A search that meets one asks its owner for it, and is told that there is no such room.
        tail.closed.iter().for_each(|extent| slab.note_owner(extent, BufferId(0)));
        self.used = self.used + excess - tail.excess;
        (self.budget, self.taken, self.growth, self.tail) =
            (budget, end, Growth::new(budget), tail);
    }

    /// How much of the stranded rooms lies beyond the budget.
    #[inline]
    pub(crate) fn excess(&self) -> u64 {
        self.tail.excess
    }

    /// The offsets of the stranded rooms, in order.
    pub(crate) fn stranded(&self) -> impl Iterator<Item = Range<u64>> {
        self.tail.stranded.iter().map(|(&start, &(end, _))| start..end)
    }

    /// The buffer whose stranded room starts at `offset`.
    pub(crate) fn stranded_at(&self, offset: u64) -> Option<BufferId> {
        Some(self.slab(0).owners[self.tail.stranded.get(&offset)?.1])
    }

    #[inline]
    pub(crate) fn is_stranded(&self, room: &Room) -> bool {
        self.tail.excess > 0 && room.first().is_some_and(|it| it.range().end > self.budget)
    }

    /// Frees the part of a stranded room that lies within the budget, and closes the rest.
    pub(crate) fn free_stranded(&mut self, room: Room) {
        let Room::One(extent) = room else { unreachable!("a room on the device is one piece") };
        let (Range { start, end }, budget) = (extent.range(), self.budget);
        self.tail.stranded.remove(&start);
        self.tail.excess -= end - start.max(budget);
        if start >= budget {
            return self.tail.closed.push(extent);
        }
        self.used -= budget - start;
        let slab = self.slab_mut(0);
        slab.ranges.free(extent);
        let rest = slab.ranges.alloc_at(budget, end - budget).expect("it has just been freed");
        slab.note_owner(&rest, BufferId(0));
        self.tail.closed.push(rest);
    }

    /// [`reach`](Self::reach), as far as that can be used again. `None` if none of it can.
    pub(crate) fn open_reach(&self, extent: &Extent) -> Option<Range<u64>> {
        let reach = self.reach(extent);
        match self.tail.excess {
            0 => Some(reach),
            _ => Some(reach.start..reach.end.min(self.budget)).filter(|it| !it.is_empty()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::space::slabs::Shape;

    #[test]
    fn what_lies_beyond_the_budget_is_not_handed_out_until_it_rises() {
        let mut slabs = Slabs::of_device(8192, 0);
        let alloc = |slabs: &mut Slabs, id, len| slabs.alloc(BufferId(id), len, Shape::OnePiece);
        let [low, astride, gap, high] = [0, 1, 2, 3].map(|id| alloc(&mut slabs, id, 1024).unwrap());
        slabs.free(gap);
        slabs.set_budget(1536, 0, [&low, &astride, &high].into_iter());
        assert_eq!(slabs.stranded().collect::<Vec<_>>(), [1024..2048, 3072..4096]);
        assert_eq!((slabs.excess(), slabs.stranded_at(3072)), (1536, Some(BufferId(3))));
        assert!(alloc(&mut slabs, 4, 512).is_none() && !slabs.is_stranded(&low));

        slabs.free_stranded(astride);
        assert_eq!((slabs.used(), slabs.longest(Shape::OnePiece)), (1024, 512));
        slabs.set_budget(16384, 0, [&low, &high].into_iter());
        assert_eq!((slabs.used(), slabs.excess()), (2048, 0));
        assert_eq!(slabs.longest(Shape::OnePiece), 16384 - 4096);
    }
}
