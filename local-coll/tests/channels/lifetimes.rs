//! Channels when ranks leave, groups end and processes fork.

use std::{process, thread};

use device_backend::testing::pattern;
use local_coll::{Error, Op};

use crate::{
    BRIEF, KIB, LARGE, assert_fails,
    job::{ask, assert_works, each_case, finish, fork, on_groups, say},
    side::{Side, Side::Host, assert_message, bytes, ends},
};

#[test]
fn a_sender_that_ends_right_after_its_send_loses_nothing() {
    const LENS: [usize; 4] = [8, 0, 300 * KIB, KIB];
    each_case(
        [(false, false), (false, true), (true, false), (true, true)],
        |me, &(is_device, leaves)| {
            let (group, side) = (me.join(), Side::new(is_device));
            if me.rank == 0 {
                let [small, large] = ["small", "large"].map(|key| group.sender(key, 1).unwrap());
                (0..).zip(LENS).for_each(|(seed, len)| side.send(&small, len, seed).unwrap());
                side.send(&large, LARGE, 0).unwrap();
                if !leaves {
                    say("done");
                    process::exit(0);
                }
            } else if me.rank == 1 {
                side.expect(&group.receiver("large", 0).unwrap(), LARGE, 0).unwrap();
                ask("received");
                let small = group.receiver("small", 0).unwrap();
                (0..).zip(LENS).for_each(|(seed, len)| side.expect(&small, len, seed).unwrap());
                match leaves {
                    true => assert_fails!(small.idle(), Error::Left { rank: 0, .. }),
                    false => assert_fails!(small.idle(), Error::Died { rank: 0, .. }),
                }
            }
        },
        |job, _| {
            let [sender, mut receiver, third] = [0, 1, 2].map(|rank| job.start(rank, 3));
            assert_eq!(receiver.says(), "received");
            finish([sender, third]);
            receiver.tell("go");
            finish([receiver]);
        },
    );
}

#[derive(Debug, Clone, Copy)]
enum Upset {
    ThirdLeaves,
    ThirdDies,
    Mismatch,
    GroupDropped,
}

#[test]
fn channels_go_on_when_the_collectives_cannot() {
    use Upset::*;
    each_case(
        [ThirdLeaves, ThirdDies, Mismatch, GroupDropped],
        |me, &upset| {
            let (mut group, rank) = (me.join(), me.rank);
            let pair = (rank < 2).then(|| {
                let (sender, receiver) = ends(&group, "key");
                (receiver.recv_async(), sender, receiver)
            });
            match (upset, rank) {
                (Mismatch, _) => assert_fails!(
                    group.all_reduce(&mut vec![0u8; 1 + rank], Op::Sum),
                    Error::Mismatch { .. }
                ),
                (ThirdDies, 2) => {
                    say("done");
                    process::exit(0)
                }
                (ThirdLeaves, 2) | (GroupDropped, 0) => drop(group),
                (ThirdDies, _) => assert_fails!(group.barrier(), Error::Died { rank: 2, .. }),
                (ThirdLeaves, _) => assert_fails!(group.barrier(), Error::Left { rank: 2, .. }),
                (GroupDropped, _) => assert_fails!(group.barrier(), Error::Left { rank: 0, .. }),
            }
            let Some((pending, sender, receiver)) = pair else { return };
            Host.send(&sender, LARGE, 0).unwrap();
            assert_message(pending.wait().unwrap(), LARGE, 0);
            Host.send(&receiver.reverse(), KIB, 1).unwrap();
            Host.expect(&sender.reverse(), KIB, 1).unwrap();
        },
        |job, _| finish(job.start_all(3)),
    );
}

#[test]
fn a_rank_has_left_once_its_last_endpoint_is_dropped() {
    on_groups(&[2], |group| {
        let ((sender, receiver), rank) = (ends(&group, "key"), group.rank());
        let unused = ends(&group, "unused").1;
        drop(group);
        Host.send(&sender, 8, 0).unwrap();
        assert_message(receiver.recv_async().wait().unwrap(), 8, 0);
        if rank == 1 {
            assert_fails!(receiver.idle(), Error::Left { rank: 0, .. });
            assert_fails!(unused.recv_async::<u8>().wait(), Error::Left { rank: 0, .. });
            assert_fails!(Host.send(&sender, 8, 0), Error::Left { rank: 0, .. });
        }
    });
}

#[test]
fn an_abort_ends_every_wait_on_every_rank() {
    on_groups(&[2], |mut group| {
        let ((sender, _), (_, receiver)) = (ends(&group, "full"), ends(&group, "empty"));
        let send = sender.send_async(&bytes(LARGE), pattern(LARGE, 0));
        let (idle, handle) = (ends(&group, "idle").1.idle_async(), group.abort_handle());
        // Both ranks have their endpoints once this has come.
        Host.pass(&group, "ready", 8, 0);
        if group.rank() == 1 {
            thread::spawn(move || {
                thread::sleep(BRIEF);
                handle.abort();
            });
        }
        assert_fails!(receiver.recv::<u8>(), Error::Aborted { rank: 1, .. });
        assert_fails!(send.wait(), Error::Aborted { rank: 1, .. });
        assert_fails!(idle.wait(), Error::Aborted { rank: 1, .. });
        assert_fails!(Host.send(&receiver.reverse(), 8, 0), Error::Aborted { rank: 1, .. });
        assert_fails!(group.barrier(), Error::Aborted { rank: 1, .. });
    });
}

#[test]
fn a_forked_child_is_refused_and_harms_nothing() {
    on_groups(&[2], |group| {
        let (sender, receiver) = ends(&group, "key");
        let send = sender.send_async(&bytes(LARGE), pattern(LARGE, 0));
        receiver.peek().unwrap();
        let mut owned = Some((group, sender, receiver));
        let child = fork(|| {
            let (group, sender, receiver) = owned.take().unwrap();
            assert_fails!(group.sender("new", 0), Error::Invalid(_));
            assert_fails!(Host.send(&sender, 8, 1), Error::Invalid(_));
            assert_fails!(sender.send_async(&bytes(1), vec![0u8]).wait(), Error::Invalid(_));
            assert_fails!(receiver.recv::<u8>(), Error::Invalid(_));
            assert_fails!(sender.reverse().idle_async().wait(), Error::Invalid(_));
        });
        let mut status = -1;
        // SAFETY: `status` is valid to write.
        assert_eq!((unsafe { libc::waitpid(child, &raw mut status, 0) }, status), (child, 0));
        let (mut group, _sender, receiver) = owned.unwrap();
        Host.expect(&receiver, LARGE, 0).unwrap();
        send.wait().unwrap();
        Host.pass(&group, "key", 8, 2);
        assert_works(&mut group);
    });
}
