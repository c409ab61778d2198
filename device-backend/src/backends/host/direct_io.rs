//! Direct I/O on the host: `pread` and `pwrite`, and what `O_DIRECT` needs around them.
//!
//! A file that bypasses the page cache takes only whole blocks, from aligned memory. Anything else
//! goes through a buffer of ours, but for the writing of a part of a block, which goes through the
//! page cache: only the kernel can merge that with a neighbour's write, or end the file there.

use std::{
    fs::File,
    io,
    mem::ManuallyDrop,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd},
        unix::fs::{FileExt, MetadataExt},
    },
    ptr, slice,
};

use super::{Host, from_handle, into_handle};
use crate::{
    DevicePtr, Error, Result,
    contract::ability::{DIRECT_IO, DirectIo, RawFile},
    stream::direct_file::status_flags,
};

/// The most that goes through our buffer at once.
const BOUNCE: usize = 1 << 20;

struct HostFile {
    /// The caller's descriptor.
    file: ManuallyDrop<File>,
    /// What `file` needs everything to be a multiple of: 1 without `O_DIRECT`.
    block: usize,
    /// The same file without `O_DIRECT`, if it has that and can be written.
    cached: Option<File>,
}

impl HostFile {
    /// # Safety
    ///
    /// The handle must be open, and stay so for `'a`.
    unsafe fn of<'a>(file: RawFile) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*ptr::with_exposed_provenance(file.0) }
    }

    /// How far into its block `offset` lies, and the bytes of the whole blocks in `len`.
    fn divide(&self, offset: u64, len: usize) -> (usize, usize) {
        #[expect(clippy::cast_possible_truncation, reason = "less than a block")]
        let skip = (offset % self.block as u64) as usize;
        (skip, len - len % self.block)
    }

    fn aligned<'a>(&self, space: &'a mut Vec<u8>, len: usize) -> &'a mut [u8] {
        space.resize(space.len().max(len + self.block), 0);
        let start = space.as_ptr().addr().wrapping_neg() % self.block;
        &mut space[start..][..len]
    }

    fn read_some(&self, to: &mut [u8], offset: u64, space: &mut Vec<u8>) -> io::Result<usize> {
        let (skip, whole) = self.divide(offset, to.len());
        if skip == 0 && whole > 0 && to.as_ptr().addr().is_multiple_of(self.block) {
            return self.file.read_at(&mut to[..whole], offset);
        }
        let bounce =
            self.aligned(space, (skip + to.len()).next_multiple_of(self.block).min(BOUNCE));
        let read = self.file.read_at(bounce, offset - skip as u64)?;
        let len = read.saturating_sub(skip).min(to.len());
        to[..len].copy_from_slice(&bounce[skip..][..len]);
        Ok(len)
    }

    fn write_some(&self, from: &[u8], offset: u64, space: &mut Vec<u8>) -> io::Result<usize> {
        let (skip, whole) = self.divide(offset, from.len());
        if skip > 0 || whole == 0 {
            let part = &from[..from.len().min(self.block - skip)];
            return self.cached.as_ref().unwrap_or(&self.file).write_at(part, offset);
        }
        if from.as_ptr().addr().is_multiple_of(self.block) {
            return self.file.write_at(&from[..whole], offset);
        }
        let bounce = self.aligned(space, whole.min(BOUNCE));
        bounce.copy_from_slice(&from[..bounce.len()]);
        self.file.write_at(bounce, offset)
    }
}

/// Calls `step` with the bytes done so far, until `len` are done or it does none.
fn repeat(
    call: &'static str,
    len: usize,
    mut step: impl FnMut(usize, &mut Vec<u8>) -> io::Result<usize>,
) -> Result<usize> {
    let (mut done, mut space) = (0, Vec::new());
    while done < len {
        match step(done, &mut space) {
            Ok(0) => break,
            Ok(more) => done += more,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(Error::system(call, &error)),
        }
    }
    Ok(done)
}

// SAFETY: the system calls are synchronous, and their counts are passed on.
unsafe impl DirectIo for Host {
    unsafe fn open(&self, fd: BorrowedFd<'_>) -> Result<RawFile> {
        // SAFETY: the descriptor stays open until `close`, and is never closed here.
        let file = ManuallyDrop::new(unsafe { File::from_raw_fd(fd.as_raw_fd()) });
        let (flags, mut opened) = (status_flags(fd)?, HostFile { file, block: 1, cached: None });
        if flags & libc::O_DIRECT != 0 {
            // A file system's block is a multiple of what its `O_DIRECT` needs.
            let block = opened.file.metadata().map_or(0, |about| about.blksize());
            opened.block =
                usize::try_from(block).unwrap_or(0).clamp(4096, 65536).next_power_of_two();
            if flags & libc::O_ACCMODE != libc::O_RDONLY {
                // Not a duplicate, which would share the flag.
                let path = format!("/proc/thread-self/fd/{}", fd.as_raw_fd());
                let cached = File::options().write(true).open(&path).map_err(|error| {
                    let reason = format!("{path} can't be opened for unaligned writes: {error}");
                    Error::Unsupported { ability: DIRECT_IO, reason }
                });
                opened.cached = Some(cached?);
            }
        }
        Ok(RawFile(into_handle(opened)))
    }

    unsafe fn close(&self, file: RawFile) {
        // SAFETY: an open handle, at its last use.
        drop(unsafe { from_handle::<HostFile>(file.0) });
    }

    unsafe fn read(&self, file: RawFile, dst: DevicePtr, len: usize, offset: u64) -> Result<usize> {
        // SAFETY: an open handle, and host memory that is this call's alone.
        let (file, to) =
            unsafe { (HostFile::of(file), slice::from_raw_parts_mut(dst.as_ptr(), len)) };
        repeat("pread", len, |at, space| file.read_some(&mut to[at..], offset + at as u64, space))
    }

    unsafe fn write(
        &self,
        file: RawFile,
        src: DevicePtr,
        len: usize,
        offset: u64,
    ) -> Result<usize> {
        // SAFETY: an open handle, and host memory to which nothing writes during this call.
        let (file, from) =
            unsafe { (HostFile::of(file), slice::from_raw_parts(src.as_ptr(), len)) };
        repeat("pwrite", len, |at, space| file.write_some(&from[at..], offset + at as u64, space))
    }
}
