//! Spreads the parts of a job over a rank's threads.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use device_backend::process::contain;

use super::{MAX_THREADS, ThreadPool, ThreadSettings, helpers::Helpers};

/// The fewest bytes of a call that are worth a thread which is spinning, and one which may have to be woken.
const LEAST_BYTES: [usize; 2] = [32 << 10, 128 << 10];

#[derive(Default)]
pub(crate) struct Team {
    most: usize,
    pool: Option<Arc<dyn ThreadPool>>,
    helpers: Helpers,
    /// The threads of the current call, and whether they are the pool's.
    threads: usize,
    is_lent: bool,
}

impl Team {
    pub(crate) fn new(settings: &ThreadSettings, share: usize) -> Self {
        let most = settings.count.unwrap_or(share).min(MAX_THREADS);
        Self { most, pool: settings.pool.clone(), ..Self::default() }
    }

    pub(crate) fn most(&self) -> usize {
        self.most
    }

    /// Chooses the threads for a call on so many bytes, and says how many they are: at most `limit`.
    pub(crate) fn begin(&mut self, bytes: usize, limit: usize) -> usize {
        let (share, most) = (self.most, self.most.min(limit));
        self.threads = 1;
        if most > 1 && bytes >= 2 * knob("L0", LEAST_BYTES[0]) {
            let ask = |pool: &Arc<dyn ThreadPool>| contain(|| (pool.threads(share), pool.spins()));
            let (lent, spins) = self.pool.as_ref().and_then(ask).unwrap_or_default();
            self.is_lent = lent > 0;
            let least =
                if self.is_lent && spins { knob("L0", LEAST_BYTES[0]) } else { LEAST_BYTES[1] };
            let worth = most.min(bytes / least).max(1);
            self.threads = if self.is_lent { worth.min(lent) } else { self.helpers.provide(worth) };
        }
        self.threads
    }

    pub(crate) fn is_alone(&self) -> bool {
        self.threads <= 1
    }

    /// Calls `work` once for each of `parts`, which are 1 to [`MAX_THREADS`]. It returns when all have ended, so
    /// no other thread is then touching their memory.
    ///
    /// A thread starts with the same part each time, whose bytes it has in its cache. Then it takes those that
    /// nobody has begun, so the job never waits for a thread to wake.
    pub(crate) fn each(&self, parts: usize, work: &(dyn Fn(usize) + Sync)) {
        let threads = self.threads.min(parts);
        if threads <= 1 {
            return (0..parts).for_each(work);
        }
        let (left, has_failed) = (AtomicU64::new(u64::MAX >> (64 - parts)), AtomicBool::new(false));
        let take_parts = |thread: usize| {
            let mut next = (thread < threads).then(|| thread * parts / threads);
            while let Some(part) = next {
                let is_ours = left.fetch_and(!(1 << part), Relaxed) >> part & 1 == 1;
                if is_ours && contain(|| work(part)).is_none() {
                    has_failed.store(true, Relaxed);
                }
                let rest = left.load(Relaxed).rotate_right(part as u32);
                next = (rest != 0).then(|| (part + rest.trailing_zeros() as usize) % 64);
            }
        };
        match self.pool.as_ref().filter(|_| self.is_lent) {
            // A panic mustn't unwind through a call, whose peers may be writing to the caller's memory.
            Some(pool) => _ = contain(|| pool.run(&take_parts)),
            None => self.helpers.run(threads, &take_parts),
        }
        if left.load(Relaxed) != 0 {
            take_parts(0);
        }
        assert!(!has_failed.into_inner(), "a part of a collective has panicked");
    }
}

pub(crate) fn knob(name: &'static str, default: usize) -> usize {
    std::env::var(name).map_or(default, |it| it.parse().unwrap())
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Team").field("most", &self.most).finish_non_exhaustive()
    }
}
