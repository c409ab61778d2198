//! The kernels and their launches, on an emulator and on the GPU if there is one.

pub(crate) mod emulator;
mod speed;

use std::sync::Arc;

use super::{Limits, arguments::MOST_BLOCKS, surveyed};
use crate::{
    Device, Error, RawStream, Result,
    backend::CodecKernels,
    codec::{BLOCK, CodecCall, Header, Recipe, header::SHAPES},
    testing::{
        Call, Faults,
        conformance::{self, Bench},
        pattern,
        weights::{Float, mixture, normal},
    },
};
use emulator::Emulator;

/// Each of these conformance checks, on the emulator with such wavefronts.
macro_rules! emulated {
    ($name:ident, $wave:literal: $($(#[$slow:meta])? $check:ident)*) => {
        mod $name {
            use super::*;
            $(#[test]
            $(#[$slow])?
            fn $check() -> Result<()> {
                Emulator::device($wave).map_or(Ok(()), |(device, _)| conformance::$check(&device))
            })*
        }
    };
}

emulated!(wavefronts_of_32, 32:
    weights_shrink_and_noise_does_not
    any_part_is_encoded_alone
    changed_bytes_are_an_error
    streams_code_at_once
    coding_waits_its_turn
    #[ignore = "slow: emulates 5 MiB"]
    every_bit_pattern_survives_the_code
    #[ignore = "slow: emulates 60 MiB"]
    more_blocks_than_one_launch_takes_are_coded
);

emulated!(wavefronts_of_64, 64:
    mixtures_of_any_length_survive_the_code
    damage_stays_inside_the_memory
    an_expander_decodes_into_other_memory
);

/// A bench whose launches have few blocks, and fewer teams.
fn with_small_launches(device: &Device) -> Result<Bench> {
    let mut bench = Bench::new(device)?.expect("the device has a coder");
    let limits = Limits { blocks: 7, survey_teams: 2, encode_teams: 3, expand_teams: 4 };
    bench.coder.gpu.as_mut().expect("the device has kernels").limits = limits;
    Ok(bench)
}

#[test]
fn a_team_takes_many_blocks_and_a_call_many_launches() -> Result<()> {
    let Some((device, _)) = Emulator::device(64) else { return Ok(()) };
    with_small_launches(&device)?.round_trip(&mixture(23 * BLOCK + 5, 1))
}

/// Blocks that lie this close are each overwritten by the next one or two.
#[test]
fn no_block_is_overwritten_before_it_is_loaded() -> Result<()> {
    let Some((device, _)) = Emulator::device(32) else { return Ok(()) };
    let bytes = [pattern(40 * BLOCK, 1), vec![0; BLOCK], normal(Float::F32, BLOCK, 1)].concat();
    let (bench, recipe) = (Bench::new(&device)?.expect("it has a coder"), Recipe::survey(&bytes));
    let stored = conformance::encoded_on_the_cpu(&recipe, &bytes)?;
    for _seed in 0..4 {
        assert!(bench.expand(recipe.layout(), &stored)? == Ok(bytes.clone()));
    }
    Ok(())
}

/// No survey chooses these, but they are within the format.
#[test]
fn headers_whose_levels_are_as_long_as_can_be_are_coded() -> Result<()> {
    let (mut bytes, mut headers) = (Vec::new(), Vec::new());
    for (kind, shape) in (1..).zip(SHAPES) {
        for level in 0..3 {
            let symbols = [[1, 1, 2], [3, 4, 5], [6, 7, 1]];
            let header = |count: usize| {
                let escapes = [0, 1, 2].map(|it| if it <= level { count } else { 0 });
                Header { kind, symbols, escapes: escapes.map(super::narrow) }
            };
            let count = (0..=shape.values()).rfind(|&it| header(it).stored_len() < BLOCK).unwrap();
            let mut block = pattern(BLOCK, kind.into());
            for (at, value) in block.chunks_exact_mut(shape.width).enumerate() {
                // An odd factor scatters the values that escape.
                let escapes = at * 40_503 % shape.values() < count;
                let symbol = if escapes { [3, 6, 8][level] } else { 1 } + u32::from(value[0] & 1);
                let (mut bits, shift) = ([0; 4], 8 * shape.width + shape.extra - 9);
                bits[..shape.width].copy_from_slice(value);
                let bits =
                    u32::from_le_bytes(bits) & !(0xff >> shape.extra << shift) | symbol << shift;
                value.copy_from_slice(&bits.to_le_bytes()[..shape.width]);
            }
            bytes.extend(block);
            headers.push(header(count));
        }
    }
    let recipe = Arc::new(Recipe::new(bytes.len(), headers));
    for device in Emulator::device(64).map(|it| it.0).into_iter().chain([Device::auto()?]) {
        let Some(bench) = Bench::new(&device)? else { continue };
        bench.round_trip_by(&recipe, &bench.upload(&bytes)?, &bytes)?;
    }
    Ok(())
}

#[test]
fn a_launch_that_fails_is_reported_and_harms_no_later_one() -> Result<()> {
    let Some((device, faults)) = Emulator::device(32) else { return Ok(()) };
    let (bench, bytes) = (with_small_launches(&device)?, mixture(8 * BLOCK, 2));
    let (recipe, plain) = (Arc::new(Recipe::survey(&bytes)), bench.upload(&bytes)?);
    let (coder, stream, layout) = (&bench.coder, &bench.stream, recipe.layout());
    let out = device.alloc(bytes.len())?;
    // The first slot for turns has been cleared by the trial, and the second hasn't.
    let _first = coder.gpu.as_ref().expect("the device has kernels").slots.idle_turns()?;
    for launch in [0, 2] {
        faults.fail_nth(Call::Copy, launch);
        // SAFETY: the memory outlives the wait.
        let queued = unsafe { coder.expand(stream, out.ptr(), layout) };
        stream.synchronize()?;
        assert!(!queued.is_queued() && matches!(queued.outcome(), Err(Error::Driver { .. })));
    }
    faults.fail_nth(Call::Copy, 1);
    // SAFETY: as above.
    let survey = unsafe { coder.survey(stream, plain.ptr(), bytes.len()) };
    faults.fail_nth(Call::Copy, 1);
    // SAFETY: as above.
    let encode =
        unsafe { coder.encode(stream, plain.ptr(), &recipe, 0..layout.stored_len(), out.ptr()) };
    stream.synchronize()?;
    assert!(!survey.is_queued() && survey.outcome().is_err());
    assert!(!encode.is_queued() && encode.outcome().is_err());
    bench.round_trip_by(&recipe, &plain, &bytes)
}

/// Flips a bit in what one of the kernels has written.
struct Wrong(Emulator, usize);

// SAFETY: the bit lies in what the kernel may write.
unsafe impl CodecKernels for Wrong {
    unsafe fn launch(&self, stream: RawStream, call: CodecCall<'_>, teams: u32) -> Result<()> {
        let byte = match call {
            CodecCall::Survey(it) => it.headers.add(10),
            CodecCall::Encode(it) => it.out.add(it.len as usize - 1),
            CodecCall::Expand(it) => it.plain.add(6 * BLOCK),
        };
        let bit = u8::from(call.parts().0 == self.1);
        // SAFETY: the caller's promise, on the host.
        unsafe {
            self.0.launch(stream, call, teams)?;
            Device::host().backend().call(stream, Box::new(move || *byte.as_ptr() ^= bit))
        }
    }
}

#[test]
fn kernels_that_get_the_pattern_wrong_are_refused_once_and_for_all() {
    for (kernel, name) in ["the survey", "the encoder", "the decoder"].into_iter().enumerate() {
        let Some(emulator) = Emulator::new(32) else { return };
        let (device, faults) = Faults::wrap_with_codec(&Device::host(), Wrong(emulator, kernel));
        let (error, launches) = (device.coder().unwrap_err(), faults.calls(Call::Copy));
        assert!(matches!(&error, Error::Unsupported { reason, .. } if reason.starts_with(name)));
        assert_eq!((device.coder().unwrap_err(), faults.calls(Call::Copy)), (error, launches));
    }
}

#[test]
fn a_trial_that_the_driver_ends_is_made_again_and_serves_wrappers_too() -> Result<()> {
    let Some((device, faults)) = Emulator::device(32) else { return Ok(()) };
    faults.fail_nth(Call::Copy, 0);
    assert!(matches!(device.coder(), Err(Error::Driver { .. })));
    device.coder()?;
    let (launches, (wrapper, its_faults)) = (faults.calls(Call::Copy), Faults::wrap(&device));
    assert!(wrapper.coder()?.gpu.is_some());
    assert_eq!((faults.calls(Call::Copy), its_faults.device_bytes()), (launches, 0));
    Ok(())
}

#[test]
fn headers_that_no_survey_gives_are_refused() {
    let bf16 = |escapes| Header { kind: 1, escapes, ..Header::ZEROS };
    for header in [Header::PLAIN, Header::ZEROS, bf16([16_384, 9, 9])] {
        assert_eq!(surveyed(&header.to_bytes()), Ok(header));
    }
    let others = [6, super::UNWRITTEN].map(|kind| Header { kind, ..Header::ZEROS });
    let escapes = [[16_385, 0, 0], [1, 2, 0], [2, 1, 2], [16_000; 3]];
    for header in escapes.map(bf16).into_iter().chain(others) {
        assert!(surveyed(&header.to_bytes()).is_err(), "{header:?}");
    }
}

#[test]
fn the_conformance_suite_outgrows_a_launch() {
    const { assert!(conformance::MANY_BLOCKS > MOST_BLOCKS) };
}
