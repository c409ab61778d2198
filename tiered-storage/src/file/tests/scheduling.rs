//! What reaches the disk in which order, and what outlives what.

use std::{sync::Arc, time::Duration};

use device_backend::{
    Device,
    testing::{Faults, pattern, skip},
};

use super::rig::{Arena, Rig, each_config, outcome, small_ring};
use crate::file::{CHUNK, DiskConfig, FileCopy, Urgency, pace::DEPTH};

#[test]
fn demand_and_raised_jobs_overtake_background_ones() {
    let raised = Urgency::background();
    // The raise comes with the first completion, when all four jobs are queued.
    let rig = Rig::meddled(Device::auto().unwrap(), small_ring(), {
        let raised = raised.clone();
        move |_, result| {
            raised.raise();
            result
        }
    });
    let len = 4 * CHUNK;
    let copy = FileCopy::lent(rig.source("a", &pattern(len, 1)).0, 0, len);
    let arena = Arena::blank(&rig.device, 4 * len);
    let pause = rig.pause();
    let urgencies = [Urgency::background(), Urgency::background(), raised, Urgency::demand()];
    let waits: Vec<_> = (urgencies.into_iter().enumerate())
        .map(|(job, urgency)| {
            let (done, wait) = outcome();
            let items = vec![(copy.clone(), arena.on_device(job * len, len))];
            // SAFETY: the arena outlives the waits.
            unsafe { rig.disk.load(items, urgency, done) };
            wait
        })
        .collect();
    drop(pause);
    waits.into_iter().for_each(|wait| wait().unwrap());
    assert_eq!(*rig.calls.lock().unwrap(), [[3; 4], [2; 4], [0; 4], [1; 4]].concat());
}

#[test]
fn disk_queue_is_filled_across_jobs_before_any_ends() {
    let rig = Rig::new(DiskConfig::default());
    if rig.is_in_ram() {
        return skip("the temporary directory is in RAM");
    }
    // These are too large to be merged, and are read in place, so none waits for the ring.
    let len = CHUNK / 2;
    let copy = FileCopy::lent(rig.source("a", &pattern(len, 2)).0, 0, len);
    let arena = Arena::blank(&rig.device, len * (DEPTH + 5));
    let pause = rig.pause();
    let waits: Vec<_> = (0..DEPTH + 5)
        .map(|job| {
            let ((done, wait), calls) = (outcome(), Arc::clone(&rig.calls));
            let done =
                move |result: crate::Result<()>| done(result.map(|()| calls.lock().unwrap().len()));
            let items = vec![(copy.clone(), arena.on_host(job * len, len))];
            // SAFETY: the arena outlives the waits.
            unsafe { rig.disk.load(items, Urgency::background(), Box::new(done)) };
            wait
        })
        .collect();
    drop(pause);
    let calls_when_done: Vec<_> = waits.into_iter().map(|wait| wait().unwrap()).collect();
    assert!(calls_when_done.iter().all(|&calls| calls >= DEPTH), "{calls_when_done:?}");
}

#[test]
fn small_items_of_one_call_share_their_io() {
    let rig = Rig::new(small_ring());
    let bytes = pattern(200 * 1000, 3);
    let (from, to) = (Arena::holding(&rig.device, &bytes), Arena::blank(&rig.device, bytes.len()));
    let copies = rig.spill((0..200).map(|n| from.on_device(n * 1000, 1000)).collect()).unwrap();
    let items = copies.into_iter().enumerate().map(|(n, copy)| (copy, to.on_both(n * 1000, 1000)));
    rig.load(items.rev().collect()).unwrap();
    assert!(*to.host == bytes && to.device_bytes() == bytes);
    assert_eq!(*rig.calls.lock().unwrap(), [0, 1]);
}

#[test]
fn slow_copies_keep_their_slots_and_outlive_the_disk() {
    each_config(|config| {
        let (device, faults) = Faults::wrap(&Device::auto().unwrap());
        let rig = Rig::meddled(device, config, |_, result| result);
        let bytes = pattern(7 * CHUNK + 5, 4);
        let len = bytes.len();
        let (from, to) = (Arena::holding(&rig.device, &bytes), Arena::blank(&rig.device, len));
        faults.delay_copies(Duration::from_millis(5));

        // The spill's callback starts the load, and then makes the last drop of the disk.
        let ((loaded, wait), disk, target) = (outcome(), Arc::new(rig.disk), to.on_device(0, len));
        let (gate, opened) = std::sync::mpsc::channel::<()>();
        let own = Arc::clone(&disk);
        let spilled = move |copies: crate::Result<Vec<FileCopy>>| {
            let _ = opened.recv();
            // SAFETY: the arena outlives the wait.
            unsafe {
                own.load(vec![(copies.unwrap().remove(0), target)], Urgency::demand(), loaded)
            };
        };
        // SAFETY: the arena outlives the wait.
        unsafe { disk.spill(vec![from.on_device(0, len)], Urgency::demand(), Box::new(spilled)) };
        drop((disk, gate));
        wait().unwrap();
        faults.clear();
        assert!(to.device_bytes() == bytes);
    });
}

#[test]
fn dropped_disk_lets_go_of_its_spill_file() {
    each_config(|config| {
        let rig = Rig::new(config);
        drop(rig.spill_bytes(&[1]).unwrap());
        let file = Arc::downgrade(&rig.disk.spill.files[0]);
        drop(rig);
        let gone = (0..60_000).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            file.strong_count() == 0
        });
        assert!(gone);
    });
}

#[test]
fn panic_in_a_callback_leaves_the_reactor_working() {
    let rig = Rig::new(small_ring());
    rig.on_reactor(|| panic!("on purpose"));
    assert_eq!(rig.load_bytes(&rig.spill_bytes(&[1, 2]).unwrap()).unwrap(), [1, 2]);
}

#[test]
fn threads_that_load_and_spill_at_once_get_their_own_bytes() {
    each_config(|config| {
        let rig = Rig::new(config);
        std::thread::scope(|scope| {
            for seed in 0..4 {
                let rig = &rig;
                scope.spawn(move || {
                    let mut rng = fastrand::Rng::with_seed(seed);
                    for _ in 0..10 {
                        let bytes = pattern(rng.usize(..3 * CHUNK) >> rng.u8(..8), rng.u64(..));
                        assert!(
                            rig.load_bytes(&rig.spill_bytes(&bytes).unwrap()).unwrap() == bytes
                        );
                    }
                });
            }
        });
        assert_eq!(rig.disk.spilled_bytes(), 0);
    });
}
