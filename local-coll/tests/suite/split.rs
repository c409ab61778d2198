//! Subgroups.

use std::{fs, os::unix::fs::symlink, thread, time::Duration};

use local_coll::{Error, Group, Op};

use crate::{
    KIB, assert_fails,
    checker::{Call, Checker, Collective, Form, MEMORIES},
    job::{LONG, SIZES, ask, assert_works, each_case, finish, hear_all, on_groups, tell_all},
};

/// What each rank of `group` gives as `value`.
fn roll_call(group: &mut Group, value: usize) -> Vec<usize> {
    let mut values = vec![0; group.size()];
    group.all_gather_into(&[value], &mut values).unwrap();
    values
}

#[test]
fn colors_choose_the_subgroup_and_keys_the_order() {
    type Rule = fn(usize) -> usize;
    let rules: [(Rule, Rule); 4] = [
        (|rank| rank % 2, |_| 0),
        (|_| usize::MAX, |rank| usize::MAX - rank),
        (|rank| rank / 3, |rank| rank % 2),
        (|rank| rank, |_| 7),
    ];
    on_groups(&SIZES, |mut group| {
        let me = group.rank();
        let mut subgroups = rules.map(|(color, key)| group.split(color(me), key(me)).unwrap());
        for ((color, key), subgroup) in rules.into_iter().zip(&mut subgroups) {
            let mut ranks: Vec<_> = (0..group.size()).filter(|&r| color(r) == color(me)).collect();
            ranks.sort_by_key(|&rank| key(rank));
            assert_eq!(roll_call(subgroup, me), ranks);
            assert_eq!(subgroup.timeout(), LONG);
            assert_works(&mut group);
        }
    });
}

#[test]
fn a_subgroup_takes_the_usual_timeout_and_not_that_of_the_split() {
    on_groups(&[2], |mut group| {
        assert_eq!(group.within(2 * LONG).split(0, 0).unwrap().timeout(), LONG);
    });
}

#[test]
fn subgroups_nest_and_outlive_their_parents() {
    let dir = tempfile::tempdir().unwrap();
    each_case(
        [None, Some(dir.path())],
        |me, _| {
            let mut group = me.join().split(me.rank / 4, 0).unwrap();
            group = group.split(group.rank() % 2, 0).unwrap();
            assert_eq!(roll_call(&mut group, me.rank), [me.rank & !2, me.rank | 2]);
            let mut checker = Checker::<f32>::new(&group, 64 * KIB);
            for memory in MEMORIES {
                let call = Call(Collective::AllReduce(Op::Sum), 64 * KIB, Form::InPlace, memory);
                checker.check(&mut group, call);
            }
        },
        |job, &dir| finish(job.in_dir(dir).start_all(8)),
    );
}

#[test]
fn a_failed_subgroup_harms_neither_its_parent_nor_its_sibling() {
    on_groups(&[4], |mut group| {
        let mut half = group.split(group.rank() / 2, 0).unwrap();
        if group.rank() < 2 {
            assert_fails!(half.broadcast(&mut [0], group.rank()), Error::Mismatch { .. });
        }
        assert_works(&mut group);
        assert_eq!(half.barrier().is_ok(), group.rank() >= 2);
    });
}

#[test]
fn a_death_during_a_split_is_named_as_the_parent_numbers_it() {
    each_case(
        (0..24).map(|turn| turn % 4),
        |me, &victim| {
            let mut group = me.join();
            ask("joined");
            let mut splits = std::iter::repeat_with(|| group.split(me.rank / 3, 9 - me.rank));
            let failure = splits.find(Result::is_err).unwrap();
            assert_fails!(failure, Error::Died { rank, .. } if *rank == victim);
            assert_fails!(group.barrier(), Error::Ended { .. });
        },
        |job, &victim| {
            let mut ranks = job.start_all(4);
            hear_all(&mut ranks);
            tell_all(&mut ranks);
            thread::sleep(Duration::from_micros(fastrand::u64(..30_000)));
            drop(ranks.remove(victim));
            finish(ranks);
        },
    );
}

#[test]
fn a_rank_that_dies_with_its_own_subgroup_formed_is_named_too() {
    each_case(
        [()],
        |me, ()| {
            let mut group = me.join();
            ask("joined");
            assert_fails!(group.split(me.rank, 0), Error::Died { rank: 1, .. });
        },
        |job, ()| {
            let root = tempfile::tempdir().unwrap();
            let [open, locked] = ["open", "locked"].map(|name| root.path().join(name));
            let links = ["0", "1"].map(|name| root.path().join(name));
            [&open, &locked].map(fs::create_dir).into_iter().for_each(Result::unwrap);
            let mut ranks = [0, 1].map(|rank| {
                symlink(&open, &links[rank]).unwrap();
                job.clone().in_dir(Some(&links[rank])).start(rank, 2)
            });
            hear_all(&mut ranks);
            // No group can meet in a locked directory, so rank 1 waits for rank 0 at the last step.
            let lock = fs::File::open(&locked).unwrap();
            lock.lock().unwrap();
            fs::remove_file(&links[0]).and_then(|()| symlink(&locked, &links[0])).unwrap();
            tell_all(&mut ranks);
            let [survivor, mut victim] = ranks;
            victim.await_groups(2);
            thread::sleep(Duration::from_millis(100));
            victim.kill();
            finish([survivor]);
        },
    );
}
