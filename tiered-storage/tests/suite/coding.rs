//! Coded copies: the same bytes over every route, in less room.

use std::fs;

use device_backend::{
    codec::BLOCK,
    testing::{
        Ability, Call, Faults, pattern,
        weights::{Float, every_pattern, mixture, normal},
    },
};
use tiered_storage::{
    Buffer, Coding, DType, Device, Error, FallbackKind, Region, Sleep, Store,
    Tier::{self, Device as OnDevice, File, Host},
};

use crate::{
    bad_disks::{assert_every_route_fails, flip_spilled_bit},
    fixture::{Fixture, MIB, Outcome, eventually},
};

/// Returns from a test on a device that can't code.
macro_rules! coding_or_skip {
    ($it:expr) => {
        if $it.took(FallbackKind::Uncoded) {
            device_backend::testing::skip("the device has no kernels for the code");
            return Ok(());
        }
    };
}

fn bf16(len: usize, seed: u64) -> Vec<u8> {
    normal(Float::Bf16, len, seed)
}

impl Fixture {
    /// What a tier's copies take, as a share of their plain size.
    #[expect(clippy::cast_precision_loss)]
    fn share(&self, tier: Tier) -> f64 {
        let stats = self.store.stats();
        stats.used(tier) as f64 / stats.plain(tier) as f64
    }
}

type Reader = fn(&Fixture, &Buffer) -> Vec<u8>;

const READERS: [(&str, Reader); 5] = [
    ("read", Fixture::contents),
    ("read_host", |_, buffer| buffer.read_host().unwrap().to_vec()),
    ("move_on", |it, buffer| {
        buffer.move_on(OnDevice, &it.stream).wait().unwrap();
        it.contents(buffer)
    }),
    ("scatter", |it, buffer| {
        let spans = vec![it.pieces(&vec![0; buffer.len()], 100_003)];
        it.joined(&it.store.scatter([buffer], spans, &it.stream).wait().unwrap()[0])
    }),
    ("save", |it, buffer| {
        let path = it.dir.path().join("saved");
        let save = it.store.save(&path).tensor("w", DType::U8, [buffer.len()], buffer);
        save.write().wait().unwrap();
        let file = fs::read(path).unwrap();
        safetensors::SafeTensors::deserialize(&file).unwrap().tensor("w").unwrap().data().to_vec()
    }),
];

/// Each takes the bytes from where they are written to where they are read from.
const JOURNEYS: [&[Tier]; 7] = [
    &[OnDevice, Host],
    &[OnDevice, File],
    &[OnDevice, Host, File],
    &[OnDevice, File, Host],
    &[Host, Host],
    &[Host, File],
    &[Host, File, OnDevice, Host],
];

fn assert_every_route_keeps(bytes: &[u8]) -> Outcome {
    let it = Fixture::with(8 * MIB, 16 * MIB, |it| it.coding(Coding::Always));
    coding_or_skip!(it);
    for (journey, (name, read)) in JOURNEYS.iter().flat_map(|it| READERS.map(|read| (it, read))) {
        let buffer = it.holding(journey[0], bytes);
        journey[1..].iter().try_for_each(|&tier| buffer.move_to(tier).wait())?;
        assert!(it.share(journey[journey.len() - 1]) < 1.0, "{journey:?} left it plain");
        assert!(read(&it, &buffer) == bytes, "{name} after {journey:?}");
        buffer.discard().wait()?;
    }
    Ok(())
}

#[test]
fn every_bf16_pattern_survives_every_route() -> Outcome {
    assert_every_route_keeps(&every_pattern(Float::Bf16, 1))
}

#[test]
fn the_patterns_of_the_other_types_survive_every_route() -> Outcome {
    let types = Float::ALL[1..].iter();
    assert_every_route_keeps(&types.map(|&it| every_pattern(it, 2)).collect::<Vec<_>>().concat())
}

#[test]
fn mixtures_and_lengths_that_end_inside_a_block_survive_every_route() -> Outcome {
    assert_every_route_keeps(&bf16(BLOCK + 1, 1))?;
    assert_every_route_keeps(&[bf16(BLOCK, 2), mixture(9 * BLOCK - 1, 2)].concat())?;
    assert_every_route_keeps(&mixture(4 * MIB + BLOCK / 2 + 7, 3))
}

#[test]
fn by_default_weights_shrink_zeros_vanish_and_noise_and_small_buffers_stay() -> Outcome {
    let cases = [
        (bf16(2 * MIB, 1), 0.6..0.695),
        (normal(Float::F32, 2 * MIB, 1), 0.8..0.86),
        (vec![0; 2 * MIB], 0.0..0.001),
        (pattern(2 * MIB, 1), 1.0..1.1),
        (bf16(MIB / 4, 1), 1.0..1.1),
    ];
    let it = Fixture::new(8 * MIB, 8 * MIB);
    coding_or_skip!(it);
    for (bytes, share) in cases {
        for (from, to) in [(OnDevice, Host), (OnDevice, File), (Host, Host), (Host, File)] {
            let buffer = it.holding(from, &bytes);
            buffer.move_to(to).wait()?;
            assert!(share.contains(&it.share(to)), "{} from {from} to {to}", it.share(to));
            let (before, used) = (it.store.stats(), it.store.stats().used(to));
            assert!(it.contents(&buffer) == bytes);
            eventually("the load ends", || buffer.state().moving().is_none());
            let after = it.store.stats();
            assert_eq!(after.moved(to, OnDevice) - before.moved(to, OnDevice), bytes.len() as u64);
            let crossed = after.moved_stored(to, OnDevice) - before.moved_stored(to, OnDevice);
            assert!((used.saturating_sub(511)..=used).contains(&crossed));
            buffer.discard().wait()?;
        }
    }
    Ok(())
}

#[test]
fn never_leaves_every_copy_plain() -> Outcome {
    let it = Fixture::with(2 * MIB, 2 * MIB, |it| it.coding("never".parse().unwrap()));
    let buffer = it.holding(OnDevice, &vec![0; MIB]);
    for tier in [Host, File] {
        buffer.move_to(tier).wait()?;
        assert_eq!(it.store.stats().used(tier), MIB as u64);
    }
    assert!("sometimes".parse::<Coding>().unwrap_err().to_string().contains("\"sometimes\""));
    Ok(())
}

#[test]
fn a_host_budget_holds_more_weights_than_its_size_wherever_they_are_written() -> Outcome {
    for tier in [OnDevice, Host] {
        let it = Fixture::build(MIB, 12 * MIB, |builder, _| builder);
        coding_or_skip!(it);
        let all: Vec<_> = (0..15).map(|seed| it.holding(tier, &bf16(MIB, seed))).collect();
        (0..).zip(&all).for_each(|(seed, buffer)| assert!(it.contents(buffer) == bf16(MIB, seed)));
        assert!(it.store.stats().peak(Host) <= 12 << 20);
    }
    Ok(())
}

#[test]
fn weights_that_fill_the_host_plain_are_all_leased_there_within_its_budget() -> Outcome {
    let lens = [3 * MIB, 4096, MIB + 512, 2 * MIB, 512, 5 * MIB, MIB];
    let budget: usize = lens.iter().sum();
    for (seed, tier) in (0..).zip([OnDevice, Host, OnDevice]) {
        let it = Fixture::build(5 * MIB, budget, |builder, _| builder);
        coding_or_skip!(it);
        let mut all = Vec::new();
        for len in lens {
            let bytes = bf16(len, len as u64);
            all.push((it.holding(tier, &bytes), bytes));
            all[all.len() - 1].0.move_to(Host).wait()?;
        }
        assert!(it.share(Host) < 0.85);
        // No copy can pass through the device, or a disk.
        let on_device = it.store.buffer(5 * MIB)?;
        let _full = on_device.write(&it.stream)?;
        fastrand::Rng::with_seed(seed).shuffle(&mut all);
        let mut leases = Vec::new();
        for (buffer, _) in &all {
            leases.push(buffer.read_host()?);
            assert_eq!(it.store.stats().pinned(), budget as u64);
        }
        assert!(leases.iter().zip(&all).all(|(lease, (_, bytes))| **lease == **bytes));
        assert_eq!(it.store.stats().peak(Host), budget as u64);
    }
    Ok(())
}

/// A coded copy on a host of 2 MiB, in which the first block contradicts itself.
pub(crate) fn damaged(it: &Fixture) -> Buffer {
    let buffer = it.store.buffer(MIB).unwrap();
    let mut lease = buffer.write_host().unwrap();
    lease.copy_from_slice(&bf16(MIB, 1));
    let slab = lease.as_mut_ptr().expose_provenance();
    drop(lease);
    buffer.move_to(Host).wait().unwrap();
    assert!(it.share(Host) < 0.7);
    // SAFETY: the host is one slab, whose second half has the coded copy. Nothing is using it.
    unsafe { std::ptr::with_exposed_provenance_mut::<u8>(slab + MIB).write_bytes(0xff, BLOCK) };
    buffer
}

pub(crate) fn is_damaged<T>(outcome: &Result<T, Error>) -> bool {
    matches!(outcome, Err(Error::Device(device_backend::Error::Damaged)))
}

#[test]
fn a_lease_that_is_handed_out_ahead_of_a_damaged_upload_hears_of_it() -> Outcome {
    let it = Fixture::new(4 * MIB, 2 * MIB);
    coding_or_skip!(it);
    let buffer = damaged(&it);
    // On a busy machine the upload can fail before the lease is handed out.
    assert!(is_damaged(&buffer.read(&it.stream).and_then(|lease| lease.arrived().wait())));
    assert!(is_damaged(&buffer.read(&it.stream)));
    buffer.discard().wait()?;
    let sound = it.holding(OnDevice, &bf16(MIB, 2));
    sound.move_to(Host).wait()?;
    Ok(it.store.acquire([&sound], &it.stream).wait()?.arrived().wait()?)
}

#[test]
fn a_damaged_copy_that_is_decoded_in_place_fails_its_lease_and_is_dropped() -> Outcome {
    let it = Fixture::build(MIB, 2 * MIB, |builder, _| builder);
    coding_or_skip!(it);
    let (buffer, other) = (damaged(&it), it.filled_in(Host, MIB, 1));
    assert!(is_damaged(&buffer.read_host()));
    assert!(matches!(buffer.read_host(), Err(Error::Empty { .. })));
    assert!(it.used()[1] == MIB && it.contents(&other) == pattern(MIB, 1));
    Ok(())
}

#[test]
fn a_half_decoded_copy_is_dropped_though_a_lease_on_its_failed_upload_is_alive() -> Outcome {
    let it = Fixture::build(MIB, 2 * MIB, |builder, _| builder);
    coding_or_skip!(it);
    let (buffer, _other) = (damaged(&it), it.filled_in(Host, MIB, 1));
    // On a busy machine the upload can fail before the lease is handed out.
    let on_device = buffer.read(&it.stream);
    assert!(is_damaged(&on_device) || is_damaged(&on_device.as_ref().unwrap().arrived().wait()));
    assert!(is_damaged(&buffer.read_host()));
    assert!(matches!(buffer.read_host(), Err(Error::Empty { .. })));
    Ok(())
}

#[test]
fn a_checkpoint_is_coded_once_it_is_on_the_host() -> Outcome {
    let it = Fixture::new(4 * MIB, 8 * MIB);
    coding_or_skip!(it);
    let (path, bytes) = (it.dir.path().join("lent"), bf16(2 * MIB + 2, 1));
    fs::write(&path, [&[0; 3], &bytes[..]].concat())?;
    let buffer = it.store.lend_file(&path, Some(3..3 + bytes.len() as u64))?.remove(0);
    assert!(it.contents(&buffer) == bytes);
    eventually("the host's copy is coded", || it.share(Host) < 0.7);
    buffer.move_to(Host).wait()?;
    assert!(it.contents(&buffer) == bytes);
    assert_eq!(it.moved(File, OnDevice), bytes.len());
    Ok(())
}

#[test]
fn lent_memory_of_any_alignment_is_spilled_whole() -> Outcome {
    let (it, bytes) = (Fixture::new(4 * MIB, 4 * MIB), bf16(2 * MIB + 4, 1));
    for (memory, bytes) in it.pieces(&bytes, MIB + 2).into_iter().zip(bytes.chunks(MIB + 2)) {
        let on_host = it.store.lend_host(it.device.register(bytes.to_vec())?)?;
        for buffer in [it.store.lend_device(memory, &it.stream)?, on_host] {
            buffer.move_to(File).wait()?;
            assert!(it.contents(&buffer) == bytes);
        }
    }
    Ok(())
}

#[test]
fn a_copy_that_is_scattered_becomes_plain_and_one_that_is_gathered_stays_so() -> Outcome {
    let (it, bytes) = (Fixture::new(32 * MIB, 64 * MIB), bf16(17 * MIB, 1));
    coding_or_skip!(it);
    let buffer = it.holding(OnDevice, &bytes);
    buffer.move_to(Host).wait()?;
    assert!(it.share(Host) < 0.7 && READERS[3].1(&it, &buffer) == bytes);
    eventually("it is decoded", || it.used()[1] == bytes.len());
    it.store.gather([&buffer], vec![it.pieces(&bytes, MIB)], &it.stream).wait()?;
    buffer.move_to(Host).wait()?;
    assert_eq!(it.used()[1], bytes.len());
    Ok(())
}

#[test]
fn a_failed_kernel_or_copy_keeps_the_source_and_a_failed_survey_leaves_it_plain() -> Outcome {
    let (it, bytes) = (Fixture::new(4 * MIB, 4 * MIB), bf16(MIB, 1));
    coding_or_skip!(it);
    // Down, a survey and the encoder. Up, a copy and the decoder.
    let failures = [
        (OnDevice, Host, 1),
        (OnDevice, File, 1),
        (Host, OnDevice, 0),
        (Host, OnDevice, 1),
        (File, OnDevice, 1),
    ];
    for (from, to, nth) in failures {
        let buffer = it.holding(OnDevice, &bytes);
        buffer.move_to(from).wait()?;
        it.faults.fail_nth(Call::Copy, nth);
        assert!(matches!(buffer.move_to(to).wait(), Err(Error::Device(_))), "{from} to {to}");
        assert_eq!(buffer.state().tier(), Some(from));
        buffer.move_to(to).wait()?;
        assert!(it.contents(&buffer) == bytes);
        buffer.discard().wait()?;
    }
    let buffer = it.holding(OnDevice, &bytes);
    it.faults.fail_nth(Call::Copy, 0);
    buffer.move_to(Host).wait()?;
    assert!(it.used()[1] == MIB && it.took(FallbackKind::Uncoded) && it.contents(&buffer) == bytes);
    Ok(())
}

#[test]
fn a_flipped_bit_in_a_coded_spill_file_is_corrupt_on_every_route() -> Outcome {
    let (it, bytes) = (Fixture::new(8 * MIB, 8 * MIB), bf16(2 * MIB + 16, 1));
    coding_or_skip!(it);
    let buffer = it.holding(OnDevice, &bytes);
    buffer.move_to(File).wait()?;
    assert!(it.share(File) < 0.7);
    // What follows the last block is stored as it is.
    flip_spilled_bit(it.dir.path(), &bytes[2 * MIB..]);
    assert_every_route_fails(&it, &buffer, |error| matches!(error, Error::Corrupt { .. }));
    Ok(())
}

#[test]
fn a_region_sleeps_in_a_budget_that_only_its_coded_size_fits() -> Outcome {
    let it = Fixture::build(0, 12 * MIB, |builder, _| builder.stable_budget(32 << 20));
    coding_or_skip!(it);
    let region = Region::new(&it.store)?;
    let part = region.allocate(16 * MIB)?;
    let mut found = vec![0; part.len()];
    // Each sleep must survey anew, whatever came of the one before.
    let (noise, zeros) = (pattern(16 * MIB, 1), vec![0; 16 * MIB]);
    let half = [&noise[..8 * MIB], &zeros[..8 * MIB]].concat();
    for (bytes, fits) in
        [(&noise, false), (&bf16(16 * MIB, 1), true), (&zeros, true), (&half, true)]
    {
        it.stream.write(&mut part.lease()?, bytes)?;
        match region.sleep(Sleep::Host) {
            Err(Error::TooLarge { .. }) if !fits => assert!(!region.is_asleep()),
            outcome => assert!(outcome.is_ok() && fits, "{outcome:?}"),
        }
        region.wake()?;
        it.stream.read(&part.lease()?, &mut found)?;
        assert!(found == *bytes);
    }

    let (bytes, kept) = (bf16(16 * MIB, 2), 5 * MIB + 3..5 * MIB + 70_000);
    it.stream.write(&mut part.lease()?, &bytes)?;
    region.sleep(Sleep::Host)?;
    region.discard_except(&[(part.ptr().add(kept.start), kept.len())])?;
    region.wake()?;
    it.stream.read(&part.lease()?, &mut found)?;
    assert!(found[kept.clone()] == bytes[kept]);
    Ok(())
}

#[test]
fn a_large_copy_from_disk_is_expanded_on_the_host_in_waves() -> Outcome {
    let it = Fixture::new(48 * MIB, 48 * MIB);
    let (zeros, weights) = (vec![0; 10 * MIB], bf16(20 * MIB, 1));
    for parts in [[&zeros[..], &weights, &[7]], [&weights, &zeros, &zeros]] {
        let bytes = parts.concat();
        let buffer = it.holding(OnDevice, &bytes);
        buffer.move_to(File).wait()?;
        assert!(*buffer.read_host()? == bytes);
    }
    Ok(())
}

#[test]
fn a_device_without_kernels_keeps_copies_plain_and_says_so() -> Outcome {
    let (device, faults) = Faults::wrap(&Device::auto()?);
    faults.hide(Ability::Kernels);
    let store = Store::builder(&device).host_budget(4 << 20).coding(Coding::Always).build()?;
    let buffer = store.buffer(MIB)?;
    drop(buffer.write_host()?);
    buffer.move_to(Host).wait()?;
    let stats = store.stats();
    assert!(stats.fallbacks().iter().any(|it| it.kind() == FallbackKind::Uncoded));
    assert_eq!(stats.used(Host), MIB as u64);
    Ok(())
}
