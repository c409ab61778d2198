//! Which parts of a spill file are in use, and which hold disk space for nothing. Pure.

use std::ops::Range;

/// The unit in which disk space is taken and given back.
pub(super) const SLAB: u64 = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Slabs {
    slabs: Vec<Slab>,
    /// How many have disk space behind them.
    backed: u64,
}

#[derive(Debug, Clone, Copy, Default)]
struct Slab {
    /// How many extents touch it.
    extents: u32,
    is_backed: bool,
    /// Whether it has been unused since the last [`Slabs::age`].
    is_stale: bool,
}

impl Slab {
    fn is_idle(&self) -> bool {
        self.is_backed && self.extents == 0
    }
}

impl Slabs {
    fn touching(&mut self, bytes: &Range<u64>) -> &mut [Slab] {
        let (first, end) = (index(bytes.start / SLAB), index(bytes.end.div_ceil(SLAB)));
        self.slabs.resize(self.slabs.len().max(end), Slab::default());
        &mut self.slabs[first..end]
    }

    /// Counts an extent, and says whether all of it has disk space.
    pub(super) fn enter(&mut self, extent: &Range<u64>) -> bool {
        self.touching(extent).iter_mut().fold(true, |all, slab| {
            (slab.extents, slab.is_stale) = (slab.extents + 1, false);
            all && slab.is_backed
        })
    }

    /// Says whether a slab has become idle.
    pub(super) fn leave(&mut self, extent: &Range<u64>) -> bool {
        self.touching(extent).iter_mut().fold(false, |any, slab| {
            slab.extents -= 1;
            any || slab.is_idle()
        })
    }

    pub(super) fn backed_bytes(&self) -> u64 {
        self.backed * SLAB
    }

    pub(super) fn set_backed(&mut self, bytes: &Range<u64>, is_backed: bool) {
        let slabs = self.touching(bytes);
        let changed = slabs.iter().filter(|slab| slab.is_backed != is_backed).count() as u64;
        slabs.iter_mut().for_each(|slab| (slab.is_backed, slab.is_stale) = (is_backed, false));
        self.backed = if is_backed { self.backed + changed } else { self.backed - changed };
    }

    /// The first run of slabs that touch `bytes` and have no disk space.
    pub(super) fn first_gap(&self, bytes: Range<u64>) -> Option<Range<u64>> {
        let is_gap = |at: &u64| !self.slabs.get(index(*at)).is_some_and(|slab| slab.is_backed);
        run(bytes.start / SLAB..bytes.end.div_ceil(SLAB), is_gap)
    }

    /// The first run of idle slabs from byte `from` on.
    pub(super) fn first_idle(&self, from: u64, stale_only: bool) -> Option<Range<u64>> {
        run(from / SLAB..self.slabs.len() as u64, |&at| {
            let slab = self.slabs[index(at)];
            slab.is_idle() && (slab.is_stale || !stale_only)
        })
    }

    /// Marks what is idle now, and says whether any of it wasn't marked yet.
    pub(super) fn age(&mut self) -> bool {
        let fresh = self.slabs.iter_mut().filter(|slab| slab.is_idle() && !slab.is_stale);
        fresh.map(|slab| slab.is_stale = true).count() > 0
    }
}

/// The bytes of the first run of `slabs` that pass a test.
fn run(mut slabs: Range<u64>, passes: impl Fn(&u64) -> bool) -> Option<Range<u64>> {
    let first = slabs.find(&passes)?;
    Some(first * SLAB..(first + 1 + slabs.take_while(passes).count() as u64) * SLAB)
}

fn index(slab: u64) -> usize {
    usize::try_from(slab).unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_slab_that_stayed_unused_since_it_was_aged_is_stale() {
        let (mut slabs, [a, b]) = (Slabs::default(), [0..SLAB + 1, SLAB + 1..3 * SLAB]);
        assert!(!slabs.enter(&a) && !slabs.enter(&b));
        assert_eq!(slabs.first_gap(b.clone()), Some(SLAB..3 * SLAB));
        slabs.set_backed(&(0..4 * SLAB), true);
        assert!(slabs.leave(&b));
        assert_eq!(slabs.first_idle(0, true), None);
        assert_eq!(slabs.first_idle(0, false), Some(2 * SLAB..4 * SLAB));

        assert!(slabs.age() && !slabs.age());
        assert!(slabs.enter(&b) && slabs.leave(&b));
        assert_eq!(slabs.first_idle(0, true), Some(3 * SLAB..4 * SLAB));
        slabs.set_backed(&(3 * SLAB..4 * SLAB), false);
        assert_eq!(slabs.backed_bytes(), 3 * SLAB);
    }
}
