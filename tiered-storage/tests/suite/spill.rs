//! Spill directories, and the ways to and from them.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use device_backend::testing::skip;
use tiered_storage::{
    Error, FallbackKind, Tier,
    testing::{Io, IoFaults},
};

use crate::{
    fixture::{Fixture, MIB, Outcome, eventually},
    sandbox::{fill, on_small_disk, open_files_in},
};

/// The MiB of disk that the spill files in `dir` take.
fn taken(dir: &Path) -> u64 {
    open_files_in(dir)
        .filter_map(|link| fs::metadata(link).ok())
        .map(|file| file.blocks() / 2048)
        .sum()
}

fn with_quotas(quotas: &[usize]) -> Fixture {
    Fixture::build(32 * MIB, 0, |builder, dir| {
        (0..).zip(quotas).fold(builder, |it, (n, &quota)| {
            it.spill_dir_with_quota(dir.path().join(format!("{n}")), (quota * MIB) as u64)
        })
    })
}

#[test]
fn large_and_small_buffers_are_striped_over_the_directories() -> Outcome {
    for (count, len) in [(1, 24 * MIB - 5), (2400, 10_000)] {
        let it = with_quotas(&[64; 3]);
        let buffers: Vec<_> = (0..count).map(|seed| it.filled(len, seed)).collect();
        it.store.move_to(&buffers, Tier::File).wait()?;
        // Space that is reserved ahead reads as zeros, and the data doesn't.
        for dir in ["0", "1", "2"] {
            let data = open_files_in(&it.dir.path().join(dir))
                .flat_map(|link| fs::read(link).unwrap())
                .filter(|&byte| byte != 0);
            assert!((6 * MIB..10 * MIB).contains(&data.count()), "{count} buffers in {dir:?}");
        }
        (0..).zip(&buffers).for_each(|(seed, buffer)| it.assert_holds(buffer, seed));
    }
    Ok(())
}

#[test]
fn quotas_are_used_to_the_last_block_and_never_exceeded() -> Outcome {
    let it = with_quotas(&[2, 0, 9]);
    assert_eq!(it.store.stats().budget(Tier::File), 11 * MIB as u64);
    let (large, small) = (it.filled_in(Tier::File, 10 * MIB, 1), it.filled_in(Tier::File, MIB, 2));
    let extra = it.filled(1, 3);
    let error = extra.move_to(Tier::File).wait().unwrap_err();
    assert!(matches!(error, Error::DiskFull { asked: 1, free: 0, .. }), "{error}");
    let taken = ["0", "1", "2"].map(|dir| taken(&it.dir.path().join(dir)));
    assert!(taken[0] <= 2 && taken[1] == 0 && taken[2] <= 9, "{taken:?}");

    drop(small);
    extra.move_to(Tier::File).wait()?;
    it.assert_holds(&large, 1);
    it.assert_holds(&extra, 3);
    Ok(())
}

#[test]
fn a_full_disk_leaves_the_work_to_the_other_directory() -> Outcome {
    let Some(small) = on_small_disk(8 * MIB) else { return Ok(()) };
    let it = Fixture::with(16 * MIB, 0, |it| it.spill_dir(&small));
    assert!(it.took(FallbackKind::SpillInRam));
    let _filler = fill(&small);
    for seed in 0..3 {
        it.assert_holds(&it.filled_in(Tier::File, 12 * MIB, seed), seed);
    }
    Ok(())
}

#[test]
fn disk_space_goes_back_from_around_the_data_that_stays() -> Outcome {
    let it = Fixture::new(32 * MIB, 0);
    if it.took(FallbackKind::NoPreallocation) {
        skip("the file system can't punch holes");
        return Ok(());
    }
    let [before, kept, after] =
        [(20, 1), (2, 2), (20, 3)].map(|(len, seed)| it.filled_in(Tier::File, len * MIB + 1, seed));
    assert!(taken(it.dir.path()) >= 42);
    drop((before, after));
    eventually("the space goes back", || taken(it.dir.path()) <= 3);
    it.assert_holds(&it.filled_in(Tier::File, 30 * MIB, 4), 4);
    it.assert_holds(&kept, 2);
    Ok(())
}

#[test]
fn injected_failures_are_errors_and_short_calls_are_not() {
    for direct_io in [true, false] {
        let faults = IoFaults::new();
        let it = Fixture::with(8 * MIB, 0, |it| it.direct_io(direct_io).io_faults(&faults));
        let buffer = it.filled(3 * MIB + 5, 1);
        faults.fail_nth(Io::Write, 2);
        assert!(matches!(buffer.move_to(Tier::File).wait(), Err(Error::Io { .. })));
        buffer.move_to(Tier::File).wait().unwrap();
        faults.fail_nth(Io::Read, 1);
        assert!(matches!(buffer.read(&it.stream), Err(Error::Io { .. })));
        it.assert_holds(&buffer, 1);
        assert_eq!(faults.injected(), 2);

        faults.shorten_randomly(Io::Read, 2, 1);
        faults.shorten_randomly(Io::Write, 2, 2);
        for seed in 2..6 {
            it.assert_holds(&it.filled_in(Tier::File, 3 * MIB + 5, seed), seed);
        }
        assert!(faults.injected() > 10);
    }
}
