//! Copies, atomics, descriptors, huge pages and devices.

use std::{
    fs::{self, File},
    io,
    os::fd::AsFd,
    sync::atomic::Ordering::{Acquire, Release},
    thread,
    time::{Duration, Instant},
};

use device_backend::{
    Address, SpanCopy,
    testing::{Call, Faults, pattern, skip},
};
use shm_core::{Device, Error, Segment};

use crate::{
    Outcome,
    peer::{LONG, Peer, name, role, say_and_stay},
};

fn contents(segment: &Segment, offset: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    segment.read(offset, &mut bytes).unwrap();
    bytes
}

#[test]
fn copies_and_atomics_stay_inside_the_segment() -> Outcome {
    let (segment, mut expected) = (Segment::builder(5000).anonymous().create()?, vec![0; 5000]);
    for (seed, (offset, len)) in (0..).zip([(0, 5000), (1, 63), (77, 64), (4095, 905), (5000, 0)]) {
        segment.write(offset, &pattern(len, seed))?;
        expected[offset..][..len].copy_from_slice(&pattern(len, seed));
        assert!(
            contents(&segment, 0, 5000) == expected
                && contents(&segment, offset, len) == pattern(len, seed)
        );
    }
    for offset in [4999, 5001, usize::MAX] {
        assert!(matches!(
            segment.write(offset, &[0; 2]),
            Err(Error::OutOfBounds { size: 5000, .. })
        ));
        assert!(segment.read(offset, &mut [0; 2]).is_err());
        // SAFETY: no slice comes of it.
        assert!(unsafe {
            segment.slice(offset, 2).is_err() && segment.slice_mut(offset, 2).is_err()
        });
    }
    assert!(
        segment.atomic_u32(2).is_err()
            && segment.atomic_u64(4).is_err()
            && segment.atomic_u64(5000).is_err()
    );
    segment.atomic_u32(4996)?.store(u32::MAX, Release);
    // SAFETY: nothing writes to the segment meanwhile.
    assert_eq!(unsafe { segment.slice(4996, 4) }?, [0xff; 4]);
    Ok(())
}

#[test]
fn an_anonymous_segment_travels_as_a_descriptor_and_cannot_be_shrunk() -> Outcome {
    if role().is_some() {
        let segment = Segment::from_fd(io::stderr().as_fd().try_clone_to_owned()?)?;
        segment.write(8990, b"from afar")?;
        say_and_stay(segment.len());
        return Ok(());
    }
    let segment = Segment::builder(9000).anonymous().create()?;
    let fd = || segment.as_fd().try_clone_to_owned().unwrap();
    let mut peer = Peer::with("receiver", |command| _ = command.stderr(fd()));
    assert_eq!((peer.says(), segment.name(), segment.holders()?), ("9000".into(), None, 2));
    assert_eq!(contents(&segment, 8990, 9), b"from afar");
    assert!(File::from(fd()).set_len(0).is_err());
    peer.kill();
    assert_eq!(segment.holders()?, 1);
    Ok(())
}

#[test]
fn huge_pages_are_real_where_they_are_reported() -> Outcome {
    let segment = Segment::builder(5 << 20).huge_pages(true).name(name()).create()?;
    segment.write(0, &pattern(5 << 20, 1))?;
    let peer = Segment::attach(&name(), LONG)?;
    assert!(contents(&peer, 0, 5 << 20) == pattern(5 << 20, 1));
    assert!(!Segment::builder(5 << 20).create()?.has_huge_pages());
    if !peer.has_huge_pages() {
        skip("the kernel gives shared memory no huge pages");
        return Ok(());
    }
    let maps = fs::read_to_string("/proc/self/smaps")?;
    let ours =
        maps.split_once(&format!("{:x}-", peer.host_ptr().addr() - 4096)).ok_or("no mapping")?.1;
    let huge = ours.lines().find_map(|line| line.strip_prefix("ShmemPmdMapped:"));
    assert_eq!(huge.map(str::trim), Some("6144 kB"));
    Ok(())
}

#[test]
fn a_kernels_write_through_the_device_pointer_is_seen_by_another_process() -> Outcome {
    const LEN: usize = 1 << 20;
    if role().is_some() {
        let (segment, start) = (Segment::attach(&name(), LONG)?, Instant::now());
        while segment.atomic_u32(LEN)?.load(Acquire) == 0 && start.elapsed() < LONG {
            thread::sleep(Duration::from_millis(1));
        }
        say_and_stay(contents(&segment, 0, LEN) == pattern(LEN, 1));
        return Ok(());
    }
    let (mut peer, device) = (Peer::start("reader"), Device::auto()?);
    let segment = Segment::builder(LEN + 4).name(name()).create()?;
    let (mapped, _again) = (segment.register(&device)?, segment.register(&device)?);
    let (stream, mut source) = (device.stream()?, device.alloc(LEN)?);
    stream.write(&mut source, &pattern(LEN, 1))?;
    // Many small spans are copied by a kernel, and not by the copy engine.
    let span = |at| SpanCopy {
        dst: Address::Device(mapped.device_ptr().add(at)),
        src: Address::Device(source.ptr().add(at)),
        len: 4096,
    };
    if !device.has_kernels() {
        device_backend::testing::skip("the device has no kernels, so only copies wrote");
    }
    // SAFETY: both ranges outlive the wait, and the peer reads only after it.
    let queued =
        unsafe { stream.copy_spans_raw(&(0..LEN).step_by(4096).map(span).collect::<Vec<_>>()) };
    stream.synchronize().and(queued)?;
    mapped.segment().atomic_u32(LEN)?.store(1, Release);
    assert_eq!(peer.says(), "true");
    Ok(())
}

#[test]
fn a_registration_keeps_the_memory_and_a_refused_one_leaves_the_segment_usable() -> Outcome {
    let (device, faults) = Faults::wrap(&Device::auto()?);
    let segment = Segment::builder(4096).anonymous().create()?;
    faults.fail_nth(Call::Register, 0);
    assert!(matches!(segment.register(&device), Err(Error::Device(_))));
    segment.write(0, &[5])?;
    // On a GPU, addresses that were unmapped while still pinned can't be pinned again.
    for _ in 0..20 {
        segment.register(&device)?;
    }
    let mapped = segment.register(&device)?;
    drop(segment);
    // SAFETY: the registration keeps its mapping.
    assert_eq!((unsafe { mapped.host_ptr().read() }, mapped.segment().holders()?), (5, 1));
    Segment::builder(0).anonymous().create()?.register(&device)?;
    Ok(())
}
