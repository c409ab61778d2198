//! A forked child whose parent was inside the pool at the fork.

use std::panic::{AssertUnwindSafe, catch_unwind};

use device_backend::{Device, testing::in_own_process};

use super::arena::lock;
use crate::{Error, Pool, Resolver};

#[test]
fn a_forked_child_waits_for_no_lock_of_its_parents() -> Result<(), Error> {
    if !in_own_process(|_| {}) {
        return Ok(());
    }
    let (host, resolver) = (Device::host(), Resolver::new());
    let (pool, stream) = (Pool::device(&host).grow_to(64 << 20).build()?, host.stream()?);
    let shared = Pool::shared(&host).capacity(4096).build()?;
    let (block, other, raw) = (pool.alloc_on(100, &stream)?, pool.alloc(100)?, pool.alloc(100)?);
    let (exported, raw) = (shared.alloc(3)?, raw.into_raw());
    exported.write(0, b"abc")?;
    let handle = exported.export()?;

    let arenas = [pool.arena.clone(), shared.arena.clone()];
    let held = (arenas[0].lock(), arenas[1].lock(), lock(&arenas[0].raw), resolver.known());
    // SAFETY: no other thread holds a lock that the child takes, and the alarm ends it if it hangs.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let play = || {
            assert_eq!((pool.stats().used(), pool.regions().len(), pool.trim()), (0, 0, 0));
            assert!(format!("{pool:?} {:?} {resolver:?}", pool.snapshot()).contains("Pool"));
            pool.drain();
            pool.reset_peaks();
            pool.start_recording();
            block.set_label("label");
            assert!(pool.stop_recording().is_none() && block.region().is_none());
            for refused in [pool.alloc(1).map(drop), pool.free_raw(raw), block.use_on(&stream)] {
                assert!(refused.unwrap_err().to_string().contains("forked child"));
            }
            assert!(exported.export().is_err());
            let (mut own, mut resolved) = ([0; 3], [0; 3]);
            exported.read(0, &mut own).unwrap();
            resolver.resolve(handle).unwrap().read(0, &mut resolved).unwrap();
            assert_eq!([&own, &resolved], [b"abc"; 2]);
            assert_eq!(exported.device_ptr().addr(), exported.host_ptr().addr() as u64);
            drop((other.into_raw(), block, exported, pool, shared));
        };
        // SAFETY: neither call has a precondition.
        unsafe {
            libc::alarm(10);
            libc::_exit(catch_unwind(AssertUnwindSafe(play)).is_err().into())
        }
    }
    drop(held);
    let mut status = -1;
    // SAFETY: `status` is writable.
    unsafe { libc::waitpid(child, &raw mut status, 0) };
    assert_eq!((status, pool.stats().blocks(), resolver.resolve(handle)?.len()), (0, 3, 3));
    pool.free_raw(raw)
}
