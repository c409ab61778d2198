//! nvCOMP's ANS on 16-bit floats, from device memory to device memory, through its batched C API.

use std::{ffi::c_int, mem::ManuallyDrop};

use libloading::Library;

use super::{card::Card, cuda::call, library};
use crate::{
    Result,
    harness::{Side, gb_per_second},
    pattern::{PIECE, Pattern},
};

/// What a case measures, and so what nvCOMP's settings are chosen for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Aim {
    Size,
    Encode,
    Decode,
}

#[derive(Clone, Copy)]
struct Tuning {
    chunk: usize,
    /// Interleaved states in each lane. Two are quicker, and one is smaller.
    states: u8,
    /// The histogram looks at one value in two to this power.
    sampling: u8,
}

const KIB: usize = 1 << 10;
const CHUNKS: [usize; 4] = [64 * KIB, 256 * KIB, 1024 * KIB, 4096 * KIB];

/// `nvcompBatchedANSCompressOpts_t` and `nvcompBatchedANSDecompressOpts_t`, which are laid out alike.
#[derive(Clone, Copy)]
#[repr(C)]
struct Options {
    /// The kind of ANS, or the backend. Zero is the default of both.
    way: c_int,
    data_type: c_int,
    sub_chunks: u8,
    states: u8,
    /// `histogram_reduction_log2`, or `skip_validate`.
    shortcut: u8,
    reserved: [u8; 53],
}

impl Tuning {
    fn options(self, shortcut: u8) -> Options {
        /// It is for all formats of 16 bits.
        const FLOAT16: c_int = 10;
        // Eight sub-chunks are the default. A decoder that is told all this takes a faster kernel.
        let states = self.states;
        Options { way: 0, data_type: FLOAT16, sub_chunks: 8, states, shortcut, reserved: [0; 53] }
    }

    fn for_encoding(self) -> Options {
        self.options(self.sampling)
    }

    fn for_decoding(self) -> Options {
        self.options(1)
    }
}

/// The device memory that one tuning needs. Each table has an entry for each chunk.
#[derive(Default)]
struct Batch {
    count: usize,
    inputs: u64,
    outputs: u64,
    coded: u64,
    plain_lens: u64,
    coded_lens: u64,
    decoded_lens: u64,
    statuses: u64,
    scratch: u64,
    scratch_len: usize,
}

pub(crate) struct Ans<'a> {
    card: Card,
    library: ManuallyDrop<Library>,
    weights: &'a Pattern,
    len: usize,
    aim: Aim,
    tuning: Tuning,
    batch: Batch,
    /// What the batch has allocated.
    blocks: Vec<u64>,
}

impl<'a> Ans<'a> {
    /// Fails, with what to change, if the library can't be loaded.
    pub(crate) fn version() -> Result<String> {
        let (library, mut properties) = (load()?, [0u32; 2]);
        // SAFETY: `nvcompProperties_t` is two such numbers, of which the first is the version.
        unsafe { call!(library, nvcompGetProperties(&raw mut properties => *mut [u32; 2])) }?;
        Ok(format!("{}.{}", properties[0] / 1000, properties[0] % 1000 / 100))
    }

    /// Uploads `len` bytes of the weights, in whole pieces, and tries every tuning on them.
    pub(crate) fn at_its_best(weights: &'a Pattern, len: usize, aim: Aim) -> Result<Self> {
        let (card, library, batch) = (Card::open(len)?, load()?, Batch::default());
        let tuning = Tuning { chunk: CHUNKS[0], states: 2, sampling: 0 };
        let mut this = Self { card, library, weights, len, aim, tuning, batch, blocks: Vec::new() };
        for (number, at) in (0..len / PIECE).zip((this.card.input..).step_by(PIECE)) {
            // SAFETY: the piece lies within the input.
            unsafe { this.card.write(at, weights.piece(number)) }?;
        }
        let mut best = (0.0, tuning);
        for chunk in CHUNKS {
            for (states, sampling) in [(2, 0), (2, 4), (1, 0)] {
                let tuning = Tuning { chunk, states, sampling };
                match this.tune(tuning).and_then(|()| this.score()) {
                    Ok(score) if score > best.0 => best = (score, tuning),
                    Ok(_) => {}
                    Err(error) => eprintln!("note: {} failed: {error}", this.name()),
                }
            }
        }
        this.tune(best.1).map(|()| this)
    }

    pub(crate) fn name(&self) -> String {
        let Tuning { chunk, states, sampling } = self.tuning;
        let (chunk, step) = (chunk / KIB, 1 << sampling);
        format!("ANS, float16, chunks of {chunk} KiB, states {states}, histogram of 1 in {step}")
    }

    /// More is better.
    fn score(&mut self) -> Result<f64> {
        let figures = [self.round()?, self.round()?];
        Ok(if self.aim == Aim::Size { figures[0].recip() } else { figures[0].max(figures[1]) })
    }

    /// Makes the batch for `tuning`, and encodes once.
    fn tune(&mut self, tuning: Tuning) -> Result {
        self.free_batch();
        self.tuning = tuning;
        let (Tuning { chunk, .. }, len, stream) = (tuning, self.len, self.card.stream);
        let (count, mut longest, mut scratch) = (len / chunk, 0, [0; 2]);
        // SAFETY: the signatures are those of nvcomp/ans.h, and results go to live variables.
        unsafe {
            call!(self.library, nvcompBatchedANSCompressGetMaxOutputChunkSize(
                chunk => usize, tuning.for_encoding() => Options, &raw mut longest => *mut usize
            ))?;
            call!(self.library, nvcompBatchedANSCompressGetTempSize(
                count => usize, chunk => usize, tuning.for_encoding() => Options,
                &raw mut scratch[0] => *mut usize, len => usize, stream => usize
            ))?;
            call!(self.library, nvcompBatchedANSDecompressGetTempSize(
                count => usize, chunk => usize, tuning.for_decoding() => Options,
                &raw mut scratch[1] => *mut usize, len => usize, stream => usize
            ))?;
        }
        let (room, scratch_len) = (longest.next_multiple_of(256), scratch[0].max(scratch[1]));
        let coded = self.allocate(count * room)?;
        self.batch = Batch {
            count,
            inputs: self.table(count, self.card.input, chunk)?,
            outputs: self.table(count, self.card.output, chunk)?,
            coded: self.table(count, coded, room)?,
            plain_lens: self.table(count, chunk as u64, 0)?,
            coded_lens: self.table(count, 0, 0)?,
            decoded_lens: self.table(count, 0, 0)?,
            statuses: self.table(count, 0, 0)?,
            scratch: self.allocate(scratch_len.max(1))?,
            scratch_len,
        };
        self.encode()
    }

    fn allocate(&mut self, len: usize) -> Result<u64> {
        self.card.allocate(len).inspect(|block| self.blocks.push(*block))
    }

    /// `count` numbers on the device, which start at `first` and grow by `step`.
    fn table(&mut self, count: usize, first: u64, step: usize) -> Result<u64> {
        let entries = (0..count).flat_map(|at| (first + (at * step) as u64).to_ne_bytes());
        let bytes: Vec<_> = entries.collect();
        let table = self.allocate(bytes.len())?;
        // SAFETY: the block has that length.
        unsafe { self.card.write(table, &bytes) }.map(|()| table)
    }

    fn free_batch(&mut self) {
        self.batch = Batch::default();
        for block in self.blocks.drain(..) {
            // SAFETY: the block is ours, every call on it has been waited for, and it is forgotten.
            let _ = unsafe { call!(self.card.library, cuMemFree_v2(block => u64)) };
        }
    }

    fn encode(&self) -> Result {
        let Self { ref batch, tuning, .. } = *self;
        // SAFETY: the signature is that of nvcomp/ans.h, and `tune` made the batch for this tuning.
        unsafe {
            call!(self.library, nvcompBatchedANSCompressAsync(
                batch.inputs => u64, batch.plain_lens => u64, tuning.chunk => usize,
                batch.count => usize, batch.scratch => u64, batch.scratch_len => usize,
                batch.coded => u64, batch.coded_lens => u64, tuning.for_encoding() => Options,
                batch.statuses => u64, self.card.stream => usize
            ))
        }?;
        self.card.wait()
    }

    fn decode(&self) -> Result {
        let Self { ref batch, tuning, .. } = *self;
        // SAFETY: as above, and `tune` has encoded the batch.
        unsafe {
            call!(self.library, nvcompBatchedANSDecompressAsync(
                batch.coded => u64, batch.coded_lens => u64, batch.plain_lens => u64,
                batch.decoded_lens => u64, batch.count => usize, batch.scratch => u64,
                batch.scratch_len => usize, batch.outputs => u64, tuning.for_decoding() => Options,
                batch.statuses => u64, self.card.stream => usize
            ))
        }?;
        self.card.wait()
    }

    /// Fails if any chunk of the last call did.
    fn check_statuses(&self) -> Result {
        let mut statuses = vec![0; self.batch.count * size_of::<c_int>()];
        // SAFETY: the table is longer than that.
        unsafe { self.card.read(self.batch.statuses, &mut statuses) }?;
        match statuses.as_chunks().0.iter().map(|it| c_int::from_ne_bytes(*it)).find(|&it| it != 0)
        {
            Some(status) => Err(format!("a chunk failed with code {status}").into()),
            None => Ok(()),
        }
    }

    fn coded_len(&self) -> Result<u64> {
        let mut lens = vec![0; self.batch.count * size_of::<u64>()];
        // SAFETY: the table has that length.
        unsafe { self.card.read(self.batch.coded_lens, &mut lens) }?;
        Ok(lens.as_chunks().0.iter().map(|it| u64::from_ne_bytes(*it)).sum())
    }
}

impl Side for Ans<'_> {
    fn round(&mut self) -> Result<f64> {
        let figure = match self.aim {
            Aim::Size => self.coded_len()? as f64,
            Aim::Encode => gb_per_second(self.len, || self.encode())?,
            Aim::Decode => gb_per_second(self.len, || self.decode())?,
        };
        self.check_statuses().map(|()| figure)
    }

    fn verify(&mut self) -> Result {
        let (Card { library, output, stream, .. }, len) = (&self.card, self.len);
        // An earlier tuning's output must not pass for this one's.
        // SAFETY: the signature is that of cuda.h, and the block has that length.
        unsafe {
            call!(library, cuMemsetD8Async(*output => u64, 0 => u8, len => usize, *stream => usize))
        }?;
        self.decode()?;
        let mut found = vec![0; PIECE];
        for (number, at) in (0..len / PIECE).zip((*output..).step_by(PIECE)) {
            // SAFETY: the piece lies within the output.
            unsafe { self.card.read(at, &mut found) }?;
            if found != self.weights.piece(number) {
                return Err(format!("piece {number} decodes to other bytes").into());
            }
        }
        Ok(())
    }
}

impl Drop for Ans<'_> {
    fn drop(&mut self) {
        self.blocks.extend([self.card.input, self.card.output]);
        self.free_batch();
    }
}

fn load() -> Result<ManuallyDrop<Library>> {
    library::load("nvCOMP", "libnvcomp.so.6", "MEMLANE_NVCOMP_LIBRARY")
}
