//! Which copies are coded and when. A survey here finds that a buffer takes 0.7 of its size.

use super::sim::{MIB, Sim, Work};
use crate::{
    BufferId, Coding, Error,
    Tier::{Device, File, Host},
    state::{
        Access::{Read, Write},
        Goal,
    },
};

const LEN: usize = 10 * MIB;

fn auto(device: usize, host: usize, can_spill: bool) -> Sim {
    Sim::with_coding(device, host, can_spill, Coding::Auto)
}

fn is_coded(sim: &Sim, id: BufferId) -> bool {
    sim.scheduler.entries[id].coded.has(Host)
}

#[test]
fn a_writer_that_outruns_the_coder_waits_and_the_budget_holds_more() {
    let mut sim = auto(0, 8 * LEN, false);
    for _ in 0..10 {
        let id = sim.empty(LEN);
        let request = sim.submit(Goal::Lease(Host, Write), &[id]);
        // The newest work ends first, so coding gets its turn only if nothing else can go on.
        while sim.outcome(request).map(Result::unwrap).is_none() {
            let work = sim.in_flight.pop_back().expect("something is under way");
            sim.end(work);
        }
        sim.release(&[id], Host, Write);
    }
    sim.settle();
    assert_eq!(sim.scheduler.stats().plain(Host), 10 * LEN as u64);
}

#[test]
fn room_for_one_recoding_serves_them_all_in_turn() {
    let mut sim = auto(0, 5 * LEN, false);
    let all = [(); 4].map(|()| sim.empty(LEN));
    all.iter().for_each(|&id| drop(sim.run(Goal::Lease(Host, Write), &[id]).unwrap()));
    sim.release(&all, Host, Write);
    sim.settle();
    assert_eq!(all.map(|id| is_coded(&sim, id)), [true; 4]);
}

#[test]
fn copies_that_are_coded_one_by_one_pin_little_more_than_they_take() {
    let mut sim = auto(0, 1 << 40, false);
    (0..100).for_each(|_| _ = sim.buffer_in(Host, LEN));
    assert!(sim.pinned() < 80 * LEN, "{} MiB", sim.pinned() / MIB);
}

#[test]
fn a_recoding_holds_up_no_upload_and_no_eviction_from_the_device() {
    let mut sim = auto(LEN, 4 * LEN, false);
    let (id, other) = (sim.empty(LEN), sim.empty(LEN));
    sim.run(Goal::Lease(Host, Write), &[id]).unwrap();
    sim.release(&[id], Host, Write);
    let recoding = loop {
        match sim.in_flight.pop_front().unwrap() {
            work @ Work::Recode(_) => break work,
            work => sim.end(work),
        }
    };
    sim.touch(id, Device, Read).unwrap();
    sim.touch(other, Device, Write).unwrap();
    sim.run(Goal::Discard, &[other]).unwrap();

    // The first room stays for as long as an upload reads it.
    sim.submit(Goal::Lease(Device, Read), &[id]);
    sim.end(recoding);
    assert!(!is_coded(&sim, id));
    sim.settle();
    assert!(is_coded(&sim, id));
}

#[test]
fn a_move_to_the_device_starts_beside_a_survey_and_spares_the_encoding() {
    let mut sim = auto(LEN, 4 * LEN, false);
    let id = sim.empty(LEN);
    sim.run(Goal::Lease(Host, Write), &[id]).unwrap();
    sim.release(&[id], Host, Write);
    let request = sim.submit(Goal::MoveTo(Device), &[id]);
    let Some(upload @ Work::Batch(_)) = sim.in_flight.pop_back() else { panic!("no upload") };
    sim.end(upload);
    assert_eq!(sim.scheduler.stats().used(Host), LEN as u64, "the survey still reads it");
    sim.settle();
    assert!(
        sim.outcome(request).unwrap().is_ok() && sim.scheduler.stats().peak(Host) == LEN as u64
    );
}

#[test]
fn a_borrow_holds_up_no_decoding_and_keeps_the_room_that_it_reads() {
    let mut sim = auto(0, 4 * LEN, false);
    let id = sim.buffer_in(Host, LEN);
    let (borrow, coded) = (sim.run(Goal::Borrow, &[id]).unwrap(), sim.scheduler.stats().used(Host));
    sim.touch(id, Host, Read).unwrap();
    assert_eq!(sim.scheduler.stats().used(Host), coded + LEN as u64);
    sim.update(|it| it.buffers_returned(&borrow.buffers));
    assert_eq!(sim.scheduler.stats().used(Host), LEN as u64);
}

#[test]
fn loads_that_do_not_shrink_fill_the_host_while_they_are_surveyed() {
    let mut sim = auto(4 * LEN, 3 * LEN, true);
    sim.zeros = 0;
    for id in [(); 3].map(|()| sim.buffer_in(File, LEN)) {
        // As for a checkpoint's tensor, nothing is known of it.
        sim.update(|it| it.forget_finding(id));
        sim.submit(Goal::Lease(Device, Read), &[id]);
        while let Some(at) = sim.in_flight.iter().position(|it| !matches!(it, Work::Survey(..))) {
            let work = sim.in_flight.remove(at).unwrap();
            sim.end(work);
        }
    }
    assert_eq!(sim.scheduler.stats().used(Host), 3 * LEN as u64);
}

#[test]
fn bytes_that_do_not_shrink_are_surveyed_once() {
    let mut sim = auto(LEN, 4 * LEN, true);
    sim.zeros = 0;
    let id = sim.buffer_in(Host, LEN);
    for _ in 0..3 {
        sim.touch(id, Device, Read).unwrap();
        sim.run(Goal::MoveTo(Host), &[id]).unwrap();
    }
    sim.run(Goal::MoveTo(File), &[id]).unwrap();
    assert_eq!((sim.surveys, sim.moved(Host, Host)), (1, 0));
}

#[test]
fn a_copy_stays_plain_for_as_long_as_it_is_leased_on_the_host() {
    let mut sim = auto(LEN, 4 * LEN, false);
    let id = sim.buffer_in(Host, LEN);
    assert!(is_coded(&sim, id));
    for _ in 0..3 {
        sim.touch(id, Host, Read).unwrap();
        sim.touch(id, Device, Write).unwrap();
        sim.run(Goal::MoveTo(Host), &[id]).unwrap();
    }
    assert_eq!((sim.moved(Host, Host), is_coded(&sim, id)), (LEN, false));
    sim.touch(id, Device, Read).unwrap();
    assert!(is_coded(&sim, id));
}

#[test]
fn a_set_is_held_against_the_budget_at_its_coded_size_before_anything_moves() {
    for (zeros, fits) in [(3, true), (2, false)] {
        let mut sim = auto(4 * LEN, 3 * LEN, false);
        sim.zeros = zeros;
        let set = [(); 4].map(|()| sim.buffer_in(Device, LEN));
        let outcome = sim.run(Goal::MoveTo(Host), &set).map(drop);
        assert!(matches!((fits, &outcome), (true, Ok(())) | (false, Err(Error::TooLarge { .. }))));
        assert_eq!(sim.moved(Device, Host), usize::from(fits) * 4 * LEN);
    }
}

#[test]
fn after_a_coded_upload_has_failed_a_lease_waits_for_the_outcome_of_the_next() {
    let mut sim = auto(LEN, 4 * LEN, false);
    let id = sim.buffer_in(Host, LEN);
    for _ in 0..2 {
        let lease = sim.submit(Goal::Lease(Device, Read), &[id]);
        let was_promised = sim.outcome(lease).map(|_| sim.release(&[id], Device, Read)).is_some();
        let Some(Work::Batch(upload)) = sim.in_flight.pop_front() else { panic!("no upload") };
        sim.update(|it| it.batch_ended(upload, Err(device_backend::Error::Damaged.into())));
        if !was_promised {
            return assert!(matches!(sim.outcome(lease), Some(Err(Error::Device(_)))));
        }
    }
    panic!("both leases were handed out");
}
