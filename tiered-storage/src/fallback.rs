//! The record of each slower path that a store had to take.

use std::{fmt, sync::Mutex};

use crate::lock;

/// Which fast path was not available.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FallbackKind {
    /// io_uring was refused, so threads do the I/O.
    Threads,
    /// Direct I/O was refused, so data passes through the page cache.
    BufferedIo,
    /// The file system can't reserve space, so a full disk shows only when a write fails.
    NoPreallocation,
    /// The file system lacks `O_TMPFILE`, so the spill file had a name for a moment.
    NamedSpillFile,
    /// The spill directory is in RAM, so spilling frees no memory.
    SpillInRam,
    /// The device can't read or write a file itself, so the data passes through the ring.
    Ring,
    /// The device has no kernel for small copies, so each is queued on its own.
    CopyLoop,
    /// The caller's eviction policy panicked, so the default one ranks in its place.
    DefaultPolicy,
    /// inotify was refused, so a rename or a `chmod` of an open checkpoint counts as a write to it.
    Unwatched,
}

/// A slower path that is in use, and why.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fallback {
    kind: FallbackKind,
    reason: String,
}

impl Fallback {
    /// Which fast path was not available.
    pub fn kind(&self) -> FallbackKind {
        self.kind
    }

    /// What the system answered, the first time.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl fmt::Display for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            FallbackKind::Threads => "using threads instead of io_uring",
            FallbackKind::BufferedIo => "using buffered instead of direct I/O",
            FallbackKind::NoPreallocation => "spilling without reserving disk space",
            FallbackKind::NamedSpillFile => "spilling to a file that briefly had a name",
            FallbackKind::SpillInRam => "spilling frees no memory",
            FallbackKind::Ring => "moving between file and device through the host",
            FallbackKind::CopyLoop => "copying small buffers one by one",
            FallbackKind::DefaultPolicy => "evicting by the default policy",
            FallbackKind::Unwatched => "taking any change of a file's status for a write",
        };
        write!(f, "{what}: {}", self.reason)
    }
}

/// The fallbacks taken so far, one of each kind: a model's many shards all fail alike.
#[derive(Debug, Default)]
pub(crate) struct Fallbacks {
    taken: Mutex<Vec<Fallback>>,
    quiet: bool,
}

impl Fallbacks {
    /// A record that doesn't log, for a probe whose caller reports the findings.
    pub(crate) fn quiet() -> Self {
        Self { quiet: true, ..Self::default() }
    }

    pub(crate) fn note(&self, kind: FallbackKind, reason: String) {
        let mut taken = lock(&self.taken);
        if taken.iter().any(|fallback| fallback.kind == kind) {
            return;
        }
        let fallback = Fallback { kind, reason };
        taken.push(fallback.clone());
        drop(taken);
        if !self.quiet {
            tracing::warn!("{fallback}");
        }
    }

    pub(crate) fn list(&self) -> Vec<Fallback> {
        lock(&self.taken).clone()
    }
}
