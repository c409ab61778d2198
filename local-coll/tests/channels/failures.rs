//! Peers that die or give up.

use std::thread;

use device_backend::testing::pattern;
use local_coll::Error;

use crate::{
    BRIEF, KIB, LARGE, assert_fails,
    job::{ask, each_case, finish, hear_all, on_groups, say, stay_until_dismissed},
    side::{Side, Side::Host, bytes, ends},
};

#[test]
fn every_kind_of_wait_hears_of_a_death() {
    each_case(
        [()],
        |me, ()| {
            let group = me.join();
            Host.pass(&group, "used", 8, 0);
            if me.rank == 0 {
                say("ready");
                stay_until_dismissed();
            }
            let [(sender, used), (_, unused), (_, awaited)] =
                ["used", "unused", "awaited"].map(|key| ends(&group, key));
            let send = sender.send_async(&bytes(LARGE), pattern(LARGE, 0));
            let (idle, receive) = (awaited.idle_async(), awaited.recv_async::<u8>());
            let blocked = thread::spawn(move || unused.idle());
            say("ready");
            assert_fails!(used.idle(), Error::Died { rank: 0, .. });
            assert_fails!(blocked.join().unwrap(), Error::Died { rank: 0, .. });
            assert_fails!(idle.wait(), Error::Died { rank: 0, .. });
            assert_fails!(receive.wait(), Error::Died { rank: 0, .. });
            assert_fails!(send.wait(), Error::Died { rank: 0, .. });
            assert_fails!(Host.send(&used.reverse(), 8, 0), Error::Died { rank: 0, .. });
        },
        |job, ()| {
            let mut ranks = job.start_all(2);
            hear_all(&mut ranks);
            thread::sleep(BRIEF);
            ranks.remove(0).kill();
            finish(ranks);
        },
    );
}

#[test]
fn a_sender_killed_in_mid_message_gives_an_error_after_its_whole_messages() {
    each_case(
        [(false, false), (false, true), (true, false), (true, true)],
        |me, &(from_device, to_device)| {
            let (group, side) = (me.join(), Side::new([from_device, to_device][me.rank]));
            let (whole, torn) = (ends(&group, "whole"), ends(&group, "torn"));
            if me.rank == 0 {
                side.send(&whole.0, KIB, 0).unwrap();
                panic!("the send ended: {:?}", side.send(&torn.0, LARGE, 1));
            }
            torn.1.peek().unwrap();
            ask("begun");
            assert_fails!(side.expect(&torn.1, LARGE, 1), Error::Died { rank: 0, .. });
            assert_fails!(torn.1.recv::<u8>(), Error::Ended { .. } | Error::Died { rank: 0, .. });
            side.expect(&whole.1, KIB, 0).unwrap();
        },
        |job, _| {
            let [mut sender, mut receiver] = [0, 1].map(|rank| job.start(rank, 2));
            assert_eq!(receiver.says(), "begun");
            sender.kill();
            receiver.tell("go");
            finish([receiver]);
        },
    );
}

#[test]
fn a_sender_that_times_out_in_mid_message_ends_that_channel_only() {
    on_groups(&[2], |mut group| {
        for is_device in [false, true] {
            let (side, key) = (Side::new(is_device), is_device.to_string());
            let (sender, receiver) = ends(&group, &key);
            // A device's first large message takes long to begin.
            side.pass(&group, &key, LARGE, 0);
            if group.rank() == 0 {
                side.send(&sender, KIB, 1).unwrap();
                let hasty = sender.clone().with_timeout(4 * BRIEF);
                assert_fails!(side.send(&hasty, LARGE, 2), Error::Timeout { .. });
                group.barrier().unwrap();
                assert_fails!(side.send(&sender, 8, 3), Error::Ended { cause, .. }
                    if matches!(**cause, Error::Timeout { .. }));
            } else {
                group.barrier().unwrap();
                side.expect(&receiver, KIB, 1).unwrap();
                assert_fails!(side.expect(&receiver, LARGE, 2), Error::PeerFailed { rank: 0, .. });
                assert_fails!(receiver.recv::<u8>(), Error::Ended { .. });
            }
            side.pass(&group, "other", LARGE, 4);
        }
    });
}

#[test]
fn a_receiver_that_times_out_or_is_killed_in_mid_message_fails_the_send() {
    each_case(
        [false, true],
        |me, &is_killed| {
            let mut group = me.join();
            let (sender, receiver) = ends(&group, "key");
            if me.rank == 0 {
                let sent = Host.send(&sender, LARGE, 0);
                if is_killed {
                    return assert_fails!(sent, Error::Died { rank: 1, .. });
                }
                assert_fails!(sent, Error::PeerFailed { rank: 1, .. });
                assert_fails!(Host.send(&sender, 8, 1), Error::Ended { .. });
                return group.barrier().unwrap();
            }
            receiver.peek().unwrap();
            ask("begun");
            if is_killed {
                assert!(!receiver.recv_async::<u8>().wait_timeout(BRIEF));
            } else {
                let hasty = receiver.clone().with_timeout(BRIEF);
                assert_fails!(hasty.recv::<u8>(), Error::Timeout { .. });
            }
            ask("midway");
            assert_fails!(receiver.recv::<u8>(), Error::Ended { .. });
            group.barrier().unwrap();
        },
        |job, &is_killed| {
            let mut ranks = job.start_all(2);
            assert_eq!(ranks[1].says(), "begun");
            ranks[0].signal(libc::SIGSTOP);
            ranks[0].await_stop();
            ranks[1].tell("go");
            assert_eq!(ranks[1].says(), "midway");
            if is_killed {
                ranks.remove(1).kill()
            } else {
                ranks[1].tell("go")
            }
            ranks[0].signal(libc::SIGCONT);
            finish(ranks);
        },
    );
}
