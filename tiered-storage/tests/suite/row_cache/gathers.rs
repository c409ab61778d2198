//! The rows that a gather returns, its statistics and its errors.

use super::*;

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
