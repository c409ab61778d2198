//! Pools that grow and are trimmed, and the hook that hears of their regions.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use device_backend::driver_lock;
use device_backend::testing::{Ability, Call, Gate, pattern, skip};
use pool_alloc::{Block, Device, DeviceError, Error, Pool, PoolBuilder, Region, RegionHook};

use crate::{Outcome, device};

const MIB: usize = 1 << 20;

fn growing(device: &Device, limit_mib: u64) -> PoolBuilder {
    Pool::device(device).grow_to(limit_mib << 20).grow_by(2 << 20)
}

fn blocks(pool: &Pool, count: usize, len: usize) -> Vec<Block> {
    (0..count).map(|_| pool.alloc(len).unwrap()).collect()
}

/// Keeps the regions that are registered, and refuses those of 6 MiB.
#[derive(Clone, Default)]
struct Card(Arc<Mutex<BTreeMap<u64, u64>>>);

impl RegionHook for Card {
    type Key = u64;

    fn added(&self, region: &Region) -> Result<u64, Box<dyn std::error::Error + Send + Sync>> {
        if region.len() == 6 << 20 {
            return Err("no more keys".into());
        }
        assert_eq!(self.0.lock().unwrap().insert(region.base(), region.len()), None);
        Ok(!region.base())
    }

    fn removed(&self, region: &Region, key: &u64) {
        assert_eq!(self.0.lock().unwrap().remove(&!key), Some(region.len()));
    }
}

#[test]
fn holes_merge_across_growth_and_a_trim_keeps_the_first_capacity() -> Outcome {
    let (_turn, device, faults) = device();
    let (pool, stream) = (growing(&device, 16).capacity(2 << 20).build()?, device.stream()?);
    assert_eq!(faults.device_bytes(), 2 * MIB);
    drop(blocks(&pool, 10, 3 * MIB / 2));
    assert_eq!((pool.regions().len(), pool.stats().largest_hole()), (1, 16 << 20));

    let (mut whole, mut bytes) = (pool.alloc(16 * MIB)?, vec![0; 16 * MIB]);
    stream.write(&mut whole, &pattern(16 * MIB, 1))?;
    stream.read(&whole, &mut bytes)?;
    assert!(bytes == pattern(16 * MIB, 1) && whole.region().is_some_and(|it| it.len() == 16 << 20));
    assert!(matches!(pool.alloc(1), Err(Error::OutOfMemory { limit: 0x100_0000, .. })));
    assert_eq!(pool.trim(), 0);
    drop(whole);
    assert_eq!((pool.trim(), faults.device_bytes()), (14 << 20, 2 * MIB));
    assert_eq!((pool.stats().capacity(), pool.stats().peak_capacity()), (2 << 20, 16 << 20));
    drop(pool);
    assert_eq!(faults.device_bytes(), 0);
    Ok(())
}

#[test]
fn at_its_limit_a_pool_trades_scattered_holes_for_one_that_fits() -> Outcome {
    for (hides, driver_is_the_limit) in [(false, false), (true, false), (false, true), (true, true)]
    {
        let (_turn, device, faults) = device();
        if hides {
            faults.hide(Ability::VirtualMemory);
        }
        faults.limit_memory(16 * MIB + 4096);
        let pool =
            growing(&device, if driver_is_the_limit { u64::MAX >> 20 } else { 16 }).build()?;
        let kept: Vec<_> = blocks(&pool, 8, 2 * MIB).into_iter().step_by(2).collect();
        let _large = pool.alloc(8 * MIB)?;
        assert_eq!((pool.stats().capacity(), kept.len()), (16 << 20, 4));
        match pool.alloc(2 * MIB).unwrap_err() {
            Error::Device(DeviceError::OutOfMemory { .. }) => assert!(driver_is_the_limit),
            error => assert!(matches!(error, Error::OutOfMemory { free: 0, .. }), "{error}"),
        }
        assert!(matches!(pool.alloc(usize::MAX), Err(Error::OutOfMemory { .. })));
    }
    Ok(())
}

#[test]
fn growth_that_fails_changes_nothing_and_a_whole_step_is_not_insisted_on() -> Outcome {
    let (_turn, device, faults) = device();
    let pool = growing(&device, 64).build()?;
    faults.fail_nth(Call::Map, 2);
    assert!(matches!(pool.alloc(8 * MIB), Err(Error::Device(_))));
    assert_eq!((pool.stats().capacity(), faults.device_bytes()), (0, 0));
    faults.limit_memory(5 * MIB);
    let in_large_steps = Pool::device(&device).grow_to(1 << 30).build()?;
    assert_eq!(in_large_steps.alloc(3 * MIB)?.len(), 3 * MIB);
    Ok(())
}

#[test]
fn a_hook_hears_once_of_each_region_and_no_block_spans_two() -> Outcome {
    let ((_turn, device, faults), card) = (device(), Card::default());
    let pool = growing(&device, 32).capacity(2 << 20).hook(card.clone()).build()?;
    let registered = || card.0.lock().unwrap().clone();
    drop(blocks(&pool, 3, 2 * MIB));
    assert_eq!((registered().len(), pool.stats().largest_hole()), (3, 2 << 20));

    let live = [3 * MIB, 1, MIB].map(|len| pool.alloc(len).unwrap());
    for block in &live {
        let base = !*block.region().ok_or("no region")?.key::<u64>().ok_or("no key")?;
        assert!(
            base <= block.ptr().addr()
                && block.ptr().add(block.len()).addr() <= base + registered()[&base]
        );
    }
    assert!(pool.alloc(0)?.region().is_none());
    pool.trim();
    assert!(pool.regions().iter().map(|it| (it.base(), it.len())).eq(registered()));

    let (before, error) = (faults.device_bytes(), pool.alloc(6 * MIB).unwrap_err());
    assert!(
        matches!(error, Error::Hook { .. }) && error.to_string().ends_with("no more keys"),
        "{error}"
    );
    assert_eq!(faults.device_bytes(), before);
    drop(pool);
    assert!(!registered().is_empty());
    drop(live);
    assert!(registered().is_empty());
    Ok(())
}

#[test]
fn regions_that_happen_to_touch_stay_apart() -> Outcome {
    let (_turn, device, _) = device();
    // The kernel tends to put small mappings side by side.
    let pool = Pool::pinned(&device).grow_to(32 << 16).grow_by(1).hook(Card::default()).build()?;
    drop([0; 32].map(|_| pool.alloc(1 << 16).unwrap()));
    if !pool.regions().windows(2).any(|pair| pair[0].base() + pair[0].len() == pair[1].base()) {
        skip("no two allocations touch");
    }
    assert_eq!(pool.stats().largest_hole(), 1 << 16);
    Ok(())
}

#[test]
fn pinned_pools_grow_and_keep_any_alignment() -> Outcome {
    let (_turn, device, _) = device();
    for alignment in [4096, 4 << 20] {
        let host =
            Pool::pinned(&device).grow_to(12 << 20).grow_by(1).alignment(alignment).build()?;
        let on_device = growing(&device, 12).alignment(alignment).build()?;
        let pairs =
            [0; 3].map(|_| (host.alloc(4 * MIB).unwrap(), on_device.alloc(4 * MIB).unwrap()));
        assert!(host.alloc(1).is_err() && on_device.alloc(1).is_err());
        for (pinned, block) in pairs {
            assert_eq!(
                [pinned.host_ptr() as u64 % alignment, block.ptr().addr() % alignment],
                [0; 2]
            );
            assert_eq!(Some(pinned.device_ptr()), pinned.region().map(|it| it.device_ptr()));
            device.stream()?.upload(pinned, block).wait()?;
        }
        assert_eq!([host.trim(), on_device.trim()], [12 << 20; 2]);
    }
    Ok(())
}

#[test]
fn threads_that_grow_and_trim_never_share_bytes_or_run_out_falsely() -> Outcome {
    let (_turn, device, faults) = device();
    // Each thread's one block lies in at most three pieces.
    let pool = growing(&device, 4 * 6).build()?;
    let work = |seed| {
        let (mut rng, stream) = (fastrand::Rng::with_seed(seed), device.stream().unwrap());
        for round in 0..60 {
            // An application may allocate while it holds the driver lock.
            let _guard = (seed == 0).then(driver_lock::lock);
            let bytes = pattern(rng.usize(1..3 * MIB), seed * 100 + round);
            let (mut block, mut found) =
                (pool.alloc_on(bytes.len(), &stream).unwrap(), vec![0; bytes.len()]);
            stream.write(&mut block, &bytes).unwrap();
            if rng.bool() {
                pool.trim();
            }
            stream.read(&block, &mut found).unwrap();
            assert!(found == bytes);
        }
    };
    thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || work(seed)))));
    pool.trim();
    assert!(faults.device_bytes() == 0 && pool.stats().peak_capacity() <= 24 << 20);
    Ok(())
}

#[test]
fn two_threads_that_both_need_a_trim_both_get_their_blocks() -> Outcome {
    (0..15).try_for_each(|_| race_two_trims())
}

fn race_two_trims() -> Outcome {
    let (_turn, device, _) = device();
    let pool = Pool::pinned(&device).grow_to(4 << 20).grow_by(1 << 20).build()?;
    let stream = device.stream()?;
    let blocks = [0; 4].map(|_| pool.alloc_on(MIB, &stream).unwrap());
    let gate = Gate::hold(&stream)?;
    drop(blocks);
    let outcomes = thread::scope(|scope| {
        let threads = [0; 2].map(|_| scope.spawn(|| pool.alloc(2 * MIB)));
        thread::sleep(Duration::from_millis(20));
        gate.open();
        threads.map(|thread| thread.join().unwrap())
    });
    assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
    Ok(())
}
