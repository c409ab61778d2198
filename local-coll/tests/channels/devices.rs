//! Device memory on either side, on the backend that `MEMLANE_BACKEND` chooses.

use std::{
    env,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use device_backend::{
    Address, DeviceMemory, driver_lock,
    testing::{Ability, ApplicationLock, Call, Faults, Gate, device_of_rank, pattern, skip},
};
use local_coll::{Device, Error, FallbackKind, Group, Stream};

use crate::{
    BRIEF, KIB, LARGE, MIB, RING, assert_fails,
    job::{LONG, each_case, fallback, finish, on_each_rank, on_groups, say, stay_until_dismissed},
    side::{Side, Side::Host, assert_message, bytes, download, ends, upload},
};

/// One for each way that a message can take.
const ROUTES: [usize; 3] = [8, 300 * KIB, LARGE];

fn streams<const N: usize>() -> [Stream; N] {
    let device = Device::auto().unwrap();
    [(); N].map(|()| device.stream().unwrap())
}

/// Neighbours are on different GPUs, where there are two.
fn device_of(group: &Group) -> Device {
    device_of_rank(group.rank()).unwrap()
}

fn has_ipc() -> bool {
    let exported = Device::auto().unwrap().alloc_exported(MIB);
    exported.inspect_err(|error| skip(format!("no IPC: {error}"))).is_ok()
}

#[track_caller]
fn assert_ipc_messages(group: &Group, count: u64) {
    if has_ipc() {
        let stats = group.stats();
        assert_eq!(
            (stats.ipc_messages(), fallback(&stats, FallbackKind::MessagesThroughHost)),
            (count, None)
        );
    }
}

#[test]
fn host_and_device_memory_pair_in_every_way_around_a_circle_of_ranks() {
    on_groups(&[2, 4], |group| {
        let (rank, size, sides) =
            (group.rank(), group.size(), [Host, Side::on(&device_of(&group))]);
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        let (sender, receiver) =
            (group.sender("key", next).unwrap(), group.receiver("key", previous).unwrap());
        let lens = [0, 1, 200, 8 * KIB + 1, 300 * KIB, RING, RING + 1, LARGE];
        let pairings = [(0, 0), (0, 1), (1, 0), (1, 1)];
        let messages = || (0..).step_by(4).zip(lens.iter().flat_map(|&n| pairings.map(|p| (n, p))));
        thread::scope(|scope| {
            scope.spawn(|| {
                for (seed, (len, (from, _))) in messages() {
                    sides[from].send(&sender, len, seed + rank as u64).unwrap();
                }
            });
            for (seed, (len, (_, to))) in messages() {
                sides[to].expect(&receiver, len, seed + previous as u64).unwrap();
            }
        });
        // Two lengths exceed the ring, and each was both sent and received.
        assert_ipc_messages(&group, 4);
    });
}

#[test]
fn a_message_larger_than_the_exported_memory_arrives_whole() {
    on_groups(&[2], |group| {
        let sides = [Host, Side::on(&device_of(&group))];
        for (seed, pairing) in (0..).zip([[1, 1], [0, 1], [1, 0]]) {
            sides[pairing[group.rank()]].pass(&group, "key", 150 * MIB, seed);
        }
        assert_ipc_messages(&group, 1);
    });
}

#[test]
fn without_ipc_on_either_side_messages_go_through_the_host_and_the_stats_say_so() {
    each_case(
        [[true, false], [false, true], [true, true]],
        |me, is_hidden| {
            let (group, (device, faults)) =
                (me.join(), Faults::wrap(&device_of_rank(me.rank).unwrap()));
            if is_hidden[me.rank] {
                faults.hide(Ability::Ipc);
            }
            let side = Side::on(&device);
            for (seed, len) in (0..6).zip(ROUTES.into_iter().cycle()) {
                side.pass(&group, "key", len, seed);
            }
            let stats = group.stats();
            assert_eq!(stats.ipc_messages(), 0);
            // A receiver finds out only if it is made an offer.
            if is_hidden.iter().position(|&hidden| hidden) == Some(me.rank) && has_ipc() {
                assert!(fallback(&stats, FallbackKind::MessagesThroughHost).is_some());
            }
        },
        |job, _| finish(job.start_all(2)),
    );
}

/// Passes messages that must avoid IPC. The rank `told` has a fallback with those words.
fn assert_falls_back(variable: &str, values: [&str; 2], told: usize, words: &str) {
    each_case(
        [()],
        |me, ()| {
            let group = me.join();
            let side = Side::on(&device_of(&group));
            (0..2).for_each(|seed| side.pass(&group, "key", LARGE, seed));
            let stats = group.stats();
            assert_eq!(stats.ipc_messages(), 0);
            let reason = fallback(&stats, FallbackKind::MessagesThroughHost);
            assert!(me.rank != told || reason.unwrap().contains(words));
        },
        |job, ()| {
            finish(
                [0, 1].map(|rank| job.start_with(rank, 2, |it| _ = it.env(variable, values[rank]))),
            );
        },
    );
}

#[test]
fn peer_access_that_drops_data_is_found_out_before_a_message_takes_it() {
    if env::var_os("MEMLANE_TEST_HIP_KIND").is_none_or(|kind| kind != "stand-in") {
        return skip("only the stand-in for HIP can drop data");
    }
    assert_falls_back("HIP_STAND_IN_QUIRKS", ["lossy-peers"; 2], 1, "wrong test pattern");
}

#[test]
fn a_sender_can_turn_ipc_off() {
    assert_falls_back("MEMLANE_DEVICE_IPC", ["0", "1"], 0, "turned off");
}

#[test]
fn a_groups_builder_turns_ipc_off_for_its_channels() {
    on_each_rank(&[2], |me| {
        let group = me.builder().device_ipc(false).join().unwrap();
        Side::on(&device_of(&group)).pass(&group, "key", LARGE, 0);
        assert_eq!(group.stats().ipc_messages(), 0);
    });
}

#[test]
fn a_receiver_can_turn_ipc_off() {
    if has_ipc() {
        assert_falls_back("MEMLANE_DEVICE_IPC", ["1", "0"], 1, "turned off");
    }
}

#[test]
fn device_futures_cross_on_many_keys_with_a_different_stream_for_each_call() {
    on_groups(&[2], |group| {
        let streams = streams::<4>();
        let calls = Vec::from_iter((0..18).map(|number: usize| {
            let (len, seed, stream) = (ROUTES[number % 3], number as u64, &streams[number % 4]);
            let buffers = [pattern(len, seed), vec![0; len]].map(|data| upload(stream, &data));
            (ends(&group, &(number % 5).to_string()), buffers, stream, len, seed)
        }));
        let pending = Vec::from_iter(calls.into_iter().map(|(ends, [from, to], on, len, seed)| {
            let send = ends.0.send_device_async(&bytes(len), from, on);
            (send, ends.1.recv_device_async(to, on), len, seed)
        }));
        for (send, receive, len, seed) in pending.into_iter().rev() {
            let (spec, memory) = receive.wait().unwrap();
            assert_message((spec, download(&streams[0], &memory)), len, seed);
            assert_eq!(send.wait().unwrap().len(), len);
        }
        assert_ipc_messages(&group, 12);
    });
}

#[test]
fn device_memory_that_is_too_small_or_foreign_is_refused_and_harms_nothing() {
    on_groups(&[2], |group| {
        let ([stream], (sender, receiver)) = (streams(), ends(&group, "key"));
        let foreign = Faults::wrap(stream.device()).0.stream().unwrap();
        let mut memory = upload(&stream, &[0; 8]);
        assert_fails!(sender.send_device(&bytes(9), &memory, &stream), Error::Invalid(_));
        assert_fails!(sender.send_device(&bytes(8), &memory, &foreign), Error::Invalid(_));
        assert_fails!(receiver.recv_device(&mut memory, &foreign), Error::Invalid(_));
        let side = Side::Device(stream);
        for len in ROUTES {
            if group.rank() == 1 {
                assert_fails!(side.recv(&receiver, len - 1), Error::Unexpected { .. });
            }
            side.pass(&group, "key", len, 0);
        }
    });
}

#[test]
fn slow_work_around_a_send_or_a_receive_sees_the_right_bytes() {
    on_groups(&[2], |mut group| {
        let ([stream], (sender, receiver)) = (streams(), ends(&group, "key"));
        let slow = || stream.call(|| thread::sleep(BRIEF / 3)).unwrap();
        let copy = |to: &DeviceMemory, from: &DeviceMemory| {
            let [target, source] = [to, from].map(|memory| Address::Device(memory.ptr()));
            // SAFETY: all buffers have one length, and outlive the wait for the stream below.
            unsafe { stream.copy_raw(target, source, to.len()) }.unwrap();
        };
        for len in ROUTES {
            let [mut memory, message, junk, before, after] =
                [0, 1, 2, 3, 4].map(|seed| upload(&stream, &pattern(len, seed)));
            group.barrier().unwrap();
            if group.rank() == 0 {
                slow();
                copy(&memory, &message);
                sender.send_device(&bytes(len), &memory, &stream).unwrap();
                copy(&memory, &junk);
                stream.synchronize().unwrap();
                continue;
            }
            // The message is there already, so a receive that ignored the stream would win the race.
            receiver.peek().unwrap();
            slow();
            copy(&before, &memory);
            copy(&memory, &junk);
            let spec = receiver.recv_device(&mut memory, &stream).unwrap();
            slow();
            copy(&after, &memory);
            assert_message((spec.clone(), download(&stream, &before)), len, 0);
            assert_message((spec, download(&stream, &after)), len, 1);
        }
    });
}

#[test]
fn a_stalled_stream_times_out_and_holds_up_no_other_key() {
    on_groups(&[2], |mut group| {
        let [stalled, free] = streams();
        let [(sender, receiver), other] = ["stalled", "free"].map(|key| ends(&group, key));
        let side = Side::Device(free.clone());
        for (len, staller) in [(8, 0), (8, 1), (LARGE, 0), (LARGE, 1)] {
            // A driver may hold back allocations and frees while a stream is held.
            ["stalled", "free"].iter().for_each(|key| side.pass(&group, key, len, 0));
            let own = |seed| pattern(len, if group.rank() == 0 { seed } else { 0 });
            let [mut late, prompt] = [1, 2].map(|seed| upload(&free, &own(seed)));
            let gate = (group.rank() == staller).then(|| Gate::hold(&stalled).unwrap());
            if group.rank() == 0 {
                if staller == 0 {
                    let hasty = sender.clone().with_timeout(BRIEF);
                    let sent = hasty.send_device(&bytes(len), &late, &stalled);
                    assert_fails!(sent, Error::Timeout { .. });
                }
                let pending = sender.send_device_async(&bytes(len), late, &stalled);
                let _prompt = other.0.send_device_async(&bytes(len), prompt, &free).wait().unwrap();
                assert!(gate.is_none() || !pending.is_done());
                drop(gate);
                pending.wait().unwrap();
            } else {
                if staller == 1 {
                    receiver.peek().unwrap();
                    let hasty = receiver.clone().with_timeout(BRIEF);
                    assert_fails!(hasty.recv_device(&mut late, &stalled), Error::Timeout { .. });
                }
                let pending = receiver.recv_device_async(late, &stalled);
                let prompt = other.1.recv_device_async(prompt, &free).wait().unwrap();
                assert!(gate.is_none() || !pending.is_done());
                drop(gate);
                for (seed, (spec, memory)) in [(1, pending.wait().unwrap()), (2, prompt)] {
                    assert_message((spec, download(&free, &memory)), len, seed);
                }
            }
            group.barrier().unwrap();
        }
    });
}

#[test]
fn a_sender_killed_in_an_ipc_message_gives_an_error_and_leaves_the_device_working() {
    if !has_ipc() {
        return;
    }
    each_case(
        [0, 1],
        // That rank's copy is held while the sender is killed.
        |me, &slow| {
            let (group, (device, faults)) =
                (me.join(), Faults::wrap(&device_of_rank(me.rank).unwrap()));
            let (stream, (sender, receiver)) = (device.stream().unwrap(), ends(&group, "key"));
            Side::Device(stream.clone()).pass(&group, "key", LARGE, 0);
            assert_eq!(group.stats().ipc_messages(), 1);
            let memory = upload(&stream, &pattern(LARGE, 1 + me.rank as u64));
            let (copies, started) = (faults.calls(Call::Copy), Instant::now());
            let announce_copy = || {
                while me.rank == slow && faults.calls(Call::Copy) == copies {
                    assert!(started.elapsed() < LONG, "no copy was started");
                    thread::sleep(Duration::from_millis(1));
                }
                say("copying");
            };
            if me.rank == slow {
                faults.delay_copies([LONG, Duration::from_secs(1)][slow]);
            }
            if me.rank == 0 {
                let _send = sender.send_device_async(&bytes(LARGE), memory, &stream);
                announce_copy();
                stay_until_dismissed();
            }
            let receive = receiver.recv_device_async(memory, &stream);
            announce_copy();
            let received = receive.wait();
            faults.clear();
            match received {
                // On a busy machine the kill can come after the copy.
                Ok((spec, memory)) if slow == 1 => {
                    assert_message((spec, download(&stream, &memory)), LARGE, 1);
                    skip("the message arrived before its sender was killed");
                }
                received => assert_fails!(received, Error::Died { rank: 0, .. }),
            }
            assert_eq!(download(&stream, &upload(&stream, &[7; 8])), [7; 8]);
        },
        |job, _| {
            let [mut sender, mut receiver] = [0, 1].map(|rank| job.start(rank, 2));
            assert_eq!([receiver.says(), sender.says()], ["copying"; 2]);
            sender.kill();
            finish([receiver]);
        },
    );
}

#[test]
fn allocating_and_freeing_beside_a_pending_receive_does_not_deadlock() {
    each_case(
        [false, true],
        |me, &has_own_lock| {
            if has_own_lock {
                driver_lock::install(ApplicationLock::default()).unwrap();
            }
            let (group, device) = (me.join(), Device::auto().unwrap());
            let (side, stop) = (Side::on(&device), AtomicBool::new(false));
            let churn = || drop(device.alloc(MIB).and_then(|_| device.pinned(4 * KIB)).unwrap());
            for len in ROUTES {
                let (key, (sender, receiver)) = (len.to_string(), ends(&group, "go"));
                stop.store(false, Relaxed);
                if me.rank == 0 {
                    Host.expect(&receiver, 0, 0).unwrap();
                    side.pass(&group, &key, len, 0);
                    continue;
                }
                thread::scope(|scope| {
                    scope.spawn(|| {
                        // The message is sent only if these end while its receive is pending.
                        thread::sleep(BRIEF / 5);
                        (0..20).for_each(|_| churn());
                        Host.send(&sender, 0, 0).unwrap();
                        while !stop.load(Relaxed) {
                            churn();
                            thread::sleep(Duration::from_micros(100));
                        }
                    });
                    let received = scope.spawn(|| side.pass(&group, &key, len, 0)).join();
                    stop.store(true, Relaxed);
                    received.unwrap();
                });
            }
            assert_eq!(ApplicationLock::was_taken(), has_own_lock);
        },
        |job, _| finish(job.start_all(2)),
    );
}

#[test]
fn a_held_driver_lock_holds_up_no_host_key_and_no_deadline() {
    on_each_rank(&[2], |me| {
        let (group, [stream]) = (me.join(), streams());
        let [(sender, receiver), host] = ["device", "host"].map(|key| ends(&group, key));
        let memory = upload(&stream, &pattern(LARGE, 0));
        let guard = driver_lock::lock();
        let hasty = sender.clone().with_timeout(BRIEF);
        assert_fails!(hasty.send_device(&bytes(LARGE), &memory, &stream), Error::Timeout { .. });
        let send = sender.send_device_async(&bytes(LARGE), memory, &stream);
        let other = host.0.send_async(&bytes(LARGE), pattern(LARGE, 1));
        assert_message(host.1.recv_async().wait().unwrap(), LARGE, 1);
        other.wait().unwrap();
        drop(guard);
        Side::Device(stream).expect(&receiver, LARGE, 0).unwrap();
        send.wait().unwrap();
    });
}
