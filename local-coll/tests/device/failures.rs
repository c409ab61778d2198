//! Wrong calls, failing devices and dead peers.

use std::{thread, time::Duration};

use device_backend::testing::{Call, Faults, Gate};
use local_coll::{DType, Device, Error, Group, Op};

use crate::{
    assert_fails,
    job::{OwnRank, assert_works, each_case, finish, hear_all, on_each_rank, say, unique_name},
    rank::{Lack, Rank, on_ranks},
};

/// Gives the rank a new group.
fn rejoin(it: &mut Rank, me: &OwnRank, number: usize) {
    it.group = Group::builder(format!("{}-{number}", me.name), me.rank, 2).join().unwrap();
}

#[test]
fn a_mismatch_shows_both_calls_and_changes_nothing() {
    on_each_rank(&[2], |me| {
        let (mut it, rank) = (Rank::new(me, Lack::Nothing), me.rank);
        let mut data = it.upload(&[1; 8]);
        for case in 0..8 {
            rejoin(&mut it, me, case);
            if case >= 4 {
                it.warm_up();
            }
            let mut on = it.group.on(&it.stream);
            let (result, both) = match case % 4 {
                0 if rank == 0 => {
                    (it.group.all_reduce(&mut [1u8; 8], Op::Sum), ["of 8 u8,", "u8 on a"])
                }
                0 => (on.all_reduce(&mut data, DType::U8, Op::Sum), ["of 8 u8", "u8 on a device,"]),
                1 => (
                    on.all_gather(&mut data, [DType::F8E4M3, DType::F8E5M2][rank]),
                    ["e4m3", "e5m2"],
                ),
                2 => (on.broadcast(&mut data, DType::U8, rank), ["root 0", "root 1"]),
                _ => {
                    let counts = [[3, 5], [5, 3]][rank];
                    (on.all_gather_uneven(&mut data, DType::U8, &counts), ["3 from", "5 from"])
                }
            };
            let error = result.unwrap_err();
            let shows_both = both.iter().all(|words| error.to_string().contains(words));
            assert!(matches!(error, Error::Mismatch { .. }) && shows_both, "{error}");
            assert_eq!(it.download(&data), [1; 8]);
        }
    });
}

#[test]
fn a_wrong_argument_is_named() {
    let device = Device::auto().unwrap();
    let (stream, other) = (device.stream().unwrap(), Faults::wrap(&device).0);
    let alloc = |len| device.alloc(len).unwrap();
    let cases = [
        "whole number",
        "packed",
        "not reduced",
        "takes integers",
        "aligned",
        "no root 1",
        "needs 8",
        "the stream on",
        "another group",
    ];
    for (case, words) in cases.into_iter().enumerate() {
        let mut group = Group::builder(unique_name(), 0, 1).join().unwrap();
        let mut on = group.on(&stream);
        let result = match case {
            0 => on.all_gather(&mut alloc(7), DType::F32),
            1 => on.all_gather(&mut alloc(8), DType::F4),
            2 => on.all_reduce(&mut alloc(8), DType::F8E4M3, Op::Sum),
            3 => on.all_reduce(&mut alloc(8), DType::F32, Op::BitOr),
            4 => on.all_reduce(&mut alloc(9).split(5).unwrap()[1], DType::F32, Op::Sum),
            5 => on.broadcast(&mut alloc(8), DType::U8, 1),
            6 => on.all_to_all_into(&alloc(8), &mut alloc(4), DType::U8),
            7 => on.all_gather(&mut other.alloc(8).unwrap(), DType::U8),
            _ => on.all_gather(&mut alloc(8), DType::U8).and_then(|()| {
                group.on(&other.stream()?).all_gather(&mut other.alloc(8)?, DType::U8)
            }),
        };
        assert_fails!(result, Error::Invalid(message) if message.contains(words));
    }
}

#[test]
fn a_device_that_fails_ends_the_call_on_every_rank() {
    on_each_rank(&[2], |me| {
        let mut it = Rank::new(me, Lack::Nothing);
        // The copy into staging, and then the reduction.
        for nth in 0..2 {
            rejoin(&mut it, me, nth);
            let mut data = it.warm_up();
            if me.rank == 1 {
                it.faults.fail_nth(Call::Copy, nth as u64);
                assert_fails!(it.sum(&mut data), Error::Device(_));
            } else {
                assert_fails!(it.sum(&mut data), Error::PeerFailed { rank: 1, .. });
            }
        }
    });
}

#[test]
fn a_killed_peer_is_an_error_and_never_a_wrong_result() {
    each_case(
        [Lack::Nothing, Lack::Ipc],
        |me, &lack| {
            let mut it = Rank::new(me, lack);
            let ones = vec![1; 3 << 20];
            let (input, mut output) = (it.upload(&ones), it.upload(&ones));
            for round in 0.. {
                if round == 2 {
                    say("running");
                }
                it.stream.write(&mut output, &ones).unwrap();
                let mut on = it.group.on(&it.stream);
                match on.all_reduce_into(&input, &mut output, DType::U8, Op::Sum) {
                    Ok(()) => assert!(it.download(&output).iter().all(|&sum| sum == 3)),
                    Err(Error::Died { rank: 1, .. }) => break,
                    Err(error) => panic!("{error}"),
                }
            }
            it.group = me.builder_as(me.rank / 2, 2).join().unwrap();
            it.warm_up();
            assert_works(&mut it.group);
        },
        |job, _| {
            let mut ranks = job.start_all(3);
            hear_all(&mut ranks);
            thread::sleep(Duration::from_micros(fastrand::u64(..20_000)));
            ranks.remove(1).kill();
            finish(ranks);
        },
    );
}

#[test]
fn a_death_is_heard_while_a_kernel_or_a_read_is_slow() {
    each_case(
        [true, false],
        |me, &is_kernel_slow| {
            let mut it = Rank::new(me, Lack::Nothing);
            let mut data = it.warm_up();
            let _gate = (me.rank == 1 && is_kernel_slow).then(|| Gate::hold(&it.stream).unwrap());
            if me.rank == 1 {
                // The root has done its part long before this rank reads it.
                it.faults.delay_copies(Duration::from_millis(1000));
            }
            say("calling");
            let result = it.group.on(&it.stream).broadcast(&mut data, DType::U8, 0);
            assert_fails!(result, Error::Died { rank: 0, .. });
        },
        |job, _| {
            let mut ranks = job.start_all(2);
            hear_all(&mut ranks);
            thread::sleep(Duration::from_millis(100));
            ranks.remove(0).kill();
            finish(ranks);
        },
    );
}

#[test]
fn a_rank_may_exit_right_after_its_call_and_its_staging_is_freed() {
    on_ranks(&[(2, Lack::Nothing), (2, Lack::Ipc)], |mut it, _| {
        let mut data = it.upload(&[u8::from(it.group.rank() == 0); 4096]);
        it.faults.delay_copies(Duration::from_millis(50 * it.group.rank() as u64));
        it.group.on(&it.stream).broadcast(&mut data, DType::U8, 0).unwrap();
        if it.group.rank() == 1 {
            assert_eq!(it.download(&data), [1; 4096]);
            drop((it.group, data));
            while it.faults.device_bytes() > 0 {
                thread::sleep(Duration::from_millis(1));
            }
        }
    });
}
