//! Passes that push copies to a stash and read them back, as training does with activations.

use device_backend::Stream;
use fastrand::Rng;
use tiered_storage::Store;

use super::{blocks::Blocks, contents::Contents};
use crate::{Result, work::Work};

/// Several pieces, and more than the store's host budget.
const LONGEST: usize = 4 << 20;

pub(super) fn step(store: &Store, blocks: &Blocks, stream: &Stream, rng: &mut Rng) -> Result {
    let stash = store.stash();
    if rng.u32(..4) == 0 {
        stash.set_window(rng.u64(..1 << 20) * rng.u64(..2));
    }
    let mut order: Vec<_> = (0..rng.usize(1..6)).rev().collect();
    if rng.bool() {
        rng.shuffle(&mut order);
    }
    // The second pass loads ahead in the order of the first one's reads.
    for _ in 0..2 {
        let mut saved = Vec::new();
        for _ in &order {
            let contents = Contents::random(LONGEST, rng);
            saved.push((stash.push(&blocks.upload(&contents.bytes(), stream)?, stream)?, contents));
        }
        for (stashed, contents) in order.iter().map(|&index| &saved[index]) {
            // A new block may be the one that was pushed, with the right bytes still in it.
            let mut block = blocks.upload(&vec![0; contents.len], stream)?;
            stashed.read(&mut block, stream)?;
            contents.verify_on("a stashed copy", &block, stream)?;
            Work::StashedCopies.count();
        }
    }
    Ok(())
}
