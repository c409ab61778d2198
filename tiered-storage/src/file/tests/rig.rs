//! A disk with blocking calls, memory with canaries, and an engine that a test can meddle with.

use std::{
    fs::{self, File},
    io,
    num::NonZero,
    ops::Range,
    path::PathBuf,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Duration,
};

use device_backend::{Device, DeviceMemory, PinnedMemory, testing::skip};
use rustix::fs::{Advice, fadvise};
use tempfile::TempDir;

use crate::{
    Result,
    file::{
        CHUNK, Disk, DiskConfig, Done, FileCopy, Memory, SourceFile, Urgency,
        engine::{Completion, Engine, Op},
        job::JobId,
        syscalls,
    },
};

const CANARY: u8 = 0xc5;

/// Runs `body` on each engine, with direct and with buffered I/O.
pub(super) fn each_config(body: impl Fn(DiskConfig)) {
    for (io_uring, direct_io) in [(true, true), (false, true), (true, false), (false, false)] {
        println!("io_uring: {io_uring}, direct I/O: {direct_io}");
        body(DiskConfig { io_uring, direct_io, ..small_ring() });
    }
}

/// A ring that every larger test must go round several times.
pub(super) fn small_ring() -> DiskConfig {
    DiskConfig { ring_bytes: 3 * CHUNK, ..DiskConfig::default() }
}

/// A callback, and a wait for its result that turns a hang into a failure.
pub(super) fn outcome<T: Send + 'static>() -> (Done<T>, impl FnOnce() -> Result<T>) {
    let (sender, receiver) = mpsc::channel();
    let done = Box::new(move |result| drop(sender.send(result)));
    (done, move || receiver.recv_timeout(Duration::from_secs(300)).expect("`done` is called"))
}

#[track_caller]
pub(super) fn eventually(mut holds: impl FnMut() -> bool) {
    assert!((0..60_000).any(|_| holds() || (thread::sleep(Duration::from_millis(1)), false).1));
}

pub(super) fn drop_from_cache(file: &File, range: Range<u64>) {
    file.sync_data().unwrap();
    fadvise(file, range.start, NonZero::new(range.end - range.start), Advice::DontNeed).unwrap();
}

pub(super) struct Rig {
    pub device: Device,
    pub disk: Disk,
    pub dir: TempDir,
    /// The job of each call that reached the engine.
    pub calls: Arc<Mutex<Vec<JobId>>>,
}

impl Rig {
    pub(super) fn new(config: DiskConfig) -> Self {
        Self::meddled(Device::auto().unwrap(), config, |_, result| result)
    }

    /// `meddle` sees the result of each call before the reactor does.
    pub(super) fn meddled(
        device: Device,
        config: DiskConfig,
        meddle: impl FnMut(&Op, io::Result<usize>) -> io::Result<usize> + Send + 'static,
    ) -> Self {
        Self::in_dir(tempfile::tempdir().unwrap(), device, config, meddle)
    }

    /// `None`, with the test skipped, where there is no tmpfs with room.
    pub(super) fn in_ram(config: DiskConfig) -> Option<Self> {
        let system = File::open("/dev/shm").and_then(|dir| syscalls::file_system(&dir));
        if !system.is_ok_and(|it| it.in_ram && it.free.is_none_or(|free| free > 256 << 20)) {
            skip("/dev/shm is no tmpfs with room");
            return None;
        }
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        Some(Self::in_dir(dir, Device::auto().unwrap(), config, |_, result| result))
    }

    /// Whether the temporary directory is a tmpfs, so that no call reaches a disk.
    pub(super) fn is_in_ram(&self) -> bool {
        syscalls::file_system(&self.spill_file()).unwrap().in_ram
    }

    fn in_dir(
        dir: TempDir,
        device: Device,
        config: DiskConfig,
        meddle: impl FnMut(&Op, io::Result<usize>) -> io::Result<usize> + Send + 'static,
    ) -> Self {
        let config =
            DiskConfig { spill_dirs: vec![(dir.path().join("spill/here"), u64::MAX)], ..config };
        let calls = Arc::default();
        let disk = Disk::start_with(&device, config, |inner| {
            Box::new(Meddler { inner, meddle, calls: Arc::clone(&calls) })
        });
        Self { device, disk: disk.unwrap(), dir, calls }
    }

    pub(super) fn load(&self, items: Vec<(FileCopy, Memory)>) -> Result<()> {
        let (done, wait) = outcome();
        // SAFETY: the test's arena outlives this blocking call.
        unsafe { self.disk.load(items, Urgency::demand(), done) };
        wait()
    }

    pub(super) fn spill(&self, items: Vec<Memory>) -> Result<Vec<FileCopy>> {
        let (done, wait) = outcome();
        // SAFETY: as in `load`.
        unsafe { self.disk.spill(items, Urgency::demand(), done) };
        wait()
    }

    pub(super) fn spill_bytes(&self, bytes: &[u8]) -> Result<FileCopy> {
        let arena = Arena::holding(&self.device, bytes);
        Ok(self.spill(vec![arena.on_device(0, bytes.len())])?.remove(0))
    }

    pub(super) fn load_bytes(&self, copy: &FileCopy) -> Result<Vec<u8>> {
        let arena = Arena::blank(&self.device, copy.len());
        self.load(vec![(copy.clone(), arena.on_device(0, copy.len()))])?;
        Ok(arena.device_bytes())
    }

    /// A file that is not in the page cache.
    pub(super) fn source(&self, name: &str, bytes: &[u8]) -> (Arc<SourceFile>, PathBuf) {
        let (source, path) = self.cached_source(name, bytes);
        drop_from_cache(source.data().file(), 0..0);
        (source, path)
    }

    pub(super) fn cached_source(&self, name: &str, bytes: &[u8]) -> (Arc<SourceFile>, PathBuf) {
        let path = self.dir.path().join(name);
        fs::write(&path, bytes).unwrap();
        (self.disk.source(File::open(&path).unwrap(), &path).unwrap(), path)
    }

    /// The spill file, for buffered I/O behind the reactor's back.
    pub(super) fn spill_file(&self) -> File {
        use std::os::fd::AsRawFd;
        let fd = self.disk.spill.files[0].data().file().as_raw_fd();
        File::options().read(true).write(true).open(format!("/proc/self/fd/{fd}")).unwrap()
    }

    /// Runs `action` on the reactor's thread.
    pub(super) fn on_reactor(&self, action: impl FnOnce() + Send + 'static) {
        // SAFETY: there is no memory.
        unsafe { self.disk.load(Vec::new(), Urgency::demand(), Box::new(|_| action())) };
    }

    /// Stops the reactor until the result is dropped.
    pub(super) fn pause(&self) -> mpsc::Sender<()> {
        let ((resume, resumed), (done, paused)) = (mpsc::channel(), outcome());
        self.on_reactor(move || {
            done(Ok(()));
            let _ = resumed.recv();
        });
        paused().unwrap();
        resume
    }
}

/// The same bytes in pinned and in device memory.
pub(super) struct Arena {
    pub host: PinnedMemory,
    device: DeviceMemory,
}

impl Arena {
    pub(super) fn holding(device: &Device, bytes: &[u8]) -> Self {
        let len = bytes.len();
        let mut this =
            Self { host: device.pinned(len).unwrap(), device: device.alloc(len).unwrap() };
        this.host.copy_from_slice(bytes);
        device.stream().unwrap().write(&mut this.device, bytes).unwrap();
        this
    }

    pub(super) fn blank(device: &Device, len: usize) -> Self {
        Self::holding(device, &blank(len))
    }

    pub(super) fn on_host(&self, at: usize, len: usize) -> Memory {
        assert!(at + len <= self.host.len());
        Memory::Host { ptr: self.host.host_ptr().wrapping_add(at), len }
    }

    pub(super) fn on_device(&self, at: usize, len: usize) -> Memory {
        assert!(at + len <= self.device.len());
        Memory::Device { ptr: self.device.ptr().add(at), len }
    }

    pub(super) fn on_both(&self, at: usize, len: usize) -> Memory {
        assert!(at + len <= self.device.len());
        let (host, device) = (self.host.host_ptr().wrapping_add(at), self.device.ptr().add(at));
        Memory::Both { host, device, len }
    }

    pub(super) fn spans(&self, places: &[(usize, usize)]) -> Memory {
        assert!(places.iter().all(|&(at, len)| at + len <= self.device.len()));
        Memory::Spans(places.iter().map(|&(at, len)| (self.device.ptr().add(at), len)).collect())
    }

    /// With `device`, a load also fills the device memory from that byte on.
    pub(super) fn pieces(&self, places: &[(usize, usize)], device: Option<usize>) -> Memory {
        assert!(places.iter().all(|&(at, len)| at + len <= self.host.len()));
        let host = places.iter().map(|&(at, len)| (self.host.host_ptr().wrapping_add(at), len));
        Memory::Pieces { host: host.collect(), device: device.map(|at| self.device.ptr().add(at)) }
    }

    pub(super) fn device_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.device.len()];
        self.device.device().stream().unwrap().read(&self.device, &mut bytes).unwrap();
        bytes
    }
}

pub(super) fn blank(len: usize) -> Vec<u8> {
    vec![CANARY; len]
}

struct Meddler<F> {
    inner: Box<dyn Engine>,
    meddle: F,
    calls: Arc<Mutex<Vec<JobId>>>,
}

impl<F: FnMut(&Op, io::Result<usize>) -> io::Result<usize> + Send> Engine for Meddler<F> {
    fn push(&mut self, op: Op) {
        self.calls.lock().unwrap().push(op.flight.job);
        self.inner.push(op);
    }

    fn poll(&mut self, wait: bool, ended: &mut Vec<Completion>) {
        let mut real = Vec::new();
        self.inner.poll(wait, &mut real);
        for (op, result) in real {
            let result = (self.meddle)(&op, result);
            ended.push((op, result));
        }
    }
}
