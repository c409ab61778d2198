//! A forked child that has its parent's store in its memory.

use std::{
    iter,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Barrier, Once},
    thread,
    time::Duration,
};

use device_backend::testing::in_own_process;
use tiered_storage::{BufferId, ElasticBudget, Error, Policy, Result, State, Tier};

use crate::fixture::{Fixture, MIB, Outcome};

/// Gives a child the process's copy of `held`, and returns the parent's own with the child's status.
pub(crate) fn in_a_child<T>(held: T, play: impl FnOnce(T)) -> (T, libc::c_int) {
    let mut status = -1;
    // SAFETY: the child takes no lock of another thread's, and the alarm ends it if it hangs.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(30);
                libc::_exit(catch_unwind(AssertUnwindSafe(|| play(held))).is_err().into())
            }
            child => libc::waitpid(child, &raw mut status, 0),
        }
    };
    (held, status)
}

fn assert_refused<T>(result: Result<T>) {
    assert!(matches!(result, Err(Error::Invalid(why)) if why.contains("forked child")));
}

#[test]
fn a_forked_childs_requests_fail_at_once() -> Outcome {
    if !in_own_process(|_| {}) {
        return Ok(());
    }
    let it = Fixture::new(4 * MIB, 4 * MIB);
    let spilled = it.filled_in(Tier::File, MIB, 1);
    let elastic = ElasticBudget::new(&it.store, 0);
    let ((), status) = in_a_child((), |()| {
        assert_refused(elastic.set_range(4 << 20..=4 << 20));
        let moving = spilled.move_to(Tier::Host);
        assert!(moving.wait_timeout(Duration::ZERO));
        assert_refused(moving.wait());
        assert_refused(spilled.read(&it.stream));
        assert_refused(it.store.prefetch([&spilled]).wait());
        assert_refused(it.store.schedule([&spilled]));
        assert_refused(it.store.buffer(1));
        assert_refused(it.store.lend_file(std::env::current_exe().unwrap(), []));
    });
    assert_eq!(status, 0);
    it.assert_holds(&spilled, 1);
    Ok(())
}

/// Keeps the store locked, from the first search for a victim until the test meets it a second time.
struct Stalling;

static MEETING: Barrier = Barrier::new(2);

impl Policy for Stalling {
    fn entered(&mut self, _: BufferId, _: usize) {}

    fn used(&mut self, _: BufferId) {}

    fn left(&mut self, _: BufferId) {}

    fn victims(&self) -> Box<dyn Iterator<Item = BufferId> + '_> {
        static FIRST: Once = Once::new();
        FIRST.call_once(|| (0..2).for_each(|_| _ = MEETING.wait()));
        Box::new(iter::empty())
    }
}

#[test]
fn a_forked_child_reads_and_drops_its_handles_though_another_thread_had_the_store_locked() -> Outcome
{
    if !in_own_process(|_| {}) {
        return Ok(());
    }
    let it = Fixture::with(4 * MIB, 4 * MIB, |it| it.policy(Tier::Device, |_| Stalling));
    let [spilled, leased] = [Tier::File, Tier::Device].map(|tier| it.filled_in(tier, MIB, 1));
    let guards = (leased.read(&it.stream)?, spilled.pin(Tier::Host), it.store.schedule([&leased])?);
    let held = thread::scope(|scope| {
        scope.spawn(|| [2, 3].map(|seed| it.filled(2 * MIB, seed)));
        MEETING.wait();
        let (held, status) = in_a_child((it.store.clone(), spilled, leased, guards), |held| {
            let (store, spilled, leased, _) = &held;
            assert_eq!(store.stats().used(Tier::Device), 0);
            assert_eq!((leased.state(), leased.stable_ptr()), (State::default(), None));
            assert!(format!("{held:?}").contains("Store"));
            assert_refused(spilled.swap(leased).wait());
            assert_refused(store.build_buffer(1).stable().build());
            assert_refused(store.save(it.dir.path().join("saved")).write().wait());
        });
        MEETING.wait();
        assert_eq!(status, 0);
        held
    });
    it.assert_holds(&held.1, 1);
    it.assert_holds(&held.2, 1);
    Ok(())
}
