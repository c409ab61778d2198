//! The memory of group buffers: one sparse file, in which each rank allocates from a share of its own.
//!
//! Every rank gets the file when it joins. A peer therefore needs only an offset to reach a buffer, and
//! allocating isn't a collective operation.

mod buffer;
mod mapping;
mod windows;

use std::{
    collections::BTreeMap,
    io,
    ops::Range,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Mutex, MutexGuard, Once,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

pub use buffer::GroupBuffer;
use device_backend::{
    MemoryInfo,
    process::{Birth, ReserveFailure, reserve_pages},
};
pub(crate) use mapping::Mapping;
use pool_alloc::{Extent, Ranges};
use rustix::{
    fs::{self, FallocateFlags, MemfdFlags, SealFlags},
    io::retry_on_intr,
};
pub(crate) use windows::Windows;

use crate::{
    Error, Result,
    error::{failed, require},
    memory::span::Target,
    sync::lock,
};
use mapping::HUGE_PAGE;

/// The size of a rank's share of the file. The file is sparse, so only allocated ranges use memory.
const SHARE: u64 = 1 << 40;

/// The bytes at the end of a rank's second share that hold its threads' staging.
const STRIPS: usize = 128 << 20;

/// The number of shares for `size` ranks. Each rank has a second share for its channels and its threads'
/// staging, because the messages that it has sent must remain after it dies.
fn shares(size: usize) -> u64 {
    2 * size as u64
}

#[derive(Debug)]
pub(crate) struct Heap {
    file: OwnedFd,
    rank: usize,
    share: u64,
    birth: Birth,
    bytes: AtomicU64,
    books: Mutex<Books>,
}

#[derive(Debug)]
struct Books {
    /// Offsets within this rank's share.
    ranges: Ranges,
    /// The allocations, keyed by their start address.
    regions: BTreeMap<usize, Allocation>,
    /// Set once a late peer may still write to the file. Nothing more is allocated after that.
    is_closed: bool,
}

#[derive(Debug)]
struct Allocation {
    mapping: Mapping,
    extent: Extent,
}

impl Heap {
    pub(crate) fn create(rank: usize, size: usize) -> Result<Self> {
        // A longer file would raise SIGXFSZ.
        let limit = device_backend::process::file_size_limit();
        let share = SHARE.min(limit / shares(size)) / HUGE_PAGE as u64 * HUGE_PAGE as u64;
        let make = || {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let file = fs::memfd_create(c"memlane-buffers", flags)?;
            fs::ftruncate(&file, share * shares(size))?;
            fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            io::Result::Ok(file)
        };
        Self::open(make().map_err(failed("create a memfd"))?, rank, size)
    }

    pub(crate) fn open(file: OwnedFd, rank: usize, size: usize) -> Result<Self> {
        // Check the seal first, since the file's length can change until it is sealed.
        let is_sealed =
            fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let len = fs::fstat(&file).map_err(failed("inspect a memfd"))?.st_size.cast_unsigned();
        let share = len / shares(size);
        let ranges = Ranges::with_alignment(0..share, HUGE_PAGE as u64).ok();
        let is_usable = is_sealed && share <= SHARE && share.is_multiple_of(HUGE_PAGE as u64);
        let Some(ranges) = ranges.filter(|_| is_usable) else {
            return Err(Error::Corrupt {
                reason: format!("a file of {len} bytes that can't hold group buffers"),
            });
        };
        let books = Mutex::new(Books { ranges, regions: BTreeMap::new(), is_closed: false });
        Ok(Self { file, rank, share, birth: Birth::now(), bytes: AtomicU64::new(0), books })
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        lock(&self.books)
    }

    fn start_of(&self, rank: usize) -> u64 {
        self.share * shares(rank)
    }

    /// How much of its second share a rank has for its threads' staging.
    pub(crate) fn strips_len(&self) -> usize {
        if self.share >= 4 * STRIPS as u64 { STRIPS } else { 0 }
    }

    fn start_of_strips(&self, rank: usize) -> u64 {
        self.start_of(rank) + self.share + self.rings_len()
    }

    pub(crate) fn map_strips(&self, rank: usize) -> Result<Mapping> {
        let mapping = Mapping::file(self.as_fd(), self.start_of_strips(rank), self.strips_len());
        mapping.map_err(failed("map a rank's staging"))
    }

    /// Allocates the first `len` bytes of this rank's staging. As for a group buffer, the memory comes from
    /// this thread's NUMA node.
    pub(crate) fn back_strips(&self, len: usize) -> Result<()> {
        let len = len.next_multiple_of(HUGE_PAGE).min(self.strips_len());
        self.back(self.start_of_strips(self.rank), len).map(drop)
    }

    /// How much of its second share a rank has for its channels.
    pub(crate) fn rings_len(&self) -> u64 {
        self.share - self.strips_len() as u64
    }

    /// Maps a range of the memory that `rank` has for its channels.
    pub(crate) fn map_rings(&self, rank: usize, bytes: Range<usize>) -> Result<Mapping> {
        assert!(bytes.end as u64 <= self.rings_len());
        let offset = self.start_of(rank) + self.share + bytes.start as u64;
        Mapping::file(self.as_fd(), offset, bytes.len()).map_err(failed("map a rank's channels"))
    }

    /// Allocates `len` zeroed bytes, reserves their pages, and returns their address.
    fn alloc(&self, len: usize) -> Result<usize> {
        let asked = len as u64;
        let extent = {
            let mut books = self.books();
            require!(!books.is_closed, "the group has ended");
            let place = "this rank's share (1 TiB, or its part of `ulimit -f`)";
            let free = books.ranges.largest_hole();
            books.ranges.alloc(asked).map_err(|_| Error::OutOfMemory { asked, place, free })?
        };
        match self.back(self.start_of(self.rank) + extent.offset(), len) {
            Ok(mapping) => {
                let start = mapping.addresses().start;
                self.books().regions.insert(start, Allocation { mapping, extent });
                self.bytes.fetch_add(asked, Relaxed);
                Ok(start)
            }
            Err(error) => {
                self.release(extent);
                Err(error)
            }
        }
    }

    fn back(&self, offset: u64, len: usize) -> Result<Mapping> {
        let refused = |error: io::Error| {
            failed(format_args!("reserve {len} bytes of a group's memory"))(error)
        };
        reserve_pages(self.as_fd(), offset, len).map_err(|failure| match failure {
            ReserveFailure::Memory(MemoryInfo { free, .. }) => {
                Error::OutOfMemory { asked: len as u64, place: "the host's memory", free }
            }
            ReserveFailure::FileSizeLimit(_) => refused(io::ErrorKind::FileTooLarge.into()),
            ReserveFailure::System(error) => refused(error),
        })?;
        let mapping = Mapping::file(self.as_fd(), offset, len).map_err(refused)?;
        if len >= HUGE_PAGE
            && let Err(error) = mapping.collapse()
        {
            static WARNING: Once = Once::new();
            WARNING.call_once(
                || tracing::warn!(%error, "a group's memory got no huge pages, and uses small ones"),
            );
        }
        Ok(mapping)
    }

    /// Unmaps what [`alloc`](Self::alloc) returned.
    fn free(&self, start: usize) {
        // In a forked child, the memory belongs to the parent, and a thread of the parent may have held the
        // lock.
        if self.birth.is_inherited() {
            return;
        }
        let Some(Allocation { mapping, extent }) = self.books().regions.remove(&start) else {
            return;
        };
        self.bytes.fetch_sub(mapping.addresses().len() as u64, Relaxed);
        drop(mapping);
        self.release(extent);
    }

    fn release(&self, extent: Extent) {
        let start = self.start_of(self.rank) + extent.offset();
        // Reuse the range only if it was cleared, so that old bytes never appear in a new buffer.
        if self.discard(start..start + extent.len()) {
            self.books().ranges.free(extent);
        }
    }

    fn discard(&self, offsets: Range<u64>) -> bool {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let len = offsets.end - offsets.start;
        retry_on_intr(|| fs::fallocate(&self.file, flags, offsets.start, len)).is_ok()
    }

    /// Frees the group buffers of a rank that has died, which would otherwise last as long as the file.
    pub(crate) fn discard_share(&self, rank: usize) {
        self.discard(self.start_of(rank)..self.start_of(rank) + self.share);
    }

    /// Returns the offset of `bytes` in this rank's share, if they are in one of its buffers.
    ///
    /// Bytes that are registered with a device can't be [withdrawn](Self::withdraw), so they count as
    /// ordinary memory, which peers never write.
    pub(crate) fn locate(&self, bytes: &Range<usize>) -> Option<usize> {
        if self.bytes() == 0 {
            return None;
        }
        let books = self.books();
        let (start, region) = books.regions.range(..=bytes.start).next_back()?;
        let offset = usize::try_from(region.extent.offset()).ok()? + (bytes.start - start);
        let is_inside = bytes.end <= region.mapping.addresses().end;
        (is_inside && !device_backend::process::is_registered(bytes)).then_some(offset)
    }

    /// Makes the bytes permanently inaccessible to the peers. Their values are unspecified afterwards.
    pub(crate) fn withdraw(&self, bytes: Target<'_>) {
        let bytes = bytes.addresses();
        let Some(offset) = self.locate(&bytes).filter(|_| !bytes.is_empty()) else { return };
        self.books().is_closed = true;
        let offset = self.start_of(self.rank) + offset as u64;
        // SAFETY: they lie in a buffer at that offset, which the target borrows exclusively.
        match unsafe { mapping::make_private(bytes, self.as_fd(), offset) } {
            Ok(unused) => _ = self.discard(unused),
            Err(error) => {
                tracing::error!(%error, "a late peer may still write to a group buffer")
            }
        }
    }
}

impl AsFd for Heap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
