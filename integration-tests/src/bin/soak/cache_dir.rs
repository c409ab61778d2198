//! The cache's directory, which all workers share, and what the supervisor checks of it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use tiered_storage::{Cache, CacheBuilder, Device};

use crate::Result;

/// Less than the pages that the workers put, so that they evict each other's.
const DISK_BUDGET: u64 = 4 << 20;
/// The files of the documented format.
const FILES: [&str; 6] = ["settings.json", "pages", "index", "index-wal", "index-shm", "locks"];

fn path(run_dir: &Path) -> PathBuf {
    run_dir.join("cache")
}

pub(crate) fn builder(device: &Device, run_dir: &Path) -> CacheBuilder {
    Cache::builder(device, path(run_dir)).disk_budget(DISK_BUDGET)
}

/// The budget holds at every moment, so this may be called while workers run.
pub(crate) fn check_size(run_dir: &Path) -> Result {
    let files = fs::read_dir(path(run_dir).join("v1")).into_iter().flatten().flatten();
    let used: u64 = files.filter_map(|file| file.metadata().ok()).map(|it| it.len()).sum();
    if used > DISK_BUDGET {
        return Err(format!("the cache takes {used} bytes of a budget of {DISK_BUDGET}").into());
    }
    Ok(())
}

/// Reads every page that the workers have left, and removes the cache. Returns the number of pages.
/// A file that is no part of the format is debris.
pub(crate) fn verify_and_remove(run_dir: &Path) -> Result<u64> {
    let verified = builder(&Device::host(), run_dir).open()?.verify()?;
    if verified.damaged > 0 {
        return Err(format!("the cache has damaged pages: {verified:?}").into());
    }
    let files = path(run_dir).join("v1");
    let mut present = FILES.map(|name| files.join(name)).into_iter().filter(|file| file.exists());
    present.try_for_each(fs::remove_file)?;
    for dir in [files, path(run_dir)] {
        crate::debris::check_empty(&dir)?;
        fs::remove_dir(dir)?;
    }
    Ok(verified.pages)
}
