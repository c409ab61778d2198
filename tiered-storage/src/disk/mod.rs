//! The file tier's mover: it carries bytes between files and host or device memory.
//!
//! A call becomes a [`job`], which [`plan`] cuts into chunks. One thread, the [`mover`], keeps an
//! [`engine`] full of chunks from as many jobs as that takes, and passes each through a slot of the
//! pinned [`ring`] unless it can be read or written in place.

mod data_file;
mod engine;
mod fallback;
mod file_copy;
mod inbox;
mod job;
mod memory;
mod mover;
mod plan;
mod probe;
mod ring;
mod source_file;
mod spill_file;
mod syscalls;
#[cfg(test)]
mod tests;
mod urgency;

use std::{
    fmt,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
};

use device_backend::Device;

use self::{
    engine::Engine,
    fallback::Fallbacks,
    inbox::{Bell, Inbox},
    mover::{Message, Mover},
    ring::Ring,
    spill_file::SpillFile,
};
pub use self::{
    fallback::{Fallback, FallbackKind},
    probe::{DiskReport, probe},
};
pub(crate) use self::{
    file_copy::FileCopy, memory::Memory, source_file::SourceFile, urgency::Urgency,
};
use crate::{Error, Result};

/// The longest I/O, the size of a ring slot, and the most bytes under one checksum.
pub(crate) const CHUNK: usize = 1 << 20;

/// How many chunks may be at the disk or on their way to it. The rest of the default ring is for
/// those that have been read and wait for their upload.
const DEPTH: usize = 40;

/// How many chunks are handled between two visits to the disk, and share one fence on a stream.
const BATCH: usize = 4;

/// Hears how a job ended. It runs on the mover's thread, so it must not wait for another job.
type Done<T> = Box<dyn FnOnce(Result<T>) + Send>;

/// How to set up the file tier.
#[derive(Debug, Clone)]
pub(crate) struct DiskConfig {
    pub spill_dir: Option<PathBuf>,
    /// Rounded up to whole chunks, and to at least two.
    pub ring_bytes: usize,
    pub io_uring: bool,
    pub direct_io: bool,
    #[cfg(feature = "testing")]
    pub faults: Option<crate::testing::IoFaults>,
}

impl Default for DiskConfig {
    fn default() -> Self {
        Self {
            spill_dir: None,
            ring_bytes: 64 << 20,
            io_uring: true,
            direct_io: true,
            #[cfg(feature = "testing")]
            faults: None,
        }
    }
}

/// The handle to the mover.
///
/// Dropping it never waits. The mover's thread owns the ring and the streams: it finishes every
/// job, then frees them and ends.
pub(crate) struct Disk {
    inbox: Arc<Inbox<Message>>,
    spill: Option<Arc<SpillFile>>,
    fallbacks: Arc<Fallbacks>,
    ring_bytes: usize,
    direct_io: bool,
}

impl Disk {
    /// Reserves the ring, creates the spill directory if it is missing, and probes with real I/O.
    pub(crate) fn start(device: &Device, config: DiskConfig) -> Result<Self> {
        #[cfg(feature = "testing")]
        if let Some(faults) = config.faults.clone() {
            return Self::start_with(device, config, |inner| engine::Faulty::wrap(inner, faults));
        }
        Self::start_with(device, config, |engine| engine)
    }

    /// Like `start`, with the engine wrapped in one that can watch or fail its operations.
    fn start_with(
        device: &Device,
        config: DiskConfig,
        wrap: impl FnOnce(Box<dyn Engine>) -> Box<dyn Engine>,
    ) -> Result<Self> {
        let DiskConfig { spill_dir, ring_bytes, io_uring, direct_io, .. } = config;
        let fallbacks = Arc::new(Fallbacks::default());
        let open = |dir: PathBuf| {
            fs::create_dir_all(&dir).map_err(|error| Error::io("create", &dir, error))?;
            SpillFile::create(&dir, direct_io, &fallbacks).map(Arc::new)
        };
        let spill = spill_dir.map(open).transpose()?;

        let failed = |error| Error::io("start", "the file tier", error);
        let bell = Bell::new().map_err(failed)?;
        let engine = wrap(engine::start(io_uring, &bell, &fallbacks).map_err(failed)?);
        let inbox = Arc::new(Inbox::new(bell));
        let ring = Ring::new(device, ring_bytes)?;
        let ring_bytes = ring.bytes();
        let mover = Mover::new(device, engine, ring, spill.clone(), Arc::clone(&inbox))?;
        thread::Builder::new().name("memlane-disk".into()).spawn(|| mover.run()).map_err(failed)?;
        Ok(Self { inbox, spill, fallbacks, ring_bytes, direct_io })
    }

    pub(crate) fn can_spill(&self) -> bool {
        self.spill.is_some()
    }

    pub(crate) fn ring_bytes(&self) -> usize {
        self.ring_bytes
    }

    /// The bytes of the buffers that are on disk or being written there, without padding.
    pub(crate) fn spilled_bytes(&self) -> u64 {
        self.spill.as_ref().map_or(0, |spill| spill.usage().now)
    }

    pub(crate) fn spilled_peak(&self) -> u64 {
        self.spill.as_ref().map_or(0, |spill| spill.usage().peak)
    }

    pub(crate) fn fallbacks(&self) -> Vec<Fallback> {
        self.fallbacks.list()
    }

    /// Makes a file that is open for reading a source of [`FileCopy::lent`] ranges.
    pub(crate) fn source(&self, file: File, path: &Path) -> Result<Arc<SourceFile>> {
        SourceFile::new(file, path, self.direct_io, &self.fallbacks).map(Arc::new)
    }

    /// Fills each memory from its copy, then calls `done` on the mover's thread.
    ///
    /// After a failure the memory holds unspecified bytes.
    ///
    /// # Safety
    ///
    /// Each memory must be valid, of this device, and touched by nothing else until `done` is
    /// called. No two may overlap.
    pub(crate) unsafe fn load(
        &self,
        items: Vec<(FileCopy, Memory)>,
        urgency: Urgency,
        done: Done<()>,
    ) {
        self.inbox.post(Message::Load(items, urgency, done));
    }

    /// Writes each memory to disk, then calls `done` on the mover's thread with one copy for each.
    ///
    /// # Safety
    ///
    /// Each memory must be valid, of this device, and written by nothing until `done` is called.
    pub(crate) unsafe fn spill(
        &self,
        items: Vec<Memory>,
        urgency: Urgency,
        done: Done<Vec<FileCopy>>,
    ) {
        self.inbox.post(Message::Spill(items, urgency, done));
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.inbox.post(Message::Close);
    }
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Disk").field("ring_bytes", &self.ring_bytes).finish_non_exhaustive()
    }
}

/// No foreign code runs under these locks, so poison says nothing about what they guard.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
