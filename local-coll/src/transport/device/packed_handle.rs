//! An IPC handle in the fixed room that shared memory has for it.

use device_backend::IpcHandle;

use crate::{
    DeviceError,
    kernels::Stores,
    memory::span::{Source, Target},
};

/// The handle's length in one byte, then the handle, then zeros.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct PackedHandle([u8; Self::LEN]);

impl PackedHandle {
    pub(crate) const LEN: usize = 256;

    /// Refuses a handle that doesn't fit as unsupported, so that the data takes another route.
    pub(crate) fn new(handle: &[u8]) -> Result<Self, DeviceError> {
        let len = u8::try_from(handle.len()).map_err(|_| DeviceError::Unsupported {
            ability: "IPC",
            reason: format!("a handle has {} bytes, and a group has room for 255", handle.len()),
        })?;
        let mut bytes = [0; Self::LEN];
        bytes[0] = len;
        bytes[1..=handle.len()].copy_from_slice(handle);
        Ok(Self(bytes))
    }

    pub(crate) fn read(from: Source<'_>) -> Self {
        let mut bytes = [0; Self::LEN];
        Target::new(&mut bytes).fill(from, Stores::Cached);
        Self(bytes)
    }

    pub(crate) fn write(&self, to: Target<'_>) {
        to.fill(Source::new(&self.0), Stores::Cached);
    }

    pub(crate) fn unpack(&self) -> Result<IpcHandle, DeviceError> {
        IpcHandle::from_bytes(&self.0[1..][..self.0[0].into()])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_that_does_not_fit_is_unsupported() {
        assert!(PackedHandle::new(&[7; PackedHandle::LEN - 1]).is_ok());
        let refused = PackedHandle::new(&[7; PackedHandle::LEN]);
        assert!(matches!(refused, Err(DeviceError::Unsupported { .. })));
    }
}
