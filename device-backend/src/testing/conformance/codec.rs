//! The checks of a device's coder, which must agree with the CPU's code to the byte.

mod bench;

use std::{sync::Arc, thread};

use super::contents;
use crate::{
    Device, Error, Result,
    codec::{BLOCK, Recipe},
    testing::{
        Faults, Gate, mix, pattern,
        weights::{Float, every_pattern, mixture, normal},
    },
};
pub(crate) use bench::{Bench, encoded_on_the_cpu};

/// More than one launch takes.
pub(crate) const MANY_BLOCKS: usize = 1800;

/// A block of each type, one of zeros, one of noise, and a plain rest.
fn one_of_each(seed: u64) -> Vec<u8> {
    let weights = Float::ALL.map(|float| normal(float, BLOCK, seed)).concat();
    [weights, vec![0; BLOCK], pattern(BLOCK + 1001, seed)].concat()
}

/// NaNs with their payloads, infinities, subnormals and both zeros come back, from coded blocks.
pub fn every_bit_pattern_survives_the_code(device: &Device) -> Result<()> {
    let Some(bench) = Bench::new(device)? else { return Ok(()) };
    for float in Float::ALL {
        let bytes = every_pattern(float, 1);
        let plain = bench.upload(&bytes)?;
        let recipe = Arc::new(bench.survey(&plain)?);
        assert!(recipe.headers().iter().all(|it| it.stored_len() < BLOCK), "{float:?}");
        bench.round_trip_by(&recipe, &plain, &bytes)?;
    }
    Ok(())
}

/// What the device encodes the CPU decodes, and the reverse, by the survey of either.
pub fn mixtures_of_any_length_survive_the_code(device: &Device) -> Result<()> {
    let Some(bench) = Bench::new(device)? else { return Ok(()) };
    let lens = [0, 1, 17, BLOCK - 1, BLOCK, BLOCK + 1, 5 * BLOCK / 2, 20 * BLOCK + 4099];
    lens.into_iter().try_for_each(|len| bench.round_trip(&mixture(len, len as u64)))?;
    bench.round_trip(&one_of_each(1))
}

/// A survey finds each type, zeros and noise.
pub fn weights_shrink_and_noise_does_not(device: &Device) -> Result<()> {
    let Some(bench) = Bench::new(device)? else { return Ok(()) };
    let stored =
        |bytes: &[u8]| bench.survey(&bench.upload(bytes)?).map(|it| it.layout().stored_len());
    for (float, percent) in Float::ALL.into_iter().zip([145, 118, 114, 114, 134]) {
        let len = stored(&normal(float, 4 * BLOCK, 2))?;
        assert!(len * percent <= 4 * BLOCK * 100, "{float:?} takes {len} bytes");
    }
    assert_eq!(stored(&pattern(2 * BLOCK, 2))?, 2 * BLOCK);
    assert_eq!(stored(&[0; 2 * BLOCK])?, 32);
    // No sample decides that a block is zeros.
    for at in [0, 1000, BLOCK - 1] {
        let mut bytes = [0; BLOCK];
        bytes[at] = 0x80;
        assert!(stored(&bytes)? > 16);
    }
    Ok(())
}

/// A part may start and end inside a block or the plain rest.
pub fn any_part_is_encoded_alone(device: &Device) -> Result<()> {
    let Some(bench) = Bench::new(device)? else { return Ok(()) };
    let bytes = one_of_each(3);
    let (plain, recipe) = (bench.upload(&bytes)?, Arc::new(Recipe::survey(&bytes)));
    let (stored, layout) = (encoded_on_the_cpu(&recipe, &bytes)?, recipe.layout());
    let starts = (0..=layout.blocks()).map(|block| layout.start(block));
    let mut cuts: Vec<_> = starts.flat_map(|at| [at, at + 16, at + 528]).collect();
    cuts.extend([stored.len(); 2]);
    cuts.sort_unstable();
    let parts = cuts.windows(2).chain(cuts.windows(8).step_by(5));
    for part in parts.map(|cuts| cuts[0]..cuts[cuts.len() - 1]) {
        let found = bench.encode(&plain, &recipe, part.clone())?;
        assert!(found.as_deref() == Ok(&stored[part.clone()]), "{part:?}");
    }
    Ok(())
}

/// Mostly zeros, so that one block's plain bytes cover the stored bytes of a great many.
pub fn more_blocks_than_one_launch_takes_are_coded(device: &Device) -> Result<()> {
    let Some(bench) = Bench::new(device)? else { return Ok(()) };
    let mut bytes = vec![0; MANY_BLOCKS * BLOCK + 3];
    for (seed, block) in (0..).zip([0, 500, MANY_BLOCKS / 2 - 4, 1300, MANY_BLOCKS - 8]) {
        let some = one_of_each(seed);
        bytes[block * BLOCK..][..some.len()].copy_from_slice(&some);
    }
    let plain = bench.upload(&bytes)?;
    bench.round_trip_by(&Arc::new(bench.survey(&plain)?), &plain, &bytes)
}

/// Threads share a coder, and each has several calls in flight on its stream.
pub fn streams_code_at_once(device: &Device) -> Result<()> {
    if Bench::new(device)?.is_none() {
        return Ok(());
    }
    let expansions = |seed: u64| {
        let (bench, bytes) =
            (Bench::new(device)?.expect("it had a coder"), mixture(4 * BLOCK, seed));
        let plain = bench.upload(&bytes)?;
        let (recipe, coder, stream) =
            (Arc::new(bench.survey(&plain)?), &bench.coder, &bench.stream);
        let (layout, mut queued) = (recipe.layout(), Vec::new());
        let copies = (0..3).map(|_| device.alloc(bytes.len())).collect::<Result<Vec<_>>>()?;
        for copy in &copies {
            let (part, out) = (0..layout.stored_len(), copy.ptr().add(layout.saved()));
            // SAFETY: the memory and the results outlive the wait.
            unsafe {
                queued.push(coder.encode(stream, plain.ptr(), &recipe, part, out));
                queued.push(coder.expand(stream, copy.ptr(), layout));
            }
        }
        stream.synchronize()?;
        queued.into_iter().try_for_each(|it| it.outcome())?;
        copies.iter().try_for_each(|copy| contents(stream, copy).map(|it| assert!(it == bytes)))
    };
    thread::scope(|scope| {
        let threads = [1, 2, 3, 4].map(|seed| scope.spawn(move || expansions(seed)));
        threads.into_iter().try_for_each(|thread| thread.join().expect("the check passes"))
    })
}

/// Turns what fills a block's second and third levels up into escapes, which no decoder may count.
fn set_unused_codes(stored: &mut [u8]) {
    let count = |at: usize| usize::from(u16::from_le_bytes([stored[at], stored[at + 1]]));
    let [second, third, last] = [10, 12, 14].map(count);
    let mut end = stored.len() - last.next_multiple_of(16);
    for count in [third, second] {
        for at in (count..count.next_multiple_of(64)).map(|at| at % 64) {
            stored[end - 16 + at / 8] |= 1 << (at % 8);
            stored[end - 8 + at / 8] |= 1 << (at % 8);
        }
        end -= count.div_ceil(64) * 16;
    }
}

/// Whatever the stored bytes are, the device gives the CPU's error or the CPU's bytes.
pub fn damage_stays_inside_the_memory(device: &Device) -> Result<()> {
    let Some(bench) = Bench::new(device)? else { return Ok(()) };
    let (all, mut errors) = (one_of_each(4), 0);
    for (kind, bytes) in (0..).zip(all.chunks_exact(BLOCK).take(6)) {
        let recipe = Recipe::survey(bytes);
        let (layout, whole) = (recipe.layout(), encoded_on_the_cpu(&recipe, bytes)?);
        for case in 0..24 {
            let (mut stored, len, seed) = (whole.clone(), whole.len(), mix(kind * 100 + case));
            let [near, far, byte, ..] = seed.to_le_bytes();
            let (near, far) = (usize::from(near), usize::from(far));
            match case {
                0 => stored[0] = byte % 6,
                1 => stored.fill(0xff),
                2 => stored[16..].fill(0xff),
                3 => stored[16..].fill(0),
                4 => stored[16..].copy_from_slice(&pattern(len - 16, seed)),
                5 => stored[10..16].fill(0xff),
                // The length stays about the same, with the levels in other places.
                6 => stored[10..14].rotate_left(2),
                7 => stored[1..10].fill(byte | 0x80),
                8..14 => stored[usize::from(case.to_le_bytes()[0]) + 2] ^= 1,
                14 => set_unused_codes(&mut stored),
                15..20 => stored[len - 1 - near % len] ^= byte,
                _ => stored[len - 1 - (far * 24 + near) % len] ^= byte,
            }
            let mut expected = [&vec![0; layout.saved()][..], &stored].concat();
            let expected = layout.expand(&mut expected).map(|()| expected);
            errors += usize::from(expected.is_err());
            assert!(bench.expand(layout, &stored)? == expected, "block {kind}, case {case}");
        }
    }
    assert!((40..120).contains(&errors), "{errors} errors");

    // A damaged block holds up no other, and leaves nothing behind.
    let (recipe, plain) = (Arc::new(Recipe::survey(&all)), bench.upload(&all)?);
    let mut stored = encoded_on_the_cpu(&recipe, &all)?;
    stored[0] = 9;
    assert!(bench.expand(recipe.layout(), &stored)? == Err(Error::Damaged));
    bench.round_trip_by(&recipe, &plain, &all)
}

/// Bytes that no longer suit their header are reported, and spoil nothing outside the part.
pub fn changed_bytes_are_an_error(device: &Device) -> Result<()> {
    let Some(bench) = Bench::new(device)? else { return Ok(()) };
    let mut errors = 0;
    for bytes in one_of_each(5).chunks_exact(BLOCK).take(6) {
        let recipe = Arc::new(Recipe::survey(bytes));
        let mut one_value = bytes.to_vec();
        one_value[BLOCK - 4..].fill(0xff);
        for changed in [one_value, pattern(BLOCK, 5), vec![0xff; BLOCK], vec![0; BLOCK]] {
            let found =
                bench.encode(&bench.upload(&changed)?, &recipe, 0..recipe.layout().stored_len())?;
            assert!(found == encoded_on_the_cpu(&recipe, &changed));
            errors += usize::from(found == Err(Error::Changed));
        }
    }
    assert!(errors >= 20, "{errors} errors");
    Ok(())
}

/// No call waits for the stream, and each sees the work before it and none after it.
pub fn coding_waits_its_turn(device: &Device) -> Result<()> {
    let Some(bench) = Bench::new(device)? else { return Ok(()) };
    let (coder, stream, bytes) = (&bench.coder, &bench.stream, [0x3c; 2 * BLOCK]);
    let (recipe, plain) = (Arc::new(Recipe::survey(&bytes)), bench.upload(&[0; 2 * BLOCK])?);
    let (layout, copy) = (recipe.layout(), bench.upload(&[0; 2 * BLOCK])?);
    let (part, out) = (0..layout.stored_len(), copy.ptr().add(layout.saved()));
    let gate = Gate::hold(stream)?;
    // SAFETY: the memory and the results outlive the wait.
    let (survey, encode, expand) = unsafe {
        stream.fill_raw(plain.ptr(), 0x3c, bytes.len())?;
        let survey = coder.survey(stream, plain.ptr(), bytes.len());
        let encode = coder.encode(stream, plain.ptr(), &recipe, part, out);
        stream.fill_raw(plain.ptr(), 0, bytes.len())?;
        (survey, encode, coder.expand(stream, copy.ptr(), layout))
    };
    assert!(survey.is_queued() && encode.is_queued() && expand.is_queued());
    assert!(!stream.record().is_done());
    gate.open();
    assert!(contents(stream, &copy)? == bytes);
    assert!(survey.outcome()?.layout().stored_len() > BLOCK);
    encode.outcome().and(expand.outcome())
}

/// Misaligned memory, parts that can't be cut and another device's stream queue nothing.
pub fn wrong_coding_is_refused(device: &Device) -> Result<()> {
    let Some(bench) = Bench::new(device)? else { return Ok(()) };
    let (coder, stream, other) = (&bench.coder, &bench.stream, Faults::wrap(device).0.stream()?);
    let (recipe, memory) = (Arc::new(Recipe::survey(&[1; 100])), device.alloc(512)?);
    let (plain, out) = (memory.ptr(), memory.ptr().add(256));
    // SAFETY: the ranges lie in the memory, which outlives the wait.
    let (survey, others) = unsafe {
        let encode = |part, out| coder.encode(stream, plain, &recipe, part, out);
        #[expect(clippy::reversed_empty_ranges, reason = "that is the mistake")]
        let parts = [8..16, 0..24, 0..112, 32..16].map(|part| encode(part, out));
        let expand = |stream, memory| coder.expand(stream, memory, recipe.layout());
        let rest = [encode(0..16, out.add(4)), expand(stream, plain.add(8)), expand(&other, plain)];
        (coder.survey(stream, plain.add(2), 100), parts.into_iter().chain(rest))
    };
    stream.synchronize()?;
    assert!(!survey.is_queued() && matches!(survey.outcome(), Err(Error::Invalid(_))));
    for queued in others {
        assert!(!queued.is_queued() && matches!(queued.outcome(), Err(Error::Invalid(_))));
    }
    Ok(())
}

/// Every kind of block and the plain rest arrive, nothing else is written, and damage is reported.
pub fn an_expander_decodes_into_other_memory(device: &Device) -> Result<()> {
    let Some(bench) = Bench::new(device)? else { return Ok(()) };
    let (bytes, mut expander) = (one_of_each(9), bench.coder.expander()?);
    let recipe = Recipe::survey(&bytes);
    let mut stored = encoded_on_the_cpu(&recipe, &bytes)?;
    for is_damaged in [false, true] {
        if is_damaged {
            stored[..BLOCK / 2].fill(0xff);
        }
        let (from, to) = (bench.upload(&stored)?, bench.upload(&vec![0xa5; bytes.len() + 32])?);
        let (_, layout) = recipe.layout().slice(0..bytes.len()).expect("that is all of it");
        // SAFETY: the memory and the expander outlive the wait.
        let queued =
            unsafe { expander.expand(&bench.stream, to.ptr().add(16), from.ptr(), layout) };
        let found = contents(&bench.stream, &to)?;
        queued?;
        assert_eq!(expander.check(), if is_damaged { Err(Error::Damaged) } else { Ok(()) });
        assert!(is_damaged || found == [&[0xa5; 16], &*bytes, &[0xa5; 16]].concat());
    }
    Ok(())
}
