//! Small requests share their I/O, and nothing else.

use std::{os::unix::fs::FileExt, sync::mpsc};

use device_backend::{Device, testing::pattern};

use super::rig::{Arena, Rig, each_config, outcome, small_ring};
use crate::{
    Error, Result,
    file::{CHUNK, Disk, DiskConfig, Done, FileCopy, Memory, Urgency},
};

const LEN: usize = 5000;
const COUNT: usize = 50;

/// Queues a call for each of `COUNT` buffers while the reactor is stopped.
fn queue<T: Send + 'static>(
    rig: &Rig,
    call: impl Fn(usize, Done<T>),
) -> (mpsc::Sender<()>, Vec<impl FnOnce() -> Result<T> + 'static>) {
    let pause = rig.pause();
    let (dones, waits): (Vec<_>, Vec<_>) = (0..COUNT).map(|_| outcome()).unzip();
    dones.into_iter().enumerate().for_each(|(index, done)| call(index, done));
    (pause, waits)
}

fn spill_each(rig: &Rig, from: &Arena) -> Vec<Result<Vec<FileCopy>>> {
    let (pause, waits) = queue(rig, |index, done| {
        let items = vec![from.on_device(index * LEN, LEN)];
        // SAFETY: the arena outlives the waits.
        unsafe { rig.disk.spill(items, Urgency::demand(), done) };
    });
    drop(pause);
    waits.into_iter().map(|wait| wait()).collect()
}

fn load(disk: &Disk, copy: &FileCopy, to: Memory, urgency: Urgency, done: Done<()>) {
    // SAFETY: each test's arena outlives its waits.
    unsafe { disk.load(vec![(copy.clone(), to)], urgency, done) };
}

#[test]
fn queued_small_calls_share_one_io_and_each_gets_its_own_bytes() {
    each_config(|config| {
        let (rig, bytes) = (Rig::new(config), pattern(COUNT * LEN, 1));
        let from = Arena::holding(&rig.device, &bytes);
        let copies: Vec<_> = spill_each(&rig, &from).into_iter().flat_map(Result::unwrap).collect();
        let to = Arena::blank(&rig.device, bytes.len());
        let (pause, waits) = queue(&rig, |index, done| {
            load(&rig.disk, &copies[index], to.on_both(index * LEN, LEN), Urgency::demand(), done);
        });
        drop(pause);
        waits.into_iter().for_each(|wait| wait().unwrap());
        assert!(*to.host == bytes && to.device_bytes() == bytes);
        assert_eq!(*rig.calls.lock().unwrap(), [0, 1]);
    });
}

#[test]
fn a_corrupt_copy_fails_only_its_own_load_even_after_the_disk_is_dropped() {
    let (rig, bytes) = (Rig::new(small_ring()), pattern(COUNT * LEN, 2));
    let from = Arena::holding(&rig.device, &bytes);
    let copies: Vec<_> = spill_each(&rig, &from).into_iter().flat_map(Result::unwrap).collect();
    rig.spill_file().write_all_at(&[!bytes[7 * LEN]], copies[7].locate(0).unwrap().1).unwrap();
    let to = Arena::blank(&rig.device, bytes.len());
    let (pause, waits) = queue(&rig, |index, done| {
        load(&rig.disk, &copies[index], to.on_host(index * LEN, LEN), Urgency::demand(), done);
    });
    drop((rig.disk, pause));
    for (index, wait) in waits.into_iter().enumerate() {
        match wait() {
            Ok(()) => {
                assert!(index != 7 && to.host[index * LEN..][..LEN] == bytes[index * LEN..][..LEN])
            }
            Err(error) => assert!(index == 7 && matches!(error, Error::Corrupt { .. }), "{error}"),
        }
    }
}

#[test]
fn spills_that_fit_succeed_beside_those_that_do_not() {
    let mut rig = Rig::new(small_ring());
    let spill_dirs = vec![(rig.dir.path().to_owned(), 20 * 8192)];
    rig.disk = Disk::start(&rig.device, DiskConfig { spill_dirs, ..small_ring() }).unwrap();
    let results = spill_each(&rig, &Arena::blank(&rig.device, COUNT * LEN));
    assert!(results[..20].iter().all(Result::is_ok));
    let is_full = |it| matches!(it, &Err(Error::DiskFull { asked, .. }) if asked == LEN as u64);
    assert!(results[20..].iter().all(is_full));
}

#[test]
fn raising_any_member_brings_a_merged_load_forward() {
    let raised = Urgency::background();
    let rig = Rig::meddled(Device::auto().unwrap(), small_ring(), {
        let raised = raised.clone();
        move |_, result| {
            raised.raise();
            result
        }
    });
    let source = rig.source("a", &pattern(6 * CHUNK, 3)).0;
    let arena = Arena::blank(&rig.device, 7 * CHUNK);
    let (pause, waits) = queue(&rig, |index, done| {
        let (at, len) = if index == 0 { (CHUNK, 6 * CHUNK) } else { (index * LEN, LEN) };
        let urgency = if index == 9 { raised.clone() } else { Urgency::background() };
        let copy = FileCopy::lent(source.clone(), 0, len);
        load(&rig.disk, &copy, arena.on_device(at, len), urgency, done);
    });
    drop(pause);
    waits.into_iter().for_each(|wait| wait().unwrap());
    assert_eq!(*rig.calls.lock().unwrap(), [0, 0, 0, 1, 0, 0, 0]);
}
