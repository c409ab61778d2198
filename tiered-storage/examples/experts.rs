//! A layer of a mixture of experts that the device can't hold. Each token brings only the experts
//! that it uses and that aren't there yet.

use tiered_storage::{ByteSize, Device, Error, IndexType, RowCache, Store};

const EXPERTS: usize = 64;
const EXPERT: usize = 256 << 10;
const SLOTS: usize = 16;
/// The experts of one token.
const USED: usize = 4;

fn main() -> Result<(), Error> {
    let device = Device::auto()?;
    let stream = device.stream()?;
    let store = Store::builder(&device)
        .device_budget(RowCache::room(EXPERTS, EXPERT, SLOTS)?)
        .host_budget(32 << 20)
        .build()?;

    // Each expert is filled with its own number. A real table comes from `Store::open_checkpoint`.
    let table = store.buffer(EXPERTS * EXPERT)?;
    for (expert, number) in table.write_host()?.chunks_mut(EXPERT).zip(0..) {
        expert.fill(number);
    }
    let cache = store.row_cache(&table, EXPERT, SLOTS)?;

    let (mut indices, mut weights) = (device.alloc(4 * USED)?, device.alloc(USED * EXPERT)?);
    let mut bytes = vec![0; USED * EXPERT];
    for token in 0..12u8 {
        // A router's kernel would write these. It has favourites, and so there are hits.
        let chosen: [u8; USED] = [0, 1 + token % 3, 8 + token % 5, 20 + token * 3];
        stream.write(&mut indices, chosen.map(|it| i32::from(it).to_ne_bytes()).as_flattened())?;

        // `gather_raw` queues the same work with no handle, so that kernels can follow at once.
        (indices, weights) = cache.gather(indices, IndexType::I32, weights, &stream).wait()?;

        stream.read(&weights, &mut bytes)?;
        assert!(
            bytes.chunks(EXPERT).zip(chosen).all(|(expert, number)| expert == [number; EXPERT])
        );
        let stats = cache.stats();
        let (hits, moved) = (stats.last_hits, ByteSize(stats.last_bytes));
        println!("token {token}: {hits} of {USED} experts were there, and {moved} moved");
    }
    Ok(())
}
