//! Every request ends, and later ones pass it only for a while.

use std::{collections::VecDeque, time::Duration};

use super::sim::{MIB, Sim, TIMEOUT};
use crate::{
    BufferId, Error,
    Tier::{Device, Host},
    scheduler::waiting::Obstacle,
    state::{
        Access::{Read, Write},
        Goal,
    },
};

const STEP: Duration = Duration::from_millis(2);

/// Reads of `held` steps each, so that one is always alive. Returns the steps that `goal` waits.
fn among_readers(sim: &mut Sim, read: BufferId, held: usize, goal: Goal, id: BufferId) -> usize {
    sim.run(Goal::Lease(Device, Read), &[read]).unwrap();
    let (mut ends, mut asked, waiting) =
        (VecDeque::from([held]), Vec::new(), sim.submit(goal, &[id]));
    for step in 0.. {
        asked.push(sim.submit(Goal::Lease(Device, Read), &[read]));
        sim.settle();
        asked.retain(|&it| sim.outcome(it).map(|_| ends.push_back(step + held)).is_none());
        while ends.pop_front_if(|end| *end <= step).is_some() {
            sim.release(&[read], Device, Read);
        }
        sim.settle();
        if let Some(outcome) = sim.outcome(waiting) {
            return outcome.map(|_| step).unwrap();
        }
        sim.pass_time(STEP);
    }
    unreachable!()
}

#[test]
fn reads_that_overlap_starve_neither_a_writer_nor_a_large_load() {
    for held in [3, 100] {
        for is_write in [true, false] {
            let mut sim = Sim::new(4 * MIB, 16 * MIB, false);
            let [small, large] = [MIB, 4 * MIB].map(|len| sim.buffer_in(Host, len));
            let (access, id) = if is_write { (Write, small) } else { (Read, large) };
            let waited = among_readers(&mut sim, small, held, Goal::Lease(Device, access), id);
            assert!(waited <= 10 + 7 * held, "{waited} steps behind reads of {held}");
        }
    }
}

#[test]
fn the_holder_of_a_lease_gets_another_while_a_writer_waits_for_it() {
    let mut sim = Sim::new(4 * MIB, 0, false);
    let id = sim.buffer_in(Device, MIB);
    sim.run(Goal::Lease(Device, Read), &[id]).unwrap();
    let writer = sim.submit(Goal::Lease(Device, Write), &[id]);
    sim.pass_time(Duration::from_millis(25));
    let second = sim.submit(Goal::Lease(Device, Read), &[id]);
    assert!(sim.outcome(second).is_none());
    sim.pass_time(Duration::from_millis(15));
    assert!(matches!(sim.outcome(second), Some(Ok(_))));
    sim.release(&[id, id], Device, Read);
    assert!(matches!(sim.outcome(writer), Some(Ok(_))));
}

#[test]
fn a_request_fails_at_its_timeout_and_not_before() {
    let mut sim = Sim::new(MIB, MIB, false);
    let [other, held] = [Host, Device].map(|tier| sim.buffer_in(tier, MIB));
    sim.run(Goal::Lease(Device, Write), &[held]).unwrap();
    let [same, room] = [held, other].map(|id| sim.submit(Goal::Lease(Device, Read), &[id]));
    sim.pass_time(TIMEOUT - STEP);
    assert!(sim.outcome(same).is_none() && sim.outcome(room).is_none());
    sim.pass_time(STEP);
    assert!(matches!(sim.outcome(same), Some(Err(Error::Leased { .. }))));
    assert!(matches!(sim.outcome(room), Some(Err(Error::NoRoom { .. }))));
}

#[test]
fn a_turn_that_ends_just_as_a_request_is_parked_lets_it_go_on() {
    let mut sim = Sim::new(MIB, MIB, false);
    let id = sim.buffer_in(Host, MIB);
    let number = sim.submit(Goal::Lease(Device, Write), &[id]);
    sim.update(|it| it.park(*it.requests.keys().next().unwrap(), Obstacle::Turn(it.clock.now())));
    sim.pass_time(Duration::ZERO);
    sim.settle();
    assert!(matches!(sim.outcome(number), Some(Ok(_))));
}

#[test]
fn alarms_do_not_pile_up_while_some_request_always_waits() {
    let mut sim = Sim::new(MIB, 0, false);
    let id = sim.buffer_in(Device, MIB);
    sim.run(Goal::Lease(Device, Read), &[id]).unwrap();
    for _ in 0..100 {
        sim.submit(Goal::Lease(Device, Write), &[id]);
        sim.pass_time(Duration::from_millis(25));
        sim.submit(Goal::Lease(Device, Read), &[id]);
        sim.pass_time(TIMEOUT * 3 / 4);
    }
    assert!(sim.alarms.len() < 10, "{} alarms", sim.alarms.len());
}
