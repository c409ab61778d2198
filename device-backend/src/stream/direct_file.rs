//! A file that the device reads and writes without staging by the caller.

use std::{
    fmt, io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use crate::{
    Device, DevicePtr, Error, Result,
    contract::ability::{DIRECT_IO, DirectIo, RawFile},
    memory::reclaim,
};

/// A file that is read into and written from device memory: by cuFile on CUDA, and by plain
/// system calls on the host.
///
/// Its calls block, and no stream orders them. Pointers, lengths and offsets may have any
/// alignment, even if the file was opened with `O_DIRECT`, though multiples of 4 KiB are fastest.
/// A failure of the file system is an [`Error::Driver`] whose code is the `errno`.
pub struct DirectFile {
    device: Device,
    raw: RawFile,
    /// Taken only by `drop`.
    fd: Option<OwnedFd>,
}

impl Device {
    /// Prepares a file for reads and writes of this device's memory. It duplicates the descriptor.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] with the reason, if the backend can't do this or refuses the file.
    pub fn direct_file(&self, fd: BorrowedFd<'_>) -> Result<DirectFile> {
        let ability = self.direct_io()?;
        if status_flags(fd)? & libc::O_APPEND != 0 {
            let reason = "the file was opened for appending, so writes would ignore their offset";
            return Err(Error::Unsupported { ability: DIRECT_IO, reason: reason.into() });
        }
        let fd = fd.try_clone_to_owned().map_err(|error| Error::system("dup", &error))?;
        // SAFETY: `drop` closes the descriptor after the handle.
        let raw = unsafe { ability.open(fd.as_fd()) }?;
        Ok(DirectFile { device: self.clone(), raw, fd: Some(fd) })
    }

    pub(crate) fn direct_io(&self) -> Result<&dyn DirectIo> {
        self.backend().direct_io().ok_or_else(|| self.lacks(DIRECT_IO))
    }
}

impl DirectFile {
    /// Reads up to `len` bytes at `offset`, and says how many. Zero means the end of the file.
    ///
    /// # Safety
    ///
    /// The range must be memory of this file's device, which nothing else touches during the
    /// call. That includes queued work.
    pub unsafe fn read_raw(&self, dst: DevicePtr, len: usize, offset: u64) -> Result<usize> {
        check_range(len, offset)?;
        if len == 0 {
            return Ok(0);
        }
        // SAFETY: the handle is open, and the caller vouches for the range.
        unsafe { self.device.direct_io()?.read(self.raw, dst, len, offset) }
    }

    /// Writes up to `len` bytes at `offset`, and says how many.
    ///
    /// # Safety
    ///
    /// The range must be memory of this file's device, to which nothing writes during the call.
    /// That includes queued work.
    pub unsafe fn write_raw(&self, src: DevicePtr, len: usize, offset: u64) -> Result<usize> {
        check_range(len, offset)?;
        if len == 0 {
            return Ok(0);
        }
        // SAFETY: the handle is open, and the caller vouches for the range.
        unsafe { self.device.direct_io()?.write(self.raw, src, len, offset) }
    }
}

fn check_range(len: usize, offset: u64) -> Result<()> {
    match offset.checked_add(len as u64).map(i64::try_from) {
        Some(Ok(_)) => Ok(()),
        _ => Err(Error::Invalid(format!("{len} bytes at offset {offset} don't fit in any file"))),
    }
}

/// The `O_` flags that the file is open with.
pub(crate) fn status_flags(fd: BorrowedFd<'_>) -> Result<i32> {
    // SAFETY: the descriptor is open, and this only reads its flags.
    match unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_GETFL) } {
        -1 => Err(Error::system("fcntl", &io::Error::last_os_error())),
        flags => Ok(flags),
    }
}

impl Drop for DirectFile {
    fn drop(&mut self) {
        let (device, raw, fd) = (self.device.clone(), self.raw, self.fd.take());
        reclaim::release(move || {
            if let Ok(ability) = device.direct_io() {
                // SAFETY: the handle is open, and this was its owner.
                unsafe { ability.close(raw) };
            }
            drop(fd);
        });
    }
}

impl fmt::Debug for DirectFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DirectFile").field("device", &self.device).finish_non_exhaustive()
    }
}
