//! Building pools, and blocks as plain owned memory.

use device_backend::testing::{Call, pattern};
use pool_alloc::{Device, DeviceError, Error, Pool};

use crate::device;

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
            [(block.ptr().addr(), pool.regions()), (host.base() as u64, pinned.regions())]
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
