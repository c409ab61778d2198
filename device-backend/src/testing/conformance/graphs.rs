//! The checks of a device's graphs.

use super::{contents, filled};
use crate::{Address, Device, DeviceMemory, Error, Result, Stream, testing::skip};

const LEN: usize = 1 << 20;

/// # Safety
///
/// Both must be `LEN` bytes long, and outlive the work.
unsafe fn copy(stream: &Stream, to: &DeviceMemory, from: &DeviceMemory) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { stream.copy_raw(Address::Device(to.ptr()), Address::Device(from.ptr()), LEN) }
}

/// A side stream joins through an event, and each launch runs the work of both in order.
pub fn a_graph_runs_only_when_launched_and_keeps_its_edges(device: &Device) -> Result<()> {
    if let Err(error) = device.check_graphs() {
        skip(error);
        return Ok(());
    }
    let (stream, side, other) = (device.stream()?, device.stream()?, device.stream()?);
    let zeros = || filled(&other, &vec![0; LEN]);
    let (mut input, first, second, output) = (zeros()?, zeros()?, zeros()?, zeros()?);
    other.write(&mut input, &vec![9; LEN])?;
    // SAFETY: the two streams get only work that can be captured, and the memory outlives it.
    let graph = unsafe {
        let capturing = stream.begin_capture()?;
        copy(&stream, &first, &input)?;
        side.wait_captured(&stream.record_captured()?)?;
        assert!(stream.is_capturing() && !other.is_capturing());
        assert_eq!(side.capture_id(), stream.capture_id());
        copy(&side, &second, &first)?;
        stream.wait_captured(&side.record_captured()?)?;
        // The capture must survive the drop of a stream that is part of it.
        drop(side);
        copy(&stream, &output, &second)?;
        stream.fill_raw(first.ptr(), 0xff, LEN)?;
        assert!(contents(&other, &first)? == [0; LEN], "captured work has run");
        capturing.end()?
    };
    assert!(!stream.is_capturing());
    for (byte, on) in (1..).zip([&stream, &other, &stream]) {
        on.write(&mut input, &vec![byte; LEN])?;
        // SAFETY: the memory outlives the wait.
        unsafe { graph.launch(on) }?;
        assert!(contents(on, &output)? == vec![byte; LEN], "launch {byte} is out of order");
    }
    Ok(())
}

/// After a capture that is dropped, the stream runs work again.
pub fn a_capture_refuses_what_it_cannot_repeat_and_always_ends(device: &Device) -> Result<()> {
    if let Err(error) = device.check_graphs() {
        skip(error);
        return Ok(());
    }
    let stream = device.stream()?;
    let memory = filled(&stream, &[1; 64])?;
    assert!(matches!(stream.record_captured(), Err(Error::Invalid(_))));
    // SAFETY: the stream gets only work that can be captured, and no graph is launched.
    unsafe {
        let capturing = stream.begin_capture()?;
        assert!(matches!(stream.begin_capture(), Err(Error::Invalid(_))));
        assert!(matches!(stream.call(|| ()), Err(Error::Invalid(_))));
        stream.fill_raw(memory.ptr(), 2, 64)?;
        drop(capturing);
    }
    assert!(!stream.is_capturing());
    assert_eq!(contents(&stream, &memory)?, [1; 64]);
    Ok(())
}
