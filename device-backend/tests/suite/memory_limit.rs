//! Host memory under a real cgroup's limit, past which the kernel would kill the test.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
    sync::Barrier,
    thread,
};

use device_backend::{Device, Error, Result, testing::with_memory_limit};

const MIB: usize = 1 << 20;
const LIMIT: usize = 256 * MIB;

#[track_caller]
fn assert_refused<T>(result: Result<T>, len: usize) {
    let Err(Error::OutOfMemory { kind: "host", asked, free: Some(free) }) = result else {
        panic!("{len} bytes gave {:?}", result.err());
    };
    assert!(asked == len as u64 && free < asked, "asked for {asked}, with {free} free");
}

#[test]
fn more_than_the_limit_is_refused_and_what_fits_is_not() -> Result<()> {
    if !with_memory_limit(LIMIT) {
        return Ok(());
    }
    let (host, len) = (Device::host(), 160 * MIB);
    assert_eq!(host.memory_info()?.total, LIMIT as u64);
    let addresses = host.reserve(len)?;
    // Nothing has written to it, and it counts all the same.
    let held = host.alloc(len)?;
    assert_refused(host.pinned(len), len);
    assert_refused(host.alloc(len), len);
    assert_refused(addresses.map(0..len), len);
    drop(held);
    addresses.map(0..len)?;
    assert_refused(host.pinned(len), len);
    Ok(())
}

#[test]
fn many_small_requests_end_in_an_error() {
    if with_memory_limit(LIMIT) {
        let host = Device::host();
        let held: Vec<_> = (0..).map_while(|_| host.pinned(MIB / 4).ok()).collect();
        assert!(held.len() * MIB / 4 > LIMIT * 3 / 4, "only {} were given", held.len());
    }
}

#[test]
fn threads_that_each_fit_alone_are_not_killed_together() {
    if with_memory_limit(LIMIT) {
        race_for_memory(|len| Device::host().pinned(len));
        race_for_memory(|len| Device::host().alloc_exported(len));
    }
}

fn race_for_memory<T: Send>(take: fn(usize) -> Result<T>) {
    let (len, start) = (150 * MIB, Barrier::new(4));
    let ask = || {
        start.wait();
        take(len)
    };
    for _ in 0..3 {
        let results = thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(ask)).map(|thread| thread.join().unwrap())
        });
        assert!(results.iter().flatten().count() <= 1);
        results.into_iter().filter(Result::is_err).for_each(|it| assert_refused(it, len));
    }
}

#[test]
fn a_page_cache_that_fills_the_limit_makes_way() -> Result<()> {
    const LIMIT: usize = 96 * MIB;
    if !with_memory_limit(LIMIT) {
        return Ok(());
    }
    let dir = std::env::current_exe().unwrap().parent().map(Path::to_owned).unwrap();
    let path = dir.join(format!("page-cache-{}", std::process::id()));
    let mut file = File::create(&path).unwrap();
    fs::remove_file(path).unwrap();
    (0..64).for_each(|_| file.write_all(&vec![1; MIB]).unwrap());
    file.sync_all().unwrap();
    Device::host().pinned(56 * MIB).map(drop)
}
