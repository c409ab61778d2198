//! Copies that live for one pass: their bytes, where they lie, and what is loaded ahead.

use std::time::Duration;

use device_backend::testing::{
    Gate, pattern,
    weights::{Float, normal},
};
use tiered_storage::{Coding, Error, Stash, Stashed, Tier};

use crate::fixture::{Fixture, HEAD_START, MIB, Outcome, eventually};

fn push(it: &Fixture, stash: &Stash, bytes: &[u8]) -> tiered_storage::Result<Stashed> {
    let mut memory = it.device.alloc(bytes.len())?;
    it.stream.write(&mut memory, bytes)?;
    stash.push(&memory, &it.stream)
}

fn read(it: &Fixture, stashed: &Stashed) -> Vec<u8> {
    let mut memory = it.device.alloc(stashed.len()).unwrap();
    stashed.read(&mut memory, &it.stream).unwrap();
    it.joined(&[memory])
}

#[test]
fn copies_of_any_length_come_back_in_any_order_through_any_window() -> Outcome {
    for (window, host) in [(MIB, 32 * MIB), (MIB, MIB), (MIB, 0), (0, 32 * MIB), (0, 0)] {
        let (it, mut random) = (Fixture::new(window, host), fastrand::Rng::with_seed(21));
        it.faults.delay_copies(Duration::from_micros(100));
        let stash = it.store.stash();
        for _pass in 0..2 {
            let lens = [1, 513, 32 << 10, MIB / 4 + 1, 3 * MIB + 7];
            let all = lens.map(|len| pattern(len, random.u64(..)));
            let mut saved = Vec::new();
            for bytes in &all {
                saved.push((push(&it, &stash, bytes)?, bytes));
            }
            random.shuffle(&mut saved);
            let twice = saved.iter().chain(&saved[..2]);
            twice.for_each(|(stashed, bytes)| assert!(read(&it, stashed) == **bytes));
        }
        assert!(it.store.stats().peak(Tier::Device) <= window as u64);
        eventually("all is freed", || it.used() == [0; 3]);
    }
    Ok(())
}

#[test]
fn a_copy_leaves_the_device_at_once_and_coded() -> Outcome {
    let it = Fixture::with(64 * MIB, 64 * MIB, |it| it.coding(Coding::Always));
    let bytes = normal(Float::Bf16, 4 * MIB, 1);
    let stashed = push(&it, &it.store.stash(), &bytes)?;
    eventually("they have left", || it.used()[0] == 0);
    assert!(it.used()[1] < 3 * MIB && read(&it, &stashed) == bytes);
    Ok(())
}

#[test]
fn the_reads_of_one_pass_are_loaded_ahead_in_the_next() -> Outcome {
    let it = Fixture::new(4 * MIB, 64 * MIB);
    let (stash, len) = (it.store.stash(), MIB / 4);
    for is_learned in [false, true] {
        let saved = (0..24).map(|seed| push(&it, &stash, &pattern(len, seed)));
        let saved = saved.collect::<Result<Vec<_>, _>>()?;
        eventually("they have left", || it.used()[0] == 0);
        let (misses, moved) = (it.store.stats().misses(), it.moved(Tier::Host, Tier::Device));
        for (count, at) in (0..24).map(|it| it * 7 % 24).enumerate() {
            let has_come = || it.moved(Tier::Host, Tier::Device) - moved > count * len;
            eventually("it is loaded", || !is_learned || count == 0 || has_come());
            assert!(read(&it, &saved[at]) == pattern(len, at as u64));
        }
        let misses = it.store.stats().misses() - misses;
        // The first read starts the prefetch, so it is a miss unless its upload has already ended.
        assert!((misses <= 1) == is_learned, "{misses} misses");
        drop(saved);
        eventually("all is freed", || it.used() == [0; 3]);
    }
    Ok(())
}

#[test]
fn a_raw_push_waits_for_no_kernel_and_takes_what_they_leave() -> Outcome {
    let it = Fixture::new(4 * MIB, 8 * MIB);
    let (stash, memory) = (it.store.stash(), it.device.alloc(MIB)?);
    // A GPU would load the code's kernels behind the gate.
    drop(push(&it, &stash, &pattern(MIB, 0))?);
    let gate = Gate::hold(&it.stream)?;
    // SAFETY: the memory outlives the stream's work, which the read waits for.
    let stashed = unsafe {
        it.stream.fill_raw(memory.ptr(), 7, MIB)?;
        stash.push_raw(memory.ptr(), MIB, &it.stream)?
    };
    std::thread::sleep(HEAD_START);
    gate.open();
    assert!(read(&it, &stashed) == vec![7; MIB]);
    Ok(())
}

#[test]
fn copies_that_fill_both_budgets_can_still_be_read() -> Outcome {
    let it = Fixture::build(MIB, 2 * MIB, |builder, _| builder);
    let stashed = push(&it, &it.store.stash(), &pattern(3 * MIB, 1))?;
    assert!(read(&it, &stashed) == pattern(3 * MIB, 1));
    Ok(())
}

#[test]
fn a_push_that_finds_no_room_fails_and_earlier_copies_stand() -> Outcome {
    let it = Fixture::build(MIB, 2 * MIB, |builder, _| builder);
    let stash = it.store.stash();
    let first = push(&it, &stash, &pattern(MIB, 1))?;
    let error = push(&it, &stash, &pattern(4 * MIB, 2)).unwrap_err();
    assert!(matches!(error, Error::NoSpillDir { .. }), "{error}");
    assert!(read(&it, &first) == pattern(MIB, 1));
    let error = first.read(&mut it.device.alloc(MIB - 1)?, &it.stream).unwrap_err();
    assert!(matches!(error, Error::Invalid(_)), "{error}");
    Ok(())
}
