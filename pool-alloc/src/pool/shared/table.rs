//! The table at the start of a shared pool's segment, which records the handles that are valid.
//!
//! | Offset | Holds, as atomic 64-bit words |
//! |---|---|
//! | 0 | The magic number with the version, or zero once the pool has let go of the segment |
//! | 8 | The last serial number that was given to a handle |
//! | 64 | A word for each [`GRAIN`] bytes of the segment: the stamp of the exported block that starts there, or zero. Its low 16 bits count the writes under way |

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize, fence};

use shm_core::Segment;

use crate::{Error, Result};

const MAGIC: u64 = u64::from_le_bytes(*b"mlpool\x00\x02");
/// Starts a handle's bytes. Its last byte is their layout's version.
/// In its place once the pool has been dropped.
const RETIRED: u64 = !MAGIC;
const HANDLE_MAGIC: [u8; 8] = *b"mlblock\x01";
const HANDLE_LEN: usize = 48;
const SERIAL: usize = 8;
const STAMPS: usize = 64;
pub(super) const GRAIN: usize = 512;
/// The bits of a stamp's word that count writes.
const WRITES: u64 = 0xffff;

/// This process's writes under way, to any segment.
static OWN_WRITES: AtomicUsize = AtomicUsize::new(0);

/// A write under way, which keeps the pool from reusing the block's memory.
pub(super) struct Writing<'a>(&'a AtomicU64);

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        // The owner clears the count of a writer that it takes for dead.
        let _ = self.0.fetch_update(SeqCst, SeqCst, |word| (word & WRITES != 0).then(|| word - 1));
        OWN_WRITES.fetch_sub(1, SeqCst);
    }
}

/// Names an exported block of a shared pool, in any process on the same host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BlockHandle {
    pub(super) segment: u128,
    pub(super) offset: usize,
    pub(super) len: usize,
    serial: u64,
}

impl BlockHandle {
    /// Of every empty block. It is never stale.
    pub(super) const EMPTY: Self = Self { segment: 0, offset: 0, len: 0, serial: 0 };

    /// The handle in a form that can be sent. Its length depends on the release.
    pub fn to_bytes(&self) -> Vec<u8> {
        let words = [self.offset.to_le_bytes(), self.len.to_le_bytes(), self.serial.to_le_bytes()];
        [&HANDLE_MAGIC[..], &self.segment.to_le_bytes(), words.as_flattened()].concat()
    }

    /// Parses the bytes that [`to_bytes`](Self::to_bytes) returns. Corruption that this can't detect
    /// gives a stale handle.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a wrong magic number, version or length.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let refuse = |why: String| Err(Error::Invalid(format!("not a block's handle: {why}")));
        if let Some(magic) = bytes.first_chunk().filter(|&magic| *magic != HANDLE_MAGIC) {
            return refuse(format!("it starts with {magic:02x?}, not {HANDLE_MAGIC:02x?}"));
        }
        if bytes.len() != HANDLE_LEN {
            return refuse(format!("it has {} bytes, not {HANDLE_LEN}", bytes.len()));
        }
        let word = |at: usize| std::array::from_fn(|index| bytes[at + index]);
        Ok(Self {
            segment: u128::from_le_bytes(std::array::from_fn(|index| bytes[8 + index])),
            offset: usize::from_le_bytes(word(24)),
            len: usize::from_le_bytes(word(32)),
            serial: u64::from_le_bytes(word(40)),
        })
    }

    /// Never zero. It covers the length too, so a handle can't reach past its block.
    fn stamp(&self) -> u64 {
        let mix = |word: u64| word.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mix(mix(self.serial).rotate_left(32) ^ self.len as u64) & !WRITES | (WRITES + 1)
    }
}

pub(super) struct Table<'a>(pub(super) &'a Segment);

impl<'a> Table<'a> {
    /// How long a segment must be to have `len` bytes behind its table.
    pub(super) fn segment_len(len: usize) -> usize {
        let rest = len.saturating_add(STAMPS + 2 * GRAIN);
        rest.saturating_add(rest.div_ceil(GRAIN / 8 - 1))
    }

    /// Claims the segment, makes every handle into it stale, and says where the blocks can start.
    pub(super) fn format(&self) -> Result<usize> {
        let words = self.0.len().div_ceil(GRAIN);
        let start = (STAMPS + 8 * words).next_multiple_of(GRAIN);
        check_bounds(0, start, self.0.len())?;
        let before = self.0.atomic_u64(0)?.swap(MAGIC, SeqCst);
        if before == MAGIC {
            return Err(Error::Invalid("the segment has a pool over it already".into()));
        }
        let is_written = |word| self.revoke(word * GRAIN) && self.is_written(word * GRAIN);
        if before == RETIRED && (0..words).any(is_written) {
            self.retire();
            let reason = "a peer is still writing to a block of the segment's last pool; try again";
            return Err(Error::Invalid(reason.into()));
        }
        for word in 0..words {
            self.stamp_at(word * GRAIN)?.store(0, Relaxed);
        }
        Ok(start)
    }

    pub(super) fn retire(&self) {
        self.0.atomic_u64(0).into_iter().for_each(|magic| magic.store(RETIRED, SeqCst));
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.0.atomic_u64(0).is_ok_and(|magic| magic.load(SeqCst) == MAGIC)
    }

    pub(super) fn next_serial(&self) -> Result<u64> {
        Ok(self.0.atomic_u64(SERIAL)?.fetch_add(1, SeqCst).wrapping_add(1).max(1))
    }

    pub(super) fn publish(&self, offset: usize, len: usize, serial: u64) -> Result<BlockHandle> {
        let handle = BlockHandle { segment: self.0.id(), offset, len, serial };
        self.stamp_at(offset)?.fetch_or(handle.stamp(), SeqCst);
        Ok(handle)
    }

    /// Makes the block's handle stale, so that no write can begin. Returns whether one is still under
    /// way.
    pub(super) fn revoke(&self, offset: usize) -> bool {
        let word = self.stamp_at(offset).map_or(0, |stamp| stamp.fetch_and(WRITES, SeqCst));
        // A reader that sees any byte from the memory's next owner also sees that the handle is
        // revoked.
        fence(SeqCst);
        word & WRITES != 0
    }

    /// Whether a write to a revoked block is still under way. One whose process has died is known
    /// to be over once the segment has no other holder.
    pub(super) fn is_written(&self, offset: usize) -> bool {
        let Ok(word) = self.stamp_at(offset) else { return false };
        if word.load(SeqCst) != 0
            && OWN_WRITES.load(SeqCst) == 0
            && self.0.holders().is_ok_and(|holders| holders <= 1)
        {
            word.store(0, SeqCst);
        }
        word.load(SeqCst) != 0
    }

    /// Whether the block is still alive, after every access that this thread has made so far.
    pub(super) fn confirms(&self, handle: &BlockHandle) -> bool {
        fence(SeqCst);
        self.is_in_use()
            && handle.offset.is_multiple_of(GRAIN)
            && check_bounds(handle.offset, handle.len, self.0.len()).is_ok()
            && self
                .stamp_at(handle.offset)
                .is_ok_and(|stamp| stamp.load(SeqCst) & !WRITES == handle.stamp())
    }

    /// `None` if the block has been dropped.
    pub(super) fn begin_write(&self, handle: &BlockHandle) -> Option<Writing<'a>> {
        let word = self.stamp_at(handle.offset).ok()?;
        OWN_WRITES.fetch_add(1, SeqCst);
        let count = |word: u64| word.checked_add(1).filter(|it| it & !WRITES == handle.stamp());
        let counted = word.fetch_update(SeqCst, SeqCst, count);
        counted.inspect_err(|_| _ = OWN_WRITES.fetch_sub(1, SeqCst)).ok().map(|_| Writing(word))
    }

    fn stamp_at(&self, offset: usize) -> Result<&'a AtomicU64> {
        Ok(self.0.atomic_u64(STAMPS + offset / GRAIN * 8)?)
    }
}

pub(super) fn check_bounds(offset: usize, len: usize, size: usize) -> Result<()> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(()),
        _ => {
            Err(Error::Invalid(format!("{len} bytes at offset {offset} don't fit in {size} bytes")))
        }
    }
}

#[cfg(test)]
mod tests {
    use device_backend::{Device, testing::fuzz};

    use super::*;
    use crate::{Pool, Resolver};

    #[test]
    fn no_new_pool_starts_under_a_write_to_a_block_of_the_last() {
        let segment = Segment::builder(1 << 16).anonymous().create().unwrap();
        let table = Table(&segment);
        let start = table.format().unwrap();
        let writing = table.begin_write(&table.publish(start, 512, 1).unwrap()).unwrap();
        table.revoke(start);
        table.retire();
        assert!(table.format().unwrap_err().to_string().contains("still writing"));
        drop(writing);
        assert_eq!(table.format().unwrap(), start);
    }

    #[test]
    fn a_mutated_handle_is_stale_unless_it_is_a_live_one() {
        let (segment, resolver) = (Segment::builder(1 << 16).anonymous().create(), Resolver::new());
        let segment = segment.unwrap();
        let pool = Pool::shared(&Device::host()).over(&segment).build().unwrap();
        resolver.add(segment);
        let blocks = [0, 1, 512, 512, 5000].map(|len| pool.alloc(len).unwrap());
        let live = blocks.each_ref().map(|block| block.export().unwrap());
        fuzz::bytes(&live.map(|handle| handle.to_bytes()), |bytes| {
            let Ok(handle) = BlockHandle::from_bytes(bytes) else { return false };
            assert_eq!(handle.to_bytes(), bytes);
            let view = match resolver.resolve(handle) {
                Err(Error::Stale { .. }) if !live.contains(&handle) => return true,
                other => other.unwrap(),
            };
            assert!(live.contains(&handle), "{handle:?} is none of {live:?}");
            view.read(0, &mut vec![0; view.len()]).unwrap();
            true
        });
    }
}
