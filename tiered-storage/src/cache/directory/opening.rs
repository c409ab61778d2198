//! Opens or creates a cache's files, applies the requested settings, and makes the files
//! consistent.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use device_backend::{ByteSize, process::expand_home};

use super::{Files, Locks, Settings, identity, open_private, stripes, watch};
use crate::{
    Error, Result, Store,
    cache::{
        deadline::Deadline,
        index::{Fault, Index, Outcome, is_later, repair, version},
    },
};

const FORMAT: u32 = 1;
const MOST_DISKS: usize = 64;

#[derive(Debug, Default)]
pub(in crate::cache) struct Wish {
    pub(in crate::cache) disk_budget: Option<u64>,
    pub(in crate::cache) stripes: Vec<PathBuf>,
    /// What the directory had while it was open, for when its settings have been lost.
    pub(in crate::cache) last: Option<Settings>,
}

pub(super) fn inner(path: &Path) -> PathBuf {
    path.join(format!("v{FORMAT}"))
}

pub(super) fn settings_file(path: &Path) -> PathBuf {
    inner(path).join("settings.json")
}

pub(super) fn locks(path: &Path) -> Result<Arc<Locks>> {
    Locks::open(&inner(path).join("locks")).map(Arc::new)
}

/// Makes the directories, and gives the path in full.
pub(super) fn make(path: &Path, wish: &Wish) -> Result<PathBuf> {
    if path.as_os_str().is_empty() {
        return Err(Error::Invalid("a cache's directory can't be an empty path".into()));
    }
    let path = expand_home(path)?;
    let formats = fs::read_dir(&path).into_iter().flatten().flatten().filter_map(|entry| {
        let version = entry.file_name().to_str()?.strip_prefix('v')?.parse().ok()?;
        entry.path().join("settings.json").exists().then_some(version)
    });
    if let Some(version) = formats.filter(|&it: &u32| it > FORMAT).max() {
        return Err(Error::CacheFormat { path, version });
    }
    if wish.disk_budget.is_none() && wish.last.is_none() && !settings_file(&path).exists() {
        return Err(no_budget(&path));
    }
    let made = make_private(&inner(&path))?;
    let status = fs::metadata(&made).map_err(|error| Error::io("inspect", &made, error))?;
    if status.uid() != rustix::process::geteuid().as_raw() {
        let (path, user) = (made.display(), status.uid());
        return Err(Error::Invalid(format!(
            "{path} belongs to user {user}, and only its owner can use a cache"
        )));
    }
    fs::canonicalize(&path).map_err(|error| Error::io("find", path, error))
}

pub(super) fn make_private(path: &Path) -> Result<PathBuf> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.and_then(|()| fs::canonicalize(path)).map_err(|error| Error::io("create", path, error))
}

fn no_budget(path: &Path) -> Error {
    let path = path.display();
    Error::Invalid(format!(
        "{path} holds no cache; check the path, or set `disk_budget` to create one"
    ))
}

/// If the index is still that of `damaged`, it and all pages go.
pub(super) fn open(
    path: &Path,
    locks: &Arc<Locks>,
    store: &Store,
    wish: &Wish,
    damaged: Option<&Files>,
    timeout: Duration,
) -> Result<Files> {
    let _opening = locks.opening(Deadline::after(timeout))?;
    let (settings, index) = (settle(path, locks, wish)?, inner(path).join("index"));
    let found = identity(&index)?;
    if found.is_some() && damaged.is_none_or(|it| it.of_index[0].1 != found) {
        match open_files(path, locks, &settings, store, timeout) {
            Err(Fault::Damaged(why)) => {
                tracing::warn!(path = %path.display(), why, "a cache's index is damaged");
            }
            outcome => return outcome.map_err(|it| it.into_error(path)),
        }
    }
    // The index goes first and comes last, so that whoever follows a crash does all of this again.
    let logs = ["index", "index-wal", "index-shm", "index-journal"].map(|it| inner(path).join(it));
    for file in logs.into_iter().chain(pages(path, &settings)) {
        match fs::remove_file(&file) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(Error::io("remove", file, error));
            }
            _ => {}
        }
    }
    // SQLite gives its other files this one's mode.
    open_private(&index).map_err(|error| Error::io("create", &index, error))?;
    let files =
        Index::create(&index).and_then(|()| open_files(path, locks, &settings, store, timeout));
    sync_directory(path).and_then(|()| sync_directory(&inner(path)))?;
    files.map_err(|it| it.into_error(path))
}

/// The directory's settings, changed as wished.
fn settle(path: &Path, locks: &Locks, wish: &Wish) -> Result<Settings> {
    let file = settings_file(path);
    let found = Settings::read(&file).map_err(|error| Error::io("read", &file, error))?;
    if found.is_none() && wish.last.is_none() && !locks.is_alone()? {
        let file = file.display();
        return Err(Error::Invalid(format!(
            "{file} is lost or damaged while the cache is in use; close it everywhere first"
        )));
    }
    let first = wish.disk_budget.map(|disk_budget| Settings { disk_budget, stripes: Vec::new() });
    let mut settings = found.clone().or(wish.last.clone()).or(first).ok_or(no_budget(path))?;
    if let Some(budget) = wish.disk_budget {
        if budget < settings.disk_budget && !locks.is_alone()? {
            return Err(Error::Invalid(format!(
                "{} is in use with a disk budget of {}, which can be lowered to {} only once no \
                 one has it open; or leave `disk_budget` out",
                path.display(),
                ByteSize(settings.disk_budget),
                ByteSize(budget)
            )));
        }
        settings.disk_budget = budget;
    }
    for stripe in &wish.stripes {
        let stripe = make_private(&expand_home(stripe)?)?;
        if stripe != path && settings.stripes.iter().all(|it| it.parent() != Some(&stripe)) {
            settings.stripes.push(stripes::name(&stripe, path)?);
        }
    }
    if settings.stripes.len() >= MOST_DISKS {
        return Err(Error::Invalid(format!("a cache has at most {MOST_DISKS} directories")));
    }
    settings.stripes.iter().try_for_each(|stripe| stripes::claim(stripe, path))?;
    if found.as_ref() != Some(&settings) {
        settings.write(&file).map_err(|error| Error::io("write", &file, error))?;
        sync_directory(&inner(path))?;
    }
    Ok(settings)
}

fn pages(path: &Path, settings: &Settings) -> impl Iterator<Item = PathBuf> {
    [inner(path).join("pages")].into_iter().chain(settings.stripes.iter().cloned())
}

fn open_files(
    path: &Path,
    locks: &Arc<Locks>,
    settings: &Settings,
    store: &Store,
    timeout: Duration,
) -> Outcome<Files> {
    let mut disks = Vec::new();
    for file in pages(path, settings) {
        let (is_new, parent) = (identity(&file)?.is_none(), file.parent().unwrap_or(path));
        is_new.then(|| make_private(parent)).transpose()?;
        let opened = open_private(&file).map_err(|error| Error::io("open", &file, error))?;
        is_new.then(|| sync_directory(parent)).transpose()?;
        disks.push(store.runtime().disk.placed(opened, &file));
    }
    let of_index = ["index", "index-wal", "index-shm"].map(|it| inner(path).join(it));
    let index = Index::open(&of_index[0], settings.shares(), timeout)?;
    // SQLite drops a log's end from its first damaged frame on, which brings replaced pages back.
    if is_later(locks.last_flush()?, index.read(version)?) {
        return Err(Fault::damaged("it has lost changes that were flushed"));
    }
    repair::fit(&index, &disks)?;
    let file = settings_file(path);
    Ok(Files {
        settings: settings.clone(),
        index,
        disks,
        locks: locks.clone(),
        of_index: watch(of_index)?,
        of_pages: watch(pages(path, settings))?,
        _settings: File::open(&file).map_err(|error| Error::io("open", &file, error))?,
        of_settings: watch([file])?,
    })
}

fn sync_directory(path: &Path) -> Result<()> {
    File::open(path).and_then(|it| it.sync_all()).map_err(|error| Error::io("sync", path, error))
}
