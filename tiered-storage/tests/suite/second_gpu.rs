//! A store on each of two GPUs.

use std::error::Error;

use device_backend::{
    Address,
    testing::{device_of_rank, pattern, skip},
};
use tiered_storage::{Sleep, Store};

use crate::fixture::scratch;

const LEN: usize = 3 << 20;

#[test]
fn each_gpu_copies_into_the_others_pool_and_stable_buffers() -> Result<(), Box<dyn Error>> {
    let devices = [device_of_rank(0)?, device_of_rank(1)?];
    if devices[0] == devices[1] {
        skip("it needs two GPUs");
        return Ok(());
    }
    let (dir, streams) = (scratch(), [devices[0].stream()?, devices[1].stream()?]);
    let build = |gpu: usize| {
        let builder = Store::builder(&devices[gpu]).spill_dir(dir.path());
        builder.device_budget(64 << 20).stable_budget(64 << 20).build()
    };
    let (stores, mut found) = ([build(0)?, build(1)?], vec![0; LEN]);
    for (seed, (owner, peer)) in (0..).zip([(0, 1), (1, 0)]) {
        let (sent, source) = (pattern(LEN, seed), stores[peer].build_buffer(LEN).build()?);
        streams[peer].write(&mut source.write(&streams[peer])?, &sent)?;
        let pooled = stores[owner].build_buffer(LEN).build()?;
        let stable = stores[owner].build_buffer(LEN).stable().build()?;
        // The second mapping of its addresses must be open to the peer too.
        streams[owner].write(&mut stable.write(&streams[owner])?, &found)?;
        stores[owner].sleep([&stable], Sleep::File).wait()?;
        stores[owner].wake([&stable]).wait()?;

        for target in [pooled, stable] {
            let (to, from) = (target.write(&streams[owner])?, source.read(&streams[peer])?);
            streams[owner].synchronize()?;
            let [dst, src] = [to.ptr(), from.ptr()].map(Address::Device);
            // SAFETY: the leases outlive the wait, and the target's own stream is idle.
            unsafe { streams[peer].copy_raw(dst, src, LEN) }?;
            streams[peer].synchronize()?;
            drop((to, from));
            streams[owner].read(&target.read(&streams[owner])?, &mut found)?;
            assert!(found == sent);
        }
    }
    Ok(())
}
