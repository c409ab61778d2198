//! Registers each region of a growing pool with a network card, once, and finds the key of any block.

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::{Arc, Mutex};

use pool_alloc::{Device, Pool, Region, RegionHook};

/// Stands for a protection domain of the verbs library. It maps each key to its base and length.
#[derive(Clone, Default)]
struct Card(Arc<Mutex<BTreeMap<u32, (u64, u64)>>>);

/// Stands for an `ibv_mr`.
struct Registration {
    lkey: u32,
}

impl RegionHook for Card {
    type Key = Registration;

    /// Here is where `ibv_reg_mr` goes.
    fn added(&self, region: &Region) -> Result<Registration, Box<dyn Error + Send + Sync>> {
        let mut table = self.0.lock().unwrap();
        let lkey = table.last_key_value().map_or(1, |(last, _)| last + 1);
        table.insert(lkey, (region.base(), region.len()));
        println!("registered {region:?} as key {lkey}");
        Ok(Registration { lkey })
    }

    /// Here is where `ibv_dereg_mr` goes.
    fn removed(&self, _: &Region, key: &Registration) {
        self.0.lock().unwrap().remove(&key.lkey);
        println!("deregistered key {}", key.lkey);
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let (device, card) = (Device::auto()?, Card::default());
    let pool = Pool::device(&device).capacity(8 << 20).grow_to(64 << 20).grow_by(8 << 20);
    let pool = pool.hook(card.clone()).build()?;

    let blocks = (0..6).map(|_| pool.alloc(3 << 20)).collect::<Result<Vec<_>, _>>()?;
    for block in &blocks {
        // A work request needs the address, the length and the key.
        let region = block.region().ok_or("the block is empty")?;
        let lkey = region.key::<Registration>().ok_or("the pool has no hook")?.lkey;
        let (base, len) = card.0.lock().unwrap()[&lkey];
        assert!(base <= block.ptr().addr() && block.ptr().add(block.len()).addr() <= base + len);
        println!("{block:?} goes with key {lkey}");
    }

    drop(blocks);
    println!("trimmed {} MiB", pool.trim() >> 20);
    drop(pool);
    assert!(card.0.lock().unwrap().is_empty());
    Ok(())
}
