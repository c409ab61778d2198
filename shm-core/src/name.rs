//! Names in `/dev/shm`: giving one, finding one, and taking one away.

use std::{
    ffi::CString,
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    thread,
    time::{Duration, Instant},
};

use crate::{
    Error, Result,
    error::{check, failed},
    file::link_of,
    header::Header,
    holder::{self, Life, Locks},
};

/// Where the C library keeps POSIX shared memory.
pub(crate) const DIR: &str = "/dev/shm";
const PREFIX: &str = "memlane.";
const LONGEST: usize = 255 - PREFIX.len();

/// How long another process may take to remove a name, which is two system calls.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug, Clone)]
pub(crate) struct Name(String);

impl Name {
    pub(crate) fn new(name: &str) -> Result<Self> {
        let fault = match name.len() {
            0 => "a segment's name can't be empty".into(),
            len if len > LONGEST => {
                format!("a segment's name has at most {LONGEST} bytes, and this one has {len}")
            }
            _ if name.contains(['/', '\0']) => format!("the name {name:?} has a slash or a NUL"),
            _ => return Ok(Self(name.into())),
        };
        Err(Error::Invalid(fault))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    fn path(&self) -> String {
        format!("{DIR}/{PREFIX}{}", self.0)
    }

    /// Opens the segment that has the name now, if any, and checks its owner and its header.
    pub(crate) fn open(&self) -> Result<Option<(File, Header)>> {
        let path = self.path();
        let opened = fs::symlink_metadata(&path).and_then(|about| {
            // Looking first keeps us from opening a pipe or a device.
            if let Err(refusal) = self.check_owner(&about) {
                return Ok(Err(refusal));
            }
            let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
            let file = File::options().read(true).write(true).custom_flags(flags).open(&path)?;
            Ok(self.check_owner(&file.metadata()?).map(|()| file))
        });
        let file = match opened {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            other => other.map_err(failed(format_args!("open {path}")))??,
        };
        Header::read(&file, &path).map(|header| Some((file, header)))
    }

    fn check_owner(&self, about: &fs::Metadata) -> Result<()> {
        // SAFETY: the call has no precondition.
        let (owner, user) = (about.uid(), unsafe { libc::geteuid() });
        if owner != user {
            return Err(Error::NotOurs { name: self.0.clone(), owner, user });
        }
        if !about.is_file() {
            return Err(Error::Foreign {
                what: self.path(),
                reason: "it isn't a regular file".into(),
            });
        }
        Ok(())
    }

    /// Gives a nameless file the name, unless a live segment has it.
    pub(crate) fn give(&self, file: &File) -> Result<()> {
        let [from, to] =
            [link_of(file), self.path()].map(|path| CString::new(path).unwrap_or_default());
        loop {
            let here = libc::AT_FDCWD;
            // SAFETY: both paths are C strings.
            match check(unsafe {
                libc::linkat(here, from.as_ptr(), here, to.as_ptr(), libc::AT_SYMLINK_FOLLOW)
            }) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => self.vacate()?,
                linked => {
                    return linked
                        .map(drop)
                        .map_err(failed(format_args!("create {}", self.path())));
                }
            }
        }
    }

    /// Succeeds once the name has been seen free.
    pub(crate) fn vacate(&self) -> Result<()> {
        let settled = retry(PATIENCE, || {
            Ok(self.reclaim()?.map_or(Some(true), |life| match life {
                Life::Dead => Some(true),
                Life::Held => Some(false),
                Life::BeingReclaimed => None,
            }))
        });
        settled?
            .filter(|&is_free| is_free)
            .map(drop)
            .ok_or_else(|| Error::Exists { name: self.0.clone() })
    }

    /// Removes the name if its segment has no holder. Says what it found, if anything.
    fn reclaim(&self) -> Result<Option<Life>> {
        let Some((file, _)) = self.open()? else { return Ok(None) };
        let reclaim = || {
            let locks = Locks::new(&file)?;
            if locks.try_lock_all()? {
                return Ok(self.unlink(&file)?.then_some(Life::Dead));
            }
            // The conflicting lock may have been released since. The caller should then try again.
            holder::life(&file)
                .map(|life| Some(if life == Life::Held { life } else { Life::BeingReclaimed }))
        };
        reclaim().map_err(failed(format_args!("reclaim {}", self.path())))
    }

    /// Removes the name of a segment that `locks` hold, if it still has it.
    pub(crate) fn remove(&self, file: &File, locks: &Locks) -> Result<()> {
        let fail = |error| failed(format_args!("remove {}", self.path()))(error);
        let removed = retry(PATIENCE, || locks.with_name(|| self.unlink(file)).map_err(fail))?;
        removed.map(drop).ok_or_else(|| fail(io::Error::other("a stopped process is removing it")))
    }

    pub(crate) fn is_of(&self, file: &File) -> io::Result<bool> {
        let ours = file.metadata()?;
        match fs::symlink_metadata(self.path()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            named => named.map(|named| (named.dev(), named.ino()) == (ours.dev(), ours.ino())),
        }
    }

    /// The caller has locked byte 0 of `file`, so the name can't pass to a newer segment between
    /// the look and the removal.
    fn unlink(&self, file: &File) -> io::Result<bool> {
        let is_ours = self.is_of(file)?;
        if is_ours { fs::remove_file(self.path()).map(|()| true) } else { Ok(false) }
    }
}

/// Removes the names of this user's segments whose holders are all dead, and returns them.
///
/// Files of other programs, users and versions are left alone.
pub fn sweep() -> Result<Vec<String>> {
    let entries = fs::read_dir(DIR).map_err(failed(format_args!("list {DIR}")))?;
    let names = entries
        .flatten()
        .filter_map(|entry| Name::new(entry.file_name().to_str()?.strip_prefix(PREFIX)?).ok());
    let mut removed = Vec::new();
    for name in names {
        match name.reclaim() {
            Ok(Some(Life::Dead)) => removed.push(name.0),
            Ok(_) | Err(Error::NotOurs { .. } | Error::Foreign { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(removed)
}

/// Calls `attempt` until it returns a value or `timeout` has passed. It sleeps longer as the wait
/// grows.
pub(crate) fn retry<T>(
    timeout: Duration,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        let (found, waited) = (attempt()?, start.elapsed());
        if found.is_some() || waited >= timeout {
            return Ok(found);
        }
        let nap = (waited / 16).clamp(Duration::from_micros(50), Duration::from_millis(10));
        thread::sleep(nap.min(timeout - waited));
    }
}
