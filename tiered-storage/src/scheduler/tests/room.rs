//! A store serves what it has room for, however that room is cut up.

use super::sim::{MIB, Sim};
use crate::{
    BufferId, Error,
    Tier::{Device, File, Host},
    space::{
        room::Room,
        slabs::{Shape, SlabId, Slabs},
    },
    state::{
        Access::{Read, Write},
        Goal,
    },
};

/// A host of `count` MiB, in which every other MiB is a hole.
fn half_empty(sim: &mut Sim, count: usize) -> Vec<BufferId> {
    let all: Vec<_> = (0..count).map(|_| sim.buffer_in(Host, MIB)).collect();
    all.iter().step_by(2).for_each(|&id| sim.update(|it| it.release_buffer(id)));
    all.into_iter().skip(1).step_by(2).collect()
}

#[test]
fn a_move_to_a_half_empty_host_takes_its_holes_and_a_lease_joins_the_pieces() {
    let mut sim = Sim::new(8 * MIB, 64 * MIB, false);
    half_empty(&mut sim, 64);
    let large = sim.buffer_in(Device, 8 * MIB);
    sim.run(Goal::MoveTo(Host), &[large]).unwrap();
    assert_eq!(sim.moved(Host, Host), 0);
    sim.touch(large, Host, Read).unwrap();
    assert_eq!((sim.moved(Host, Device), sim.pinned()), (0, 64 * MIB));
}

#[test]
fn a_host_lease_moves_neighbours_out_of_its_way_in_one_slab_or_many() {
    for (count, len) in [(64, 2), (64, 32), (512, 20), (512, 200)] {
        let mut sim = Sim::new(0, count * MIB, false);
        let kept = half_empty(&mut sim, count);
        sim.buffer_in(Host, len * MIB);
        assert!(sim.moved(Host, Host) <= len * MIB && sim.pinned() <= count * MIB);
        kept.into_iter().for_each(|id| sim.touch(id, Host, Read).unwrap());
    }
}

#[test]
fn a_copy_in_pieces_that_has_no_room_to_be_joined_goes_through_another_tier() {
    let mut sim = Sim::new(48 * MIB, 64 * MIB, true);
    let small: Vec<_> = (0..64).map(|_| sim.buffer_in(Host, MIB)).collect();
    for (_, &id) in small.iter().enumerate().filter(|it| it.0 % 4 != 0) {
        sim.update(|it| it.release_buffer(id));
    }
    let large = sim.buffer_in(Device, 40 * MIB);
    sim.run(Goal::MoveTo(Host), &[large]).unwrap();
    sim.touch(large, Host, Read).unwrap();
}

#[test]
fn with_the_disk_full_a_host_lease_sends_its_victim_to_the_device() {
    let mut sim = Sim::new(2 * MIB, 2 * MIB, true);
    let buffers = [File, File, File, Host, Host].map(|tier| sim.buffer_in(tier, MIB));
    sim.is_disk_full = true;
    for id in buffers.into_iter().cycle().take(15) {
        sim.touch(id, Host, Read).unwrap();
    }
}

#[test]
fn a_host_that_refuses_memory_sends_buffers_to_disk_or_gives_its_error() {
    for can_spill in [true, false] {
        let mut sim = Sim::new(0, 1 << 40, can_spill);
        sim.host_memory = 100 << 20;
        let mut write = || {
            let id = sim.empty(8 * MIB);
            sim.touch(id, Host, Write)
        };
        match (0..30).try_for_each(|_| write()) {
            Ok(()) => assert!(can_spill),
            Err(error) => assert!(
                !can_spill && matches!(&error, Error::Invalid(it) if it == "the host is full"),
                "{error}"
            ),
        }
        assert_eq!(sim.scheduler.stats().used(Host), 96 << 20);
    }
}

#[test]
fn small_buffers_find_their_slab_pinned_ahead_and_a_trim_gives_it_back() {
    let mut sim = Sim::new(0, 1 << 40, false);
    assert_eq!(sim.pinned(), 0);
    let mut buffers = vec![sim.buffer_in(Host, MIB)];
    for _ in 0..200 {
        buffers.push(sim.empty(MIB));
        let number = sim.submit(Goal::Lease(Host, Write), &buffers[buffers.len() - 1..]);
        let zeroing = sim.in_flight.pop_back().unwrap();
        sim.end(zeroing);
        assert!(sim.outcome(number).is_some(), "it waits for memory");
        sim.release(&buffers[buffers.len() - 1..], Host, Write);
        sim.settle();
    }
    assert_eq!(sim.pinned(), 224 * MIB);
    sim.run(Goal::Discard, &buffers[1..]).unwrap();
    assert_eq!((sim.update(|it| it.trim()).len(), sim.pinned()), (6, 32 * MIB));
}

#[test]
fn a_hint_loads_from_disk_though_the_host_refuses_memory_for_a_copy() {
    let mut sim = Sim::new(4 * MIB, 64 * MIB, true);
    let id = sim.buffer_in(File, MIB);
    sim.update(|it| it.trim());
    sim.host_memory = 0;
    let number = sim.hint(&[id]);
    sim.settle();
    sim.outcome(number).unwrap().unwrap();
    assert_eq!(sim.scheduler.state(id).tier(), Some(Device));
}

/// A walk that changed slabs could come back to its start, and never end.
#[test]
fn a_neighbour_in_pieces_is_met_in_the_same_slab() {
    let (mut slabs, len) = (Slabs::new(96 << 20, None), 2 << 20);
    let mut rooms: Vec<_> =
        (0..48).map(|id| slabs.alloc(BufferId(id), len, Shape::OnePiece).unwrap()).collect();
    rooms.iter_mut().step_by(2).for_each(|room| slabs.free(std::mem::take(room)));
    rooms.push(slabs.alloc(BufferId(48), 24 * len, Shape::Any).unwrap());
    let room_of = |id: BufferId| -> &Room { &rooms[id.index()] };
    assert!(rooms[48].iter().any(|it| SlabId::of(it.offset()) != SlabId::of(0)));
    for extent in rooms.iter().flat_map(|room| room.iter()) {
        if let Some((_, next)) = slabs.neighbour(extent, 1, room_of) {
            assert_eq!(next.offset(), extent.range().end);
        }
    }
}
