//! Power cuts, damaged files and full disks.

use std::{collections::BTreeMap, fs, io::Write, os::unix::fs::FileExt, path::Path};

use device_backend::testing::{in_own_process, pattern, with_own_tmpfs};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use tiered_storage::Error;

use super::{KIB, builder, bytes_in, count_right, directory_of, fill, fresh, key, keys};
use crate::fixture::Outcome;

const NAMES: [&str; 6] = ["index", "index-wal", "index-shm", "pages", "settings.json", "locks"];

/// Another process reads the files, since closing one here would end SQLite's locks on it.
fn snapshot(dir: &Path) -> Vec<Vec<u8>> {
    let read = |name| std::process::Command::new("cat").arg(dir.join("v1").join(name)).output();
    NAMES.map(|name| read(name).unwrap().stdout).into()
}

#[test]
fn after_a_power_cut_flushed_pages_are_there_and_later_ones_whole_or_absent() -> Outcome {
    let (dir, cache) = fresh(6);
    fill(&cache, 0..20, 10 * KIB);
    let synced = snapshot(dir.path());
    for number in 20..26 {
        cache.insert(key(number), &pattern(10 * KIB, number))?;
        cache.remove(&keys(0..0)).wait()?;
    }
    let written = snapshot(dir.path());
    assert!(synced[0] == written[0], "the log was emptied, which is a sync");
    let (mut rng, mut survivors, mut torn) = (fastrand::Rng::with_seed(1), Vec::new(), 0);
    for _ in 0..24 {
        // Any of the sectors that were written since the sync may have reached the disk.
        let mut mix = |(old, new): (&Vec<u8>, &Vec<u8>)| {
            let (mut bytes, one_in) = (new.clone(), [1, 8, 200, u32::MAX][rng.usize(..4)]);
            for (number, sector) in bytes.chunks_mut(512).enumerate() {
                if rng.u32(..one_in) == 0 {
                    let old = old.get(number * 512..).unwrap_or_default();
                    let kept = old.len().min(sector.len());
                    sector[..kept].copy_from_slice(&old[..kept]);
                    sector[kept..].fill(0);
                }
            }
            bytes
        };
        let files: Vec<_> = synced.iter().zip(&written).map(&mut mix).collect();
        let dir = directory_of(NAMES.into_iter().zip(files.iter().map(Vec::as_slice)));
        let cache = builder(dir.path(), 6).open()?;
        assert_eq!(count_right(&cache, 0..20, 10 * KIB), 20);
        survivors.push(count_right(&cache, 20..26, 10 * KIB));
        torn += cache.stats().damaged;
    }
    assert!(survivors.contains(&0) && survivors.contains(&6) && torn > 0, "{survivors:?}, {torn}");
    Ok(())
}

#[test]
fn a_damaged_log_never_brings_a_replaced_page_back() -> Outcome {
    let (dir, cache) = fresh(6);
    fill(&cache, 0..2, KIB);
    let before = snapshot(dir.path())[1].len();
    cache.insert(key(0), b"newer")?;
    cache.flush().wait()?;
    for is_damaged in [false, true] {
        let mut files = snapshot(dir.path());
        files[1][before + 100] ^= u8::from(is_damaged);
        let dir = directory_of(NAMES.into_iter().zip(files.iter().map(Vec::as_slice)));
        let cache = builder(dir.path(), 6).open()?;
        let found = cache.get(key(0))?.map(|it| it.bytes);
        assert_eq!(found, (!is_damaged).then(|| b"newer".to_vec()));
        fill(&cache, 5..6, KIB);
        drop(cache);
        assert_eq!(count_right(&builder(dir.path(), 6).open()?, 5..6, KIB), 1);
    }
    Ok(())
}

fn a_flush_fails_without(call: i64, file: &str) -> Outcome {
    if !in_own_process(|_| {}) {
        return Ok(());
    }
    let (_dir, cache) = fresh(64);
    fill(&cache, 0..1, KIB);
    let (rules, arch) = (BTreeMap::from([(call, Vec::new())]), std::env::consts::ARCH.try_into()?);
    let refusal = SeccompAction::Errno(libc::EIO.cast_unsigned());
    let filter: BpfProgram =
        SeccompFilter::new(rules, SeccompAction::Allow, refusal, arch)?.try_into()?;
    seccompiler::apply_filter_all_threads(&filter)?;
    cache.insert("a", b"bytes")?;
    let error = cache.flush().wait().unwrap_err();
    assert!(matches!(error, Error::Io { .. }) && error.to_string().contains(file), "{error}");
    Ok(())
}

#[test]
fn a_flush_syncs_the_pages() -> Outcome {
    a_flush_fails_without(libc::SYS_fdatasync, "v1/pages")
}

#[test]
fn a_flush_syncs_the_index() -> Outcome {
    a_flush_fails_without(libc::SYS_fsync, "index")
}

fn survives_damage(rounds: u64) -> Outcome {
    let (dir, cache) = fresh(1);
    fill(&cache, 0..20, 10 * KIB);
    drop(cache);
    let cache = builder(dir.path(), 1).open()?;
    fill(&cache, 20..24, 10 * KIB);
    let (whole, mut losses) = (snapshot(dir.path()), 0);
    for round in 0..rounds {
        let (mut rng, mut files) = (fastrand::Rng::with_seed(round), whole.clone());
        let file = [0, 0, 0, 1, 2, 3, 4][rng.usize(..7)];
        let (bytes, kind) = (&mut files[file], rng.u32(..6));
        match kind {
            0 => bytes.truncate(rng.usize(..bytes.len())),
            _ => (0..kind * kind).for_each(|_| {
                let at = rng.usize(..bytes.len());
                bytes[at] ^= 1 << rng.u32(..8);
            }),
        }
        let dir = directory_of(NAMES.into_iter().zip(files.iter().map(Vec::as_slice)));
        if kind == 5 {
            fs::remove_file(dir.path().join("v1").join(NAMES[file]))?;
        }
        println!("round {round}: damage {kind} to {}", NAMES[file]);
        let cache = builder(dir.path(), 1).host_budget(0).open()?;
        losses += usize::from(count_right(&cache, 0..24, 10 * KIB) < 24);
        fill(&cache, 100..160, 10 * KIB);
        count_right(&cache, 100..160, 10 * KIB);
        cache.verify()?;
        fill(&cache, 200..210, 10 * KIB);
        assert_eq!(count_right(&cache, 200..210, 10 * KIB), 10);
        assert!(bytes_in(dir.path()) <= 1 << 20);
    }
    assert!(losses > 0);
    Ok(())
}

#[test]
fn a_truncated_flipped_or_deleted_file_costs_only_pages() -> Outcome {
    survives_damage(20)
}

#[test]
#[ignore = "slow: damages 400 directories"]
fn any_damage_to_a_file_costs_only_pages() -> Outcome {
    survives_damage(400)
}

#[test]
fn a_damaged_page_is_one_counted_miss_and_the_rest_stay() -> Outcome {
    let dir = tempfile::tempdir()?;
    let cache = builder(dir.path(), 8).host_budget(0).open()?;
    fill(&cache, 0..4, 64 * KIB);
    let file = fs::File::options().write(true).open(dir.path().join("v1/pages"))?;
    file.write_all_at(b"rot", 100)?;
    assert_eq!(count_right(&cache, 0..4, 64 * KIB), 3);
    assert_eq!((cache.stats().damaged, cache.stats().misses), (1, 1));
    assert_eq!(cache.contains(&keys(0..2)), [false, true]);
    file.write_all_at(b"rot", 100 << 10)?;
    let verified = cache.verify()?;
    assert_eq!((verified.pages, verified.damaged), (3, 1));
    Ok(())
}

#[test]
fn files_that_are_deleted_under_two_users_are_made_again_for_both() -> Outcome {
    for name in NAMES.map(|it| format!("v1/{it}")).into_iter().chain(["v1".into()]) {
        let (dir, first) = fresh(8);
        let second = builder(dir.path(), 8).host_budget(0).open()?;
        fill(&first, 0..4, KIB);
        let path = dir.path().join(&name);
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path))?;
        count_right(&second, 0..4, KIB);
        fill(&first, 4..8, KIB);
        assert_eq!(count_right(&second, 4..8, KIB), 4, "{name}");
        let (hold, third) = (first.hold(&keys(4..8)), builder(dir.path(), 8).open()?);
        fill(&third, 100..200, 100 * KIB);
        assert_eq!((hold.len(), count_right(&third, 4..8, KIB)), (4, 4), "{name}");
    }
    Ok(())
}

#[test]
fn a_disk_that_is_smaller_than_the_budget_evicts_and_one_that_is_full_says_so() -> Outcome {
    let dir = tempfile::tempdir()?;
    if !with_own_tmpfs(dir.path(), 8 << 20, |test| _ = test.env("SMALL_DISK", dir.path())) {
        return Ok(());
    }
    let disk = std::path::PathBuf::from(std::env::var_os("SMALL_DISK").unwrap());
    let cache = builder(&disk, 1024).host_budget(0).open()?;
    for first in (0..400).step_by(10) {
        fill(&cache, first..first + 10, 64 * KIB);
        assert_eq!(count_right(&cache, first..first + 10, 64 * KIB), 10);
    }
    assert!(cache.stats().evicted > 200);

    let mut other = fs::File::create(disk.join("other"))?;
    let refusal = (0..100).find_map(|_| {
        assert!(other.write_all(&vec![1; 8 << 20]).is_err());
        cache.insert(key(399), b"newer").unwrap();
        cache.flush().wait().err()
    });
    assert!(matches!(refusal, Some(Error::DiskFull { .. })), "{refusal:?}");
    assert!(cache.get(key(399))?.is_none_or(|it| it.bytes == b"newer"));
    assert_eq!(count_right(&cache, 390..395, 64 * KIB), 5);
    other.set_len(0)?;
    fill(&cache, 400..410, 64 * KIB);
    assert_eq!(count_right(&cache, 400..410, 64 * KIB), 10);
    Ok(())
}
