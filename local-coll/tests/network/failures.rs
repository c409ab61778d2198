//! Deadlines, aborts, deaths and forks.

use std::{sync::atomic::Ordering::SeqCst, thread, time::Duration};

use device_backend::{
    driver_lock,
    testing::{Call, Faults, Gate, pattern},
};
use local_coll::{DType, Error, Group, Op, Result, Route};

use crate::{
    BRIEF, CHUNK, LARGE, assert_fails,
    cluster::{Node, SOON, connect, each_cluster, eventually, soon, store},
    job::{SHORT, ask, assert_works, finish, fork, hear_all, say, tell_all},
    side::{Side::Host, bytes, download, ends, upload},
    stand_in::{HAS_STALLED, Quirk},
};

/// The error that ended the route, which a later call may report as its cause.
#[track_caller]
fn cause<T, E: Into<Error>>(result: Result<T, E>) -> Result<()> {
    match result.map_err(Into::into) {
        Ok(_) => panic!("a call succeeded on a route that has ended"),
        Err(Error::Ended { cause, .. }) => Err(*cause),
        Err(error) => Err(error),
    }
}

/// Joins again under the same name, and uses that group.
fn start_over(node: &Node, rank: usize, size: usize) {
    let builder = node.me.builder_as(rank, size).rendezvous(store(), &node.device);
    assert_works(&mut builder.route(Route::Network).join().unwrap());
}

#[derive(Debug, Clone, Copy)]
enum Ending {
    Abort,
    LateCollective,
    LateSender,
    LateReceiver,
}

#[test]
fn a_deadline_or_an_abort_ends_all_that_is_pending_on_every_rank() {
    use Ending::*;
    let quirks =
        [Abort, LateCollective, LateSender, LateReceiver].map(|it| (it, Some(Quirk::Silent)));
    each_cluster(
        [(Abort, None), (LateCollective, None)].into_iter().chain(quirks),
        |me, &(ending, quirk)| {
            let node = Node::with(me, quirk);
            let (mut group, rank) = (node.join(), me.rank);
            let others = Vec::from_iter((0..me.size).filter(|&other| other != rank));
            let sender = |group: &Group, to| group.sender("key", to).unwrap();
            let receivers =
                Vec::from_iter(others.iter().map(|&from| group.receiver("key", from).unwrap()));
            // Once it is connected, an idle pair has work pending in the library.
            let hellos =
                others.iter().map(|&to| sender(&group, to).send_async(&bytes(8), pattern(8, 0)));
            let hellos = Vec::from_iter(hellos);
            receivers.iter().for_each(|receiver| Host.expect(receiver, 8, 0).unwrap());
            hellos.into_iter().for_each(|hello| drop(hello.wait().unwrap()));
            let (to_next, last) = (sender(&group, others[0]), receivers.last().unwrap());
            let idle = last.idle_async();
            let unheard = (rank == 1 && me.size == 3)
                .then(|| sender(&group, 0).send_async(&bytes(LARGE), pattern(LARGE, 0)));
            assert_works(&mut group);
            ask("ready");

            let mut results = Vec::new();
            match (rank, ending) {
                (0, Abort) => {
                    let handle = group.abort_handle();
                    thread::spawn(move || (thread::sleep(BRIEF), handle.abort()));
                    results.push(soon(|| cause(group.barrier())));
                }
                (0, LateCollective) => results.push(soon(|| cause(group.within(BRIEF).barrier()))),
                (0, LateSender) => {
                    results.push(soon(|| cause(last.clone().with_timeout(BRIEF).recv::<u8>())));
                }
                (0, LateReceiver) => {
                    results.push(soon(|| {
                        cause(Host.send(&to_next.clone().with_timeout(BRIEF), 8, 0))
                    }));
                }
                (2, _) => results.push(soon(|| cause(group.idle(1)))),
                _ => {}
            }
            assert!(idle.wait_timeout(SOON), "an idle outlasts the route");
            results.push(cause(idle.wait()));
            results.extend(unheard.map(|send| soon(|| cause(send.wait()))));
            results.push(soon(|| cause(group.barrier())));
            results.push(soon(|| cause(Host.send(&to_next, 8, 0))));
            results.extend(receivers.iter().map(|receiver| soon(|| cause(receiver.recv::<u8>()))));
            for result in results {
                match ending {
                    Abort => assert_fails!(result, Error::Aborted { rank: 0, .. }),
                    _ => assert_fails!(result, Error::Timeout { .. }),
                }
            }
            drop((group, to_next, receivers));
            start_over(&node, rank, me.size);
        },
        |cluster, (_, quirk)| {
            let mut ranks = cluster.start_all(if quirk.is_some() { "abc" } else { "ab" });
            hear_all(&mut ranks);
            tell_all(&mut ranks);
            finish(ranks);
        },
    );
}

#[test]
fn a_deadline_ends_a_channel_that_is_still_connecting() {
    each_cluster(
        [()],
        |me, ()| {
            let node = Node::stand_in(me, Quirk::Silent);
            let mut group = node.join();
            let (sender, receiver) = ends(&group, "key");
            if me.rank == 1 {
                // It asks for a connection, and then can't join it.
                let guard = driver_lock::lock();
                let send = sender.send_async(&bytes(8), pattern(8, 0));
                say("sending");
                ask("stuck");
                drop(guard);
                return assert_fails!(soon(|| cause(send.wait())), Error::Timeout { .. });
            }
            ask("ready");
            let idle = receiver.idle_async();
            assert_fails!(group.within(SHORT / 2).barrier(), Error::Timeout { .. });
            assert!(idle.wait_timeout(SOON), "an idle outlasts the route");
            assert_fails!(cause(idle.wait()), Error::Timeout { .. });
            // A communicator that was left to join would put this free off.
            drop(node.device.alloc(CHUNK).unwrap());
            eventually(|| node.faults.device_bytes() < CHUNK);
            say("ended");
        },
        |cluster, ()| {
            let mut ranks = cluster.start_all("ab");
            hear_all(&mut ranks);
            ranks[0].tell("go");
            assert_eq!(hear_all(&mut ranks), ["ended", "stuck"]);
            ranks[1].tell("go");
            finish(ranks);
        },
    );
}

#[derive(Debug, Clone, Copy)]
enum Work {
    Message,
    Broadcast,
    Sum,
}

/// Moves data from the last rank to the first, which panics if it gets anything else.
fn work(node: &Node, group: &mut Group, (work, is_device): (Work, bool), seed: u64) -> Result<()> {
    let (rank, last, stream) = (group.rank(), group.size() - 1, &node.stream);
    let side = &node.sides()[usize::from(is_device)];
    let expected = pattern(LARGE, seed);
    let mut host = if rank == last { expected.clone() } else { vec![0; LARGE] };
    let mut data = upload(stream, &host);
    match (work, is_device) {
        (Work::Message, _) if rank == 0 => {
            return side.expect(&group.receiver("key", last)?, LARGE, seed);
        }
        (Work::Message, _) => return side.send(&group.sender("key", 0)?, LARGE, seed),
        (Work::Broadcast, false) => group.broadcast(&mut host, last)?,
        (Work::Broadcast, true) => group.on(stream).broadcast(&mut data, DType::U8, last)?,
        (Work::Sum, false) => group.all_reduce(&mut host, Op::Sum)?,
        (Work::Sum, true) => group.on(stream).all_reduce(&mut data, DType::U8, Op::Sum)?,
    }
    let found = if is_device { download(stream, &data) } else { host };
    assert!(found == expected, "{work:?} succeeded with the wrong bytes");
    Ok(())
}

#[test]
fn a_killed_peer_is_an_error_and_the_survivors_start_over() {
    use Work::*;
    let (notices, silent) = (Some(Quirk::Notices), Some(Quirk::Silent));
    each_cluster(
        [
            ((Sum, true), "ab", None),
            ((Message, true), "ab", None),
            ((Message, false), "ab", notices),
            ((Broadcast, false), "abc", notices),
            ((Message, true), "ab", silent),
            ((Sum, true), "abc", silent),
        ],
        |me, &(what, _, quirk)| {
            let (node, victim) = (Node::with(me, quirk), me.size - 1);
            let mut group = node.join();
            work(&node, &mut group, what, 0).unwrap();
            // The vendor's library may or may not notice.
            let may_miss = quirk == silent || !node.device.is_host();
            if may_miss {
                group.set_timeout(if node.device.is_host() { SHORT } else { 2 * SHORT });
            }
            say("running");
            match soon(|| (1..).find_map(|seed| work(&node, &mut group, what, seed).err())).unwrap()
            {
                Error::Timeout { missing, .. } if may_miss && missing.contains(&victim) => {}
                Error::Unreachable { ranks, .. } if quirk != silent && ranks.contains(&victim) => {}
                // The other survivor noticed first.
                Error::PeerFailed { rank, .. } if quirk != silent && rank != victim => {}
                error => panic!("the wrong error: {error:?}"),
            }
            assert_fails!(group.barrier(), _);
            drop(group);
            start_over(&node, me.rank, victim);
        },
        |cluster, (_, hosts, _)| {
            let mut ranks = cluster.start_all(hosts);
            hear_all(&mut ranks);
            thread::sleep(Duration::from_micros(fastrand::u64(..50_000)));
            ranks.pop().unwrap().kill();
            finish(ranks);
        },
    );
}

#[test]
fn the_garbage_of_an_aborted_sender_is_never_a_result() {
    each_cluster(
        [Work::Message, Work::Broadcast, Work::Sum]
            .into_iter()
            .flat_map(|it| [(it, false), (it, true)]),
        |me, &what| {
            let node = Node::stand_in(me, Quirk::Garbles { is_sender: me.rank == 1 });
            let mut group = node.join();
            if me.rank == 1 {
                let handle = group.abort_handle();
                thread::spawn(move || {
                    eventually(|| HAS_STALLED.load(SeqCst));
                    handle.abort();
                });
            }
            let result = soon(|| work(&node, &mut group, what, 0));
            assert_fails!(result, Error::Aborted { rank: 1, .. });
        },
        |cluster, _| finish(cluster.start_all("ab")),
    );
}

#[derive(Debug, Clone, Copy)]
enum Fault {
    Argument,
    ForeignStream,
    Copy,
}

#[test]
fn a_ranks_own_failure_reaches_its_peer() {
    each_cluster(
        [Fault::Argument, Fault::ForeignStream, Fault::Copy],
        |me, &fault| {
            let node = Node::stand_in(me, Quirk::Silent);
            let (mut group, mut data) = (node.join(), [1u8; 4096]);
            if me.rank == 0 {
                let result = soon(|| group.broadcast(&mut data, 0));
                return assert_fails!(result, Error::PeerFailed { rank: 1, .. });
            }
            // The peer has joined by then.
            thread::sleep(BRIEF);
            match fault {
                Fault::Argument => assert_fails!(group.broadcast(&mut data, 2), Error::Invalid(_)),
                Fault::ForeignStream => {
                    let stream = Faults::wrap(&node.device).0.stream().unwrap();
                    let mut data = upload(&stream, &data);
                    let result = group.on(&stream).broadcast(&mut data, DType::U8, 0);
                    assert_fails!(result, Error::Invalid(_));
                }
                Fault::Copy => {
                    node.faults.fail_nth(Call::Copy, 0);
                    assert_fails!(group.broadcast(&mut data, 0), Error::Device(_));
                }
            }
        },
        |cluster, _| finish(cluster.start_all("ab")),
    );
}

#[test]
fn the_deadline_covers_a_kernel_that_does_not_end() {
    each_cluster(
        [true, false],
        |me, &is_message| {
            let node = Node::stand_in(me, Quirk::Silent);
            let (mut group, stream) = (node.join(), &node.stream);
            let mut data = upload(stream, &[1; 8]);
            connect(&group);
            group.barrier().unwrap();
            let gate = (me.rank == 1).then(|| Gate::hold(stream).unwrap());
            if gate.is_some() {
                group.set_timeout(2 * BRIEF);
            }
            let (sender, receiver) = ends(&group, "key");
            let result = soon(|| match (is_message, me.rank) {
                (true, 0) => receiver.recv_device(&mut data, stream).map(drop),
                (true, _) => sender.send_device(&bytes(8), &data, stream),
                (false, _) => group.on(stream).all_reduce(&mut data, DType::U8, Op::Sum),
            });
            assert_fails!(result, Error::Timeout { .. });
            // Nothing that the failed call queued may touch the memory, which is the caller's again.
            node.device.stream().unwrap().write(&mut data, &[5; 8]).unwrap();
            drop(gate);
            assert_eq!(download(stream, &data), [5; 8]);
        },
        |cluster, _| finish(cluster.start_all("ab")),
    );
}

#[test]
fn a_forked_child_is_refused_and_harms_nothing() {
    each_cluster(
        [()],
        |me, ()| {
            let group = Node::stand_in(me, Quirk::Notices).join();
            let (sender, receiver) = ends(&group, "key");
            let send = sender.send_async(&bytes(LARGE), pattern(LARGE, 0));
            receiver.peek().unwrap();
            let mut owned = Some((group, sender, receiver));
            let child = fork(|| {
                let (mut group, sender, receiver) = owned.take().unwrap();
                assert_fails!(group.barrier(), Error::Invalid(_));
                assert_fails!(group.sender("new", 0), Error::Invalid(_));
                assert_fails!(Host.send(&sender, 8, 1), Error::Invalid(_));
                assert_fails!(sender.send_async(&bytes(1), vec![0u8]).wait(), Error::Invalid(_));
                assert_fails!(receiver.recv::<u8>(), Error::Invalid(_));
                assert_fails!(sender.reverse().idle_async().wait(), Error::Invalid(_));
                group.abort_handle().abort();
            });
            let mut status = -1;
            // SAFETY: `status` is valid to write.
            assert_eq!((unsafe { libc::waitpid(child, &raw mut status, 0) }, status), (child, 0));
            let (mut group, _sender, receiver) = owned.unwrap();
            Host.expect(&receiver, LARGE, 0).unwrap();
            send.wait().unwrap();
            assert_works(&mut group);
        },
        |cluster, ()| finish(cluster.start_all("ab")),
    );
}
