//! A memory limit that only one test's process is under.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{in_own_process, is_own_process, skip};
use crate::process::limits::Cgroup;

/// A control group below this process's own, whose limits therefore go on holding.
struct Child(PathBuf);

impl Drop for Child {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

/// [`in_own_process`], where the kernel kills the new process if it takes more than `limit` bytes.
///
/// Where no control group can be made, the test is skipped and this returns `false`.
pub fn with_memory_limit(limit: usize) -> bool {
    if is_own_process() {
        return true;
    }
    match make_child(limit) {
        Ok((_child, members)) => in_own_process(|test| {
            // SAFETY: the closure makes one system call: it takes no lock and allocates nothing.
            unsafe { test.pre_exec(move || (&members).write_all(b"0")) };
        }),
        Err(error) => {
            skip(format_args!("can't make a cgroup with a memory limit: {error}"));
            false
        }
    }
}

fn make_child(limit: usize) -> io::Result<(Child, File)> {
    static MADE: AtomicUsize = AtomicUsize::new(0);
    let own = Cgroup::find(Path::new("/")).ok_or(io::ErrorKind::NotFound)?;
    let dir =
        own.dir.join(format!("memlane-{}-{}", std::process::id(), MADE.fetch_add(1, Relaxed)));
    let child = fs::create_dir(&dir).map(|()| Child(dir))?;
    let open = |name| File::options().write(true).open(child.0.join(name));
    let setting = if own.is_v1 { "memory.limit_in_bytes" } else { "memory.max" };
    open(setting)?.write_all(limit.to_string().as_bytes())?;
    let members = open("cgroup.procs")?;
    Ok((child, members))
}
