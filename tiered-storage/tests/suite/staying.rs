//! Buffers that stay on the device: the room that they leave, and what becomes of a write to them.

use std::{
    fs,
    sync::{Arc, Mutex},
};

use device_backend::{
    Address,
    testing::{Gate, pattern},
};
use safetensors::{Dtype, tensor::TensorView};
use tiered_storage::{Buffer, ElasticBudget, IndexType, Kept, RowCache, Tier, make_room};

use crate::{
    fixture::{Fixture, HEAD_START, MIB, Outcome},
    resizing::is_in_pieces,
};

const K: usize = 64 << 10;

fn in_tier(it: &Fixture, tier: Tier, count: u64, len: usize) -> Vec<Buffer> {
    (0..count).map(|seed| it.filled_in(tier, len, seed)).collect()
}

fn keep_all(it: &Fixture, buffers: &[Buffer]) -> Vec<Kept> {
    it.store.keep(buffers, 0, &it.stream).unwrap().into_iter().map(Option::unwrap).collect()
}

/// What a kernel would read at its address.
fn bytes_of(it: &Fixture, kept: &Kept) -> Vec<u8> {
    let mut bytes = vec![0; kept.buffer().len()];
    let (to, from) = (Address::Host(bytes.as_mut_ptr()), Address::Device(kept.ptr()));
    // SAFETY: both outlive the wait.
    unsafe { it.stream.copy_raw(to, from, bytes.len()) }.unwrap();
    it.stream.synchronize().unwrap();
    bytes
}

/// Changes its last byte as a kernel would, and gives all that it then holds.
fn write_to(it: &Fixture, kept: &Kept) -> Vec<u8> {
    let mut bytes = bytes_of(it, kept);
    let last = bytes.len() - 1;
    bytes[last] ^= 1;
    // SAFETY: the byte is the buffer's, which is kept on this stream.
    unsafe { it.stream.fill_raw(kept.ptr().add(last), bytes[last], 1) }.unwrap();
    bytes
}

/// Leases so many bytes in one piece, which evicts whatever is in the way.
fn lease_room(it: &Fixture, len: usize) {
    drop(it.store.buffer(len).unwrap().write(&it.stream).unwrap());
}

/// Checks that those which are kept hold their patterns, also after a lease of the window.
#[track_caller]
fn count_beside(it: &Fixture, kept: &[Option<Kept>], window: usize) -> usize {
    assert!(it.store.longest_lease() >= window as u64, "{}", it.store.longest_lease());
    lease_room(it, window);
    for (kept, seed) in kept.iter().zip(0..).filter_map(|(it, seed)| Some((it.as_ref()?, seed))) {
        assert!(bytes_of(it, kept) == pattern(kept.buffer().len(), seed), "buffer {seed}");
    }
    kept.iter().flatten().count()
}

#[test]
fn as_many_stay_as_fit_beside_a_window_in_one_piece() -> Outcome {
    let it = Fixture::new(16 * K, 4 * MIB);
    let buffers = in_tier(&it, Tier::Host, 20, K);
    let kept = it.store.keep(&buffers, 4 * K as u64, &it.stream)?;
    assert_eq!(count_beside(&it, &kept, 4 * K), 12);
    (0..).zip(&buffers).for_each(|(seed, buffer)| it.assert_holds(buffer, seed));
    Ok(())
}

#[test]
fn the_window_is_in_one_piece_though_the_buffers_lay_scattered() -> Outcome {
    let it = Fixture::new(16 * K, 4 * MIB);
    let pairs = (0..8).map(|seed| (it.filled(K, seed), it.filled(K, 99)));
    let (buffers, _others): (Vec<_>, Vec<_>) = pairs.unzip();
    let kept = it.store.keep(&buffers, 6 * K as u64, &it.stream)?;
    assert_eq!(count_beside(&it, &kept, 6 * K), 8);
    Ok(())
}

#[test]
fn buffers_that_leave_a_window_where_they_lie_are_not_moved() -> Outcome {
    let it = Fixture::new(16 * K, 4 * MIB);
    let buffers: Vec<_> = (0..12).map(|seed| it.filled(K, seed)).collect();
    let kept = it.store.keep(&buffers, 4 * K as u64, &it.stream)?;
    assert_eq!((count_beside(&it, &kept, 4 * K), it.written()), (12, 0));
    Ok(())
}

#[test]
fn the_window_widens_for_a_buffer_that_gets_no_place() -> Outcome {
    let it = Fixture::new(16 * K, 4 * MIB);
    let buffers = in_tier(&it, Tier::Host, 6, 3 * K);
    let kept = it.store.keep(&buffers, K as u64, &it.stream)?;
    assert_eq!(count_beside(&it, &kept, 6 * K), 3);
    Ok(())
}

#[test]
fn the_longest_lease_lies_between_leases_and_pins_and_ignores_those_that_were_dropped() -> Outcome {
    let it = Fixture::new(16 * K, 4 * MIB);
    let longest = || usize::try_from(it.store.longest_lease()).unwrap();
    let mut buffers: Vec<_> = (0..16).map(|seed| it.filled(K, seed)).collect();
    buffers.sort_by_cached_key(|buffer| buffer.read(&it.stream).unwrap().ptr().addr());
    assert_eq!(longest(), 16 * K);
    let lease = buffers[3].read(&it.stream)?;
    assert_eq!(longest(), 12 * K);
    let pin = buffers[11].pin(Tier::Device);
    assert_eq!(longest(), 7 * K);
    lease_room(&it, 7 * K);

    let gate = Gate::hold(&it.stream)?;
    drop(lease);
    assert_eq!(longest(), 11 * K, "the stream hasn't passed the lease, but will by itself");
    gate.open();
    drop(pin);
    assert_eq!(longest(), 16 * K);
    Ok(())
}

#[test]
fn the_longest_lease_ends_with_a_budget_that_has_fallen_under_a_kept_buffer() -> Outcome {
    let it = Fixture::new(16 * K, 4 * MIB);
    if !is_in_pieces(&it) {
        return Ok(());
    }
    let mut kept = keep_all(&it, &in_tier(&it, Tier::Host, 4, 4 * K));
    kept.sort_by_key(|it| it.ptr().addr());
    let last = kept.pop().unwrap();
    drop(kept);
    it.store.set_device_budget(8 * K as u64).wait()?;
    assert_eq!(it.store.longest_lease(), 8 * K as u64);

    let (buffer, bytes) = (last.buffer().clone(), write_to(&it, &last));
    assert!(last.end()?);
    lease_room(&it, 8 * K);
    assert!(it.contents(&buffer) == bytes, "a write beyond the budget was lost");
    Ok(())
}

#[test]
fn a_write_survives_the_end_and_an_eviction() -> Outcome {
    let it = Fixture::new(4 * K, 4 * MIB);
    let (path, bytes) = (it.dir.path().join("model.safetensors"), pattern(K, 0));
    let file = safetensors::serialize([("a", TensorView::new(Dtype::U8, vec![K], &bytes)?)], None)?;
    fs::write(&path, &file)?;
    let of_checkpoint = it.store.open_checkpoint(&path)?["a"].buffer().clone();
    let own = [Tier::Device, Tier::Host, Tier::File].map(|tier| it.filled_in(tier, K, 0));
    for buffer in own.into_iter().chain([of_checkpoint]) {
        let kept = keep_all(&it, std::slice::from_ref(&buffer)).remove(0);
        let written = write_to(&it, &kept);
        assert!(kept.end()?, "{buffer:?}");
        lease_room(&it, 4 * K);
        assert!(!buffer.state().is_in(Tier::Device));
        assert!(it.contents(&buffer) == written, "{buffer:?}");
    }
    assert!(fs::read(&path)? == file, "the checkpoint was changed");
    Ok(())
}

#[test]
fn a_write_survives_a_move_that_was_waiting_for_the_end() -> Outcome {
    for tier in [Tier::Host, Tier::File] {
        let it = Fixture::new(4 * K, 4 * MIB);
        let buffers = in_tier(&it, tier, 1, K);
        let kept = keep_all(&it, &buffers).remove(0);
        let (written, moved) = (write_to(&it, &kept), buffers[0].move_to(tier));
        assert!(kept.end()?);
        moved.wait()?;
        assert!(it.contents(&buffers[0]) == written, "the stale copy in the {tier} tier was kept");
    }
    Ok(())
}

#[test]
fn a_buffer_that_was_not_written_leaves_without_a_move() -> Outcome {
    for tier in [Tier::Host, Tier::File] {
        let it = Fixture::new(4 * K, 4 * MIB);
        let (buffers, before) = (in_tier(&it, tier, 1, K), it.written());
        assert!(!keep_all(&it, &buffers).remove(0).end()?);
        lease_room(&it, 4 * K);
        let state = buffers[0].state();
        assert!(state.is_in(tier) && !state.is_in(Tier::Device), "{state:?}");
        assert_eq!(it.written(), before);
        it.assert_holds(&buffers[0], 0);
    }
    Ok(())
}

#[test]
fn an_elastic_budget_frees_kept_memory_only_if_it_is_let_go() -> Outcome {
    for lets_go in [false, true] {
        let it = Fixture::new(0, 64 * MIB);
        it.faults.limit_memory(32 * MIB);
        if !is_in_pieces(&it) {
            return Ok(());
        }
        let budget = ElasticBudget::new(&it.store, 4 * MIB as u64);
        budget.set_range(2 * MIB as u64..=16 * MIB as u64)?;
        let buffers = in_tier(&it, Tier::Host, 8, 2 * MIB);
        let kept = Arc::new(Mutex::new(keep_all(&it, &buffers)));
        let written = write_to(&it, &kept.lock().unwrap()[7]);
        if lets_go {
            let kept = kept.clone();
            let end = |it: Kept| _ = it.end().unwrap();
            budget.before_change(move || kept.lock().unwrap().drain(..).for_each(end));
        }
        budget.set_range(2 * MIB as u64..=20 * MIB as u64)?;
        assert_eq!(kept.lock().unwrap().len(), 8, "a rise moves nothing");

        make_room(&it.device, 24 * MIB as u64);
        assert_eq!(it.device.alloc(24 * MIB).is_ok(), lets_go);
        if lets_go {
            assert!(it.contents(&buffers[7]) == written);
            it.assert_holds(&buffers[0], 0);
        }
    }
    Ok(())
}

#[test]
fn a_row_cache_has_ended_once_its_work_has_and_its_room_can_be_leased() -> Outcome {
    let it = Fixture::new(16 * K, 4 * MIB);
    let table = it.holding(Tier::Host, &pattern(32 * K, 1));
    let cache = it.store.row_cache(&table, K, 4)?;
    assert!(it.store.longest_lease() <= 16 * K as u64 - RowCache::room(32, K, 4)?);
    let (ended, mut indices) = (cache.ended(), it.device.alloc(4)?);
    it.stream.write(&mut indices, &5i32.to_ne_bytes())?;
    cache.gather(indices, IndexType::I32, it.device.alloc(K)?, &it.stream).wait()?;

    let gate = Gate::hold(&it.stream)?;
    drop(cache.replay(&it.stream)?);
    drop(cache);
    assert!(!ended.wait_timeout(HEAD_START), "the stream hasn't passed the replay");
    gate.open();
    ended.wait()?;
    assert_eq!(it.store.longest_lease(), 16 * K as u64);
    it.fill(&it.store.buffer(16 * K)?, 2);
    Ok(table.discard().wait()?)
}

#[test]
fn a_buffer_that_comes_from_disk_to_stay_takes_no_host_memory() {
    let it = Fixture::new(4 * K, 4 * MIB);
    let buffers = in_tier(&it, Tier::File, 4, K);
    let kept = keep_all(&it, &buffers);
    assert_eq!((bytes_of(&it, &kept[3]), it.used()[1]), (pattern(K, 3), 0));
}
