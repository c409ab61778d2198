//! The settings of a new pool.

use std::marker::PhantomData;
use std::sync::Arc;

use device_backend::{Device, DeviceMemory};

use super::arena::Arena;
use super::{Memory, Pool};
use crate::{DEFAULT_ALIGNMENT, Error, RangeError, Ranges, Result};

/// The settings of a new pool, from [`Pool::device`] or [`Pool::pinned`].
#[derive(Debug)]
#[must_use = "a builder does nothing until `build` is called"]
pub struct PoolBuilder<M = DeviceMemory> {
    device: Device,
    capacity: Option<u64>,
    alignment: u64,
    kind: PhantomData<fn() -> M>,
}

impl<M: Memory> PoolBuilder<M> {
    pub(super) fn new(device: &Device) -> Self {
        let device = device.clone();
        Self { device, capacity: None, alignment: DEFAULT_ALIGNMENT, kind: PhantomData }
    }

    /// The bytes that the pool can hand out, rounded up to the alignment. It must be set.
    pub fn capacity(mut self, bytes: u64) -> Self {
        self.capacity = Some(bytes);
        self
    }

    /// What every block's address is a multiple of: a power of two, 512 by default.
    pub fn alignment(mut self, bytes: u64) -> Self {
        self.alignment = bytes;
        self
    }

    /// Takes the whole capacity from the driver. The pool never asks it for memory again.
    pub fn build(self) -> Result<Pool<M>> {
        let Self { device, capacity, alignment, .. } = self;
        let Some(asked) = capacity else {
            return Err(Error::Invalid("a pool needs a size: call `capacity` first".into()));
        };
        if !alignment.is_power_of_two() {
            return Err(RangeError::BadAlignment(alignment).into());
        }
        let too_large = || {
            Error::Invalid(format!(
                "a capacity of {asked} bytes, aligned to {alignment}, exceeds the address space"
            ))
        };
        let capacity = asked.checked_next_multiple_of(alignment).ok_or_else(too_large)?;
        // Room to reach an aligned address wherever the driver puts the memory.
        let padded = capacity.checked_add(alignment.saturating_sub(M::ALIGNMENT));
        let len = padded.and_then(|len| isize::try_from(len).ok()).ok_or_else(too_large)?;

        let reserved = M::reserve(&device, len.cast_unsigned())?;
        let start = reserved.addr.next_multiple_of(alignment);
        let end = (start + capacity).min(reserved.addr + len.cast_unsigned() as u64);
        let ranges = Ranges::with_alignment(start..end, alignment)?;
        let to_device = reserved.device_addr.wrapping_sub(reserved.addr);
        let arena = Arena::new(device, Box::new(reserved.memory), to_device, ranges);
        Ok(Pool { arena: Arc::new(arena), kind: PhantomData })
    }
}
