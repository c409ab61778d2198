//! What becomes of ROCm's kernels when the compiler is missing, fails, or makes wrong code.

use device_backend::{
    Address, DType, Device, Error, Op, Reduction, Result, SpanCopy,
    testing::{Gate, conformance},
};

use crate::rocm::{on_stand_in, on_stand_in_with};

pub(crate) fn reduce_a_byte(device: &Device) -> Result<()> {
    let (stream, mut memory, mut found) = (device.stream()?, device.alloc(1)?, [0]);
    stream.write(&mut memory, &[21])?;
    let sources = [memory.ptr(); 2];
    // SAFETY: the memory outlives the read, which waits.
    unsafe { stream.reduce_raw(Reduction::new(memory.ptr(), &sources, 1, DType::U8, Op::Sum)) }?;
    stream.read(&memory, &mut found)?;
    assert_eq!(found, [42]);
    Ok(())
}

fn assert_is_refused(outcome: Result<()>, words: &str) {
    let Err(Error::Unsupported { reason, .. }) = &outcome else { panic!("{outcome:?}") };
    assert!(reason.contains(words), "{reason}");
}

fn assert_falls_back(device: &Device, words: &str) -> Result<()> {
    assert!(!device.has_kernels());
    assert_is_refused(device.check_kernels(), words);
    assert_is_refused(device.check_fingerprint_kernel(), words);
    assert_is_refused(reduce_a_byte(device), words);
    assert_is_refused(device.coder().map(drop), words);
    conformance::spans_wait_their_turn(device)?;
    conformance::fingerprints_wait_their_turn(device)
}

#[test]
fn each_gpu_compiles_its_own_kernels_and_they_pass_their_trials() -> Result<()> {
    on_stand_in(700, "", |first, _| {
        for device in [first, &Device::auto_nth(1)?] {
            device.check_kernels().and(device.check_fingerprint_kernel())?;
            reduce_a_byte(device)?;
            device.coder()?;
            conformance::spans_wait_their_turn(device)?;
        }
        Ok(())
    })
}

#[test]
fn a_missing_compiler_is_named_and_copies_take_over() -> Result<()> {
    on_stand_in_with(700, &[("MEMLANE_HIPRTC_LIBRARY", "/absent/hiprtc.so")], |device, _| {
        assert_falls_back(device, "correct or unset MEMLANE_HIPRTC_LIBRARY")
    })
}

#[test]
fn another_library_is_no_compiler() -> Result<()> {
    on_stand_in_with(700, &[("MEMLANE_HIPRTC_LIBRARY", "libc.so.6")], |device, _| {
        assert_falls_back(device, "lacks hiprtc")
    })
}

#[test]
fn a_failed_compile_gives_its_first_error_and_copies_take_over() -> Result<()> {
    on_stand_in(700, "bad-compiler", |device, _| {
        assert_falls_back(device, "copy_spans.cu:1:1: error: the stand-in refuses it")
    })
}

#[test]
fn a_large_source_is_compiled_at_first_use_and_fails_alone_and_for_good() -> Result<()> {
    on_stand_in(700, "", |device, hip| {
        hip.fail_next(c"hiprtcCompileProgram", 1);
        for _ in 0..2 {
            assert_is_refused(reduce_a_byte(device), "hipRTC can't compile reduce.cu");
        }
        device.check_kernels().and(device.check_fingerprint_kernel())
    })
}

#[test]
fn a_copy_kernel_that_gets_the_pattern_wrong_is_not_used() -> Result<()> {
    on_stand_in(700, "wrong-copies", |device, _| {
        assert_falls_back(device, "the copy kernel got a known pattern wrong")
    })
}

#[test]
fn a_fingerprint_kernel_that_gets_the_pattern_wrong_is_not_used() -> Result<()> {
    on_stand_in(700, "wrong-sums", |device, _| {
        assert_is_refused(device.check_fingerprint_kernel(), "a wrong result");
        device.check_kernels().and(conformance::fingerprints_wait_their_turn(device))
    })
}

#[test]
fn a_reduce_kernel_that_flushes_subnormals_is_not_used() -> Result<()> {
    on_stand_in(700, "no-subnormals", |device, _| {
        assert_is_refused(reduce_a_byte(device), "the sum of bf16 got a known pattern wrong");
        device.check_kernels()
    })
}

#[test]
fn coding_kernels_that_get_the_pattern_wrong_are_not_used() -> Result<()> {
    on_stand_in(700, "idle-coder", |device, _| {
        assert_is_refused(device.coder().map(drop), "got a known pattern wrong");
        reduce_a_byte(device)
    })
}

#[test]
fn a_trial_does_not_wait_for_other_streams() -> Result<()> {
    on_stand_in(700, "", |device, _| {
        let (held, stream, memory) = (device.stream()?, device.stream()?, device.alloc(1)?);
        let (gate, sources) = (Gate::hold(&held)?, [memory.ptr()]);
        // SAFETY: the memory outlives the wait.
        unsafe {
            stream.reduce_raw(Reduction::new(memory.ptr(), &sources, 1, DType::U8, Op::Max))
        }?;
        stream.synchronize()?;
        assert!(!held.record().is_done());
        gate.open();
        Ok(())
    })
}

#[test]
fn spans_in_memory_that_is_not_pinned_never_reach_the_kernel() -> Result<()> {
    on_stand_in(700, "", |device, _| {
        let (stream, memory, mut plain) = (device.stream()?, device.alloc(9)?, [7u8; 9]);
        let start = plain.as_mut_ptr();
        let span = |at| SpanCopy {
            dst: Address::Host(start.wrapping_add(at)),
            src: Address::Device(memory.ptr().add(at)),
            len: 1,
        };
        // SAFETY: both outlive the wait. The stand-in checks each address before it copies.
        let queued = unsafe { stream.copy_spans_raw(&Vec::from_iter((0..9).map(span))) };
        stream.synchronize()?;
        assert!(matches!(queued, Err(Error::Driver { call: "hipHostGetDevicePointer", .. })));
        assert_eq!(plain, [7; 9]);
        Ok(())
    })
}
