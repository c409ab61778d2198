//! Where a page lies on disk, and how its row in the index says so.

use smallvec::SmallVec;

use super::key::Hash;
use crate::file::{CHUNK, PlacedFile};

pub(super) const BLOCK: u64 = PlacedFile::BLOCK as u64;
pub(super) const LONGEST_LABEL: usize = 128;
/// An address has the number of its disk above this many bits.
const BLOCK_BITS: u32 = 48;

/// Blocks in a row, in one of the files of pages.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Extent {
    pub(super) address: u64,
    pub(super) blocks: u64,
}

impl Extent {
    pub(super) fn on(disk: usize, first: u64, blocks: u64) -> Self {
        Self { address: (disk as u64) << BLOCK_BITS | first, blocks }
    }

    pub(super) fn disk(self) -> usize {
        (self.address >> BLOCK_BITS) as usize
    }

    /// Its first block in the file.
    pub(super) fn first(self) -> u64 {
        self.address & ((1 << BLOCK_BITS) - 1)
    }

    pub(super) fn end(self) -> u64 {
        self.address.saturating_add(self.blocks)
    }

    /// Whether it lies in files that have these numbers of blocks.
    pub(super) fn is_within(self, sizes: &[u64]) -> bool {
        sizes.get(self.disk()).is_some_and(|&size| self.first().saturating_add(self.blocks) <= size)
    }

    pub(super) fn write(self, out: &mut Vec<u8>) {
        out.extend([self.address, self.blocks].map(u64::to_le_bytes).as_flattened());
    }

    pub(super) fn read(bytes: &mut &[u8]) -> Option<Self> {
        let mut next = || take(bytes).map(u64::from_le_bytes);
        Some(Self { address: next()?, blocks: next()? })
    }
}

/// A page takes a block even if it is empty, so that the budget bounds the index too.
pub(super) fn blocks_for(stored: usize) -> u64 {
    (stored as u64).div_ceil(BLOCK).max(1)
}

/// How many of `stored` bytes each extent has, when they fill one after another.
pub(super) fn lens(extents: &[Extent], stored: usize) -> impl Iterator<Item = usize> {
    extents.iter().scan(stored, |left, extent| {
        let len = crate::space::in_memory(extent.blocks.saturating_mul(BLOCK)).min(*left);
        *left -= len;
        Some(len)
    })
}

#[derive(Debug, Clone)]
pub(super) struct Record {
    /// Tells this page from any other that has been put under its key.
    pub(super) stamp: u64,
    pub(super) len: usize,
    /// Less than `len` if the page is coded.
    pub(super) stored: usize,
    pub(super) label: Box<[u8]>,
    pub(super) extents: SmallVec<[Extent; 1]>,
    /// For each extent in turn, one for each chunk of its bytes.
    pub(super) checksums: SmallVec<[u32; 4]>,
}

impl Record {
    /// The row's column `record`. The lengths have columns of their own.
    pub(super) fn to_bytes(&self, hash: &Hash) -> Vec<u8> {
        let count = |count: usize| u8::try_from(count).expect("labels and extents have limits");
        let mut bytes = self.stamp.to_le_bytes().to_vec();
        bytes.extend([count(self.label.len()), count(self.extents.len())]);
        bytes.extend(&self.label);
        self.extents.iter().for_each(|it| it.write(&mut bytes));
        bytes.extend(self.checksums.iter().flat_map(|it| it.to_le_bytes()));
        bytes.extend(seal(hash, self.len, self.stored, &bytes));
        bytes
    }

    /// `None` if the row is damaged, or isn't that of `hash`.
    pub(super) fn from_bytes(hash: &Hash, len: usize, stored: usize, bytes: &[u8]) -> Option<Self> {
        let (mut bytes, found) = bytes.split_last_chunk()?;
        (seal(hash, len, stored, bytes) == *found).then_some(())?;
        let stamp = u64::from_le_bytes(take(&mut bytes)?);
        let [label, extents] = take(&mut bytes)?;
        let label = bytes.split_off(..usize::from(label))?.into();
        let extents: SmallVec<_> =
            (0..extents).map(|_| Extent::read(&mut bytes)).collect::<Option<_>>()?;
        let checksums: SmallVec<_> =
            bytes.as_chunks().0.iter().map(|&it| u32::from_le_bytes(it)).collect();
        let lens = || lens(&extents, stored);
        let is_whole = stored <= len
            && lens().sum::<usize>() == stored
            && lens().map(|it| it.div_ceil(CHUNK)).sum::<usize>() == checksums.len();
        is_whole.then_some(Self { stamp, len, stored, label, extents, checksums })
    }
}

fn seal(hash: &Hash, len: usize, stored: usize, bytes: &[u8]) -> [u8; 4] {
    let mut sum = crc32fast::Hasher::new();
    sum.update(hash);
    sum.update([len as u64, stored as u64].map(u64::to_le_bytes).as_flattened());
    sum.update(bytes);
    sum.finalize().to_le_bytes()
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}
