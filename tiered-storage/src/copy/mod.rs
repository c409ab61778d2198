//! The address of one copy of a buffer.

use device_backend::{Address, DevicePtr};

use crate::{Tier, file::FileCopy};

#[derive(Clone)]
pub(crate) enum Place {
    Device(DevicePtr),
    Host(HostPtr),
    File(FileCopy),
}

/// Pinned host memory.
#[derive(Clone, Copy)]
pub(crate) struct HostPtr(pub(crate) *mut u8);

// SAFETY: only an address. Leases and batches decide who may use the memory.
unsafe impl Send for HostPtr {}
// SAFETY: as above.
unsafe impl Sync for HostPtr {}

impl Place {
    pub(crate) fn tier(&self) -> Tier {
        match self {
            Self::Device(_) => Tier::Device,
            Self::Host(_) => Tier::Host,
            Self::File(_) => Tier::File,
        }
    }

    /// `None` for a file.
    pub(crate) fn address(&self) -> Option<Address> {
        match self {
            Self::Device(ptr) => Some(Address::Device(*ptr)),
            Self::Host(host) => Some(Address::Host(host.0)),
            Self::File(_) => None,
        }
    }
}

/// Where the store's own memory starts.
pub(crate) struct Bases {
    pub(crate) device: DevicePtr,
    pub(crate) host: HostPtr,
}

impl Bases {
    #[expect(clippy::cast_possible_truncation, reason = "an offset into memory that exists")]
    pub(crate) fn at(&self, tier: Tier, offset: u64) -> Place {
        match tier {
            Tier::Device => Place::Device(self.device.add(offset as usize)),
            _ => Place::Host(HostPtr(self.host.0.wrapping_add(offset as usize))),
        }
    }
}
