//! Each test runs on every instruction set that the CPU has.

mod damage;
mod round_trips;
mod surveys;

use super::{decode::decode, encode::encode, lanes::Isa, reference, survey::survey};
use crate::{
    codec::header::{BLOCK, Header, SHAPES, Shape},
    testing::{
        skip,
        weights::{Float, normal},
    },
};

fn isas() -> Vec<Isa> {
    let all = Isa::all();
    for (name, _) in all.iter().filter(|it| it.1.is_none()) {
        skip(format!("its part for {name}, which this CPU lacks"));
    }
    all.into_iter().filter_map(|it| it.1).collect()
}

fn kind_of(float: Float) -> (u8, Shape) {
    (float as u8 + 1, SHAPES[float as usize])
}

fn weights(float: Float, seed: u64) -> [u8; BLOCK] {
    normal(float, BLOCK, seed).try_into().unwrap()
}

/// A block's header, which each instruction set must find alike.
fn surveyed(isas: &[Isa], plain: &[u8; BLOCK], before: &Header) -> Header {
    let header = survey(isas[0], plain, before);
    for &isa in &isas[1..] {
        assert_eq!(survey(isa, plain, before), header, "{isa:?}");
    }
    header
}

/// A block's stored bytes, which each instruction set must write as the reference does, and decode.
fn round_trip(isas: &[Isa], plain: &[u8; BLOCK], header: &Header) -> Vec<u8> {
    let mut expected = vec![0; header.stored_len()];
    reference::encode(plain, header, &mut expected).unwrap();
    for &isa in isas {
        let (mut stored, mut decoded) = (vec![0xa5; expected.len()], [0x5a; BLOCK]);
        encode(isa, plain, header, &mut stored).unwrap();
        assert!(stored == expected, "{isa:?} writes other bytes for {header:?}");
        decode(isa, &stored, &mut decoded).unwrap();
        assert!(decoded == *plain, "{isa:?} reads other bytes for {header:?}");
    }
    expected
}

#[test]
fn the_best_instruction_set_is_chosen_up_to_the_cap() {
    let best = *isas().last().unwrap();
    assert_eq!([Isa::best_up_to(""), Isa::best_up_to("nonsense")], [best; 2]);
    for (name, isa) in Isa::all() {
        assert_eq!(Isa::best_up_to(name), isa.unwrap_or(best));
    }
}

#[test]
fn portable_code_is_not_called_vectorised() {
    if crate::testing::in_own_process(|command| _ = command.env("MEMLANE_SIMD", "portable")) {
        assert!(!super::is_vectorised());
    }
}
