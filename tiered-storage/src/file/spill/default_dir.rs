//! A place to spill to, for a program that was given none.

use std::{
    env,
    ffi::CString,
    fs::File,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use crate::file::syscalls;

/// A directory on a real disk that this user can write to, or `None` if there is none.
///
/// It is the first of `$TMPDIR` or `/tmp`, `/var/tmp`, `$XDG_CACHE_HOME`, `~/.cache` and `~` that
/// is on a local disk with at least half as much room as any other. Failing that, it is one on a
/// network. Nothing is made there: a spill file has no name, and only its process can read it.
pub fn default_spill_dir() -> Option<PathBuf> {
    let home = env::home_dir();
    let cache =
        [env::var_os("XDG_CACHE_HOME").map(Into::into), home.as_ref().map(|it| it.join(".cache"))];
    let temporary = [env::temp_dir(), "/var/tmp".into()];
    best_of(temporary.into_iter().chain(cache.into_iter().flatten()).chain(home))
}

fn best_of(dirs: impl Iterator<Item = PathBuf>) -> Option<PathBuf> {
    let look = |dir: PathBuf| {
        let system = syscalls::file_system(&File::open(&dir).ok()?).ok()?;
        let is_usable = dir.is_absolute() && dir.is_dir() && !system.in_ram && is_writable(&dir);
        is_usable.then(|| (dir, system.is_local, system.free.unwrap_or(0)))
    };
    let usable: Vec<_> = dirs.filter_map(look).collect();
    let (is_local, most) = usable.iter().map(|it| (it.1, it.2)).max()?;
    usable.into_iter().find(|it| it.1 == is_local && it.2 >= most / 2).map(|it| it.0)
}

fn is_writable(dir: &Path) -> bool {
    CString::new(dir.as_os_str().as_bytes()).is_ok_and(|dir| {
        // SAFETY: the string ends in a zero, and outlives the call.
        unsafe { libc::access(dir.as_ptr(), libc::W_OK | libc::X_OK) == 0 }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_that_is_missing_or_in_ram_is_passed_over() {
        let binary = env::current_exe().unwrap();
        let on_disk = binary.parent().unwrap().to_owned();
        let unfit = [on_disk.join("missing"), binary, "/dev/shm".into(), ".".into()];
        assert_eq!(best_of(unfit.clone().into_iter()), None);
        let system = syscalls::file_system(&File::open(&on_disk).unwrap()).unwrap();
        let best = best_of(unfit.into_iter().chain([on_disk.clone()]));
        assert_eq!(best, (!system.in_ram).then_some(on_disk));
    }
}
