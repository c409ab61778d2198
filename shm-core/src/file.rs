//! The file behind a segment: making it, reserving its pages, and saying why that failed.

use std::{
    fs::File,
    io::{self, ErrorKind},
    mem,
    ops::Range,
    os::{
        fd::{AsRawFd, FromRawFd},
        unix::fs::{OpenOptionsExt, PermissionsExt},
    },
};

use device_backend::{MemoryInfo, process::Commitment};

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
    let (needed, limit) = (header.file_len(), device_backend::process::file_size_limit());
    let short = |place, free, total, remedy| Error::NoSpace {
        asked: header.len as u64,
        place,
        free,
        total,
        remedy,
    };
    let no_memory = |MemoryInfo { free, total, .. }| {
        short("the host's memory", free, total, "ask for less, or raise a container's limit")
    };
    // Check for room first. Trying without it would fill the memory for everyone else, or make the
    // kernel kill a process.
    if let Some(shortage) = mount(file, header, false) {
        return Err(shortage);
    }
    let commitment = Commitment::new(needed);
    while let Some(step) = commitment.next_step().map_err(no_memory)? {
        if limit < needed as u64 {
            return Err(short("the limit on a file's size", limit, limit, "raise `ulimit -f`"));
        }
        if let Err(error) = allocate(file, step) {
            // Another process has taken the room since. Free our part, so that the error's figures
            // leave it out.
            let _ = file.set_len(0);
            let is_full = error.kind() == ErrorKind::StorageFull;
            let shortage = is_full.then(|| mount(file, header, true)).flatten();
            return Err(
                shortage.unwrap_or_else(|| failed(format_args!("reserve {needed} bytes"))(error))
            );
        }
    }
    Ok(())
}

fn allocate(file: &File, bytes: Range<usize>) -> io::Result<()> {
    let [at, by] = [bytes.start, bytes.len()].map(|bytes| (bytes as u64).cast_signed());
    loop {
        // SAFETY: the call takes no pointer.
        match check(unsafe { libc::fallocate(file.as_raw_fd(), 0, at, by) }) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            result => return result.map(drop),
        }
    }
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
