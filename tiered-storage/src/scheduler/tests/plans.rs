//! What plans load, and what a wrong one costs.

use super::sim::{KIB, MIB, Sim};
use crate::{
    BufferId,
    Tier::{self, Device, File, Host},
    scheduler::{PlanId, PlanKind, Use},
    state::Access::{Read, Write},
};

fn buffers(sim: &mut Sim, tier: Tier, count: usize, len: usize) -> Vec<BufferId> {
    (0..count).map(|_| sim.buffer_in(tier, len)).collect()
}

#[test]
fn a_plan_loads_ahead_into_the_tier_that_is_leased() {
    for (tier, device, host) in [(Device, 32, 0), (Host, 0, 32), (Host, 32, 32)] {
        let mut sim = Sim::new(device * MIB, host * MIB, true);
        let order = buffers(&mut sim, File, 64, MIB);
        sim.plan(&order, false);
        sim.pass(&order, tier);
        let (loaded, misses) = sim.pass(&order, tier);
        assert!(misses == 0 && loaded <= 44 * MIB, "{misses} misses, {loaded} bytes");
        assert!(tier == Device || sim.moved(File, Device) + sim.moved(Device, Host) == 0);
    }
}

#[test]
fn a_learned_plan_does_as_well_as_a_declared_one_and_follows_a_change() {
    let mut sim = Sim::new(32 * MIB, 0, true);
    let mut order = buffers(&mut sim, File, 64, MIB);
    sim.plan(&[], true);
    for _ in 0..2 {
        let (loaded, misses) = (0..4).map(|_| sim.pass(&order, Device)).last().unwrap();
        assert!(misses == 0 && loaded <= 44 * MIB, "{misses} misses, {loaded} bytes");
        fastrand::Rng::with_seed(1).shuffle(&mut order[2..]);
    }
}

#[test]
fn a_wrong_plan_loads_hardly_more_than_is_used() {
    let mut sim = Sim::new(64 * MIB, 0, true);
    let used = buffers(&mut sim, File, 32 * 9, MIB);
    // As a file has them: layers by the letters of their numbers, and each layer's own tensors too.
    let mut layers: Vec<_> = used.chunks(9).enumerate().collect();
    layers.sort_by_key(|(number, _)| number.to_string());
    let by_name = layers.iter().flat_map(|(_, it)| [0, 8, 6, 7, 5, 2, 4, 1, 3].map(|at| it[at]));
    let mut shuffled = used.clone();
    fastrand::Rng::with_seed(2).shuffle(&mut shuffled);
    for wrong in [by_name.collect(), shuffled, used.iter().rev().copied().collect()] {
        let plan = sim.plan(&wrong, false);
        let loaded: usize = (0..3).map(|_| sim.pass(&used, Device).0).sum();
        assert!(loaded <= 3 * used.len() * MIB, "{loaded} bytes");
        sim.update(|it| it.remove_plan(plan));
    }
}

#[test]
fn a_lease_out_of_order_loads_only_its_own_bytes() {
    let mut sim = Sim::new(MIB, 0, true);
    let order = buffers(&mut sim, File, 4096, KIB);
    sim.plan(&order, false);
    sim.pass(&order[..100], Device);
    assert_eq!(sim.pass(&order[3000..3001], Device), (KIB, 1));
    assert_eq!(sim.pass(&order[100..1000], Device).1, 0);
}

#[test]
fn a_model_that_nearly_fits_pins_about_what_it_streams() {
    let (count, len) = (200, 64 * MIB);
    let mut sim = Sim::new(180 * len, count * len, false);
    let order = [buffers(&mut sim, Device, 180, len), buffers(&mut sim, Host, 20, len)].concat();
    sim.plan(&order, true);
    let (loaded, misses) = (0..12).map(|_| sim.pass(&order, Device)).last().unwrap();
    assert!(misses == 0 && loaded <= 24 * len, "{misses} misses, {} loads", loaded / len);
    assert!(sim.pinned() <= 28 * len, "{} are pinned", sim.pinned() / len);
}

#[test]
fn a_learned_plan_forgets_a_buffer_that_has_gone() {
    let mut sim = Sim::new(4 * MIB, 0, true);
    let order = buffers(&mut sim, File, 8, MIB);
    sim.plan(&[], true);
    (0..3).for_each(|_| _ = sim.pass(&order, Device));
    sim.update(|it| it.release_buffer(order[5]));
    let heir = sim.buffer_in(File, 2 * MIB);
    assert_eq!(heir, order[5]);
    order[..5].iter().for_each(|&id| sim.touch(id, Device, Read).unwrap());
    assert_eq!(sim.scheduler.state(heir).tier(), Some(File));
}

/// Two parts whose weights start on the device, as far as they fit, and have no other copy.
fn in_turn(sim: &mut Sim, counts: [usize; 2]) -> [(PlanId, Vec<BufferId>); 2] {
    counts.map(|count| {
        let order = buffers(sim, Device, count, MIB);
        (sim.plan_of_kind(&order, PlanKind::InTurn), order)
    })
}

/// The bytes that have come to the device during one pass.
fn turn(sim: &mut Sim, (plan, order): &(PlanId, Vec<BufferId>)) -> usize {
    sim.update(|it| it.next_pass(*plan, false));
    let (loaded, _) = sim.pass(order, Device);
    sim.update(|it| it.next_pass(*plan, true));
    loaded
}

#[test]
fn the_plan_that_has_the_turn_gets_all_of_the_budget() {
    for (count, most) in [(32, 0), (48, 28 * MIB)] {
        let mut sim = Sim::new(32 * MIB, 128 * MIB, false);
        let [denoiser, encoder] = in_turn(&mut sim, [count, 24]);
        for _image in 0..2 {
            turn(&mut sim, &encoder);
            let loaded = (0..3).map(|_| turn(&mut sim, &denoiser)).last().unwrap();
            assert!(loaded <= most, "{loaded} bytes a pass, of {count} MiB");
            assert!(encoder.1.iter().all(|&id| !sim.scheduler.state(id).is_in(Device)));
        }
    }
}

#[test]
fn it_gets_the_hosts_too() {
    let mut sim = Sim::new(8 * MIB, 24 * MIB, true);
    let parts = [(); 2].map(|()| {
        let order = buffers(&mut sim, File, 24, MIB);
        (sim.plan_of_kind(&order, PlanKind::InTurn), order)
    });
    for part in &parts {
        (0..2).for_each(|_| _ = turn(&mut sim, part));
        let before = sim.moved(File, Device);
        turn(&mut sim, part);
        assert_eq!(sim.moved(File, Device), before);
    }
}

#[test]
fn parts_that_all_fit_the_device_leave_no_copies_on_the_host() {
    let mut sim = Sim::new(8 * MIB, 24 * MIB, true);
    let order = buffers(&mut sim, File, 8, MIB);
    let part = (sim.plan_of_kind(&order, PlanKind::InTurn), order);
    assert_eq!((turn(&mut sim, &part), sim.pinned()), (8 * MIB, 0));
}

#[test]
fn leases_alone_give_a_plan_the_turn() {
    let mut sim = Sim::new(32 * MIB, 128 * MIB, false);
    let [first, second] = in_turn(&mut sim, [32, 32]);
    turn(&mut sim, &first);
    let (_, misses) = sim.pass(&second.1, Device);
    assert!(misses <= 4, "{misses} misses");
    assert_eq!(sim.pass(&second.1, Device), (0, 0));
}

/// How many of the buffers are written back in one pass of writes, and how many of those by the time
/// that their own leases have ended.
fn write_pass(sim: &mut Sim, order: &[BufferId]) -> (usize, usize) {
    let before = sim.moved(Device, Host);
    let has_left = |&&id: &&BufferId| {
        sim.touch(id, Device, Write).unwrap();
        sim.settle();
        !sim.scheduler.state(id).is_in(Device)
    };
    let at_once = order.iter().filter(has_left).count();
    ((sim.moved(Device, Host) - before) / MIB, at_once)
}

#[test]
fn what_streams_through_a_plan_with_writes_leaves_as_soon_as_it_is_written() {
    let mut sim = Sim::new(32 * MIB, 256 * MIB, false);
    let order = buffers(&mut sim, Host, 128, MIB);
    sim.plan(&order, false);
    let (written, at_once) = (0..4).map(|_| write_pass(&mut sim, &order)).last().unwrap();
    assert!(written <= 116 && at_once * 4 >= written * 3, "{at_once} of {written}");
}

#[test]
fn a_plan_with_writes_that_just_fits_comes_to_rest() {
    let mut sim = Sim::new(32 * MIB, 256 * MIB, false);
    let (_others, order) = (buffers(&mut sim, Device, 8, MIB), buffers(&mut sim, Host, 32, MIB));
    sim.plan(&order, false);
    assert_eq!((0..40).map(|_| write_pass(&mut sim, &order)).last(), Some((0, 0)));
}

#[test]
fn a_write_behind_that_finds_no_room_stops_no_prefetch() {
    let mut sim = Sim::new(4 * MIB, 2 * MIB, false);
    let order = buffers(&mut sim, Host, 8, MIB / 4);
    let written = sim.empty(MIB);
    sim.update(|it| it.leave_once_written(written));
    sim.touch(written, Device, Write).unwrap();
    sim.settle();
    assert!(sim.scheduler.state(written).is_in(Device));
    let uses = order.iter().map(|&id| Use { id, len: MIB / 4, tier: Some(Device) });
    sim.update(|it| it.add_plan(&uses.collect::<Vec<_>>(), PlanKind::Declared));
    sim.settle();
    assert!(sim.scheduler.state(order[0]).is_in(Device));
}
