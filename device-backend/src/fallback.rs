//! The record of each slower path that a store or a rank had to take.

use std::{fmt, iter, sync::OnceLock};

use crate::process::contain;

/// Which fast path was not available. A store reports the kinds up to [`Unwatched`](Self::Unwatched),
/// and a group those from [`Staging`](Self::Staging) on.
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
    /// The device can't read or write a file itself, so the data passes through the store's ring of
    /// pinned staging memory.
    Ring,
    /// Only a part of the staging ring could be pinned, so fewer reads and writes are in flight at
    /// once.
    SmallRing,
    /// The device has no kernel for small copies, so each is queued on its own.
    CopyLoop,
    /// The device has no working kernels for the lossless code, so buffers are stored uncompressed.
    Uncoded,
    /// The caller's eviction policy panicked, so the default one ranks in its place.
    DefaultPolicy,
    /// A row cache's table isn't held on the host, or no kernel can fetch from it, so each call waits
    /// for its indices and can't be captured.
    RowsOnCpu,
    /// inotify was refused, so a rename or a `chmod` of an open checkpoint counts as a write to it.
    Unwatched,
    /// A rank doesn't read its peers' private memory directly, so large collectives on ordinary slices
    /// are copied through shared staging memory.
    Staging,
    /// There was no staging memory for more threads, so large collectives use fewer threads.
    FewerThreads,
    /// Device IPC doesn't work for channels, so large messages between devices go through host memory.
    MessagesThroughHost,
    /// Device IPC doesn't work on some rank, so collectives on device memory go through shared host
    /// memory.
    CollectivesThroughHost,
    /// Reductions of device memory run on the CPU.
    CpuReductions,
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

    /// Why the fast path was not available, the first time that this kind of fallback was taken.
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
            FallbackKind::SmallRing => "less file I/O is in flight",
            FallbackKind::CopyLoop => "copying small buffers one by one",
            FallbackKind::Uncoded => "keeping copies plain",
            FallbackKind::DefaultPolicy => "evicting by the default policy",
            FallbackKind::RowsOnCpu => "looking rows up on the CPU",
            FallbackKind::Unwatched => "taking any change of a file's status for a write",
            FallbackKind::Staging => "staging instead of reading the peers' memory",
            FallbackKind::FewerThreads => "collectives use fewer threads",
            FallbackKind::MessagesThroughHost => "channels go through the host",
            FallbackKind::CollectivesThroughHost => "collectives go through the host",
            FallbackKind::CpuReductions => "reducing device memory on the CPU",
        };
        write!(f, "{what}: {}", self.reason)
    }
}

/// The fallbacks that a store or a rank has taken. Only the first of each kind is kept, since one cause
/// tends to repeat, as for every shard of a model.
///
/// Reading takes no lock, so a forked child can list them.
#[derive(Debug, Default)]
pub struct Fallbacks {
    first: OnceLock<Box<Noted>>,
    is_quiet: bool,
}

#[derive(Debug)]
struct Noted {
    fallback: Fallback,
    next: OnceLock<Box<Noted>>,
}

impl Fallbacks {
    /// Makes a record that logs nothing, for a probe whose caller reports the results itself.
    pub fn quiet() -> Self {
        Self { is_quiet: true, ..Self::default() }
    }

    /// Records a fallback and logs a warning, unless one of its kind is recorded already.
    pub fn note(&self, kind: FallbackKind, reason: String) {
        if let Some(fallback) = self.add(kind, &reason).filter(|_| !self.is_quiet) {
            // The subscriber is the user's code, and this may be a thread that others wait for.
            contain(|| tracing::warn!("{fallback}"));
        }
    }

    /// Records a fallback with no warning, as for one that the user asked for.
    pub fn note_quietly(&self, kind: FallbackKind, reason: String) {
        self.add(kind, &reason);
    }

    /// Returns the fallbacks taken so far, oldest first.
    pub fn list(&self) -> Vec<Fallback> {
        let noted = iter::successors(self.first.get(), |noted| noted.next.get());
        noted.map(|noted| noted.fallback.clone()).collect()
    }

    /// Adds a fallback, and returns it if it is the first of its kind.
    fn add(&self, kind: FallbackKind, reason: &str) -> Option<&Fallback> {
        let (mut link, mut is_new) = (&self.first, false);
        loop {
            let noted = link.get_or_init(|| {
                is_new = true;
                let fallback = Fallback { kind, reason: reason.into() };
                Box::new(Noted { fallback, next: OnceLock::new() })
            });
            if noted.fallback.kind == kind {
                return is_new.then_some(&noted.fallback);
            }
            link = &noted.next;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::{FallbackKind::*, *};

    #[test]
    fn each_kind_is_kept_once_with_its_first_reason() {
        let fallbacks = Fallbacks::default();
        fallbacks.note(Staging, "first".into());
        let add_all = || {
            let kinds = [Staging, Threads, Threads, Ring].into_iter();
            kinds.filter_map(|kind| fallbacks.add(kind, "later")).count()
        };
        let added = thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(add_all)).map(|thread| thread.join().unwrap())
        });
        assert_eq!(added.iter().sum::<usize>(), 2, "each kind warns once");
        let listed = fallbacks.list();
        let listed = Vec::from_iter(listed.iter().map(|it| (it.kind(), it.reason())));
        assert_eq!(listed, [(Staging, "first"), (Threads, "later"), (Ring, "later")]);
    }
}
