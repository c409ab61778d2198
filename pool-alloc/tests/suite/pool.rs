//! Building pools, and blocks as plain owned memory.

use std::sync::Arc;

use device_backend::testing::{Call, pattern};
use pool_alloc::{AddressFault, Device, DeviceError, DeviceMemory, Error, Pool};

use crate::{Outcome, device};

#[test]
fn blocks_carry_bytes_through_transfers() {
    let (_turn, device, _) = device();
    let (up, down) = (device.stream().unwrap(), device.stream().unwrap());
    let pool = Pool::device(&device).capacity(1 << 20).build().unwrap();
    let pinned = Pool::pinned(&device).capacity(2 << 20).build().unwrap();
    for len in [0, 1, 4095, 4097, 1 << 20] {
        let bytes = pattern(len, len as u64);
        let mut host = pinned.alloc(len).unwrap();
        host.copy_from_slice(&bytes);
        let (_host, block) = up.upload(host, pool.alloc_on(len, &up).unwrap()).wait().unwrap();
        let (_, back) = down.download(block, pinned.alloc(len).unwrap()).wait().unwrap();
        assert!(*back == *bytes, "{len} bytes");
    }
}

#[test]
fn the_whole_capacity_is_usable_at_any_alignment() {
    let (_turn, device, _) = device();
    for alignment in [1, 512, 4096, 2 << 20] {
        let pool = Pool::device(&device).capacity(4 << 20).alignment(alignment).build().unwrap();
        let pinned = Pool::pinned(&device).capacity(4 << 20).alignment(alignment).build().unwrap();
        let (block, mut host) = (pool.alloc(4 << 20).unwrap(), pinned.alloc(4 << 20).unwrap());
        host.fill(1);
        assert_eq!(host.device_ptr(), pinned.regions()[0].device_ptr());
        for (addr, regions) in
            [(block.ptr().addr(), pool.regions()), (host.host_ptr() as u64, pinned.regions())]
        {
            assert_eq!(addr % alignment, 0);
            let regions: Vec<_> = regions.iter().map(|it| (it.base(), it.len())).collect();
            assert_eq!(regions, [(addr, 4 << 20)]);
        }
    }
}

#[test]
fn an_empty_pool_gives_only_empty_blocks() {
    let (_turn, device, _) = device();
    let pool = Pool::pinned(&device).capacity(0).build().unwrap();
    assert_eq!(*pool.alloc(0).unwrap(), [0_u8; 0]);
    assert!(pool.alloc(1).is_err() && pool.regions().is_empty());
}

#[test]
fn bad_settings_and_driver_failures_are_errors() {
    let (_turn, device, faults) = device();
    let builder = || Pool::device(&device);
    for bad in [
        builder(),
        builder().capacity(u64::MAX),
        builder().capacity(1 << 63),
        builder().capacity(1).alignment(1 << 63),
        builder().capacity(4096).alignment(0),
        builder().capacity(4096).alignment(48),
        builder().capacity(4096).grow_to(4095),
        builder().capacity(4096).split_up_to(1.5),
        builder().capacity(4096).split_up_to(f64::NAN),
        builder().capacity(4096).over(device.alloc(4096).unwrap()),
        builder().over(Device::host().alloc(4096).unwrap()),
    ] {
        assert!(matches!(bad.build(), Err(Error::Invalid(_))));
    }
    faults.fail_nth(Call::Alloc, 0);
    let refused = builder().capacity(4096).build();
    assert!(matches!(refused, Err(Error::Device(DeviceError::OutOfMemory { .. }))));
}

#[test]
fn a_stream_of_another_device_is_refused() {
    let (_turn, device, _) = device();
    let pool = Pool::device(&device).capacity(4096).build().unwrap();
    let foreign = Device::host().stream().unwrap();
    assert!(pool.alloc_on(1, &foreign).is_err());
    assert!(pool.alloc(1).unwrap().use_on(&foreign).is_err());
    assert_eq!(pool.stats().used(), 0);
}

#[test]
fn statistics_and_refusals_carry_the_numbers() {
    let (_turn, device, _) = device();
    let pool = Pool::device(&device).capacity(4096).build().unwrap();
    let (first, _second) = (pool.alloc(1000).unwrap(), pool.alloc(1).unwrap());
    drop(first);
    let stats = pool.stats();
    assert_eq!((stats.capacity(), stats.used(), stats.peak()), (4096, 512, 1536));
    assert_eq!((stats.largest_hole(), stats.blocks()), (2560, 1));
    assert!(matches!(
        pool.alloc(3000),
        Err(Error::OutOfMemory { asked: 3000, free: 3584, largest_hole: 2560, capacity: 4096, .. })
    ));
    assert!(matches!(pool.alloc(usize::MAX), Err(Error::OutOfMemory { .. })));
}

#[test]
fn the_memory_lives_as_long_as_the_last_block() {
    let (_turn, device, faults) = device();
    let stream = device.stream().unwrap();
    let pool = Pool::device(&device).capacity(4096).build().unwrap();
    let mut block = pool.alloc_on(4096, &stream).unwrap();
    drop(pool);
    assert!(faults.device_bytes() >= 4096);
    stream.write(&mut block, &[1; 4096]).unwrap();
    drop(block);
    assert_eq!(faults.device_bytes(), 0);
}

#[test]
fn a_pool_over_the_callers_memory_aligns_its_blocks_and_lets_go_of_it() -> Outcome {
    let (_turn, device, _) = device();
    for alignment in [4096, 2 << 20] {
        let whole = Arc::new(device.alloc(8 << 20)?);
        let (start, len) = (whole.ptr().add(257), whole.len() - 300);
        // SAFETY: the range lies in `whole`, which nothing else uses.
        let memory = unsafe { DeviceMemory::from_raw(&device, start, len, whole.clone()) };
        let pool = Pool::device(&device).over(memory).alignment(alignment).build()?;
        let blocks: Vec<_> = std::iter::from_fn(|| pool.alloc(1).ok()).collect();
        assert!(blocks.len() as u64 >= (8 << 20) / alignment - 2);
        for block in &blocks {
            assert!(block.ptr().addr() % alignment == 0 && start <= block.ptr());
            assert!(block.ptr().addr() + alignment <= start.add(len).addr());
        }
        drop((pool, blocks));
        assert_eq!(Arc::strong_count(&whole), 1);

        let host = Pool::pinned(&device).over(vec![3; 5 << 20]).alignment(alignment).build()?;
        let block = host.alloc(2 << 20)?;
        assert_eq!(block.host_ptr() as u64 % alignment, 0);
        let (_, on_device) = device.stream()?.upload(block, device.alloc(2 << 20)?).wait()?;
        assert_eq!(on_device.len(), 2 << 20);
    }
    Ok(())
}

#[test]
#[ignore = "slow: needs more than 4 GiB"]
fn a_pool_over_4_gib_has_blocks_past_and_across_that_line() -> Outcome {
    let (_turn, device, _) = device();
    let (pool, stream) = (Pool::device(&device).grow_to(5 << 30).build()?, device.stream()?);
    let (large, mut last) = (pool.alloc((4 << 30) + 1)?, pool.alloc(4096)?);
    assert_eq!(last.ptr().addr() - large.ptr().addr(), (4 << 30) + 512);
    let mut bytes = [0; 4096];
    stream.write(&mut last, &pattern(4096, 1))?;
    stream.read(&last, &mut bytes)?;
    assert_eq!((&bytes[..], pool.stats().used()), (&pattern(4096, 1)[..], (4 << 30) + 4608));
    Ok(())
}

#[test]
fn with_a_share_set_a_large_request_takes_its_whole_hole() -> Outcome {
    let (_turn, device, _) = device();
    let pool = Pool::device(&device).capacity(8192).split_up_to(0.5).build()?;
    let half = pool.alloc(4096)?;
    assert_eq!(pool.stats().largest_hole(), 4096);
    let more = pool.alloc(2049)?;
    assert_eq!((more.len(), pool.stats().used(), pool.alloc(1).is_err()), (2049, 8192, true));
    drop((half, more));
    assert_eq!((pool.stats().used(), pool.stats().largest_hole()), (0, 8192));
    Ok(())
}

#[test]
fn only_an_address_that_was_given_up_can_be_freed_and_only_once() -> Outcome {
    let (_turn, device, faults) = device();
    let pool = Pool::device(&device).capacity(8192).build()?;
    let (raw, owned) = (pool.alloc(2000)?.into_raw(), pool.alloc(1)?);
    let fault = |addr| match pool.free_raw(addr) {
        Err(Error::BadAddress { addr: named, fault, .. }) if named == addr => fault,
        other => panic!("{other:?}"),
    };
    for outside in [1, raw - 1, raw + 8192, u64::MAX] {
        assert_eq!(fault(outside), AddressFault::Unknown);
    }
    assert!(matches!(fault(raw + 512), AddressFault::Interior { start, .. } if start == raw));
    assert_eq!(fault(owned.ptr().addr()), AddressFault::Owned);
    assert_eq!(pool.stats().used(), 2560);

    let block = pool.take_raw(raw)?;
    assert_eq!((block.len(), block.into_raw()), (2000, raw));
    pool.free_raw(raw)?;
    assert_eq!(fault(raw), AddressFault::Free);
    pool.free_raw(pool.alloc(0)?.into_raw())?;

    let _never_freed = owned.into_raw();
    drop(pool);
    assert!(faults.device_bytes() >= 8192, "foreign code may still use the block");
    Ok(())
}
