//! A group's own threads. They come with the first call that can use them, and sleep between calls.

use std::{
    hint, mem,
    sync::{
        Arc,
        atomic::{
            AtomicPtr, AtomicU64,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
            fence,
        },
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use device_backend::process::Birth;
use rustix::thread::{CpuSet, sched_setaffinity};

/// How long a helper looks out for the next job before it sleeps. That bridges a call's steps.
const SPINNING: Duration = Duration::from_micros(100);

/// The gate's lowest byte counts the helpers that are in the job, and the next says how many threads it wants.
/// None may enter while that is 0. The bits above count jobs.
const INSIDE: u64 = 0xff;
const WANTED: u64 = 0xff00;
const ONE_JOB: u64 = 1 << 16;
const CLOSING: u64 = u64::MAX;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

#[derive(Default)]
#[repr(align(128))]
struct Shared {
    gate: AtomicU64,
    /// A [`Job`] on its caller's stack.
    job: AtomicPtr<()>,
    /// A bit for each helper that sleeps, or is about to.
    sleepers: AtomicU64,
}

pub(super) struct Helpers {
    shared: Arc<Shared>,
    /// The first has the number 1, since the caller's thread is 0.
    threads: Vec<JoinHandle<()>>,
    /// The system has refused a thread, so no more are asked for.
    is_full: bool,
    /// Their cores, unless those are the ones of the thread that starts them.
    mask: Option<CpuSet>,
    birth: Birth,
}

impl Default for Helpers {
    fn default() -> Self {
        Self::on(None)
    }
}

impl Helpers {
    pub(super) fn on(mask: Option<CpuSet>) -> Self {
        let (shared, threads) = Default::default();
        Self { shared, threads, is_full: false, mask, birth: Birth::now() }
    }

    /// Starts helpers until there are so many threads with the caller's, and says how many of those there are.
    pub(super) fn provide(&mut self, threads: usize) -> usize {
        while self.threads.len() + 1 < threads && !self.is_full {
            let (shared, number, mask) = (self.shared.clone(), self.threads.len() + 1, self.mask);
            let serve = move || {
                let _ = mask.map(|mask| sched_setaffinity(None, &mask));
                shared.serve(number);
            };
            let thread = thread::Builder::new().name("memlane-helper".into());
            match thread.spawn(serve) {
                Ok(thread) => self.threads.push(thread),
                Err(error) => {
                    tracing::warn!(%error, "a rank's collectives get only {number} of {threads} threads");
                    self.is_full = true;
                }
            }
        }
        threads.min(self.threads.len() + 1)
    }

    /// Calls `job` here, and on each of the other `threads` that comes before this call has ended. Only one
    /// thread at a time may run jobs, and a job must not unwind.
    pub(super) fn run(&self, threads: usize, job: Job<'_>) {
        let Shared { gate, sleepers, .. } = &*self.shared;
        self.shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        gate.fetch_add(ONE_JOB + ((threads as u64) << 8), Release);
        fence(SeqCst);
        let sleepers = sleepers.load(Relaxed);
        let asleep = self.threads.iter().zip(1..threads).filter(|it| sleepers >> it.1 & 1 == 1);
        asleep.for_each(|(helper, _)| helper.thread().unpark());
        job(0);
        let (mut seen, mut tries) = (gate.fetch_and(!WANTED, Acquire), 0u32);
        while seen & INSIDE != 0 {
            tries = tries.saturating_add(1);
            // A helper in mid-copy may have lost its core.
            if tries < 2000 {
                hint::spin_loop()
            } else {
                thread::yield_now()
            }
            seen = gate.load(Acquire);
        }
    }
}

impl Shared {
    fn serve(&self, number: usize) {
        let mut last = 0;
        loop {
            let is_due = |gate: u64| gate / ONE_JOB != last && (gate & WANTED) >> 8 > number as u64;
            let enter = |gate| (gate != CLOSING && is_due(gate)).then(|| gate + 1);
            self.wait_until(number, || is_due(self.gate.load(Relaxed)));
            match self.gate.fetch_update(Acquire, Relaxed, enter) {
                Ok(gate) => {
                    last = gate / ONE_JOB;
                    // SAFETY: the job was stored before the gate opened, and its caller waits for all who enter.
                    unsafe { (*self.job.load(Relaxed).cast::<Job<'_>>())(number) };
                    self.gate.fetch_sub(1, Release);
                }
                Err(CLOSING) => return,
                Err(_) => {}
            }
        }
    }

    fn wait_until(&self, number: usize, is_over: impl Fn() -> bool) {
        let spin = || (0..64).inspect(|_| hint::spin_loop()).any(|_| is_over());
        let mut began = Instant::now();
        while !spin() {
            if began.elapsed() < SPINNING {
                thread::yield_now();
                continue;
            }
            // A fence lies between the store and the load on both sides, so one sees the other.
            self.sleepers.fetch_or(1 << number, Relaxed);
            fence(SeqCst);
            if !is_over() {
                thread::park();
            }
            self.sleepers.fetch_and(!(1 << number), Relaxed);
            // It may have missed the job that woke it, but the call has more.
            began = Instant::now();
        }
    }
}

impl Drop for Helpers {
    fn drop(&mut self) {
        let threads = mem::take(&mut self.threads);
        if self.birth.is_inherited() {
            // A forked child has no such threads.
            return mem::forget(threads);
        }
        self.shared.gate.store(CLOSING, SeqCst);
        threads.iter().for_each(|it| it.thread().unpark());
        threads.into_iter().for_each(|it| _ = it.join());
    }
}
