//! The right bytes or a typed error, whatever the disk, the kernel and the device do.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    sync::{
        Arc,
        atomic::{AtomicI32, Ordering},
    },
    thread,
    time::{Duration, SystemTime},
};

use device_backend::{
    Device,
    testing::{Call, Faults, pattern, skip},
};

use super::rig::{Arena, Rig, blank, each_config, small_ring};
use crate::{
    Error, FallbackKind,
    file::{
        CHUNK, DiskConfig, FileCopy,
        engine::{Direction, Op},
        probe,
    },
};

fn took(rig: &Rig, kind: FallbackKind) -> usize {
    rig.disk.fallbacks.list().iter().filter(|fallback| fallback.kind() == kind).count()
}

/// A rig whose next call fails with the code that is stored in the cell.
fn failing_once(config: DiskConfig) -> (Rig, Arc<AtomicI32>) {
    let code = Arc::new(AtomicI32::new(0));
    let next = Arc::clone(&code);
    let rig = Rig::meddled(Device::auto().unwrap(), config, move |op, result| {
        match next.swap(0, Ordering::Relaxed) {
            0 => result,
            code => {
                undo(op, 0);
                Err(io::Error::from_raw_os_error(code))
            }
        }
    });
    (rig, code)
}

/// Wipes what a call moved after its first `kept` bytes, as if it had stopped there.
fn undo(op: &Op, kept: usize) {
    let call = op.call();
    let len = call.len - kept;
    match op.direction {
        // SAFETY: the range is the operation's, and the kernel is done with it.
        Direction::Read => unsafe { call.ptr.add(kept).write_bytes(0, len) },
        Direction::Write => {
            let file = File::options().write(true).open(format!("/proc/self/fd/{}", call.fd));
            file.unwrap().write_all_at(&vec![0; len], call.offset + kept as u64).unwrap();
        }
    }
}

/// Makes one system call fail on this thread and on those that it starts.
pub(super) fn refuse(syscall: libc::c_long) -> bool {
    let step =
        |code: u32, jf, k| libc::sock_filter { code: code.try_into().unwrap(), jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, syscall.try_into().unwrap()),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM.cast_unsigned()),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: 4, filter: steps.as_mut_ptr() };
    // SAFETY: the program outlives the call, which copies it.
    unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1u64, 0u64, 0u64, 0u64) == 0
            && libc::prctl(libc::PR_SET_SECCOMP, 2u64, &raw const program) == 0
    }
}

#[test]
fn flipped_bit_is_corrupt_and_never_reaches_the_device() {
    each_config(|config| {
        let rig = Rig::new(config);
        let bytes = pattern(2 * CHUNK + 9, 1);
        let (copy, other) = (rig.spill_bytes(&bytes).unwrap(), rig.spill_bytes(&[3; 9]).unwrap());
        let bad = copy.locate(0).unwrap().1 + CHUNK as u64;
        rig.spill_file().write_all_at(&[bytes[CHUNK + 77] ^ 4], bad + 77).unwrap();

        let arena = Arena::blank(&rig.device, bytes.len());
        for memory in [Arena::on_host, Arena::on_device, Arena::on_both] {
            let result = rig.load(vec![(copy.clone(), memory(&arena, 0, bytes.len()))]);
            assert!(matches!(result, Err(Error::Corrupt { offset, .. }) if offset == bad));
        }
        assert!(arena.device_bytes()[CHUNK..2 * CHUNK] == blank(CHUNK));
        let result = rig.load_bytes(&copy.slice(CHUNK..2 * CHUNK));
        assert!(matches!(result, Err(Error::Corrupt { offset, .. }) if offset == bad));
        assert_eq!(rig.load_bytes(&other).unwrap(), [3; 9]);
    });
}

#[test]
fn lent_file_that_changes_in_place_is_an_error() {
    each_config(|config| {
        let rig = Rig::new(config);
        let changes: [fn(&File) -> io::Result<()>; 4] = [
            |file| file.set_len(0),
            |file| file.set_len(5001),
            |file| file.set_len(20_000),
            |file| file.set_modified(SystemTime::UNIX_EPOCH),
        ];
        let opens = [Rig::source, Rig::cached_source];
        for (change, open) in changes.into_iter().flat_map(|it| opens.map(|open| (it, open))) {
            let (source, path) = open(&rig, "a", &pattern(10_000, 2));
            let copy = FileCopy::lent(source, 100, 9000);
            rig.load_bytes(&copy).unwrap();
            change(&File::options().write(true).open(&path).unwrap()).unwrap();
            let result = rig.load_bytes(&copy);
            assert!(matches!(result, Err(Error::FileChanged { path: named, .. }) if named == path));
        }
    });
}

#[test]
fn range_past_the_end_or_of_another_length_is_refused() {
    let rig = Rig::new(small_ring());
    let (source, _) = rig.source("a", &[1; 100]);
    for offset in [91, u64::MAX] {
        let result = rig.load_bytes(&FileCopy::lent(source.clone(), offset, 10));
        assert!(matches!(result, Err(Error::FileChanged { .. })));
    }
    let arena = Arena::blank(&rig.device, 9);
    let result = rig.load(vec![(FileCopy::lent(source, 0, 10), arena.on_host(0, 9))]);
    assert!(matches!(result, Err(Error::Invalid(_))));
}

#[test]
fn short_and_interrupted_calls_are_continued() {
    each_config(|config| {
        let mut rng = fastrand::Rng::with_seed(3);
        let rig = Rig::meddled(Device::auto().unwrap(), config, move |op, result| {
            let (kept, result) = match (rng.u8(..6), result?) {
                (0, _) => (0, Err(io::Error::from_raw_os_error(libc::EINTR))),
                (1, _) => (0, Err(io::Error::from_raw_os_error(libc::EAGAIN))),
                (2..5, count) => Some(rng.usize(1..=count)).map(|kept| (kept, Ok(kept))).unwrap(),
                (_, count) => (count, Ok(count)),
            };
            undo(op, kept);
            result
        });
        let bytes = pattern(5 * CHUNK + 3, 3);
        let before = rig.disk.fallbacks.list();
        assert!(rig.load_bytes(&rig.spill_bytes(&bytes).unwrap()).unwrap() == bytes);
        for open in [Rig::source, Rig::cached_source] {
            let lent = FileCopy::lent(open(&rig, "a", &bytes).0, 7, bytes.len() - 7);
            assert!(rig.load_bytes(&lent).unwrap() == bytes[7..]);
        }
        assert_eq!(rig.disk.fallbacks.list(), before);
    });
}

#[test]
fn failed_io_is_typed_frees_its_extents_and_a_retry_works() {
    each_config(|config| {
        let (rig, code) = failing_once(config);
        let bytes = pattern(5 * CHUNK, 4);
        code.store(libc::EIO, Ordering::Relaxed);
        assert!(matches!(rig.spill_bytes(&bytes), Err(Error::Io { .. })));
        code.store(libc::ENOSPC, Ordering::Relaxed);
        assert!(matches!(rig.spill_bytes(&bytes), Err(Error::DiskFull { .. })));
        assert_eq!(rig.disk.spilled_bytes(), 0);

        let copy = rig.spill_bytes(&bytes).unwrap();
        code.store(libc::EIO, Ordering::Relaxed);
        assert!(matches!(rig.load_bytes(&copy), Err(Error::Io { action, .. }) if action == "read"));
        assert!(rig.load_bytes(&copy).unwrap() == bytes);
    });
}

#[test]
fn direct_io_that_fails_at_first_use_becomes_buffered() {
    for io_uring in [true, false] {
        let (rig, code) = failing_once(DiskConfig { io_uring, ..small_ring() });
        if took(&rig, FallbackKind::BufferedIo) > 0 || rig.is_in_ram() {
            return skip("the temporary directory has no direct I/O");
        }
        let bytes = pattern(4 * CHUNK + 1, 5);
        code.store(libc::EINVAL, Ordering::Relaxed);
        assert!(rig.load_bytes(&rig.spill_bytes(&bytes).unwrap()).unwrap() == bytes);
        code.store(libc::EINVAL, Ordering::Relaxed);
        let lent = FileCopy::lent(rig.source("a", &bytes).0, 0, bytes.len());
        assert!(rig.load_bytes(&lent).unwrap() == bytes);
        assert!(!lent.locate(0).unwrap().0.is_direct());
        assert_eq!(took(&rig, FallbackKind::BufferedIo), 1);
    }
}

#[test]
fn spill_larger_than_the_disk_is_disk_full_and_takes_nothing() {
    let rig = Rig::new(small_ring());
    let Some(free) = probe(rig.dir.path()).unwrap().free_bytes().filter(|&free| free < 1 << 42)
    else {
        return skip("the temporary directory has too much room");
    };
    let len = 16 * CHUNK;
    let arena = Arena::blank(&rig.device, len);
    let count = 2 * usize::try_from(free).unwrap() / len + 1024;
    let result = rig.spill(vec![arena.on_host(0, len); count]);
    let total = (count * len) as u64;
    assert!(matches!(result, Err(Error::DiskFull { asked, .. }) if asked == total));
    assert_eq!(rig.disk.spilled_peak(), 0);
    assert_eq!(rig.load_bytes(&rig.spill_bytes(&[1]).unwrap()).unwrap(), [1]);
}

#[test]
fn failed_copy_is_reported_only_after_the_copies_before_it() {
    let (device, faults) = Faults::wrap(&Device::auto().unwrap());
    let rig = Rig::meddled(device, small_ring(), |_, result| result);
    let bytes = pattern(300, 6);
    let (from, to) = (Arena::holding(&rig.device, &bytes), Arena::blank(&rig.device, 300));
    let thirds = |arena: &Arena| [0, 100, 200].map(|at| arena.on_device(at, 100)).to_vec();
    faults.fail_nth(Call::Copy, 0);
    assert!(matches!(rig.spill(thirds(&from)), Err(Error::Device(_))));

    let copies = rig.spill(thirds(&from)).unwrap();
    let items: Vec<_> = copies.into_iter().zip(thirds(&to)).collect();
    faults.delay_copies(Duration::from_millis(100));
    // The first third goes by a kernel, if there is one.
    faults.fail_nth(Call::Copy, (!rig.device.has_kernels()).into());
    assert!(matches!(rig.load(items.clone()), Err(Error::Device(_))));
    faults.clear();
    assert_eq!(to.device_bytes()[..100], bytes[..100]);

    rig.load(items.clone()).unwrap();
    assert_eq!(to.device_bytes(), bytes);
    faults.lose_device();
    assert!(matches!(rig.load(items), Err(Error::Device(_))));
}

#[test]
fn refused_system_calls_become_fallbacks() {
    for (syscall, kind) in [
        (libc::SYS_io_uring_setup, FallbackKind::Threads),
        (libc::SYS_io_uring_enter, FallbackKind::Threads),
        (libc::SYS_fallocate, FallbackKind::NoPreallocation),
    ] {
        let device = Device::auto().unwrap();
        let filtered = move || {
            refuse(syscall).then(|| {
                let rig = Rig::meddled(device, small_ring(), |_, result| result);
                (probe(rig.dir.path()).unwrap(), rig)
            })
        };
        let Some((report, rig)) = thread::spawn(filtered).join().unwrap() else {
            return skip("seccomp filters are refused");
        };
        assert_eq!(took(&rig, kind), 1);
        assert!(
            report.to_string().contains("no (")
                && report.fallbacks().iter().any(|f| f.kind() == kind)
        );
        let bytes = pattern(4 * CHUNK + 1, 7);
        assert!(rig.load_bytes(&rig.spill_bytes(&bytes).unwrap()).unwrap() == bytes);
    }
}

#[test]
fn io_uring_refused_after_the_start_is_an_error_and_no_hang() {
    let rig = Rig::new(small_ring());
    if took(&rig, FallbackKind::Threads) > 0 || rig.is_in_ram() {
        return skip("io_uring is refused from the start, or the spill file is in RAM");
    }
    let copy = rig.spill_bytes(&pattern(4 * CHUNK, 8)).unwrap();
    let (sender, filtered) = std::sync::mpsc::channel();
    rig.on_reactor(move || sender.send(refuse(libc::SYS_io_uring_enter)).unwrap());
    if !filtered.recv().unwrap() {
        return skip("seccomp filters are refused");
    }
    assert!(matches!(rig.load_bytes(&copy), Err(Error::Io { .. })));
}
