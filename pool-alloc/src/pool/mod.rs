//! The upper layer: real memory, threads, streams and owned blocks.

mod arena;
mod block;
mod builder;
mod fence;
mod lanes;
mod memory;
mod range_set;
mod stats;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use device_backend::{Device, DeviceMemory, DevicePtr, PinnedMemory, Stream};

use crate::Result;
use arena::Arena;
pub use block::Block;
pub use builder::PoolBuilder;
pub use memory::Memory;
pub use stats::Stats;

/// Device or pinned memory, taken from the driver once and handed out as [`Block`]s.
///
/// Clones are cheap and name the same pool, from any thread. The memory goes back to the driver
/// when the last clone and the last block are gone. That drop waits for the streams of the dropped
/// blocks, and on a GPU may wait for every kernel.
pub struct Pool<M = DeviceMemory> {
    arena: Arc<Arena>,
    kind: PhantomData<fn() -> M>,
}

impl Pool<DeviceMemory> {
    /// Starts a pool of the device's own memory.
    pub fn device(device: &Device) -> PoolBuilder<DeviceMemory> {
        PoolBuilder::new(device)
    }
}

impl Pool<PinnedMemory> {
    /// Starts a pool of host memory that is pinned for `device`.
    pub fn pinned(device: &Device) -> PoolBuilder<PinnedMemory> {
        PoolBuilder::new(device)
    }
}

impl<M: Memory> Pool<M> {
    /// Allocates a block for work on `stream`. Dropping it frees it, in that stream's order.
    ///
    /// For device memory the caller doesn't wait. If the block is made of memory that another
    /// stream may still touch, `stream` waits for that one. For pinned memory the caller may wait,
    /// as in [`alloc`](Self::alloc), because a stream doesn't order the CPU.
    #[inline]
    pub fn alloc_on(&self, len: usize, stream: &Stream) -> Result<Block<M>> {
        self.arena.check_stream(stream)?;
        let extent = self.arena.alloc(len as u64, (!M::HOST_VISIBLE).then_some(stream))?;
        Ok(Block::new(self.arena.clone(), extent, len, Some(stream.clone())))
    }

    /// Allocates a block that no queued work touches, and that has no stream yet.
    ///
    /// The caller waits only if every place that fits was freed on a stream that is still busy.
    /// Blocks from this call that only transfers have used never cause that.
    #[inline]
    pub fn alloc(&self, len: usize) -> Result<Block<M>> {
        let extent = self.arena.alloc(len as u64, None)?;
        Ok(Block::new(self.arena.clone(), extent, len, None))
    }

    /// Waits until no queued work touches the blocks dropped so far.
    ///
    /// Allocation never needs this. It is for letting go of streams: the pool keeps a handle to
    /// each stream that a block was freed on, until it has seen that stream pass the free.
    pub fn drain(&self) {
        self.arena.drain();
    }

    /// The stretches of memory that the blocks lie in, for registering with a network card.
    pub fn regions(&self) -> Vec<Region> {
        let range = self.arena.range();
        let device_ptr = self.arena.device_ptr(range.start);
        let region = Region { addr: range.start, size: range.end - range.start, device_ptr };
        if range.is_empty() { Vec::new() } else { vec![region] }
    }

    /// The pool's figures now.
    pub fn stats(&self) -> Stats {
        self.arena.stats()
    }
}

impl<M> Clone for Pool<M> {
    fn clone(&self) -> Self {
        Self { arena: self.arena.clone(), kind: PhantomData }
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

/// A contiguous stretch of a pool's memory.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Region {
    addr: u64,
    size: u64,
    device_ptr: DevicePtr,
}

impl Region {
    /// The first byte's address: the host's for pinned memory, else the device's.
    pub fn base(&self) -> u64 {
        self.addr
    }

    /// The length in bytes.
    #[expect(clippy::len_without_is_empty, reason = "a region is never empty")]
    pub fn len(&self) -> u64 {
        self.size
    }

    /// The address at which the device's kernels see the first byte.
    pub fn device_ptr(&self) -> DevicePtr {
        self.device_ptr
    }
}
