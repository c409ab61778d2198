//! The words through which gathers report to the host. A kernel writes them to pinned memory, so
//! reading them makes no call to the driver, and a graph's replays report too.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use crate::{
    DevicePtr, Result,
    codec::gpu::slots::{PinnedSlot, Slots as Pool},
};

#[derive(Debug)]
enum Words<const N: usize> {
    Ordinary([AtomicU64; N]),
    Pinned(PinnedSlot),
}

impl<const N: usize> Words<N> {
    fn pinned(pool: &Arc<Pool>) -> Result<Self> {
        pool.pinned(N * size_of::<u64>(), 0).map(Self::Pinned)
    }

    fn get(&self) -> &[AtomicU64; N] {
        match self {
            Self::Ordinary(words) => words,
            // SAFETY: a slot is aligned and this long, and kernels write whole words to it.
            Self::Pinned(slot) => unsafe { &*slot.host_ptr().cast() },
        }
    }

    fn device_ptr(&self) -> DevicePtr {
        match self {
            Self::Ordinary(_) => unreachable!("kernels are given only pinned words"),
            Self::Pinned(slot) => slot.device_ptr(),
        }
    }
}

impl<const N: usize> Default for Words<N> {
    fn default() -> Self {
        Self::Ordinary([const { AtomicU64::new(0) }; N])
    }
}

/// What a row cache's gathers have done, a graph's replays included. A row that one call names
/// several times counts once. While a call is ending, some figures may have it and others not.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RowStats {
    /// The calls that had any indices.
    pub calls: u64,
    /// The rows that were in slots.
    pub hits: u64,
    /// The rows that were fetched.
    pub misses: u64,
    /// The stored bytes that crossed the link for them.
    pub bytes: u64,
    /// The hits of the last call.
    pub last_hits: u64,
    /// The misses of the last call.
    pub last_misses: u64,
    /// The bytes of the last call.
    pub last_bytes: u64,
}

/// The counters that gathers update. Clones share them.
#[derive(Debug, Clone, Default)]
pub struct Tally(Arc<Words<7>>);

impl Tally {
    pub(super) fn pinned(pool: &Arc<Pool>) -> Result<Self> {
        Ok(Self(Arc::new(Words::pinned(pool)?)))
    }

    pub(super) fn device_ptr(&self) -> DevicePtr {
        self.0.device_ptr()
    }

    /// Whether it is a clone of `other`.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The figures so far.
    pub fn read(&self) -> RowStats {
        let [calls, hits, misses, bytes, last_hits, last_misses, last_bytes] =
            self.0.get().each_ref().map(|it| it.load(SeqCst));
        RowStats { calls, hits, misses, bytes, last_hits, last_misses, last_bytes }
    }

    /// Counts a call that the CPU has looked up.
    pub fn count(&self, hits: usize, misses: usize, bytes: usize) {
        let words = self.0.get();
        words[0].fetch_add(1, SeqCst);
        for (at, figure) in [hits, misses, bytes].into_iter().enumerate() {
            words[1 + at].fetch_add(figure as u64, SeqCst);
            words[4 + at].store(figure as u64, SeqCst);
        }
    }
}

/// What went wrong in a gather that ran.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mishap {
    /// The first of a call's indices that were out of range.
    BadIndex(i64),
    /// A coded block was damaged.
    Damage,
}

/// Holds the latest [`Mishap`] of each kind that gathers have reported. Clones share it.
#[derive(Debug, Clone, Default)]
pub struct Mishaps(Arc<Words<2>>);

impl Mishaps {
    pub(super) fn pinned(pool: &Arc<Pool>) -> Result<Self> {
        Ok(Self(Arc::new(Words::pinned(pool)?)))
    }

    pub(super) fn device_ptr(&self) -> DevicePtr {
        self.0.device_ptr()
    }

    /// Reports a mishap from the CPU.
    pub fn note(&self, mishap: Mishap) {
        match mishap {
            // Index 0 is always in range, so zero can mean that there is no bad index.
            Mishap::BadIndex(index) => self.0.get()[0].store(index.cast_unsigned(), SeqCst),
            Mishap::Damage => self.0.get()[1].store(1, SeqCst),
        }
    }

    /// Removes and returns a reported mishap. Damage is returned before a bad index.
    pub fn take(&self) -> Option<Mishap> {
        let take = |word: &AtomicU64| (word.load(SeqCst) != 0).then(|| word.swap(0, SeqCst));
        let [index, damage] = self.0.get();
        if take(damage).is_some_and(|it| it != 0) {
            return Some(Mishap::Damage);
        }
        take(index).filter(|&it| it != 0).map(|it| Mishap::BadIndex(it.cast_signed()))
    }
}
