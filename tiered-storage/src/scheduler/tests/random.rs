//! Random requests, whose moves end in any order.

use std::time::Duration;

use super::sim::{KIB, MIB, Sim, TIMEOUT};
use crate::{
    Error, Tier,
    state::{Access, Goal},
};

fn run(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let unit = [KIB, MIB, 5 * MIB][random.usize(..3)];
    let (device, host) = (random.usize(24..64) * unit, random.usize(24..200) * unit);
    let (can_spill, is_harsh) = (random.bool(), random.u8(..4) == 0);
    let mut sim = Sim::new(device, host, can_spill);
    let mut len = || random.usize(1..12) * unit + random.usize(..2) * 700;
    let buffers: Vec<_> = (0..30).map(|_| sim.empty(len())).collect();
    if random.bool() {
        sim.plan(&buffers[..random.usize(..30)], random.bool());
    }
    let (mut open, mut held, mut next) = (Vec::new(), Vec::new(), 0);
    for step in 0..1500 {
        let is_ending = step >= 1000;
        if is_harsh && step % 100 == 0 {
            sim.is_disk_full = random.bool();
            sim.host_memory = random.u64(..2 * host as u64);
        }
        next = if random.u8(..4) == 0 { random.usize(..30) } else { (next + 1) % 30 };
        let (tier, access) =
            (Tier::ALL[random.usize(..2)], [Access::Read, Access::Write][random.usize(..2)]);
        let (goal, count) = match random.u8(..12) {
            0..7 => (
                Goal::Lease(tier, access),
                if tier == Tier::Device { random.usize(1..3) } else { 1 },
            ),
            7..10 => (Goal::MoveTo(Tier::ALL[random.usize(..3)]), random.usize(1..3)),
            10 => (Goal::Load(Tier::ALL[random.usize(..3)]), 1),
            _ => (Goal::Discard, 1),
        };
        if !is_ending && open.len() < 4 {
            let named: Vec<_> = (0..count).map(|at| buffers[(next + at) % 30]).collect();
            open.push((sim.submit(goal, &named), goal));
        }
        for _ in 0..random.usize(..4) {
            if let Some(work) = sim.in_flight.remove(random.usize(..=sim.in_flight.len())) {
                sim.end(work);
            }
        }
        open.retain(|&(number, goal)| match (sim.outcome(number), goal) {
            (None, _) => true,
            (Some(Ok(grant)), Goal::Lease(tier, access)) => {
                held.push((grant.buffers, tier, access));
                false
            }
            (Some(Err(error)), _) => {
                let is_due = matches!(error, Error::Empty { .. } | Error::TooLarge { .. })
                    || matches!(goal, Goal::Load(Tier::Device))
                    || !can_spill
                    || is_harsh;
                assert!(is_due, "seed {seed}: {goal:?} got {error}");
                false
            }
            _ => false,
        });
        if let Some(at) = random.choice(0..held.len()).filter(|_| is_ending || random.bool()) {
            let (named, tier, access) = held.swap_remove(at);
            sim.release(&named, tier, access);
        }
        sim.pass_time(if step == 1400 { TIMEOUT } else { Duration::from_millis(3) });
        let stats = sim.scheduler.stats();
        assert!(
            stats.used(Tier::Host) <= host as u64 && sim.pinned() <= host / 8 * 9,
            "seed {seed}"
        );
    }
    assert!(open.is_empty() && held.is_empty(), "seed {seed}: {open:?} never ended");
    sim.settle();
    sim.run(Goal::Discard, &buffers).unwrap();
    sim.update(|it| it.trim());
    assert_eq!((sim.scheduler.stats().used(Tier::Device), sim.pinned()), (0, 0), "seed {seed}");
}

#[test]
fn every_request_ends_and_no_two_copies_overlap() {
    (0..400).for_each(run);
}
