//! An owned range of device memory.

use std::{fmt, mem, sync::Arc};

use crate::{
    Device, DeviceBuffer, DeviceBufferMut, DevicePtr, Error, Result, collective::flights,
    driver_lock, memory::reclaim,
};

/// Device memory that the driver allocated, or that the caller lent through
/// [`from_raw`](Self::from_raw).
///
/// Dropping it may wait for every kernel on the device. On a hot path, use a pool. If you queue
/// work of your own on [`ptr`](Self::ptr), keep the memory until that has ended, for example by
/// moving it into [`Stream::after`](crate::Stream::after).
pub struct DeviceMemory {
    device: Device,
    ptr: DevicePtr,
    len: usize,
    owner: Owner,
}

enum Owner {
    Driver,
    Lender(Box<dyn Send + Sync>),
    /// The memory that this is a piece of.
    Whole(#[expect(dead_code, reason = "it is kept to be dropped")] Arc<DeviceMemory>),
}

impl Device {
    /// Allocates device memory, aligned to at least 256 bytes. Its contents are arbitrary.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if the device has too little free.
    pub fn alloc(&self, len: usize) -> Result<DeviceMemory> {
        let ptr = if len == 0 {
            DevicePtr::new(0)
        } else {
            let _guard = driver_lock::lock();
            self.backend().alloc(len)?
        };
        Ok(DeviceMemory { device: self.clone(), ptr, len, owner: Owner::Driver })
    }
}

impl DeviceMemory {
    /// Wraps memory that other code allocated, such as a framework's tensor. memlane never frees that
    /// memory, and drops `owner` once it no longer uses it.
    ///
    /// # Safety
    ///
    /// The range must be memory of `device` that stays valid for as long as `owner` lives. Other
    /// code may write to it only while no call or queued work of ours uses it, and may read it
    /// only while none writes to it. That includes work that is queued already.
    pub unsafe fn from_raw(
        device: &Device,
        ptr: DevicePtr,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        Self { device: device.clone(), ptr, len, owner: Owner::Lender(Box::new(owner)) }
    }

    /// Divides the memory into pieces of `piece` bytes, of which the last may be short. It is freed
    /// when the last of them is dropped.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `piece` is zero, or if the list of pieces wouldn't fit in host memory.
    pub fn split(self, piece: usize) -> Result<Vec<Self>> {
        let (len, mut pieces) = (self.len, Vec::new());
        if piece == 0 || pieces.try_reserve_exact(len.div_ceil(piece)).is_err() {
            return Err(Error::Invalid(format!("can't split {len} bytes into pieces of {piece}")));
        }
        let whole = Arc::new(self);
        pieces.extend((0..len).step_by(piece).map(|start| Self {
            device: whole.device.clone(),
            ptr: whole.ptr.add(start),
            len: piece.min(len - start),
            owner: Owner::Whole(whole.clone()),
        }));
        Ok(pieces)
    }

    /// The device that has the memory.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The first byte's address.
    pub fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

// SAFETY: the range lies in a live allocation of ours, or `from_raw`'s caller vouched for it.
unsafe impl DeviceBuffer for DeviceMemory {
    fn device(&self) -> &Device {
        &self.device
    }

    fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    fn len(&self) -> usize {
        self.len
    }
}

// SAFETY: the type isn't `Clone`, and pieces don't overlap, so one value has the range.
unsafe impl DeviceBufferMut for DeviceMemory {}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        match mem::replace(&mut self.owner, Owner::Driver) {
            // Not under the driver lock: the owner may take locks of its own, such as Python's.
            Owner::Lender(owner) => reclaim::release(|| drop(owner)),
            Owner::Driver if self.len > 0 => {
                let (device, ptr, len) = (self.device.clone(), self.ptr, self.len);
                flights::free(move |_guard| {
                    // SAFETY: a whole allocation of ours. A transfer would still own it.
                    if let Err(error) = unsafe { device.backend().free(ptr, len) } {
                        tracing::warn!(%error, len, "device memory could not be freed");
                    }
                });
            }
            Owner::Driver | Owner::Whole(_) => {}
        }
    }
}

impl fmt::Debug for DeviceMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceMemory").field("ptr", &self.ptr).field("len", &self.len).finish()
    }
}
