//! Channels between two processes that share no group.

use std::{fs, path::Path};

use device_backend::testing::pattern;
use local_coll::{Channel, Error};

use crate::{
    BRIEF, LARGE, assert_fails,
    job::{LONG, ask, each_case, finish, say},
    side::{Side::Host, assert_message, bytes},
};

#[test]
fn either_end_may_come_first_time_out_and_make_futures_before_its_peer_exists() {
    each_case(
        [(0, false), (1, false), (0, true), (1, true)],
        |me, &(first, has_dir)| {
            let dir = has_dir.then(|| ask("where?"));
            let channel = dir.iter().fold(Channel::new(&me.name), Channel::dir);
            // The first end uses the channel in both directions while it is alone.
            let (sender, receiver) = if me.rank == 0 {
                let sender = channel.sender().unwrap().with_timeout(LONG);
                (sender.clone(), sender.reverse())
            } else {
                let receiver = channel.receiver().unwrap().with_timeout(LONG);
                (receiver.reverse(), receiver)
            };
            if me.rank == first {
                assert_fails!(receiver.clone().with_timeout(BRIEF).peek(),
                    Error::Timeout { missing, .. } if *missing == [1 - first]);
                let hasty = sender.clone().with_timeout(BRIEF);
                assert_fails!(Host.send(&hasty, 8, 9), Error::Timeout { .. });
            }
            let send = sender.send_async(&bytes(LARGE), pattern(LARGE, me.rank as u64));
            let receive = receiver.recv_async();
            say("waiting");
            assert_message(receive.wait().unwrap(), LARGE, 1 - me.rank as u64);
            send.wait().unwrap();
        },
        |job, &(first, has_dir)| {
            let dir = tempfile::tempdir().unwrap();
            finish([first, 1 - first].map(|end| {
                let mut rank = job.start(end, 2);
                if has_dir {
                    assert_eq!(rank.says(), "where?");
                    rank.tell(dir.path().display());
                }
                assert_eq!(rank.says(), "waiting");
                if end == first {
                    rank.await_admission();
                    assert_eq!(is_empty(dir.path()), !has_dir);
                }
                rank
            }));
            assert!(is_empty(dir.path()));
        },
    );
}

fn is_empty(dir: &Path) -> bool {
    fs::read_dir(dir).unwrap().next().is_none()
}

#[test]
fn a_second_sender_is_refused_and_the_first_is_unharmed() {
    each_case(
        [()],
        |me, ()| {
            let channel = Channel::new(&me.name);
            if me.rank == 1 {
                let receiver = channel.receiver().unwrap().with_timeout(LONG);
                return Host.expect(&receiver, LARGE, 0).unwrap();
            }
            let sent = Host.send(&channel.sender().unwrap().with_timeout(LONG), LARGE, 0);
            match me.rank {
                0 => sent.unwrap(),
                _ => assert_fails!(sent, Error::RankTaken { rank: 0, .. }),
            }
        },
        |job, ()| {
            let first = job.admit(0, 3);
            finish([job.start(2, 3)]);
            finish([first, job.start(1, 3)]);
        },
    );
}

#[test]
fn a_lone_sender_that_exits_at_once_loses_nothing_and_its_key_can_be_used_again() {
    each_case(
        [()],
        |me, ()| {
            if me.rank == 0 {
                let sender = Channel::new(&me.name).sender().unwrap().with_timeout(LONG);
                return Host.send(&sender, 8, 0).unwrap();
            }
            for _ in 0..10 {
                let receiver = Channel::new(&me.name).receiver().unwrap().with_timeout(LONG);
                ask("listening");
                Host.expect(&receiver, 8, 0).unwrap();
                assert_fails!(
                    receiver.idle(),
                    Error::Left { rank: 0, .. } | Error::Died { rank: 0, .. }
                );
            }
        },
        |job, ()| {
            let mut receiver = job.start(1, 2);
            for _ in 0..10 {
                assert_eq!(receiver.says(), "listening");
                finish([job.start(0, 2)]);
                receiver.tell("go");
            }
            finish([receiver]);
        },
    );
}

#[test]
fn an_end_that_is_dropped_before_its_peer_comes_can_be_made_again_at_once() {
    each_case(
        [()],
        |me, ()| {
            if me.rank == 0 {
                let sender = Channel::new(&me.name).sender().unwrap().with_timeout(LONG);
                return Host.send(&sender, 8, 0).unwrap();
            }
            let receiver = || Channel::new(&me.name).receiver().unwrap();
            for _ in 0..3 {
                assert_fails!(receiver().with_timeout(BRIEF).peek(), Error::Timeout { .. });
            }
            let receive = receiver().with_timeout(LONG).recv_async();
            assert!(!receive.wait_timeout(BRIEF));
            say("waiting");
            assert_message(receive.wait().unwrap(), 8, 0);
        },
        |job, ()| {
            let mut receiver = job.start(1, 2);
            assert_eq!(receiver.says(), "waiting");
            finish([job.start(0, 2), receiver]);
        },
    );
}
