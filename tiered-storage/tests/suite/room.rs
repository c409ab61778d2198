//! A store serves what it has room for, with the right bytes, however that room is cut up.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use device_backend::testing::pattern;
use tiered_storage::{
    Buffer, DType,
    Tier::{Device, File, Host},
};

use crate::fixture::{Fixture, MIB, Outcome, eventually};

/// Fills the host with buffers of `len`, and keeps every other one.
fn half_empty(it: &Fixture, len: usize, count: u64) -> Vec<(u64, Buffer)> {
    let all: Vec<_> = (0..count).map(|seed| (seed, it.filled_in(Host, len, seed))).collect();
    all.into_iter().step_by(2).collect()
}

#[test]
fn a_copy_in_pieces_takes_every_route() -> Outcome {
    for hole in [512, 64 << 10] {
        let it = Fixture::new(4 * MIB, 256 * hole);
        let (_kept, len) = (half_empty(&it, hole, 256), 40 * hole + 77);
        let buffer = it.filled_in(Host, len, 1000);
        it.assert_holds(&buffer, 1000);
        buffer.move_to(Host).wait()?;

        let spans = it.store.scatter([&buffer], vec![it.pieces(&vec![0; len], 3000)], &it.stream);
        assert!(it.joined(&spans.wait()?[0]) == pattern(len, 1000));
        let path = it.dir.path().join("saved.safetensors");
        it.store.save(&path).tensor("it", DType::U8, [len], &buffer).write().wait()?;
        it.assert_holds(it.store.open_checkpoint(&path)?["it"].buffer(), 1000);

        it.store
            .gather([&buffer], vec![it.pieces(&pattern(len, 1001), 3000)], &it.stream)
            .wait()?;
        buffer.move_to(File).wait()?;
        it.assert_holds(&buffer, 1001);
        assert!(buffer.state().is_in(Host), "the load has left a copy in the holes");
        assert_eq!(it.moved(Host, Host), 0, "no route has joined the pieces");
        assert!(*buffer.read_host()? == pattern(len, 1001));
    }
    Ok(())
}

#[test]
fn a_half_empty_host_with_no_disk_leases_a_buffer_of_half_its_size() -> Outcome {
    let it = Fixture::build(4096, 256 * 4096, |builder, _| builder);
    let kept = half_empty(&it, 4096, 256);
    let large = it.store.buffer(128 * 4096)?;
    large.write_host()?.copy_from_slice(&pattern(large.len(), 1000));
    for (seed, buffer) in kept.iter().chain([&(1000, large)]) {
        assert!(*buffer.read_host()? == pattern(buffer.len(), *seed));
    }
    Ok(())
}

#[test]
fn with_the_disk_full_every_buffer_is_still_read_on_the_host() -> Outcome {
    let it = Fixture::build(2 * MIB, 2 * MIB, |builder, dir| {
        builder.spill_dir_with_quota(dir.path(), 4 * MIB as u64)
    });
    let tiers = [File, File, File, File, Host, Host];
    let buffers: Vec<_> =
        (0..).zip(tiers).map(|(seed, tier)| it.filled_in(tier, MIB, seed)).collect();
    for (seed, buffer) in (0..).zip(&buffers).cycle().take(12) {
        assert!(*buffer.read_host()? == pattern(MIB, seed));
    }
    Ok(())
}

#[test]
fn a_writer_and_a_large_load_get_their_turn_among_short_readers() -> Outcome {
    let it = Fixture::new(4 * MIB, 16 * MIB);
    let (small, large) = (it.filled_in(Host, MIB, 1), it.filled_in(Host, 4 * MIB, 2));
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        for pause in 7..13 {
            let (small, is_done, stream) = (&small, &is_done, it.device.stream().unwrap());
            scope.spawn(move || {
                while !is_done.load(Relaxed) {
                    let _lease = small.read(&stream).unwrap();
                    thread::sleep(Duration::from_millis(pause));
                }
            });
        }
        eventually("the readers overlap", || it.store.stats().hits() > 12);
        let outcome = small.write(&it.stream).map(drop).and(large.read(&it.stream).map(drop));
        is_done.store(true, Relaxed);
        outcome
    })?;
    Ok(())
}

#[test]
fn the_host_pins_what_is_used_and_gives_the_rest_back() -> Outcome {
    let it = Fixture::new(8 * MIB, 1 << 40);
    assert_eq!(it.store.stats().pinned(), 0);
    let mut buffers: Vec<_> = (0..3).map(|seed| it.filled_in(Host, 8 * MIB, seed)).collect();
    buffers.truncate(1);
    assert_eq!(it.store.stats().pinned(), 24 << 20);
    it.store.trim().wait()?;
    assert_eq!(it.store.stats().pinned(), 8 << 20);
    it.assert_holds(&buffers[0], 0);
    Ok(())
}

#[test]
fn a_page_that_is_scattered_again_rises_to_the_host_and_a_scan_does_not_flush_it() -> Outcome {
    const PAGE: usize = 16 << 10;
    let it = Fixture::new(PAGE, 8 * PAGE);
    let pages: Vec<_> = (0..41).map(|seed| it.filled_in(File, PAGE, seed)).collect();
    let scatter = |seed: usize| {
        let spans = vec![it.pieces(&[0; PAGE], 4096)];
        let spans = it.store.scatter([&pages[seed]], spans, &it.stream).wait().unwrap();
        assert!(it.joined(&spans[0]) == pattern(PAGE, seed as u64));
    };
    for cold in (1..41).cycle().take(120) {
        scatter(0);
        scatter(cold);
    }
    assert_eq!(pages[0].state().tier(), Some(Host));
    assert!(it.moved(File, Host) <= 9 * PAGE && it.moved(Host, Device) >= 118 * PAGE);
    Ok(())
}

#[test]
fn the_members_of_a_set_go_into_safe_copies() -> Outcome {
    let it = Fixture::new(MIB, MIB);
    let buffers = [it.store.buffer(1000)?, it.store.buffer(3000)?];
    let mut set = it.store.acquire_mut(&buffers, &it.stream).wait()?;
    it.stream.write(&mut set.get_mut(0).unwrap(), &pattern(1000, 0))?;
    let mut second = set.into_leases().pop().unwrap();
    it.assert_holds(&buffers[0], 0);
    it.stream.write(&mut second, &pattern(3000, 1))?;
    drop(second);

    let (set, mut bytes) = (it.store.acquire(&buffers, &it.stream).wait()?, vec![0; 3000]);
    it.stream.read(&set.get(1).unwrap(), &mut bytes)?;
    assert!(bytes == pattern(3000, 1) && set.get(2).is_none());
    Ok(())
}
