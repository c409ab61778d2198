//! The right bytes arrive, and no others are touched.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::{FileExt, MetadataExt},
    sync::mpsc,
};

use device_backend::{Device, testing::pattern};

use super::rig::{Arena, Rig, blank, each_config, outcome, small_ring};
use crate::{
    Error,
    file::{CHUNK, Disk, DiskConfig, FileCopy, Memory, Urgency, probe},
};

const LENS: [usize; 11] =
    [0, 1, 4095, 4096, 4097, 256 << 10, CHUNK - 1, CHUNK, 17, CHUNK + 1, 4 * CHUNK + 4097];

/// A place for each length, `skew` bytes past a page boundary and with room after it.
fn places(skew: usize) -> (Vec<(usize, usize)>, usize) {
    let mut end = 0;
    let places = LENS.map(|len| {
        let at = end + skew;
        end = (at + len + 1).next_multiple_of(4096);
        (at, len)
    });
    (places.to_vec(), end)
}

/// Loads the copies, one for each of `LENS`, into every kind of memory, aligned and not.
fn check_loads(rig: &Rig, copies: &[FileCopy], contents: &[&[u8]]) {
    for skew in [0, 3] {
        let (places, size) = places(skew);
        let mut filled = blank(size);
        for (&(at, len), bytes) in places.iter().zip(contents) {
            filled[at..at + len].copy_from_slice(bytes);
        }
        for memory in [Arena::on_host, Arena::on_device, Arena::on_both] {
            let arena = Arena::blank(&rig.device, size);
            let items: Vec<_> = places.iter().map(|&(at, len)| memory(&arena, at, len)).collect();
            let expected = |wanted: bool| if wanted { filled.clone() } else { blank(size) };
            rig.load(copies.iter().cloned().zip(items.clone()).collect()).unwrap();
            assert!(
                *arena.host == expected(!matches!(items[0], Memory::Device { .. })),
                "host, skew {skew}"
            );
            assert!(
                arena.device_bytes() == expected(!matches!(items[0], Memory::Host { .. })),
                "skew {skew}"
            );
        }
    }
}

#[test]
fn spills_of_every_size_come_back_into_every_kind_of_memory() {
    each_config(|config| {
        let rig = Rig::new(config);
        let (host, device) = (Arena::on_host as fn(&Arena, usize, usize) -> _, Arena::on_device);
        for (seed, skew, memory) in [(1, 0, host), (2, 5, host), (3, 1, device)] {
            let (places, size) = places(skew);
            let bytes = pattern(size, seed);
            let arena = Arena::holding(&rig.device, &bytes);
            let items = places.iter().map(|&(at, len)| memory(&arena, at, len));
            let copies = rig.spill(items.collect()).unwrap();
            assert!(*arena.host == bytes && copies[1].source().is_none());
            let contents: Vec<_> = places.iter().map(|&(at, len)| &bytes[at..at + len]).collect();
            check_loads(&rig, &copies, &contents);
        }
    });
}

#[test]
fn unaligned_ranges_of_lent_files_load_up_to_their_last_byte() {
    each_config(|config| {
        let rig = Rig::new(config);
        // With a header of 8192 bytes the fourth item is aligned.
        for header in [14_291, 8192] {
            let bytes = pattern(header + LENS.iter().sum::<usize>(), 4);
            let shards = [rig.source("a", &bytes).0, rig.cached_source("b", &bytes).0];
            let (mut at, mut copies, mut contents) = (header, Vec::new(), Vec::new());
            for (index, len) in LENS.into_iter().enumerate() {
                copies.push(FileCopy::lent(shards[index / 4 % 2].clone(), at as u64, len));
                contents.push(&bytes[at..at + len]);
                at += len;
            }
            assert!(copies[0].source().is_some());
            check_loads(&rig, &copies, &contents);
        }
    });
}

#[test]
fn spans_are_gathered_and_scattered_across_chunks() {
    each_config(|config| {
        let rig = Rig::new(config);
        let (places, size) = places(3);
        let bytes = pattern(size, 7);
        let (from, to) = (Arena::holding(&rig.device, &bytes), Arena::blank(&rig.device, size));
        let backwards: Vec<_> = places.into_iter().rev().collect();
        let copy = rig.spill(vec![from.spans(&backwards)]).unwrap().remove(0);
        let parts: Vec<_> = backwards.iter().map(|&(at, len)| &bytes[at..at + len]).collect();
        assert!(rig.load_bytes(&copy).unwrap() == parts.concat());

        rig.load(vec![(copy, to.spans(&backwards))]).unwrap();
        let mut expected = blank(size);
        for (&(at, len), part) in backwards.iter().zip(parts) {
            expected[at..at + len].copy_from_slice(part);
        }
        assert!(to.device_bytes() == expected);
    });
}

#[test]
fn host_pieces_are_spilled_loaded_and_written_end_to_end() {
    each_config(|config| {
        let rig = Rig::new(config);
        for skew in [0, 3] {
            let (places, size) = places(skew);
            // The first piece holds whole chunks, and the others cut chunks anywhere.
            let backwards: Vec<_> = places.into_iter().rev().collect();
            let bytes = pattern(size, 9);
            let parts: Vec<_> = backwards.iter().map(|&(at, len)| &bytes[at..at + len]).collect();
            let (from, whole) = (Arena::holding(&rig.device, &bytes), parts.concat());
            let copy = rig.spill(vec![from.pieces(&backwards, None)]).unwrap().remove(0);
            assert!(copy.checksum(0).is_some() && rig.load_bytes(&copy).unwrap() == whole);

            let mut on_host = blank(size);
            for (&(at, len), part) in backwards.iter().zip(parts) {
                on_host[at..at + len].copy_from_slice(part);
            }
            for device in [None, Some(1)] {
                let (to, mut on_device) = (Arena::blank(&rig.device, size), blank(size));
                rig.load(vec![(copy.clone(), to.pieces(&backwards, device))]).unwrap();
                if let Some(at) = device {
                    on_device[at..at + whole.len()].copy_from_slice(&whole);
                }
                assert!(*to.host == on_host && to.device_bytes() == on_device);
            }

            let (path, len) = (rig.dir.path().join("target"), whole.len() as u64);
            let file = File::create(&path).unwrap();
            let target = rig.disk.target(file, &path, len, Vec::new()).unwrap();
            let (done, wait) = outcome();
            // SAFETY: the arena outlives the wait.
            unsafe { rig.disk.write(vec![from.pieces(&backwards, None)], &target, 0, done) };
            wait().unwrap();
            assert!(fs::read(&path).unwrap()[..whole.len()] == whole);
        }
    });
}

#[test]
fn chunks_within_one_aligned_piece_are_read_in_place() {
    let (sender, addresses) = mpsc::channel();
    let rig = Rig::meddled(Device::auto().unwrap(), small_ring(), move |op, result| {
        sender.send(op.flight.ptr().addr()).unwrap();
        result
    });
    let copy = FileCopy::lent(rig.source("a", &pattern(4 * CHUNK, 1)).0, 0, 4 * CHUNK);
    let (arena, half) = (Arena::blank(&rig.device, 6 * CHUNK), CHUNK / 2);
    // The second chunk straddles a gap, and the last one two pieces that touch.
    let places = [(4 * CHUNK, 3 * half), (0, 2 * CHUNK), (2 * CHUNK, half)];
    rig.load(vec![(copy, arena.pieces(&places, None))]).unwrap();
    let offsets = addresses.try_iter().map(|it| it.wrapping_sub(arena.host.host_ptr().addr()));
    let mut in_place: Vec<_> = offsets.filter(|&at| at < 6 * CHUNK).collect();
    in_place.sort_unstable();
    assert_eq!(in_place, [half, 3 * half, 4 * CHUNK]);
}

#[test]
fn slices_load_their_part_of_a_copy_and_outlive_it() {
    each_config(|config| {
        let rig = Rig::new(config);
        let bytes = pattern(9 * CHUNK + 5, 8);
        let len = bytes.len() - 3;
        let lent = FileCopy::lent(rig.source("a", &bytes).0, 3, len);
        for copy in [rig.spill_bytes(&bytes[3..]).unwrap(), lent] {
            let ranges = [0..CHUNK, 3 * CHUNK..6 * CHUNK, 8 * CHUNK..len, CHUNK..CHUNK];
            let slices = ranges.clone().map(|range| copy.slice(range));
            drop(copy);
            for (slice, range) in slices.iter().zip(ranges) {
                assert!(rig.load_bytes(slice).unwrap() == bytes[3..][range]);
            }
            let inner = slices[2].slice(CHUNK..CHUNK + 2);
            assert_eq!(rig.load_bytes(&inner).unwrap(), bytes[9 * CHUNK + 3..]);
        }
    });
}

#[test]
fn source_keeps_its_inode_through_a_rename_and_leaves_the_callers_flags() {
    let rig = Rig::new(small_ring());
    let (path, other) = (rig.dir.path().join("model"), rig.dir.path().join("new"));
    let bytes = pattern(10_000, 5);
    fs::write(&path, &bytes).unwrap();
    let mut file = File::open(&path).unwrap();
    fs::write(&other, blank(10_000)).unwrap();
    fs::rename(&other, &path).unwrap();

    let source = rig.disk.source(file.try_clone().unwrap(), &path).unwrap();
    assert_eq!(source.data().is_direct(), probe(rig.dir.path()).unwrap().direct_io().is_ok());
    assert_eq!(rig.load_bytes(&FileCopy::lent(source, 0, 10_000)).unwrap(), bytes);
    let mut unaligned = [0; 3];
    file.read_exact(&mut unaligned).unwrap();
    assert_eq!(unaligned, bytes[..3]);
}

#[test]
fn padding_on_disk_is_zero_and_not_what_the_ring_held() {
    let rig = Rig::new(small_ring());
    drop(rig.spill_bytes(&blank(4 * CHUNK)).unwrap());
    let arena = Arena::holding(&rig.device, &[7; 20]);
    let copies = rig.spill(vec![arena.on_device(0, 10), arena.on_host(10, 10)]).unwrap();
    for copy in &copies {
        let mut block = [1; 4096];
        rig.spill_file().read_exact_at(&mut block, copy.locate(0).unwrap().1).unwrap();
        assert!(block[..10] == [7; 10] && block[10..] == [0; 4086]);
    }
}

#[test]
fn spill_file_is_private_has_no_name_and_reuses_freed_extents() {
    let rig = Rig::new(small_ring());
    let bytes = pattern(5 * CHUNK + 1, 6);
    let kept = rig.spill_bytes(&bytes).unwrap();
    for _ in 0..8 {
        let copy = rig.spill_bytes(&blank(bytes.len())).unwrap();
        drop(copy.clone());
        assert_eq!(rig.disk.spilled_bytes(), 2 * bytes.len() as u64);
    }
    assert!(rig.load_bytes(&kept).unwrap() == bytes);
    drop(kept);
    assert_eq!((rig.disk.spilled_bytes(), rig.disk.spilled_peak()), (0, 2 * bytes.len() as u64));

    let status = rig.spill_file().metadata().unwrap();
    assert_eq!((status.nlink(), status.mode() & 0o777), (0, 0o600));
    assert!(status.len() <= 16 << 20);
    assert_eq!(fs::read_dir(rig.dir.path().join("spill/here")).unwrap().count(), 0);
}

#[test]
fn without_a_spill_directory_only_empty_spills_succeed() {
    let device = Device::auto().unwrap();
    let disk = Disk::start(&device, DiskConfig { ring_bytes: 0, ..small_ring() }).unwrap();
    assert!(!disk.can_spill() && disk.ring_bytes() == 2 * CHUNK);
    let arena = Arena::blank(&device, 9);
    let spill = |items| {
        let (done, wait) = outcome();
        // SAFETY: the arena outlives the wait.
        unsafe { disk.spill(items, Urgency::background(), done) };
        wait().map(|copies| copies.len())
    };
    assert_eq!(spill(vec![]).unwrap(), 0);
    assert_eq!(spill(vec![arena.on_host(0, 0)]).unwrap(), 1);
    assert!(matches!(spill(vec![arena.on_host(0, 9)]), Err(Error::NoSpillDir { asked: 9 })));
}

#[test]
fn probe_agrees_with_a_started_disk_and_names_a_missing_directory() {
    let rig = Rig::new(small_ring());
    let report = probe(&rig.dir.path().join("spill/here")).unwrap();
    assert_eq!(report.fallbacks().len(), rig.disk.fallbacks.list().len());
    assert!(report.alignment().is_power_of_two() && report.to_string().contains("io_uring: "));
    let error = probe(&rig.dir.path().join("absent")).unwrap_err();
    assert!(error.to_string().contains("absent"), "{error}");
}

#[test]
#[ignore = "slow: needs 4 GiB of memory and of disk"]
fn buffer_over_4_gib_round_trips() {
    let rig = Rig::new(DiskConfig::default());
    let len = (4 << 30) + CHUNK + 1;
    let mut host = rig.device.pinned(len).unwrap();
    host.chunks_mut(CHUNK)
        .zip(0..)
        .for_each(|(part, n)| part.copy_from_slice(&pattern(part.len(), n)));
    let copy = rig.spill(vec![Memory::Host { ptr: host.host_ptr(), len }]).unwrap().remove(0);
    host.fill(0);
    rig.load(vec![(copy, Memory::Host { ptr: host.host_ptr(), len })]).unwrap();
    assert!(host.chunks(CHUNK).zip(0..).all(|(part, n)| part == pattern(part.len(), n)));
}
