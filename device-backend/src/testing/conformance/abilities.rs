//! The checks of the optional abilities. One that a device lacks is reported as skipped.

use std::{
    fs::File,
    os::{
        fd::AsFd,
        unix::fs::{FileExt, OpenOptionsExt},
    },
    sync::Arc,
};

use super::{HEAD_START, contents, filled};
use crate::{
    Address, Device, DeviceMemory, Error, Reservation, Result, SpanCopy,
    testing::{Gate, mix, pattern, skip},
};

fn page_size(device: &Device) -> Option<usize> {
    let page = device.page_size();
    if page.is_none() {
        assert!(matches!(device.reserve(1), Err(Error::Unsupported { .. })));
        skip("the device has no virtual memory");
    }
    page
}

/// Memory comes and goes behind the same addresses, and a copy crosses from piece to piece.
pub fn addresses_outlive_their_memory(device: &Device) -> Result<()> {
    let Some(page) = page_size(device) else { return Ok(()) };
    let (stream, addresses) = (device.stream()?, Arc::new(device.reserve(1000 * page - 1)?));
    assert_eq!((addresses.len(), addresses.mapped()), (1000 * page, 0));
    assert!(addresses.ptr().addr().is_multiple_of(page as u64));
    let start = addresses.ptr().add(page + 3);
    for round in 0..3 {
        addresses.map(page..2 * page)?;
        addresses.map(2 * page..4 * page)?;
        assert_eq!(addresses.mapped(), 3 * page);
        let bytes = pattern(2 * page, round);
        // SAFETY: the range is mapped until the blocking copies have ended.
        unsafe {
            let mut view = DeviceMemory::from_raw(device, start, bytes.len(), addresses.clone());
            stream.write(&mut view, &bytes)?;
            assert!(contents(&stream, &view)? == bytes);
            addresses.unmap(0..addresses.len())?;
        }
        assert_eq!(addresses.mapped(), 0);
    }
    Ok(())
}

/// Ranges that are unaligned, outside, taken or cut are errors, and so is an impossible size.
pub fn wrong_mappings_are_refused_and_change_nothing(device: &Device) -> Result<()> {
    let Some(page) = page_size(device) else { return Ok(()) };
    let addresses: Reservation = device.reserve(4 * page)?;
    addresses.map(page..3 * page)?;
    for range in [1..page, 0..page + 1, 3 * page..5 * page, 0..2 * page, 2 * page..4 * page] {
        assert!(matches!(addresses.map(range.clone()), Err(Error::Invalid(_))), "{range:?}");
    }
    // SAFETY: no work is queued.
    assert!(matches!(unsafe { addresses.unmap(0..2 * page) }, Err(Error::Invalid(_))));
    assert_eq!(addresses.mapped(), 2 * page);
    for len in [1 << 56, usize::MAX] {
        assert!(matches!(device.reserve(len), Err(Error::OutOfMemory { .. })), "{len}");
    }
    Ok(())
}

/// Hundreds of spans of every alignment and length go up, across and down, and spare the gaps.
pub fn spans_of_any_shape_touch_only_their_range(device: &Device) -> Result<()> {
    const LENGTHS: [usize; 11] = [0, 1, 3, 15, 16, 17, 4096, 4099, 16384, 40_001, 300_000];
    let (mut places, mut ends) = (Vec::new(), [0usize; 2]);
    for n in 0..450 {
        let [len, from, to, ..] = mix(n).to_le_bytes().map(usize::from);
        let len = LENGTHS[len % LENGTHS.len()];
        let skews = [[0, 0], [from, from], [from * 4, to * 4], [from, to]][places.len() % 4];
        let starts = [0, 1].map(|side| ends[side].next_multiple_of(256) + skews[side]);
        ends = starts.map(|start| start + len + 1);
        places.push((starts, len));
    }
    let (stream, total) = (device.stream()?, ends[0].max(ends[1]));
    let (bytes, blank) = (pattern(total, 1), pattern(total, 2));
    let mut expected = blank.clone();
    for &([from, to], len) in &places {
        expected[to..][..len].copy_from_slice(&bytes[from..][..len]);
    }
    for hosts in [[true, false], [false, false], [false, true], [true, true]] {
        let mut pinned = [device.pinned(total)?, device.pinned(total)?];
        pinned[0].copy_from_slice(&bytes);
        pinned[1].copy_from_slice(&blank);
        let memory = [filled(&stream, &bytes)?, filled(&stream, &blank)?];
        let at = |side: usize, offset| match hosts[side] {
            true => Address::Host(pinned[side].host_ptr().wrapping_add(offset)),
            false => Address::Device(memory[side].ptr().add(offset)),
        };
        let span = |&([from, to], len): &([usize; 2], usize)| SpanCopy {
            dst: at(1, to),
            src: at(0, from),
            len,
        };
        // SAFETY: the spans lie apart, in memory that outlives the wait.
        let queued = unsafe { stream.copy_spans_raw(&places.iter().map(span).collect::<Vec<_>>()) };
        stream.synchronize().and(queued)?;
        let found = if hosts[1] { pinned[1].to_vec() } else { contents(&stream, &memory[1])? };
        assert!(found == expected, "on the host: {hosts:?}");
    }
    Ok(())
}

/// Spans are copied in stream order, and their list needn't outlive the call.
pub fn spans_wait_their_turn(device: &Device) -> Result<()> {
    let stream = device.stream()?;
    let (memory, host) = (filled(&stream, &[1; 4096])?, device.pinned(4096)?);
    let span = |at| SpanCopy {
        dst: Address::Host(host.host_ptr().wrapping_add(at)),
        src: Address::Device(memory.ptr().add(at)),
        len: 64,
    };
    let gate = Gate::hold(&stream)?;
    // SAFETY: both outlive the wait below.
    unsafe {
        stream.fill_raw(memory.ptr(), 2, 4096)?;
        stream.copy_spans_raw(&(0..4096).step_by(64).map(span).collect::<Vec<_>>())?;
    }
    let event = stream.record();
    std::thread::sleep(HEAD_START);
    assert!(!event.is_done());
    gate.open();
    event.wait()?;
    assert_eq!(*host, [2; 4096]);
    Ok(())
}

/// Device memory is written to a file and read back at any alignment, with and without `O_DIRECT`.
pub fn direct_files_move_any_range(device: &Device) -> Result<()> {
    let (stream, bytes) = (device.stream()?, pattern((2 << 20) + 4097, 3));
    let binary = std::env::current_exe().expect("the test binary has a path");
    for flags in [0, libc::O_DIRECT] {
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_TMPFILE | flags);
        let dirs = [binary.with_file_name(""), std::env::temp_dir()];
        let Some(file) = dirs.iter().find_map(|dir| options.open(dir).ok()) else {
            skip("no nameless file can be made with these flags");
            continue;
        };
        let direct = match device.direct_file(file.as_fd()) {
            Err(error @ Error::Unsupported { .. }) => {
                skip(error);
                return Ok(());
            }
            other => other?,
        };
        for (skew, offset) in [(0, 0), (5, 4096), (0, 77), (4096, 8192)] {
            let (len, from) = (bytes.len() - skew, filled(&stream, &bytes)?);
            let to = filled(&stream, &vec![0; bytes.len()])?;
            file.set_len(0).expect("the file is ours");
            // SAFETY: the ranges lie in idle memory.
            unsafe {
                assert_eq!(direct.write_raw(from.ptr().add(skew), len, offset)?, len);
                assert_eq!(direct.read_raw(to.ptr().add(skew), len, offset)?, len);
                assert_eq!(direct.read_raw(to.ptr(), 1, offset + len as u64)?, 0);
            }
            assert!(contents(&stream, &to)? == [&vec![0; skew], &bytes[skew..]].concat());
            let mut last = [0];
            if flags == 0 {
                file.read_exact_at(&mut last, offset + len as u64 - 1).expect("it was written");
                assert_eq!(bytes.last(), last.last());
            }
        }
    }
    Ok(())
}
