//! Where the checksums of a saved file fall, and how they are taken while it is written.

use std::{ops::Range, sync::Mutex};

use crc32fast::Hasher;

use super::CHUNK;
use crate::lock;

/// These two are part of the format of saved files.
pub(super) const BLOCK: usize = 4096;
const STRIDE: u64 = 1 << 20;

// A load verifies each chunk on its own, so the plan must cut a tensor just where `pieces` does.
const _: () = assert!(STRIDE == CHUNK as u64);

/// The ranges of a file that each have a checksum, for a tensor of `len` bytes at `offset`. It is
/// cut at every MiB, counted from the start of the block that it starts in.
pub(crate) fn pieces(offset: u64, len: usize) -> impl ExactSizeIterator<Item = Range<u64>> {
    let (base, end) = (offset - lead(offset) as u64, offset + len as u64);
    let count = if len == 0 { 0 } else { (lead(offset) + len).div_ceil(CHUNK) };
    (0..count).map(move |index| {
        let start = base + index as u64 * STRIDE;
        start.max(offset)..(start + STRIDE).min(end)
    })
}

/// How far into its block `offset` lies.
#[expect(clippy::cast_possible_truncation, reason = "it is less than a block")]
pub(super) fn lead(offset: u64) -> usize {
    (offset % BLOCK as u64) as usize
}

/// The CRC-32s of ranges of a file whose bytes come by once each, in any order.
#[derive(Debug)]
pub(super) struct Tally {
    /// In ascending order.
    ranges: Vec<Range<u64>>,
    sums: Mutex<Vec<u32>>,
}

impl Tally {
    pub(super) fn new(ranges: Vec<Range<u64>>) -> Self {
        Self { sums: Mutex::new(vec![0; ranges.len()]), ranges }
    }

    #[expect(clippy::cast_possible_truncation, reason = "both bounds lie within `bytes`")]
    pub(super) fn add(&self, offset: u64, bytes: &[u8]) {
        let end = offset + bytes.len() as u64;
        let first = self.ranges.partition_point(|range| range.end <= offset);
        let touched = self.ranges[first..].iter().take_while(|range| range.start < end);
        for (range, index) in touched.zip(first..) {
            let (from, to) = (range.start.max(offset), range.end.min(end));
            let mut part = Hasher::new();
            part.update(&bytes[(from - offset) as usize..(to - offset) as usize]);
            // A CRC is the XOR of those of its parts, each shifted by the bytes that follow it.
            part.combine(&Hasher::new_with_initial_len(0, range.end - to));
            lock(&self.sums)[index] ^= part.finalize();
        }
    }

    pub(super) fn sums(&self) -> Vec<u32> {
        lock(&self.sums).clone()
    }
}
