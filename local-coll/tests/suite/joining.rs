//! Meeting, and ranks that die or stop on their way in.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use device_backend::testing::{skip, with_own_tmpfs};
use local_coll::{Error, Group};

use crate::{
    MIB, assert_fails,
    job::{
        Job, LONG, Rank, SHORT, all_cases_at_once, ask, assert_works, at_once, each_case, finish,
        hear_all, on_each_rank, say, tell_all, unique_name,
    },
    tracer::Tracer,
};

#[test]
fn ranks_join_in_any_order() {
    each_case(
        [[0, 1, 2], [2, 1, 0], [1, 0, 2], [1, 2, 0]],
        |me, _| {
            let mut group = me.join();
            assert_eq!((group.rank(), group.size()), (me.rank, 3));
            assert_works(&mut group);
        },
        |job, &[a, b, c]| finish([job.admit(a, 3), job.admit(b, 3), job.start(c, 3)]),
    );
}

#[test]
fn one_name_serves_group_after_group() {
    let dir = tempfile::tempdir().unwrap();
    each_case(
        [None, Some(dir.path())],
        |me, _| {
            for round in 0..30 {
                let mut group = me.join();
                if round % 2 == 0 {
                    assert_works(&mut group);
                }
            }
        },
        |job, &dir| finish(job.in_dir(dir).start_all(4)),
    );
}

#[test]
fn any_name_works_and_in_a_directory_with_a_long_path() {
    let dir = tempfile::tempdir().unwrap();
    let deep = dir.path().join("d".repeat(200)).join("e".repeat(200));
    fs::create_dir_all(&deep).unwrap();
    let names = ["a/../b\0 ü".into(), "n".repeat(5000) + "1", "n".repeat(5000) + "2"];
    let names = names.map(|name: String| unique_name() + &name);
    for dir in [None, Some(&deep)] {
        at_once(0..6, |index| {
            let builder = Group::builder(&names[index / 2], index % 2, 2).join_timeout(LONG);
            let builder = dir.into_iter().fold(builder, |builder, dir| builder.dir(dir));
            let (mut group, mut job) = (builder.join().unwrap(), [index / 2]);
            group.broadcast(&mut job, 0).unwrap();
            assert_eq!(job, [index / 2]);
        });
    }
}

#[test]
fn a_join_that_times_out_names_those_who_did_not_come() {
    let joined = Group::builder(unique_name(), 1, 4).join_timeout(Duration::from_millis(20)).join();
    assert_fails!(joined, Error::Timeout { missing, .. } if *missing == [0, 2, 3]);
}

#[test]
fn one_thread_joins_as_several_ranks_without_blocking() {
    on_each_rank(&[1], |me| {
        let pending = [0, 1, 2].map(|rank| me.builder_as(rank, 3).join_async());
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let groups = pending.map(|pending| runtime.block_on(pending).unwrap());
        at_once(groups, |mut group| assert_works(&mut group));
    });
}

#[test]
fn a_join_that_was_called_off_can_be_tried_again_at_once() {
    let name = unique_name();
    let builder = || Group::builder(&name, 0, 2);
    let pending = builder().join_async();
    thread::sleep(Duration::from_millis(100));
    drop(pending);
    assert_fails!(builder().join_timeout(SHORT).join(), Error::Timeout { .. });
}

#[test]
fn dropping_a_pending_join_tells_those_who_wait() {
    each_case(
        [[0, 1], [1, 0]],
        |me, _| {
            if me.rank == 1 {
                return assert_fails!(me.builder().join(), Error::Left { rank: 0, .. });
            }
            let pending = me.builder().join_async();
            ask("waiting");
            drop(pending);
            ask("dropped");
        },
        |job, order| {
            let mut ranks = Vec::from(order.map(|rank| job.admit(rank, 3)));
            let mut leaver = ranks.remove(order[0]);
            leaver.says();
            leaver.tell("go");
            finish(ranks);
        },
    );
}

#[test]
fn a_rank_killed_while_it_waits_to_join_is_named() {
    let dir = tempfile::tempdir().unwrap();
    let orders = [[0, 1, 2], [2, 0, 1]];
    let cases = (0..3).flat_map(|victim| orders.map(|order| (victim, order)));
    each_case(
        cases.flat_map(|(victim, order)| [None, Some(dir.path())].map(|dir| (victim, order, dir))),
        |me, &(victim, ..)| {
            let joined = me.builder_as(me.rank, 4).join();
            assert_fails!(joined, Error::Died { rank, .. } if *rank == victim);
            me.go_on_without(victim);
        },
        |job, &(victim, order, dir)| {
            let job = job.in_dir(dir);
            let mut ranks = Vec::from(order.map(|rank| job.admit(rank, 3)));
            drop(ranks.remove(order.iter().position(|&rank| rank == victim).unwrap()));
            finish(ranks);
        },
    );
}

#[test]
fn a_rank_stopped_while_it_waits_to_join_is_named_and_fails_when_it_resumes() {
    all_cases_at_once(
        // The victim, and how many have come when it stops.
        [(0, 1), (0, 2), (1, 2)],
        |me, &(victim, _)| {
            ask("ready");
            let joined = me.builder().join_timeout(SHORT * 2).join();
            if me.rank == victim {
                return assert_fails!(joined, _);
            }
            assert_fails!(joined, Error::Timeout { missing, .. } if missing.contains(&victim));
        },
        |job, &(victim, early)| {
            let mut ranks = job.start_all(3);
            hear_all(&mut ranks);
            for rank in &mut ranks[..early] {
                rank.tell("go");
                rank.await_admission();
            }
            ranks[victim].signal(libc::SIGSTOP);
            ranks[victim].await_stop();
            tell_all(&mut ranks[early..]);
            let victim = ranks.remove(victim);
            finish(ranks);
            victim.signal(libc::SIGCONT);
            finish([victim]);
        },
    );
}

const BLAMED_A_SURVIVOR: &str = "blamed a survivor";

/// Kills rank 1 at the start of that system call of its join, and says whether there was one.
/// `None` if tracing is refused.
fn kill_at_step(job: &Job, comes_first: bool, step: usize, patience: Duration) -> Option<bool> {
    let mut ranks = job.another().start_all(3);
    let thread = hear_all(&mut ranks)[1].parse().unwrap();
    let mut victim = ranks.remove(1);
    let mut tracer = Tracer::attach(&victim, thread)?;
    victim.tell(LONG.as_millis());

    let mut released = None;
    let mut release = |ranks: &mut [Rank]| {
        *released.get_or_insert_with(|| {
            let now = Instant::now();
            ranks.iter_mut().for_each(|rank| rank.tell(patience.as_millis()));
            now
        })
    };
    if !comes_first {
        let released = release(&mut ranks);
        while released.elapsed() < patience && ranks.iter().any(|rank| rank.memory().is_none()) {
            thread::sleep(Duration::from_millis(2));
        }
    }
    let was_joining = (0..=step).all(|_| {
        if comes_first && victim.memory().is_some() {
            release(&mut ranks);
        }
        tracer.step()
    });
    let memory = victim.memory();
    let have_met: Vec<_> =
        ranks.iter().map(|it| memory.is_some() && it.memory() == memory).collect();
    drop(tracer);
    // On a busy machine the survivors may have lost patience with a rank that was alive: with the
    // victim before its death, or with each other.
    let was_killed_late = release(&mut ranks).elapsed() > patience / 2;
    let verdicts = hear_all(&mut ranks);
    if (was_killed_late || verdicts.iter().any(|it| it == BLAMED_A_SURVIVOR)) && patience < LONG {
        drop(ranks);
        return kill_at_step(job, comes_first, step, patience * 2);
    }
    for (verdict, has_met) in verdicts.iter().zip(have_met) {
        assert_ne!(verdict, BLAMED_A_SURVIVOR);
        assert!(verdict == "died" || !has_met, "a rank that had met the victim {verdict}");
    }
    tell_all(&mut ranks);
    finish(ranks);
    Some(was_joining)
}

#[test]
#[ignore = "slow: starts a job for each system call"]
fn a_rank_killed_at_any_system_call_of_joining_is_named() {
    const AT_ONCE: usize = 12;
    all_cases_at_once(
        [true, false],
        |me, _| {
            let patience = ask(rustix::thread::gettid().as_raw_nonzero()).parse().unwrap();
            let joined = me.builder().join_timeout(Duration::from_millis(patience)).join();
            if me.rank == 1 {
                // SAFETY: it takes no pointer. The tracer takes this as the end of the join.
                unsafe { libc::raise(libc::SIGUSR1) };
            }
            match joined.and_then(|mut group| group.barrier()) {
                Err(Error::Died { rank: 1, .. }) => ask("died"),
                Err(Error::Timeout { missing, .. }) if missing.contains(&1) => ask("timed out"),
                Err(Error::Timeout { .. }) => ask(BLAMED_A_SURVIVOR),
                other => panic!("{other:?}"),
            };
            me.go_on_without(1);
        },
        |job, &comes_first| {
            for first in (0..).step_by(AT_ONCE) {
                let kill = |step| kill_at_step(&job, comes_first, step, SHORT / 2);
                let outcomes = at_once(first..first + AT_ONCE, kill);
                if outcomes.contains(&None) {
                    return skip("ptrace is refused");
                } else if !outcomes.contains(&Some(true)) {
                    return assert!(first > 0, "no system call was seen");
                }
            }
        },
    );
}

#[test]
fn killing_every_rank_leaves_nothing_and_the_name_works_at_once() {
    if !with_own_tmpfs("/dev/shm".as_ref(), 64 * MIB, |_| {}) {
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    each_case(
        [None, Some(dir.path())],
        |me, _| {
            let mut group = me.join();
            let _buffer = group.alloc::<u8>(MIB).unwrap();
            assert_works(&mut group);
            say("working");
            while group.barrier().is_ok() {}
        },
        |job, &dir| {
            let job = job.in_dir(dir);
            for has_formed in [true, false, true, true] {
                let mut ranks = vec![job.admit(1, 3), job.admit(0, 3)];
                if has_formed {
                    ranks.push(job.start(2, 3));
                    hear_all(&mut ranks);
                }
                // Stopped first, so that none gets to tidy up after hearing of another's death.
                ranks.iter().for_each(|rank| rank.signal(libc::SIGSTOP));
                ranks.iter_mut().for_each(|rank| rank.kill());
                assert_eq!(fs::read_dir("/dev/shm").unwrap().count(), 0);
            }
        },
    );
}
