//! What every backend must do. Each check panics if the device fails it.
//!
//! The checks are public only for the macro, and are no part of the API.

mod abilities;
mod codec;
mod fingerprint;
mod graphs;
mod ipc;
mod reduce;

use std::{
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Duration,
};

pub use abilities::*;
pub use codec::*;
pub use fingerprint::*;
pub use graphs::*;
pub use ipc::*;
pub use reduce::*;

use super::{Gate, pattern};
use crate::{Address, Device, DeviceMemory, Error, Result, Stream};

/// Makes a `#[test]` of every conformance check, on the [`Device`] that the expression gives.
///
/// ```
/// device_backend::conformance_tests!(device_backend::Device::host());
/// ```
///
/// Any later release may add checks, or rename them, so a backend that breaks a documented promise
/// may begin to fail. Call it in a module of its own, where the tests' names can't clash with yours.
///
/// Some checks hold a stream while they watch another, so on a device whose frees wait for every
/// stream, run them with `--test-threads=1`.
#[macro_export]
macro_rules! conformance_tests {
    ($device:expr) => {
        $crate::__conformance_tests!($device;
            every_size_round_trips
            unaligned_copies_touch_only_their_range
            allocations_are_aligned_and_apart
            too_much_memory_is_a_typed_error
            work_is_asynchronous_and_in_order
            an_event_orders_another_stream
            a_priority_stream_keeps_its_order
            a_reused_event_keeps_its_earlier_waits
            a_transfer_outlives_its_handle_and_its_stream
            a_refused_transfer_hands_its_buffers_back
            registered_memory_is_copied_and_handed_back
            adopted_streams_and_memory_keep_their_owners
            callbacks_run_in_order_past_a_panic
            a_panicking_host_function_fails_later_waits
            threads_share_a_device_and_a_stream
            addresses_outlive_their_memory
            wrong_mappings_are_refused_and_change_nothing
            spans_of_any_shape_touch_only_their_range
            spans_wait_their_turn
            reductions_of_any_shape_touch_only_their_range
            wrong_reductions_are_refused
            fingerprints_of_any_shape_match_the_hosts
            fingerprints_wait_their_turn
            every_bit_pattern_survives_the_code
            mixtures_of_any_length_survive_the_code
            weights_shrink_and_noise_does_not
            any_part_is_encoded_alone
            more_blocks_than_one_launch_takes_are_coded
            streams_code_at_once
            damage_stays_inside_the_memory
            changed_bytes_are_an_error
            coding_waits_its_turn
            wrong_coding_is_refused
            an_expander_decodes_into_other_memory
            a_graph_runs_only_when_launched_and_keeps_its_edges
            a_capture_refuses_what_it_cannot_repeat_and_always_ends
            direct_files_move_any_range
            imports_share_a_block_and_outlive_it
            wrong_handles_are_refused
        );
    };
}

/// The inside of `conformance_tests!`, and no part of the API.
#[doc(hidden)]
#[macro_export]
macro_rules! __conformance_tests {
    ($device:expr; $($check:ident)*) => {
        $(#[test]
        fn $check() -> $crate::Result<()> {
            $crate::testing::conformance::$check(&$device)
        })*
    };
}

/// Long enough for wrongly ordered work to run ahead. A correct backend never depends on it.
const HEAD_START: Duration = Duration::from_millis(30);

fn contents(stream: &Stream, memory: &DeviceMemory) -> Result<Vec<u8>> {
    let mut bytes = vec![0; memory.len()];
    stream.read(memory, &mut bytes).map(|()| bytes)
}

fn filled(stream: &Stream, bytes: &[u8]) -> Result<DeviceMemory> {
    let mut memory = stream.device().alloc(bytes.len())?;
    stream.write(&mut memory, bytes).map(|()| memory)
}

/// Bytes survive the way up, across and down.
pub fn every_size_round_trips(device: &Device) -> Result<()> {
    let stream = device.stream()?;
    for len in [0, 1, 4095, 4097, 28_824_000] {
        let (bytes, mut host) = (pattern(len, len as u64), device.pinned(len)?);
        assert!(host.iter().all(|&byte| byte == 0));
        host.copy_from_slice(&bytes);
        let (mut host, first) = stream.upload(host, device.alloc(len)?).wait()?;
        let (_, second) = stream.copy(first, device.alloc(len)?).wait()?;
        host.fill(0);
        assert!(*stream.download(second, host).wait()?.1 == bytes, "{len} bytes");
    }
    Ok(())
}

/// A priority stream doesn't wait for an ordinary one, until it is told to.
pub fn a_priority_stream_keeps_its_order(device: &Device) -> Result<()> {
    let (ordinary, urgent, bytes) = (device.stream()?, device.priority_stream()?, pattern(999, 1));
    let (memory, mut host) = (filled(&urgent, &bytes)?, device.pinned(bytes.len())?);
    let gate = Gate::hold(&ordinary)?;
    // SAFETY: the memory outlives the waits below, and the copy after this one waits for it.
    unsafe { ordinary.fill_raw(memory.ptr(), 7, 99) }?;
    urgent.synchronize()?;
    urgent.wait_event(&ordinary.record())?;
    let download = urgent.download(memory, host);
    thread::sleep(HEAD_START);
    gate.open();
    (_, host) = download.wait()?;
    assert!(host[..99] == [7; 99] && host[99..] == bytes[99..]);
    Ok(())
}

/// Copies and fills work at any address.
pub fn unaligned_copies_touch_only_their_range(device: &Device) -> Result<()> {
    let (stream, mut expected, patch) = (device.stream()?, pattern(9000, 1), pattern(4099, 2));
    let memory = filled(&stream, &expected)?;
    // SAFETY: the ranges lie in `memory` and `patch`, which outlive the wait in `contents`.
    unsafe {
        let from = Address::Host(patch[1..].as_ptr().cast_mut());
        stream.copy_raw(Address::Device(memory.ptr().add(3)), from, 4098)?;
        stream.fill_raw(memory.ptr().add(5001), 0xab, 7)?;
    }
    expected[3..4101].copy_from_slice(&patch[1..]);
    expected[5001..5008].fill(0xab);
    assert!(contents(&stream, &memory)? == expected);
    Ok(())
}

/// Allocations are aligned to 256 bytes and don't overlap.
pub fn allocations_are_aligned_and_apart(device: &Device) -> Result<()> {
    let mut all = (1..40).map(|n| device.alloc(n * n * n * 67)).collect::<Result<Vec<_>>>()?;
    all.sort_by_key(DeviceMemory::ptr);
    assert!(all.iter().all(|memory| memory.ptr().addr().is_multiple_of(256)));
    assert!(all.windows(2).all(|pair| pair[0].ptr().add(pair[0].len()) <= pair[1].ptr()));
    let info = device.memory_info()?;
    assert!(0 < info.free && info.free <= info.total);
    Ok(())
}

/// An impossible size is refused with its number, and the device still works.
pub fn too_much_memory_is_a_typed_error(device: &Device) -> Result<()> {
    for len in [1 << 60, usize::MAX] {
        for error in [device.alloc(len).unwrap_err(), device.pinned(len).unwrap_err()] {
            assert!(
                matches!(error, Error::OutOfMemory { asked, .. } if asked == len as u64),
                "{error}"
            );
        }
    }
    let stream = device.stream()?;
    assert_eq!(contents(&stream, &filled(&stream, b"fine")?)?, b"fine");
    Ok(())
}

/// Queueing returns before the work has run, and the work waits its turn.
pub fn work_is_asynchronous_and_in_order(device: &Device) -> Result<()> {
    let stream = device.stream()?;
    let (memory, host) = (filled(&stream, &[1; 4096])?, device.pinned(4096)?);
    let gate = Gate::hold(&stream)?;
    // SAFETY: the download owns `memory` until it has ended, after the fill.
    unsafe { stream.fill_raw(memory.ptr(), 2, 4096) }?;
    let (download, event) = (stream.download(memory, host), stream.record());
    assert!(!download.wait_timeout(HEAD_START) && !event.is_done());
    gate.open();
    event.wait()?;
    assert!(event.is_done());
    assert_eq!(*download.wait()?.1, [2; 4096]);
    Ok(())
}

/// A stream that waits for an event sees what was written before it. Other streams run on.
pub fn an_event_orders_another_stream(device: &Device) -> Result<()> {
    let (writer, reader, bystander) = (device.stream()?, device.stream()?, device.stream()?);
    let (memory, host) = (filled(&writer, &[1; 4096])?, device.pinned(4096)?);
    let gate = Gate::hold(&writer)?;
    // SAFETY: the download owns `memory` until it has ended, after the fill.
    unsafe { writer.fill_raw(memory.ptr(), 2, 4096) }?;
    reader.wait_event(&writer.record())?;
    let download = reader.download(memory, host);
    bystander.synchronize()?;
    assert!(!download.wait_timeout(HEAD_START));
    gate.open();
    assert_eq!(*download.wait()?.1, [2; 4096]);
    Ok(())
}

/// Events are recycled, so recording one again must not release a stream that waits for it.
pub fn a_reused_event_keeps_its_earlier_waits(device: &Device) -> Result<()> {
    let (held, waiter, idle) = (device.stream()?, device.stream()?, device.stream()?);
    let gate = Gate::hold(&held)?;
    waiter.wait_event(&held.record())?;
    idle.synchronize()?;
    let behind = waiter.record();
    thread::sleep(HEAD_START);
    assert!(!behind.is_done());
    gate.open();
    behind.wait()
}

/// The queue, not the handle, keeps a transfer's buffers.
pub fn a_transfer_outlives_its_handle_and_its_stream(device: &Device) -> Result<()> {
    let (stream, watcher) = (device.stream()?, device.stream()?);
    let target = Arc::new(filled(&watcher, &[0; 4096])?);
    let mut host = device.pinned(4096)?;
    host.fill(9);
    let (alive, dropped) = mpsc::channel::<()>();
    // SAFETY: `target` keeps the range, and is read only after the upload has ended.
    let lent =
        unsafe { DeviceMemory::from_raw(device, target.ptr(), 4096, (target.clone(), alive)) };
    let gate = Gate::hold(&stream)?;
    drop(stream.upload(host, lent));
    drop(stream);
    assert_eq!(dropped.recv_timeout(HEAD_START), Err(mpsc::RecvTimeoutError::Timeout));
    gate.open();
    assert!(dropped.recv().is_err());
    assert_eq!(contents(&watcher, &target)?, [9; 4096]);
    Ok(())
}

/// Unequal lengths and another device's memory are errors that lose nothing.
pub fn a_refused_transfer_hands_its_buffers_back(device: &Device) -> Result<()> {
    let (stream, mut host) = (device.stream()?, device.pinned(10)?);
    host.fill(5);
    let failed = stream.upload(host, device.alloc(11)?).wait().unwrap_err();
    assert_eq!(failed.error(), &Error::LengthMismatch { from: 10, to: 11 });
    let (host, _) = failed.into_inner().expect("the buffers");

    let (other, _) = super::Faults::wrap(device);
    let failed = stream.upload(host, other.alloc(10)?).wait().unwrap_err();
    assert!(matches!(failed.error(), Error::Invalid(_)));
    assert_eq!(*failed.into_inner().expect("the buffers").0, [5; 10]);
    Ok(())
}

/// The caller's memory can be pinned at any alignment, even where two ranges share a page.
pub fn registered_memory_is_copied_and_handed_back(device: &Device) -> Result<()> {
    let stream = device.stream()?;
    for len in [0, 100, 3_000_001] {
        let (from, to) = (pattern(len, 3), vec![0; len]);
        let (from, to) = (device.register(from)?, device.register(to)?);
        let (_from, memory) = stream.upload(from, device.alloc(len)?).wait()?;
        assert!(stream.download(memory, to).wait()?.1.into_inner()? == pattern(len, 3));
    }
    Ok(())
}

/// An adopted stream is the same queue, and neither it nor lent memory is destroyed by us.
pub fn adopted_streams_and_memory_keep_their_owners(device: &Device) -> Result<()> {
    let stream = device.stream()?;
    let memory = Arc::new(filled(&stream, b"lent")?);
    // SAFETY: each owner is a handle to what it lends, and the memory is only read.
    let (adopted, lent) = unsafe {
        let lent = DeviceMemory::from_raw(device, memory.ptr(), 4, memory.clone());
        (device.adopt_stream(stream.raw(), stream.clone())?, lent)
    };
    assert_ne!(adopted.id(), stream.id());
    let gate = Gate::hold(&stream)?;
    assert!(!adopted.record().is_done());
    gate.open();
    assert_eq!(contents(&adopted, &lent)?, b"lent");
    drop((adopted, lent));
    assert_eq!(Arc::strong_count(&memory), 1);
    assert_eq!(contents(&stream, &memory)?, b"lent");
    Ok(())
}

/// Callbacks wait for the stream, keep their order, and survive each other. Queueing hundreds
/// behind a busy stream doesn't block.
pub fn callbacks_run_in_order_past_a_panic(device: &Device) -> Result<()> {
    let (stream, (sender, calls)) = (device.stream()?, mpsc::channel());
    let gate = Gate::hold(&stream)?;
    for n in 0..300 {
        let sender = sender.clone();
        stream.after(move |outcome| sender.send((n, outcome)).expect("the check is listening"));
        if n == 8 {
            stream.after(|_| std::panic::resume_unwind(Box::new("planned")));
        }
    }
    assert!(calls.recv_timeout(HEAD_START).is_err());
    drop((gate, sender));
    assert!(calls.iter().eq((0..300).map(|n| (n, Ok(())))));
    Ok(())
}

/// Data that a failed host function may have left unfinished is never reported as good.
pub fn a_panicking_host_function_fails_later_waits(device: &Device) -> Result<()> {
    let (stream, memory, host) = (device.stream()?, device.alloc(8)?, device.pinned(8)?);
    let (waiter, gate) = (device.stream()?, Gate::hold(&stream)?);
    let before = stream.record();
    stream.call(|| std::panic::resume_unwind(Box::new("planned")))?;
    waiter.wait_event(&stream.record())?;
    gate.open();
    assert_eq!(stream.download(memory, host).wait().unwrap_err().error(), &Error::Panicked);
    assert_eq!([stream.synchronize(), waiter.synchronize()], [const { Err(Error::Panicked) }; 2]);
    before.wait()?;
    device.stream()?.synchronize()
}

/// Threads that have never seen the device can use it, all at once.
pub fn threads_share_a_device_and_a_stream(device: &Device) -> Result<()> {
    let (stream, results) = (device.stream()?, Mutex::new(Vec::new()));
    let round_trips = |seed: u64| {
        (0..20).try_for_each(|round| {
            let bytes = pattern(70_001, seed * 100 + round);
            assert!(contents(&stream, &filled(&stream, &bytes)?)? == bytes);
            Ok(())
        })
    };
    thread::scope(|scope| {
        for seed in 0..4 {
            let (results, round_trips) = (&results, &round_trips);
            scope.spawn(move || {
                let result = round_trips(seed);
                crate::sync::lock(results).push(result);
            });
        }
    });
    crate::sync::lock(&results).drain(..).collect()
}
