//! A cache's files: making them, opening them, and starting afresh when the index is damaged.
//! `docs/cache.md` describes the format.

mod locks;
mod opening;
mod settings;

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
    index::{Fault, Index, Outcome},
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
    pub(super) locks: Locks,
    store: Store,
    timeout: Duration,
    files: Mutex<Arc<Files>>,
}

/// The files as they were at one moment. Another process may have put others in their place.
pub(super) struct Files {
    pub(super) settings: Settings,
    pub(super) index: Index,
    pub(super) disks: Vec<PlacedFile>,
    /// The index, the settings, and then the files of pages.
    identities: Vec<(PathBuf, Option<Identity>)>,
}

type Identity = (u64, u64);

impl Directory {
    pub(super) fn open(path: &Path, wish: &Wish, store: &Store, timeout: Duration) -> Result<Self> {
        let path = opening::make(path, wish)?;
        let locks = Locks::open(&opening::inner(&path).join("locks"))?;
        let files = opening::open(&path, &locks, store, wish, None, timeout)?;
        Ok(Self { path, locks, store: store.clone(), timeout, files: Arc::new(files).into() })
    }

    /// Runs `work` on today's files, and once more on new ones if it finds the index damaged.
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
        let damaged = damaged.filter(|it| Arc::ptr_eq(it, &files));
        if damaged.is_some() || files.identities.iter().any(|(path, it)| identity(path) != *it) {
            let wish = Wish { last: Some(files.settings.clone()), ..Wish::default() };
            let (path, damaged) = (opening::make(&self.path, &wish)?, damaged.map(|it| &**it));
            let (locks, left) = (&self.locks, deadline.left());
            // Threads that have queued here behind a stopped process mustn't each wait it out.
            let mut opened = opening::open(&path, locks, &self.store, &wish, damaged, left)?;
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
        self.identities[2..].iter().zip(&other.identities[2..]).all(|(ours, theirs)| ours == theirs)
    }

    /// Waits until the disks have all pages that have been written, and then all rows.
    pub(super) fn sync(&self) -> Outcome<()> {
        for disk in &self.disks {
            disk.file().sync_data().map_err(|error| Error::io("sync", disk.path(), error))?;
        }
        self.index.sync()
    }
}

fn identity(path: &Path) -> Option<Identity> {
    fs::metadata(path).ok().map(|it| (it.dev(), it.ino()))
}

/// Makes the file if it is missing, for its owner alone.
fn open_private(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false);
    options.mode(0o600).custom_flags(libc::O_NOFOLLOW).open(path)
}
