//! A cache's files: making them, opening them, and starting afresh when the index is damaged.
//! `docs/cache.md` describes the format.

mod locks;
mod opening;
mod settings;
mod stripes;

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

pub(super) use self::{
    locks::Locks,
    opening::Wish,
    settings::{LEAST_BUDGET, Settings, Shares},
};
use super::{
    deadline::Deadline,
    index::{self, Fault, Index, Outcome},
    record::{self, BLOCK, Extent},
};
use crate::{
    Error, Result, Store,
    copy::BufferCopy,
    file::{CHUNK, FileCopy, Memory, PlacedFile},
    lock,
    transfer::on_disk::memory_of,
};

pub(super) struct Directory {
    /// The one that the user named.
    pub(super) path: PathBuf,
    store: Store,
    timeout: Duration,
    files: Mutex<Arc<Files>>,
}

/// The files as they were at one moment. Another process may have put others in their place.
pub(super) struct Files {
    pub(super) settings: Settings,
    pub(super) index: Index,
    pub(super) disks: Vec<PlacedFile>,
    pub(super) locks: Arc<Locks>,
    /// The index itself comes first.
    of_index: Vec<Watched>,
    of_pages: Vec<Watched>,
    of_settings: Vec<Watched>,
    /// While a file is open, no other is given its identity.
    _settings: File,
}

type Identity = (u64, u64);
type Watched = (PathBuf, Option<Identity>);

impl Directory {
    pub(super) fn open(path: &Path, wish: &Wish, store: &Store, timeout: Duration) -> Result<Self> {
        let path = opening::make(path, wish)?;
        let locks = opening::locks(&path)?;
        let files = opening::open(&path, &locks, store, wish, None, timeout)?;
        Ok(Self { path, store: store.clone(), timeout, files: Arc::new(files).into() })
    }

    /// Runs `work` on the current files, and once more on new ones if it finds the index damaged.
    pub(super) fn with<T>(&self, mut work: impl FnMut(&Arc<Files>) -> Outcome<T>) -> Result<T> {
        let files = self.files(None)?;
        match work(&files) {
            Err(Fault::Damaged(why)) => {
                tracing::warn!(path = %self.path.display(), why, "a cache's index is damaged");
                work(&self.files(Some(&files))?).map_err(|it| it.into_error(&self.path))
            }
            outcome => outcome.map_err(|it| it.into_error(&self.path)),
        }
    }

    fn files(&self, damaged: Option<&Arc<Files>>) -> Result<Arc<Files>> {
        let deadline = Deadline::after(self.timeout);
        let mut files = lock(&self.files);
        let mut is_damaged = damaged.is_some_and(|it| Arc::ptr_eq(it, &files));
        // Processes with different logs would each have an index of their own.
        is_damaged |= has_changed(&files.of_index)?;
        if is_damaged
            || has_changed(&files.of_pages)?
            || has_changed(&files.of_settings)?
            || !files.locks.is_current()
        {
            let wish = Wish { last: Some(files.settings.clone()), ..Wish::default() };
            let path = opening::make(&self.path, &wish)?;
            let locks = match files.locks.is_current() {
                true => files.locks.clone(),
                false => opening::locks(&path)?,
            };
            let damaged = is_damaged.then_some(&**files);
            // Threads that have queued here behind a stopped process mustn't each wait it out.
            let mut opened =
                opening::open(&path, &locks, &self.store, &wish, damaged, deadline.left())?;
            opened.index.timeout = self.timeout;
            *files = Arc::new(opened);
        }
        Ok(files.clone())
    }

    /// The bytes of all its files.
    pub(super) fn used(&self, settings: &Settings) -> u64 {
        let inner = fs::read_dir(opening::inner(&self.path)).into_iter().flatten().flatten();
        let paths = inner.map(|it| it.path()).chain(settings.stripes.iter().cloned());
        paths.filter_map(|path| fs::metadata(path).ok()).map(|it| it.len()).sum()
    }
}

impl Files {
    /// Pairs each extent with its part of `memory`. With no checksums, they are for a write.
    pub(super) fn items(
        &self,
        extents: &[Extent],
        mut checksums: &[u32],
        memory: &BufferCopy,
    ) -> Option<Vec<(FileCopy, Memory)>> {
        let (mut items, mut at) = (Vec::new(), 0);
        for (extent, len) in extents.iter().zip(record::lens(extents, memory.stored_len)) {
            let own = checksums.split_off(..len.div_ceil(CHUNK)).unwrap_or_default();
            let place = self.disks.get(extent.disk())?.place(extent.first() * BLOCK, len, own);
            items.push((place, memory_of(&memory.part(at..at + len))));
            at += len;
        }
        Some(items)
    }

    /// Whether what was written to these files can be read from `other`.
    pub(super) fn has_the_pages_of(&self, other: &Self) -> bool {
        other.of_pages.starts_with(&self.of_pages)
    }

    /// Waits until the disks have all pages that have been written, and then all rows.
    pub(super) fn sync(&self) -> Outcome<()> {
        for disk in &self.disks {
            disk.file().sync_data().map_err(|error| Error::io("sync", disk.path(), error))?;
        }
        let version = self.index.sync()?;
        // In a transaction, so that no earlier version overwrites a later one.
        self.index.write(|_| match index::is_later(self.locks.last_flush()?, version) {
            true => Ok(()),
            false => Ok(self.locks.note_flush(version)?),
        })
    }
}

/// `None` if there is no such file.
fn identity(path: &Path) -> Result<Option<Identity>> {
    match fs::metadata(path) {
        Ok(status) => Ok(Some((status.dev(), status.ino()))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::io("inspect", path, error)),
    }
}

fn watch(paths: impl IntoIterator<Item = PathBuf>) -> Result<Vec<Watched>> {
    paths.into_iter().map(|path| identity(&path).map(|it| (path, it))).collect()
}

fn has_changed(watched: &[Watched]) -> Result<bool> {
    watched.iter().try_fold(false, |has, (path, it)| Ok(has || identity(path)? != *it))
}

/// Makes the file if it is missing, for its owner alone.
fn open_private(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false);
    options.mode(0o600).custom_flags(libc::O_NOFOLLOW).open(path)
}
