//! A miss looks at no more candidates in a large store than in a small one.

use super::sim::{KIB, Sim};
use crate::{
    Tier::{Device, File},
    lock,
    state::{Access::Read, Goal},
};

/// The candidates that 50 misses of `len` take, after `prepare` has had `count` small buffers.
fn candidates(count: usize, len: usize, prepare: fn(&mut Sim, Vec<crate::BufferId>)) -> usize {
    let mut sim = Sim::new(count * 4 * KIB + 8 * KIB, 0, true);
    let missed: Vec<_> = (0..50).map(|_| sim.buffer_in(File, len)).collect();
    let small = (0..count).map(|_| sim.buffer_in(Device, 4 * KIB)).collect();
    prepare(&mut sim, small);
    sim.pass(&missed[..5], Device);
    *lock(&sim.candidates) = 0;
    sim.pass(&missed[5..], Device);
    *lock(&sim.candidates)
}

#[test]
fn among_small_buffers_that_were_used_in_any_order() {
    let found = candidates(10_000, 256 * KIB, |sim, mut small| {
        fastrand::Rng::with_seed(3).shuffle(&mut small);
        sim.pass(&small, Device);
    });
    assert!(found <= 45 * 50, "{found}");
}

#[test]
fn among_leases_that_are_held() {
    let found = candidates(10_000, 4 * KIB, |sim, small| {
        sim.run(Goal::Lease(Device, Read), &small).unwrap();
    });
    assert!(found <= 45 * 4, "{found}");
}
