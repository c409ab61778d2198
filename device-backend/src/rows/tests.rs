//! The kernels on the emulator, and on the GPU if there is one, against the books on the CPU.

use std::sync::{
    OnceLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use super::*;
use crate::{
    Device, DeviceMemory, PinnedMemory, RawStream, Stream,
    backend::RowKernels,
    codec::{
        BLOCK, Recipe,
        gpu::{
            tests::emulator::{Compiled, compile},
            trial,
        },
    },
    sync::lock,
    testing::{Call, Faults, pattern, skip},
};

const UNTOUCHED: u8 = 0xa5;

struct Emulator {
    compiled: &'static Compiled,
    launches: AtomicU64,
    /// Whether it flips a bit of each output.
    is_wrong: bool,
}

fn emulated(wave: usize, is_wrong: bool) -> Option<(Device, Faults)> {
    static COMPILED: [OnceLock<Option<Compiled>>; 2] = [const { OnceLock::new() }; 2];
    let Some(compiled) = COMPILED[wave / 64].get_or_init(|| compile("rows", wave)) else {
        skip("the emulator needs g++, and the kernels' source");
        return None;
    };
    Some(Faults::wrap_with_rows(
        &Device::host(),
        Emulator { compiled, launches: 0.into(), is_wrong },
    ))
}

// SAFETY: a launch is one piece of work on the host's stream.
unsafe impl RowKernels for Emulator {
    unsafe fn launch(
        &self,
        stream: RawStream,
        kernel: usize,
        call: &RowCall,
        teams: u32,
    ) -> Result<()> {
        assert!(teams > 0, "a driver refuses an empty grid");
        let (call, compiled, seed) = (*call, self.compiled, self.launches.fetch_add(1, Relaxed));
        let bit = u8::from(self.is_wrong && kernel == 2);
        // With few teams, each takes many parts.
        // SAFETY: the caller vouches for the argument, whose output is the host's memory.
        let work = move || unsafe {
            lock(compiled).0(kernel, std::ptr::from_ref(&call).cast(), teams.min(3), seed);
            *call.out.as_ptr() ^= bit;
        };
        // SAFETY: the stream is alive, and the host's.
        unsafe { Device::host().backend().call(stream, Box::new(work)) }
    }
}

/// The emulator with such wavefronts, and the machine's own device.
fn devices(wave: usize) -> Vec<(Device, Faults)> {
    static EMULATED: [OnceLock<Option<(Device, Faults)>>; 2] = [const { OnceLock::new() }; 2];
    let tried =
        || emulated(wave, false).inspect(|it| _ = it.0.row_fetching().expect("the trial passes"));
    let own = Device::auto().unwrap();
    let own = match own.row_fetching() {
        Err(error) if own.backend_name() == "rocm" => {
            skip(error);
            None
        }
        _ => Some(own),
    };
    let emulator = EMULATED[wave / 64].get_or_init(tried).clone().map(|it| it.0);
    emulator.into_iter().chain(own).map(|it| Faults::wrap(&it)).collect()
}

struct Rig {
    stream: Stream,
    shape: Shape,
    plain: Vec<u8>,
    fetcher: Fetcher,
    mishaps: Mishaps,
    slots: Slots,
    model: Lru,
    stored: PinnedMemory,
    _memory: [DeviceMemory; 2],
}

impl Rig {
    /// The stored bytes lie in four extents with gaps between, of which the first block has three.
    fn new(
        device: &Device,
        bytes: &[u8],
        row_len: usize,
        slots: usize,
        is_coded: bool,
    ) -> Result<Self> {
        let shape = Shape::new(bytes.len() / row_len, row_len)?;
        let plain = bytes[..shape.rows * row_len].to_vec();
        let (mut code, mut layout) = (plain.clone(), None);
        if is_coded {
            let recipe = Recipe::survey(&plain);
            code.truncate(recipe.layout().stored_len());
            recipe.encode(&plain, 0..code.len(), &mut code)?;
            layout = Some(recipe.layout().clone());
        }
        let (mut stored, mut extents) = (device.pinned(code.len() + 1024)?, Vec::new());
        let cuts = [0, 512, 528, code.len() / 32 * 16, code.len()];
        for (number, cut) in cuts.windows(2).enumerate() {
            let piece = &mut stored[cut[0] + 48 * number..][..cut[1] - cut[0]];
            piece.copy_from_slice(&code[cut[0]..cut[1]]);
            extents.push((DevicePtr::of_host(piece.as_mut_ptr()).addr(), piece.len()));
        }
        let memory = [device.alloc(shape.books_len())?, device.alloc(shape.slots_len(slots))?];
        let (stream, table) = (device.stream()?, Table { extents, layout });
        // SAFETY: the rig keeps the memory, and each of its calls waits.
        let fetcher =
            unsafe { device.row_fetching()?.start(&stream, shape, table, memory[0].ptr()) }?;
        let slots = Slots { memory: memory[1].ptr(), count: slots, generation: 0 };
        let (mishaps, model) = (fetcher.mishaps()?, Lru::default());
        Ok(Self { stream, shape, plain, fetcher, mishaps, slots, model, stored, _memory: memory })
    }

    /// Gives the output, which starts `skew` bytes past an aligned address.
    fn run(&self, indices: &[i64], index_type: IndexType, skew: usize) -> Result<Vec<u8>> {
        let (device, size) = (self.stream.device(), index_type.size());
        let named =
            Vec::from_iter(indices.iter().flat_map(|it| it.to_le_bytes().into_iter().take(size)));
        let mut found = vec![UNTOUCHED; skew + indices.len() * self.shape.row_len];
        let (mut on_device, mut out) = (device.alloc(named.len())?, device.alloc(found.len())?);
        self.stream.write(&mut on_device, &named)?;
        self.stream.write(&mut out, &found)?;
        let gather = Gather::new(on_device.ptr(), index_type, indices.len(), out.ptr().add(skew));
        // SAFETY: all of it outlives the wait.
        let queued = unsafe {
            self.fetcher.gather(
                self.stream.raw(),
                &gather.skip_negative(true),
                self.slots,
                &self.mishaps,
            )
        };
        self.stream.read(&out, &mut found).and(queued)?;
        Ok(found.split_off(skew))
    }

    #[track_caller]
    fn check(&mut self, indices: &[i64], index_type: IndexType, skew: usize) {
        let (found, len) = (self.run(indices, index_type, skew).unwrap(), self.shape.row_len);
        let case = format!("{:?}, {:?}, {:?}", self.stream.device(), self.shape, self.slots);
        for (position, (found, &index)) in found.chunks(len).zip(indices).enumerate() {
            let row = usize::try_from(index).ok().and_then(|it| self.plain.chunks(len).nth(it));
            let other = vec![if index == -1 { UNTOUCHED } else { 0 }; len];
            let wrong = found.iter().zip(row.unwrap_or(&other)).position(|(a, b)| a != b);
            assert_eq!(wrong, None, "a byte of row {index} at position {position}: {case}");
        }
        let plan = self.model.plan(self.shape, self.slots, indices, true);
        let stats = self.fetcher.tally().read();
        let expected = [plan.hits, plan.misses.len()].map(|it| it as u64);
        assert_eq!([stats.last_hits, stats.last_misses], expected, "hits and misses: {case}");
        assert_eq!(self.mishaps.take(), plan.bad_index.map(Mishap::BadIndex), "{case}");
    }
}

/// Indices from -2 to one past the last row.
fn indices(count: usize, rows: usize, seed: u64) -> Vec<i64> {
    let (noise, range) = (pattern(2 * count, seed), i64::try_from(rows).unwrap() + 3);
    noise.as_chunks().0.iter().map(|&it| i64::from(u16::from_le_bytes(it)) % range - 2).collect()
}

#[test]
fn rows_of_any_length_and_alignment_come_from_every_kind_of_block() -> Result<()> {
    let bytes = trial::pattern();
    let shapes =
        [(BLOCK, true, 0), (bytes.len() / 3, true, 1), (20_004, true, 4), (33_001, false, 0)];
    for (wave, (row_len, is_coded, skew)) in [32, 64, 32, 64].into_iter().zip(shapes) {
        for (device, _) in devices(wave) {
            let mut rig = Rig::new(&device, &bytes, row_len, 2, is_coded)?;
            let all = Vec::from_iter((0..).take(rig.shape.rows));
            rig.check(&all, IndexType::I32, skew);
            let stored = rig.fetcher.tally().read().bytes;
            assert!(row_len != BLOCK || stored == rig.stored.len() as u64 - 1024, "{stored}");
            rig.check(&[1, 2, -1, 0, i64::MIN, 2, 1 << 32], IndexType::I64, skew);
        }
    }
    Ok(())
}

#[test]
fn the_kernels_keep_the_books_as_the_cpu_does() -> Result<()> {
    // The last has more indices and slots than a team takes in one round.
    let cases =
        [(40, 0, 9, 3), (40, 1, 3, 8), (40, 7, 6, 25), (40, 7, 14, 10), (2500, 1100, 1300, 4)];
    for (rows, slots, count, calls) in cases {
        for (device, _) in devices(32) {
            let mut rig = Rig::new(&device, &pattern(rows * 52, 1), 52, slots, false)?;
            for seed in 0..calls {
                rig.slots.generation += u64::from(seed == 20);
                rig.check(&indices(count, rows, seed), IndexType::I32, 0);
            }
        }
    }
    Ok(())
}

#[test]
fn a_damaged_block_gives_zeros_and_is_not_kept() -> Result<()> {
    for (device, _) in devices(64) {
        let mut rig = Rig::new(&device, &trial::pattern(), BLOCK, 1, true)?;
        // The kind, and a count of escapes that leaves the length as it is or not.
        for (at, bits) in [(0, 0x40), (10, 1), (13, 0x80)] {
            rig.check(&[1], IndexType::I32, 0);
            rig.stored[at] ^= bits;
            assert!(rig.run(&[0, 0], IndexType::I32, 0)?.iter().all(|&byte| byte == 0));
            assert_eq!(rig.mishaps.take(), Some(Mishap::Damage));
            rig.stored[at] ^= bits;
            rig.model.forget();
            rig.check(&[0], IndexType::I32, 0);
        }
    }
    Ok(())
}

#[test]
fn a_launch_that_fails_leaves_no_slot_with_another_rows_bytes() -> Result<()> {
    for (device, faults) in devices(32) {
        let mut rig = Rig::new(&device, &pattern(4096, 1), 512, 2, false)?;
        let launches = if device.row_fetching()?.pool.is_some() { 3 } else { 1 };
        for launch in 0..launches {
            rig.check(&[0, 1], IndexType::I32, 0);
            // Two copies prepare the call.
            faults.fail_nth(Call::Copy, 2 + launch);
            assert!(matches!(rig.run(&[2, 3], IndexType::I32, 0), Err(Error::Driver { .. })));
            rig.model.forget();
            rig.check(&[2, 3], IndexType::I32, 0);
        }
    }
    Ok(())
}

#[test]
fn kernels_that_get_the_pattern_wrong_are_refused_once_and_for_all() {
    let Some((device, faults)) = emulated(32, true) else { return };
    let (error, launches) = (device.row_fetching().unwrap_err(), faults.calls(Call::Copy));
    assert!(
        matches!(&error, Error::Unsupported { reason, .. } if reason.contains("known pattern"))
    );
    assert_eq!((device.row_fetching().unwrap_err(), faults.calls(Call::Copy)), (error, launches));
}
