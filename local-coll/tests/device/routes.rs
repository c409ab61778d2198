//! When ranks don't read each other's device memory, and how they let go of it.

use std::{
    env, thread,
    time::{Duration, Instant},
};

use device_backend::testing::{device_of_rank, in_own_process, pattern, skip};
use local_coll::{DType, Error, FallbackKind, Group};

use crate::{
    job::{LONG, OwnRank, ask, each_case, fallback, finish, hear_all, say, unique_name},
    rank::{Lack, Rank},
};

fn is_on_stand_in() -> bool {
    let is = env::var_os("MEMLANE_TEST_HIP_KIND").is_some_and(|kind| kind == "stand-in");
    if !is {
        skip("it needs the stand-in for HIP");
    }
    is
}

/// Checks a reduction and a move, and gives the reason why they went through the host.
fn reason_for_the_host(mut it: Rank) -> String {
    it.warm_up();
    let sent = pattern(100_000, 1);
    let mut data = it.upload(&pattern(sent.len(), 1 + it.group.rank() as u64));
    it.group.on(&it.stream).broadcast(&mut data, DType::U8, 0).unwrap();
    assert!(it.download(&data) == sent);
    fallback(&it.group.stats(), FallbackKind::CollectivesThroughHost).unwrap()
}

/// Only rank 1 of three has that variable. It finds `words` as the reason, and the others follow it.
fn assert_all_fall_back(variable: &str, value: &str, words: &str) {
    each_case(
        [()],
        |me, ()| {
            let reason = reason_for_the_host(Rank::new(me, Lack::Nothing));
            assert!(reason.contains(if me.rank == 1 { words } else { "rank 1" }), "{reason}");
        },
        |job, ()| {
            let setting = |rank| (rank == 1).then_some((variable, value));
            finish([0, 1, 2].map(|rank| job.start_with(rank, 3, |it| _ = it.envs(setting(rank)))));
        },
    );
}

#[test]
fn peer_access_that_drops_data_sends_every_rank_through_the_host() {
    if is_on_stand_in() {
        assert_all_fall_back("HIP_STAND_IN_QUIRKS", "lossy-peers", "wrong test pattern");
    }
}

#[test]
fn a_gpu_with_no_peer_access_sends_every_rank_through_the_host() {
    if is_on_stand_in() {
        assert_all_fall_back("HIP_STAND_IN_QUIRKS", "no-peers", "importing from rank");
    }
}

#[test]
fn one_ranks_environment_turns_ipc_off_for_all() {
    assert_all_fall_back("MEMLANE_DEVICE_IPC", "0", "turned off");
}

#[test]
fn one_ranks_builder_turns_ipc_off_for_all() {
    let play = |me: &OwnRank, (): &()| {
        let mut it = Rank::new(me, Lack::Nothing);
        let builder = Group::builder(format!("{}-off", me.name), me.rank, 2);
        it.group = builder.device_ipc(me.rank == 0).join().unwrap();
        assert!(reason_for_the_host(it).contains(["rank 1", "turned off"][me.rank]));
    };
    each_case([()], play, |job, ()| finish(job.start_all(2)));
}

#[test]
fn a_switch_that_means_nothing_is_named() {
    if in_own_process(|it| _ = it.env("MEMLANE_DEVICE_IPC", "maybe")) {
        let joined = Group::builder(unique_name(), 0, 1).join();
        assert!(matches!(joined, Err(Error::Invalid(text)) if text.contains("MEMLANE_DEVICE_IPC")));
    }
}

/// The stand-in ends a process that frees what another has open.
#[test]
fn a_rank_that_leaves_or_aborts_frees_its_block_after_its_peer_has_let_go() {
    if !is_on_stand_in() {
        return;
    }
    each_case(
        [false, true],
        |me, &aborts| {
            let (mut it, device) = (Rank::new(me, Lack::Nothing), device_of_rank(0).unwrap());
            let before = device.memory_info().unwrap();
            drop(it.warm_up());
            if me.rank == 1 {
                ask("holding");
                drop(it);
                return drop(ask("closed"));
            }
            if aborts {
                it.group.abort_handle().abort();
            }
            drop(it.group);
            let start = Instant::now();
            let wait_until = |is_so: &dyn Fn() -> bool| {
                while !is_so() {
                    assert!(start.elapsed() < LONG);
                    thread::sleep(Duration::from_millis(1));
                }
            };
            wait_until(&|| it.faults.device_bytes() == 0);
            assert!(device.memory_info().unwrap().free < before.free);
            say("dropped");
            wait_until(&|| device.memory_info().unwrap() == before);
            say("freed");
        },
        |job, _| {
            let mut ranks = job.start_all(2);
            hear_all(&mut ranks);
            ranks[1].tell("close");
            assert_eq!([ranks[1].says(), ranks[0].says()], ["closed", "freed"]);
            ranks[1].tell("end");
            finish(ranks);
        },
    );
}
