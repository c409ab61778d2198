//! Which route a group and its channels take.

use device_backend::testing::pattern;
use local_coll::{Channel, Device, Error, Group, GroupBuilder, Route};

use crate::{
    BRIEF, assert_fails,
    cluster::{Node, each_cluster, on_hosts, soon, store},
    job::{LONG, assert_works, finish, unique_name},
    side::{Side::Host, bytes},
    stand_in::Quirk,
};

/// Passes two keys, which the receiver asks for in the other order. Only shared memory allows that.
fn assert_route(group: &Group, from: usize, to: usize, route: Route) {
    let (rank, keys) = (group.rank(), ["first", "second"]);
    let sends = (0..)
        .zip(keys)
        .filter(|_| rank == from)
        .map(|(seed, key)| group.sender(key, to).unwrap().send_async(&bytes(8), pattern(8, seed)));
    let sends = Vec::from_iter(sends);
    if rank == to {
        let [first, second] = keys.map(|key| group.receiver(key, from).unwrap());
        match route {
            Route::Network => {
                assert_fails!(second.peek(), Error::OutOfTurn { rank, .. } if *rank == from);
            }
            _ => assert_eq!(second.peek().unwrap(), bytes(8)),
        }
        Host.expect(&first, 8, 0).unwrap();
        Host.expect(&second, 8, 1).unwrap();
    }
    sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
}

#[test]
fn ranks_of_one_host_never_touch_the_library() {
    each_cluster(
        [(true, None), (false, None), (true, Some(Route::SharedMemory))],
        |me, &(_, route)| {
            // This device has no library.
            let builder = me.builder().rendezvous(store(), &Device::host());
            let mut group = route.into_iter().fold(builder, GroupBuilder::route).join().unwrap();
            assert_eq!(group.stats().route(), Route::SharedMemory);
            assert_route(&group, 0, 1, Route::SharedMemory);
            assert_works(&mut group);
        },
        |cluster, &(is_named, _)| {
            finish([0, 1].map(|rank| match is_named {
                true => cluster.start(rank, "aa"),
                false => cluster.start_with(rank, "ab", |it| _ = it.env_remove("MEMLANE_HOST_ID")),
            }));
        },
    );
}

#[test]
fn channels_within_a_host_take_shared_memory_and_name_ranks_as_the_group_does() {
    on_hosts(&["abb"], |_, mut group| {
        assert_eq!(group.stats().route(), Route::Network);
        for (from, to) in [(2, 1), (1, 2), (0, 0), (2, 2)] {
            assert_route(&group, from, to, Route::SharedMemory);
        }
        assert_route(&group, 2, 0, Route::Network);
        if group.rank() == 1 {
            let receiver = group.receiver("never", 2).unwrap().with_timeout(BRIEF);
            assert_fails!(receiver.peek(), Error::Timeout { missing, .. } if missing == &[2]);
        }
        assert_works(&mut group);
        if group.rank() == 1 {
            let gone = group.receiver("never", 2).unwrap().idle();
            assert_fails!(gone, Error::Left { rank: 2, .. } | Error::Died { rank: 2, .. });
        }
    });
}

#[test]
fn a_forced_network_carries_all_but_a_ranks_channel_to_itself() {
    each_cluster(
        [()],
        |me, ()| {
            let node = Node::stand_in(me, Quirk::Notices);
            let mut group = node.builder().route(Route::Network).join().unwrap();
            assert_eq!(group.stats().route(), Route::Network);
            assert_route(&group, 0, 1, Route::Network);
            assert_route(&group, 1, 1, Route::SharedMemory);
            assert_works(&mut group);
            assert_eq!(group.split(0, 0).unwrap().stats().route(), Route::Network);
        },
        |cluster, ()| finish(cluster.start_all("aa")),
    );
}

#[test]
fn shared_memory_cannot_be_forced_on_several_hosts_and_ranks_must_agree() {
    use Route::*;
    each_cluster(
        [
            ("ab", [Some(SharedMemory); 2]),
            ("aa", [Some(Network), Some(SharedMemory)]),
            ("aa", [None, Some(Network)]),
        ],
        |me, (_, routes)| {
            let builder = Node::stand_in(me, Quirk::Notices).builder();
            let joined =
                soon(|| routes[me.rank].into_iter().fold(builder, GroupBuilder::route).join());
            match routes[0] == routes[1] {
                true => assert_fails!(joined, Error::Invalid(_)),
                false => assert_fails!(joined, Error::Mismatch { .. }),
            }
        },
        |cluster, (hosts, _)| finish(cluster.start_all(hosts)),
    );
}

#[test]
fn the_network_cannot_be_forced_without_a_rendezvous() {
    let joined = Group::builder(unique_name(), 0, 1).route(Route::Network).join();
    assert_fails!(joined, Error::Invalid(message) if message.contains("rendezvous"));
    let receiver = Channel::new(unique_name()).route(Route::Network).receiver();
    assert_fails!(receiver.and_then(|it| it.with_timeout(LONG).peek()), Error::Invalid(_));
}

#[test]
fn a_launchers_job_on_several_hosts_needs_a_rendezvous() {
    each_cluster(
        [()],
        |me, ()| {
            let builder = GroupBuilder::from_env().unwrap().timeout(LONG).join_timeout(LONG);
            let refused = builder.clone().join();
            assert_fails!(refused, Error::Invalid(message) if message.contains("rendezvous"));
            let node = Node::stand_in(me, Quirk::Notices);
            let mut group = builder.rendezvous(store(), &node.device).join().unwrap();
            assert_eq!((group.rank(), group.stats().route()), (me.rank, Route::Network));
            assert_works(&mut group);
        },
        |cluster, ()| {
            finish([0, 1].map(|rank| {
                cluster.start_with(rank, "ab", |it| {
                    it.env("RANK", rank.to_string()).env("TORCHELASTIC_RUN_ID", &cluster.job.name);
                    it.envs([("WORLD_SIZE", "2"), ("LOCAL_WORLD_SIZE", "1")]);
                })
            }));
        },
    );
}
