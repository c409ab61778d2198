//! Reuse of memory that queued work may still touch.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use device_backend::Address;
use device_backend::testing::{Call, Gate};
use pool_alloc::{Block, Device, DevicePtr, Pool, Stream};

use crate::{Outcome, device};

const LEN: usize = 4096;

/// Time for wrongly ordered work to run ahead. No test needs it in order to pass.
const HEAD_START: Duration = Duration::from_millis(50);

fn streams<const N: usize>(device: &Device) -> [Stream; N] {
    std::array::from_fn(|_| device.stream().unwrap())
}

fn pool_of(device: &Device, blocks: usize) -> Pool {
    Pool::device(device).capacity((blocks * LEN) as u64).build().unwrap()
}

/// Queues a write that doesn't keep the block, as a kernel wouldn't.
fn kernel(stream: &Stream, block: &Block, byte: u8) {
    // SAFETY: every caller has made `stream` one of the block's, so the pool orders its reuse.
    unsafe { stream.fill_raw(block.ptr(), byte, block.len()) }.unwrap();
}

/// Frees `len` bytes on `stream` that it writes to once the gate is opened.
fn free_with_late_write(pool: &Pool, len: usize, stream: &Stream) -> Gate {
    let block = pool.alloc_on(len, stream).unwrap();
    let gate = Gate::hold(stream).unwrap();
    kernel(stream, &block, 0xee);
    gate
}

fn open_late(gate: Gate) {
    thread::spawn(move || {
        thread::sleep(HEAD_START);
        gate.open();
    });
}

/// Asserts that the block is full of `byte` once all the streams have ended their work.
#[track_caller]
fn assert_ends_as(block: &Block, byte: u8, streams: &[&Stream]) {
    streams.iter().for_each(|stream| stream.synchronize().unwrap());
    let mut bytes = vec![0; block.len()];
    streams[0].read(block, &mut bytes).unwrap();
    assert!(bytes.iter().all(|&found| found == byte), "an earlier owner's write came last");
}

#[test]
fn a_stream_reuses_its_own_memory_with_no_driver_call() {
    let (_turn, device, faults) = device();
    let ([a], pool) = (streams(&device), pool_of(&device, 1));
    let _gate = free_with_late_write(&pool, LEN, &a);
    for len in 1..=LEN {
        pool.alloc_on(len, &a).unwrap();
    }
    let calls = [Call::Record, Call::WaitEvent, Call::Alloc].map(|call| faults.calls(call));
    assert_eq!(calls, [0, 0, 1]);
}

#[test]
fn another_stream_gets_the_memory_behind_an_event() {
    let (_turn, device, _) = device();
    let ([a, b], pool) = (streams(&device), pool_of(&device, 1));
    let gate = free_with_late_write(&pool, LEN, &a);
    let held = a.record();
    let block = pool.alloc_on(LEN, &b).unwrap();
    assert!(!held.is_done(), "the host must not wait");
    kernel(&b, &block, 1);
    open_late(gate);
    assert_ends_as(&block, 1, &[&a, &b]);
    assert_eq!((pool.stats().stream_waits(), pool.stats().host_waits()), (1, 0));
}

#[test]
fn a_stream_avoids_a_wait_without_cutting_a_hole_in_two() {
    let (_turn, device, faults) = device();
    let ([a, b], pool) = (streams(&device), pool_of(&device, 4));
    let _gate = free_with_late_write(&pool, LEN, &a);
    let _block = pool.alloc_on(LEN, &b).unwrap();
    assert_eq!([faults.calls(Call::Record), faults.calls(Call::WaitEvent)], [0, 0]);
    assert_eq!(pool.stats().largest_hole(), 3 * LEN as u64);
}

#[test]
fn memory_merged_by_a_second_stream_is_not_touched_early_by_a_third() {
    let (_turn, device, _) = device();
    let ([a, b, c], pool) = (streams(&device), pool_of(&device, 2));
    let neighbour = pool.alloc_on(LEN, &b).unwrap();
    let gate = free_with_late_write(&pool, LEN, &a);
    drop(neighbour);
    let both = pool.alloc_on(2 * LEN, &c).unwrap();
    kernel(&c, &both, 1);
    open_late(gate);
    assert_ends_as(&both, 1, &[&a, &b, &c]);
}

#[test]
fn a_fence_holds_back_every_stream_that_takes_a_part() {
    let (_turn, device, _) = device();
    let ([a, b, c], pool) = (streams(&device), pool_of(&device, 2));
    let gate = free_with_late_write(&pool, 2 * LEN, &a);
    let (_first, second) = (pool.alloc_on(LEN, &b).unwrap(), pool.alloc_on(LEN, &c).unwrap());
    kernel(&c, &second, 1);
    open_late(gate);
    assert_ends_as(&second, 1, &[&a, &b, &c]);
}

#[test]
fn a_free_is_not_forgotten_behind_many_later_fences() {
    let (_turn, device, _) = device();
    let ([a, b, c], pool) = (streams(&device), pool_of(&device, 22));
    let later: Vec<_> = (0..20).map(|_| pool.alloc_on(LEN, &a).unwrap()).collect();
    let gate = free_with_late_write(&pool, 2 * LEN, &a);
    let mut taken = vec![pool.alloc_on(LEN, &b).unwrap()];
    // Each of these is taken behind a new fence, since the rest of the first block is further up.
    for block in later {
        let address = block.ptr();
        drop(block);
        taken.push(pool.alloc_on(LEN, &b).unwrap());
        assert_eq!(taken.last().unwrap().ptr(), address);
    }
    let block = pool.alloc_on(LEN, &c).unwrap();
    kernel(&c, &block, 1);
    open_late(gate);
    assert_ends_as(&block, 1, &[&a, &b, &c]);
}

#[test]
fn a_block_used_on_several_streams_waits_for_each() {
    for stalled in 0..3 {
        let (_turn, device, _) = device();
        let ([a, b, c, next], pool) = (streams(&device), pool_of(&device, 1));
        let block = pool.alloc_on(LEN, &a).unwrap();
        block.use_on(&b).unwrap();
        block.use_on(&c).unwrap();
        let stalled = [&a, &b, &c][stalled];
        let gate = Gate::hold(stalled).unwrap();
        kernel(stalled, &block, 0xee);
        drop(block);

        let block = pool.alloc_on(LEN, &next).unwrap();
        kernel(&next, &block, 1);
        open_late(gate);
        assert_ends_as(&block, 1, &[stalled, &next]);
    }
}

#[test]
fn a_transfer_on_another_stream_waits_for_the_earlier_owner() {
    let (_turn, device, _) = device();
    let ([a, b], pool) = (streams(&device), pool_of(&device, 1));
    let mut host = device.pinned(LEN).unwrap();
    host.fill(1);
    let gate = free_with_late_write(&pool, LEN, &a);
    let upload = b.upload(host, pool.alloc_on(LEN, &a).unwrap());
    open_late(gate);
    let (_host, block) = upload.wait().unwrap();
    assert_ends_as(&block, 1, &[&a, &b]);
}

#[test]
fn a_block_with_no_stream_is_free_of_queued_work() {
    let (_turn, device, _) = device();
    let ([a], pool) = (streams(&device), pool_of(&device, 1));
    let gate = free_with_late_write(&pool, LEN, &a);
    let written = a.record();
    open_late(gate);
    let _block = pool.alloc(LEN).unwrap();
    assert!(written.is_done());
}

#[test]
fn a_pinned_block_waits_for_its_fence_even_on_its_own_stream() {
    let (_turn, device, _) = device();
    let ([a], mut source) = (streams(&device), device.alloc(LEN).unwrap());
    a.write(&mut source, &[0xee; LEN]).unwrap();
    let pool = Pool::pinned(&device).capacity(2 * LEN as u64).build().unwrap();
    let block = pool.alloc_on(LEN, &a).unwrap();
    let (base, gate) = (block.host_ptr(), Gate::hold(&a).unwrap());
    // SAFETY: `source` outlives the copy, and the pool orders the block's reuse.
    unsafe { a.copy_raw(Address::Host(base), Address::Device(source.ptr()), LEN) }.unwrap();
    drop(block);

    let elsewhere = pool.alloc_on(LEN, &a).unwrap();
    assert_ne!(elsewhere.host_ptr(), base);
    assert_eq!(pool.stats().host_waits(), 0);

    open_late(gate);
    let mut block = pool.alloc_on(LEN, &a).unwrap();
    block.fill(1);
    a.synchronize().unwrap();
    assert!(block.host_ptr() == base && *block == [1; LEN]);
}

#[test]
fn reuse_stays_ordered_when_the_driver_refuses_events() {
    for call in [Call::Record, Call::WaitEvent] {
        let (_turn, device, faults) = device();
        let ([a, b], pool) = (streams(&device), pool_of(&device, 1));
        let gate = free_with_late_write(&pool, LEN, &a);
        faults.fail_nth(call, 0);
        open_late(gate);
        let block = pool.alloc_on(LEN, &b).unwrap();
        kernel(&b, &block, 1);
        assert_ends_as(&block, 1, &[&a, &b]);
        assert_eq!(faults.injected(), 1);
    }
}

#[test]
fn a_dropped_pool_keeps_its_memory_for_queued_work() {
    let (_turn, device, faults) = device();
    let ([a], pool) = (streams(&device), pool_of(&device, 1));
    let block = pool.alloc_on(LEN, &a).unwrap();
    let gate = Gate::hold(&a).unwrap();
    let (report, seen) = mpsc::channel();
    let probe = faults.clone();
    a.call(move || report.send(probe.device_bytes()).unwrap()).unwrap();
    open_late(gate);
    drop((block, pool));
    assert!(seen.recv().unwrap() >= LEN);
    assert_eq!(faults.device_bytes(), 0);
}

#[test]
fn the_last_block_can_be_dropped_by_its_own_stream() {
    let (_turn, device, faults) = device();
    let [a] = streams(&device);
    let block = pool_of(&device, 1).alloc_on(LEN, &a).unwrap();
    a.call(move || drop(block)).unwrap();
    for _ in 0..30_000 {
        if faults.device_bytes() == 0 {
            return;
        }
        thread::sleep(Duration::from_millis(1));
    }
    panic!("the pool's memory was never freed");
}

#[test]
fn the_pool_lets_go_of_streams_that_come_and_go() {
    let (_turn, device, _) = device();
    let ([real], pool) = (streams(&device), pool_of(&device, 400));
    let alive = Arc::new(());
    // The walls keep each stream's memory in a hole of its own, which nobody wants.
    let pairs: Vec<_> = (0..200).map(|_| [pool.alloc(512), pool.alloc(512)]).collect();
    let mut walls = Vec::new();
    for [block, wall] in pairs {
        // SAFETY: the owner holds the stream that the handle names.
        let stream = unsafe { device.adopt_stream(real.raw(), (real.clone(), alive.clone())) };
        block.unwrap().use_on(&stream.unwrap()).unwrap();
        walls.push(wall);
        pool.alloc(LEN).unwrap();
        real.synchronize().unwrap();
    }
    assert!(Arc::strong_count(&alive) < 100, "{} are alive", Arc::strong_count(&alive));
    pool.drain();
    assert_eq!(Arc::strong_count(&alive), 1);
}

/// Queues a fill and a read-back that don't keep the block.
fn stamp(stream: &Stream, at: DevicePtr, len: usize, byte: u8, out: *mut u8) {
    // SAFETY: the pool orders the block's reuse, and the caller keeps `out` until the stream ends.
    unsafe {
        stream.fill_raw(at, byte, len).unwrap();
        stream.call(thread::yield_now).unwrap();
        stream.copy_raw(Address::Host(out), Address::Device(at), len).unwrap();
    }
}

#[test]
fn threads_and_streams_on_a_tight_pool_never_share_bytes() {
    const ROUNDS: usize = 400;
    let (_turn, device, _) = device();
    // Room for every thread's block however the three others lie.
    let pool = pool_of(&device, 7);
    thread::scope(|scope| {
        for byte in 1..=4 {
            let (device, pool) = (&device, &pool);
            scope.spawn(move || {
                let streams: [Stream; 2] = streams(device);
                let out = device.pinned(ROUNDS * LEN).unwrap();
                let mut rng = fastrand::Rng::with_seed(byte.into());
                let lens: Vec<_> = (0..ROUNDS).map(|_| rng.usize(1..=LEN)).collect();
                for (round, &len) in lens.iter().enumerate() {
                    let stream = &streams[rng.usize(..2)];
                    let block = match rng.u8(..8) {
                        0 => pool.alloc(len),
                        1 => pool.alloc_on(len, &streams[0]),
                        _ => pool.alloc_on(len, stream),
                    };
                    let block = block.unwrap();
                    block.use_on(stream).unwrap();
                    stamp(stream, block.ptr(), len, byte, out.host_ptr().wrapping_add(round * LEN));
                }
                streams.iter().for_each(|stream| stream.synchronize().unwrap());
                for (copy, len) in out.chunks(LEN).zip(lens) {
                    assert!(copy[..len].iter().all(|&found| found == byte));
                }
            });
        }
    });
    assert_eq!((pool.stats().blocks(), pool.stats().largest_hole()), (0, 7 * LEN as u64));
}

#[test]
fn a_block_that_is_freed_by_address_is_freed_in_its_streams_order() {
    let (_turn, device, _) = device();
    let ([a, b], pool) = (streams(&device), pool_of(&device, 1));
    let (block, gate) = (pool.alloc_on(LEN, &a).unwrap(), Gate::hold(&a).unwrap());
    kernel(&a, &block, 0xee);
    pool.free_raw(block.into_raw()).unwrap();
    let next = pool.alloc_on(LEN, &b).unwrap();
    kernel(&b, &next, 1);
    open_late(gate);
    assert_ends_as(&next, 1, &[&b, &a]);
}

#[test]
fn a_dropped_stream_is_still_waited_for_and_its_reused_handle_is_a_new_stream() {
    let (_turn, device, _) = device();
    let ([first, second], pool) = (streams(&device), pool_of(&device, 1));
    // SAFETY: the owner is the stream itself.
    let adopt = |it: &Stream| unsafe { device.adopt_stream(it.raw(), it.clone()) }.unwrap();
    let gate = free_with_late_write(&pool, LEN, &adopt(&first));
    drop(pool.alloc_on(LEN, &adopt(&first)).unwrap());
    assert_eq!(pool.stats().stream_waits(), 1, "the same handle passed for the same stream");

    drop(first);
    let next = pool.alloc_on(LEN, &second).unwrap();
    kernel(&second, &next, 1);
    open_late(gate);
    thread::sleep(2 * HEAD_START);
    assert_ends_as(&next, 1, &[&second]);
}

#[test]
fn blocks_freed_in_turn_on_two_stalled_streams_can_be_allocated_as_one() {
    let (_turn, device, _) = device();
    let ([a, b, c], pool) = (streams(&device), pool_of(&device, 8));
    let blocks: Vec<_> =
        [&a, &b].repeat(4).into_iter().map(|it| (pool.alloc_on(LEN, it).unwrap(), it)).collect();
    let gates = [&a, &b].map(|stream| Gate::hold(stream).unwrap());
    blocks.into_iter().for_each(|(block, stream)| kernel(stream, &block, 0xee));
    let whole = pool.alloc_on(8 * LEN, &c).unwrap();
    kernel(&c, &whole, 1);
    gates.into_iter().for_each(open_late);
    assert_ends_as(&whole, 1, &[&c, &a, &b]);
}

#[test]
fn a_trim_waits_for_the_work_on_what_it_gives_back() {
    let (_turn, device, faults) = device();
    let ([a], pool) = (streams(&device), Pool::device(&device).grow_to(2 << 20).build().unwrap());
    let (gate, passed) = (free_with_late_write(&pool, LEN, &a), a.record());
    open_late(gate);
    assert_eq!((pool.trim(), faults.device_bytes()), (2 << 20, 0));
    assert!(passed.is_done());
    a.synchronize().unwrap();
}

#[test]
fn a_block_that_takes_its_whole_hole_waits_for_the_work_on_all_of_it() -> Outcome {
    let (_turn, device, _) = device();
    let pool = Pool::pinned(&device).capacity(4 * 4096).split_up_to(0.5).build()?;
    let stream = device.stream()?;
    let (old, gate) = (pool.alloc_on(4096, &stream)?, Gate::hold(&stream)?);
    // SAFETY: the block is the stream's, so the pool orders its reuse.
    unsafe { stream.fill_raw(old.device_ptr(), 7, 4096) }?;
    drop(old);
    open_late(gate);
    let mut new = pool.alloc(3 * 4096)?;
    new.fill(1);
    stream.synchronize()?;
    assert_eq!(new[0], 1, "the last owner's fill reached the new block");
    Ok(())
}
