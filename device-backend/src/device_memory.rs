//! An owned range of device memory.

use std::fmt;

use crate::{Device, DeviceBuffer, DeviceBufferMut, DevicePtr, Result, driver_lock, reclaim};

/// Device memory from the driver, or lent by the caller.
///
/// Dropping it may wait for every kernel on the device. On a hot path, use a pool. If you queue
/// work of your own on [`ptr`](Self::ptr), keep the memory until that has ended, for example by
/// moving it into [`Stream::after`](crate::Stream::after).
pub struct DeviceMemory {
    device: Device,
    ptr: DevicePtr,
    len: usize,
    /// `None` for an allocation of ours.
    owner: Option<Box<dyn Send + Sync>>,
}

impl Device {
    /// Allocates device memory, aligned to at least 256 bytes. Its contents are arbitrary.
    pub fn alloc(&self, len: usize) -> Result<DeviceMemory> {
        let ptr = if len == 0 {
            DevicePtr::new(0)
        } else {
            let _guard = driver_lock::lock();
            self.backend().alloc(len)?
        };
        Ok(DeviceMemory { device: self.clone(), ptr, len, owner: None })
    }
}

impl DeviceMemory {
    /// Borrows memory that other code allocated, such as a framework's tensor. It is never freed
    /// here: `owner` is dropped when we are done with it.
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
        Self { device: device.clone(), ptr, len, owner: Some(Box::new(owner)) }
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

// SAFETY: the range is a live allocation of ours, or `from_raw`'s caller vouched for it.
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

// SAFETY: the type isn't `Clone`, so one value has the range.
unsafe impl DeviceBufferMut for DeviceMemory {}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if let Some(owner) = self.owner.take() {
            // Not under the driver lock: the owner may take locks of its own, such as Python's.
            reclaim::release(|| drop(owner));
        } else if self.len > 0 {
            let (device, ptr, len) = (self.device.clone(), self.ptr, self.len);
            reclaim::release(move || {
                let _guard = driver_lock::lock();
                // SAFETY: a whole allocation of ours. A transfer would still own it.
                if let Err(error) = unsafe { device.backend().free(ptr, len) } {
                    tracing::warn!(%error, len, "device memory could not be freed");
                }
            });
        }
    }
}

impl fmt::Debug for DeviceMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceMemory").field("ptr", &self.ptr).field("len", &self.len).finish()
    }
}
