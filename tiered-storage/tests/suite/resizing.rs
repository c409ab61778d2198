//! A device budget that changes while the store runs.

use device_backend::testing::{Ability, Call, Faults, Gate, pattern};
use tiered_storage::{Buffer, Device, DeviceError, Error, Store, Tier};

use crate::fixture::{Fixture, HEAD_START, MIB, Outcome, eventually};

fn resize(it: &Fixture, bytes: usize) -> tiered_storage::Result<()> {
    it.store.set_device_budget(bytes as u64).wait()
}

fn fill(it: &Fixture, count: u64) -> Vec<Buffer> {
    (0..count).map(|seed| it.filled(MIB, seed)).collect()
}

fn check(it: &Fixture, buffers: &[Buffer]) {
    (0..).zip(buffers).for_each(|(seed, buffer)| it.assert_holds(buffer, seed));
}

/// Where the budget is one allocation, every change evicts all. One test covers that.
pub(crate) fn is_in_pieces(it: &Fixture) -> bool {
    let is_in_pieces = it.device.joins_pieces();
    if !is_in_pieces {
        eprintln!("skipped: {} has its budget in one piece", it.device.description());
    }
    is_in_pieces
}

#[test]
fn a_budget_rises_from_none_and_falls_back_and_the_driver_sees_both() -> Outcome {
    let it = Fixture::new(0, 4 * MIB);
    resize(&it, 12 * MIB)?;
    let buffers = fill(&it, 12);
    assert_eq!((it.faults.device_bytes(), it.written()), (12 * MIB, 0));
    for budget in [4 * MIB, 16 * MIB, 0, 2 * MIB] {
        resize(&it, budget)?;
        let stats = it.store.stats();
        assert_eq!([stats.budget(Tier::Device), stats.reserved()], [budget as u64; 2]);
        assert!(it.faults.device_bytes() == budget && it.used()[0] <= budget);
        if budget > 0 {
            check(&it, &buffers);
        }
    }
    Ok(())
}

#[test]
fn only_what_lies_beyond_the_budget_moves() -> Outcome {
    let it = Fixture::new(8 * MIB, 8 * MIB);
    if is_in_pieces(&it) {
        let _buffers = fill(&it, 8);
        resize(&it, 16 * MIB)?;
        resize(&it, 8 * MIB)?;
        assert_eq!(it.written(), 0);
        resize(&it, 6 * MIB)?;
        assert_eq!(it.written(), 2 * MIB);
    }
    Ok(())
}

#[test]
fn a_lease_keeps_only_its_own_piece_and_only_until_it_is_dropped() -> Outcome {
    let it = Fixture::new(12 * MIB, 12 * MIB);
    if !is_in_pieces(&it) {
        return Ok(());
    }
    let buffers = fill(&it, 12);
    let lease = buffers[11].read(&it.stream)?;
    resize(&it, 2 * MIB)?;
    assert_eq!((it.faults.device_bytes(), it.used()[0]), (4 * MIB, 3 * MIB));
    check(&it, &buffers);
    let mut bytes = vec![0; MIB];
    it.stream.read(&lease, &mut bytes)?;
    assert!(bytes == pattern(MIB, 11));
    drop(lease);
    eventually("the last piece goes back", || it.faults.device_bytes() == 2 * MIB);
    check(&it, &buffers);
    Ok(())
}

#[test]
fn a_dropped_lease_keeps_its_piece_until_its_stream_has_passed() -> Outcome {
    for first in [Tier::Device, Tier::Host] {
        let it = Fixture::new(4 * MIB, 8 * MIB);
        let buffer = it.filled_in(first, 4 * MIB, 1);
        let gate = Gate::hold(&it.stream)?;
        drop(buffer.read(&it.stream)?);
        let falling = it.store.set_device_budget(0);
        assert!(!falling.wait_timeout(HEAD_START));
        assert_eq!(it.store.stats().reserved(), 4 * MIB as u64);
        gate.open();
        falling.wait()?;
        assert_eq!(it.store.stats().reserved(), 0);
        resize(&it, 4 * MIB)?;
        it.assert_holds(&buffer, 1);
    }
    Ok(())
}

#[test]
fn a_rise_that_the_driver_refuses_changes_nothing() -> Outcome {
    let it = Fixture::new(4 * MIB, 4 * MIB);
    let buffers = fill(&it, 4);
    let refused = |bytes| {
        let error = resize(&it, bytes).unwrap_err();
        assert!(matches!(error, Error::Device(DeviceError::OutOfMemory { .. })), "{error}");
        assert_eq!(it.store.stats().budget(Tier::Device), 4 * MIB as u64);
        assert_eq!(it.faults.device_bytes(), 4 * MIB);
    };
    refused(usize::MAX / 4);
    if is_in_pieces(&it) {
        it.faults.fail_nth(Call::Map, 2);
        refused(16 * MIB);
    }
    check(&it, &buffers);
    Ok(())
}

#[test]
fn a_buffer_with_no_other_place_keeps_its_memory_and_the_error_says_so() -> Outcome {
    let it = Fixture::build(4 * MIB, 0, |builder, _| builder);
    if is_in_pieces(&it) {
        let mut buffers = fill(&it, 4);
        assert!(matches!(resize(&it, 2 * MIB), Err(Error::NoSpillDir { .. })));
        check(&it, &buffers);
        buffers.truncate(2);
        eventually("their piece goes back", || it.faults.device_bytes() == 2 * MIB);
    }
    Ok(())
}

#[test]
fn a_request_that_waits_for_room_gets_what_is_added() -> Outcome {
    let it = Fixture::new(2 * MIB, 4 * MIB);
    if is_in_pieces(&it) {
        let buffers = fill(&it, 3);
        let _held = it.store.acquire(&buffers[..2], &it.stream).wait()?;
        let waiting = it.store.acquire(&buffers[2..], &it.stream);
        resize(&it, 4 * MIB)?;
        waiting.wait()?;
    }
    Ok(())
}

#[test]
fn without_virtual_memory_the_budget_is_replaced_as_a_whole() -> Outcome {
    let (device, faults) = Faults::wrap(&Device::auto()?);
    faults.hide(Ability::VirtualMemory);
    let store = Store::builder(&device).device_budget(4 << 20).host_budget(4 << 20).build()?;
    let (stream, buffer) = (device.stream()?, store.buffer(MIB)?);
    stream.write(&mut buffer.write(&stream)?, &pattern(MIB, 1))?;
    for budget in [8 * MIB, 2 * MIB] {
        store.set_device_budget(budget as u64).wait()?;
        assert_eq!(faults.device_bytes(), budget);
    }
    let lease = buffer.read(&stream)?;
    let error = store.set_device_budget(8 << 20).wait().unwrap_err();
    assert!(error.to_string().contains("virtual memory"), "{error}");
    assert_eq!(store.stats().budget(Tier::Device), 2 << 20);
    let mut bytes = vec![0; MIB];
    stream.read(&lease, &mut bytes)?;
    assert!(bytes == pattern(MIB, 1));
    Ok(())
}

#[test]
fn the_last_of_overlapping_changes_wins_without_virtual_memory() -> Outcome {
    let (device, faults) = Faults::wrap(&Device::auto()?);
    faults.hide(Ability::VirtualMemory);
    let store = Store::builder(&device).device_budget(4 << 20).host_budget(4 << 20).build()?;
    let (stream, buffer) = (device.stream()?, store.buffer(MIB)?);
    for last in [4 << 20, 0] {
        let lease = buffer.write(&stream)?;
        let gate = Gate::hold(&stream)?;
        drop(lease);
        let changes = [8 << 20, 2 << 20, last].map(|it| store.set_device_budget(it));
        assert!(!changes[0].wait_timeout(HEAD_START));
        gate.open();
        changes.into_iter().try_for_each(|it| it.wait())?;
        assert_eq!([store.stats().budget(Tier::Device), faults.device_bytes() as u64], [last; 2]);
    }
    Ok(())
}

#[test]
fn readers_get_the_right_bytes_while_the_budget_swings() {
    let it = Fixture::new(8 * MIB, 16 * MIB);
    if !is_in_pieces(&it) {
        return;
    }
    let buffers: Vec<_> = (0..24).map(|seed| it.filled(300_000, seed)).collect();
    let _plan = it.store.schedule(&buffers).unwrap();
    std::thread::scope(|scope| {
        let readers = [(); 2].map(|()| scope.spawn(|| (0..2).for_each(|_| check(&it, &buffers))));
        let mut random = fastrand::Rng::with_seed(1);
        while !readers.iter().all(|it| it.is_finished()) {
            resize(&it, random.usize(MIB..8 * MIB)).unwrap();
        }
    });
}
