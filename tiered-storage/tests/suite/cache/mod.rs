//! The lasting cache.

mod calls;
mod damage;
mod eviction;
mod format;
mod processes;

use std::{
    fs,
    ops::Range,
    path::{Path, PathBuf},
};

use device_backend::testing::pattern;
use tempfile::TempDir;
use tiered_storage::{Cache, CacheBuilder, Device};

const KIB: usize = 1 << 10;

fn builder(dir: &Path, mib: u64) -> CacheBuilder {
    Cache::builder(&Device::host(), dir).disk_budget(mib << 20)
}

fn fresh(mib: u64) -> (TempDir, Cache) {
    let dir = tempfile::tempdir().unwrap();
    let cache = builder(dir.path(), mib).open().unwrap();
    (dir, cache)
}

fn key(number: u64) -> [u8; 8] {
    number.to_le_bytes()
}

fn keys(numbers: Range<u64>) -> Vec<[u8; 8]> {
    numbers.map(key).collect()
}

/// Puts the pattern of each number under its key, in one call, and flushes.
fn fill(cache: &Cache, numbers: Range<u64>, len: usize) {
    let pages = numbers.clone().map(|number| vec![pattern(len, number)]).collect();
    cache.put_host(&keys(numbers), pages).wait().unwrap();
    cache.flush().wait().unwrap();
}

/// Loads the pages, checks those that are there, and counts them.
fn count_right(cache: &Cache, numbers: Range<u64>, len: usize) -> usize {
    let pages = numbers.filter_map(|number| Some((number, cache.get(key(number)).unwrap()?)));
    pages.inspect(|(number, page)| assert!(page.bytes == pattern(len, *number), "{number}")).count()
}

fn files(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|it| it.path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn bytes_in(dir: &Path) -> u64 {
    files(dir).iter().filter_map(|it| fs::metadata(it).ok()).map(|it| it.len()).sum()
}

/// A directory with these files of the format in it.
fn directory_of<'a>(files: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("v1")).unwrap();
    for (name, bytes) in files {
        fs::write(dir.path().join("v1").join(name), bytes).unwrap();
    }
    dir
}
