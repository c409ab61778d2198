use super::*;
use crate::testing::{
    pattern,
    weights::{Float, mixture, normal},
};

fn encoded(plain: &[u8]) -> (Recipe, Vec<u8>) {
    let recipe = Recipe::survey(plain);
    let mut stored = vec![0xa5; recipe.layout().stored_len()];
    recipe.encode(plain, 0..stored.len(), &mut stored).unwrap();
    (recipe, stored)
}

fn expanded(layout: &Layout, stored: &[u8]) -> Result<Vec<u8>> {
    let mut memory = [&vec![0x5a; layout.saved()], stored].concat();
    layout.expand(&mut memory).map(|()| memory)
}

/// A block of weights, one of zeros, one of noise and another of weights, and 1,001 bytes more.
fn of_each_sort() -> Vec<u8> {
    let weights = |len, seed| normal(Float::Bf16, len, seed);
    [weights(BLOCK, 0), vec![0; BLOCK], pattern(BLOCK, 0), weights(BLOCK + 1001, 1)].concat()
}

#[test]
fn any_length_survives() {
    let lens =
        [0, 1, 15, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK - 2, 7 * BLOCK + 12_345, 40 * BLOCK];
    for (seed, len) in (0..).zip(lens) {
        for plain in
            [mixture(len, seed), normal(Float::Bf16, len, seed), pattern(len, seed), vec![0; len]]
        {
            let (recipe, stored) = encoded(&plain);
            let layout = recipe.layout();
            assert_eq!((layout.plain_len(), layout.blocks()), (len, len / BLOCK));
            assert!(stored.len() <= len && layout.saved().is_multiple_of(16));
            assert!(stored.ends_with(&plain[len - len % BLOCK..]));
            assert!(expanded(layout, &stored).unwrap() == plain, "{len} bytes");
        }
    }
}

#[test]
fn blocks_of_any_sorts_expand_in_place_in_any_order() {
    let sorts = of_each_sort();
    let sorts = sorts.as_chunks::<BLOCK>().0;
    for order in 0..81 {
        let plain = [1, 3, 9, 27].map(|place| &sorts[order / place % 3][..]).concat();
        let (recipe, stored) = encoded(&plain);
        assert!(expanded(recipe.layout(), &stored).unwrap() == plain, "order {order}");
    }
}

/// Places among the stored bytes: at each block's start, beside it, and well inside the block.
fn cuts(layout: &Layout) -> Vec<usize> {
    let starts = layout.starts.iter().copied().chain([layout.stored_len()]);
    let cuts = starts.flat_map(|it| [it.wrapping_sub(1), it, it + 1, it + 777]);
    cuts.filter(|&it| it <= layout.stored_len()).collect()
}

#[test]
fn any_part_is_encoded_alone_and_knows_its_blocks() {
    let plain = of_each_sort();
    let (recipe, stored) = encoded(&plain);
    let (layout, cuts) = (recipe.layout(), cuts(recipe.layout()));
    for &start in &cuts {
        for &end in cuts.iter().filter(|&&end| start <= end) {
            let mut out = vec![0x5a; end - start];
            recipe.encode(&plain, start..end, &mut out).unwrap();
            assert!(out == stored[start..end], "{start}..{end}");
            let touches = |&it: &usize| start.max(layout.start(it)) < end.min(layout.start(it + 1));
            assert!(layout.blocks_in(&(start..end)).eq((0..4).filter(touches)), "{start}..{end}");
        }
    }
}

#[test]
fn any_aligned_range_expands_alone() {
    let plain = of_each_sort();
    let (recipe, stored) = encoded(&plain);
    for start in (0..=4).map(|it| it * BLOCK) {
        for end in (start..plain.len()).step_by(BLOCK).chain([plain.len()]) {
            let (part, layout) = recipe.layout().slice(start..end).unwrap();
            assert!(expanded(&layout, &stored[part]).unwrap() == plain[start..end]);
        }
    }
    let refused = [(1, BLOCK), (0, BLOCK + 16), (0, 5 * BLOCK), (5 * BLOCK, 5 * BLOCK), (BLOCK, 0)];
    for (start, end) in refused {
        assert_eq!(recipe.layout().slice(start..end), None);
    }
}

#[test]
fn a_header_that_contradicts_the_layout_is_damage() {
    let (recipe, stored) = encoded(&of_each_sort());
    for (block, kind) in [(0, 0), (0, 255), (1, 1), (3, 2)] {
        let mut stored = stored.clone();
        stored[recipe.layout().start(block)] = kind;
        assert!(matches!(expanded(recipe.layout(), &stored), Err(Error::Damaged)));
    }
}

#[test]
fn wrong_lengths_parts_and_bytes_are_refused() {
    let mut plain = of_each_sort();
    let (recipe, mut stored) = encoded(&plain);
    let len = stored.len();
    let mismatches = [
        recipe.layout().expand(&mut stored),
        recipe.encode(&plain[1..], 0..len, &mut stored),
        recipe.encode(&plain, 0..len - 1, &mut stored),
    ];
    assert!(mismatches.iter().all(|it| matches!(it, Err(Error::LengthMismatch { .. }))));
    assert!(matches!(recipe.encode(&plain, 1..len + 1, &mut stored), Err(Error::Invalid(_))));
    plain[BLOCK + 5] = 1;
    assert!(matches!(recipe.encode(&plain, 0..len, &mut stored), Err(Error::Changed)));
}
