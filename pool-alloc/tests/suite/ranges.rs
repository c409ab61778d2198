//! The edge cases of `Ranges`.

use pool_alloc::{Extent, RangeError, Ranges};

/// Leaves holes of these lengths, kept apart by allocated extents, by freeing in a random order.
fn with_holes(lengths: &[u64], seed: u64) -> Ranges {
    let mut ranges = Ranges::new(0..lengths.iter().map(|len| len + 512).sum());
    let mut holes: Vec<Extent> = Vec::new();
    for &len in lengths {
        holes.push(ranges.alloc(len).unwrap());
        let _wall = ranges.alloc(512).unwrap();
    }
    fastrand::Rng::with_seed(seed).shuffle(&mut holes);
    for hole in holes {
        ranges.free(hole);
    }
    ranges
}

#[test]
fn every_hole_accepts_its_exact_length() {
    let lengths: Vec<u64> = (0..3000).map(|n| (1 << 30) + n * 512).collect();
    let mut ranges = with_holes(&lengths, 1);
    for len in lengths {
        assert_eq!(ranges.alloc(len).unwrap().len(), len);
    }
    assert_eq!(ranges.used(), ranges.capacity());
}

#[test]
fn the_lowest_of_eight_equal_holes_goes_first() {
    for seed in 0..200 {
        let mut ranges = with_holes(&[512; 8], seed);
        for n in 0..8 {
            assert_eq!(ranges.alloc(512).unwrap().offset(), n * 1024, "seed {seed}");
        }
    }
}

#[test]
fn very_many_equal_holes_are_all_found() {
    let mut ranges = with_holes(&vec![1024; 200_000], 1);
    assert_eq!(std::iter::from_fn(|| ranges.alloc(1024).ok()).count(), 200_000);
}

#[test]
fn the_rest_is_usable_after_half_and_one_byte() {
    let mut ranges = Ranges::new(0..16 << 30);
    let first = ranges.alloc((8 << 30) + 1).unwrap();
    assert_eq!(ranges.alloc((8 << 30) - 512).unwrap().range(), first.len()..16 << 30);
}

#[test]
fn a_zero_length_takes_no_room_even_when_full() {
    let mut ranges = Ranges::new(512..1024);
    let _all = ranges.alloc(512).unwrap();
    for empty in [ranges.alloc(0).unwrap(), ranges.alloc_aligned(0, 4096).unwrap()] {
        assert!(empty.is_empty() && ranges.reach(&empty).is_empty());
        assert!(ranges.free(empty));
    }
    assert_eq!((ranges.used(), ranges.largest_hole()), (512, 0));
}

#[test]
fn lengths_near_the_top_of_u64_are_refused() {
    let mut ranges = Ranges::new(512..u64::MAX);
    for len in [u64::MAX, u64::MAX - 1, u64::MAX - 510, u64::MAX - 511, u64::MAX - 1022] {
        assert!(matches!(ranges.alloc(len), Err(RangeError::NoRoom { asked, .. }) if asked == len));
        assert!(ranges.alloc_aligned(len, 1 << 63).is_err());
    }
    assert_eq!(ranges.alloc_aligned(1, 1 << 63).unwrap().offset(), 1 << 63);
    assert!(ranges.alloc_aligned(1, 1 << 63).is_err());
}

#[test]
fn the_whole_of_u64_can_be_one_extent() {
    let mut ranges = Ranges::with_alignment(0..u64::MAX, 1).unwrap();
    let all = ranges.alloc(u64::MAX).unwrap();
    assert!(ranges.free(all));
    assert_eq!(ranges.largest_hole(), u64::MAX);
}

#[test]
fn a_range_with_no_aligned_room_is_empty() {
    for (start, end) in [(0, 0), (1, 1023), (4096, 0), (u64::MAX - 5, u64::MAX)] {
        let mut ranges = Ranges::new(start..end);
        assert_eq!(ranges.capacity(), 0);
        assert!(ranges.alloc(1).is_err());
    }
}

#[test]
fn alignment_is_absolute_on_a_misaligned_base() {
    for alignment in [4096, 2 << 20] {
        let mut ranges = Ranges::with_alignment(777..8 << 20, alignment).unwrap();
        assert_eq!(ranges.alloc(1).unwrap().range(), alignment..2 * alignment);

        let mut ranges = Ranges::new(777..8 << 20);
        assert_eq!(ranges.alloc_aligned(1, alignment).unwrap().range(), alignment..alignment + 512);
        assert_eq!(ranges.alloc(alignment - 1024).unwrap().offset(), 1024, "the skipped part");
    }
}

#[test]
fn an_alignment_must_be_a_power_of_two() {
    for bad in [0, 3, 1000, u64::MAX] {
        let refused = Ranges::with_alignment(0..4096, bad).unwrap_err();
        assert!(matches!(refused, RangeError::BadAlignment { alignment, .. } if alignment == bad));
        assert_eq!(Ranges::new(0..4096).alloc_aligned(1, bad).unwrap_err(), refused);
    }
}

#[test]
fn a_refusal_carries_the_numbers() {
    let error = with_holes(&[1024, 2048], 0).alloc(3000).unwrap_err();
    assert!(matches!(
        error,
        RangeError::NoRoom { asked: 3000, free: 3072, largest_hole: 2048, capacity: 4096, .. }
    ));
}

#[test]
fn a_foreign_extent_frees_nothing() {
    let (mut ours, mut theirs) = (Ranges::new(0..4096), Ranges::new(0..4096));
    let (own, lookalike) = (ours.alloc(512).unwrap(), theirs.alloc(512).unwrap());
    assert!(ours.reach(&lookalike).is_empty());
    assert!(!ours.free(lookalike));
    assert_eq!(ours.used(), 512);
    assert!(ours.free(own));
}

#[test]
fn extending_merges_with_the_last_hole_and_never_shrinks() {
    let mut ranges = Ranges::new(0..0);
    ranges.extend(1024);
    let _first = ranges.alloc(512).unwrap();
    ranges.extend(4100);
    ranges.extend(2048);
    assert_eq!(ranges.alloc(3584).unwrap().range(), 512..4096);
}
