//! Budgets, and which pages stay within them.

use std::collections::HashMap;

use device_backend::testing::pattern;
use tiered_storage::{Cache, Error};

use super::{KIB, builder, bytes_in, count_right, fill, fresh, key, keys};
use crate::fixture::Outcome;

#[test]
fn a_full_cache_takes_pages_of_all_sizes_within_both_budgets() -> Outcome {
    let (dir, mut rng) = (tempfile::tempdir()?, fastrand::Rng::with_seed(1));
    let cache = builder(dir.path(), 4).host_budget(1 << 20).open()?;
    for number in 0..400 {
        let most = [1, 8 * KIB, 64 * KIB, 600 * KIB][rng.usize(..4)];
        let len = rng.usize(..=most);
        cache.insert(key(number), &pattern(len, number))?;
        assert_eq!(count_right(&cache, number..number + 1, len), 1);
        assert!(bytes_in(dir.path()) <= 4 << 20);
    }
    cache.flush().wait()?;
    let stats = cache.stats();
    assert!(stats.host_peak <= 1 << 20 && stats.evicted > 200 && stats.dropped == 0, "{stats:?}");
    Ok(())
}

#[test]
fn pages_that_nearly_fill_the_cache_are_written_one_by_one() -> Outcome {
    let (_dir, cache) = fresh(8);
    for number in 0..4 {
        cache.insert(key(number), &pattern(2500 * KIB, number))?;
    }
    cache.flush().wait()?;
    assert_eq!((count_right(&cache, 2..4, 2500 * KIB), cache.stats().dropped), (2, 0));
    Ok(())
}

#[test]
fn tiny_pages_with_long_labels_never_overfill_the_index() -> Outcome {
    let (dir, cache) = fresh(1);
    for round in 0..8 {
        fill(&cache.labelled(&[1; 128])?.in_namespace(&round.to_string().repeat(900))?, 0..100, 1);
        assert!(bytes_in(dir.path()) <= 1 << 20);
    }
    assert!(cache.contents()?.namespaces.last().is_some_and(|it| it.pages > 40));
    Ok(())
}

#[test]
fn a_prefix_loses_its_tail_first() {
    let (_dir, cache) = fresh(4);
    fill(&cache, 0..100, 64 * KIB);
    for others in [1000..1000, 1000..1010, 2000..2010] {
        fill(&cache, others, 64 * KIB);
        let kept = cache.contains(&keys(0..100)).into_iter().filter(|&it| it).count();
        assert!(kept > 20 && kept < 64 && cache.longest_prefix(&keys(0..100)) == kept, "{kept}");
    }
}

#[test]
fn a_scan_leaves_hot_pages_on_the_host() -> Outcome {
    let dir = tempfile::tempdir()?;
    let open = || builder(dir.path(), 32).host_budget(2 << 20).open();
    fill(&open()?, 0..200, 64 * KIB);
    let cache = open()?;
    for _ in 0..2 {
        assert_eq!(count_right(&cache, 0..12, 64 * KIB), 12);
    }
    assert_eq!(count_right(&cache, 12..200, 64 * KIB), 188);
    fill(&cache, 200..800, 64 * KIB);
    let before = cache.stats().host_hits;
    assert_eq!(count_right(&cache, 0..12, 64 * KIB), 12);
    assert_eq!(cache.stats().host_hits - before, 12);
    Ok(())
}

#[test]
fn held_pages_outlast_everything_that_another_handle_puts() -> Outcome {
    let (dir, cache) = fresh(4);
    let other = builder(dir.path(), 4).open()?;
    fill(&cache, 0..8, 64 * KIB);
    let (hold, again) = (cache.hold(&keys(0..20)), cache.hold(&keys(0..4)));
    assert_eq!((hold.len(), again.len()), (8, 4));
    fill(&other, 100..200, 64 * KIB);
    assert_eq!(cache.longest_prefix(&keys(0..8)), 8);
    drop(hold);
    fill(&cache, 200..300, 64 * KIB);
    assert_eq!(count_right(&cache, 0..8, 64 * KIB), 4);
    Ok(())
}

#[test]
fn the_budget_rises_at_any_time_and_falls_only_for_a_sole_user() -> Outcome {
    let (dir, small) = fresh(4);
    fill(&builder(dir.path(), 16).open()?, 0..200, 64 * KIB);
    assert_eq!(small.contents()?.disk_budget, 16 << 20);
    assert_eq!(count_right(&small, 0..200, 64 * KIB), 200);
    assert!(
        matches!(builder(dir.path(), 2).open(), Err(Error::Invalid(why)) if why.contains("in use"))
    );
    drop(small);
    let cache = builder(dir.path(), 2).open()?;
    assert!(bytes_in(dir.path()) <= 2 << 20);
    assert!(count_right(&cache, 0..200, 64 * KIB) >= 20);
    fill(&cache, 200..210, 64 * KIB);
    assert_eq!((count_right(&cache, 200..210, 64 * KIB), cache.verify()?.damaged), (10, 0));
    Ok(())
}

/// Requests of conversations that grow by turns, some on a common first prompt, and of long documents
/// that are asked for once.
fn trace(scans_in_100: u32, count: usize) -> Vec<Vec<u64>> {
    let (mut rng, mut next) = (fastrand::Rng::with_seed(5), 100..);
    let mut talks = vec![Vec::new(); 12];
    let mut request = |_| {
        if rng.u32(..100) < scans_in_100 {
            return next.by_ref().take(90).collect();
        }
        let talk = &mut talks[rng.usize(..12).min(rng.usize(..12))];
        if talk.is_empty() || rng.u32(..10) == 0 {
            *talk = (rng.u64(..3) * 10..).take(4).collect();
        }
        talk.extend(next.by_ref().take(rng.usize(1..4)));
        talk.clone()
    };
    (0..count).map(&mut request).collect()
}

fn hits_of_lru(trace: &[Vec<u64>], room: usize) -> usize {
    let (mut last_uses, mut clock, mut hits) = (HashMap::new(), 0.., 0);
    for request in trace {
        hits += request.iter().take_while(|it| last_uses.contains_key(it)).count();
        last_uses.extend(request.iter().zip(&mut clock));
        while last_uses.len() > room {
            let oldest = *last_uses.iter().min_by_key(|it| it.1).unwrap().0;
            last_uses.remove(oldest);
        }
    }
    hits
}

fn hits_of(cache: &Cache, trace: &[Vec<u64>], len: usize) -> usize {
    let serve = |request: &Vec<u64>| {
        let keys: Vec<_> = request.iter().copied().map(key).collect();
        let (old, new) = keys.split_at(cache.longest_prefix(&keys));
        cache.load_host(old, vec![vec![vec![0; len]]; old.len()]).wait().unwrap();
        cache.put_host(new, vec![vec![vec![0; len]]; new.len()]).wait().unwrap();
        cache.touch(&keys);
        // A removal waits for the writer as a flush does, but for no disk.
        cache.remove(&keys[..0]).wait().unwrap();
        old.len()
    };
    trace.iter().map(serve).sum()
}

/// Our hits over those of LRU with room for as many pages.
fn against_lru(mib: u64, scans_in_100: u32, count: usize) -> f64 {
    let ((_dir, cache), trace) = (fresh(mib), trace(scans_in_100, count));
    fill(&cache, 1 << 40..(1 << 40) + mib * 64, 16 * KIB);
    let room = usize::try_from(cache.contents().unwrap().namespaces[0].pages).unwrap();
    cache.clear().wait().unwrap();
    let (ours, theirs) = (hits_of(&cache, &trace, 16 * KIB), hits_of_lru(&trace, room));
    println!("{room} pages, {scans_in_100}% scans: {ours} hits, and LRU has {theirs}");
    ours as f64 / theirs as f64
}

#[test]
fn conversations_hit_as_often_as_under_lru_and_far_more_among_scans() {
    assert!(against_lru(2, 0, 200) >= 1.0);
    assert!(against_lru(2, 15, 200) >= 1.3);
}

#[test]
#[ignore = "slow: serves ten traces"]
fn conversations_hit_as_often_as_under_lru_at_every_size() {
    for mib in [1, 2, 4, 8, 16] {
        assert!(against_lru(mib, 0, 600) >= 1.0, "{mib} MiB");
        assert!(against_lru(mib, 15, 600) >= if mib <= 4 { 1.2 } else { 1.0 }, "{mib} MiB");
    }
}
