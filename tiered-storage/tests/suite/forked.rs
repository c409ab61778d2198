//! A forked child that has its parent's store in its memory.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use device_backend::testing::in_own_process;
use tiered_storage::{Error, Result, Tier};

use crate::fixture::{Fixture, MIB, Outcome};

/// Gives a child the process's copy of `held`, and returns the parent's own once the child has ended well.
fn in_a_child<T>(held: T, play: impl FnOnce(T)) -> T {
    let mut status = -1;
    // SAFETY: the child takes no lock of another thread's, and the alarm ends it if it hangs.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(60);
                libc::_exit(catch_unwind(AssertUnwindSafe(|| play(held))).is_err().into())
            }
            child => libc::waitpid(child, &raw mut status, 0),
        }
    };
    assert_eq!(status, 0);
    held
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
    in_a_child((), |()| {
        let moving = spilled.move_to(Tier::Host);
        assert!(moving.wait_timeout(Duration::ZERO));
        assert_refused(moving.wait());
        assert_refused(spilled.read(&it.stream));
        assert_refused(it.store.prefetch([&spilled]).wait());
        assert_refused(it.store.schedule([&spilled]));
        assert_refused(it.store.buffer(1));
        assert_refused(it.store.lend_file(std::env::current_exe().unwrap(), []));
    });
    it.assert_holds(&spilled, 1);
    Ok(())
}

#[test]
fn a_forked_childs_drops_end_and_leave_the_parent_its_bytes() -> Outcome {
    if !in_own_process(|_| {}) {
        return Ok(());
    }
    let mut it = Fixture::new(4 * MIB, 4 * MIB);
    let [spilled, leased] = [Tier::File, Tier::Device].map(|tier| it.filled_in(tier, MIB, 1));
    let guards = (leased.read(&it.stream)?, spilled.pin(Tier::Host), it.store.schedule([&leased])?);
    let held = in_a_child((it.store, spilled, leased, guards), drop);
    it.store = held.0;
    it.assert_holds(&held.1, 1);
    it.assert_holds(&held.2, 1);
    Ok(())
}
