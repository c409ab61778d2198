//! What a cache holds while it lives, and the order among its calls.

use std::{
    pin::Pin,
    sync::{Arc, mpsc},
    task::{Context, Wake},
    time::Duration,
};

use super::*;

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
fn a_new_cache_may_take_most_of_the_budget_and_come_back_to_that_size() -> Outcome {
    let it = Fixture::new(8 * MIB, 16 * MIB);
    let table = it.filled(7 * MIB, 1);
    table.move_to(Tier::Host).wait()?;
    let _in_the_way = it.filled(4 * MIB, 2);
    let cache = it.store.row_cache(&table, MIB, 6)?;
    cache.resize(0)?;
    cache.resize(6)?;
    assert_eq!(cache.slots(), 6);
    Ok(())
}

#[test]
fn a_request_that_a_resize_wakes_may_use_the_cache() -> Outcome {
    struct UsesCache(RowCache, mpsc::Sender<()>);
    impl Wake for UsesCache {
        fn wake(self: Arc<Self>) {
            drop(self.0.idle());
            let _ = self.1.send(());
        }
    }

    let it = Fixture::new(8 * MIB, 16 * MIB);
    let table = it.filled(4 * MIB, 1);
    table.move_to(Tier::Host).wait()?;
    let cache = it.store.row_cache(&table, MIB, 4)?;
    let large = it.store.buffer(4 * MIB)?;
    let mut waiting = large.write_async(&it.stream);
    let (used, was_used) = mpsc::channel();
    let waker = Arc::new(UsesCache(cache.clone(), used)).into();
    assert!(Pin::new(&mut waiting).poll(&mut Context::from_waker(&waker)).is_pending());

    let resize = thread::spawn(move || cache.resize(0));
    was_used.recv_timeout(Duration::from_secs(20)).expect("the waker gets the cache's lock");
    resize.join().unwrap()?;
    waiting.wait()?;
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
