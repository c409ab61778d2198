//! Letting go of things in mid-move. Canaries take the memory over, and must stay whole.

use std::{mem, time::Duration};

use device_backend::testing::pattern;
use tiered_storage::{
    Buffer, Pending,
    Tier::{self, Device, File, Host},
};

use crate::fixture::{Fixture, HEAD_START, MIB, Outcome, TIERS, eventually};

const LEN: usize = 3 * MIB;

fn routes() -> impl Iterator<Item = (Tier, Tier)> {
    TIERS.into_iter().flat_map(|from| TIERS.map(|to| (from, to))).filter(|(from, to)| from != to)
}

/// Starts a move whose copies are slow, while later ones are quick and would overtake them.
fn start_slow_move(it: &Fixture, from: Tier, to: Tier) -> (Buffer, Pending<()>) {
    let buffer = it.filled_in(from, LEN, 1);
    it.faults.delay_copies(HEAD_START / 2);
    let moved = buffer.move_to(to);
    std::thread::sleep(Duration::from_millis(5));
    it.faults.clear();
    (buffer, moved)
}

/// Fills both budgets and some of the file, and checks it all once any stray copy has had its time.
fn check_canaries(it: &Fixture) -> Outcome {
    let on_host = it.store.buffer(LEN)?;
    let mut lease = on_host.write_host()?;
    lease.copy_from_slice(&pattern(LEN, 11));
    let (on_disk, on_device) = (it.filled_in(File, LEN, 12), it.filled(LEN, 13));
    std::thread::sleep(HEAD_START * 2);
    assert!(*lease == pattern(LEN, 11));
    it.assert_holds(&on_device, 13);
    it.assert_holds(&on_disk, 12);
    Ok(())
}

#[test]
fn a_dropped_or_forgotten_future_only_detaches() -> Outcome {
    for (from, to) in routes() {
        for let_go in [drop, mem::forget] {
            let it = Fixture::new(LEN, LEN);
            let (buffer, moved) = start_slow_move(&it, from, to);
            let_go(moved);
            check_canaries(&it)?;
            it.assert_holds(&buffer, 1);
        }
    }
    Ok(())
}

#[test]
fn a_dropped_buffer_keeps_its_memory_until_the_move_has_ended() -> Outcome {
    for (from, to) in routes() {
        let it = Fixture::new(LEN, LEN);
        drop(start_slow_move(&it, from, to));
        check_canaries(&it)?;
        eventually("every budget is back at zero", || it.used() == [0; 3]);
    }
    Ok(())
}

#[test]
fn a_dropped_store_finishes_its_moves_and_then_frees_everything() -> Outcome {
    for (from, to) in routes() {
        let it = Fixture::new(LEN, LEN);
        let (buffer, moved) = start_slow_move(&it, from, to);
        let Fixture { store, stream, device, faults, dir } = it;
        drop((buffer, store));

        let (mut on_device, mut on_host) = (device.alloc(LEN)?, device.pinned(LEN)?);
        on_host.copy_from_slice(&pattern(LEN, 11));
        stream.write(&mut on_device, &pattern(LEN, 12))?;
        moved.wait()?;
        assert!(*on_host == pattern(LEN, 11));
        assert!(*stream.download(on_device, on_host).wait()?.1 == pattern(LEN, 12));
        eventually("the device memory goes back", || faults.device_bytes() == 0);
        assert_eq!(std::fs::read_dir(dir.path())?.count(), 0);
    }
    Ok(())
}

#[test]
fn a_dropped_lease_future_leaves_no_lease() -> Outcome {
    let it = Fixture::new(LEN, LEN);
    for from in [Host, File] {
        let buffer = it.filled_in(from, LEN, 1);
        it.faults.delay_copies(Duration::from_millis(5));
        drop(buffer.write_async(&it.stream));
        drop(it.store.acquire([&buffer], &it.stream));
        it.faults.clear();
        buffer.move_to(File).wait()?;
        assert!(!buffer.state().is_leased() && !buffer.state().is_in(Device));
        it.assert_holds(&buffer, 1);
    }
    Ok(())
}
