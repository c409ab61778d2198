//! Pools over shared memory, whose blocks other processes can find.

mod resolver;
mod table;

use std::any::{Any, TypeId};
use std::sync::Arc;

use device_backend::{Device, DevicePtr};
use shm_core::{Mapped, Segment};

use super::block::Claim;
use super::memory::{Allocation, Backing, Kind};
use super::{Block, Memory, Pool, PoolBuilder};
use crate::{Error, Result};
pub use resolver::{Resolver, SharedView};
pub use table::BlockHandle;
use table::Table;

/// The kind of memory of [`Pool::shared`].
#[derive(Debug)]
pub enum SharedMemory {}

impl Memory for SharedMemory {}

impl Kind for SharedMemory {
    const HOST_VISIBLE: bool = true;
    const ALIGNMENT: u64 = table::GRAIN as u64;
    const GRAIN: u64 = table::GRAIN as u64;

    fn allocate(device: &Device, len: usize) -> Result<Allocation> {
        // Remove the segments of killed processes. Their names are random, so no later `create` would
        // reclaim them.
        let _ = shm_core::sweep();
        Shared::over(&Segment::builder(Table::segment_len(len)).create()?, device)
    }
}

/// One region of a shared pool.
pub(super) struct Shared(Mapped);

impl Shared {
    /// `None` for an empty block, and at no cost for another kind of memory.
    #[inline]
    pub(super) fn behind<M: Memory>(claim: &Claim) -> Option<Arc<Self>> {
        if TypeId::of::<M>() != TypeId::of::<SharedMemory>() {
            return None;
        }
        claim.note()?;
        let backing: Arc<dyn Any + Send + Sync> =
            claim.arena.lock().part_at(claim.addr)?.backing.clone()?;
        backing.downcast().ok()
    }

    fn over(segment: &Segment, device: &Device) -> Result<Allocation> {
        let mapped = segment.register(device)?;
        let start = Table(segment).format()?;
        let (addr, device_ptr) =
            (mapped.host_ptr().expose_provenance() + start, mapped.device_ptr().add(start));
        Ok(Allocation::new(Self(mapped), addr as u64, segment.len() - start, device_ptr))
    }

    #[expect(clippy::cast_possible_truncation, reason = "it was a host address")]
    fn offset_of(&self, addr: u64) -> usize {
        addr as usize - self.0.host_ptr().addr()
    }

    /// `None` in a forked child, whose drops must change nothing for its parent.
    fn own_table(&self) -> Option<Table<'_>> {
        Some(Table(self.0.segment())).filter(|table| !table.0.is_inherited())
    }
}

impl Backing for Shared {
    fn revoke(&self, addr: u64) -> bool {
        self.own_table().is_some_and(|table| table.revoke(self.offset_of(addr)))
    }

    fn is_written(&self, addr: u64) -> bool {
        self.own_table().is_some_and(|table| table.is_written(self.offset_of(addr)))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.own_table().into_iter().for_each(|table| table.retire());
    }
}

impl Pool<SharedMemory> {
    /// Returns a builder for a pool of shared memory that is pinned for `device`. Blocks are aligned to
    /// at least 512 bytes.
    ///
    /// Each region is a named segment, a 64th larger than its capacity, which any process of this
    /// user can find from a [`BlockHandle`].
    ///
    /// A forked child can read and write the blocks that it has inherited.
    pub fn shared(device: &Device) -> PoolBuilder<SharedMemory> {
        PoolBuilder::new(device)
    }
}

impl PoolBuilder<SharedMemory> {
    /// Makes the pool divide a segment of yours, such as an anonymous one, instead of creating its own.
    /// The pool overwrites the segment's first 64th. Peers pass the same segment to [`Resolver::add`].
    pub fn over(mut self, segment: &Segment) -> Self {
        self.supplied = Some(Shared::over(segment, &self.device));
        self
    }
}

impl Block<SharedMemory> {
    /// Returns a handle with which another process can reach these bytes, until the block is dropped.
    pub fn export(&self) -> Result<BlockHandle> {
        let Some((note, shared)) = self.claim.note().zip(self.shared.as_ref()) else {
            return Ok(BlockHandle::EMPTY);
        };
        let (table, offset) = (Table(shared.0.segment()), shared.offset_of(self.claim.addr));
        if table.0.is_inherited() {
            return Err(Error::Invalid("a forked child can't export its parent's block".into()));
        }
        let serial = &mut self.claim.arena.lock().notes[note].export;
        if *serial == 0 {
            *serial = table.next_serial()?;
        }
        table.publish(offset, self.len(), *serial)
    }

    /// Copies the bytes at `offset` into `to`, as [`Segment::read`] does.
    pub fn read(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        self.access(offset, to.len(), |segment, at| segment.read(at, to))
    }

    /// Copies `from` to the bytes at `offset`, as [`Segment::write`] does.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.access(offset, from.len(), |segment, at| segment.write(at, from))
    }

    /// The first byte's address, which is pinned. Peers may write there at any time.
    pub fn host_ptr(&self) -> *mut u8 {
        self.claim.host_ptr()
    }

    /// The address at which the device's kernels see this memory.
    pub fn device_ptr(&self) -> DevicePtr {
        self.claim.device_ptr()
    }

    fn access(
        &self,
        offset: usize,
        len: usize,
        copy: impl FnOnce(&Segment, usize) -> shm_core::Result<()>,
    ) -> Result<()> {
        table::check_bounds(offset, len, self.len())?;
        let Some(shared) = &self.shared else { return Ok(()) };
        Ok(copy(shared.0.segment(), shared.offset_of(self.claim.addr) + offset)?)
    }
}
