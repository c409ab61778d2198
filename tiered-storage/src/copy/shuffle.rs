//! Letting copies on the host trade places, with no memory but their own.

use std::{collections::BTreeMap, ptr, slice};

use device_backend::Address;

use super::BufferCopy;
use crate::space::{footprint, in_memory};

/// Bytes that are yet to get from one address to another.
#[derive(Clone, Copy)]
struct Shift {
    from: *mut u8,
    to: *mut u8,
    len: usize,
}

/// Ordered by both ends, since a large copy may trade places with very many small ones.
#[derive(Default)]
struct Shifts {
    by_source: BTreeMap<*mut u8, Shift>,
    sources_by_target: BTreeMap<*mut u8, *mut u8>,
}

impl Shifts {
    fn add(&mut self, it: Shift) {
        if it.len > 0 && it.from != it.to {
            self.by_source.insert(it.from, it);
            self.sources_by_target.insert(it.to, it.from);
        }
    }

    fn take_lowest_target(&mut self) -> Option<Shift> {
        self.by_source.remove(&self.sources_by_target.pop_first()?.1)
    }

    /// Takes out those that have a source among the `len` bytes at `start`.
    fn take_from(&mut self, start: *mut u8, len: usize) -> Vec<Shift> {
        let below_end = self.by_source.range(..start.wrapping_add(len)).rev().map(|it| *it.1);
        let taken: Vec<_> =
            below_end.take_while(|it| start < it.from.wrapping_add(it.len)).collect();
        for it in &taken {
            self.by_source.remove(&it.from);
            self.sources_by_target.remove(&it.to);
        }
        taken
    }
}

/// Puts the stored bytes of each source at the end of its target. Any source may overlap any target.
///
/// # Safety
///
/// All must be rooms on the host that nothing else touches. No two sources may overlap, and no two
/// targets. A target that is longer than its source must be one piece.
pub(crate) unsafe fn shuffle(pairs: &[(BufferCopy, BufferCopy)]) {
    let mut shifts = Shifts::default();
    for (from, to) in pairs {
        from.spans_to(to, |span| {
            if let (Address::Host(from), Address::Host(to)) = (span.src, span.dst) {
                // With a room's padding, no shift is ever cut into pieces of a few bytes.
                shifts.add(Shift { from, to, len: in_memory(footprint(span.len as u64)) });
            }
        });
    }
    while let Some(lowest) = shifts.take_lowest_target() {
        // SAFETY: the caller's promise.
        unsafe { lowest.make(&mut shifts) };
    }
    for (from, to) in pairs.iter().filter(|(from, to)| from.stored_len < to.stored_len) {
        let (start, end) = (to.extents[0].host_ptr(), to.end_for(from).extents[0].host_ptr());
        // SAFETY: as above, and both lie in the target.
        unsafe { ptr::copy(start, end, from.stored_len) };
    }
}

impl Shift {
    /// Whatever the `others` need of the bytes in its way goes to the memory that it leaves.
    ///
    /// # Safety
    ///
    /// Both its ends must be valid, and touched by nothing else.
    unsafe fn make(self, others: &mut Shifts) {
        let Self { from, to, len } = self;
        let gap = from.addr().abs_diff(to.addr()).min(len);
        let (taken, left) = match from < to {
            true => (to.wrapping_add(len - gap), from),
            false => (to, from.wrapping_add(len - gap)),
        };
        let (start, end) = (taken.addr(), taken.addr() + gap);
        let in_the_way = others.take_from(taken, gap);
        // SAFETY: the caller's promise. Ends that overlap lie in one slab.
        unsafe {
            match (in_the_way.is_empty(), gap < len) {
                (true, _) => ptr::copy(from, to, len),
                (false, false) => ptr::swap_nonoverlapping(from, to, len),
                _ if from < to => slice::from_raw_parts_mut(from, len + gap).rotate_right(gap),
                _ => slice::from_raw_parts_mut(to, len + gap).rotate_left(gap),
            }
        }
        for other in in_the_way {
            let [low, high] =
                [start, end].map(|it| it.saturating_sub(other.from.addr()).min(other.len));
            let mut inside = other.part(low, high);
            inside.from = left.wrapping_add(inside.from.addr() - start);
            let parts = [other.part(0, low), inside, other.part(high, other.len)];
            parts.into_iter().for_each(|it| others.add(it));
        }
    }

    fn part(self, start: usize, end: usize) -> Self {
        Self {
            from: self.from.wrapping_add(start),
            to: self.to.wrapping_add(start),
            len: end - start,
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::copy::{Extent, Space, address_of};

    const CELL: usize = 512;

    /// Where the rooms of copies of these lengths lie, in pieces and among holes.
    fn lay_out(base: u64, lens: &[usize], random: &mut Rng) -> Vec<BufferCopy> {
        let mut pieces = vec![(usize::MAX, 0, CELL), (usize::MAX, 0, 3 * CELL)];
        for (copy, &len) in lens.iter().enumerate() {
            let mut at = 0;
            while at < len {
                let piece = (random.usize(1..30) * CELL).min(len - at);
                pieces.push((copy, at, piece));
                at += piece;
            }
        }
        random.shuffle(&mut pieces);
        let (mut extents, mut start) = (vec![Vec::new(); lens.len()], base);
        for (copy, at, len) in pieces {
            extents.get_mut(copy).into_iter().for_each(|it| it.push((at, Extent { start, len })));
            start += footprint(len as u64);
        }
        extents.iter_mut().for_each(|it| it.sort_by_key(|piece| piece.0));
        extents
            .iter()
            .map(|it| BufferCopy::in_pieces(Space::Host, it.iter().map(|it| it.1)))
            .collect()
    }

    #[test]
    fn copies_get_from_any_places_to_any_others() {
        for seed in 0..200 {
            let mut random = Rng::with_seed(seed);
            let lens: Vec<_> = (0..random.u8(1..5)).map(|_| random.usize(1..40 * CELL)).collect();
            let mut memory = vec![0; 170 * CELL];
            random.fill(&mut memory);
            let (before, base) = (memory.clone(), address_of(memory.as_mut_ptr()));
            let [from, to] = [(); 2].map(|()| lay_out(base, &lens, &mut random));
            let pairs: Vec<_> = from.into_iter().zip(to).collect();
            // SAFETY: the memory is this test's.
            unsafe { shuffle(&pairs) };
            let bytes = |memory: &[u8], copy: &BufferCopy| {
                let piece = |it: &Extent| &memory[in_memory(it.start - base)..][..it.len];
                copy.extents.iter().map(piece).collect::<Vec<_>>().concat()
            };
            assert!(
                pairs.iter().all(|(from, to)| bytes(&before, from) == bytes(&memory, to)),
                "{seed}"
            );
        }
    }

    #[test]
    fn a_large_copy_trades_places_with_very_many_small_ones() {
        const COUNT: usize = 30_000;
        let half = COUNT * CELL;
        let cells = (0..2 * COUNT).map(|at| at.to_le_bytes().repeat(CELL / size_of::<usize>()));
        let mut memory = cells.collect::<Vec<_>>().concat();
        let (before, base) = (memory.clone(), address_of(memory.as_mut_ptr()));
        let copy = |at: usize, len| BufferCopy::in_one_piece(Space::Host, base + at as u64, len);
        let small = (0..COUNT).map(|at| (copy(half + at * CELL, CELL), copy(at * CELL, CELL)));
        let pairs: Vec<_> = small.chain([(copy(0, half), copy(half, half))]).collect();
        // SAFETY: the memory is this test's.
        unsafe { shuffle(&pairs) };
        assert!(memory[..half] == before[half..] && memory[half..] == before[..half]);
    }
}
