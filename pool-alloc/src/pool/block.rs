//! An owned part of a pool.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, mem, ptr, slice};

use device_backend::{
    Device, DeviceBuffer, DeviceBufferMut, DeviceMemory, DevicePtr, HostBuffer, HostBufferMut,
    PinnedMemory, Stream,
};

use super::arena::{Arena, FORKED, lock};
use super::{Memory, Region};
use crate::{Extent, Result};

/// An owned part of a [`Pool`](crate::Pool). Its contents are arbitrary at first.
///
/// A block knows its streams: the one that it was allocated on, and those given to
/// [`use_on`](Self::use_on). It may be dropped while work on them still uses it, and the memory's
/// next owner is ordered after that work. Transfers such as [`Stream::upload`] keep the block
/// until they end, so they work on any stream.
///
/// A `Block<PinnedMemory>` derefs to its bytes. If you queue work of your own on it, it is for you
/// to keep the CPU and transfers away from the block until that has ended.
pub struct Block<M = DeviceMemory> {
    /// The region of a shared block, which a forked child can then reach without the pool's lock.
    /// It is dropped first, so that a trim which follows the free gives the region back.
    #[cfg(feature = "shm")]
    pub(super) shared: Option<Arc<super::shared::Shared>>,
    pub(super) claim: Claim,
    kind: PhantomData<fn() -> M>,
}

/// A block of any kind of memory.
pub(super) struct Claim {
    pub(super) arena: Arc<Arena>,
    /// Only `drop` takes it.
    extent: Option<Extent>,
    pub(super) addr: u64,
    len: usize,
    /// Apart from the others, so that a block with one stream needs no lock and no heap.
    home: Option<Stream>,
    others: Mutex<Vec<Stream>>,
}

impl Claim {
    #[inline]
    pub(super) fn new(arena: Arc<Arena>, extent: Extent, len: usize, home: Option<Stream>) -> Self {
        // An empty block's address leads nowhere, but is aligned and isn't null.
        let addr = if extent.is_empty() { 1 << 40 } else { extent.offset() };
        Self { arena, extent: Some(extent), addr, len, home, others: Mutex::default() }
    }

    /// The block's index in `Books::notes`, unless it is empty.
    pub(super) fn note(&self) -> Option<usize> {
        self.extent.as_ref().filter(|extent| !extent.is_empty()).map(Extent::index)
    }

    /// The address at which kernels see host memory.
    pub(super) fn device_ptr(&self) -> DevicePtr {
        let Some(books) = self.arena.lock_if_ours() else { return DevicePtr::new(self.addr) };
        let region = self.note().and_then(|_| books.part_at(self.addr)).map(|part| &part.region);
        DevicePtr::new(
            region.map_or(self.addr, |it| it.device_ptr().addr() + (self.addr - it.base())),
        )
    }

    #[expect(clippy::cast_possible_truncation, reason = "it was a host address")]
    pub(super) fn host_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.addr as usize)
    }
}

impl<M: Memory> Block<M> {
    #[inline]
    pub(super) fn new(claim: Claim) -> Self {
        Self {
            #[cfg(feature = "shm")]
            shared: super::shared::Shared::behind::<M>(&claim),
            claim,
            kind: PhantomData,
        }
    }

    /// The length that was asked for.
    pub fn len(&self) -> usize {
        self.claim.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.claim.len == 0
    }

    /// The device whose pool this came from.
    pub fn device(&self) -> &Device {
        &self.claim.arena.device
    }

    /// Names the block in out-of-memory errors and snapshots.
    pub fn set_label(&self, label: &str) {
        let label = Some(label.into());
        if let Some((note, mut books)) = self.claim.note().zip(self.claim.arena.lock_if_ours()) {
            books.notes[note].label = label;
        }
    }

    /// The region that the block lies in, unless it is empty.
    pub fn region(&self) -> Option<Region> {
        let (books, addr) =
            (self.claim.note().and_then(|_| self.claim.arena.lock_if_ours())?, self.claim.addr);
        match books.part_at(addr)? {
            part if part.backing.is_some() => Some(part.region.clone()),
            _ => books.regions().into_iter().find(|region| region.range.contains(&addr)),
        }
    }

    /// Turns the block into its address, for code that can't hold a `Block`. An empty block gives zero.
    ///
    /// It stays allocated, and keeps the pool's memory, until [`Pool::free_raw`] or
    /// [`Pool::take_raw`] is called with that address.
    ///
    /// [`Pool::free_raw`]: crate::Pool::free_raw
    /// [`Pool::take_raw`]: crate::Pool::take_raw
    #[must_use = "without its address, the block can never be freed"]
    pub fn into_raw(self) -> u64 {
        if self.is_empty() {
            return 0;
        }
        let (arena, addr) = (self.claim.arena.clone(), self.claim.addr);
        if !arena.birth.is_inherited() {
            lock(&arena.raw).insert(addr, self.claim);
        }
        addr
    }

    /// Prepares for work of your own on `stream`, such as a kernel.
    ///
    /// The stream waits for what is queued so far on the block's other streams, and becomes one of
    /// them.
    pub fn use_on(&self, stream: &Stream) -> Result<()> {
        self.wait_for_streams(stream)?;
        let mut others = lock(&self.claim.others);
        if !self.claim.home.iter().chain(&*others).any(|known| known.id() == stream.id()) {
            others.push(stream.clone());
        }
        Ok(())
    }

    /// This also orders `stream` after the memory's earlier owners: the home stream is ordered
    /// after them, and a block without one was handed out only once they had ended.
    fn wait_for_streams(&self, stream: &Stream) -> device_backend::Result<()> {
        if self.claim.arena.birth.is_inherited() {
            return Err(device_backend::Error::Invalid(FORKED.into()));
        }
        self.claim.arena.check_stream(stream)?;
        let others = lock(&self.claim.others).clone();
        (self.claim.home.iter().chain(&others))
            .filter(|known| known.id() != stream.id())
            .try_for_each(|known| stream.wait_event(&known.record()))
    }
}

impl Block<DeviceMemory> {
    /// The first byte's address.
    pub fn ptr(&self) -> DevicePtr {
        DevicePtr::new(self.claim.addr)
    }
}

impl Block<PinnedMemory> {
    /// The address at which the device's kernels see this memory.
    pub fn device_ptr(&self) -> DevicePtr {
        self.claim.device_ptr()
    }

    /// The first byte's address, without borrowing the bytes.
    pub fn host_ptr(&self) -> *mut u8 {
        self.claim.host_ptr()
    }
}

impl Drop for Claim {
    #[inline]
    fn drop(&mut self) {
        if self.arena.leak_if_inherited() {
            return mem::forget((self.home.take(), mem::take(&mut self.others)));
        }
        if let Some(extent) = self.extent.take() {
            let others = self.others.get_mut().unwrap_or_else(PoisonError::into_inner);
            self.arena.free(extent, &mut self.home, others);
        }
    }
}

// SAFETY: the arena keeps the memory valid, and the extent keeps other blocks off the range. Work
// of its earlier owners, and on the block's own streams, is what `order_on` waits for.
unsafe impl DeviceBuffer for Block<DeviceMemory> {
    fn device(&self) -> &Device {
        &self.claim.arena.device
    }

    fn ptr(&self) -> DevicePtr {
        DevicePtr::new(self.claim.addr)
    }

    fn len(&self) -> usize {
        self.claim.len
    }

    /// Unlike [`Block::use_on`], this leaves it to the caller to keep the block until the work has
    /// ended. In return, the memory's next owner never has to wait for `stream`.
    fn order_on(&self, stream: &Stream) -> device_backend::Result<()> {
        self.wait_for_streams(stream)
    }
}

// SAFETY: the type isn't `Clone`, so one value has the range.
unsafe impl DeviceBufferMut for Block<DeviceMemory> {}

// SAFETY: the arena keeps the memory, which is initialised, and the extent keeps other blocks off
// the range. A pinned block is handed out only after the work of its earlier owners has ended.
unsafe impl HostBuffer for Block<PinnedMemory> {
    fn as_ptr(&self) -> *const u8 {
        self.host_ptr()
    }

    fn len(&self) -> usize {
        self.claim.len
    }
}

// SAFETY: the memory is writable, and the type isn't `Clone`.
unsafe impl HostBufferMut for Block<PinnedMemory> {}

impl Deref for Block<PinnedMemory> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: as for `HostBuffer`. A transfer that writes to the range would own `self`.
        unsafe { slice::from_raw_parts(self.host_ptr(), self.claim.len) }
    }
}

impl DerefMut for Block<PinnedMemory> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.host_ptr(), self.claim.len) }
    }
}

impl<M> fmt::Debug for Block<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addr = format_args!("{:#x}", self.claim.addr);
        f.debug_struct("Block").field("addr", &addr).field("len", &self.claim.len).finish()
    }
}
