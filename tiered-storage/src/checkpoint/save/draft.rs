//! A file that takes its name only when it is whole.
//!
//! Where it can, a draft has no name, so a crash leaves nothing. It needs a temporary one for the
//! moment of replacing an older file, and throughout where there is no `O_TMPFILE`. Its writer then
//! holds a lock on it, so the next save into the directory can tell that one's writer has died.

use std::{
    ffi::CString,
    fs::{self, File, TryLockError},
    io::{self, ErrorKind},
    os::{
        fd::AsRawFd,
        unix::{
            ffi::OsStrExt,
            fs::{MetadataExt, OpenOptionsExt},
        },
    },
    path::{Path, PathBuf},
    process,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

const NAME_PREFIX: &str = ".memlane-save-";

pub(super) struct Draft {
    file: File,
    dir: PathBuf,
    path: PathBuf,
    temporary: Option<PathBuf>,
}

impl Draft {
    /// Returns the draft, and a descriptor to write it through. `path` must be absolute.
    pub(super) fn create(path: &Path) -> io::Result<(Self, File)> {
        let (path, old) = (path.to_owned(), fs::metadata(path).ok());
        let names_a_file =
            path.file_name().is_some() && !path.as_os_str().as_bytes().ends_with(b"/");
        let dir = match (path.parent(), &old) {
            (_, Some(old)) if !old.is_file() => {
                return Err(io::Error::other("it isn't a regular file"));
            }
            (Some(dir), _) if names_a_file => dir.to_owned(),
            _ => return Err(ErrorKind::IsADirectory.into()),
        };
        remove_orphans(&dir);

        let nameless =
            File::options().read(true).write(true).custom_flags(libc::O_TMPFILE).open(&dir);
        let (file, temporary) = match nameless {
            // Only its link in `/proc` can give it a name.
            Ok(file) if link_of(&file).exists() => {
                // Without locks, nobody can take it for an orphan either.
                let _ = file.lock();
                (file, None)
            }
            _ => with_fresh_name(&dir, create_locked).map(|(file, name)| (file, Some(name)))?,
        };
        let this = Self { file, dir, path, temporary };
        // Opened anew: the kernel keeps a dead process's I/O ring for a moment, with the files in
        // it, and the lock must not last that long.
        let again = this.temporary.clone().unwrap_or_else(|| link_of(&this.file));
        let for_writing = File::options().write(true).open(again);
        let for_writing = for_writing.or_else(|_| this.file.try_clone())?;
        if let Some(old) = old {
            // Some file systems have no modes to keep.
            let _ = this.file.set_permissions(old.permissions());
        }
        Ok((this, for_writing))
    }

    /// The contents must be on disk already.
    pub(super) fn publish(mut self) -> io::Result<()> {
        if self.temporary.is_none() {
            match link(&self.file, &self.path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    self.temporary =
                        Some(with_fresh_name(&self.dir, |name| link(&self.file, name))?.1);
                }
                linked => linked?,
            }
        }
        if let Some(temporary) = &self.temporary {
            fs::rename(temporary, &self.path)?;
            self.temporary = None;
        }
        match File::open(&self.dir).and_then(|dir| dir.sync_all()) {
            // The directory may be one that can't be read, or whose file system never syncs one.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::PermissionDenied | ErrorKind::InvalidInput
                ) =>
            {
                Ok(())
            }
            synced => synced,
        }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(temporary) = &self.temporary {
            let _ = fs::remove_file(temporary);
        }
    }
}

fn with_fresh_name<T>(
    dir: &Path,
    take: impl Fn(&Path) -> io::Result<T>,
) -> io::Result<(T, PathBuf)> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    loop {
        let name =
            dir.join(format!("{NAME_PREFIX}{}-{}", process::id(), NEXT.fetch_add(1, Relaxed)));
        match take(&name) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            taken => return taken.map(|taken| (taken, name)),
        }
    }
}

fn create_locked(name: &Path) -> io::Result<File> {
    let file = File::options().read(true).write(true).create_new(true).open(name)?;
    // Until it is locked, another save may take it for an orphan.
    if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) || file.metadata()?.nlink() == 0 {
        return Err(ErrorKind::AlreadyExists.into());
    }
    Ok(file)
}

fn remove_orphans(dir: &Path) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        if entry.file_name().as_bytes().starts_with(NAME_PREFIX.as_bytes())
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = File::options().read(true).custom_flags(flags).open(entry.path())
            && file.try_lock_shared().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

fn link_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn link(file: &File, name: &Path) -> io::Result<()> {
    let [from, to] = [&link_of(file), name].map(|path| CString::new(path.as_os_str().as_bytes()));
    let (from, to, here) = (from?, to?, libc::AT_FDCWD);
    // SAFETY: both paths are C strings.
    match unsafe { libc::linkat(here, from.as_ptr(), here, to.as_ptr(), libc::AT_SYMLINK_FOLLOW) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
