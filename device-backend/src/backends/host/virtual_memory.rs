//! Virtual memory on the host. An unmapped page faults, as it does on a GPU.

use std::io;

use super::Host;
use crate::{
    DevicePtr, Error, Result,
    contract::ability::VirtualMemory,
    memory::{
        mapping::{HUGE_PAGE, Mapping},
        populate::commit,
    },
    process::limits::refused,
};

// SAFETY: a reservation is a mapping of its own, and its pieces are ordinary memory.
unsafe impl VirtualMemory for Host {
    fn page_size(&self) -> usize {
        HUGE_PAGE
    }

    fn joins_pieces(&self) -> bool {
        true
    }

    fn reserve(&self, len: usize) -> Result<DevicePtr> {
        match Mapping::inaccessible(len) {
            Ok(mapping) => Ok(DevicePtr::of_host(mapping.into_raw())),
            Err(Error::OutOfMemory { .. }) => Err(Error::out_of_addresses(len)),
            Err(other) => Err(other),
        }
    }

    unsafe fn unreserve(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        // SAFETY: the caller passes a whole reservation from `reserve`.
        drop(unsafe { Mapping::from_raw(ptr.as_ptr(), len) });
        Ok(())
    }

    unsafe fn map(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        let start = ptr.as_ptr().cast();
        // SAFETY: the range is reserved, and nothing uses it yet.
        unsafe {
            if libc::mprotect(start, len, libc::PROT_READ | libc::PROT_WRITE) != 0 {
                let error = io::Error::last_os_error();
                // A refused call may have changed a part of the range.
                let _ = self.unmap(ptr, len);
                return Err(refused("mprotect", len, &error));
            }
            // Only advice: without huge pages everything works, more slowly.
            libc::madvise(start, len, libc::MADV_HUGEPAGE);
            commit(ptr.as_ptr(), len).inspect_err(|_| _ = self.unmap(ptr, len))
        }
    }

    unsafe fn unmap(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        // A new mapping, since `mprotect` would keep the pages and the kernel's charge for them.
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: this replaces only a piece of ours, which nothing uses any more.
        match unsafe { libc::mmap(ptr.as_ptr().cast(), len, libc::PROT_NONE, flags, -1, 0) } {
            libc::MAP_FAILED => Err(Error::system("mmap", &io::Error::last_os_error())),
            _ => Ok(()),
        }
    }
}
