use std::{ptr, slice};

use super::*;
use crate::{
    Error,
    testing::{fuzz, pattern},
};

/// Whether `stored` decodes. Each instruction set must say what the reference says.
fn decodes(isas: &[Isa], stored: &[u8]) -> bool {
    let mut expected = [0; BLOCK];
    let is_whole = reference::decode(stored, &mut expected).is_ok();
    for &isa in isas {
        let mut plain = [0x5a; BLOCK];
        match decode(isa, stored, &mut plain) {
            Ok(()) => assert!(is_whole && plain == expected, "{isa:?}"),
            Err(error) => assert!(!is_whole && matches!(error, Error::Damaged), "{isa:?}: {error}"),
        }
    }
    is_whole
}

/// A block of weights, and its header.
fn block_of(isas: &[Isa], float: Float) -> ([u8; BLOCK], Header) {
    let plain = weights(float, 1);
    (plain, surveyed(isas, &plain, &Header::PLAIN))
}

/// Headers whose counts are off by a little or a lot.
fn miscounted(header: Header) -> impl Iterator<Item = Header> {
    (0..3).flat_map(move |level| {
        let old = header.escapes[level];
        let near = [1, 64, 1000].into_iter().flat_map(move |it| [old + it, old.wrapping_sub(it)]);
        near.chain([0, 8193, 16_385, 32_769]).filter(move |&new| new != old).map(move |new| {
            let mut header = header;
            header.escapes[level] = new;
            header
        })
    })
}

#[test]
fn mutated_blocks_decode_as_the_reference_says() {
    let (isas, filler) = (isas(), pattern(BLOCK, 0));
    // An input leaves out the bytes between the header and the levels, in which nothing can be wrong.
    let samples = [Float::Bf16, Float::F32].map(|float| {
        let (plain, header) = block_of(&isas, float);
        let mut stored = round_trip(&isas, &plain, &header);
        stored.drain(Header::LEN..kind_of(float).1.levels_at());
        stored
    });
    fuzz::bytes(&[&samples[..], &[vec![0; Header::LEN]]].concat(), |input| {
        let header = Header::from_bytes(&fuzz::fitted(input));
        let (head, levels) = input.split_at(input.len().min(Header::LEN));
        let left_out = header.shape().map_or(0, |shape| shape.levels_at() - Header::LEN);
        let mut stored = [head, &filler[..left_out], levels].concat();
        let is_whole = decodes(&isas, &stored);
        // Most changes alter the length, which is checked first.
        if stored.len() != header.stored_len() {
            stored.resize(header.stored_len(), 0xff);
            decodes(&isas, &stored);
        }
        is_whole
    });
}

#[test]
fn wrong_counts_are_damage() {
    let isas = isas();
    for float in Float::ALL {
        let (plain, header) = block_of(&isas, float);
        let whole = round_trip(&isas, &plain, &header);
        for header in miscounted(header).filter(|it| it.stored_len() < BLOCK) {
            let mut stored = whole.clone();
            stored[..Header::LEN].copy_from_slice(&header.to_bytes());
            stored.resize(header.stored_len(), 0);
            assert!(!decodes(&isas, &stored), "{header:?}");
        }
        let mut all_escape = whole.clone();
        all_escape[kind_of(float).1.levels_at()..].fill(0xff);
        assert!(!decodes(&isas, &all_escape));
        for len in [0, 15, 16, whole.len() - 16, whole.len() - 1] {
            assert!(!decodes(&isas, &whole[..len]));
        }
    }
}

#[test]
fn padding_and_the_unused_bits_of_symbols_are_ignored() {
    let (isas, symbols) = (isas(), [[0xf1, 0xe2, 0xd3]; 3]);
    for (kind, shape) in (1..).zip(SHAPES) {
        let header = Header { kind, symbols, escapes: [1; 3] };
        let mut stored = vec![0xff; header.stored_len()];
        stored[..Header::LEN].copy_from_slice(&header.to_bytes());
        stored[shape.levels_at()..shape.shortest()].fill(0);
        stored[shape.levels_at()..][..16].copy_from_slice(&(3u128 | 5 << 64).to_le_bytes());
        assert!(decodes(&isas, &stored));
    }
}

#[test]
fn a_header_that_does_not_suit_the_bytes_is_refused() {
    let isas = isas();
    for float in Float::ALL {
        let (plain, header) = block_of(&isas, float);
        let others = [weights(float, 2), [0; BLOCK], [0xff; BLOCK]];
        let headers =
            miscounted(header).chain([Header::ZEROS]).filter(|it| it.stored_len() < BLOCK);
        for (plain, header) in headers.map(|it| (&plain, it)).chain(others.iter().zip([header; 3]))
        {
            let out = &mut vec![0; header.stored_len()];
            assert!(matches!(reference::encode(plain, &header, out), Err(Error::Changed)));
            for &isa in &isas {
                let outcome = encode(isa, plain, &header, out);
                assert!(matches!(outcome, Err(Error::Changed)), "{isa:?}, {header:?}");
            }
        }
        let outcome = encode(isas[0], &plain, &header, &mut [0; BLOCK]);
        assert!(matches!(outcome, Err(Error::LengthMismatch { to: BLOCK, .. })));
    }
}

/// Memory with pages before and after it that can't be touched. It is never freed.
fn fenced() -> &'static mut [u8] {
    // A multiple of any page size.
    const LEN: usize = 64 << 10;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the mapping is new, and only its middle is opened and given out.
    unsafe {
        let all = libc::mmap(ptr::null_mut(), 3 * LEN, libc::PROT_NONE, flags, -1, 0);
        assert_ne!(all, libc::MAP_FAILED);
        assert_eq!(libc::mprotect(all.add(LEN), LEN, libc::PROT_READ | libc::PROT_WRITE), 0);
        slice::from_raw_parts_mut(all.add(LEN).cast(), LEN)
    }
}

#[test]
fn nothing_outside_the_slices_is_touched_whatever_their_alignment() {
    let (isas, plains, storeds) = (isas(), fenced(), fenced());
    for float in Float::ALL {
        let (weights, header) = block_of(&isas, float);
        let (len, room) = (header.stored_len(), plains.len());
        for (plain_at, stored_at) in [(0, 0), (1, 3), (room - BLOCK, room - len)] {
            let plain = plains[plain_at..].first_chunk_mut().unwrap();
            let stored = &mut storeds[stored_at..][..len];
            *plain = weights;
            for &isa in &isas {
                assert_eq!(survey(isa, plain, &Header::PLAIN), header);
                encode(isa, plain, &header, stored).unwrap();
                plain.fill(0);
                decode(isa, stored, plain).unwrap();
                assert!(*plain == weights);
            }
        }
    }
}
