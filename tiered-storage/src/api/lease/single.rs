//! Leases on one buffer, on the device or on the host.

use std::{
    ops::{Deref, DerefMut},
    slice,
};

use device_backend::{
    Device, DeviceBuffer, DeviceBufferMut, DevicePtr, HostBuffer, HostBufferMut, Stream,
};

use super::held::Held;
use crate::Pending;

macro_rules! device_lease {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        ///
        /// Work that you queue on the lease's stream sees the bytes. Drop the lease as soon as that
        /// work is queued: the memory stays valid until the work has ended. To use the memory on
        /// another stream, make that stream wait for the lease's stream first, and make the lease's
        /// stream wait for that work before you drop the lease.
        #[derive(Debug)]
        pub struct $name(pub(super) Held);

        impl $name {
            /// The first byte's address, aligned to at least 256 bytes unless the memory was lent.
            pub fn ptr(&self) -> DevicePtr {
                self.0.only().device_ptr()
            }

            /// The length in bytes.
            pub fn len(&self) -> usize {
                self.0.only().len
            }

            /// Whether the length is zero.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }
        }

        // SAFETY: a leased copy is neither moved nor written by the store or by other leases, and
        // earlier work on it is ordered before the lease's stream.
        unsafe impl DeviceBuffer for $name {
            fn device(&self) -> &Device {
                &self.0.runtime.device
            }

            fn ptr(&self) -> DevicePtr {
                self.ptr()
            }

            fn len(&self) -> usize {
                self.len()
            }

            fn order_on(&self, stream: &Stream) -> device_backend::Result<()> {
                self.0.order_on(stream)
            }
        }
    };
}

device_lease! {
    /// Keeps a buffer on the device, for reading.
    ReadLease
}

device_lease! {
    /// Keeps a buffer on the device, for reading and writing by its holder alone.
    WriteLease
}

impl ReadLease {
    /// A lease may be granted while its upload is still queued. This resolves once that upload has
    /// ended, or at once if there was none. The lease's stream waits for the upload anyway, so call
    /// this only to learn whether it failed.
    ///
    /// # Errors
    ///
    /// `Device`, if the upload failed or met a damaged coded copy. The lease's bytes may then be wrong.
    pub fn arrived(&self) -> Pending<()> {
        self.0.arrived()
    }
}

// SAFETY: a write lease excludes every other lease and every move.
unsafe impl DeviceBufferMut for WriteLease {}

macro_rules! host_lease {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name(pub(super) Held);

        impl Deref for $name {
            type Target = [u8];

            fn deref(&self) -> &[u8] {
                // SAFETY: the lease keeps the memory, and only its own `&mut` can write to it.
                unsafe { slice::from_raw_parts(self.0.only().host_ptr(), self.0.only().len) }
            }
        }

        // SAFETY: as in `deref`.
        unsafe impl HostBuffer for $name {
            fn as_ptr(&self) -> *const u8 {
                self.0.only().host_ptr()
            }

            fn len(&self) -> usize {
                self.0.only().len
            }
        }
    };
}

host_lease! {
    /// Keeps a buffer in pinned host memory, for reading. It derefs to the bytes.
    HostReadLease
}

host_lease! {
    /// Keeps a buffer in pinned host memory, for its holder alone. It derefs to the bytes.
    HostWriteLease
}

impl DerefMut for HostWriteLease {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: a write lease excludes every other lease and every move.
        unsafe { slice::from_raw_parts_mut(self.0.only().host_ptr(), self.0.only().len) }
    }
}

// SAFETY: as in `deref_mut`.
unsafe impl HostBufferMut for HostWriteLease {}
