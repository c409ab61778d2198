//! Ranks that disagree, bad arguments, and those who may not join.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    time::Duration,
};

use bytemuck::cast_slice_mut;
use device_backend::testing::skip;
use local_coll::{Error, Group, Op, Result};

use crate::{
    KIB, assert_fails,
    checker::storage,
    job::{
        LONG, ask, assert_works, at_once, each_case, finish, hear_all, on_each_rank, tell_all,
        unique_name,
    },
};

/// A call on a group of three. The flag is set on the odd rank out, and `data` has three parts.
type Calling = fn(&mut Group, bool, &mut [u32]) -> Result<()>;

/// Words from the usual call and from the odd one, where `{n}` is a part's length.
const DISAGREEMENTS: [(&str, &str, Calling); 11] = [
    ("all_gather", "all_to_all", |g, odd, x| if odd { g.all_to_all(x) } else { g.all_gather(x) }),
    ("broadcast", "barrier", |g, odd, x| if odd { g.barrier() } else { g.broadcast(x, 0) }),
    ("barrier", "split", |g, odd, _| if odd { g.split(0, 0).map(drop) } else { g.barrier() }),
    ("sum", "max", |g, odd, x| g.all_reduce(x, if odd { Op::Max } else { Op::Sum })),
    ("u32", "f32", |g, odd, x| match odd {
        true => g.all_reduce(cast_slice_mut::<_, f32>(x), Op::Sum),
        false => g.all_reduce(x, Op::Sum),
    }),
    ("u32", "4-byte", |g, odd, x| match odd {
        true => g.broadcast(cast_slice_mut::<_, [u8; 4]>(x), 1),
        false => g.broadcast(x, 1),
    }),
    (" {n} ", " 1 ", |g, odd, x| g.all_gather(if odd { &mut x[..3] } else { x })),
    (" {n} ", " 0 ", |g, odd, x| g.reduce_scatter(if odd { &mut [] } else { x }, Op::Sum)),
    ("root 1", "root 2", |g, odd, x| g.reduce(x, Op::Sum, 1 + usize::from(odd))),
    ("{n}", "{n+1}", |g, odd, x| {
        let (n, odd) = (x.len() / 3, usize::from(odd));
        g.all_gather_uneven(x, &[n + odd, n, n - odd])
    }),
    ("{n}", "{n+1}", |g, odd, x| {
        let (n, next) = (x.len() / 3, (g.rank() + 1) % 3);
        let mut sends = [n; 3];
        sends[next] += usize::from(odd);
        g.all_to_all_uneven_into(&vec![0; sends.iter().sum()], x, &sends, &[n; 3])
    }),
];

#[test]
fn ranks_that_disagree_all_see_both_sides_and_keep_their_data() {
    on_each_rank(&[3], |me| {
        for (turn, (usual, unusual, call)) in DISAGREEMENTS.into_iter().enumerate() {
            let kinds = [(4, false), (777, false), (256 * KIB, false), (8 * KIB, true)];
            for (turn, (n, is_shared)) in (turn..).zip(kinds) {
                let (mut group, odd) = (me.join(), turn % 3);
                let mut data = storage::<u32>(&group, 3 * n, is_shared);
                let own = u32::try_from(me.rank + 1).unwrap();
                data.fill(own);
                let error = call(&mut group, me.rank == odd, &mut data).expect_err(unusual);
                let Error::Mismatch { rank, call, other_rank, other_call, .. } = &error else {
                    panic!("{usual} against {unusual}: {error}");
                };
                assert!((*rank == odd) != (*other_rank == odd), "rank {odd} differs: {error}");
                for (rank, call) in [(rank, call), (other_rank, other_call)] {
                    let words = if *rank == odd { unusual } else { usual };
                    let words = words.replace("{n}", &n.to_string());
                    let words = words.replace("{n+1}", &(n + 1).to_string());
                    assert!(call.contains(&words), "rank {rank} should show {words:?}: {error}");
                }
                assert!(data.iter().all(|&value| value == own), "{error}");
                assert_fails!(group.barrier(), Error::Ended { .. });
            }
        }
    });
}

#[test]
fn an_invalid_argument_ends_the_group_and_the_peers_learn_whose_it_was() {
    let calls: [fn(&mut Group) -> Result<()>; 17] = [
        |g| g.broadcast(&mut [0], 2),
        |g| g.broadcast(&mut [0], 256),
        |g| g.reduce(&mut [0], Op::Sum, usize::MAX),
        |g| g.all_reduce(&mut [0.0], Op::BitAnd),
        |g| g.all_reduce_into(&[0; 2], &mut [0; 3], Op::Sum),
        |g| g.reduce_into(&[0; 2], &mut [], Op::Sum, g.rank()),
        |g| g.reduce_scatter(&mut [0; 3], Op::Sum),
        |g| g.reduce_scatter_into(&[0; 4], &mut [0; 4], Op::Sum),
        |g| g.all_gather(&mut [0; 3]),
        |g| g.all_gather_into(&[0; 2], &mut [0; 2]),
        |g| g.all_gather_uneven(&mut [0; 3], &[3]),
        |g| g.all_gather_uneven(&mut [0u8; 3], &[usize::MAX, 4]),
        |g| g.all_gather_uneven_into(&[0; 3], &mut [0; 3], &[1, 2]),
        |g| g.gather_into(&[0; 2], &mut [0; 3], g.rank()),
        |g| g.scatter(&mut [0; 3], g.rank()),
        |g| g.all_to_all_into(&[0; 2], &mut [0; 4]),
        |g| g.all_to_all_uneven_into(&[0; 2], &mut [0; 2], &[1, 1], &[1, 2]),
    ];
    on_each_rank(&[2], |me| {
        for (index, call) in calls.into_iter().enumerate() {
            eprintln!("call {index}");
            let (mut group, wrong) = (me.join(), index % 2);
            if me.rank == wrong {
                // A failure sooner than this could reach the peer while it is still joining.
                group.idle(1 - wrong).unwrap();
                assert_fails!(call(&mut group), Error::Invalid(_));
            } else {
                assert_fails!(group.barrier(), Error::PeerFailed { rank, .. } if *rank == wrong);
            }
            assert_fails!(group.barrier(), Error::Ended { .. });
        }
    });
}

#[test]
fn impossible_settings_are_refused() {
    for (rank, size) in [(0, 0), (2, 2), (0, 257), (usize::MAX, usize::MAX)] {
        assert_fails!(Group::builder(unique_name(), rank, size).join(), Error::Invalid(_));
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    assert_fails!(Group::builder(unique_name(), 0, 2).dir(file.path()).join(), Error::Io { .. });
    let mut alone = Group::builder(unique_name(), 0, 1).join().unwrap();
    assert_fails!(alone.idle(1), Error::Invalid(_));
}

#[test]
fn ranks_that_disagree_on_the_size_all_see_both_sides() {
    // Ranks and sizes, in order of arrival. The last differs.
    let cases: [&[(usize, usize)]; 4] =
        [&[(0, 2), (1, 3)], &[(1, 3), (0, 2)], &[(0, 2), (3, 4)], &[(2, 3), (0, 3), (1, 4)]];
    each_case(
        cases,
        |me, case| {
            assert_fails!(
                me.builder().join(),
                &Error::SizeMismatch { rank, size, other_rank, other_size, .. }
                    if size != other_size
                        && case.contains(&(rank, size))
                        && case.contains(&(other_rank, other_size))
            );
        },
        |job, case| {
            let (&(rank, size), early) = case.split_last().unwrap();
            let mut ranks: Vec<_> =
                early.iter().map(|&(rank, size)| job.admit(rank, size)).collect();
            ranks.push(job.start(rank, size));
            finish(ranks);
        },
    );
}

#[test]
fn a_rank_claimed_twice_is_refused_and_harms_nothing() {
    let dir = tempfile::tempdir().unwrap();
    each_case(
        [None, Some(dir.path())],
        |me, _| {
            let joined = me.builder().join();
            if std::env::var_os("SECOND").is_some() {
                return assert_fails!(
                    joined,
                    Error::RankTaken { rank, name, .. } if *rank == me.rank && *name == me.name
                );
            }
            let mut group = joined.unwrap();
            ask("joined");
            assert_works(&mut group);
        },
        |job, &dir| {
            let job = job.in_dir(dir);
            let second = |rank| job.start_with(rank, 3, |it| _ = it.env("SECOND", "1"));
            let mut ranks = vec![job.admit(0, 3), job.admit(1, 3)];
            finish([0, 1].map(second));
            ranks.push(job.start(2, 3));
            hear_all(&mut ranks);
            finish([0, 1, 2].map(second));
            tell_all(&mut ranks);
            finish(ranks);
        },
    );
}

#[test]
fn of_two_claims_that_race_the_groups_forming_one_is_refused() {
    let race = |name: String| {
        let joins =
            [0, 1, 1].map(|rank| Group::builder(&name, rank, 2).join_timeout(LONG).join_async());
        let results = joins.map(|pending| pending.wait());
        let errors: Vec<_> = results.iter().filter_map(|result| result.as_ref().err()).collect();
        assert!(matches!(errors[..], [Error::RankTaken { rank: 1, .. }]), "{errors:?}");
    };
    at_once((0..8).map(|_| unique_name()), race);
}

#[test]
fn another_user_cannot_join_not_even_root() {
    const NOBODY: libc::uid_t = 65534;
    let users = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let mapped = users.split_whitespace().nth(2).and_then(|count| count.parse::<u32>().ok());
    if !rustix::process::geteuid().is_root() || mapped.is_some_and(|count| count <= NOBODY) {
        return skip("only root can act as two users");
    }
    each_case(
        [false, true].into_iter().flat_map(|in_dir| [(in_dir, 0, NOBODY), (in_dir, NOBODY, 0)]),
        |me, &(_, owner, stranger)| {
            let is_stranger = std::env::var_os("STRANGER").is_some();
            // SAFETY: it takes no pointer.
            assert_eq!(unsafe { libc::setuid(if is_stranger { stranger } else { owner }) }, 0);
            if is_stranger {
                let joined = me.builder().join_timeout(Duration::from_millis(200)).join();
                assert_fails!(joined, Error::NotOurs { .. } | Error::Timeout { .. });
            } else {
                assert_works(&mut me.join());
            }
        },
        |job, &(in_dir, ..)| {
            let dir = tempfile::tempdir().unwrap();
            fs::set_permissions(&dir, Permissions::from_mode(0o777)).unwrap();
            let job = job.in_dir(in_dir.then_some(dir.path()));
            let first = job.admit(0, 2);
            finish([job.start_with(1, 2, |it| _ = it.env("STRANGER", "1"))]);
            finish([first, job.start(1, 2)]);
        },
    );
}
