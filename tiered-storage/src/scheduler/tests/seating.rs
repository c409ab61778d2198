//! Host leases of coded copies, where the budget just holds them plain and no other tier has room.

use fastrand::Rng;

use super::sim::{KIB, MIB, Sim, Work};
use crate::{
    BufferId, Coding, Error,
    Tier::{self, Device, Host},
    state::{
        Access::{self, Read, Write},
        Goal,
    },
};

fn is_granted(sim: &mut Sim, id: BufferId, tier: Tier, access: Access) -> bool {
    let lease = sim.submit(Goal::Lease(tier, access), &[id]);
    sim.settle();
    sim.outcome(lease).is_some_and(|it| it.is_ok())
}

/// Says whether all can be put on the host and then leased at once. The budget must hold either way.
fn leases_all(lens: &[usize], coding: Coding, mut random: Rng) -> bool {
    let (budget, longest) = (lens.iter().sum(), *lens.iter().max().unwrap());
    let mut sim = Sim::with_coding(longest, budget, false, coding);
    let from = [Device, Host][random.usize(..2)];
    let mut all: Vec<_> = lens.iter().map(|&len| sim.empty(len)).collect();
    let fits = all.iter().all(|&id| {
        sim.zeros = [0, 3, 3, 3, 3, 9][random.usize(..6)];
        is_granted(&mut sim, id, from, Write) && {
            sim.release(&[id], from, Write);
            sim.run(Goal::MoveTo(Host), &[id]).is_ok()
        }
    });
    let on_device = sim.empty(longest);
    assert!(is_granted(&mut sim, on_device, Device, Write));
    random.shuffle(&mut all);
    let has_all = fits && all.iter().all(|&id| is_granted(&mut sim, id, Host, Read));
    assert!(sim.scheduler.stats().peak(Host) <= budget as u64);
    assert!(sim.most_pinned <= budget / 8 * 9);
    has_all
}

/// Weights of up to seven units, and perhaps biases between them.
fn mixed(count: usize, unit: usize, random: &mut Rng) -> Vec<usize> {
    let has_biases = random.bool();
    let len = |_| match has_biases && random.bool() {
        true => 4 * KIB,
        false => random.usize(1..8) * unit + random.usize(..4) * KIB,
    };
    (0..count).map(len).collect()
}

#[test]
fn buffers_that_fill_one_slab_plain_can_all_be_leased_at_once() {
    for seed in 0..100 {
        let mut random = Rng::with_seed(seed);
        let lens = mixed(random.usize(1..18), MIB / 2, &mut random);
        assert!(leases_all(&lens, Coding::Auto, random), "seed {seed}");
    }
}

#[test]
fn equal_buffers_that_fill_many_slabs_plain_can_all_be_leased_at_once() {
    for (count, len) in (1..12).flat_map(|count| [10, 20, 100].map(|len| (count, len * MIB))) {
        let random = Rng::with_seed((count * len) as u64);
        assert!(leases_all(&vec![len; count], Coding::Auto, random), "{count} of {len}");
    }
}

/// Whether they fit the slabs depends on their order, coded or not.
#[test]
fn unequal_buffers_in_many_slabs_are_refused_no_more_often_than_plain_ones() {
    let refusals = |coding| {
        let is_refused = |&seed: &u64| {
            let mut random = Rng::with_seed(seed);
            let lens = mixed(random.usize(2..12), [3, 20][random.usize(..2)] * MIB, &mut random);
            !leases_all(&lens, coding, random)
        };
        (0..60).filter(is_refused).count()
    };
    let [auto, never] = [Coding::Auto, Coding::Never].map(refusals);
    assert!(auto <= never, "{auto} against {never}");
}

#[test]
fn copies_that_fail_to_trade_places_are_all_dropped() {
    let mut sim = Sim::with_coding(4 * MIB, 8 * MIB, false, Coding::Auto);
    let both = [(); 2].map(|()| sim.buffer_in(Device, 4 * MIB));
    sim.run(Goal::MoveTo(Host), &both).unwrap();
    let lease = sim.submit(Goal::Lease(Host, Read), &both[..1]);
    let Some(Work::Batch(batch)) = sim.in_flight.pop_front() else { panic!("nothing moves") };
    assert!(batch.is_in_place && batch.items.len() == 2);
    sim.update(|it| it.batch_ended(batch, Err(device_backend::Error::Panicked.into())));
    assert!(sim.outcome(lease).unwrap().is_err());
    for id in both {
        assert!(matches!(sim.run(Goal::Lease(Host, Read), &[id]), Err(Error::Empty { .. })));
    }
    assert_eq!(sim.scheduler.stats().plain(Host), 0);
}

#[test]
fn a_lease_from_the_device_gets_a_seat_among_the_holes_of_coded_copies() {
    for seed in 0..60 {
        let mut random = Rng::with_seed(seed);
        let lens: Vec<_> = (0..6).map(|_| random.usize(512..1536) * KIB).collect();
        let mut sim = Sim::with_coding(1536 * KIB, lens.iter().sum(), false, Coding::Auto);
        let on_host = |&len: &usize| {
            let id = sim.buffer_in(Device, len);
            sim.run(Goal::MoveTo(Host), &[id]).map(|_| id).unwrap()
        };
        let all: Vec<_> = lens.iter().map(on_host).collect();
        for _ in 0..40 {
            let (id, tier) = (all[random.usize(..6)], [Device, Host][random.usize(..2)]);
            let outcome = sim.touch(id, tier, [Read, Write][random.usize(..2)]);
            assert!(outcome.is_ok(), "seed {seed}: {outcome:?}");
        }
    }
}
