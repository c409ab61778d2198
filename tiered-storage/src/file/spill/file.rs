//! The file of one spill directory: the extents in it, and the disk space behind them.

use std::{
    io::{self, ErrorKind},
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

use pool_alloc::{Extent, Ranges};

use super::{
    nameless,
    slabs::{SLAB, Slabs},
};
use crate::{
    Error, Result,
    fallback::{FallbackKind, Fallbacks},
    file::{
        data_file::DataFile,
        syscalls::{self, is_full},
    },
    lock,
};

/// The file doubles, in steps between these two, because `fallocate` waits for all I/O on it.
const MIN_GROWTH: u64 = 16 << 20;
const MAX_GROWTH: u64 = 1 << 30;

/// Disk space goes back once it has been unused for between one and two of these. Until then a
/// spill finds it ready.
const LINGER: Duration = Duration::from_secs(5);

/// The most that is given back in one call, which holds up new spills.
const MOST_PUNCHED: u64 = 256 << 20;

#[derive(Debug)]
pub(in crate::file) struct SpillFile {
    data: Arc<DataFile>,
    preallocates: bool,
    in_ram: bool,
    /// The quota, in whole blocks.
    limit: u64,
    /// A leaf lock: nothing is called and no I/O is done under it.
    space: Mutex<Space>,
    /// Held while disk space is taken or given back, so that no hole is punched in a new extent.
    pub(in crate::file) backing: Mutex<()>,
    /// Tells the trimming thread of idle space.
    trimmer: mpsc::SyncSender<()>,
}

#[derive(Debug)]
struct Space {
    ranges: Ranges,
    slabs: Slabs,
}

/// Whole blocks of a spill file that hold an item, or a stripe of one. Dropping it frees them.
#[derive(Debug)]
pub(in crate::file) struct SpillExtent {
    file: Arc<SpillFile>,
    /// `None` only while it is dropped.
    extent: Option<Extent>,
    len: usize,
    /// Whether it had disk space when it was taken.
    was_backed: bool,
}

impl SpillFile {
    /// Creates the file, and finds out with real I/O what its file system can do.
    pub(in crate::file) fn create(
        dir: &Path,
        quota: u64,
        direct: bool,
        fallbacks: &Arc<Fallbacks>,
    ) -> Result<Arc<Self>> {
        let file = nameless::create(dir, fallbacks)
            .map_err(|error| Error::io("create a spill file in", dir, error))?;
        let in_ram = syscalls::file_system(&file).is_ok_and(|system| system.in_ram);
        if in_ram {
            fallbacks.note(FallbackKind::SpillInRam, format!("{} is in RAM", dir.display()));
        }
        let data = Arc::new(DataFile::new(file, dir, direct, fallbacks));
        let block = data.alignment().block as u64;

        let mut preallocates = true;
        // A disk that is full now may not be when the first spill comes, which reports it anyway.
        if block <= device_backend::process::file_size_limit().min(quota) {
            if let Err(error) = syscalls::fallocate(data.file(), 0, block)
                && !is_full(&error)
            {
                preallocates = false;
                let reason = format!("{}: {error}", dir.display());
                fallbacks.note(FallbackKind::NoPreallocation, reason);
            }
            match round_trip(&data) {
                Err(error) if !is_full(&error) => return Err(Error::io("write to", dir, error)),
                _ => {}
            }
            // From here on, disk space is taken in whole slabs.
            let _ = data.file().set_len(0);
        }
        let limit = quota.min(1 << 60) / block * block;
        let failed = |error| Error::io("set up a spill file in", dir, error);
        let ranges =
            Ranges::with_alignment(0..limit, block).map_err(io::Error::other).map_err(failed)?;
        let space = Mutex::new(Space { ranges, slabs: Slabs::default() });
        let (trimmer, calls) = mpsc::sync_channel(1);
        let backing = Mutex::new(());
        let this = Arc::new(Self { data, preallocates, in_ram, limit, space, backing, trimmer });
        let file = Arc::downgrade(&this);
        let trim =
            move || trim_when_idle(&calls, || file.upgrade().is_some_and(|it| it.trim_stale()));
        thread::Builder::new().name("memlane-trim".into()).spawn(trim).map_err(failed)?;
        Ok(this)
    }

    pub(in crate::file) fn data(&self) -> &Arc<DataFile> {
        &self.data
    }

    /// About how many more bytes it can take, within its quota and its disk. The disk isn't asked if
    /// the file has space for items of `lens` already.
    pub(super) fn allowance(&self, lens: &[usize]) -> u64 {
        let (backed, used) = {
            let space = lock(&self.space);
            (space.slabs.backed_bytes(), space.ranges.used())
        };
        let has_space = self.with_items(used, lens) <= backed;
        let free = if has_space { 0 } else { syscalls::room(self.data.file(), 0) };
        let limit = self.limit.min(device_backend::process::file_size_limit());
        limit.min(free.saturating_add(backed)).saturating_sub(used)
    }

    /// Whether items of `lens` may make the file grow by much, and in RAM. A disk only notes which
    /// blocks are taken, but a tmpfs fetches every page.
    pub(super) fn is_slow_to_back(&self, lens: &[usize]) -> bool {
        self.in_ram && {
            let space = lock(&self.space);
            let (needed, backed) =
                (self.with_items(space.ranges.used(), lens), space.slabs.backed_bytes());
            needed > backed.max(MIN_GROWTH)
        }
    }

    fn with_items(&self, used: u64, lens: &[usize]) -> u64 {
        let block = self.data.alignment().block as u64;
        lens.iter().map(|&len| (len as u64).next_multiple_of(block)).fold(used, u64::saturating_add)
    }

    /// Takes an extent, which must be passed to [`back`](Self::back) before it is written.
    pub(super) fn take(self: &Arc<Self>, len: usize) -> Option<SpillExtent> {
        let mut space = lock(&self.space);
        let extent = space.ranges.alloc(len as u64).ok()?;
        let was_backed = space.slabs.enter(&extent.range());
        Some(SpillExtent { file: Arc::clone(self), extent: Some(extent), len, was_backed })
    }

    /// Puts disk space behind those of `extents` that are this file's. Writes inside reserved space
    /// neither extend the file, which ext4 does synchronously, nor find the disk full.
    pub(super) fn back<'a>(
        self: &Arc<Self>,
        extents: impl Iterator<Item = &'a SpillExtent>,
    ) -> io::Result<()> {
        let mut bare =
            extents.filter(|it| !it.was_backed && Arc::ptr_eq(&it.file, self)).peekable();
        if bare.peek().is_none() {
            return Ok(());
        }
        let _backing = lock(&self.backing);
        for range in bare.filter_map(|it| it.extent.as_ref().map(Extent::range)) {
            loop {
                let Some(gap) = lock(&self.space).slabs.first_gap(range.clone()) else { break };
                match self.fill_with_slack(gap.clone()) {
                    // Idle space elsewhere in the file may be all that the disk has left.
                    Err(error) if is_full(&error) => {
                        let mut from = Some(0);
                        while let Some(at) = from {
                            from = self.punch_next(at, false);
                        }
                        self.fill(gap)?;
                    }
                    other => other?,
                }
            }
        }
        Ok(())
    }

    fn fill_with_slack(&self, gap: Range<u64>) -> io::Result<()> {
        let room = syscalls::room(self.data.file(), gap.start);
        let ample = {
            let slabs = &lock(&self.space).slabs;
            let growth = slabs.backed_bytes().clamp(MIN_GROWTH, MAX_GROWTH).min(room / 4);
            slabs.first_gap(gap.start..gap.start + growth / SLAB * SLAB)
        };
        if ample.is_some_and(|ample| ample.end > gap.end && self.fill(ample).is_ok()) {
            let _ = self.trimmer.try_send(());
            return Ok(());
        }
        self.fill(gap)
    }

    fn fill(&self, gap: Range<u64>) -> io::Result<()> {
        let (file, end) = (self.data.file(), gap.end.min(self.limit));
        // Asking anyway would fill the disk for everyone else until the call failed.
        if end - gap.start > syscalls::room(file, gap.start) {
            return Err(ErrorKind::StorageFull.into());
        }
        if self.preallocates {
            // A failed call keeps the blocks that it did get.
            syscalls::fallocate(file, gap.start, end - gap.start)
                .inspect_err(|_| _ = self.give_back(gap.start..end))?;
        } else if file.metadata()?.len() < end {
            file.set_len(end)?;
        }
        lock(&self.space).slabs.set_backed(&(gap.start..end), true);
        Ok(())
    }

    /// Gives back what was idle at the last call and has been since. Says whether to call again.
    pub(in crate::file) fn trim_stale(&self) -> bool {
        let mut from = Some(0);
        while let Some(at) = from {
            let _backing = lock(&self.backing);
            from = self.punch_next(at, true);
        }
        lock(&self.space).slabs.age()
    }

    /// Gives back the next idle run, under the backing lock, and says where it ended.
    fn punch_next(&self, from: u64, stale_only: bool) -> Option<u64> {
        let mut space = lock(&self.space);
        let mut run = space.slabs.first_idle(from, stale_only)?;
        if self.preallocates {
            run.end = run.end.min(run.start + MOST_PUNCHED);
        }
        // From here on, an extent that is taken in the run waits for the backing lock.
        space.slabs.set_backed(&run, false);
        drop(space);
        if let Err(error) = self.give_back(run.clone()) {
            tracing::debug!(%error, "spill space could not be given back");
        }
        Some(run.end)
    }

    /// Where holes can't be punched, only the end of the file can go.
    fn give_back(&self, run: Range<u64>) -> io::Result<()> {
        let file = self.data.file();
        match file.metadata()?.len() {
            size if size <= run.start => Ok(()),
            size if size <= run.end => file.set_len(run.start),
            _ => syscalls::punch_hole(file, run.start, run.end - run.start),
        }
    }
}

/// Calls `trim` every [`LINGER`] from each call on, for as long as it asks for more.
fn trim_when_idle(calls: &mpsc::Receiver<()>, trim: impl Fn() -> bool) {
    while calls.recv().is_ok() {
        while trim() {
            let until = Instant::now() + LINGER;
            while let Some(left) = until.checked_duration_since(Instant::now()) {
                if calls.recv_timeout(left) == Err(mpsc::RecvTimeoutError::Disconnected) {
                    return;
                }
            }
        }
    }
}

impl SpillExtent {
    pub(in crate::file) fn len(&self) -> usize {
        self.len
    }

    pub(in crate::file) fn location(&self) -> (&Arc<DataFile>, u64) {
        (&self.file.data, self.extent.as_ref().map_or(0, Extent::offset))
    }
}

impl Drop for SpillExtent {
    fn drop(&mut self) {
        if let Some(extent) = self.extent.take() {
            let mut space = lock(&self.file.space);
            let has_idle = space.slabs.leave(&extent.range());
            space.ranges.free(extent);
            drop(space);
            if has_idle {
                let _ = self.file.trimmer.try_send(());
            }
        }
    }
}

/// Writes one block and reads it back: a file system can accept direct I/O and then fail it.
fn round_trip(data: &DataFile) -> io::Result<()> {
    let block = data.alignment().block;
    let mut memory = vec![0u8; 2 * block];
    let start = memory.as_ptr().addr().next_multiple_of(block) - memory.as_ptr().addr();
    let buffer = &mut memory[start..start + block];
    let mut attempt = || {
        buffer.fill(0x5a);
        data.file().write_all_at(buffer, 0)?;
        buffer.fill(0);
        data.file().read_exact_at(buffer, 0)?;
        if buffer.iter().any(|&byte| byte != 0x5a) {
            return Err(io::Error::other("a test block came back changed"));
        }
        Ok(())
    };
    match attempt() {
        Err(error) if data.is_direct() && data.fall_back(&error) => attempt(),
        result => result,
    }
}
