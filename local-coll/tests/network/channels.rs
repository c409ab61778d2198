//! Messages between hosts.

use std::{process, thread};

use device_backend::testing::{Gate, pattern};
use local_coll::{Channel, DType, Error, Route, TensorSpec};

use crate::{
    BRIEF, CHUNK, LARGE, assert_fails,
    cluster::{Node, SOON, connect, each_cluster, few_on_gpu, on_hosts, store},
    job::{LONG, ask, assert_works, finish, hear_all, say, tell_all},
    side::{Side::Host, assert_message, bytes, download, ends, upload},
    stand_in::Quirk,
};

#[test]
fn host_and_device_memory_pair_in_every_way_at_every_length() {
    on_hosts(&["ab"], |node, group| {
        let (sides, mut seed) = (node.sides(), 0);
        for len in [0, 1, 200, 300 << 10, CHUNK, 2 * CHUNK + 3] {
            for pairing in [[0, 0], [0, 1], [1, 0], [1, 1]] {
                seed += 1;
                sides[pairing[group.rank()]].pass(&group, "key", len, seed);
            }
        }
    });
}

#[test]
fn a_message_keeps_its_key_type_and_shape_and_its_reverse_runs_back() {
    on_hosts(&["ab"], |_, group| {
        let (sender, receiver) = ends(&group, &"k".repeat(1024));
        let (sender, receiver) = match group.rank() {
            0 => (sender.clone(), sender.reverse()),
            _ => (receiver.reverse(), receiver),
        };
        for shape in [&[][..], &[0], &[3, 0, 2], &[2, 3], &[1; 24]] {
            let spec = TensorSpec::new(DType::F32, shape).unwrap();
            let [there, back] = [1.5f32, -2.0].map(|value| vec![value; spec.bytes() / 4]);
            if group.rank() == 0 {
                sender.send(&spec, &there).unwrap();
                assert_eq!(receiver.recv().unwrap(), (spec, back));
            } else {
                assert_eq!(receiver.idle().unwrap(), spec);
                assert_eq!(receiver.peek().unwrap(), spec);
                assert_eq!(
                    receiver.clone().expecting(spec.clone()).recv::<f32>().unwrap().1,
                    there
                );
                sender.send(&spec, &back).unwrap();
            }
        }
    });
}

#[test]
fn futures_cross_around_a_circle_of_ranks_beside_collectives() {
    on_hosts(&["ab", "abc"], |node, mut group| {
        let (rank, size, stream) = (group.rank(), group.size(), &node.stream);
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        let senders = ["a", "b"].map(|key| group.sender(key, next).unwrap());
        let receivers = ["a", "b"].map(|key| group.receiver(key, previous).unwrap());
        for len in [8, LARGE] {
            let message = |number| pattern(len, 8 * rank as u64 + number);
            let (source, target) = (upload(stream, &message(1)), upload(stream, &vec![0; len]));
            let sends = (
                senders[0].send_async(&bytes(len), message(0)),
                senders[1].send_device_async(&bytes(len), source, stream),
                senders[0].send_async(&bytes(len), message(2)),
            );
            let idle = receivers[0].idle_async();
            let (first, second, third) = (
                receivers[0].recv_device_async(target, stream),
                receivers[1].recv_async(),
                receivers[0].recv_into_async(vec![0u8; len]),
            );
            assert_works(&mut group);

            let seed = 8 * previous as u64;
            assert_message(third.wait().unwrap(), len, seed + 2);
            assert_message(second.wait().unwrap(), len, seed + 1);
            let (spec, memory) = first.wait().unwrap();
            assert_message((spec, download(stream, &memory)), len, seed);
            assert_eq!(idle.wait().unwrap(), bytes(len));
            assert!(sends.0.wait().unwrap() == message(0) && sends.2.wait().unwrap() == message(2));
            assert!(download(stream, &sends.1.wait().unwrap()) == message(1));
        }
    });
}

#[test]
fn a_key_out_of_turn_or_a_wrong_spec_is_refused_and_leaves_the_message() {
    on_hosts(&["ab"], |node, group| {
        let [first, second] = ["first", "second"].map(|key| ends(&group, key));
        if group.rank() == 0 {
            let senders = [first.0, second.0, first.1.reverse()];
            let sends =
                (0..).zip(senders).map(|(seed, to)| to.send_async(&bytes(8), pattern(8, seed)));
            return Vec::from_iter(sends).into_iter().for_each(|send| drop(send.wait().unwrap()));
        }
        let (reverse, first, second) = (first.0.reverse(), first.1, second.1);
        for side in node.sides() {
            assert_fails!(side.recv(&second, 8), Error::OutOfTurn { key, next, rank: 0, .. }
                if key.contains("second") && next.contains("first"));
            assert_fails!(side.recv(&reverse, 8), Error::OutOfTurn { .. });
            assert_fails!(side.recv(&first, 7), Error::Unexpected { found, .. } if **found == bytes(8));
        }
        assert_fails!(second.peek(), Error::OutOfTurn { .. });
        assert_fails!(second.recv_async::<u8>().wait(), Error::OutOfTurn { .. });
        assert_fails!(first.recv::<f32>(), Error::Unexpected { .. });
        assert_fails!(first.clone().expecting(bytes(9)).recv::<u8>(), Error::Unexpected { .. });
        Host.expect(&first, 8, 0).unwrap();
        Host.expect(&second, 8, 1).unwrap();
        assert_fails!(first.recv::<u8>(), Error::OutOfTurn { .. });
        Host.expect(&reverse, 8, 2).unwrap();
    });
}

#[test]
fn a_send_waits_for_a_slow_kernel_and_for_its_receive() {
    on_hosts(&["ab"], |node, mut group| {
        let (stream, (sender, receiver)) = (node.device.stream().unwrap(), ends(&group, "key"));
        node.sides()[1].pass(&group, "key", 8, 0);
        let memory = upload(&stream, &[0; 8]);
        let gate = Gate::hold(&stream).unwrap();
        // SAFETY: the memory outlives the call, which waits for the stream.
        unsafe { stream.fill_raw(memory.ptr(), [7, 9][group.rank()], 8) }.unwrap();
        if group.rank() == 0 {
            let send = sender.send_device_async(&bytes(8), memory, &stream);
            assert!(!send.wait_timeout(BRIEF));
            gate.open();
            send.wait().unwrap();

            let send = sender.send_async(&bytes(8), pattern(8, 1));
            assert!(!send.wait_timeout(BRIEF));
            group.barrier().unwrap();
            send.wait().unwrap();
        } else {
            // The later gate opens last, so a receive that ignored its stream would be overwritten.
            let receive = receiver.recv_device_async(memory, &stream);
            assert!(!receive.wait_timeout(3 * BRIEF));
            gate.open();
            assert_eq!(download(&stream, &receive.wait().unwrap().1), [7; 8]);

            assert_eq!(receiver.peek().unwrap(), bytes(8));
            group.barrier().unwrap();
            Host.expect(&receiver, 8, 1).unwrap();
        }
    });
}

#[test]
fn a_sender_that_exits_right_after_its_send_loses_nothing() {
    each_cluster(
        few_on_gpu(1, [(1, LARGE), (0, LARGE), (1, 8), (0, 8), (0, 0)]),
        |me, &(side, len)| {
            let node = Node::new(me);
            let group = node.join();
            node.sides()[side].pass(&group, "key", len, 0);
            if me.rank == 0 {
                say("done");
                process::exit(0);
            }
        },
        |cluster, _| finish(cluster.start_all("ab")),
    );
}

#[test]
fn a_dropped_idle_harms_nothing_and_endpoints_outlive_their_group() {
    on_hosts(&["ab"], |_, mut group| {
        let [(sender, receiver), other] = ["key", "other"].map(|key| ends(&group, key));
        connect(&group);
        for receiver in [&receiver, &other.1] {
            assert!(!receiver.idle_async().wait_timeout(BRIEF));
        }
        assert_works(&mut group);
        drop(group);
        let send = sender.send_async(&bytes(LARGE), pattern(LARGE, 3));
        Host.expect(&receiver, LARGE, 3).unwrap();
        send.wait().unwrap();
    });
}

#[test]
fn threads_that_share_an_endpoint_get_whole_messages() {
    each_cluster(
        [()],
        |me, ()| {
            let group = Node::stand_in(me, Quirk::Notices).join();
            let (sender, receiver) = ends(&group, "key");
            let pass = |len: usize| match me.rank {
                0 => Host.send(&sender, len, len as u64).unwrap(),
                _ => {
                    let (spec, data) = receiver.recv().unwrap();
                    let len = spec.bytes();
                    assert_message((spec, data), len, len as u64);
                }
            };
            thread::scope(|scope| {
                for len in [8, 5000, 400_000] {
                    scope.spawn(move || (len..len + 10).for_each(pass));
                }
            });
        },
        |cluster, ()| finish(cluster.start_all("ab")),
    );
}

#[test]
fn a_lone_channel_meets_through_the_store_and_takes_the_route_that_it_needs() {
    each_cluster(
        few_on_gpu(1, [("ab", None), ("aa", Some(Route::Network)), ("aa", None)]),
        |me, &(hosts, route)| {
            let node = Node::new(me);
            let channel = Channel::new(&me.name).rendezvous(store(), &node.device);
            let channel = route.into_iter().fold(channel, Channel::route);
            let [_, device] = node.sides();
            if me.rank == 0 {
                let sender = channel.sender().unwrap().with_timeout(LONG);
                device.send(&sender, LARGE, 0).unwrap();
                // Only shared memory buffers it.
                let send = sender.send_async(&bytes(8), pattern(8, 1));
                match hosts == "aa" && route.is_none() {
                    true => assert!(send.wait_timeout(LONG)),
                    false => assert!(!send.wait_timeout(BRIEF)),
                }
                Host.expect(&sender.reverse(), LARGE, 2).unwrap();
                send.wait().unwrap();
            } else {
                let receiver = channel.receiver().unwrap().with_timeout(LONG);
                device.expect(&receiver, LARGE, 0).unwrap();
                Host.send(&receiver.reverse(), LARGE, 2).unwrap();
                Host.expect(&receiver, 8, 1).unwrap();
            }
        },
        |cluster, (hosts, _)| finish(cluster.start_all(hosts)),
    );
}

#[test]
fn a_dropped_idle_harms_no_other_channel_when_its_peer_leaves() {
    each_cluster(
        [()],
        |me, ()| {
            let group = Node::stand_in(me, Quirk::Notices).join();
            if me.rank == 0 {
                let [leaves, stays] = [1, 2].map(|from| group.receiver("key", from).unwrap());
                Host.expect(&leaves, 8, 0).unwrap();
                assert!(!leaves.idle_async().wait_timeout(BRIEF));
                // The channel's thread looks for dropped handles now and then.
                thread::sleep(2 * BRIEF);
                ask("idled");
                thread::sleep(BRIEF);
                Host.expect(&stays, 8, 0).unwrap();
                ask("received");
                let gone = leaves.with_timeout(SOON).peek();
                return assert_fails!(gone, Error::Unreachable { ranks, .. } if ranks == &[1]);
            }
            if me.rank == 1 {
                Host.send(&group.sender("key", 0).unwrap(), 8, 0).unwrap();
                ask("sent");
            } else {
                ask("ready");
                Host.send(&group.sender("key", 0).unwrap(), 8, 0).unwrap();
            }
        },
        |cluster, ()| {
            let mut ranks = cluster.start_all("abc");
            hear_all(&mut ranks);
            ranks[1].tell("go");
            finish([ranks.remove(1)]);
            tell_all(&mut ranks);
            finish([ranks.remove(1)]);
            assert_eq!(ranks[0].says(), "received");
            assert!(cluster.files().is_empty());
            tell_all(&mut ranks);
            finish(ranks);
        },
    );
}
