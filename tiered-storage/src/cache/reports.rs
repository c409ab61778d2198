//! What a cache says of itself.

use std::path::PathBuf;

/// What this process has done with a cache since it opened it, in all namespaces.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStats {
    /// Pages that were loaded from host memory.
    pub host_hits: u64,
    /// Pages that were loaded from disk.
    pub disk_hits: u64,
    /// Pages that a load asked for and didn't get, damaged ones included.
    pub misses: u64,
    /// Pages that were found damaged, or couldn't be read.
    pub damaged: u64,
    /// Pages that were evicted from disk to make room.
    pub evicted: u64,
    /// Pages that were put and never got to disk: the write failed, or every page there was held or
    /// more useful.
    pub dropped: u64,
    /// The bytes of host memory that pages take now.
    pub host_used: u64,
    /// The most that they have taken.
    pub host_peak: u64,
    /// The plain bytes of the pages that were written to disk.
    pub written: u64,
    /// The bytes that those were stored in, which coding makes fewer.
    pub written_stored: u64,
}

/// What a cache's directory holds.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Contents {
    /// The most bytes that its files take.
    pub disk_budget: u64,
    /// The bytes that they take now. Files keep the room of pages that have gone.
    pub disk_used: u64,
    /// Its own directory, and then those that it stripes over.
    pub directories: Vec<PathBuf>,
    /// The namespaces that have pages, sorted by name.
    pub namespaces: Vec<NamespaceContents>,
}

/// The pages that one namespace has on disk.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct NamespaceContents {
    /// The namespace.
    pub name: String,
    /// How many there are.
    pub pages: u64,
    /// Their plain bytes.
    pub bytes: u64,
    /// The bytes that they are stored in.
    pub stored_bytes: u64,
}

/// What [`Cache::verify`](super::Cache::verify) has found.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verified {
    /// The pages that were read.
    pub pages: u64,
    /// Those of them that were damaged, and have been dropped.
    pub damaged: u64,
}

/// A page, as [`Cache::get`](super::Cache::get) gives it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// What was put.
    pub bytes: Vec<u8>,
    /// The [label](super::Cache::labelled) that it was put with.
    pub label: Vec<u8>,
}
