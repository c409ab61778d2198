//! What each call does in one process.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::Duration,
};

use device_backend::testing::{
    Gate, pattern,
    weights::{self, Float},
};
use tiered_storage::{
    Cache, Coding, Device, DeviceMemory, Error,
    testing::{Io, IoFaults},
};

use super::{KIB, builder, count_right, files, fill, fresh, key, keys};
use crate::fixture::{Outcome, eventually};

#[test]
fn device_spans_come_back_in_other_pieces_from_the_host_and_from_disk() -> Outcome {
    let (device, dir) = (Device::auto()?, tempfile::tempdir()?);
    let (stream, keys) = (device.stream()?, keys(0..12));
    let open = || Cache::builder(&device, dir.path()).disk_budget(64 << 20).open();
    // Every other page is coded.
    let page = |number: u64| match number % 2 {
        0 => pattern(1200 * KIB, number),
        _ => weights::normal(Float::Bf16, 1200 * KIB, number)[..1200 * KIB].to_vec(),
    };
    let slot = |bytes: &[u8], piece: usize| -> Vec<DeviceMemory> {
        let mut memory = device.alloc(bytes.len()).unwrap();
        stream.write(&mut memory, bytes).unwrap();
        memory.split(piece).unwrap()
    };
    let check = |cache: &Cache| -> Outcome {
        let slots = (0..12).map(|_| slot(&vec![0; 1200 * KIB], 100 * KIB)).collect();
        for (number, pieces) in (0..).zip(cache.load(&keys, slots, &stream).wait()?) {
            let mut bytes = vec![0; 1200 * KIB];
            for (piece, out) in pieces.iter().zip(bytes.chunks_mut(100 * KIB)) {
                stream.read(piece, out)?;
            }
            assert!(bytes == page(number), "page {number}");
        }
        Ok(())
    };
    let cache = open()?;
    cache.put(&keys, (0..12).map(|it| slot(&page(it), 12 * KIB)).collect(), &stream).wait()?;
    check(&cache)?;
    assert_eq!((cache.stats().host_hits, cache.stats().disk_hits), (12, 0));
    drop(cache);
    let cache = open()?;
    check(&cache)?;
    assert_eq!((cache.stats().host_hits, cache.stats().disk_hits), (0, 12));
    Ok(())
}

#[test]
fn pages_of_any_length_last_with_their_labels_under_any_host_budget() -> Outcome {
    let lens = [0, 1, 4095, 4096, 4097, 33 * KIB, 1024 * KIB, 1024 * KIB + 1, 5000 * KIB];
    for (budget, coding) in [(0, Coding::Always), (1 << 20, Coding::Never), (1 << 30, Coding::Auto)]
    {
        let dir = tempfile::tempdir()?;
        let open = || builder(dir.path(), 32).host_budget(budget).coding(coding).open();
        let page = |len: usize| weights::normal(Float::Bf16, len + 2, 1)[..len].to_vec();
        let cache = open()?;
        for len in lens {
            cache.labelled(&len.to_le_bytes())?.insert(len.to_string(), &page(len))?;
        }
        cache.flush().wait()?;
        let stats = cache.stats();
        match coding {
            Coding::Never => assert_eq!(stats.written_stored, stats.written),
            Coding::Always => assert!(stats.written_stored < stats.written / 4 * 3, "{stats:?}"),
            Coding::Auto => assert!(stats.written_stored <= stats.written),
        }
        drop(cache);
        let cache = open()?;
        for len in lens {
            let found = cache.get(len.to_string())?.unwrap();
            assert!(found.bytes == page(len) && found.label == len.to_le_bytes(), "{len}");
        }
        assert!(cache.stats().host_used <= budget);
    }
    Ok(())
}

#[test]
fn a_load_names_the_missing_pages_and_brings_the_others() {
    let (_dir, cache) = fresh(8);
    fill(&cache, 0..4, KIB);
    cache.remove(&[key(2)]).wait().unwrap();
    assert_eq!(cache.longest_prefix(&keys(0..5)), 2);
    assert_eq!(cache.contains(&keys(0..5)), [true, true, false, true, false]);
    let failed = cache.load_host(&keys(0..5), vec![vec![vec![9; KIB]]; 5]).wait().unwrap_err();
    let (error, spans) = failed.into_parts();
    assert!(matches!(&error, Error::PagesMissing { places, .. } if places == &[2, 4]), "{error}");
    let spans = spans.unwrap();
    assert!(spans[3][0] == pattern(KIB, 3) && spans[2][0] == [9; KIB]);
    assert_eq!(cache.stats().misses, 2);
}

#[test]
fn namespaces_never_trade_pages() -> Outcome {
    let (_dir, cache) = fresh(8);
    let (a, ab) = (cache.in_namespace("a")?, cache.in_namespace("ab")?);
    a.insert("bc", b"first")?;
    assert_eq!((ab.get("c")?, ab.get("bc")?, cache.get("abc")?), (None, None, None));
    ab.insert("bc", b"second")?;
    ab.clear().wait()?;
    assert_eq!((a.get("bc")?.unwrap().bytes, ab.get("bc")?), (b"first".to_vec(), None));
    let names: Vec<_> = cache.contents()?.namespaces.into_iter().map(|it| it.name).collect();
    assert_eq!(names, ["a"]);
    Ok(())
}

#[test]
fn stripes_share_the_pages_and_every_file_is_private() -> Outcome {
    let root = tempfile::tempdir()?;
    let [first, second] = ["first", "second"].map(|it| root.path().join(it));
    fill(&builder(&first, 64).stripe(&second).open()?, 0..32, 1024 * KIB);
    let cache = Cache::builder(&Device::host(), &first).open()?;
    assert_eq!(count_right(&cache, 0..32, 1024 * KIB), 32);
    let owner = first.canonicalize()?.as_os_str().len() as u64;
    assert_eq!(super::bytes_in(&second), (16 << 20) + owner);
    for file in files(root.path()) {
        assert_eq!(fs::metadata(&file)?.permissions().mode() & 0o777, 0o600, "{file:?}");
    }
    Ok(())
}

#[test]
fn a_striped_cache_can_be_moved_and_its_copy_leaves_its_pages_alone() -> Outcome {
    let root = tempfile::tempdir()?;
    let [first, moved, copy, disk] =
        ["first", "moved", "copy", "disk"].map(|it| root.path().join(it));
    let open = |path| Cache::builder(&Device::host(), path).open();
    fill(&builder(&first, 64).stripe(&disk).open()?, 0..4, 1024 * KIB);
    assert!(std::process::Command::new("cp").arg("-r").args([&first, &copy]).status()?.success());
    fill(&open(&first)?, 4..32, 1024 * KIB);

    let error = open(&copy).unwrap_err().to_string();
    assert!(error.contains("first; a cache with stripes can be moved but not copied"), "{error}");
    fs::rename(&first, &moved)?;
    assert_eq!(count_right(&open(&moved)?, 0..32, 1024 * KIB), 32);
    assert!(open(&copy).unwrap_err().to_string().contains("moved; a cache with stripes"));
    fill(&builder(&first, 64).stripe(&disk).open()?, 32..40, 1024 * KIB);
    assert_eq!(count_right(&open(&moved)?, 0..32, 1024 * KIB), 32);
    Ok(())
}

#[test]
fn bad_arguments_are_refused_with_their_cause() {
    let (dir, cache) = fresh(1);
    let says = |error: Error, cause: &str| assert!(error.to_string().contains(cause), "{error}");
    says(builder(dir.path(), 0).open().unwrap_err(), "at least 1");
    says(builder("".as_ref(), 1).open().unwrap_err(), "empty path");
    says(
        Cache::builder(&Device::host(), dir.path().join("new")).open().unwrap_err(),
        "disk_budget",
    );
    says(cache.in_namespace(&"n".repeat(1025)).unwrap_err(), "1025");
    says(cache.labelled(&[0; 129]).unwrap_err(), "129");
    says(cache.insert("large", &vec![0; 1 << 20]).unwrap_err(), "raise `disk_budget`");
    says(cache.put_host(&keys(0..2), vec![vec![[0]]]).wait().unwrap_err().into(), "2 keys");
    cache.insert("page", &[1; 8]).unwrap();
    let short = cache.load_host(&["page"], vec![vec![[0; 7]]]).wait();
    says(short.unwrap_err().into(), "has 8 bytes, but its spans have 7");
    assert!(!dir.path().join("new").exists());
}

#[test]
fn a_stalled_stream_times_out_and_the_spans_come_back() -> Outcome {
    let (device, dir) = (Device::auto()?, tempfile::tempdir()?);
    let builder = Cache::builder(&device, dir.path()).disk_budget(1 << 20);
    let (cache, stream) = (builder.timeout(Duration::from_millis(200)).open()?, device.stream()?);
    let (slot, gate) = (device.alloc(KIB)?, Gate::hold(&stream)?);
    let (error, spans) =
        cache.put(&["a"], vec![vec![slot]], &stream).wait().unwrap_err().into_parts();
    gate.open();
    assert!(matches!(error, Error::Timeout { .. }) && spans.is_some(), "{error}");
    assert_eq!(cache.contains(&["a"]), [false]);
    Ok(())
}

#[test]
fn a_hung_disk_times_every_call_out_and_the_cache_works_once_it_is_back() -> Outcome {
    let (dir, faults) = (tempfile::tempdir()?, IoFaults::new());
    fill(&builder(dir.path(), 16).open()?, 0..2, 64 * KIB);
    let settings = || builder(dir.path(), 16).host_budget(256 << 10).io_faults(&faults);
    let open = || settings().timeout(Duration::from_millis(200)).open();
    let (cache, reader) = (open()?, open()?);
    faults.hang();
    let load = reader.load_host(&keys(0..1), vec![vec![vec![7; 64 * KIB]]]);
    let (error, spans) = load.wait().unwrap_err().into_parts();
    assert!(matches!(error, Error::Timeout { .. }), "{error}");
    drop(reader);
    let refusal = (2..20).find_map(|it| cache.insert(key(it), &pattern(64 * KIB, it)).err());
    assert!(matches!(refusal, Some(Error::Timeout { .. })), "{refusal:?}");
    assert!(matches!(cache.flush().wait(), Err(Error::Timeout { .. })));
    assert_eq!(count_right(&cache, 2..3, 64 * KIB), 1);

    faults.clear();
    eventually("a flush ends", || cache.flush().wait().is_ok());
    assert_eq!(count_right(&builder(dir.path(), 16).open()?, 0..3, 64 * KIB), 3);
    assert!(spans.unwrap() == [[vec![7; 64 * KIB]]], "a late read has reached the spans");
    Ok(())
}

#[test]
fn a_large_put_gets_its_turn_among_small_ones_that_outrun_the_disk() -> Outcome {
    let dir = tempfile::tempdir()?;
    let cache = builder(dir.path(), 64).host_budget(1 << 20).open()?;
    let (has_ended, page) = (AtomicBool::new(false), pattern(16 * KIB, 1));
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while !has_ended.load(SeqCst) {
                    cache.put_host(&keys(0..64), vec![vec![page.clone()]; 64]).wait().unwrap();
                }
            });
        }
        eventually("the small puts are under way", || cache.stats().written > 0);
        let large = (0..3).try_for_each(|_| cache.insert("large", &pattern(1 << 20, 2)));
        has_ended.store(true, SeqCst);
        Ok(large?)
    })
}

#[test]
fn coded_forms_lie_within_the_host_budget_even_when_puts_outrun_the_disk() -> Outcome {
    let (dir, budget, len) = (tempfile::tempdir()?, 2 << 20, 256 * KIB);
    let open = || builder(dir.path(), 64).host_budget(budget).coding(Coding::Always).open();
    let (cache, page) = (open()?, weights::normal(Float::Bf16, len, 1));
    cache.insert(key(0), &page)?;
    cache.flush().wait()?;
    assert!(cache.stats().host_peak > len as u64 * 3 / 2);
    cache.put_host(&keys(1..32), vec![vec![page.clone()]; 31]).wait()?;
    cache.flush().wait()?;
    let stats = cache.stats();
    assert!(stats.host_peak <= budget && stats.written_stored < stats.written / 4 * 3, "{stats:?}");

    let cache = open()?;
    assert!(cache.get(key(0))?.unwrap().bytes == page);
    assert!(cache.stats().host_peak > len as u64 * 3 / 2);
    let loaded = cache.load_host(&keys(0..32), vec![vec![vec![0; len]]; 32]).wait()?;
    assert!(loaded.iter().all(|it| it[0] == page) && cache.stats().host_peak <= budget);
    Ok(())
}

#[test]
fn a_failed_write_is_reported_and_never_brings_the_old_page_back() -> Outcome {
    let (dir, faults) = (tempfile::tempdir()?, IoFaults::new());
    let cache = builder(dir.path(), 8).host_budget(0).io_faults(&faults).open()?;
    fill(&cache, 0..2, KIB);
    faults.fail_nth(Io::Write, 0);
    cache.insert(key(0), b"newer")?;
    assert!(matches!(cache.flush().wait(), Err(Error::Io { .. })));
    assert_eq!((cache.get(key(0))?, cache.stats().dropped), (None, 1));

    // A read that fails is a miss, and the page stays for the next.
    faults.fail_randomly(Io::Read, 1, 0);
    assert_eq!((cache.get(key(1))?, cache.stats().damaged), (None, 1));
    faults.clear();
    assert_eq!(count_right(&cache, 1..2, KIB), 1);
    Ok(cache.flush().wait()?)
}

#[tokio::test]
async fn transfers_are_futures() -> Outcome {
    let (_dir, cache) = fresh(8);
    cache.put_host(&["a"], vec![vec![[1, 2], [3, 4]]]).await?;
    cache.flush().await?;
    assert_eq!(cache.load_host(&["a"], vec![vec![[0; 4]]]).await?, [[[1, 2, 3, 4]]]);
    Ok(())
}
