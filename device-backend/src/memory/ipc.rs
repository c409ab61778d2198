//! Device memory that other processes can reach.

use std::fmt;

use crate::{
    Device, DevicePtr, Error, Result,
    backend::{Ipc, RawIpcHandle},
    collective::flights,
    contract::ability::IPC,
    driver_lock,
};

/// Starts a handle's bytes. Its last byte is the layout's version.
const MAGIC: [u8; 8] = *b"mlanipc\x01";
const NAME_LEN: usize = 16;
/// The magic number, the block's length, the backend's name, and the length of its own handle.
const HEADER_LEN: usize = 40;

/// Identifies an [`Exported`] block. Any process of this user on this host can import the block with
/// it.
#[derive(Clone, PartialEq, Eq)]
pub struct IpcHandle {
    backend: [u8; NAME_LEN],
    len: usize,
    raw: RawIpcHandle,
}

/// Device memory that is allocated to be shared. Its contents start out arbitrary.
///
/// It doesn't implement [`DeviceBuffer`](crate::DeviceBuffer), since importers may write to it at any
/// time. Keep it until your queued work on it has ended. Dropping it may wait for every kernel on the
/// device, but never for an importer: the memory is freed once the last importer has dropped it or
/// exited.
pub struct Exported {
    device: Device,
    ptr: DevicePtr,
    handle: IpcHandle,
}

/// An [`Exported`] block, at an address of this process. It stays valid after the exporter has
/// dropped the block or ended.
///
/// Keep it until your queued work on it has ended. Dropping it may wait for every kernel on the
/// device.
pub struct Imported {
    device: Device,
    ptr: DevicePtr,
    len: usize,
    /// The driver's length, which may be rounded up.
    mapped: usize,
}

impl Device {
    /// Allocates device memory that other processes can [`import`](Self::import), aligned to at
    /// least 256 bytes. No other memory can be exported.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the device lacks the ability. Refuses zero bytes.
    pub fn alloc_exported(&self, len: usize) -> Result<Exported> {
        let ipc = self.ipc()?;
        if len == 0 {
            return Err(Error::Invalid("can't export 0 bytes; ask for at least 1".into()));
        }
        let _guard = driver_lock::lock();
        let (ptr, raw) = ipc.alloc_exported(len)?;
        let handle = IpcHandle { backend: padded(self.backend_name()), len, raw };
        Ok(Exported { device: self.clone(), ptr, handle })
    }

    /// Maps a block that this process or another has exported and still holds.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the device lacks the ability or can't reach the block: it is of
    /// another backend, on a GPU with no peer access, or gone. Refuses a handle that claims more
    /// bytes than the driver finds.
    pub fn import(&self, handle: &IpcHandle) -> Result<Imported> {
        let ipc = self.ipc()?;
        if handle.backend != padded(self.backend_name()) {
            let (theirs, ours) = (handle.backend_name(), self.backend_name());
            let reason = format!("the block is of the {theirs} backend, and the device of {ours}");
            return Err(Error::Unsupported { ability: IPC, reason });
        }
        let (ptr, mapped) = {
            let _guard = driver_lock::lock();
            ipc.import(&handle.raw)?
        };
        let len = handle.len;
        let imported = Imported { device: self.clone(), ptr, len, mapped };
        if len > mapped {
            return Err(Error::Invalid(format!(
                "the handle claims {len} bytes, but its block has {mapped}"
            )));
        }
        Ok(imported)
    }

    pub(crate) fn ipc(&self) -> Result<&dyn Ipc> {
        self.backend().ipc().ok_or_else(|| self.lacks(IPC))
    }
}

fn padded(name: &str) -> [u8; NAME_LEN] {
    std::array::from_fn(|at| name.as_bytes().get(at).copied().unwrap_or(0))
}

impl IpcHandle {
    /// The handle in a form that can be sent. Its length depends on the backend and the release.
    pub fn to_bytes(&self) -> Vec<u8> {
        let raw = self.raw.as_bytes();
        [&MAGIC[..], &self.len.to_le_bytes(), &self.backend, &raw.len().to_le_bytes(), raw].concat()
    }

    /// Undoes [`to_bytes`](Self::to_bytes).
    ///
    /// # Errors
    ///
    /// Refuses bytes with a wrong magic number or version, no backend's name, or an impossible
    /// length, and bytes that were cut short or padded.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        fn field<const N: usize>(bytes: &[u8], start: usize) -> [u8; N] {
            std::array::from_fn(|at| bytes[start + at])
        }
        let refuse = |why: String| Err(Error::Invalid(format!("not an IPC handle: {why}")));
        let Some(raw) = bytes.get(HEADER_LEN..) else {
            return refuse(format!("it has only {} bytes", bytes.len()));
        };
        let (magic, len) = (field::<8>(bytes, 0), usize::from_le_bytes(field(bytes, 8)));
        let handle = Self { backend: field(bytes, 16), len, raw: RawIpcHandle::new(raw) };
        if magic != MAGIC {
            return refuse(format!("it starts with {magic:02x?}, not {MAGIC:02x?}"));
        }
        let promised = usize::from_le_bytes(field(bytes, 32));
        if raw.len() != promised {
            return refuse(format!("{} bytes follow its header, not {promised}", raw.len()));
        }
        if handle.backend[0] == 0 || handle.backend_name().contains(char::is_control) {
            return refuse(format!("{:02x?} is no backend's name", handle.backend));
        }
        if len == 0 || isize::try_from(len).is_err() {
            return refuse(format!("no block has {len} bytes"));
        }
        Ok(handle)
    }

    fn backend_name(&self) -> String {
        String::from_utf8_lossy(&self.backend).trim_end_matches('\0').into()
    }
}

#[expect(clippy::len_without_is_empty, reason = "a block is never empty")]
impl Exported {
    /// The first byte's address.
    pub fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.handle.len
    }

    /// The handle to pass to [`Device::import`].
    pub fn handle(&self) -> IpcHandle {
        self.handle.clone()
    }
}

#[expect(clippy::len_without_is_empty, reason = "a block is never empty")]
impl Imported {
    /// The first byte's address, for the importing device.
    pub fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    /// The length that was exported. The driver has confirmed that all of it is there.
    pub fn len(&self) -> usize {
        self.len
    }
}

fn release(device: &Device, undo: impl FnOnce(&dyn Ipc) -> Result<()> + Send + 'static) {
    let device = device.clone();
    flights::free(move |_guard| {
        if let Err(error) = device.ipc().and_then(undo) {
            tracing::warn!(%error, "shared device memory could not be released");
        }
    });
}

impl Drop for Exported {
    fn drop(&mut self) {
        let (ptr, IpcHandle { len, raw, .. }) = (self.ptr, self.handle());
        // SAFETY: an export of ours, at its last use. Raw work on it vouched for its lifetime.
        release(&self.device, move |ipc| unsafe { ipc.free_exported(ptr, len, &raw) });
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        let (ptr, mapped) = (self.ptr, self.mapped);
        // SAFETY: an import of ours, at its last use. Raw work on it vouched for its lifetime.
        release(&self.device, move |ipc| unsafe { ipc.close_import(ptr, mapped) });
    }
}

impl fmt::Debug for IpcHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut f = f.debug_struct("IpcHandle");
        f.field("backend", &self.backend_name()).field("len", &self.len).finish_non_exhaustive()
    }
}

impl fmt::Debug for Exported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exported").field("ptr", &self.ptr).field("len", &self.len()).finish()
    }
}

impl fmt::Debug for Imported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Imported").field("ptr", &self.ptr).field("len", &self.len).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fuzz;

    #[test]
    fn a_mutated_handle_is_refused_or_reaches_no_more_than_its_block() {
        const LEN: usize = 5000;
        let device = Device::host();
        let exported = device.alloc_exported(LEN).unwrap();
        let sample = exported.handle().to_bytes();
        fuzz::bytes(&[sample], |bytes| {
            let Ok(mut handle) = IpcHandle::from_bytes(bytes) else { return false };
            assert_eq!(handle.to_bytes(), bytes);
            // The process id stays, so that no other process is looked at.
            let (pid, rest) =
                (&exported.handle.raw.as_bytes()[..4], handle.raw.as_bytes().get(4..));
            handle.raw = RawIpcHandle::new(&rest.map_or(Vec::new(), |rest| [pid, rest].concat()));
            device.import(&handle).inspect(|it| assert!((1..=LEN).contains(&it.len()))).is_ok()
        });
    }
}
