//! Random use of `Ranges`, held against a model that recomputes the holes at every step.

use std::ops::Range;

use fastrand::Rng;
use pool_alloc::{Extent, Ranges};

/// The gaps between `live`, which is sorted by offset.
fn holes(whole: Range<u64>, live: &[Extent]) -> Vec<Range<u64>> {
    let mut holes = Vec::new();
    let mut at = whole.start;
    for taken in live.iter().map(Extent::range).chain(std::iter::once(whole.end..whole.end)) {
        assert!(at <= taken.start, "{taken:?} overlaps what ends at {at}");
        if at < taken.start {
            holes.push(at..taken.start);
        }
        at = taken.end;
    }
    holes
}

fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}

fn exercise(seed: u64, unit: u64, capacity: u64, size: impl Fn(&mut Rng) -> u64) {
    let mut rng = Rng::with_seed(seed);
    let base = rng.u64(..1 << 20);
    let mut ranges = Ranges::with_alignment(base..base + capacity, unit).unwrap();
    let mut whole = base.next_multiple_of(unit)..(base + capacity) / unit * unit;
    let mut live: Vec<Extent> = Vec::new();

    for step in 0..3000 {
        let context = format!("seed {seed}, step {step}");
        let before = holes(whole.clone(), &live);
        assert_eq!(ranges.largest_hole(), before.iter().map(length).max().unwrap_or(0));
        assert_eq!(ranges.used(), live.iter().map(Extent::len).sum::<u64>(), "{context}");

        // Filling and draining in turn leaves many holes at once.
        let allocs_in_100 = if step / 500 % 2 == 0 { 80 } else { 30 };
        if rng.u32(..500) == 0 {
            let end = whole.end + size(&mut rng);
            ranges.extend(end);
            whole.end = end / unit * unit;
        } else if live.is_empty() || rng.u32(..100) < allocs_in_100 {
            let asked = size(&mut rng);
            let len = asked.next_multiple_of(unit);
            let align = if rng.u32(..5) == 0 { 1 << rng.u32(..22) } else { 1 };
            let got =
                if align == 1 { ranges.alloc(asked) } else { ranges.alloc_aligned(asked, align) };
            let fits = |hole: &&Range<u64>| hole.start.next_multiple_of(align) + len <= hole.end;
            let best = before.iter().filter(fits).map(length).min();
            let Ok(extent) = got else {
                assert_eq!(best, None, "{context}: refused although a hole fits");
                continue;
            };
            let hole = before.iter().find(|hole| hole.contains(&extent.offset())).expect(&context);
            assert_eq!(Some(length(hole)), best, "{context}: not the best fit");
            let offset = hole.start.next_multiple_of(align);
            assert_eq!(extent.range(), offset..offset + len, "{context}");
            live.insert(live.partition_point(|other| other.offset() < offset), extent);
        } else {
            let extent = live.remove(rng.usize(..live.len()));
            let after = holes(whole.clone(), &live);
            let left = after.iter().find(|hole| hole.contains(&extent.offset()));
            assert_eq!(Some(&ranges.reach(&extent)), left, "{context}");
            assert!(ranges.free(extent));
        }
    }

    rng.shuffle(&mut live);
    for extent in live {
        assert!(ranges.free(extent));
    }
    assert_eq!(ranges.alloc(length(&whole)).unwrap().range(), whole, "seed {seed}");
}

#[test]
fn lengths_of_every_magnitude_get_the_best_fit() {
    for seed in 0..8 {
        exercise(seed, 512, 1 << 36, |rng| {
            let bits = rng.u32(..34);
            rng.u64(1..=1 << bits)
        });
    }
}

#[test]
fn lengths_that_differ_only_in_their_low_bits_get_the_best_fit() {
    for seed in 0..16 {
        exercise(seed, 1, 400 << 20, |rng| (1 << 20) + rng.u64(..16 << (seed % 12)));
    }
}

#[test]
fn a_few_repeated_lengths_get_the_best_fit() {
    for seed in 0..8 {
        exercise(seed, 512, 1 << 19, |rng| rng.u64(1..2000));
    }
}
