//! Channels are told apart by key, peer and direction, and don't wait for each other.

use device_backend::testing::pattern;
use local_coll::Error;

use crate::{
    KIB, LARGE, assert_fails,
    job::on_groups,
    side::{Side::Host, assert_message, bytes, ends},
};

#[test]
fn a_thousand_keys_are_received_in_reverse_order() {
    on_groups(&[2], |group| {
        let all = Vec::from_iter((0..1000).map(|key| (key, ends(&group, &format!("layer{key}")))));
        let messages = |key: u64| [(KIB, 2 * key), (8, 2 * key + 1)];
        for (key, (sender, _)) in &all {
            messages(*key).iter().for_each(|&(len, seed)| Host.send(sender, len, seed).unwrap());
        }
        for (key, (_, from)) in all.iter().rev() {
            messages(*key).iter().for_each(|&(len, seed)| Host.expect(from, len, seed).unwrap());
        }
    });
}

#[test]
fn large_messages_are_received_in_reverse_order_while_both_ranks_send() {
    on_groups(&[2], |group| {
        let [own, other] = [[0, 100], [100, 0]][group.rank()];
        let end = |key: u64| ends(&group, &key.to_string());
        let send = |key| end(key).0.send_async(&bytes(LARGE), pattern(LARGE, own + key));
        let sends = [0, 1, 2, 3].map(send);
        (0..4).rev().for_each(|key| Host.expect(&end(key).1, LARGE, other + key).unwrap());
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    });
}

#[test]
fn one_key_is_a_channel_for_each_pair_of_ranks_and_from_each_to_itself() {
    on_groups(&[1, 3], |group| {
        let (rank, ranks) = (group.rank(), 0..group.size());
        let seed = |from, to| (10 * from + to) as u64;
        for len in [8, 20 * KIB, LARGE] {
            let sends = Vec::from_iter(ranks.clone().map(|to| {
                let sender = group.sender("key", to).unwrap();
                sender.send_async(&bytes(len), pattern(len, seed(rank, to)))
            }));
            for from in ranks.clone().rev() {
                Host.expect(&group.receiver("key", from).unwrap(), len, seed(from, rank)).unwrap();
            }
            sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        }
    });
}

#[test]
fn a_reverse_channel_collides_with_no_key() {
    on_groups(&[1, 2], |group| {
        let (peer, longest) = (group.size() - 1 - group.rank(), "k".repeat(1024));
        let keys = ["", "\0", "\u{1}", "k", "k\0", "\u{1}k", "k/reverse", "ключ", &longest];
        let all =
            keys.map(|key| (group.sender(key, peer).unwrap(), group.receiver(key, peer).unwrap()));
        for (seed, (sender, receiver)) in (0..).step_by(3).zip(&all) {
            Host.send(&receiver.reverse(), 8, seed).unwrap();
            Host.send(sender, 8, seed + 1).unwrap();
            Host.send(&sender.reverse().reverse(), 8, seed + 2).unwrap();
        }
        for (seed, (sender, receiver)) in (0..).step_by(3).zip(&all) {
            Host.expect(receiver, 8, seed + 1).unwrap();
            Host.expect(receiver, 8, seed + 2).unwrap();
            Host.expect(&sender.reverse(), 8, seed).unwrap();
        }
    });
}

#[test]
fn short_lived_keys_give_their_rings_back_and_lose_no_message() {
    on_groups(&[2], |mut group| {
        let is_sender = group.rank() == 0;
        let pass = |group: &_, key: u64| Host.pass(group, &format!("request{key}"), 8, key);
        // These two outlive their endpoints by many sweeps, one unread and one half read.
        if is_sender {
            Host.pass(&group, "unread", KIB, 0);
            Host.pass(&group, "half", KIB, 1);
        }
        Host.pass(&group, "half", KIB, 1 + u64::from(is_sender));
        for key in 0..40_000 {
            pass(&group, key);
            if key % 50 == 0 {
                // Keys that come again, after one end or both have let go of the ring.
                pass(&group, key.saturating_sub(key / 50 % 300));
                group.barrier().unwrap();
            }
        }
        if !is_sender {
            Host.pass(&group, "unread", KIB, 0);
            Host.pass(&group, "half", KIB, 2);
        }
    });
}

#[test]
fn a_key_over_the_limit_is_refused_until_others_have_been_received() {
    const LIMIT: u64 = 16_384;
    on_groups(&[1], |group| {
        let send = |key: u64| Host.send(&group.sender(&key.to_string(), 0).unwrap(), 8, key);
        let recv = |key: u64| group.receiver(&key.to_string(), 0).unwrap().recv().unwrap();
        (0..LIMIT).for_each(|key| send(key).unwrap());
        assert_fails!(send(LIMIT), Error::Invalid(words) if words.contains("16384"));
        (0..1000).for_each(|key| assert_message(recv(key), 8, key));
        send(LIMIT).unwrap();
        assert_message(recv(LIMIT), 8, LIMIT);
    });
}

#[test]
fn keys_that_end_in_mid_message_give_their_rings_back_and_stay_ended() {
    let shared_kib = || -> usize {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssShmem:")).unwrap();
        line.trim_end_matches("kB").trim().parse().unwrap()
    };
    on_groups(&[1], |group| {
        let (data, before) = (pattern(LARGE, 0), shared_kib());
        let own = |key: u64| {
            let key = key.to_string();
            (group.sender(&key, 0).unwrap(), group.receiver(&key, 0).unwrap())
        };
        for (sender, receiver) in (0..600).map(own) {
            let hasty = sender.with_timeout(std::time::Duration::ZERO);
            assert_fails!(hasty.send(&bytes(LARGE), &data), Error::Timeout { .. });
            assert_fails!(receiver.recv::<u8>(), Error::PeerFailed { .. });
        }
        assert!(shared_kib() - before < 300 * 512, "most rings are still held");
        assert_fails!(Host.send(&own(0).0, 8, 0), Error::Ended { .. });
        assert_fails!(own(0).1.recv::<u8>(), Error::Ended { .. });
        Host.send(&own(600).0, 8, 1).unwrap();
        assert_eq!(own(600).1.try_peek().unwrap(), Some(bytes(8)));
        Host.expect(&own(600).1, 8, 1).unwrap();
        assert_eq!(own(600).1.try_peek().unwrap(), None);
    });
}
