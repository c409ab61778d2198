//! What a directory and this kernel offer the file tier.

use std::{fmt, path::Path, sync::Arc};

use device_backend::ByteSize;

use super::{engine::Uring, mailbox::Bell, spill::SpillFile, syscalls};
use crate::{
    Result,
    fallback::{Fallback, FallbackKind, Fallbacks},
    home::expand_home,
};

/// What [`probe`] found. It displays as one line for each finding.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct DiskReport {
    fallbacks: Vec<Fallback>,
    alignment: usize,
    free_bytes: Option<u64>,
}

/// Finds out, with real I/O on a file that has no name, how a store would spill to `dir`.
///
/// # Errors
///
/// If `dir` is missing or can't be written to.
pub fn probe(dir: &Path) -> Result<DiskReport> {
    let fallbacks = Arc::new(Fallbacks::quiet());
    if let Err(reason) = Bell::new().map_err(|error| error.to_string()).and_then(Uring::new) {
        fallbacks.note(FallbackKind::Threads, reason);
    }
    let spill = SpillFile::create(&expand_home(dir)?, u64::MAX, true, &fallbacks)?;
    Ok(DiskReport {
        fallbacks: fallbacks.list(),
        alignment: spill.data().alignment().block,
        free_bytes: syscalls::file_system(spill.data().file()).ok().and_then(|system| system.free),
    })
}

impl DiskReport {
    /// Whether io_uring works, or why not.
    pub fn io_uring(&self) -> Result<(), &str> {
        self.without(FallbackKind::Threads)
    }

    /// Whether direct I/O works, or why not.
    pub fn direct_io(&self) -> Result<(), &str> {
        self.without(FallbackKind::BufferedIo)
    }

    /// Whether disk space can be reserved ahead with `fallocate`, or why not.
    pub fn fallocate(&self) -> Result<(), &str> {
        self.without(FallbackKind::NoPreallocation)
    }

    /// Whether a file can be created with no name, by `O_TMPFILE`, or why not.
    pub fn tmpfile(&self) -> Result<(), &str> {
        self.without(FallbackKind::NamedSpillFile)
    }

    /// Whether the directory is in RAM, where spilling frees no memory.
    pub fn in_ram(&self) -> bool {
        self.without(FallbackKind::SpillInRam).is_err()
    }

    /// The bytes that each read and write is aligned to.
    pub fn alignment(&self) -> usize {
        self.alignment
    }

    /// The free space, unless the file system keeps no count.
    pub fn free_bytes(&self) -> Option<u64> {
        self.free_bytes
    }

    /// The fallbacks that a store would take.
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.fallbacks
    }

    fn without(&self, kind: FallbackKind) -> Result<(), &str> {
        let taken = self.fallbacks.iter().find(|fallback| fallback.kind() == kind);
        taken.map_or(Ok(()), |fallback| Err(fallback.reason()))
    }
}

impl fmt::Display for DiskReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, finding) in [
            ("io_uring", self.io_uring()),
            ("direct I/O", self.direct_io()),
            ("fallocate", self.fallocate()),
            ("O_TMPFILE", self.tmpfile()),
        ] {
            match finding {
                Ok(()) => writeln!(f, "{name}: yes")?,
                Err(reason) => writeln!(f, "{name}: no ({reason})")?,
            }
        }
        writeln!(f, "alignment: {} bytes", self.alignment)?;
        writeln!(f, "in RAM: {}", if self.in_ram() { "yes" } else { "no" })?;
        match self.free_bytes {
            Some(free) => write!(f, "free: {}", ByteSize(free)),
            None => write!(f, "free: unknown"),
        }
    }
}
