//! A segment that a device can read and write.

use std::mem::ManuallyDrop;

use device_backend::{Device, DevicePtr, Registration};

use crate::{Result, Segment, error::failed, mapping::Mapping};

/// A segment's memory, pinned for a device. It keeps the segment held.
///
/// Dropping it unpins the memory and only then unmaps it, which may wait for every kernel on the
/// device. Keep it until the work that you queued on it has ended.
#[derive(Debug)]
pub struct Mapped {
    registration: ManuallyDrop<Registration>,
    address: usize,
    segment: Segment,
}

impl Segment {
    /// Pins the segment for `device`. A segment may be registered any number of times.
    pub fn register(&self, device: &Device) -> Result<Mapped> {
        // A mapping of its own, because a driver refuses to pin the same addresses twice.
        let mapping = Mapping::new(&self.0.file, self.0.header).map_err(failed("map a segment"))?;
        let data = mapping.data();
        // SAFETY: the mapping keeps the range.
        let registration = ManuallyDrop::new(unsafe { device.register_raw(data, mapping) }?);
        Ok(Mapped {
            registration,
            address: data.as_ptr().expose_provenance(),
            segment: self.clone(),
        })
    }
}

impl Mapped {
    /// The address at which the device's kernels see the first byte.
    pub fn device_ptr(&self) -> DevicePtr {
        self.registration.device_ptr()
    }

    /// The host's address of the first byte, for copies at the speed of pinned memory. It differs
    /// from [`Segment::host_ptr`], but leads to the same bytes.
    pub fn host_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// The segment.
    pub fn segment(&self) -> &Segment {
        &self.segment
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // A forked child may not call its parent's driver.
        if !self.segment.is_inherited() {
            // SAFETY: it isn't used again.
            unsafe { ManuallyDrop::drop(&mut self.registration) };
        }
    }
}
