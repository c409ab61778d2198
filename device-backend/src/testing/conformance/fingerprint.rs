//! The checks of fingerprints, which every device can take, with a kernel or without.

use super::filled;
use crate::{
    Device, Result, fingerprint,
    testing::{Gate, pattern},
};

/// A range of any alignment and length has the fingerprint that its bytes have on the host.
pub fn fingerprints_of_any_shape_match_the_hosts(device: &Device) -> Result<()> {
    // Long enough that each block of a kernel goes round its loop several times.
    let (stream, bytes) = (device.stream()?, pattern((40 << 20) + 13, 1));
    let memory = filled(&stream, &bytes)?;
    let mut ranges = vec![(1, 5 << 20)];
    for skew in [0, 1, 2, 4, 7, 8, 12, 16] {
        ranges.extend([0, 1, 7, 8, 9, 16, 23, 24, 31, 4096, 100_003].map(|len| (skew, len)));
    }
    // SAFETY: the ranges lie in `memory`, which outlives the waits.
    let start = |&(skew, len)| unsafe { stream.fingerprint_raw(memory.ptr().add(skew), len) };
    let pending: Vec<_> = ranges.iter().map(start).collect();
    stream.synchronize()?;
    for (pending, (skew, len)) in pending.into_iter().zip(ranges) {
        assert_eq!(pending.wait()?, fingerprint(&bytes[skew..][..len]), "{len} bytes at {skew}");
    }
    assert_eq!(stream.fingerprint(memory).wait()?.1, fingerprint(&bytes));
    Ok(())
}

/// A fingerprint sees the work that was queued before it, and none that was queued after it.
pub fn fingerprints_wait_their_turn(device: &Device) -> Result<()> {
    let stream = device.stream()?;
    let (memory, first) = stream.fingerprint(filled(&stream, &[1; 4096])?).wait()?;
    assert_eq!(first, fingerprint(&[1; 4096]));
    let gate = Gate::hold(&stream)?;
    // SAFETY: the memory outlives the wait below.
    let second = unsafe {
        stream.fill_raw(memory.ptr(), 2, 4096)?;
        let second = stream.fingerprint_raw(memory.ptr(), 4096);
        stream.fill_raw(memory.ptr(), 3, 4096)?;
        second
    };
    assert!(!second.is_done());
    gate.open();
    stream.synchronize()?;
    assert_eq!(second.wait()?, fingerprint(&[2; 4096]));
    Ok(())
}
