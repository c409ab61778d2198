//! Deadlines, idling, aborting, leaving and forking.

use std::{thread, time::Duration};

use local_coll::{Error, Op};

use crate::{
    KIB, assert_fails,
    checker::{Call, Checker, FORMS, MEMORIES, collectives},
    job::{
        LONG, ask, assert_works, each_case, finish, fork, hear_all, on_each_rank, on_groups, say,
        tell_all,
    },
};

const MOMENT: Duration = Duration::from_millis(50);

#[test]
fn within_sets_the_timeout_of_its_calls_only() {
    each_case(
        [()],
        |me, ()| {
            let mut group = me.join();
            group.set_timeout(Duration::ZERO);
            thread::sleep(MOMENT * u32::from(me.rank == 1));
            group.within(Duration::MAX).barrier().unwrap();
            assert_eq!(group.timeout(), Duration::ZERO);
            group.set_timeout(LONG);
            ask("met");
            // The late rank hears of the timeout that it caused.
            assert_fails!(
                group.within(MOMENT).barrier(),
                Error::Timeout { missing, waited, .. } if *missing == [1] && *waited == MOMENT
            );
        },
        |job, ()| {
            let mut ranks = job.start_all(2);
            hear_all(&mut ranks);
            for mut rank in ranks {
                rank.tell("go");
                finish([rank]);
            }
        },
    );
}

#[test]
fn idling_outlasts_the_timeout_and_ends_when_the_leader_calls() {
    on_groups(&[3], |mut group| {
        group.set_timeout(MOMENT / 10);
        for leader in [2, 0, 0] {
            let mut request = [0];
            if group.rank() == leader {
                thread::sleep(2 * MOMENT);
                request = [leader + 1];
            } else {
                group.idle(leader).unwrap();
                group.idle(leader).unwrap();
            }
            group.within(LONG).broadcast(&mut request, leader).unwrap();
            assert_eq!(request, [leader + 1]);
        }
    });
}

#[test]
fn an_idle_rank_hears_of_any_death() {
    each_case(
        [0, 2],
        |me, &victim| {
            let mut group = me.join();
            if me.rank == 0 {
                ask("leading");
            } else {
                say("idling");
            }
            let result = group.idle(0).and_then(|()| group.barrier());
            assert_fails!(result, Error::Died { rank, .. } if *rank == victim);
        },
        |job, &victim| {
            let mut ranks = job.start_all(3);
            hear_all(&mut ranks);
            thread::sleep(MOMENT);
            drop(ranks.remove(victim));
            finish([ranks.pop().unwrap()]);
            tell_all(&mut ranks);
            finish(ranks);
        },
    );
}

#[test]
fn an_abort_ends_calls_and_idling_on_every_rank() {
    each_case(
        [0, 1, 2],
        |me, &aborting| {
            let mut group = me.join();
            let handle = group.abort_handle();
            ask("joined");
            if me.rank == aborting {
                let handle = handle.clone();
                thread::spawn(move || {
                    thread::sleep(MOMENT);
                    handle.abort();
                });
            }
            let result = match me.rank {
                0 => group.barrier(),
                1 => group.idle(2),
                _ => group.idle(1),
            };
            assert_fails!(result, Error::Aborted { rank, .. } if *rank == aborting);
            assert_fails!(group.barrier(), Error::Ended { .. });
            drop(group);
            let mut next = me.join();
            handle.abort();
            assert_works(&mut next);
        },
        |job, _| {
            let mut ranks = job.start_all(3);
            hear_all(&mut ranks);
            tell_all(&mut ranks);
            finish(ranks);
        },
    );
}

#[test]
fn an_abort_fails_the_next_call_even_in_a_group_of_one() {
    on_groups(&[1], |mut group| {
        group.abort_handle().abort();
        assert_fails!(group.barrier(), Error::Aborted { rank: 0, .. });
    });
}

#[test]
fn a_call_that_one_rank_never_enters_names_it_and_changes_nothing() {
    on_each_rank(&[3], |me| {
        let calls = collectives().flat_map(|it| [3, 1000, 64 * KIB].map(|count| (it, count)));
        for (turn, (collective, count)) in calls.enumerate() {
            for &memory in &MEMORIES[..2] {
                let (mut group, leaving) = (me.join(), turn / 3 % 3);
                if me.rank == leaving {
                    group.idle((leaving + 1) % 3).unwrap();
                    thread::sleep(Duration::from_millis(2));
                    continue;
                }
                let call = Call(collective, count, FORMS[turn / 2 % 3], memory);
                let error = Checker::<f32>::new(&group, 3 * count).check_fails(&mut group, call);
                assert!(matches!(error, Error::Left { rank, .. } if rank == leaving), "{error}");
            }
        }
    });
}

#[test]
fn a_call_that_meets_the_remains_of_another_changes_nothing() {
    each_case(
        [2, 3],
        |me, _| {
            let mut group = me.join();
            ask("joined");
            if me.rank > 0 {
                assert_fails!(group.within(MOMENT).barrier(), Error::Timeout { .. });
                ask("gave up");
                return;
            }
            let mut data = group.alloc::<u32>(64 * KIB).unwrap();
            data.fill(7);
            ask("late");
            assert_fails!(group.all_reduce(&mut data, Op::Sum), Error::Timeout { .. });
            assert!(data.iter().all(|&value| value == 7));
        },
        |job, &size| {
            let mut ranks = job.start_all(size);
            for _ in 0..2 {
                hear_all(&mut ranks);
                tell_all(&mut ranks);
            }
            finish(ranks);
        },
    );
}

#[test]
fn a_forked_child_is_refused_and_its_drops_change_nothing() {
    on_groups(&[2], |mut group| {
        let mut buffer = group.alloc::<u32>(64 * KIB).unwrap();
        buffer.fill(5);
        // Once with the engine in the caller's hands, and once with it in the worker's.
        let mut held = Some((group.split(0, 0).unwrap(), buffer));
        for has_worker in [false, true] {
            if has_worker {
                let (group, _) = held.as_mut().unwrap();
                group.submit((), |group, ()| group.barrier()).wait().unwrap();
            }
            let child = fork(|| {
                let (mut subgroup, buffer) = held.take().unwrap();
                for group in [&mut group, &mut subgroup] {
                    assert_fails!(group.barrier(), Error::Invalid(_));
                    assert_fails!(group.idle(0), Error::Invalid(_));
                    assert_fails!(group.alloc::<u8>(1), Error::Invalid(_));
                    assert_fails!(group.split(0, 0), Error::Invalid(_));
                    let submitted = group.submit((), |_, ()| Ok(())).wait();
                    assert_fails!(submitted.map_err(Error::from), Error::Invalid(_));
                    group.abort_handle().abort();
                }
                drop((subgroup, buffer));
            });
            let mut status = -1;
            // SAFETY: `status` is writable.
            assert_eq!(unsafe { libc::waitpid(child, &raw mut status, 0) }, child);
            assert_eq!(status, 0);

            let (subgroup, buffer) = held.as_mut().unwrap();
            assert_works(subgroup);
            group.all_reduce(buffer, Op::Average).unwrap();
            assert!(buffer.iter().all(|&value| value == 5));
        }
    });
}
