//! The kinds of memory that a pool can lie over.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use device_backend::{Device, DeviceMemory, DevicePtr, PinnedMemory};

use super::Region;
use crate::{Error, Result};

/// A kind of memory that a [`Pool`](crate::Pool) can lie over: [`DeviceMemory`], [`PinnedMemory`],
/// or with the feature `shm`, `SharedMemory`. It can't be implemented outside this crate.
pub trait Memory: Kind {}

impl Memory for DeviceMemory {}
impl Memory for PinnedMemory {}

/// What keeps an allocation's addresses valid.
pub(super) trait Backing: Any + Send + Sync {
    /// The block at this address was exported, and is being freed. The pool is locked. Says
    /// whether a peer is still writing to it.
    fn revoke(&self, _addr: u64) -> bool {
        false
    }

    /// Whether that write is still under way.
    fn is_written(&self, _addr: u64) -> bool {
        false
    }
}

impl Backing for DeviceMemory {}
impl Backing for PinnedMemory {}
impl<T: Send + 'static> Backing for device_backend::Registered<T> {}

/// One allocation, from the driver or the caller.
pub struct Allocation {
    pub(super) backing: Arc<dyn Backing>,
    pub(super) range: Range<u64>,
    /// Its first byte as a kernel sees it.
    pub(super) device_ptr: DevicePtr,
}

impl Allocation {
    pub(super) fn new(
        backing: impl Backing,
        start: u64,
        len: usize,
        device_ptr: DevicePtr,
    ) -> Self {
        Self {
            backing: Arc::new(backing),
            range: start..start.saturating_add(len as u64),
            device_ptr,
        }
    }

    /// Its aligned part, up to `most` bytes, if it has one.
    pub(super) fn region(&self, alignment: u64, most: u64) -> Option<Region> {
        let start = self.range.start.checked_next_multiple_of(alignment)?;
        let len = self.range.end.checked_sub(start)?.min(most) / alignment * alignment;
        let device_ptr = DevicePtr::new(self.device_ptr.addr() + (start - self.range.start));
        (len > 0).then_some(Region { range: start..start + len, device_ptr, key: None })
    }
}

impl std::fmt::Debug for Allocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.range.fmt(f)
    }
}

/// What a pool needs of its memory. Users can't name it, which seals [`Memory`].
pub trait Kind: Send + Sync + Sized + 'static {
    /// Whether blocks give the CPU access, which no stream orders.
    #[doc(hidden)]
    const HOST_VISIBLE: bool;
    /// What the address of every allocation is a multiple of.
    #[doc(hidden)]
    const ALIGNMENT: u64;
    /// The least that blocks are aligned to.
    #[doc(hidden)]
    const GRAIN: u64 = 1;

    #[doc(hidden)]
    fn allocate(device: &Device, len: usize) -> Result<Allocation>;
}

/// An allocation with an aligned part of `len` bytes, wherever the driver puts it.
pub(super) fn allocate_aligned<M: Kind>(
    device: &Device,
    len: u64,
    alignment: u64,
) -> Result<Allocation> {
    let padded = len.checked_add(alignment.saturating_sub(M::ALIGNMENT));
    let padded = padded.and_then(|len| isize::try_from(len).ok());
    M::allocate(device, padded.ok_or_else(|| too_large(len, alignment))?.cast_unsigned())
}

pub(super) fn too_large(len: u64, alignment: u64) -> Error {
    Error::Invalid(format!("{len} bytes, aligned to {alignment}, exceed the address space"))
}

impl Kind for DeviceMemory {
    const HOST_VISIBLE: bool = false;
    const ALIGNMENT: u64 = 256;

    fn allocate(device: &Device, len: usize) -> Result<Allocation> {
        let memory = device.alloc(len)?;
        let ptr = memory.ptr();
        Ok(Allocation::new(memory, ptr.addr(), len, ptr))
    }
}

impl Kind for PinnedMemory {
    const HOST_VISIBLE: bool = true;
    const ALIGNMENT: u64 = 4096;

    fn allocate(device: &Device, len: usize) -> Result<Allocation> {
        let memory = device.pinned(len)?;
        let (start, device_ptr) =
            (memory.host_ptr().expose_provenance() as u64, memory.device_ptr());
        Ok(Allocation::new(memory, start, len, device_ptr))
    }
}
