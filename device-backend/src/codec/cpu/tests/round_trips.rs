use super::*;
use crate::testing::weights::{every_pattern, mixture};

/// A block of `filler` with `values` spread over it, on every lane.
fn scattered(float: Float, filler: u32, values: &[u32]) -> [u8; BLOCK] {
    let (width, count) = (float.width(), BLOCK / float.width());
    let mut plain = filler.to_le_bytes()[..width].repeat(count);
    for (index, value) in values.iter().enumerate() {
        plain[index * 13 % count * width..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
    }
    plain.try_into().unwrap()
}

/// Sends each pattern to each level, and past the last, under headers made for that.
fn patterns_survive_at_each_level(float: Float) {
    let (isas, (kind, shape)) = (isas(), kind_of(float));
    let symbols = 256 >> shape.extra;
    let symbol_of = |bits: &u32| (bits >> float.mantissa()) as usize % symbols;
    let mut patterns = float.patterns();
    patterns.sort_by_key(symbol_of);
    // These have at most three symbols, and are so few that the block stays coded.
    for (index, values) in patterns.chunks((3 * patterns.len() / symbols).min(1024)).enumerate() {
        let first = symbol_of(&values[0]);
        for level in 0..=3 {
            let mut header = Header { kind, ..Header::ZEROS };
            for (at, table) in header.symbols.iter_mut().enumerate() {
                let start = first + 3 * ((at + 4 - level) % 4);
                *table = [0, 1, 2].map(|it| u8::try_from((start + it) % symbols).unwrap());
                table.rotate_left(index % 3);
            }
            header.escapes[..level].fill(values.len().try_into().unwrap());
            assert!(header.stored_len() < BLOCK);
            let filler = u32::from(header.symbols[0][0]) << float.mantissa();
            round_trip(&isas, &scattered(float, filler, values), &header);
        }
    }
}

#[test]
fn every_bf16_pattern_survives_at_each_level() {
    patterns_survive_at_each_level(Float::Bf16);
}

#[test]
fn every_f16_pattern_survives_at_each_level() {
    patterns_survive_at_each_level(Float::F16);
}

#[test]
fn every_fp8_pattern_survives_at_each_level() {
    patterns_survive_at_each_level(Float::E4m3);
    patterns_survive_at_each_level(Float::E5m2);
}

#[test]
fn special_f32_values_survive_at_each_level() {
    let patterns = Float::F32.patterns();
    let specials = [-0.0, f32::INFINITY, f32::NEG_INFINITY, f32::from_bits(1), f32::NAN];
    assert!(specials.iter().all(|it| patterns.contains(&it.to_bits())));
    patterns_survive_at_each_level(Float::F32);
}

#[test]
fn every_pattern_among_weights_is_coded_and_survives() {
    let isas = isas();
    for float in Float::ALL {
        let mut header = Header::PLAIN;
        for plain in every_pattern(float, 1).as_chunks().0 {
            header = surveyed(&isas, plain, &header);
            assert_eq!(header.kind, kind_of(float).0);
            round_trip(&isas, plain, &header);
        }
    }
}

#[test]
fn mixtures_survive() {
    let (isas, mut header, mut kinds) = (isas(), Header::PLAIN, Vec::new());
    for plain in mixture(150 * BLOCK, 2).as_chunks().0 {
        header = surveyed(&isas, plain, &header);
        round_trip(&isas, plain, &header);
        kinds.push(header.kind);
    }
    assert!([0, 1, 2, 3, 4, 5, 255].iter().all(|kind| kinds.contains(kind)), "{kinds:?}");
}

#[test]
fn levels_may_end_anywhere_in_a_group() {
    let isas = isas();
    let header = Header { kind: 1, symbols: [[1, 2, 3], [4, 5, 6], [7, 8, 9]], escapes: [0; 3] };
    for count in (0..=130).chain([3001]) {
        // All escape twice, in whole groups too, and then two in three escape again.
        let values = Vec::from_iter((0..count).map(|it| [0, 255, 8][usize::from(it % 3u16)] << 7));
        let header = Header { escapes: [count, count, count - count / 3], ..header };
        round_trip(&isas, &scattered(Float::Bf16, 2 << 7, &values), &header);
    }
}

#[test]
fn a_symbol_that_a_header_has_twice_takes_its_first_place() {
    let values = [1, 2, 3, 4].map(|symbol| symbol << 7).repeat(50);
    for symbols in [[[1, 1, 1], [2, 1, 2], [2, 3, 3]], [[1, 9, 1], [9, 2, 2], [3, 3, 1]]] {
        let header = Header { kind: 1, symbols, escapes: [150, 100, 50] };
        round_trip(&isas(), &scattered(Float::Bf16, 1 << 7, &values), &header);
    }
}
