//! Processes that don't outlive the one that started them.

use std::{
    io,
    os::unix::process::{CommandExt, parent_id},
    process::{self, Child, Command},
};

/// The child gets `signal` when the calling thread ends, however that ends.
pub fn spawn_tied(command: &mut Command, signal: libc::c_int) -> io::Result<Child> {
    let parent = process::id();
    // SAFETY: the closure allocates nothing, and makes two system calls that take no pointer.
    unsafe {
        command.pre_exec(move || {
            libc::prctl(libc::PR_SET_PDEATHSIG, signal);
            // A parent that has died already sends no signal.
            if parent_id() == parent { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
        });
    }
    command.spawn()
}
