//! Gathers from the caller's device memory, scatters to it, and many small buffers in one call.

use std::time::Duration;

use device_backend::testing::{Ability, Call, Faults, Gate, pattern};
use tiered_storage::{
    Buffer, Device, DeviceMemory, Error, FallbackKind, Store, Tier,
    testing::{Io, IoFaults},
};

use crate::fixture::{Fixture, HEAD_START, MIB, Outcome, TIERS};

const PIECE: usize = 1000;
const PAGE: usize = 64 * PIECE;

/// Slots of 64 pieces across 32 tensors, which hold random bytes.
fn slots(it: &Fixture, count: usize, seed: u64) -> Vec<Vec<DeviceMemory>> {
    let mut slots: Vec<_> = (0..count).map(|_| Vec::new()).collect();
    for tensor in 0..32 {
        let pieces = it.pieces(&pattern(2 * count * PIECE, seed * 32 + tensor), PIECE);
        pieces.into_iter().enumerate().for_each(|(n, piece)| slots[n % count].push(piece));
    }
    slots
}

fn pages(it: &Fixture, count: usize) -> Vec<Buffer> {
    (0..count).map(|_| it.store.buffer(PAGE).unwrap()).collect()
}

fn contents(it: &Fixture, slots: &[Vec<DeviceMemory>]) -> Vec<Vec<u8>> {
    slots.iter().map(|slot| it.joined(slot)).collect()
}

#[test]
fn pages_come_back_to_other_slots_through_any_host_budget_at_no_cost_to_the_device() -> Outcome {
    for host_budget in [0, PAGE + 512, 5 * PAGE, MIB] {
        let it = Fixture::new(0, host_budget);
        let (pages, from) = (pages(&it, 12), slots(&it, 12, 1));
        let from = it.store.gather(&pages, from, &it.stream).wait()?;
        let mut to = it.store.scatter(pages.iter().rev(), slots(&it, 12, 2), &it.stream).wait()?;
        to.reverse();
        assert!(contents(&it, &to) == contents(&it, &from), "{host_budget}");
        assert_eq!(it.used()[2] > 0, host_budget < MIB);
        assert_eq!(
            it.moved(Tier::Host, Tier::Device) + it.moved(Tier::File, Tier::Device),
            12 * PAGE
        );
    }
    Ok(())
}

#[test]
fn a_scatter_reads_every_tier_and_a_gather_replaces_every_copy() -> Outcome {
    let (it, len) = (Fixture::new(16 * MIB, 16 * MIB), 2 * MIB + 77);
    let buffers: Vec<_> = (0..).zip(TIERS).map(|(n, tier)| it.filled_in(tier, len, n)).collect();
    let spans =
        |seed| [999, 300_001, MIB].map(|piece| it.pieces(&pattern(len, seed), piece)).into();
    let filled = it.store.scatter(&buffers, spans(9), &it.stream).wait()?;
    assert!(contents(&it, &filled) == [0, 1, 2].map(|seed| pattern(len, seed)));
    assert!(buffers.iter().map(|buffer| buffer.state().tier()).eq(TIERS.map(Some)));

    it.store.gather(&buffers, spans(7), &it.stream).wait()?;
    assert_eq!((it.used()[0], it.used()[2]), (0, 0));
    buffers.iter().for_each(|buffer| it.assert_holds(buffer, 7));
    Ok(())
}

#[test]
fn both_wait_for_the_callers_stream_keep_their_order_and_hold_up_nobody_else() -> Outcome {
    for host_budget in [0, MIB] {
        let it = Fixture::new(0, host_budget);
        let ([from, to, other], pages) = ([1, 2, 3].map(|seed| slots(&it, 1, seed)), pages(&it, 2));
        let slow = it.device.stream()?;
        let gate = Gate::hold(&slow)?;
        for (piece, byte) in from[0].iter().zip([1; 64]).chain(to[0].iter().zip([2; 64])) {
            // SAFETY: the transfers keep the pieces until this work has ended.
            unsafe { slow.fill_raw(piece.ptr(), byte, PIECE) }?;
        }
        let gather = it.store.gather(&pages[..1], from, &slow);
        let scatter = it.store.scatter(&pages[..1], to, &slow);
        let _other = it.store.gather(&pages[1..], other, &it.stream).wait()?;
        assert!(!gather.wait_timeout(HEAD_START) && !scatter.is_done());
        gate.open();
        assert!(contents(&it, &scatter.wait()?) == [[1; PAGE]]);
    }
    Ok(())
}

#[test]
fn a_scatter_waits_for_a_slow_reader_of_its_spans_and_keeps_its_source_from_a_writer() -> Outcome {
    let it = Fixture::new(MIB, MIB);
    let (page, to) = (it.filled_in(Tier::Host, PAGE, 1), slots(&it, 1, 2));
    let slow = it.device.stream()?;
    let gate = Gate::hold(&slow)?;
    let scatter = it.store.scatter([&page], to, &slow);
    let writer = page.write_host_async();
    assert!(!writer.wait_timeout(HEAD_START) && !scatter.is_done());
    gate.open();
    writer.wait()?.fill(0);
    assert!(contents(&it, &scatter.wait()?) == [pattern(PAGE, 1)]);
    Ok(())
}

#[test]
fn wrong_arguments_and_failures_hand_the_pieces_back() -> Outcome {
    let it = Fixture::new(0, MIB);
    let (pages, short) = (pages(&it, 2), it.store.buffer(PAGE - 1)?);
    let mut spans = slots(&it, 2, 1);
    let expected = contents(&it, &spans);
    for (buffers, says) in [
        (vec![&pages[0]], "1 buffers, but 2 lists"),
        (vec![&pages[0], &short], "has 63999 bytes, but its spans have 64000"),
        (vec![&pages[0], &pages[0]], "named twice"),
    ] {
        let failed = it.store.gather(buffers, spans, &it.stream).wait().unwrap_err();
        assert!(failed.to_string().contains(says), "{failed}");
        spans = failed.into_inner().ok_or("no pieces")?;
    }
    let (error, back) =
        it.store.scatter(&pages, spans, &it.stream).wait().unwrap_err().into_parts();
    assert!(matches!(error, Error::Empty { .. }), "{error}");
    it.faults.fail_nth(Call::Copy, 0);
    let failed = it.store.gather(&pages, back.ok_or("no pieces")?, &it.stream).wait().unwrap_err();
    assert!(pages.iter().all(|page| !page.state().has_data()));
    it.store.gather(&pages, failed.into_inner().ok_or("no pieces")?, &it.stream).wait()?;
    assert!(*pages[1].read_host()? == expected[1]);

    let foreign = vec![vec![Faults::wrap(&Device::auto()?).0.alloc(PAGE)?]];
    let failed = it.store.gather(&pages[..1], foreign, &it.stream).wait().unwrap_err();
    assert!(failed.to_string().starts_with("a span is on"), "{failed}");
    Ok(())
}

#[test]
fn small_buffers_share_their_launches_and_their_disk_io() -> Outcome {
    let io = IoFaults::new();
    let it = Fixture::with(8 * MIB, 8 * MIB, |it| it.io_faults(&io));
    let buffers: Vec<_> = (0..2000).map(|seed| it.filled(4096, seed)).collect();
    let before = it.faults.calls(Call::Copy);
    for tier in [Tier::Host, Tier::Device, Tier::File, Tier::Device] {
        it.store.move_to(&buffers, tier).wait()?;
    }
    let calls = [it.faults.calls(Call::Copy) - before, io.calls(Io::Read), io.calls(Io::Write)];
    assert!(calls.iter().all(|&count| count < 40) || !it.device.has_kernels(), "{calls:?}");
    (0..).zip(&buffers).for_each(|(seed, buffer)| it.assert_holds(buffer, seed));
    Ok(())
}

#[test]
fn without_kernels_the_bytes_are_the_same_and_the_store_says_so() -> Outcome {
    let (device, faults) = Faults::wrap(&Device::auto()?);
    faults.hide(Ability::Kernels);
    let (store, stream) = (Store::builder(&device).host_budget(1 << 20).build()?, device.stream()?);
    let (buffer, mut memory) = (store.buffer(PAGE)?, device.alloc(PAGE)?);
    stream.write(&mut memory, &pattern(PAGE, 1))?;
    store.gather([&buffer], vec![memory.split(100)?], &stream).wait()?;
    assert!(*buffer.read_host()? == pattern(PAGE, 1));
    assert!(store.stats().fallbacks().iter().any(|it| it.kind() == FallbackKind::CopyLoop));
    Ok(())
}

#[test]
fn a_stalled_scatter_from_the_host_holds_up_no_line_for_the_device() -> Outcome {
    let it = Fixture::with(2 * MIB, 8 * MIB, |it| it.lease_timeout(HEAD_START));
    let [page, large, small] = [4096, 2 * MIB, 4096].map(|len| it.filled_in(Tier::Host, len, 1));
    let held = it.filled(MIB, 2);
    let _lease = held.read(&it.stream)?;

    let (slow, spans) = (it.device.stream()?, vec![it.pieces(&[0; 4096], 4096)]);
    let gate = Gate::hold(&slow)?;
    let scatter = it.store.scatter([&page], spans, &slow);
    let (refused, fits) = (large.read_async(&it.stream), small.read_async(&it.stream));
    let ended =
        [fits.wait_timeout(Duration::from_secs(20)), refused.wait_timeout(Duration::from_secs(20))];
    gate.open();
    scatter.wait()?;
    assert!(matches!(refused.wait(), Err(Error::NoRoom { .. })));
    assert_eq!(ended, [true, true], "the one that fits, and the one that must time out");
    Ok(())
}

#[test]
fn a_parked_gather_leaves_its_other_buffers_readable() -> Outcome {
    let it = Fixture::new(MIB, MIB);
    let buffers = [1, 2].map(|seed| it.filled_in(Tier::Host, 4096, seed));
    let lease = buffers[1].read_host()?;
    let spans = [3, 4].map(|seed| it.pieces(&pattern(4096, seed), 4096)).into();
    let gather = it.store.gather(&buffers, spans, &it.stream);
    let passing = buffers[0].read_host().map(|bytes| bytes.to_vec());
    drop(lease);
    gather.wait()?;
    assert!([1, 3].map(|seed| pattern(4096, seed)).contains(&passing?));
    Ok(())
}

#[test]
fn a_parked_gather_keeps_a_write_that_passed_it() -> Outcome {
    let it = Fixture::with(MIB, MIB, |it| it.lease_timeout(10 * HEAD_START));
    let buffers = [1, 2].map(|seed| it.filled_in(Tier::Host, 4096, seed));
    let _lease = buffers[1].read_host()?;
    let spans = [3, 4].map(|seed| it.pieces(&pattern(4096, seed), 4096)).into();
    let gather = it.store.gather(&buffers, spans, &it.stream);
    buffers[0].write_host()?.fill(7);
    assert!(gather.wait().is_err());
    assert!(*buffers[0].read_host()? == [7; 4096]);
    Ok(())
}

#[test]
fn room_that_a_scatter_holds_is_waited_for_with_no_deadline() -> Outcome {
    let it = Fixture::with(PAGE, PAGE, |it| it.lease_timeout(Duration::ZERO));
    let ([other, woken], page) =
        ([1, 2].map(|seed| it.filled_in(Tier::File, PAGE, seed)), it.filled(PAGE, 3));
    let (slow, mut to) = (it.device.stream()?, slots(&it, 1, 4));
    for is_wake in [false, true] {
        it.assert_holds(&page, 3);
        page.swap(&page).wait()?;
        let gate = Gate::hold(&slow)?;
        let scatter = it.store.scatter([&page], to, &slow);
        let asked = if is_wake { it.store.wake([&woken]) } else { other.move_to(Tier::Device) };
        assert!(!asked.wait_timeout(HEAD_START));
        gate.open();
        to = scatter.wait()?;
        asked.wait()?;
    }
    Ok(())
}
