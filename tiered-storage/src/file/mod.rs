//! The file tier: it carries bytes between files and host or device memory.
//!
//! A call becomes a [`job`], which [`plan`] cuts into chunks. Small calls share a job: see
//! [`request`]. A few neighbouring chunks travel as one [`flight`], through slots of the pinned
//! [`ring`] unless they can be read or written in place. One thread, the [`reactor`], keeps as many
//! flights under way as the [`pace`] allows. An [`engine`] makes their calls on files. The store's
//! cores take checksums, and copy what the [`page_cache`] holds.
//!
//! A derived copy is loaded as ranges of the plain copies behind it, from each of which a [`selection`]
//! takes some [`rows`].

mod changes;
mod data_file;
mod depth;
mod direct;
mod engine;
mod file_copy;
mod flight;
mod job;
mod layout;
mod mailbox;
mod memory;
mod pace;
mod page_cache;
#[cfg(feature = "cache")]
mod placed;
mod plan;
mod probe;
mod ram_writer;
mod reactor;
mod request;
mod ring;
mod rows;
mod selection;
mod source_file;
mod spill;
mod sums;
mod syscalls;
mod target_file;
#[cfg(test)]
mod tests;
mod urgency;
mod windows;

use std::{
    fmt,
    fs::File,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
};

use device_backend::Device;

pub(crate) use self::{
    changes::Baseline,
    direct::DirectSwitch,
    file_copy::FileCopy,
    memory::{Memory, Producer},
    rows::Rows,
    source_file::SourceFile,
    sums::pieces,
    target_file::TargetFile,
    urgency::Urgency,
};
use self::{
    direct::Workers,
    engine::Engine,
    mailbox::{Bell, Mailbox},
    reactor::{Message, Reactor},
    request::Request,
    ring::Ring,
    spill::Spill,
};
#[cfg(feature = "cache")]
pub(crate) use self::{file_copy::Checksums, placed::PlacedFile};
pub use self::{
    probe::{DiskReport, probe},
    spill::default_spill_dir,
};
use crate::{Error, Result, cores::Cores, fallback::Fallbacks};

/// The size of a ring slot, and the most bytes under one checksum.
pub(crate) const CHUNK: usize = 1 << 20;

/// Hears how a job ended. It runs on the reactor's thread, so it must not wait for another job.
type Done<T> = Box<dyn FnOnce(Result<T>) + Send>;

/// How to set up the file tier.
#[derive(Debug, Clone)]
pub(crate) struct DiskConfig {
    /// Each with its quota.
    pub spill_dirs: Vec<(PathBuf, u64)>,
    /// Rounded up to whole chunks, and to at least two.
    pub ring_bytes: usize,
    pub io_uring: bool,
    pub direct_io: bool,
    pub device_direct: bool,
    #[cfg(feature = "testing")]
    pub faults: Option<crate::testing::IoFaults>,
}

impl Default for DiskConfig {
    fn default() -> Self {
        Self {
            spill_dirs: Vec::new(),
            ring_bytes: 128 << 20,
            io_uring: true,
            direct_io: true,
            device_direct: false,
            #[cfg(feature = "testing")]
            faults: None,
        }
    }
}

/// The handle to the reactor.
///
/// Dropping it never waits. The reactor's thread owns the ring and the streams: it finishes every
/// job, then frees them and ends.
pub(crate) struct Disk {
    mailbox: Arc<Mailbox<Message>>,
    spill: Arc<Spill>,
    pub(crate) cores: Arc<Cores>,
    pub(crate) direct: Arc<DirectSwitch>,
    pub(crate) fallbacks: Arc<Fallbacks>,
    ring_bytes: usize,
    direct_io: bool,
}

impl Disk {
    /// Creates missing spill directories, and probes with real I/O. The ring isn't pinned yet.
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
        let DiskConfig { spill_dirs, ring_bytes, io_uring, direct_io, device_direct, .. } = config;
        let fallbacks = Arc::new(Fallbacks::default());
        let spill = Spill::open(&spill_dirs, direct_io, &fallbacks)?;
        let direct = DirectSwitch::new(device_direct, device, &fallbacks);
        spill.files.iter().for_each(|file| direct.offer(file.data()));

        let failed = |error| Error::io("start", "the file tier", error);
        let bell = Bell::new().map_err(failed)?;
        let cores = Arc::new(Cores::new(device));
        let engine = engine::start(io_uring, device, &cores, &bell, &fallbacks).map_err(failed)?;
        let mailbox = Arc::new(Mailbox::new(bell));
        let segments = Arc::clone(&mailbox);
        let ring =
            Ring::new(device, ring_bytes, &fallbacks, move |it| segments.post(Message::Pinned(it)));
        let ring_bytes = ring.bytes();
        let reports = Arc::clone(&mailbox);
        let report = move |id, urgency, ok| reports.post(Message::Direct(id, urgency, ok));
        let workers = Workers::start(&direct, report).map_err(failed)?;
        let reactor = Reactor::new(device, wrap(engine), &cores, ring, &spill, workers, &mailbox)?;
        let near = device.clone();
        thread::Builder::new()
            .name("memlane-disk".into())
            .spawn(move || {
                near.keep_thread_near();
                reactor.run();
            })
            .map_err(failed)?;
        Ok(Self { mailbox, spill, cores, direct, fallbacks, ring_bytes, direct_io })
    }

    pub(crate) fn can_spill(&self) -> bool {
        !self.spill.files.is_empty()
    }

    /// The sum of the spill directories' quotas.
    pub(crate) fn quota(&self) -> u64 {
        self.spill.quota
    }

    /// The ring's size, whether or not it is pinned now.
    pub(crate) fn ring_bytes(&self) -> usize {
        self.ring_bytes
    }

    /// Starts to pin the ring in the background, because I/O is on its way. Opening a file does
    /// this, and so does the first job that needs the ring.
    pub(crate) fn prepare(&self) {
        self.mailbox.post(Message::Prepare);
    }

    /// Gives the ring back in the background, once the jobs under way have ended. A job or a file
    /// that comes before then keeps it.
    pub(crate) fn trim(&self) {
        self.mailbox.post(Message::Trim);
    }

    /// The bytes of the buffers that are on disk or being written there, without padding.
    pub(crate) fn spilled_bytes(&self) -> u64 {
        self.spill.used.load(Relaxed)
    }

    pub(crate) fn spilled_peak(&self) -> u64 {
        self.spill.peak.load(Relaxed)
    }

    /// Makes a file that is open for reading a source of [`FileCopy::lent`] ranges.
    pub(crate) fn source(&self, file: File, path: &Path) -> Result<Arc<SourceFile>> {
        let baseline = Baseline::take(&file).map_err(|error| Error::io("inspect", path, error))?;
        self.source_since(file, path, baseline, false)
    }

    /// [`source`](Self::source) for a file that has been read from since `baseline` was taken.
    pub(crate) fn source_since(
        &self,
        file: File,
        path: &Path,
        baseline: Baseline,
        has_checksums: bool,
    ) -> Result<Arc<SourceFile>> {
        self.prepare();
        let source =
            SourceFile::new(file, path, baseline, has_checksums, self.direct_io, &self.fallbacks)?;
        self.direct.offer(source.data());
        Ok(Arc::new(source))
    }

    /// Makes an empty file, whose flags may be changed, a target of [`write`](Self::write).
    /// Each of `summed`, which are in ascending order, gets a checksum.
    pub(crate) fn target(
        &self,
        file: File,
        path: &Path,
        len: u64,
        summed: Vec<Range<u64>>,
    ) -> Result<TargetFile> {
        self.prepare();
        TargetFile::new(file, path, len, summed, self.direct_io, &self.fallbacks)
    }

    /// Fills each memory from its copy, then calls `done` on the reactor's thread.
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
        let request = Request::new(items, |(_, memory)| memory.len(), urgency, done);
        let can_wait = request.is_small();
        self.mailbox.post_patiently(Message::Load(request), can_wait);
    }

    /// Writes each memory to disk, then calls `done` on the reactor's thread with one copy for each.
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
        let request = Request::new(items, Memory::len, urgency, done);
        let can_wait = request.is_small();
        self.mailbox.post_patiently(Message::Spill(request), can_wait);
    }

    /// Writes the memories end to end from `offset`, a multiple of [`CHUNK`], and zeros from their
    /// end to the next block. Demand loads and spills overtake it.
    ///
    /// # Safety
    ///
    /// As for [`spill`](Self::spill).
    pub(crate) unsafe fn write(
        &self,
        items: Vec<Memory>,
        file: &TargetFile,
        offset: u64,
        done: Done<()>,
    ) {
        self.mailbox.post(Message::Write(items, file.clone(), offset, done));
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.mailbox.post(Message::Close);
    }
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Disk").field("ring_bytes", &self.ring_bytes).finish_non_exhaustive()
    }
}
