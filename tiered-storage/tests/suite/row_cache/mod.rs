//! The row cache: the table's bytes, for no more traffic than a plain LRU's misses.

mod graphs;

use std::{sync::Arc, thread};

use device_backend::testing::{
    Ability, Call, Gate, pattern, skip,
    weights::{Float, mixture, normal},
};
use tiered_storage::{
    Buffer, Coding, DeviceError, DeviceMemory, Error, FallbackKind, Gather, IndexType, RowCache,
    Stream, Tier,
};

use crate::{
    coding::{damaged, is_damaged},
    fixture::{Fixture, HEAD_START, MIB, Outcome, eventually},
};

const UNTOUCHED: u8 = 0xa5;

/// Where the table lies, and who fetches from it.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Setup {
    Plain,
    Coded,
    OnDisk,
    CodedOnDisk,
    NoKernels,
}

use Setup::*;

struct Rig {
    it: Fixture,
    table: Buffer,
    cache: RowCache,
    bytes: Vec<u8>,
}

impl Rig {
    fn new(setup: Setup, bytes: Vec<u8>, row_len: usize, slots: usize) -> Self {
        let coding =
            if matches!(setup, Coded | CodedOnDisk) { Coding::Always } else { Coding::Never };
        let host = if matches!(setup, OnDisk | CodedOnDisk) { 0 } else { 3 * bytes.len() + MIB };
        let it = Fixture::with(3 * bytes.len() + 4 * MIB, host, |builder| builder.coding(coding));
        let table = it.holding(Tier::Device, &bytes);
        table.move_to(if host == 0 { Tier::File } else { Tier::Host }).wait().unwrap();
        if setup == NoKernels {
            it.faults.hide(Ability::Kernels);
        }
        let cache = it.store.row_cache(&table, row_len, slots).unwrap();
        assert_eq!(cache.is_capturable(), !it.took(FallbackKind::RowsOnCpu));
        if matches!(setup, Plain | Coded)
            && it.device.backend_name() == "rocm"
            && !cache.is_capturable()
        {
            skip("the device has no kernels for rows");
        } else {
            let fallbacks = it.store.stats().fallbacks().to_vec();
            assert_eq!(cache.is_capturable(), matches!(setup, Plain | Coded), "{fallbacks:?}");
        }
        Self { it, table, cache, bytes }
    }

    /// Sixteen rows of 1,000 bytes.
    fn small(setup: Setup, slots: usize) -> Self {
        Self::new(setup, pattern(16_000, 1), 1000, slots)
    }

    fn memory(&self, bytes: &[u8], stream: &Stream) -> DeviceMemory {
        let mut memory = self.it.device.alloc(bytes.len()).unwrap();
        stream.write(&mut memory, bytes).unwrap();
        memory
    }

    /// The indices and the output of a call.
    fn arguments(
        &self,
        indices: &[i64],
        index_type: IndexType,
        stream: &Stream,
    ) -> [DeviceMemory; 2] {
        let named =
            indices.iter().flat_map(|it| it.to_le_bytes().into_iter().take(index_type.size()));
        let out = vec![UNTOUCHED; indices.len() * self.cache.row_len()];
        [named.collect(), out].map(|bytes| self.memory(&bytes, stream))
    }

    fn gather_on(
        &self,
        indices: &[i64],
        index_type: IndexType,
        stream: &Stream,
    ) -> Result<(), Error> {
        let [named, out] = self.arguments(indices, index_type, stream);
        let (_, out) = self.cache.gather_skipping(named, index_type, out, stream).wait()?;
        assert_rows(&self.bytes, &out, indices, stream);
        Ok(())
    }

    fn gather(&self, indices: &[i64]) -> Result<(), Error> {
        self.gather_on(indices, IndexType::I64, &self.it.stream)
    }

    fn last(&self) -> [u64; 2] {
        [self.cache.stats().last_hits, self.cache.stats().last_misses]
    }
}

fn raw([named, out]: &[DeviceMemory; 2]) -> Gather {
    Gather::new(named.ptr(), IndexType::I64, named.len() / 8, out.ptr())
}

#[track_caller]
fn assert_rows(table: &[u8], out: &DeviceMemory, indices: &[i64], stream: &Stream) {
    let (mut found, len) = (vec![0; out.len()], out.len() / indices.len());
    stream.read(out, &mut found).unwrap();
    for (position, (found, &index)) in found.chunks(len).zip(indices).enumerate() {
        let is_right = match usize::try_from(index).ok().and_then(|it| table.chunks(len).nth(it)) {
            Some(row) => found == row,
            None => found.iter().all(|&byte| byte == if index == -1 { UNTOUCHED } else { 0 }),
        };
        assert!(
            is_right,
            "position {position} of {} isn't row {index}, of {len} bytes",
            indices.len()
        );
    }
}

/// Enters a call in a list of rows, the least recently used first, and gives its hits and misses.
fn plain_lru(order: &mut Vec<i64>, slots: usize, indices: &[i64]) -> [u64; 2] {
    let mut used = Vec::new();
    for &index in indices.iter().filter(|&&it| it >= 0) {
        used.retain(|&it| it != index);
        used.push(index);
    }
    let (hits, misses): (Vec<_>, Vec<_>) = used.iter().partition(|it| order.contains(it));
    let admitted = &misses[..misses.len().min(slots - hits.len())];
    order.retain(|it| !used.contains(it));
    order.extend(used.iter().filter(|it| hits.contains(it) || admitted.contains(it)));
    order.drain(..order.len().saturating_sub(slots));
    [hits.len() as u64, misses.len() as u64]
}

#[test]
fn bytes_hits_and_misses_are_those_of_a_plain_lru() -> Outcome {
    // The rows, their length, the slots, and the most indices of a call.
    let shapes = [(12, 65_536, 4, 6), (9, 40_003, 3, 12), (900, 200, 60, 90), (30, 4100, 0, 9)];
    for (seed, setup) in (0..).zip([Plain, Coded, OnDisk, CodedOnDisk, NoKernels]) {
        for (rows, row_len, slots, most) in shapes {
            let rig = Rig::new(setup, mixture(rows * row_len, seed), row_len, slots);
            let (mut random, mut order, mut sums) =
                (fastrand::Rng::with_seed(seed), Vec::new(), [0; 2]);
            let before = rig.it.store.stats();
            for call in 0..12 {
                let (count, rows) = (random.usize(1..=most), i64::try_from(rows)?);
                let indices = Vec::from_iter((0..count).map(|_| random.i64(-1..rows)));
                rig.gather_on(
                    &indices,
                    [IndexType::I32, IndexType::I64][call % 2],
                    &rig.it.stream,
                )?;
                let expected = plain_lru(&mut order, slots, &indices);
                assert_eq!(rig.last(), expected, "{setup:?}, rows of {row_len}, call {call}");
                sums = [0, 1].map(|at| sums[at] + expected[at]);
            }
            let (stats, plain) = (rig.cache.stats(), sums[1] * row_len as u64);
            assert_eq!((stats.calls, [stats.hits, stats.misses]), (12, sums));
            assert!(setup == Coded || stats.bytes == plain, "{setup:?}: {stats:?}");
            drop(rig.cache);
            eventually("the cache's memory is back", || rig.it.used()[0] == 0);
            let (after, up) = (rig.it.store.stats(), (Tier::Host, Tier::Device));
            assert_eq!(after.moved(up.0, up.1) - before.moved(up.0, up.1), plain);
            assert_eq!(
                after.moved_stored(up.0, up.1) - before.moved_stored(up.0, up.1),
                stats.bytes
            );
        }
    }
    Ok(())
}

#[test]
fn coded_experts_cross_the_link_in_fewer_bytes_and_the_table_can_still_be_leased() -> Outcome {
    let rig = Rig::new(Coded, normal(Float::Bf16, 6 * MIB, 1), MIB, 2);
    let before = rig.it.moved(Tier::Host, Tier::Device);
    rig.gather(&[5, 0, 3, 5])?;
    assert_eq!(rig.it.moved(Tier::Host, Tier::Device) - before, 3 * MIB);
    let bytes = rig.cache.stats().last_bytes;
    assert!(!rig.cache.is_capturable() || (2 << 20..9 << 18).contains(&bytes), "{bytes}");
    assert!(rig.it.contents(&rig.table) == rig.bytes);
    rig.gather(&[3, 1])?;
    assert_eq!(rig.last(), [1, 1]);
    Ok(())
}

#[test]
fn a_call_may_have_very_many_indices() -> Outcome {
    let rig = Rig::new(Plain, pattern(50_000 * 24, 1), 24, 5000);
    let mut random = fastrand::Rng::with_seed(1);
    for count in [30_000, 3000] {
        let indices = Vec::from_iter((0..count).map(|_| random.i64(0..50_000)));
        rig.gather(&indices)?;
        let distinct = std::collections::HashSet::<i64>::from_iter(indices).len();
        assert_eq!(rig.last().iter().sum::<u64>(), distinct as u64);
    }
    assert!(rig.last()[0] > 0);
    Ok(())
}

#[test]
fn an_index_out_of_range_gives_zeros_and_one_error() -> Outcome {
    for setup in [Plain, OnDisk] {
        let rig = Rig::small(setup, 2);
        let (cache, stream) = (&rig.cache, &rig.it.stream);
        let is =
            |bad| move |it| matches!(it, Error::NoSuchRow { index, rows: 16, .. } if index == bad);
        for bad in [16, -2, i64::MIN, 1 << 32] {
            assert!(rig.gather(&[3, bad, 99]).is_err_and(is(bad)));
            cache.check()?;

            let arguments = rig.arguments(&[bad, 7], IndexType::I64, stream);
            // SAFETY: the memory outlives the read, which waits.
            unsafe { cache.gather_raw(&raw(&arguments), stream) }?;
            assert_rows(&rig.bytes, &arguments[1], &[bad, 7], stream);
            assert!(rig.gather(&[1]).is_err_and(is(bad)));
            rig.gather(&[1])?;
        }
        let [named, out] = rig.arguments(&[-1], IndexType::I32, stream);
        let failed = cache.gather(named, IndexType::I32, out, stream).wait();
        assert!(failed.map_err(Error::from).is_err_and(is(-1)));
    }
    Ok(())
}

#[test]
fn the_error_of_a_detached_call_comes_from_check() -> Outcome {
    let rig = Rig::small(Plain, 2);
    let [named, out] = rig.arguments(&[16], IndexType::I32, &rig.it.stream);
    let gate = Gate::hold(&rig.it.stream)?;
    if rig.cache.is_capturable() {
        drop(rig.cache.gather(named, IndexType::I32, out, &rig.it.stream));
        gate.open();
        eventually("it fails", || matches!(rig.cache.check(), Err(Error::NoSuchRow { .. })));
    }
    Ok(())
}

#[test]
fn arguments_that_make_no_sense_are_refused() -> Outcome {
    let rig = Rig::small(Plain, 2);
    let (store, stream) = (&rig.it.store, &rig.it.stream);
    for row_len in [0, 999] {
        assert!(matches!(store.row_cache(&rig.table, row_len, 1), Err(Error::Invalid(_))));
    }
    assert!(matches!(store.row_cache(&store.buffer(64)?, 8, 1), Err(Error::Empty { .. })));
    assert!(RowCache::room(usize::MAX, 2, 1).is_err());
    let [named, out] = rig.arguments(&[1, 2], IndexType::I64, stream);
    let misaligned = Gather::new(named.ptr().add(4), IndexType::I64, 1, out.ptr());
    // SAFETY: it is refused.
    assert!(unsafe { rig.cache.gather_raw(&misaligned, stream) }.is_err());
    assert!(rig.cache.gather(named, IndexType::I32, out, stream).wait().is_err());
    assert_eq!(rig.cache.stats().calls, 0);
    Ok(())
}

#[test]
fn a_table_cant_change_while_a_cache_lives() -> Outcome {
    for setup in [Plain, OnDisk] {
        let Rig { it, table, cache, bytes } = Rig::small(setup, 2);
        let other = it.filled(bytes.len(), 2);
        let outcomes = [
            table.write(&it.stream).map(drop),
            table.write_from(&bytes),
            table.discard().wait(),
            other.swap(&table).wait(),
        ];
        assert!(outcomes.iter().all(|it| matches!(it, Err(Error::Cached { .. }))), "{outcomes:?}");
        assert!(it.contents(&table) == bytes);
        drop(cache);
        it.fill(&table, 3);
        it.assert_holds(&table, 3);
    }
    Ok(())
}

#[test]
fn a_write_that_waited_from_before_the_cache_is_refused_too() -> Outcome {
    let it = Fixture::new(MIB, 0);
    let table = it.filled(4096, 1);
    let reader = table.read(&it.stream)?;
    let writer = table.write_async(&it.stream);
    let _cache = it.store.row_cache(&table, 512, 2)?;
    drop(reader);
    assert!(matches!(writer.wait(), Err(Error::Cached { .. })));
    Ok(())
}

#[test]
fn a_cache_takes_its_room_and_a_resize_gives_the_slots_back() -> Outcome {
    for setup in [Plain, OnDisk] {
        let rig = Rig::small(setup, 4);
        for slots in [0, 9, 2, 99] {
            rig.gather(&[1, 2])?;
            rig.cache.resize(slots)?;
            let room = RowCache::room(16, 1000, slots)?;
            eventually("it takes its room", || rig.it.store.stats().used(Tier::Device) == room);
            assert_eq!(rig.cache.slots(), slots.min(16));
            rig.gather(&[2, 1])?;
            assert_eq!(rig.last(), [0, 2]);
        }
    }
    Ok(())
}

#[test]
fn threads_and_streams_take_turns() -> Outcome {
    for setup in [Coded, OnDisk] {
        let rig = Rig::new(setup, mixture(10 * 30_000, 1), 30_000, 3);
        thread::scope(|scope| {
            for seed in 0..3 {
                let (rig, mut random) = (&rig, fastrand::Rng::with_seed(seed));
                scope.spawn(move || {
                    let stream = rig.it.device.stream().unwrap();
                    for _ in 0..10 {
                        let indices = [(); 3].map(|()| random.i64(0..10));
                        rig.gather_on(&indices, IndexType::I32, &stream).unwrap();
                    }
                });
            }
        });
        assert_eq!(rig.cache.stats().calls, 30);
    }
    Ok(())
}

#[test]
fn a_call_waits_for_the_one_before_on_another_stream() -> Outcome {
    let rig = Rig::small(Plain, 2);
    if !rig.cache.is_capturable() {
        return Ok(());
    }
    let (first, second) = (&rig.it.stream, &rig.it.device.stream()?);
    let [[a, b], [c, d]] = [(); 2].map(|()| rig.arguments(&[4, 5], IndexType::I32, first));
    let gate = Gate::hold(first)?;
    let earlier = rig.cache.gather(a, IndexType::I32, b, first);
    let later = rig.cache.gather(c, IndexType::I32, d, second);
    assert!(!later.wait_timeout(HEAD_START));
    gate.open();
    earlier.wait()?;
    assert_rows(&rig.bytes, &later.wait()?.1, &[4, 5], second);
    assert_eq!(rig.last(), [2, 0]);
    Ok(())
}

#[test]
fn memory_outlives_queued_calls_and_replays_whatever_is_dropped() -> Outcome {
    for is_replay in [false, true] {
        let rig = Rig::small(Plain, 2);
        if !rig.cache.is_capturable() {
            return Ok(());
        }
        rig.gather(&[3])?;
        let arguments = rig.arguments(&[3, 9], IndexType::I64, &rig.it.stream);
        let Rig { it: Fixture { store, stream, faults, dir: _dir, .. }, table, cache, bytes } = rig;
        let (gate, held) = (Gate::hold(&stream)?, store.stats().used(Tier::Device));
        if is_replay {
            let _replay = cache.replay(&stream)?;
            // SAFETY: it runs in the bracket, and the memory outlives the read, which waits.
            unsafe { cache.gather_captured(&raw(&arguments), stream.raw()) }?;
            assert!(matches!(cache.resize(0), Err(Error::Invalid(_))));
        } else {
            // SAFETY: as above.
            unsafe { cache.gather_raw(&raw(&arguments), &stream) }?;
            cache.resize(0)?;
        }
        drop((cache, table));
        thread::sleep(HEAD_START);
        assert_eq!(store.stats().used(Tier::Device), held);
        drop(store);
        gate.open();
        assert_rows(&bytes, &arguments[1], &[3, 9], &stream);
        drop(arguments);
        eventually("the store's memory is back", || faults.device_bytes() == 0);
    }
    Ok(())
}

#[test]
fn every_caller_hears_of_damage_once_the_cache_is_idle() -> Outcome {
    let it = Fixture::new(4 * MIB, 2 * MIB);
    if it.device.coder().is_err() || it.device.row_fetching().is_err() {
        skip("the device has no kernels for coded rows");
        return Ok(());
    }
    let table = damaged(&it);
    let cache = it.store.row_cache(&table, 1 << 16, 2)?;
    let rig = Rig { it, table, cache, bytes: Vec::new() };
    let (cache, stream) = (&rig.cache, &rig.it.stream);
    let (arguments, gate) = (rig.arguments(&[0], IndexType::I64, stream), Gate::hold(stream)?);
    // SAFETY: the arguments outlive the wait.
    unsafe { cache.gather_raw(&raw(&arguments), stream) }?;
    let idle = cache.idle();
    assert!(!idle.wait_timeout(HEAD_START) && cache.check().is_ok());
    gate.open();
    idle.wait()?;
    assert!(is_damaged(&cache.check()) && is_damaged(&cache.check()));
    Ok(())
}

#[test]
fn injected_faults_give_errors_and_never_wrong_rows() -> Outcome {
    for setup in [Plain, OnDisk, NoKernels] {
        let (rig, mut failures) = (Rig::small(setup, 3), 0);
        let (stream, mut random) = (&rig.it.stream, fastrand::Rng::with_seed(1));
        for call in 0..60 {
            let indices = [(); 3].map(|()| random.i64(0..6));
            let [named, out] = rig.arguments(&indices, IndexType::I32, stream);
            rig.it
                .faults
                .fail_nth([Call::Copy, Call::Copy, Call::Record][call % 3], random.u64(0..5));
            let outcome = rig.cache.gather(named, IndexType::I32, out, stream).wait();
            rig.it.faults.clear();
            if setup == NoKernels {
                rig.it.faults.hide(Ability::Kernels);
            }
            match outcome {
                Ok((_, out)) => assert_rows(&rig.bytes, &out, &indices, stream),
                Err(failed) => {
                    assert!(matches!(failed.error(), Error::Device(DeviceError::Driver { .. })));
                    failures += 1;
                }
            }
        }
        assert!((1..60).contains(&failures), "{setup:?}: {failures}");
    }
    Ok(())
}
