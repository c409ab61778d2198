//! Random requests, whose moves end in any order, among buffers, pins and plans that come and go.

use std::time::Duration;

use fastrand::Rng;

use super::sim::{KIB, MIB, Sim, TIMEOUT};
use crate::{
    BufferId, Coding, Error, Tier,
    scheduler::{Grant, PlanId, PlanKind},
    state::{Access, Goal},
};

const STEPS: usize = 600;

/// A program that uses a store.
struct Program {
    sim: Sim,
    random: Rng,
    unit: usize,
    /// Whether it changes the device's budget.
    resizes: bool,
    buffers: Vec<BufferId>,
    next: usize,
    /// Requests by number. A hint has no goal.
    open: Vec<(usize, Option<Goal>)>,
    /// Leases and borrows.
    held: Vec<(Grant, Goal)>,
    pins: Vec<(BufferId, Tier)>,
    plans: Vec<PlanId>,
}

impl Program {
    fn new_buffer(&mut self) -> BufferId {
        let len = self.random.usize(1..12) * self.unit + self.random.usize(..2) * 700;
        self.sim.empty(if self.random.u8(..12) == 0 { 0 } else { len })
    }

    fn ask(&mut self) {
        let (random, buffers) = (&mut self.random, &self.buffers);
        self.next = if random.u8(..4) == 0 { random.usize(..30) } else { (self.next + 1) % 30 };
        let (tier, access) =
            (Tier::ALL[random.usize(..2)], [Access::Read, Access::Write][random.usize(..2)]);
        let (goal, most) = match random.u8(..18) {
            0..8 => (Some(Goal::Lease(tier, access)), if tier == Tier::Device { 2 } else { 1 }),
            8..11 => (Some(Goal::MoveTo(Tier::ALL[random.usize(..3)])), 3),
            11 => (Some(Goal::Load(Tier::ALL[random.usize(..3)])), 2),
            12 => (Some(Goal::Discard), 1),
            13 => (Some(Goal::Fill(Tier::Host)), 3),
            14 => (Some(Goal::Borrow), 4),
            15 | 16 => (Some(Goal::Idle), 1),
            _ => (None, 5),
        };
        let mut named: Vec<_> =
            (0..random.usize(1..=most)).map(|at| buffers[(self.next + at) % 30]).collect();
        if goal == Some(Goal::Idle) {
            let len = |id: BufferId| self.sim.scheduler.entries[id].len;
            let twins: Vec<_> = buffers.iter().filter(|&&id| len(id) == len(named[0])).collect();
            named.extend(random.choice(twins));
        }
        let number = match goal {
            Some(goal) => self.sim.submit(goal, &named),
            None => self.sim.hint(&named),
        };
        self.open.push((number, goal));
    }

    fn change_something(&mut self) {
        let at = self.random.usize(..30);
        let id = self.buffers[at];
        match self.random.u8(..40) {
            0 | 1 if self.pins.iter().all(|it| it.0 != id) => {
                self.sim.update(|it| it.release_buffer(id));
                self.buffers[at] = self.new_buffer();
            }
            2 if self.pins.len() < 2 => {
                let tier = Tier::ALL[self.random.usize(..2)];
                self.sim.update(|it| it.pin(id, tier));
                self.pins.push((id, tier));
            }
            3 => self.unpin(),
            4 if self.plans.len() < 6 => {
                let count = self.random.usize(..40);
                let order: Vec<_> = (0..count).map(|it| self.buffers[(at + it) % 30]).collect();
                let kinds = [PlanKind::Declared, PlanKind::Learning, PlanKind::InTurn];
                self.plans.push(self.sim.plan_of_kind(&order, kinds[self.random.usize(..3)]));
            }
            5 if !self.plans.is_empty() => {
                let plan = self.plans.swap_remove(at % self.plans.len());
                self.sim.update(|it| it.remove_plan(plan));
            }
            6 if !self.plans.is_empty() => {
                let (plan, keeps_last) = (self.plans[at % self.plans.len()], self.random.bool());
                self.sim.update(|it| it.next_pass(plan, keeps_last));
            }
            7 => drop(self.sim.update(|it| it.trim())),
            9 | 10 if self.resizes => {
                let number = self.sim.set_device_budget(self.random.usize(24..64) * self.unit);
                self.open.push((number, None));
            }
            8 => self.sim.zeros = self.random.usize(..=10),
            _ => {}
        }
    }

    fn unpin(&mut self) {
        if let Some((id, tier)) = self.pins.pop() {
            self.sim.update(|it| it.unpin(id, tier));
        }
    }

    fn let_go(&mut self) {
        let Some(at) = self.random.choice(0..self.held.len()) else { return };
        match self.held.swap_remove(at) {
            (grant, Goal::Lease(tier, access)) => self.sim.release(&grant.buffers, tier, access),
            (grant, _) => {
                self.sim.check_borrow(&grant);
                self.sim.update(|it| it.buffers_returned(&grant.buffers));
            }
        }
    }
}

fn run(seed: u64, resizes: bool) {
    let mut random = Rng::with_seed(seed);
    let unit = [KIB, MIB, 5 * MIB][random.usize(..3)];
    let (device, host) = (random.usize(24..64) * unit, random.usize(24..200) * unit);
    let (can_spill, is_harsh) = (random.bool(), random.u8(..4) == 0);
    let coding = [Coding::Auto, Coding::Always, Coding::Never][random.usize(..3)];
    let (sim, next) = (Sim::with_coding(device, host, can_spill, coding), 0);
    let (buffers, open, held, pins, plans) = Default::default();
    let mut it = Program { sim, random, unit, resizes, buffers, next, open, held, pins, plans };
    it.buffers = (0..30).map(|_| it.new_buffer()).collect();
    for step in 0..STEPS + 200 {
        let is_ending = step >= STEPS;
        if is_harsh && step % 100 == 0 {
            it.sim.is_disk_full = it.random.bool();
            it.sim.host_memory = it.random.u64(..2 * host as u64);
        }
        if is_ending {
            it.unpin();
        } else {
            it.change_something();
        }
        if !is_ending && it.open.len() < 4 {
            it.ask();
        }
        for _ in 0..it.random.usize(..4) {
            if let Some(work) = it.sim.in_flight.remove(it.random.usize(..=it.sim.in_flight.len()))
            {
                it.sim.end(work);
            }
        }
        it.open.retain(|&(number, goal)| match (it.sim.outcome(number), goal) {
            (None, _) => true,
            (Some(Ok(grant)), Some(goal @ (Goal::Lease(..) | Goal::Borrow))) => {
                it.held.push((grant, goal));
                false
            }
            (Some(Err(error)), _) => {
                let is_due = matches!(error, Error::Empty { .. } | Error::TooLarge { .. })
                    || goal == Some(Goal::Load(Tier::Device))
                    || !can_spill
                    || is_harsh;
                assert!(is_due, "seed {seed}: {goal:?} got {error}");
                false
            }
            _ => false,
        });
        if is_ending || it.random.bool() {
            it.let_go();
        }
        it.sim.pass_time(if step == STEPS + 150 { TIMEOUT } else { Duration::from_millis(3) });
        let peak = it.sim.scheduler.stats().peak(Tier::Host);
        assert!(peak <= host as u64 && it.sim.pinned() <= host / 8 * 9, "seed {seed}");
    }
    let Program { mut sim, buffers, open, held, .. } = it;
    assert!(open.is_empty() && held.is_empty(), "seed {seed}: {open:?} never ended");
    sim.settle();
    sim.run(Goal::Discard, &buffers).unwrap();
    sim.update(|it| it.trim());
    let held = Tier::ALL.map(|tier| sim.scheduler.stats().plain(tier));
    assert_eq!(sim.scheduler.spaces.device.excess(), 0, "seed {seed}");
    assert_eq!((held, sim.pinned()), ([0; 3], 0), "seed {seed}");
}

#[test]
fn every_request_ends_and_no_two_copies_overlap() {
    (0..40).for_each(|seed| run(seed, false));
}

#[test]
fn the_same_holds_while_the_devices_budget_changes() {
    (0..16).for_each(|seed| run(seed, true));
}
