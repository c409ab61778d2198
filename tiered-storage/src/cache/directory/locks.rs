//! What processes tell each other through locks on a file, which the kernel ends with them. The file's
//! only content is the index's version at the last flush.
//!
//! | Byte | Is locked |
//! |---|---|
//! | 0 | by each process that has the cache open |
//! | 1 | by the one that is opening or making the files |
//! | 2 | by one that is choosing pages to evict, until it has committed |
//! | 2⁶⁰ + an owner's number | by that owner of claims |
//! | 2⁶¹ + 61 bits of a hash | by each process that holds the page |

use std::{
    collections::{HashMap, hash_map::Entry},
    io,
    os::fd::{AsFd, AsRawFd},
    path::{Path, PathBuf},
    sync::Mutex,
};

use device_backend::process::Unshared;

use super::{Identity, identity, open_private};
use crate::{
    Error, Result,
    cache::{
        deadline::Deadline,
        key::{self, Hash},
    },
    lock,
};

const OPEN: i64 = 0;
const OPENING: i64 = 1;
const EVICTING: i64 = 2;
const OWNERS: i64 = 1 << 60;
const PAGES: i64 = 1 << 61;

pub(in crate::cache) struct Locks {
    taking: Unshared,
    /// A second open file for queries. It takes no locks, so it sees our own as well as those of
    /// others.
    asking: Unshared,
    path: PathBuf,
    identity: Identity,
    pub(in crate::cache) owner: i64,
    /// How many of our holds each locked page has.
    holds: Mutex<HashMap<i64, usize>>,
}

/// Unlocks its byte when dropped.
pub(in crate::cache) struct Locked<'a>(&'a Locks, i64);

impl Locks {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let failed = |error| Error::io("lock", path, error);
        let open = || Unshared::open(|| open_private(path).map(Into::into)).map_err(failed);
        let (owner, holds) = ((key::random() >> 4).cast_signed(), Mutex::default());
        let (taking, asking) = (open()?, open()?);
        let status = rustix::fs::fstat(&taking).map_err(|error| failed(error.into()))?;
        let identity = (status.st_dev, status.st_ino);
        let this = Self { taking, asking, path: path.into(), identity, owner, holds };
        this.set(libc::F_RDLCK, OWNERS + owner)?;
        Ok(this)
    }

    /// Whether other processes would find this file.
    pub(super) fn is_current(&self) -> bool {
        identity(&self.path).is_ok_and(|it| it == Some(self.identity))
    }

    /// It is 0 if none has been noted.
    pub(super) fn last_flush(&self) -> Result<u64> {
        let mut bytes = [0; 8];
        let read = rustix::io::pread(&self.asking, &mut bytes, 0);
        read.map_err(|error| Error::io("read", &self.path, error.into()))?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// It isn't synced: an older version only leaves a damaged log unnoticed after a power cut.
    pub(super) fn note_flush(&self, version: u64) -> Result<()> {
        let written = rustix::io::pwrite(&self.asking, &version.to_le_bytes(), 0);
        written.map(drop).map_err(|error| Error::io("write", &self.path, error.into()))
    }

    /// One of our threads at a time may ask for this.
    pub(super) fn opening(&self, deadline: Deadline) -> Result<Locked<'_>> {
        while !self.set(libc::F_WRLCK, OPENING)? {
            deadline.pause("another process to finish opening it")?;
        }
        let locked = Locked(self, OPENING);
        self.set(libc::F_RDLCK, OPEN)?;
        Ok(locked)
    }

    pub(super) fn is_alone(&self) -> Result<bool> {
        Ok(!self.is_locked(&self.taking, OPEN)?)
    }

    pub(in crate::cache) fn is_alive(&self, owner: i64) -> Result<bool> {
        self.is_locked(&self.asking, OWNERS + (owner & (OWNERS - 1)))
    }

    /// Take it before asking whether pages are held, and keep it until their eviction is committed.
    pub(in crate::cache) fn evicting(&self) -> Result<Locked<'_>> {
        self.set(libc::F_RDLCK, EVICTING).map(|_| Locked(self, EVICTING))
    }

    pub(in crate::cache) fn is_held(&self, hash: &Hash) -> Result<bool> {
        self.is_locked(&self.asking, byte_of(hash))
    }

    /// Each call needs its `release`, even if it fails. Pages that the index has after this stay.
    pub(in crate::cache) fn hold(&self, hashes: &[Hash], deadline: Deadline) -> Result<()> {
        let (mut holds, mut outcome) = (lock(&self.holds), Ok(()));
        for byte in hashes.iter().map(byte_of) {
            *holds.entry(byte).or_default() += 1;
            outcome = outcome.and_then(|()| self.set(libc::F_RDLCK, byte).map(drop));
        }
        drop(holds);
        outcome?;
        while self.is_locked(&self.asking, EVICTING)? {
            deadline.pause("an eviction to end")?;
        }
        Ok(())
    }

    pub(in crate::cache) fn release(&self, hashes: &[Hash]) {
        let mut holds = lock(&self.holds);
        for byte in hashes.iter().map(byte_of) {
            if let Entry::Occupied(mut count) = holds.entry(byte) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                    let _ = self.set(libc::F_UNLCK, byte);
                }
            }
        }
    }

    /// Says whether it succeeded.
    fn set(&self, kind: i32, byte: i64) -> Result<bool> {
        match call(&self.taking, libc::F_OFD_SETLK, kind, byte, 1) {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(Error::io("lock", &self.path, error)),
        }
    }

    /// Whether another open file than `file` has a lock on the byte.
    fn is_locked(&self, file: &Unshared, byte: i64) -> Result<bool> {
        let found = call(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte, 1);
        Ok(found.map_err(|error| Error::io("lock", &self.path, error))? != libc::F_UNLCK)
    }
}

impl Drop for Locks {
    /// Closing isn't enough: a child that is being spawned shares the file until its `exec`.
    fn drop(&mut self) {
        let _ =
            self.taking.fd().map(|_| call(&self.taking, libc::F_OFD_SETLK, libc::F_UNLCK, 0, 0));
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let _ = self.0.set(libc::F_UNLCK, self.1);
    }
}

fn byte_of(hash: &Hash) -> i64 {
    PAGES + (key::number_of(hash) >> 3).cast_signed()
}

#[expect(clippy::cast_possible_truncation, reason = "the kinds of lock are 0 to 2")]
fn call(file: &Unshared, command: i32, kind: i32, start: i64, len: i64) -> io::Result<i32> {
    let mut lock =
        libc::flock { l_type: kind as i16, l_whence: 0, l_start: start, l_len: len, l_pid: 0 };
    // SAFETY: `lock` is what these commands take.
    match unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock.l_type.into()),
    }
}
