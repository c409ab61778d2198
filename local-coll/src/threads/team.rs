//! Spreads the parts of a job over a rank's threads.

use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use device_backend::process::{Birth, contain};

use super::{Cores, MAX_THREADS, ThreadPool, ThreadSettings, helpers::Helpers};

/// The fewest bytes of work that justify one more thread: a spinning one, and one that may have to be
/// woken.
const LEAST_BYTES: [usize; 2] = [32 << 10, 128 << 10];

#[derive(Default)]
pub(crate) struct Team {
    most: usize,
    /// How many threads may be at work in this process, for all of its groups, and how many are.
    most_in_process: usize,
    at_work: Arc<AtomicUsize>,
    pool: Option<Arc<dyn ThreadPool>>,
    helpers: Helpers,
    /// The threads of the current call, and whether they are the pool's.
    threads: usize,
    is_lent: bool,
}

impl Team {
    /// `cores` has an entry for each of the group's ranks on this host. This process runs
    /// `ranks_in_process` of them.
    pub(crate) fn new(
        settings: &ThreadSettings,
        cores: &[Cores],
        rank: usize,
        ranks_in_process: usize,
    ) -> Self {
        let share = || cores[rank].share_among(cores, settings.ranks_on_host);
        let most = settings.count.unwrap_or_else(share).min(MAX_THREADS);
        let is_bound = !settings.bound_cores().is_empty();
        Self {
            most,
            most_in_process: most * ranks_in_process,
            at_work: at_work_in_this_process(),
            pool: settings.pool.clone(),
            helpers: Helpers::on(is_bound.then(|| cores[rank].mask())),
            ..Self::default()
        }
    }

    pub(crate) fn most(&self) -> usize {
        self.most
    }

    /// Chooses the threads for a call on `bytes` bytes, and returns their number, which is at most
    /// `limit`.
    pub(crate) fn begin(&mut self, bytes: usize, limit: usize) -> usize {
        let (share, most) = (self.most, self.most.min(limit));
        self.threads = 1;
        if most > 1 && bytes >= 2 * LEAST_BYTES[0] {
            let ask = |pool: &Arc<dyn ThreadPool>| contain(|| (pool.threads(share), pool.spins()));
            let (lent, spins) = self.pool.as_ref().and_then(ask).unwrap_or_default();
            self.is_lent = lent > 0;
            let least = LEAST_BYTES[usize::from(!(self.is_lent && spins))];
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
        let wanted = self.threads.min(parts);
        if wanted <= 1 {
            return (0..parts).for_each(work);
        }
        let granted = |busy| self.most_in_process.saturating_sub(busy).clamp(1, wanted);
        let busy = self.at_work.fetch_update(Relaxed, Relaxed, |busy| Some(busy + granted(busy)));
        let threads = granted(busy.unwrap_or_default());
        let (left, has_failed) = (AtomicU64::new(u64::MAX >> (64 - parts)), AtomicBool::new(false));
        let take_parts = |thread: usize| {
            let mut next = (thread < threads).then(|| thread * parts / threads);
            while let Some(part) = next {
                let is_ours = left.fetch_and(!(1 << part), Relaxed) >> part & 1 == 1;
                if is_ours && contain(|| work(part)).is_none() {
                    has_failed.store(true, Relaxed);
                }
                let rest = left.load(Relaxed).rotate_right(part.try_into().unwrap_or(0));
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
        self.at_work.fetch_sub(threads, Relaxed);
        assert!(!has_failed.into_inner(), "a part of a collective has panicked");
    }
}

fn at_work_in_this_process() -> Arc<AtomicUsize> {
    // A forked child takes the next counter, since its parent's may count threads that the child lacks.
    static COUNTS: [OnceLock<Arc<AtomicUsize>>; 16] = [const { OnceLock::new() }; _];
    COUNTS[(Birth::now().generation() % 16) as usize].get_or_init(Arc::default).clone()
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Team").field("most", &self.most).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::{
        collections::HashSet,
        sync::{Barrier, Mutex},
        thread,
        time::Duration,
    };

    use super::*;

    #[test]
    fn groups_that_join_at_the_same_time_get_the_same_counter() {
        let (first, start) = (at_work_in_this_process(), Barrier::new(4));
        let ask = || {
            start.wait();
            assert!((0..100_000).all(|_| Arc::ptr_eq(&first, &at_work_in_this_process())));
        };
        thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(ask)));
    }

    #[test]
    fn the_groups_of_a_process_have_one_share_between_them() {
        let settings = ThreadSettings { count: Some(3), ..ThreadSettings::default() };
        let [mut first, mut second] =
            [0; 2].map(|_| Team::new(&settings, &[Cores::default()], 0, 1));
        assert!(Arc::ptr_eq(&first.at_work, &second.at_work));
        // Other tests' groups count in that one.
        first.at_work = Arc::default();
        second.at_work = first.at_work.clone();
        assert_eq!([first.begin(1 << 20, 64), second.begin(1 << 20, 64)], [3, 3]);
        let seen = Mutex::new(HashSet::new());
        let note = |_| {
            thread::sleep(Duration::from_millis(2));
            seen.lock().unwrap().insert(thread::current().id());
        };
        first.each(3, &|part| second.each(if part == 0 { 12 } else { 0 }, &note));
        assert_eq!(seen.lock().unwrap().len(), 1);
        let all = Barrier::new(3);
        second.each(3, &|_| _ = all.wait());
    }
}
