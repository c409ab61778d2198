//! Bytes come from the page cache if it has them, and only then, on cores that rest afterwards.

use std::{
    env,
    fs::File,
    io::{Read, Write},
    ops::Range,
    os::unix::fs::FileExt,
    sync::mpsc,
    thread,
};

use device_backend::{
    Device,
    testing::{Call, Faults, pattern, rerun_current_test, skip},
};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use super::{
    faults::refuse,
    rig::{Arena, Rig, drop_from_cache, eventually, outcome, small_ring},
};
use crate::{
    Error,
    file::{
        CHUNK, Disk, DiskConfig, FileCopy, Urgency,
        engine::Way,
        page_cache::{MARGIN, is_filtered_service},
        syscalls::{self, SYS_CACHESTAT},
        windows::Windows,
    },
    testing::{Io, IoFaults},
};

const MIB: u64 = CHUNK as u64;

/// The least ring that has runs.
fn with_runs() -> DiskConfig {
    DiskConfig { ring_bytes: 32 * CHUNK, ..DiskConfig::default() }
}

fn cached_bytes(file: &File, range: Range<u64>) -> usize {
    let (window, at) = Windows::new(false).around(file, range.start).unwrap();
    let page = rustix::param::page_size();
    let is_cached = |(index, _): &(usize, u64)| {
        syscalls::is_resident(window.as_ptr().wrapping_add(at + index * page), 1).unwrap()
    };
    range.step_by(page).enumerate().filter(is_cached).count() * page
}

/// A file of which all but `cold` is cached, unless the file system can't show that.
fn partly_cached(rig: &Rig, bytes: &[u8], cold: &[Range<u64>]) -> Option<(FileCopy, File)> {
    if is_filtered_service() {
        skip("a filter of systemd's may kill for a look at the cache");
        return None;
    }
    let path = rig.dir.path().join("a");
    // Small writes make small folios, which can be dropped one by one.
    let mut file = File::create(&path).unwrap();
    bytes.chunks(64 << 10).for_each(|part| file.write_all(part).unwrap());
    let file = File::open(&path).unwrap();
    cold.iter().for_each(|range| drop_from_cache(&file, range.clone()));
    let source = rig.disk.source(file.try_clone().unwrap(), &path).unwrap();
    let left: u64 = cold.iter().map(|range| range.end - range.start).sum();
    let len = bytes.len() as u64;
    if !source.data().is_direct() || cached_bytes(&file, 0..len) as u64 != len - left {
        skip("the temporary directory has no direct I/O, or no cache that we can see and drop");
        return None;
    }
    Some((FileCopy::lent(source, 3, bytes.len() - 3), file))
}

#[test]
fn a_partly_cached_file_is_read_from_both_places_whichever_call_tells() {
    let (bytes, device) = (pattern(20 * CHUNK, 1), Device::auto().unwrap());
    let (hole, cold) = (MIB + MIB / 2..MIB + MIB / 2 + (64 << 10), 10 * MIB..16 * MIB);
    let refusals: [&[_]; 3] = [&[], &[SYS_CACHESTAT], &[SYS_CACHESTAT, libc::SYS_mincore]];
    for (refused, io_uring) in refusals.into_iter().zip([true, false, true]) {
        let (device, (sender, reads)) = (device.clone(), mpsc::channel());
        let filtered = move || {
            refused.iter().all(|&call| refuse(call)).then(|| {
                Rig::meddled(device, DiskConfig { io_uring, ..small_ring() }, move |op, result| {
                    sender.send((op.way, op.flight.offset() / MIB)).unwrap();
                    result
                })
            })
        };
        let Some(rig) = thread::spawn(filtered).join().unwrap() else {
            return skip("seccomp filters are refused");
        };
        let Some((copy, file)) = partly_cached(&rig, &bytes, &[hole.clone(), cold.clone()]) else {
            return;
        };
        assert!(rig.load_bytes(&copy).unwrap() == bytes[3..]);

        let from_disk = reads.try_iter().filter_map(|(way, at)| (way == Way::Disk).then_some(at));
        let mut from_disk: Vec<_> = from_disk.collect();
        from_disk.sort_unstable();
        let brought_in = cached_bytes(&file, cold.clone());
        if refused.len() < 2 {
            let gap = (cold.start - MARGIN) / MIB..cold.end / MIB;
            assert_eq!((from_disk, brought_in), ([1].into_iter().chain(gap).collect(), 0));
        } else if !syscalls::file_system(&file).unwrap().is_stacked {
            // A trial read brings its page in, and a quick disk may even make it a hit.
            assert!(brought_in < CHUNK && from_disk.ends_with(&[14, 15, 16, 17, 18, 19]));
            assert!(!from_disk.iter().any(|at| (2..8).contains(at)), "{from_disk:?}");
        }
    }
}

#[test]
fn small_reads_after_a_header_do_not_draw_a_cold_file_into_the_cache() {
    let (rig, bytes, len) = (Rig::new(small_ring()), pattern(16 * CHUNK, 2), 16 * MIB);
    let Some((copy, mut file)) = partly_cached(&rig, &bytes, &[0..MIB, MIB..len]) else { return };
    (0..16).for_each(|_| file.read_exact(&mut [0; 64 << 10]).unwrap());
    let before = cached_bytes(&file, 0..len);
    if before > 4 * CHUNK {
        return skip("this disk reads far ahead");
    }
    let step = 64 << 10;
    let arena = Arena::blank(&rig.device, step);
    for at in (0..8 * CHUNK).step_by(step) {
        rig.load(vec![(copy.slice(at..at + step), arena.on_host(0, step))]).unwrap();
        assert!(*arena.host == bytes[3 + at..][..step]);
    }
    assert_eq!(cached_bytes(&file, 6 * MIB..len), 0);
}

#[test]
fn neighbouring_chunks_share_their_call_and_their_copy() {
    let (device, faults) = Faults::wrap(&Device::auto().unwrap());
    let (rig, bytes) = (Rig::meddled(device, with_runs(), |_, it| it), pattern(48 * CHUNK, 3));
    let copy = FileCopy::lent(rig.cached_source("a", &bytes).0, 5, bytes.len() - 5);
    let arena = Arena::blank(&rig.device, copy.len());
    // Only a ring that is all there has room for runs.
    eventually(|| faults.calls(Call::Register) == 3);
    let counts = || [rig.calls.lock().unwrap().len() as u64, faults.calls(Call::Copy)];
    // The chunks that wait for a slow link are what makes the disk busy enough for runs.
    faults.delay_copies(std::time::Duration::from_millis(1));
    let is_shared = (0..10).any(|_| {
        let before = counts();
        rig.load(vec![(copy.clone(), arena.on_device(0, copy.len()))]).unwrap();
        counts().iter().zip(before).all(|(now, before)| now - before < 40)
    });
    assert!(is_shared && arena.device_bytes() == bytes[5..]);
}

#[test]
fn only_large_jobs_wake_cores_and_all_sleep_again() {
    let Some(rig) = Rig::in_ram(small_ring()) else { return };
    let (small, large) = (pattern(CHUNK / 4, 4), pattern(6 * CHUNK, 5));
    assert!(rig.load_bytes(&rig.spill_bytes(&small).unwrap()).unwrap() == small);
    assert_eq!(rig.disk.cores.threads(), (0, 0));
    assert!(rig.load_bytes(&rig.spill_bytes(&large).unwrap()).unwrap() == large);
    assert!(rig.disk.cores.threads().0 > 0);
    eventually(|| rig.disk.cores.threads().1 == 0);
}

#[test]
fn loads_go_on_while_a_file_in_ram_grows_and_a_drop_strands_no_spill() {
    let Some(rig) = Rig::in_ram(small_ring()) else { return };
    let (small, large) = (pattern(999, 10), pattern(17 * CHUNK, 11));
    let (copy, arena) = (rig.spill_bytes(&small).unwrap(), Arena::holding(&rig.device, &large));
    let file = rig.disk.spill.files[0].clone();
    let growing = file.backing.lock().unwrap();
    let waits = [large.len(), 5, large.len()].map(|len| {
        let (done, wait) = outcome();
        // SAFETY: the arena outlives the waits.
        unsafe { rig.disk.spill(vec![arena.on_host(0, len)], Urgency::demand(), done) };
        wait
    });
    assert!(rig.load_bytes(&copy).unwrap() == small);
    drop((rig.disk, growing));
    for copy in waits.map(|wait| wait().unwrap().remove(0)) {
        let ((data, offset, len), mut found) = (copy.locate(0).unwrap(), vec![0; copy.len()]);
        data.file().read_exact_at(&mut found, offset).unwrap();
        assert!(found == large[..len]);
    }
}

#[test]
fn a_service_is_not_killed_for_a_look_at_the_cache() {
    const CHILD: &str = "MEMLANE_TEST_SERVICE";
    if env::var_os(CHILD).is_none() {
        let output = rerun_current_test().envs([(CHILD, "1"), ("INVOCATION_ID", "1")]).output();
        let output = output.unwrap();
        return assert!(output.status.success(), "{output:?}");
    }
    let filter = SeccompFilter::new(
        [(SYS_CACHESTAT, Vec::new()), (libc::SYS_mincore, Vec::new())].into(),
        SeccompAction::Allow,
        SeccompAction::KillProcess,
        env::consts::ARCH.try_into().unwrap(),
    );
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    if seccompiler::apply_filter_all_threads(&program).is_err() {
        return skip("seccomp filters are refused");
    }
    let (rig, bytes) = (Rig::new(small_ring()), pattern(2 * CHUNK, 12));
    let copy = FileCopy::lent(rig.cached_source("a", &bytes).0, 0, bytes.len());
    assert!(rig.load_bytes(&copy).unwrap() == bytes);
}

#[test]
fn damage_is_caught_wherever_in_a_run_or_a_step_it_lies() {
    let bytes = pattern(24 * CHUNK + 9, 6);
    for rig in [Some(Rig::new(with_runs())), Rig::in_ram(with_runs())].into_iter().flatten() {
        let (copy, file) = (rig.spill_bytes(&bytes).unwrap(), rig.spill_file());
        let (start, arena) = (copy.locate(0).unwrap().1, Arena::blank(&rig.device, bytes.len()));
        let load = |memory: fn(&Arena, _, _) -> _| {
            rig.load(vec![(copy.clone(), memory(&arena, 0, bytes.len()))])
        };
        let places = [0, 17 * CHUNK - 1, 18 * CHUNK + CHUNK / 4, 19 * CHUNK, bytes.len() - 1];
        let memories = [Arena::on_device, Arena::on_both].into_iter().cycle();
        for (at, memory) in places.into_iter().zip(memories) {
            file.write_all_at(&[!bytes[at]], start + at as u64).unwrap();
            let (result, bad) = (load(memory), start + (at / CHUNK * CHUNK) as u64);
            assert!(matches!(result, Err(Error::Corrupt { offset, .. }) if offset == bad), "{at}");
            file.write_all_at(&[bytes[at]], start + at as u64).unwrap();
        }
        load(Arena::on_both).unwrap();
        assert!(*arena.host == bytes && arena.device_bytes() == bytes);

        file.set_len(start + 20 * MIB + 1).unwrap();
        assert!(matches!(load(Arena::on_device), Err(Error::Io { .. })));
    }
}

#[test]
fn injected_faults_reach_the_calls_that_cores_make() {
    let Some(mut rig) = Rig::in_ram(small_ring()) else { return };
    let (faults, bytes) = (IoFaults::new(), pattern(20 * CHUNK + 7, 7));
    let spill_dirs = vec![(rig.dir.path().to_owned(), u64::MAX)];
    let config = DiskConfig { spill_dirs, faults: Some(faults.clone()), ..with_runs() };
    rig.disk = Disk::start(&rig.device, config).unwrap();

    faults.fail_nth(Io::Write, 3);
    assert!(matches!(rig.spill_bytes(&bytes), Err(Error::Io { .. })));
    [Io::Read, Io::Write].into_iter().for_each(|io| faults.shorten_randomly(io, 2, 8));
    let copy = rig.spill_bytes(&bytes).unwrap();
    assert!(rig.load_bytes(&copy).unwrap() == bytes && faults.injected() > 5);
    faults.fail_nth(Io::Read, 3);
    assert!(matches!(rig.load_bytes(&copy), Err(Error::Io { .. })));
}

#[test]
fn cores_that_write_one_file_in_ram_leave_its_bytes_and_checksums() {
    let Some(rig) = Rig::in_ram(with_runs()) else { return };
    let (path, bytes) = (rig.dir.path().join("target"), pattern(20 * CHUNK + 7, 9));
    let (arena, len) = (Arena::holding(&rig.device, &bytes), bytes.len());
    let file = File::create(&path).unwrap();
    let target = rig.disk.target(file, &path, len as u64, vec![0..11, 11..len as u64]).unwrap();
    let items =
        vec![arena.on_host(0, 9 * CHUNK + 1), arena.on_device(9 * CHUNK + 1, 11 * CHUNK + 6)];
    let (done, wait) = outcome();
    // SAFETY: the arena outlives the wait.
    unsafe { rig.disk.write(items, &target, 0, done) };
    wait().and_then(|()| target.finish(&[])).unwrap();
    assert!(Windows::new(true).around(target.data.file(), 0).is_ok());
    assert!(std::fs::read(&path).unwrap() == bytes);
    assert_eq!(target.checksums(), [&bytes[..11], &bytes[11..]].map(crc32fast::hash));
}
