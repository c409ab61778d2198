//! The ring is pinned only for a store that uses files, and can be given back.

use std::sync::{Arc, Weak, mpsc};

use device_backend::{
    Device, PinnedMemory,
    testing::{Call, Faults, pattern},
};

use super::rig::{Arena, Rig, eventually, outcome, small_ring};
use crate::{
    Error,
    file::{CHUNK, DiskConfig, FileCopy, Urgency},
};

/// Its ring has two segments. The receiver gets the one that each I/O has used.
fn rig() -> (Rig, Faults, mpsc::Receiver<Weak<PinnedMemory>>) {
    let (device, faults) = Faults::wrap(&Device::auto().unwrap());
    let config = DiskConfig { ring_bytes: 10 * CHUNK, ..small_ring() };
    let (sender, segments) = mpsc::channel();
    let rig = Rig::meddled(device, config, move |op, result| {
        op.flight.slots.iter().for_each(|it| _ = sender.send(Arc::downgrade(&it.memory)));
        result
    });
    (rig, faults, segments)
}

#[test]
fn the_ring_is_pinned_from_the_first_file_on_and_again_after_a_trim() {
    let ((rig, faults, segments), bytes) = (rig(), pattern(12 * CHUNK, 1));
    let (from, to) = (Arena::holding(&rig.device, &bytes), Arena::blank(&rig.device, bytes.len()));
    let pins = || faults.calls(Call::Register) - 2;
    drop(rig.pause());
    assert_eq!(pins(), 0);
    drop(rig.source("a", &[1]));
    eventually(|| pins() == 2);

    // The trim comes while a job needs the ring, and waits for it.
    let (pause, (done, wait)) = (rig.pause(), outcome());
    // SAFETY: the arena outlives the wait.
    unsafe { rig.disk.spill(vec![from.on_device(0, bytes.len())], Urgency::demand(), done) };
    rig.disk.trim();
    drop(pause);
    let copy = wait().unwrap().remove(0);
    let used: Vec<_> = segments.try_iter().collect();
    assert_eq!(used.len(), 12);
    eventually(|| used.iter().all(|segment| segment.strong_count() == 0));

    rig.load(vec![(copy, to.on_device(0, bytes.len()))]).unwrap();
    eventually(|| pins() == 4);
    assert!(to.device_bytes() == bytes && rig.disk.ring_bytes() == 10 * CHUNK);
}

#[test]
fn a_ring_that_is_refused_fails_the_jobs_that_need_it_and_is_asked_for_again() {
    let ((rig, faults, _), bytes) = (rig(), pattern(CHUNK, 2));
    let arena = Arena::holding(&rig.device, &bytes);
    faults.fail_randomly(Call::Register, 1, 0);
    assert!(matches!(rig.spill(vec![arena.on_device(0, CHUNK)]), Err(Error::Device(_))));
    assert_eq!(rig.disk.spilled_bytes(), 0);
    let in_place = rig.spill(vec![arena.on_host(0, CHUNK)]).unwrap().remove(0);
    faults.clear();
    assert!(rig.load_bytes(&in_place).unwrap() == bytes);
}

#[test]
fn a_ring_that_is_pinned_in_part_still_works() {
    let ((rig, faults, _), bytes) = (rig(), pattern(12 * CHUNK, 3));
    faults.fail_nth(Call::Register, 1);
    let copy = FileCopy::lent(rig.source("a", &bytes).0, 0, bytes.len());
    eventually(|| faults.injected() == 1);
    assert!(rig.load_bytes(&copy).unwrap() == bytes);
}
