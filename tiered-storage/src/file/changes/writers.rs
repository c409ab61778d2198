//! Asks the kernel whether a file is open for writing, which a shared mapping keeps it.

use std::{fs::File, io, os::fd::AsRawFd};

/// Linux's number, which `libc` lacks.
const F_SETSIG: libc::c_int = 10;

/// The kernel refuses a read lease on a file that has a writer. It answers only the file's owner,
/// and anyone else gets `false`.
pub(super) fn has_any(file: &File) -> bool {
    // SAFETY: the descriptor is open, and each of these commands takes an integer.
    let ask = |command, value: libc::c_int| match unsafe {
        libc::fcntl(file.as_raw_fd(), command, value)
    } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    };
    // A writer that comes while we hold the lease signals us. SIGIO would end the process, and
    // SIGURG is ignored by default.
    ask(F_SETSIG, libc::SIGURG)
        .and_then(|()| ask(libc::F_SETLEASE, libc::F_RDLCK))
        .and_then(|()| ask(libc::F_SETLEASE, libc::F_UNLCK))
        .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}
