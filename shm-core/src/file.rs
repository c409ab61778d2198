//! The file behind a segment: making it, reserving its pages, and saying why that failed.

use std::{
    fs::File,
    io::ErrorKind,
    mem,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd},
        unix::fs::{OpenOptionsExt, PermissionsExt},
    },
};

use device_backend::{
    MemoryInfo,
    process::{ReserveFailure, reserve_pages},
};

use crate::{
    Error, Result,
    error::{check, failed},
    header::Header,
    name::DIR,
};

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
    let needed = header.file_len();
    let short = |place, free, total, remedy| Error::NoSpace {
        asked: header.len as u64,
        place,
        free,
        total,
        remedy,
    };
    // Check for room first. Trying without it would fill the memory for everyone else, or make the
    // kernel kill a process.
    if let Some(shortage) = mount(file, header, false) {
        return Err(shortage);
    }
    reserve_pages(file.as_fd(), 0, needed).map_err(|failure| match failure {
        ReserveFailure::Memory(MemoryInfo { free, total, .. }) => {
            short("the host's memory", free, total, "ask for less, or raise a container's limit")
        }
        ReserveFailure::FileSizeLimit(limit) => {
            short("the limit on a file's size", limit, limit, "raise `ulimit -f`")
        }
        ReserveFailure::System(error) => {
            // Another process has taken the room since. Free our part, so that the error's figures
            // leave it out.
            let _ = file.set_len(0);
            let is_full = error.kind() == ErrorKind::StorageFull;
            let shortage = is_full.then(|| mount(file, header, true)).flatten();
            shortage.unwrap_or_else(|| failed(format_args!("reserve {needed} bytes"))(error))
        }
    })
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

/// A path to an open file, with or without a name.
pub(crate) fn link_of(file: &File) -> String {
    format!("/proc/thread-self/fd/{}", file.as_raw_fd())
}
