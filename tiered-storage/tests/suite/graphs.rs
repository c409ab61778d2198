//! Uploads and their decoding, captured in graphs and replayed.

use std::{fs, thread, time::Duration};

use device_backend::{
    Address, Graph,
    codec::BLOCK,
    testing::{
        Ability, Call, Gate, pattern, skip,
        weights::{Float, mixture, normal},
    },
};
use tiered_storage::{
    Buffer, Capture, Coding, DeviceMemory, Error, FallbackKind, Pending, Recording, Result, Sleep,
    StoreBuilder, Stream,
    Tier::{Device as OnDevice, File, Host},
};

use crate::{
    coding::{damaged, is_damaged},
    fixture::{Fixture, HEAD_START, MIB, Outcome, eventually},
};

const RING: usize = 256 << 10;

/// A store that codes all it can, or a return from a test on a device without graphs or the code.
macro_rules! fixture {
    ($on_device:expr, $on_host:expr) => {
        fixture!($on_device, $on_host, |it| it)
    };
    ($on_device:expr, $on_host:expr, $configure:expr) => {{
        let configure: fn(StoreBuilder) -> StoreBuilder = $configure;
        let it = Fixture::with($on_device, $on_host, |it| configure(it.coding(Coding::Always)));
        if it.device.check_graphs().is_err() || it.took(FallbackKind::Uncoded) {
            skip("the device has no graphs, or no kernels for the code");
            return Ok(());
        }
        it
    }};
}

fn bf16(len: usize, seed: u64) -> Vec<u8> {
    normal(Float::Bf16, len, seed)
}

/// A graph, which leaves the bytes of some buffers in memory of the test's own.
struct Pass {
    recording: Recording,
    graph: Graph,
    outputs: Vec<DeviceMemory>,
}

impl Fixture {
    /// Captures `body`. The stream's capture must be able to end, whatever `body` returns.
    fn captured(
        &self,
        staging: usize,
        body: impl FnOnce(&Capture) -> Result<()>,
    ) -> Result<(Recording, Graph)> {
        // SAFETY: the bodies give the stream only work that can be captured.
        let capturing = unsafe { self.stream.begin_capture() }?;
        let capture = self.store.capture(&self.stream, staging);
        let recording = capture.and_then(|it| body(&it).and_then(|()| it.finish()));
        let graph = capturing.end().expect("the capture is intact, and its side stream joined");
        Ok((recording?, graph))
    }

    fn outputs(&self, buffers: &[Buffer]) -> Vec<DeviceMemory> {
        buffers.iter().map(|it| self.device.alloc(it.len()).unwrap()).collect()
    }

    fn loading(&self, staging: usize, buffers: &[Buffer]) -> Result<Pass> {
        let mut outputs = self.outputs(buffers);
        let (recording, graph) = self.captured(staging, |capture| {
            buffers.iter().zip(&mut outputs).try_for_each(|(buffer, out)| capture.load(buffer, out))
        })?;
        Ok(Pass { recording, graph, outputs })
    }

    /// Reads two buffers at a time. Gives their addresses too.
    fn reading(&self, buffers: &[Buffer]) -> Result<(Pass, Vec<u64>)> {
        let (outputs, mut addresses) = (self.outputs(buffers), Vec::new());
        let (recording, graph) = self.captured(RING, |capture| {
            capture.plan(buffers, 2)?;
            for (pair, outputs) in buffers.chunks(2).zip(outputs.chunks(2)) {
                let reads = pair.iter().map(|it| capture.read(it)).collect::<Result<Vec<_>>>()?;
                for (read, out) in reads.iter().zip(outputs) {
                    let [to, from] = [out.ptr(), read.ptr()].map(Address::Device);
                    // SAFETY: the pass keeps the output, and the read is alive.
                    unsafe { self.stream.copy_raw(to, from, read.len()) }?;
                    addresses.push(read.ptr().addr());
                }
            }
            Ok(())
        })?;
        Ok((Pass { recording, graph, outputs }, addresses))
    }

    fn written_on_host(&self, all: &[Vec<u8>]) -> Vec<Buffer> {
        all.iter().map(|bytes| self.holding(Host, bytes)).collect()
    }

    /// Everything that the store holds passes through the device and the host.
    fn churn(&self, count: u64) {
        let others: Vec<_> =
            (0..count).map(|seed| self.holding(OnDevice, &bf16(MIB / 2, seed))).collect();
        for (seed, other) in (0..).zip(&others) {
            assert!(self.contents(other) == bf16(MIB / 2, seed), "another buffer lost its bytes");
        }
    }
}

impl Pass {
    fn start(&self, stream: &Stream) -> Pending<()> {
        for out in &self.outputs {
            // SAFETY: each test waits for the stream before it drops the pass's outputs.
            unsafe { stream.fill_raw(out.ptr(), 0xa5, out.len()) }.unwrap();
        }
        // SAFETY: as above, and the launch is part of a replay.
        self.recording.replay(stream, || unsafe { self.graph.launch(stream) })
    }

    /// Twice, since the host's launches take turns between two orders.
    #[track_caller]
    fn assert_gives(&self, stream: &Stream, expected: &[Vec<u8>]) {
        for _ in 0..2 {
            self.start(stream).wait().unwrap();
            assert_outputs(stream, &self.outputs, expected);
        }
    }
}

#[track_caller]
fn assert_outputs(stream: &Stream, outputs: &[DeviceMemory], expected: &[Vec<u8>]) {
    assert_eq!(outputs.len(), expected.len());
    for (index, (out, expected)) in outputs.iter().zip(expected).enumerate() {
        let mut found = vec![0; out.len()];
        stream.read(out, &mut found).unwrap();
        let first = || found.iter().zip(expected).position(|(a, b)| a != b);
        assert!(
            found == *expected,
            "output {index} of {} bytes differs at {:?}",
            out.len(),
            first()
        );
    }
}

#[test]
fn coded_and_plain_buffers_from_every_tier_pass_through_a_ring_that_wraps() -> Outcome {
    let it = fixture!(4 * MIB, 16 * MIB);
    let mut all = vec![
        bf16(MIB + 2002, 1),
        bf16(MIB, 2),
        pattern(MIB / 2 + 3, 3),
        mixture(23 * BLOCK + 77, 4),
        pattern(5, 5),
        Vec::new(),
    ];
    let mut buffers: Vec<_> = all
        .iter()
        .zip([OnDevice, Host].iter().cycle())
        .map(|(bytes, &at)| it.holding(at, bytes))
        .collect();
    buffers[3].move_to(File).wait()?;
    let (path, in_file) = (it.dir.path().join("lent"), bf16(MIB + 2, 6));
    fs::write(&path, &in_file)?;
    buffers.extend(it.store.lend_file(&path, Some(0..in_file.len() as u64))?);
    // One of them is used twice.
    all.extend([in_file, all[0].clone()]);
    buffers.push(buffers[0].clone());

    for staging in [RING, 3 * MIB + 100] {
        let (pass, before) = (it.loading(staging, &buffers)?, it.store.stats());
        pass.assert_gives(&it.stream, &all);
        let stats = it.store.stats();
        let plain = stats.moved(Host, OnDevice) - before.moved(Host, OnDevice);
        let stored = stats.moved_stored(Host, OnDevice) - before.moved_stored(Host, OnDevice);
        assert_eq!(plain, 2 * all.iter().map(|it| it.len() as u64).sum::<u64>());
        assert!(stored * 100 < plain * 78, "{stored} of {plain} bytes: a copy has stayed plain");
    }
    Ok(())
}

#[test]
fn the_shortest_ring_serves_plain_copies_and_refuses_coded_ones() -> Outcome {
    let it = fixture!(MIB, 2 * MIB);
    let all = [pattern(5001, 1), pattern(256, 2)];
    it.loading(512, &it.written_on_host(&all))?.assert_gives(&it.stream, &all);
    for (staging, bytes) in [(512, bf16(4 * BLOCK, 1)), (511, pattern(9, 1))] {
        let refused = it.loading(staging, &[it.holding(Host, &bytes)]).err();
        assert!(
            matches!(&refused, Some(Error::Invalid(why)) if why.contains("`staging`")),
            "{refused:?}"
        );
    }
    Ok(())
}

#[test]
fn a_load_on_a_forked_stream_keeps_the_ring_from_the_others() -> Outcome {
    let it = fixture!(MIB, 8 * MIB);
    let all: Vec<_> = (0..6).map(|seed| bf16(5 * BLOCK, seed)).collect();
    let (buffers, fork) = (it.written_on_host(&all), it.device.stream()?);
    let outputs = it.outputs(&buffers);
    // SAFETY: both streams get only work that can be captured, and the pass keeps the outputs.
    let (recording, graph) = it.captured(RING, |capture| unsafe {
        fork.wait_captured(&it.stream.record_captured()?)?;
        for ((buffer, out), on) in
            buffers.iter().zip(&outputs).zip([&fork, &it.stream].iter().cycle())
        {
            capture.load_raw(buffer, out.ptr(), on)?;
        }
        Ok(it.stream.wait_captured(&fork.record_captured()?)?)
    })?;
    Pass { recording, graph, outputs }.assert_gives(&it.stream, &all);
    Ok(())
}

#[test]
fn recordings_share_one_ring_and_their_replays_take_turns() -> Outcome {
    let it = fixture!(MIB, 8 * MIB);
    let (unused, _graph) = it.captured(RING, |_| Ok(()))?;
    assert_eq!(it.used()[0], 0, "a capture with no load took memory");
    let all = [[bf16(MIB, 1)], [bf16(MIB, 2)]];
    let first = it.loading(RING, &it.written_on_host(&all[0]))?;
    let second = it.loading(2 * RING, &it.written_on_host(&all[1]))?;
    assert_eq!(it.used()[0], RING);
    let other = it.device.stream()?;
    first.assert_gives(&it.stream, &all[0]);
    second.assert_gives(&other, &all[1]);

    let gate = Gate::hold(&it.stream)?;
    let replays = [first.start(&it.stream), second.start(&other)];
    assert!(!replays[1].wait_timeout(HEAD_START), "a replay ran beside an earlier one");
    gate.open();
    replays.into_iter().try_for_each(Pending::wait)?;
    assert_outputs(&other, &first.outputs, &all[0]);
    assert_outputs(&other, &second.outputs, &all[1]);

    drop(first);
    second.assert_gives(&it.stream, &all[1]);
    drop(second);
    eventually("the last recording gives all back", || it.used() == [0; 3]);
    drop(unused);
    Ok(())
}

#[test]
fn an_open_replay_keeps_other_threads_out_until_the_timeout() -> Outcome {
    let it = fixture!(MIB, MIB, |it| it.lease_timeout(Duration::from_millis(20)));
    let all = [pattern(4096, 1)];
    let pass = it.loading(RING, &it.written_on_host(&all))?;
    let elsewhere = || {
        let begin = || pass.recording.begin_replay(&it.stream).map(drop);
        thread::scope(|scope| scope.spawn(begin).join().unwrap())
    };
    let open = pass.recording.begin_replay(&it.stream)?;
    assert!(matches!(elsewhere(), Err(Error::Leased { .. })));
    // Its own thread isn't kept out.
    pass.assert_gives(&it.stream, &all);
    drop(open);
    Ok(elsewhere()?)
}

#[test]
fn a_replay_is_right_after_other_buffers_have_churned_the_store() -> Outcome {
    let it = fixture!(2 * MIB, 3 * MIB);
    let all = [bf16(MIB, 1), pattern(MIB / 2, 2)];
    let buffers = [it.holding(OnDevice, &all[0]), it.holding(Host, &all[1])];
    let pass = it.loading(RING, &buffers)?;
    it.churn(10);
    assert!(it.moved(Host, File) + it.moved(OnDevice, File) > 0, "the host never ran short");
    for (buffer, bytes) in buffers.iter().zip(&all) {
        let mut read = vec![0; bytes.len()];
        buffer.read_into(0, &mut read)?;
        assert!(read == *bytes && it.contents(buffer) == *bytes);
    }
    drop(buffers);
    it.churn(10);
    pass.assert_gives(&it.stream, &all);
    Ok(())
}

#[test]
fn a_replay_in_flight_outlives_its_recording_its_buffers_and_its_store() -> Outcome {
    let it = fixture!(MIB, 4 * MIB);
    let all = [bf16(MIB, 1)];
    let pass = it.loading(RING, &it.written_on_host(&all))?;
    pass.assert_gives(&it.stream, &all);
    let Pass { recording, graph, mut outputs } = pass;
    it.stream.write(&mut outputs[0], &vec![0; MIB])?;
    let (gate, replay) = (Gate::hold(&it.stream)?, recording.begin_replay(&it.stream)?);
    // SAFETY: the launch is part of a replay, and the outputs outlive it.
    unsafe { graph.launch(&it.stream) }?;
    drop((replay, recording));
    thread::sleep(HEAD_START);
    let used = it.used();
    assert!(used[0] == RING && used[1] > 0, "a replay in flight has only {used:?} left");

    let Fixture { store, stream, faults, .. } = it;
    drop(store);
    gate.open();
    assert_outputs(&stream, &outputs, &all);
    drop(outputs);
    // A GPU's coder keeps a little for the life of the process.
    eventually("the store's memory goes back", || faults.device_bytes() < MIB);
    Ok(())
}

#[test]
fn a_held_buffer_refuses_every_change_until_its_recording_has_gone() -> Outcome {
    let it = fixture!(2 * MIB, 4 * MIB, |it| it.lease_timeout(Duration::from_millis(10)));
    let all = [bf16(MIB, 1)];
    let buffer = it.holding(Host, &all[0]);
    let pass = it.loading(RING, std::slice::from_ref(&buffer))?;
    let changes = [
        ("write", buffer.write(&it.stream).map(drop)),
        ("write_host", buffer.write_host().map(drop)),
        ("read_host", buffer.read_host().map(drop)),
        ("write_from", buffer.write_from(&vec![0; MIB])),
        ("discard", buffer.discard().wait()),
        ("move_to", buffer.move_to(File).wait()),
        ("swap", buffer.swap(&it.store.buffer(MIB)?).wait()),
    ];
    for (call, outcome) in changes {
        assert!(matches!(outcome, Err(Error::Leased { .. })), "{call}: {outcome:?}");
    }
    pass.assert_gives(&it.stream, &all);
    drop(pass);
    Ok(buffer.write_from(&vec![0; MIB])?)
}

#[test]
fn a_host_that_cannot_hold_the_copies_fails_the_capture_at_once_and_for_good() -> Outcome {
    let it = fixture!(4 * MIB, 2 * MIB, |it| it.lease_timeout(Duration::from_secs(3600)));
    for lens in [&[MIB, MIB, MIB][..], &[3 * MIB]] {
        let buffers: Vec<_> = lens.iter().map(|&len| it.filled_in(File, len, 1)).collect();
        let mut outputs = it.outputs(&buffers);
        let failed = it.captured(RING, |capture| {
            let load = |(buffer, out)| capture.load(buffer, out);
            let error = buffers.iter().zip(&mut outputs).try_for_each(load).unwrap_err();
            assert!(matches!(error, Error::NoRoom { .. } | Error::TooLarge { .. }), "{error}");
            assert!(buffers.iter().all(|it| !it.state().is_leased()), "a copy is still held");
            Ok(())
        });
        assert!(failed.unwrap_err().to_string().contains("raise `host_budget`"));
        eventually("the ring goes back", || it.used()[0] == 0);
    }
    Ok(())
}

#[test]
fn a_capture_that_is_dropped_or_fails_half_way_holds_nothing_and_can_be_ended() -> Outcome {
    let it = fixture!(MIB, 4 * MIB);
    let all = [bf16(MIB, 1)];
    let buffers = it.written_on_host(&all);
    let mut out = it.device.alloc(MIB)?;
    for failing_copy in [None, Some(0), Some(1), Some(5)] {
        let failed = it.captured(RING, |capture| {
            capture.load(&buffers[0], &mut out)?;
            failing_copy.into_iter().for_each(|nth| it.faults.fail_nth(Call::Copy, nth));
            assert_eq!(capture.load(&buffers[0], &mut out).is_err(), failing_copy.is_some());
            Err(Error::Invalid("the pass gives up".into()))
        });
        assert!(failed.is_err() && !buffers[0].state().is_leased());
        eventually("the ring goes back", || it.used()[0] == 0);
    }
    it.loading(RING, &buffers)?.assert_gives(&it.stream, &all);
    Ok(())
}

#[test]
fn wrong_calls_are_refused_and_leave_the_capture_intact() -> Outcome {
    let it = fixture!(MIB, MIB);
    let (buffer, mut short) = (it.filled(4096, 1), it.device.alloc(4095)?);
    let (out, outside) = (it.device.alloc(8192)?, it.device.stream()?);
    let (recording, _graph) = it.captured(RING, |_| Ok(()))?;
    assert!(matches!(
        it.store.capture(&it.stream, RING),
        Err(Error::Device(_) | Error::Invalid(_))
    ));
    let (short, outcomes) = (&mut short, &mut Vec::new());
    outcomes.push(it.captured(RING, |capture| capture.load(&buffer, short)));
    // SAFETY: the range is valid, and no graph is launched.
    let load =
        |at, on| it.captured(RING, |it| unsafe { it.load_raw(&buffer, out.ptr().add(at), on) });
    outcomes.extend([load(8, &it.stream), load(0, &outside)]);
    outcomes.push(it.captured(RING, |_| buffer.read(&it.stream).map(drop)));
    outcomes.push(it.captured(RING, |_| it.store.capture(&it.stream, RING).map(drop)));
    outcomes.push(it.captured(RING, |_| recording.begin_replay(&it.stream).map(drop)));
    for (index, outcome) in outcomes.iter().enumerate() {
        assert!(matches!(outcome, Err(Error::Invalid(_))), "call {index}: {outcome:?}");
    }
    it.faults.hide(Ability::Graphs);
    let refused = it.store.capture(&it.stream, RING);
    assert!(matches!(refused, Err(Error::Device(device_backend::Error::Unsupported { .. }))));
    Ok(())
}

#[test]
fn a_damaged_copy_fails_its_replay_and_every_later_one() -> Outcome {
    let it = fixture!(4 * MIB, 2 * MIB, |it| it.coding(Coding::Auto));
    let pass = it.loading(RING, &[damaged(&it)])?;
    assert!(is_damaged(&pass.start(&it.stream).wait()));
    assert!(is_damaged(&pass.recording.begin_replay(&it.stream)));
    Ok(())
}

#[test]
fn the_store_pins_codes_and_evicts_during_a_capture() -> Outcome {
    let it = fixture!(2 * MIB, 6 * MIB);
    let all = [bf16(MIB, 1), bf16(MIB, 2)];
    let buffers = all.each_ref().map(|bytes| it.holding(OnDevice, bytes));
    let (mut outputs, beside) = (it.outputs(&buffers), it.device.stream()?);
    assert_eq!(it.store.stats().pinned(), 0);
    let (recording, graph) = it.captured(RING, |capture| {
        capture.load(&buffers[0], &mut outputs[0])?;
        let others = (0..8).map(|_| it.store.buffer(MIB)).collect::<Result<Vec<_>>>()?;
        for other in &others {
            beside.write(&mut other.write(&beside)?, &all[0])?;
        }
        assert!(!buffers[1].state().is_in(OnDevice), "nothing was evicted");
        capture.load(&buffers[1], &mut outputs[1])
    })?;
    Pass { recording, graph, outputs }.assert_gives(&it.stream, &all);
    Ok(())
}

#[test]
fn a_planned_pass_streams_only_what_the_budget_leaves_out() -> Outcome {
    const LEN: usize = MIB / 4;
    let all: Vec<_> = (0..8).map(|seed| bf16(LEN, seed)).collect();
    for (budget, streamed) in [(8 * LEN, 0), (7 * LEN, 4), (3 * LEN, 8)] {
        let it = fixture!(budget, 8 * MIB);
        let buffers = it.written_on_host(&all);
        // The second finds all of the budget held by the first.
        for (pass, _) in [it.reading(&buffers)?, it.reading(&buffers)?] {
            let before = it.moved(Host, OnDevice);
            pass.assert_gives(&it.stream, &all);
            assert_eq!(it.moved(Host, OnDevice) - before, 2 * streamed * LEN, "budget {budget}");
        }
        assert!(it.store.stats().peak(OnDevice) <= budget as u64);
    }
    Ok(())
}

#[test]
fn stable_buffers_stay_at_their_addresses_or_else_stream() -> Outcome {
    const LEN: usize = 2 * MIB;
    let configure = |it: StoreBuilder| it.stable_budget(2 * LEN as u64).lease_timeout(HEAD_START);
    let it = fixture!(2 * LEN + RING, 16 * MIB, configure);
    if it.device.page_size().is_none_or(|page| page > LEN) {
        skip("the device has no pages of 2 MiB or less");
        return Ok(());
    }
    let all: Vec<_> = (0..4).map(|seed| bf16(LEN, seed)).collect();
    let mut buffers = Vec::new();
    for bytes in &all {
        buffers.push(it.store.build_buffer(LEN).stable().build()?);
        buffers[buffers.len() - 1].write_from(bytes)?;
    }
    let (pass, addresses) = it.reading(&buffers)?;
    let is_at_home = |it: &(&Buffer, u64)| it.0.stable_ptr().is_some_and(|at| at.addr() == it.1);
    let staying: Vec<_> = buffers.iter().zip(addresses).filter(is_at_home).map(|it| it.0).collect();
    assert_eq!(staying.len(), 2);
    assert!(matches!(it.store.sleep(staying, Sleep::Host).wait(), Err(Error::Leased { .. })));
    pass.assert_gives(&it.stream, &all);
    Ok(())
}

#[test]
fn a_lease_that_is_dropped_during_a_capture_ends_after_it() -> Outcome {
    let it = fixture!(MIB, MIB);
    let buffer = it.filled(4096, 1);
    let lease = buffer.read(&it.stream)?;
    it.captured(RING, |_| {
        drop(lease);
        assert!(buffer.state().is_leased());
        Ok(())
    })?;
    Ok(buffer.discard().wait()?)
}

#[test]
fn a_capturing_stream_is_refused_for_a_gather_and_a_scatter() -> Outcome {
    let it = fixture!(MIB, MIB);
    let buffer = it.filled_in(Host, 512, 1);
    let [source, target] = [2, 3].map(|seed| vec![it.pieces(&pattern(512, seed), 512)]);
    it.captured(RING, |_| {
        let gathered = it.store.gather([&buffer], source, &it.stream);
        for transfer in [gathered, it.store.scatter([&buffer], target, &it.stream)] {
            let error = Error::from(transfer.wait().unwrap_err());
            assert!(error.to_string().contains("is capturing a graph"), "{error}");
        }
        Ok(())
    })?;
    it.assert_holds(&buffer, 1);
    Ok(())
}
