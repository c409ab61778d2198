//! The flag and sleep protocol under loom, which tries every order of the ranks' accesses and every
//! stale value that the memory model allows.
//!
//! A sleep here has no time limit, so a lost wake-up is a deadlock, which loom reports.

#[path = "../src/transport/shm/control/protocol.rs"]
#[expect(dead_code, reason = "the crate uses all of it")]
mod protocol;

mod sync {
    pub(crate) use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
}

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::Ordering::{Relaxed, Release},
    },
    time::Duration,
};

use loom::{
    cell::Cell,
    sync::{Condvar, Mutex},
    thread,
};
use protocol::{Bell, Cause, DIED, LEFT, Pace, Pause, Protocol, Stop};
use sync::{AtomicU32, AtomicU64};

const ALIVE: u32 = 1;

struct Shared {
    heads: Vec<AtomicU64>,
    lives: Vec<AtomicU32>,
    bell: AtomicU32,
    verdict: AtomicU64,
    /// As in the kernel, comparing the word and going to sleep are one act under a lock.
    futex: (Mutex<()>, Condvar),
    /// Each line's, in plain memory, where loom reports any race.
    payloads: Vec<Cell<u32>>,
    /// A caller's memory, which a peer reads where it lies.
    buffer: AtomicU32,
}

// SAFETY: loom runs one thread at a time, and checks every access to a cell.
unsafe impl Sync for Shared {}

/// One rank's view.
struct Model(Arc<Shared>, usize);

impl Deref for Model {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Protocol for Model {
    fn size(&self) -> usize {
        self.lives.len()
    }

    fn rank(&self) -> usize {
        self.1
    }

    fn head(&self, line: usize) -> &AtomicU64 {
        &self.heads[line]
    }

    fn life(&self, rank: usize) -> &AtomicU32 {
        &self.lives[rank]
    }

    fn verdict(&self) -> &AtomicU64 {
        &self.verdict
    }
}

impl Bell for Model {
    fn bell(&self) -> &AtomicU32 {
        &self.bell
    }

    fn sleep(&self, bell: u32, _: Duration) {
        let held = self.futex.0.lock().unwrap();
        if self.bell.load(Relaxed) == bell {
            drop(self.futex.1.wait(held).unwrap());
        }
    }

    fn wake(&self) {
        let _held = self.futex.0.lock().unwrap();
        self.futex.1.notify_all();
    }
}

/// Looks once, and then sleeps or gives up.
#[derive(Clone, Copy)]
enum Then {
    Sleep,
    GiveUp,
}

impl Pace for Then {
    fn spin(&mut self, mut is_over: impl FnMut() -> bool) -> bool {
        is_over()
    }

    fn pause(&mut self) -> Pause {
        match self {
            Self::Sleep => Pause::Sleep(Duration::MAX),
            Self::GiveUp => Pause::GiveUp,
        }
    }
}

impl Model {
    fn step(&self, step: u32, mut pace: Then) -> Result<(), Stop> {
        self.announce(step, 0);
        self.wait(step, &mut pace)
    }

    /// Puts out a value, takes the step, and reads what the others have put out.
    fn exchange(&self, step: u32) {
        self.payloads[self.line_of(step, self.rank())].set(step);
        assert_eq!(self.step(step, Then::Sleep), Ok(()));
        assert!(self.peers().all(|peer| self.payloads[self.line_of(step, peer)].get() == step));
    }

    /// What the kernel and the next liveness thread do between them, or a drop alone.
    fn end(&self, life: u32) -> Result<(), Stop> {
        self.lives[self.rank()].store(life, Release);
        self.ring();
        Ok(())
    }
}

/// Runs each rank on a thread, with at most that many preemptions, and shows `check` the results.
fn explore<R: Send + 'static>(
    size: usize,
    preemptions: usize,
    run: fn(&Model, usize) -> R,
    check: fn(&[R]),
) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(move || {
        let shared = Arc::new(Shared {
            heads: (0..2 * size).map(|_| Default::default()).collect(),
            lives: (0..size).map(|_| AtomicU32::new(ALIVE)).collect(),
            bell: AtomicU32::new(0),
            verdict: AtomicU64::new(0),
            futex: Default::default(),
            payloads: (0..2 * size).map(|_| Default::default()).collect(),
            buffer: AtomicU32::new(0),
        });
        let start = |rank| {
            let model = Model(shared.clone(), rank);
            thread::spawn(move || run(&model, rank))
        };
        let others: Vec<_> = (1..size).map(start).collect();
        let mut results = vec![run(&Model(shared, 0), 0)];
        results.extend(others.into_iter().map(|thread| thread.join().unwrap()));
        check(&results);
    });
}

#[test]
#[ignore = "slow: loom tries every order"]
fn no_wake_up_is_lost_and_no_line_is_reused_while_it_is_read() {
    explore(2, 2, |model, _| (1..=3).for_each(|step| model.exchange(step)), |_| {});
}

#[test]
#[ignore = "slow: loom tries every order"]
fn the_last_of_three_wakes_both_sleepers() {
    explore(3, 2, |model, _| model.exchange(1), |_| {});
}

#[test]
#[ignore = "slow: loom tries every order"]
fn an_idler_wakes_for_the_leaders_post() {
    let run = |model: &Model, rank| {
        if rank == 1 {
            assert_eq!(model.idle(1, 0, &mut Then::Sleep), Ok(()));
        }
        model.exchange(1);
    };
    explore(2, 4, run, |_| {});
}

#[test]
#[ignore = "slow: loom tries every order"]
fn a_death_wakes_a_waiter_and_an_idler() {
    let run = |model: &Model, rank| match rank {
        0 => model.step(1, Then::Sleep),
        1 => model.idle(1, 2, &mut Then::Sleep),
        _ => model.end(DIED),
    };
    explore(3, 2, run, |results| assert_eq!(results[..2], [Err(Stop::Trouble(Cause::Died(2))); 2]));
}

#[test]
#[ignore = "slow: loom tries every order"]
fn a_rank_that_leaves_fails_the_next_step_and_not_its_last() {
    let run = |model: &Model, rank| {
        model.exchange(1);
        if rank == 0 { model.step(2, Then::Sleep) } else { model.end(LEFT) }
    };
    explore(2, 4, run, |results| assert_eq!(results[0], Err(Stop::Trouble(Cause::Left(1)))));
}

#[test]
#[ignore = "slow: loom tries every order"]
fn a_verdict_wakes_a_sleeper_and_spares_the_step_before_it() {
    let run = |model: &Model, rank| {
        model.exchange(1);
        if rank == 0 {
            model.step(2, Then::Sleep)
        } else {
            model.publish(2, Cause::Aborted(1));
            Ok(())
        }
    };
    explore(2, 4, run, |results| assert_eq!(results[0], Err(Stop::Trouble(Cause::Aborted(1)))));
}

#[test]
#[ignore = "slow: loom tries every order"]
fn a_reader_never_succeeds_with_what_the_owner_wrote_after_giving_up() {
    let run = |model: &Model, rank| {
        if rank == 1 {
            let read = model.buffer.load(Relaxed);
            return model.step(1, Then::Sleep).map(|()| read);
        }
        // An earlier verdict about a later step must not hide this one.
        model.publish(2, Cause::Aborted(0));
        let _ = model.step(1, Then::GiveUp).inspect_err(|_| model.publish(1, Cause::Late(1, 0)));
        model.buffer.store(7, Relaxed);
        Ok(0)
    };
    explore(2, 4, run, |results| assert_ne!(results[1], Ok(7)));
}

#[test]
#[ignore = "slow: loom tries every order"]
fn nobody_passes_a_step_that_is_incomplete_after_a_verdict() {
    let run = |model: &Model, _| match model.step(1, Then::GiveUp) {
        Ok(()) => "passed",
        Err(_) => {
            model.publish(1, Cause::Failed(0));
            if model.is_complete(1) { "exposed" } else { "safe" }
        }
    };
    explore(2, 4, run, |results| {
        assert!(!(results.contains(&"passed") && results.contains(&"safe")))
    });
}
