//! The host's exported memory: a sealed memfd, which an importer opens through `/proc`.

use std::{
    ffi::CString,
    fs::{self, File},
    hash::{BuildHasher, RandomState},
    io,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, IntoRawFd, RawFd},
        unix::fs::OpenOptionsExt,
    },
    process, ptr,
};

use super::Host;
use crate::{
    DevicePtr, Error, Result,
    backend::{Ipc, RawIpcHandle},
    contract::ability::IPC,
    memory::mapping::Mapping,
    process::limits::{ReserveFailure, refused, reserve_pages},
};

/// Where a memfd is held. Process ids and descriptors are reused, so its name has a random token.
struct Place {
    pid: u32,
    fd: RawFd,
    token: u64,
}

impl Place {
    fn of(raw: &RawIpcHandle) -> Result<Self> {
        let bytes: [u8; 16] = raw.to_array()?;
        Ok(Self {
            pid: u32::from_le_bytes(std::array::from_fn(|at| bytes[at])),
            fd: RawFd::from_le_bytes(std::array::from_fn(|at| bytes[4 + at])),
            token: u64::from_le_bytes(std::array::from_fn(|at| bytes[8 + at])),
        })
    }

    fn handle(&self) -> RawIpcHandle {
        let mut bytes = [0; 16];
        bytes[..4].copy_from_slice(&self.pid.to_le_bytes());
        bytes[4..8].copy_from_slice(&self.fd.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.token.to_le_bytes());
        RawIpcHandle::new(&bytes)
    }

    fn open(&self) -> io::Result<File> {
        // `O_PATH` has no effect on whatever else the descriptor may have become.
        let theirs = format!("/proc/{}/fd/{}", self.pid, self.fd);
        let held = File::options().read(true).custom_flags(libc::O_PATH).open(theirs)?;
        let ours = format!("/proc/self/fd/{}", held.as_raw_fd());
        let other = || io::Error::other("its descriptor names another file");
        if fs::read_link(&ours)?.as_os_str() != &*format!("/memfd:{} (deleted)", name(self.token)) {
            return Err(other());
        }
        let file = File::options().read(true).write(true).open(ours)?;
        // SAFETY: the descriptor is open.
        let seals = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GET_SEALS) };
        if seals < 0 || seals & libc::F_SEAL_SHRINK == 0 { Err(other()) } else { Ok(file) }
    }
}

fn name(token: u64) -> String {
    format!("memlane-ipc-{token:016x}")
}

fn not_reserved(len: usize, failure: ReserveFailure) -> Error {
    match failure {
        ReserveFailure::Memory(memory) => {
            Error::OutOfMemory { kind: "host", asked: len as u64, free: Some(memory.free) }
        }
        ReserveFailure::FileSizeLimit(limit) => {
            let reason = format!("{len} bytes are more than `ulimit -f` allows: {limit}");
            Error::Unsupported { ability: IPC, reason }
        }
        ReserveFailure::System(error) => refused("fallocate", len, &error),
    }
}

fn create(token: u64, len: usize) -> Result<File> {
    let failed = |call| Err(refused(call, len, &io::Error::last_os_error()));
    let name = CString::new(name(token)).unwrap_or_default();
    // SAFETY: the name ends in a NUL, and the new descriptor has no other owner.
    unsafe {
        let fd = libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING);
        if fd < 0 {
            return failed("memfd_create");
        }
        let file = File::from_raw_fd(fd);
        reserve_pages(file.as_fd(), 0, len).map_err(|it| not_reserved(len, it))?;
        if libc::fcntl(fd, libc::F_ADD_SEALS, libc::F_SEAL_SHRINK | libc::F_SEAL_GROW) != 0 {
            return failed("fcntl");
        }
        Ok(file)
    }
}

fn map(file: &File, len: usize) -> Result<DevicePtr> {
    let (access, fd) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
    // SAFETY: the kernel picks the address, so nothing is replaced.
    match unsafe { libc::mmap(ptr::null_mut(), len, access, libc::MAP_SHARED, fd, 0) } {
        libc::MAP_FAILED => Err(refused("mmap", len, &io::Error::last_os_error())),
        base => Ok(DevicePtr::of_host(base.cast())),
    }
}

// SAFETY: each export and import is a mapping of its own, which keeps the file's pages. The file
// can't shrink, and an import's length is the file's.
unsafe impl Ipc for Host {
    fn alloc_exported(&self, len: usize) -> Result<(DevicePtr, RawIpcHandle)> {
        let token = RandomState::new().hash_one(process::id());
        let file = create(token, len)?;
        let ptr = map(&file, len)?;
        Ok((ptr, Place { pid: process::id(), fd: file.into_raw_fd(), token }.handle()))
    }

    unsafe fn free_exported(&self, ptr: DevicePtr, len: usize, raw: &RawIpcHandle) -> Result<()> {
        // SAFETY: the caller passes what `alloc_exported` gave, once.
        unsafe {
            drop(File::from_raw_fd(Place::of(raw)?.fd));
            self.close_import(ptr, len)
        }
    }

    fn import(&self, raw: &RawIpcHandle) -> Result<(DevicePtr, usize)> {
        let place = Place::of(raw)?;
        let file = place.open().map_err(|error| Error::Unsupported {
            ability: IPC,
            reason: format!("process {} has freed the block or is hidden: {error}", place.pid),
        })?;
        let len = file.metadata().map_err(|error| Error::system("fstat", &error))?.len();
        let len = usize::try_from(len).unwrap_or(usize::MAX);
        Ok((map(&file, len)?, len))
    }

    unsafe fn close_import(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        // SAFETY: the caller passes a whole mapping from `map`, once.
        drop(unsafe { Mapping::from_raw(ptr.as_ptr(), len) });
        Ok(())
    }
}
