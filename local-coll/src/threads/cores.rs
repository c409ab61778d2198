//! The cores that a rank may run on, and its share of those that ranks have in common.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use device_backend::process::{CpuQuota, cpu_quotas};
use rustix::thread::{CpuSet, sched_getaffinity};

const WORDS: usize = 16;
/// How many of the control groups above a rank are heeded, the tightest first.
const QUOTAS: usize = 4;

#[derive(Debug, Clone, Default)]
pub(crate) struct Cores {
    /// A bit for each core of its affinity mask.
    mask: [u64; WORDS],
    /// Each control group's id, and its quota in thousandths of a core. Zeros fill the rest.
    quotas: [[u64; 2]; QUOTAS],
}

/// [`Cores`] in the group's memory.
#[repr(C)]
pub(crate) struct SharedCores {
    mask: [AtomicU64; WORDS],
    quotas: [[AtomicU64; 2]; QUOTAS],
}

impl Cores {
    pub(crate) fn of_this_thread(and: &[usize]) -> Self {
        let (allowed, mut quotas) = (sched_getaffinity(None).unwrap_or_default(), cpu_quotas());
        quotas.sort_by_key(|it| it.thousandths);
        let cores = (0..CpuSet::MAX_CPU.min(64 * WORDS))
            .filter(|core| allowed.is_set(*core) || and.contains(core));
        Self::new(
            cores,
            quotas.into_iter().map(|CpuQuota { group, thousandths, .. }| [group, thousandths]),
        )
    }

    fn new(
        cores: impl IntoIterator<Item = usize>,
        quotas: impl IntoIterator<Item = [u64; 2]>,
    ) -> Self {
        let mut this = Self::default();
        cores.into_iter().for_each(|core| this.mask[core / 64] |= 1 << (core % 64));
        this.quotas.iter_mut().zip(quotas).for_each(|(place, quota)| *place = quota);
        this
    }

    fn has(&self, core: usize) -> bool {
        self.mask[core / 64] >> (core % 64) & 1 == 1
    }

    pub(super) fn mask(&self) -> CpuSet {
        let mut mask = CpuSet::new();
        (0..64 * WORDS).filter(|&core| self.has(core)).for_each(|core| mask.set(core));
        mask
    }

    /// How many threads this rank may use, where `all` are its group's ranks on the host, itself included. It has
    /// an even part of each of its cores and of each of its quotas, and always the caller's thread.
    ///
    /// If the host runs more `ranks` than that, the others are assumed to share the cores and quotas
    /// that these have in common.
    pub(crate) fn share_among(&self, all: &[Self], ranks: usize) -> usize {
        /// A whole core. Parts are rounded up, so that thirds add up to one.
        const CORE: u64 = 1 << 30;
        let sharers = |has: &dyn Fn(&Self) -> bool| match all.iter().filter(|it| has(it)).count() {
            0 | 1 => 1,
            count => (count.saturating_mul(ranks) / all.len()).max(count) as u64,
        };
        let own = (0..64 * WORDS).filter(|&core| self.has(core));
        let by_mask =
            own.map(|core| CORE.div_ceil(sharers(&|it| it.has(core)))).sum::<u64>() / CORE;
        let by_quotas = self.quotas.iter().filter(|it| it[1] > 0).map(|&[group, thousandths]| {
            thousandths
                / 1000
                / sharers(&|it| it.quotas.iter().any(|it| it[0] == group && it[1] > 0))
        });
        usize::try_from(by_quotas.fold(by_mask, u64::min)).unwrap_or(1).max(1)
    }
}

impl SharedCores {
    pub(crate) fn set(&self, cores: &Cores) {
        let words = cores.mask.iter().chain(cores.quotas.as_flattened());
        let places = self.mask.iter().chain(self.quotas.as_flattened());
        places.zip(words).for_each(|(place, &word)| place.store(word, Relaxed));
    }

    pub(crate) fn get(&self) -> Cores {
        let load = |word: &AtomicU64| word.load(Relaxed);
        let quotas = self.quotas.each_ref().map(|it| it.each_ref().map(load));
        Cores { mask: self.mask.each_ref().map(load), quotas }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(all: &[Cores]) -> Vec<usize> {
        all.iter().map(|it| it.share_among(all, 0)).collect()
    }

    #[test]
    fn a_rank_has_its_own_cores_and_an_even_part_of_the_common_ones() {
        let on = |cores| Cores::new(cores, []);
        assert_eq!(shares(&[on(0..8), on(8..12)]), [8, 4]);
        assert_eq!(shares(&[on(0..12), on(0..12), on(0..12)]), [4; 3]);
        assert_eq!(shares(&[on(0..16), on(0..16), on(0..16)]), [5; 3]);
        assert_eq!(shares(&[on(60..72), on(68..72)]), [10, 2]);
        assert_eq!(shares(&[on(0..1), on(0..1), on(0..0)]), [1; 3]);
    }

    #[test]
    fn ranks_outside_the_group_share_what_its_ranks_have_in_common() {
        let first_of_eight = |pair: [Cores; 2]| pair[0].share_among(&pair, 8);
        assert_eq!(first_of_eight([Cores::new(0..64, []), Cores::new(0..64, [])]), 8);
        assert_eq!(first_of_eight([Cores::new(0..8, []), Cores::new(8..16, [])]), 8);
        assert_eq!(first_of_eight([0..8, 8..16].map(|it| Cores::new(it, [[1, 16000]]))), 2);
    }

    #[test]
    fn a_quota_is_divided_among_the_ranks_under_it() {
        let common = [7, 9500];
        let ranks = [Cores::new(0..8, [common]), Cores::new(8..16, [[8, 2000], common])];
        assert_eq!(shares(&ranks), [4, 2]);
        assert_eq!(shares(&[Cores::new(0..8, [[1, 6000]]), Cores::new(8..16, [[2, 500]])]), [6, 1]);
    }
}
