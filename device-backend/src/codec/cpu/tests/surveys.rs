use super::{
    super::sample::{Glance, pieces},
    *,
};
use crate::testing::{pattern, weights::mixture};

fn noise(seed: u64) -> [u8; BLOCK] {
    pattern(BLOCK, seed).try_into().unwrap()
}

fn stored_len(isas: &[Isa], plain: &[u8]) -> usize {
    let mut header = Header::PLAIN;
    let lens = plain.as_chunks().0.iter().map(|plain| {
        header = surveyed(isas, plain, &header);
        header.stored_len()
    });
    lens.sum()
}

#[test]
fn normal_weights_shrink() {
    let isas = isas();
    for (float, percent) in Float::ALL.into_iter().zip([148, 119, 116, 118, 138]) {
        let plain = normal(float, 16 * BLOCK, 3);
        let stored = stored_len(&isas, &plain);
        assert!(stored * percent <= plain.len() * 100, "{float:?} takes {stored}");
    }
}

#[test]
fn samples_lose_little_against_the_best_headers() {
    let plain = mixture(60 * BLOCK, 4);
    let best: usize = plain.as_chunks().0.iter().map(|it| reference::survey(it).stored_len()).sum();
    let stored = stored_len(&isas(), &plain);
    assert!(best <= stored && stored < best + best / 100, "{stored} against {best}");
}

#[test]
fn a_poor_hint_is_not_followed() {
    let isas = isas();
    let hints = Float::ALL.map(|float| surveyed(&isas, &weights(float, 5), &Header::PLAIN));
    for (float, own) in Float::ALL.into_iter().zip(hints) {
        let plain = weights(float, 6);
        let best = reference::survey(&plain).stored_len();
        // The best header of each other kind for these very bytes is the most tempting.
        let tempting = (1..).zip(SHAPES).map(|it| reference::best_of_kind(&plain, it));
        let shifted = Header { symbols: own.symbols.map(|it| it.map(|it| it - 1)), ..own };
        let repeating = Header { symbols: [own.symbols[0]; 3], ..own };
        for hint in tempting.chain(hints).chain([Header::ZEROS, shifted, repeating]) {
            let header = surveyed(&isas, &plain, &hint);
            assert!(header.stored_len() < best + best / 100, "{header:?} after {hint:?}");
            round_trip(&isas, &plain, &header);
        }
    }
}

#[test]
fn noise_stays_plain_and_is_nearly_always_turned_down_at_a_glance() {
    let (isas, mut looked_further) = (isas(), 0);
    let hint = surveyed(&isas, &weights(Float::Bf16, 7), &Header::PLAIN);
    for plain in (0..300).map(noise) {
        assert_eq!(surveyed(&isas, &plain, &hint), Header::PLAIN);
        let glance = Glance::at(&plain);
        looked_further += usize::from(SHAPES.iter().any(|&shape| glance.suggests(shape)));
    }
    assert!(looked_further <= 3, "{looked_further}");
}

#[test]
fn only_a_block_of_nothing_but_zeros_is_its_header_alone() {
    let isas = isas();
    assert_eq!(surveyed(&isas, &[0; BLOCK], &Header::PLAIN), Header::ZEROS);
    assert_eq!(round_trip(&isas, &[0; BLOCK], &Header::ZEROS), [0; 16]);
    let one_bit = [0, 63, 64, 12_345, BLOCK - 64, BLOCK - 1].map(|at| {
        let mut plain = [0; BLOCK];
        plain[at] = 0x80;
        plain
    });
    // With a single symbol, each lane of a tally counts as high as it can.
    for plain in one_bit.iter().chain([&[0x3c; BLOCK], &[0xff; BLOCK]]) {
        let header = surveyed(&isas, plain, &Header::ZEROS);
        assert!(header.shape().is_some());
        round_trip(&isas, plain, &header);
    }
}

#[test]
fn half_empty_blocks_and_integers_shrink() {
    let (mut front, mut back) = (weights(Float::Bf16, 8), weights(Float::Bf16, 9));
    front[BLOCK / 2..].fill(0);
    back[..BLOCK / 2].fill(0);
    let tokens = Vec::from_iter((0..4096u64).flat_map(|it| (it * 7919 % 50_000).to_le_bytes()));
    let indices = Vec::from_iter((0..8192u32).flat_map(u32::to_le_bytes));
    let isas = isas();
    for plain in [front, back, tokens.try_into().unwrap(), indices.try_into().unwrap()] {
        let header = surveyed(&isas, &plain, &Header::PLAIN);
        assert!(round_trip(&isas, &plain, &header).len() < BLOCK * 5 / 6, "{header:?}");
    }
}

#[test]
fn a_sample_that_misleads_costs_only_room() {
    let isas = isas();
    // The block is `rest`, but `seen` wherever a sample looks.
    let disguised = |mut rest: [u8; BLOCK], seen: [u8; BLOCK]| {
        let glanced = pieces::<64>(&seen, 8).map(|it| &it[..]);
        for piece in glanced.chain(pieces::<32>(&seen, 64).map(|it| &it[..])) {
            let at = piece.as_ptr().addr() - seen.as_ptr().addr();
            rest[at..][..piece.len()].copy_from_slice(piece);
        }
        rest
    };
    let plain = disguised(noise(10), weights(Float::Bf16, 10));
    assert!(Glance::at(&plain).suggests(SHAPES[0]));
    assert_eq!(surveyed(&isas, &plain, &Header::PLAIN), Header::PLAIN);
    for float in Float::ALL {
        for seen in [[0; BLOCK], noise(11), weights(Float::F32, 11)] {
            let plain = disguised(weights(float, 12), seen);
            round_trip(&isas, &plain, &surveyed(&isas, &plain, &Header::PLAIN));
        }
    }
}
