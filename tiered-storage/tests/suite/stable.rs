//! Stable addresses, sleep and wake.

use std::{fs, path::PathBuf};

use device_backend::testing::{Ability, Call, Faults, Gate, pattern};
use safetensors::{Dtype, tensor::TensorView};
use tiered_storage::{
    Buffer, Device, Error, Sleep, Store, Tier,
    device_backend::Error::{OutOfMemory, Unsupported},
};

use crate::fixture::{Fixture, HEAD_START, MIB, Outcome, eventually};

const PAGE: usize = 2 * MIB;

fn with_pages(pages: usize) -> Fixture {
    Fixture::with(0, 32 * MIB, |it| it.stable_budget((pages * PAGE) as u64))
}

fn stable(it: &Fixture, lens: &[usize]) -> Vec<Buffer> {
    let make = |(seed, &len)| {
        let buffer = it.store.build_buffer(len).stable().build().unwrap();
        it.fill(&buffer, seed);
        buffer
    };
    (0..).zip(lens).map(make).collect()
}

#[track_caller]
fn assert_intact(it: &Fixture, buffers: &[Buffer]) {
    for (seed, buffer) in (0..).zip(buffers) {
        it.assert_holds(buffer, seed);
        assert_eq!(Some(buffer.read(&it.stream).unwrap().ptr()), buffer.stable_ptr());
    }
}

#[test]
fn a_sleep_gives_the_driver_its_memory_and_a_wake_restores_address_and_bytes() -> Outcome {
    let it = with_pages(8);
    let buffers = stable(&it, &[0, 1, 4097, PAGE + 1, 3 * PAGE]);
    let addresses: Vec<_> = buffers.iter().map(Buffer::stable_ptr).collect();
    for (to, tier) in [(Sleep::Host, Tier::Host), (Sleep::File, Tier::File)] {
        for _ in 0..2 {
            it.store.sleep(&buffers, to).wait()?;
            assert_eq!((it.faults.device_bytes(), it.used()[0]), (0, 0));
            assert!(buffers.iter().all(|buffer| buffer.state().tier() == Some(tier)));
        }
        let written = it.written();
        for _ in 0..2 {
            it.store.wake(&buffers).wait()?;
            assert_eq!((it.faults.device_bytes(), it.used()[0]), (6 * PAGE, 6 * PAGE));
        }
        assert_intact(&it, &buffers);
        assert!(buffers.iter().map(Buffer::stable_ptr).eq(addresses.iter().copied()));
        it.store.sleep(&buffers, to).wait()?;
        assert_eq!(it.written(), written, "nothing was modified");
    }
    drop(buffers);
    eventually("what was asleep is gone", || it.used() == [0; 3]);
    Ok(())
}

#[test]
fn a_discarding_sleep_writes_nothing_and_wakes_to_zeros() -> Outcome {
    let it = with_pages(4);
    let buffers = stable(&it, &[100, PAGE]);
    it.store.sleep(&buffers, Sleep::Discard).wait()?;
    assert_eq!((it.faults.device_bytes(), it.written()), (0, 0));
    assert!(matches!(buffers[0].read(&it.stream), Err(Error::Empty { .. })));
    it.store.wake(&buffers).wait()?;
    assert!(buffers.iter().all(|buffer| it.contents(buffer) == vec![0; buffer.len()]));
    Ok(())
}

#[test]
fn small_buffers_share_a_page_which_stays_while_one_is_awake() -> Outcome {
    let it = with_pages(2);
    let buffers = stable(&it, &[10_000; 300]);
    assert_eq!(it.faults.device_bytes(), 2 * PAGE);
    it.store.sleep(&buffers[1..], Sleep::Host).wait()?;
    assert_eq!(it.faults.device_bytes(), PAGE);
    assert_intact(&it, &buffers);
    drop(buffers);
    eventually("the pages go", || it.faults.device_bytes() == 0);
    Ok(())
}

#[test]
fn stable_buffers_are_evicted_like_any_other_and_keep_their_addresses() {
    let it = Fixture::with(0, 4 * MIB, |it| it.stable_budget(3 * PAGE as u64));
    let buffers = stable(&it, &[[PAGE, 700_000, 700_000, 2 * PAGE - 5, 9]; 4].concat());
    let _plan = it.store.schedule(&buffers[..10]).unwrap();
    for _ in 0..3 {
        assert_intact(&it, &buffers);
        assert!(it.faults.device_bytes() <= 3 * PAGE);
    }
    assert_eq!(it.store.stats().peak(Tier::Device), 3 * PAGE as u64);
}

#[test]
fn a_wake_that_fails_rolls_back_and_can_be_tried_again() -> Outcome {
    let it = with_pages(16);
    // Each is a batch of its own, so some are loaded before one fails.
    let buffers = stable(&it, &[9 * MIB, 9 * MIB, 9 * MIB, 100]);
    let troubles: [fn(&Faults); 3] = [
        |faults| faults.limit_memory(25 * MIB),
        |faults| faults.fail_nth(Call::Map, 1),
        |faults| faults.fail_nth(Call::Copy, 1),
    ];
    for (to, tier) in [(Sleep::Host, Tier::Host), (Sleep::File, Tier::File)] {
        for (index, trouble) in troubles.iter().enumerate() {
            it.store.sleep(&buffers[..3], to).wait()?;
            trouble(&it.faults);
            let error = it.store.wake(&buffers).wait().unwrap_err();
            assert_eq!(matches!(error, Error::Device(OutOfMemory { .. })), index < 2, "{error}");
            let mut states = buffers[..3].iter().map(Buffer::state);
            assert!(states.all(|state| state.is_in(tier) && !state.is_in(Tier::Device)));
            assert_eq!(it.faults.device_bytes(), PAGE, "the one that was awake stays so");
            it.faults.clear();
            it.store.wake(&buffers).wait()?;
            assert_intact(&it, &buffers);
        }
    }
    Ok(())
}

#[test]
fn a_wake_that_leases_leave_no_room_for_rolls_back_at_once() -> Outcome {
    let it = with_pages(3);
    let buffers = stable(&it, &[PAGE; 4]);
    it.store.sleep(&buffers, Sleep::Host).wait()?;
    let lease = buffers[3].read(&it.stream)?;
    let error = it.store.wake(&buffers[..3]).wait().unwrap_err();
    assert!(matches!(error, Error::NoRoom { setting: "stable_budget", .. }), "{error}");
    assert_eq!(it.faults.device_bytes(), PAGE);
    drop(lease);
    it.store.wake(&buffers[..3]).wait()?;
    assert_intact(&it, &buffers);
    Ok(())
}

#[test]
fn a_sleep_unmaps_nothing_under_a_slow_kernel() -> Outcome {
    let it = with_pages(2);
    let (buffers, host) = (stable(&it, &[PAGE]), it.device.pinned(PAGE)?);
    it.store.sleep(&buffers, Sleep::Host).wait()?;
    it.store.wake(&buffers).wait()?;
    let (lease, gate) = (buffers[0].read(&it.stream)?, Gate::hold(&it.stream)?);
    let [to, from] = [
        device_backend::Address::Host(host.host_ptr()),
        device_backend::Address::Device(lease.ptr()),
    ];
    // SAFETY: the lease covers the work queued before its drop, and `host` outlives the wait.
    unsafe { it.stream.copy_raw(to, from, PAGE) }?;
    drop(lease);
    let sleep = it.store.sleep(&buffers, Sleep::Host);
    assert!(!sleep.wait_timeout(HEAD_START));
    gate.open();
    sleep.wait()?;
    it.stream.synchronize()?;
    assert!(*host == pattern(PAGE, 0));
    Ok(())
}

#[test]
fn what_can_never_be_stable_is_refused_when_it_is_made() -> Outcome {
    let it = with_pages(1);
    let error = it.store.build_buffer(PAGE + 1).name("w").stable().build().unwrap_err();
    assert!(matches!(error, Error::TooLarge { setting: "stable_budget", .. }), "{error}");
    assert!(error.to_string().starts_with("\"w\" needs"), "{error}");
    assert!(it.store.build_buffer(usize::MAX).stable().build().is_err());
    assert_eq!(it.store.buffer(1)?.stable_ptr(), None);

    let (device, faults) = Faults::wrap(&Device::auto()?);
    faults.hide(Ability::VirtualMemory);
    let store = Store::builder(&device).stable_budget(1 << 30).build()?;
    let error = store.build_buffer(1).stable().build().unwrap_err();
    assert!(matches!(error, Error::Device(Unsupported { .. })), "{error}");
    Ok(())
}

#[test]
fn an_empty_stable_buffer_gives_its_page_up() -> Outcome {
    let it = Fixture::with(0, 8 * MIB, |it| it.stable_budget(2 << 20).lease_timeout(HEAD_START));
    let [empty, whole] = [0, 2 * MIB].map(|len| it.store.build_buffer(len).stable().build());
    let (empty, whole) = (empty?, whole?);
    it.store.wake([&empty]).wait()?;
    whole.write(&it.stream)?;
    Ok(())
}

const TENSORS: [usize; 7] = [PAGE + 3, 0, 1, 700_001, 2 * PAGE, 9, PAGE - 1];

/// A checkpoint whose tensors hold the patterns that `assert_intact` expects, in that order.
fn checkpoint(it: &Fixture) -> PathBuf {
    let data: Vec<_> = (0..).zip(TENSORS).map(|(seed, len)| pattern(len, seed)).collect();
    let view = |(index, bytes): (usize, _)| {
        (format!("t{index}"), TensorView::new(Dtype::U8, vec![TENSORS[index]], bytes).unwrap())
    };
    let views = data.iter().map(Vec::as_slice).enumerate().map(view);
    let path = it.dir.path().join("model.safetensors");
    fs::write(&path, safetensors::serialize(views, None).unwrap()).unwrap();
    path
}

fn stable_tensors(it: &Fixture) -> Vec<Buffer> {
    let model = it.store.open_checkpoint_with(checkpoint(it)).stable().open().unwrap();
    (0..TENSORS.len()).map(|index| model[&format!("t{index}")].buffer().clone()).collect()
}

fn stable_ranges(it: &Fixture) -> Vec<Buffer> {
    let (mut bytes, mut ranges) = (vec![0; 5], Vec::new());
    for (seed, len) in (0..).zip(TENSORS) {
        ranges.push(bytes.len() as u64..(bytes.len() + len) as u64);
        bytes.extend(pattern(len, seed));
    }
    let path = it.dir.path().join("ranges");
    fs::write(&path, bytes).unwrap();
    it.store.lend_file_stable(path, ranges).unwrap()
}

#[test]
fn stable_buffers_of_a_file_are_evicted_sleep_and_wake_with_nothing_written() -> Outcome {
    for open in [stable_tensors, stable_ranges] {
        // With no host memory and no spill directory, a copy would have nowhere to go.
        let it = Fixture::build(0, 0, |it, _| it.stable_budget(3 * PAGE as u64));
        let buffers = open(&it);
        let addresses: Vec<_> = buffers.iter().map(|it| it.stable_ptr().unwrap()).collect();
        assert_eq!(it.faults.device_bytes(), 0, "opening maps nothing");
        for _ in 0..2 {
            assert_intact(&it, &buffers);
            it.store.sleep(&buffers, Sleep::File).wait()?;
            assert_eq!((it.faults.device_bytes(), it.used()), (0, [0; 3]));
            it.store.wake(&buffers[..4]).wait()?;
            assert_eq!(it.faults.device_bytes(), 3 * PAGE);
            assert!(buffers[..4].iter().all(|buffer| buffer.state().is_in(Tier::Device)));
        }
        assert_intact(&it, &buffers);
        assert!(buffers.iter().map(|it| it.stable_ptr().unwrap()).eq(addresses));
        assert_eq!((it.written(), it.store.stats().peak(Tier::File)), (0, 0));
    }
    Ok(())
}

#[test]
fn a_modified_stable_tensor_spills_and_leaves_its_file_alone() -> Outcome {
    let it = with_pages(8);
    let (buffers, path) = (stable_tensors(&it), it.dir.path().join("model.safetensors"));
    let (address, file) = (buffers[3].stable_ptr(), fs::read(&path)?);
    it.store.wake(&buffers).wait()?;
    it.fill(&buffers[3], 77);
    it.store.sleep(&buffers, Sleep::File).wait()?;
    assert_eq!((it.written(), it.faults.device_bytes()), (TENSORS[3], 0));
    it.store.wake(&buffers).wait()?;
    it.assert_holds(&buffers[3], 77);
    assert_intact(&it, &buffers[..3]);
    assert!(buffers[3].stable_ptr() == address && fs::read(&path)? == file);
    Ok(())
}

#[test]
fn a_tensor_that_exceeds_the_stable_budget_is_named_when_its_file_is_opened() {
    let it = with_pages(1);
    let path = checkpoint(&it);
    let of_a_tensor = it.store.open_checkpoint_with(&path).stable().open().unwrap_err();
    let of_a_range = it.store.lend_file_stable(&path, [0..1, 1..PAGE as u64 + 2]).unwrap_err();
    for (error, name) in [(of_a_tensor, "\"t0\""), (of_a_range, "1..2097154 of")] {
        assert!(matches!(error, Error::TooLarge { setting: "stable_budget", .. }), "{error}");
        assert!(error.to_string().contains(name), "{error}");
    }
}
