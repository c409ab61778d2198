//! The upper layer: real memory, threads, streams and owned blocks.

mod arena;
mod block;
mod books;
mod builder;
mod fence;
#[cfg(all(test, feature = "shm"))]
mod forked;
mod growth;
mod layout;
mod lock;
mod memory;
mod range_set;
mod refusal;
mod region;
#[cfg(feature = "shm")]
pub(crate) mod shared;
mod stats;
mod stream_frees;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use device_backend::{Device, DeviceMemory, PinnedMemory, Stream};

use crate::trace::Recording;
use crate::{Result, Snapshot, Trace};
use arena::{Arena, lock};
pub use block::Block;
pub use builder::PoolBuilder;
pub use memory::Memory;
pub use refusal::BlockInfo;
pub use region::{Region, RegionHook};
pub use stats::Stats;

/// Device, pinned or shared memory, taken from the driver in bulk and handed out as [`Block`]s.
///
/// Clones are cheap, refer to the same pool, and work from any thread. The memory is freed when the
/// last clone and the last block are dropped. That drop waits for the streams of the dropped blocks,
/// and on a GPU may wait for every kernel.
///
/// A forked child sees its parent's pool as empty. It can't allocate, and its drops change nothing.
pub struct Pool<M = DeviceMemory> {
    arena: Arc<Arena>,
    kind: PhantomData<fn() -> M>,
}

impl Pool<DeviceMemory> {
    /// Returns a builder for a pool of the device's own memory.
    pub fn device(device: &Device) -> PoolBuilder<DeviceMemory> {
        PoolBuilder::new(device)
    }
}

impl Pool<PinnedMemory> {
    /// Returns a builder for a pool of host memory that is pinned for `device`.
    pub fn pinned(device: &Device) -> PoolBuilder<PinnedMemory> {
        PoolBuilder::new(device)
    }
}

impl<M: Memory> Pool<M> {
    /// Allocates a block for work on `stream`. Dropping it frees it, in that stream's order.
    ///
    /// For device memory the caller doesn't wait, unless the pool must grow. If the block is made
    /// of memory that another stream may still touch, `stream` waits for that one. For host memory
    /// the caller may wait, as in [`alloc`](Self::alloc), because a stream doesn't order the CPU.
    ///
    /// # Errors
    ///
    /// As for [`alloc`](Self::alloc). A stream of another device is refused.
    #[inline]
    pub fn alloc_on(&self, len: usize, stream: &Stream) -> Result<Block<M>> {
        self.alloc_for(len, Some(stream))
    }

    /// Allocates a block that no queued work touches, and that has no stream yet.
    ///
    /// The caller waits only if every place that fits was freed on a stream that is still busy.
    /// Blocks from this call that only transfers have used never cause that.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) if no hole fits and the pool can't grow
    /// enough. Growing can fail as [`PoolBuilder::build`] can.
    #[inline]
    pub fn alloc(&self, len: usize) -> Result<Block<M>> {
        self.alloc_for(len, None)
    }

    /// Not inlined, so that the block is written once, into the caller's own place for it.
    #[inline(never)]
    fn alloc_for(&self, len: usize, home: Option<&Stream>) -> Result<Block<M>> {
        self.arena.check_process()?;
        let ordered = home.filter(|_| !M::HOST_VISIBLE);
        if home.is_none_or(|stream| *stream.device() == self.arena.device)
            && let Some(claim) = self.arena.alloc_quickly(len, home, ordered)
        {
            return Ok(Block::new(claim));
        }
        self.alloc_slowly(len, home, ordered)
    }

    #[inline(never)]
    fn alloc_slowly(
        &self,
        len: usize,
        home: Option<&Stream>,
        ordered: Option<&Stream>,
    ) -> Result<Block<M>> {
        self.arena.alloc(len, home, ordered).map(Block::new)
    }

    /// Waits until no queued work touches the blocks dropped so far.
    ///
    /// Allocation never needs this. Call it to make the pool release its streams: it keeps a handle to
    /// each stream that a block was freed on, until it has seen that stream's work end.
    pub fn drain(&self) {
        self.arena.drain();
    }

    /// Frees the memory that the pool has grown by and that holds no block, and returns how many bytes
    /// that was. It waits for the streams that may still touch that memory.
    pub fn trim(&self) -> u64 {
        self.arena.trim()
    }

    /// Takes back a block that [`Block::into_raw`] gave up, with its streams and its label.
    ///
    /// # Errors
    ///
    /// [`Error::BadAddress`](crate::Error::BadAddress) for any other address but zero.
    pub fn take_raw(&self, addr: u64) -> Result<Block<M>> {
        if addr == 0 {
            return self.alloc(0);
        }
        self.arena.check_process()?;
        let claim = lock(&self.arena.raw).remove(&addr);
        claim.map(Block::new).ok_or_else(|| self.arena.lock().bad_address(addr))
    }

    /// Frees a block that [`Block::into_raw`] gave up, in the order of its streams.
    ///
    /// Zero is ignored. Any other address that `into_raw` didn't return is an error, and changes
    /// nothing.
    pub fn free_raw(&self, addr: u64) -> Result<()> {
        self.take_raw(addr).map(drop)
    }

    /// The pool's regions of memory, from the lowest address up.
    pub fn regions(&self) -> Vec<Region> {
        self.arena.lock_if_ours().map(|books| books.regions()).unwrap_or_default()
    }

    /// The pool's current statistics.
    pub fn stats(&self) -> Stats {
        self.arena.stats()
    }

    /// Sets the peaks in the [`Stats`] to the present figures.
    pub fn reset_peaks(&self) {
        let Some(mut books) = self.arena.lock_if_ours() else { return };
        let stats = &mut books.stats;
        (stats.peak, stats.peak_blocks, stats.peak_capacity) =
            (stats.used, stats.blocks, stats.capacity);
    }

    /// The regions and blocks now, and their history if the pool is recording.
    pub fn snapshot(&self) -> Snapshot {
        let Some(books) = self.arena.lock_if_ours() else {
            return Snapshot { regions: vec![], blocks: vec![], history: Recording::default() };
        };
        let regions = books.regions().into_iter().map(|region| region.range).collect();
        let history =
            books.recording.clone().unwrap_or_else(|| Recording::from_blocks(books.blocks()));
        Snapshot { regions, blocks: books.blocks().collect(), history }
    }

    /// Starts to record each allocation and free, at 32 bytes apiece, in place of any earlier
    /// recording. The blocks that are alive count as allocated now.
    pub fn start_recording(&self) {
        let Some(mut books) = self.arena.lock_if_ours() else { return };
        books.recording = Some(Recording::from_blocks(books.blocks()));
    }

    /// Ends the recording, if there is one. The blocks that are alive count as freed now.
    pub fn stop_recording(&self) -> Option<Trace> {
        let recording = self.arena.lock_if_ours()?.recording.take();
        recording.map(Recording::into_trace)
    }
}

impl<M> Clone for Pool<M> {
    fn clone(&self) -> Self {
        Self { arena: self.arena.clone(), kind: PhantomData }
    }
}

impl<M> Drop for Pool<M> {
    fn drop(&mut self) {
        self.arena.leak_if_inherited();
    }
}

impl<M> fmt::Debug for Pool<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let arena = &self.arena;
        f.debug_struct("Pool")
            .field("device", &arena.device)
            .field("stats", &arena.stats())
            .finish()
    }
}
