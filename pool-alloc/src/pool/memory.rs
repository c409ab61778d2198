//! The kinds of memory that a pool can lie over.

use device_backend::{Device, DeviceMemory, PinnedMemory, Result};

/// A kind of memory that a [`Pool`](crate::Pool) can lie over: [`DeviceMemory`] or
/// [`PinnedMemory`]. It can't be implemented outside this crate.
pub trait Memory: Kind {}

impl Memory for DeviceMemory {}
impl Memory for PinnedMemory {}

/// One allocation from the driver.
#[derive(Debug)]
pub struct Reserved<M> {
    pub(super) memory: M,
    /// The address that the pool's blocks are numbered from.
    pub(super) addr: u64,
    /// The same byte as a kernel sees it.
    pub(super) device_addr: u64,
}

/// What a pool needs of its memory. Users can't name it, which seals [`Memory`].
pub trait Kind: Send + Sync + Sized + 'static {
    /// Whether blocks give the CPU access, which no stream orders.
    const HOST_VISIBLE: bool;
    /// What the address of every allocation is a multiple of.
    const ALIGNMENT: u64;

    fn reserve(device: &Device, len: usize) -> Result<Reserved<Self>>;
}

impl Kind for DeviceMemory {
    const HOST_VISIBLE: bool = false;
    const ALIGNMENT: u64 = 256;

    fn reserve(device: &Device, len: usize) -> Result<Reserved<Self>> {
        let memory = device.alloc(len)?;
        let addr = memory.ptr().addr();
        Ok(Reserved { memory, addr, device_addr: addr })
    }
}

impl Kind for PinnedMemory {
    const HOST_VISIBLE: bool = true;
    const ALIGNMENT: u64 = 4096;

    fn reserve(device: &Device, len: usize) -> Result<Reserved<Self>> {
        let memory = device.pinned(len)?;
        let addr = memory.base().expose_provenance() as u64;
        Ok(Reserved { addr, device_addr: memory.device_ptr().addr(), memory })
    }
}
