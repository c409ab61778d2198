//! A small file system that only one test's processes see.

use std::{
    ffi::{CStr, CString, c_int},
    io,
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::Path,
    process::Command,
    ptr,
};

use super::{in_own_process, is_own_process, rerun_current_test, skip};

/// [`in_own_process`], where the new process sees an empty tmpfs of `size` bytes at `dir`.
///
/// Where mounting isn't allowed, the test is skipped and this returns `false`.
pub fn with_own_tmpfs(dir: &Path, size: usize, configure: impl FnOnce(&mut Command)) -> bool {
    if is_own_process() {
        return true;
    }
    let mut trial = rerun_current_test();
    mount_privately(trial.arg("--list"), dir, size);
    if let Err(error) = trial.output() {
        skip(format_args!("can't mount a tmpfs in a private namespace: {error}"));
        return false;
    }
    in_own_process(|test| {
        mount_privately(test, dir, size);
        configure(test);
    })
}

/// Before the program starts, because only a process with one thread can enter a user namespace.
fn mount_privately(command: &mut Command, dir: &Path, size: usize) {
    fn check(result: c_int) -> io::Result<()> {
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
    fn write(path: &CStr, text: &str) -> io::Result<()> {
        // SAFETY: both pointers are good for the calls. The descriptor closes at `exec`.
        let written = unsafe {
            let file = libc::open(path.as_ptr(), libc::O_WRONLY | libc::O_CLOEXEC);
            check(file)?;
            libc::write(file, text.as_ptr().cast(), text.len())
        };
        check(if written < 0 { -1 } else { 0 })
    }

    let target = CString::new(dir.as_os_str().as_bytes()).expect("it has no NUL");
    let options = CString::new(format!("size={size}")).expect("it has no NUL");
    // SAFETY: neither call has a precondition.
    let [user, group] = unsafe { [libc::getuid(), libc::getgid()] }.map(|n| format!("{n} {n} 1"));
    let enter = move || {
        let (tmpfs, private) = (c"tmpfs".as_ptr(), libc::MS_REC | libc::MS_PRIVATE);
        // SAFETY: every pointer is a C string, or null where that is allowed.
        unsafe {
            if libc::unshare(libc::CLONE_NEWNS) < 0 {
                check(libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS))?;
                write(c"/proc/self/setgroups", "deny")?;
                write(c"/proc/self/uid_map", &user)?;
                write(c"/proc/self/gid_map", &group)?;
            }
            check(libc::mount(ptr::null(), c"/".as_ptr(), ptr::null(), private, ptr::null()))?;
            check(libc::mount(tmpfs, target.as_ptr(), tmpfs, 0, options.as_ptr().cast()))
        }
    };
    // SAFETY: the closure makes system calls only: it takes no lock and allocates nothing.
    unsafe { command.pre_exec(enter) };
}
