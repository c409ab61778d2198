use std::{thread, time::Duration};

use device_backend::testing::{Gate, pattern, with_memory_limit};
use tiered_storage::{
    Error,
    Tier::{Device, File, Host},
};

use crate::fixture::{Fixture, HEAD_START, MIB, Outcome, eventually};

#[test]
fn mixed_sizes_many_times_the_budgets_stay_within_them() {
    let it = Fixture::new(4 * MIB, 3 * MIB);
    let mut random = fastrand::Rng::with_seed(1);
    let buffers: Vec<_> = (0..60).map(|n| it.filled(random.usize(1..MIB + MIB / 2), n)).collect();
    for _ in 0..200 {
        let n = random.usize(..buffers.len());
        it.assert_holds(&buffers[n], n as u64);
    }
    let stats = it.store.stats();
    assert!(stats.peak(Device) <= 4 << 20 && stats.peak(Host) <= 3 << 20);
    assert!(stats.peak(File) > 20 << 20 && stats.moved(Host, Device) > 0);
    drop(buffers);
    eventually("every budget is back at zero", || it.used() == [0; 3]);
}

#[test]
fn a_buffer_larger_than_the_budget_is_an_error_with_both_numbers() -> Outcome {
    let it = Fixture::new(MIB, 4 * MIB);
    let buffer = it.store.buffer(3_000_000)?;
    buffer.write_host()?.fill(1);
    let error = buffer.read(&it.stream).unwrap_err();
    assert!(matches!(error, Error::TooLarge { asked: 3_000_000, budget: 1_048_576, .. }));
    let text = error.to_string();
    assert!(["3000000", "1048576", "device_budget"].iter().all(|it| text.contains(it)), "{text}");

    let halves = [it.filled_in(Host, 600_000, 1), it.filled(600_000, 2)];
    let error = it.store.acquire(&halves, &it.stream).wait().unwrap_err();
    assert!(matches!(error, Error::TooLarge { asked: 1_200_000, .. }));
    Ok(())
}

#[test]
fn evicting_unmodified_data_writes_nothing() {
    let it = Fixture::new(2 * MIB, MIB);
    let buffers: Vec<_> = (0..6).map(|n| it.filled_in(File, MIB, n)).collect();
    let before = it.written();
    for (n, buffer) in (0..6).zip(&buffers).cycle().take(18) {
        it.assert_holds(buffer, n);
    }
    assert!(it.store.stats().evictions() >= 10);
    assert_eq!(it.written(), before);
}

#[test]
fn only_what_makes_the_hole_is_evicted() -> Outcome {
    let it = Fixture::new(8 * MIB, 8 * MIB);
    let buffers: Vec<_> = (0..8).map(|n| it.filled(MIB, n)).collect();
    // Neighbours end up far apart in the order of eviction.
    [0, 2, 4, 6, 1, 3, 5, 7].into_iter().for_each(|n| it.assert_holds(&buffers[n], n as u64));
    drop(it.store.buffer(2 * MIB)?.write(&it.stream)?);
    assert_eq!(it.store.stats().evictions(), 2);
    Ok(())
}

#[test]
fn with_every_device_block_leased_a_request_waits_and_then_names_the_holders() -> Outcome {
    for timeout in [Duration::ZERO, HEAD_START, Duration::MAX] {
        let it = Fixture::with(2 * MIB, MIB, |it| it.lease_timeout(timeout));
        let (wanted, held) = (it.filled_in(File, MIB, 0), [it.filled(MIB, 1), it.filled(MIB, 2)]);
        let leases = it.store.acquire(&held, &it.stream).wait()?;
        let request = wanted.read_async(&it.stream);
        if timeout == Duration::MAX {
            assert!(!request.wait_timeout(HEAD_START));
            drop(leases);
            request.wait()?;
            continue;
        }
        assert!(request.is_done() || !timeout.is_zero());
        let error = request.wait().unwrap_err();
        assert!(matches!(error, Error::NoRoom { held: 2_097_152, asked: 1_048_576, .. }));
        assert!(held.iter().all(|it| error.to_string().contains(&it.id().to_string())), "{error}");
    }
    Ok(())
}

#[test]
fn with_every_host_block_leased_loads_and_evictions_still_complete() -> Outcome {
    let it = Fixture::new(MIB, MIB);
    let (on_disk, on_host) = (it.filled_in(File, MIB, 1), it.filled_in(Host, MIB, 2));
    let (_lease, modified) = (on_host.read_host()?, it.filled(MIB, 3));
    it.assert_holds(&on_disk, 1);
    it.assert_holds(&modified, 3);
    Ok(())
}

#[test]
fn with_nowhere_to_spill_clean_copies_go_first_and_nothing_is_lost() -> Outcome {
    let it = Fixture::build(2 * MIB, MIB, |builder, _| builder);
    let (clean, modified) = (it.filled_in(Host, MIB, 1), it.filled(MIB, 2));
    it.assert_holds(&clean, 1);
    let third = it.filled(MIB, 3);
    assert!(matches!(it.store.buffer(MIB)?.write(&it.stream), Err(Error::NoSpillDir { .. })));
    assert!(matches!(third.move_to(File).wait(), Err(Error::NoSpillDir { .. })));
    drop(third);
    it.assert_holds(&modified, 2);
    it.assert_holds(&clean, 1);
    Ok(())
}

#[test]
fn a_stalled_stream_holds_up_nobody_while_other_victims_exist() -> Outcome {
    let it = Fixture::new(2 * MIB, 4 * MIB);
    let [wanted, stalled, idle] = [0, 1, 2].map(|n| it.filled_in(Host, MIB, n));
    let slow = it.device.stream()?;
    let gate = Gate::hold(&slow)?;
    drop(stalled.read(&slow)?);
    it.assert_holds(&idle, 2);
    let lease = wanted.read_async(&it.stream);
    assert!(lease.wait_timeout(Duration::from_secs(20)));
    gate.open();
    Ok(())
}

#[test]
fn a_set_that_fits_is_placed_though_its_own_buffers_split_the_room() -> Outcome {
    let it = Fixture::new(3 * MIB, 0);
    let large = it.filled_in(File, 2 * MIB, 0);
    let [_left, middle, _right] = [1, 2, 3].map(|n| it.filled(MIB, n));
    drop(it.store.acquire([&middle, &large], &it.stream).wait()?);
    it.assert_holds(&middle, 2);
    it.assert_holds(&large, 0);
    Ok(())
}

#[test]
fn threads_that_lease_overlapping_sets_never_deadlock() {
    // A timeout would hide a deadlock, so there is none.
    let it = Fixture::with(300_000, 200_000, |it| it.lease_timeout(Duration::MAX));
    let buffers: Vec<_> = (0..8).map(|n| it.filled(20_000 + 9000 * n, n as u64)).collect();
    thread::scope(|scope| {
        for seed in 0..4 {
            let (it, buffers) = (&it, &buffers);
            scope.spawn(move || {
                let (mut random, stream) =
                    (fastrand::Rng::with_seed(seed), it.device.stream().unwrap());
                for _ in 0..150 {
                    let mut set: Vec<_> = buffers.iter().collect();
                    random.shuffle(&mut set);
                    set.truncate(random.usize(1..=4));
                    match random.bool() {
                        true => granted(it.store.acquire(set, &stream)),
                        false => granted(it.store.acquire_mut(set, &stream)),
                    }
                }
            });
        }
    });
    for (n, buffer) in (0..).zip(&buffers) {
        assert!(*buffer.read_host().unwrap() == pattern(buffer.len(), n));
    }
}

#[test]
#[ignore = "slow: pins more than 2 GiB"]
fn a_buffer_just_over_a_power_of_two_costs_its_own_size() -> Outcome {
    const LEN: usize = 2130 * MIB + 1;
    let resident = || {
        let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
        // SAFETY: `sysconf` has no precondition.
        let page = usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap();
        pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * page
    };
    if device_backend::testing::in_own_process(|_| {}) {
        let (_driver, before) = (Fixture::new(0, 0), resident());
        let it = Fixture::new(0, LEN);
        let buffer = it.store.buffer(LEN)?;
        buffer.write_host()?.fill(1);
        assert_eq!(it.used()[1], LEN.next_multiple_of(512));
        assert!((LEN..LEN + 64 * MIB).contains(&(resident() - before)));
    }
    Ok(())
}

fn granted<T>(leases: tiered_storage::Pending<T>) {
    assert!(leases.wait_timeout(Duration::from_secs(60)), "deadlock");
    leases.wait().unwrap();
}

#[test]
fn memory_past_the_cgroups_limit_is_refused_when_it_is_needed() -> Outcome {
    if !with_memory_limit(256 * MIB) {
        return Ok(());
    }
    let builder = || tiered_storage::Store::builder(&tiered_storage::Device::host());
    let is_refused =
        |error: tiered_storage::Error| error.to_string().contains("out of host memory");
    for [on_device, reserved] in [[0, 300 << 20], [150 << 20, 150 << 20]] {
        let builder =
            builder().device_budget(on_device).host_budget(1 << 40).host_reserved(reserved);
        assert!(is_refused(builder.build().unwrap_err()));
    }

    let store = builder()
        .host_budget(1 << 40)
        .ring_size(0)
        .coding(tiered_storage::Coding::Never)
        .build()?;
    let buffers = (0..10).map(|_| store.buffer(40 * MIB)).collect::<Result<Vec<_>, _>>()?;
    let error = buffers.iter().try_for_each(|it| it.write_host().map(|mut it| it[0] = 7));
    assert!(is_refused(error.unwrap_err()));
    assert_eq!(buffers[0].read_host()?[0], 7);
    Ok(())
}
