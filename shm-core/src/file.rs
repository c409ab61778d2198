//! The file behind a segment: making it, reserving its pages, and saying why that failed.

use std::{
    fs::File,
    io::ErrorKind,
    mem,
    os::{
        fd::{AsRawFd, FromRawFd},
        unix::fs::{OpenOptionsExt, PermissionsExt},
    },
};

use device_backend::Device;

use crate::{
    Error, Result,
    error::{check, failed},
    header::Header,
    name::DIR,
};

/// How much is reserved in one call. A signal undoes the call that it interrupts.
const STEP: usize = 64 << 20;

pub(crate) fn nameless_file() -> Result<File> {
    let file =
        File::options().read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(DIR);
    // The umask may have taken bits that our own peers need.
    let private =
        |file: File| file.set_permissions(PermissionsExt::from_mode(0o600)).map(|()| file);
    file.and_then(private).map_err(failed(format_args!("create a file in {DIR}")))
}

pub(crate) fn memfd() -> Result<File> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the name is a C string.
    let fd = check(unsafe { libc::memfd_create(c"memlane".as_ptr(), flags) });
    // SAFETY: the descriptor is new, and has no other owner.
    fd.map(|fd| unsafe { File::from_raw_fd(fd) }).map_err(failed("create a memfd"))
}

pub(crate) fn reserve(file: &File, header: &Header) -> Result<()> {
    let (needed, mut done) = (header.file_len(), 0);
    // Asking anyway would fill the memory for everyone else, or have the kernel kill a process.
    if let Some(shortage) = shortage(file, header) {
        return Err(shortage);
    }
    while done < needed {
        let len = STEP.min(needed - done);
        let [at, by] = [done, len].map(|bytes| (bytes as u64).cast_signed());
        // SAFETY: the call takes no pointer.
        match check(unsafe { libc::fallocate(file.as_raw_fd(), 0, at, by) }) {
            Ok(_) => done += len,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => {
                // Another process has taken the room since. The figures are without our own part.
                let _ = file.set_len(0);
                let place = if error.kind() == ErrorKind::StorageFull {
                    mount(file, header, true)
                } else {
                    None
                };
                return Err(
                    place.unwrap_or_else(|| failed(format_args!("reserve {needed} bytes"))(error))
                );
            }
        }
    }
    Ok(())
}

/// The first thing that is too small for the segment.
fn shortage(file: &File, header: &Header) -> Option<Error> {
    let short = |place, free, total, remedy| {
        (free < header.file_len() as u64).then_some(Error::NoSpace {
            asked: header.len as u64,
            place,
            free,
            total,
            remedy,
        })
    };
    let limit = device_backend::file_size_limit();
    let memory = Device::host().memory_info().ok().filter(|memory| memory.total > 0);
    mount(file, header, false)
        .or_else(|| short("the host's memory", memory?.free, memory?.total, "ask for less"))
        .or_else(|| short("the limit on a file's size", limit, limit, "raise `ulimit -f`"))
}

/// The error for a mount that is too small, or that `was_full` whatever it has now.
fn mount(file: &File, header: &Header, was_full: bool) -> Option<Error> {
    // SAFETY: `statvfs` holds only integers, and is writable.
    let status = unsafe {
        let mut status: libc::statvfs = mem::zeroed();
        check(libc::fstatvfs(file.as_raw_fd(), &raw mut status)).ok().map(|_| status)?
    };
    let [free, total] =
        [status.f_bavail, status.f_blocks].map(|blocks| blocks.saturating_mul(status.f_frsize));
    let remedy = "enlarge it (Docker's --shm-size), or use an anonymous segment";
    (total > 0 && (was_full || free < header.file_len() as u64)).then_some(Error::NoSpace {
        asked: header.len as u64,
        place: DIR,
        free,
        total,
        remedy,
    })
}
