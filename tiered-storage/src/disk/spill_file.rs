//! The nameless file of one spill directory, and the extents in it.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, ErrorKind},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    process,
    sync::{Arc, Mutex},
};

use pool_alloc::{Extent, Ranges};

use super::{
    data_file::DataFile,
    fallback::{FallbackKind, Fallbacks},
    lock, syscalls,
};
use crate::{Error, Result};

/// The file doubles, in steps between these two, because `fallocate` waits for all I/O on it.
const MIN_GROWTH: u64 = 16 << 20;
const MAX_GROWTH: u64 = 1 << 30;

/// Starts the name of a spill file where it needs one for a moment.
const NAME_PREFIX: &str = ".memlane-spill-";

#[derive(Debug)]
pub(super) struct SpillFile {
    data: Arc<DataFile>,
    preallocates: bool,
    /// A leaf lock: nothing is called and no I/O is done under it.
    space: Mutex<Space>,
}

#[derive(Debug)]
struct Space {
    ranges: Ranges,
    usage: Usage,
}

/// Bytes in extents, without their padding.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Usage {
    pub now: u64,
    pub peak: u64,
}

/// Whole blocks of a spill file that hold one item. Dropping it frees them.
#[derive(Debug)]
pub(super) struct SpillExtent {
    file: Arc<SpillFile>,
    /// `None` only while it is dropped.
    extent: Option<Extent>,
    len: usize,
}

impl SpillFile {
    /// Creates the file, and finds out with real I/O what its file system can do.
    pub(super) fn create(dir: &Path, direct: bool, fallbacks: &Arc<Fallbacks>) -> Result<Self> {
        let file = create_nameless(dir, fallbacks)
            .map_err(|error| Error::io("create a spill file in", dir, error))?;
        if syscalls::file_system(&file).is_ok_and(|system| system.in_ram) {
            fallbacks.note(FallbackKind::SpillInRam, format!("{} is in RAM", dir.display()));
        }
        let data = Arc::new(DataFile::new(file, dir, direct, fallbacks));
        let block = data.alignment().block as u64;

        let mut preallocates = true;
        // A disk that is full now may not be when the first spill comes, which reports it anyway.
        if block <= syscalls::file_size_limit() {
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
        }
        let ranges = Ranges::with_alignment(0..0, block)
            .map_err(|error| Error::io("lay out a spill file in", dir, io::Error::other(error)))?;
        let space = Mutex::new(Space { ranges, usage: Usage::default() });
        Ok(Self { data, preallocates, space })
    }

    pub(super) fn data(&self) -> &Arc<DataFile> {
        &self.data
    }

    pub(super) fn usage(&self) -> Usage {
        lock(&self.space).usage
    }

    /// Takes an extent for each length but zero, or none at all. Only the mover calls this, so no
    /// one else takes the room between growing the file and using it.
    pub(super) fn reserve(self: &Arc<Self>, lens: &[usize]) -> Result<Vec<Option<SpillExtent>>> {
        let block = self.data.alignment().block as u64;
        let mut extents: Vec<_> = lens.iter().map(|&len| self.take(len)).collect();
        let missing = (extents.iter().zip(lens))
            .filter(|(extent, _)| extent.is_none())
            .map(|(_, &len)| (len as u64).next_multiple_of(block))
            .fold(0, u64::saturating_add);
        if missing > 0 {
            let asked = lens.iter().map(|&len| len as u64).fold(0, u64::saturating_add);
            self.grow(missing).map_err(|error| write_error(&self.data, asked, error))?;
            for (extent, &len) in extents.iter_mut().zip(lens) {
                if extent.is_none() && len > 0 {
                    let full = || write_error(&self.data, asked, ErrorKind::StorageFull.into());
                    *extent = Some(self.take(len).ok_or_else(full)?);
                }
            }
        }
        let usage = &mut lock(&self.space).usage;
        usage.peak = usage.peak.max(usage.now);
        Ok(extents)
    }

    fn take(self: &Arc<Self>, len: usize) -> Option<SpillExtent> {
        if len == 0 {
            return None;
        }
        let mut space = lock(&self.space);
        let extent = space.ranges.alloc(len as u64).ok()?;
        space.usage.now += len as u64;
        Some(SpillExtent { file: Arc::clone(self), extent: Some(extent), len })
    }

    /// Adds at least `missing` bytes. Writes inside reserved space neither extend the file, which
    /// ext4 does synchronously, nor find the disk full.
    fn grow(&self, missing: u64) -> io::Result<()> {
        let size = lock(&self.space).ranges.capacity();
        let room = room(self.data.file(), size);
        // Asking anyway would fill the disk for everyone else until the call failed.
        if missing > room {
            return Err(ErrorKind::StorageFull.into());
        }
        let ahead = size.clamp(MIN_GROWTH, MAX_GROWTH).min(room / 4);
        let ahead = ahead - ahead % self.data.alignment().block as u64;
        if ahead > missing && self.extend(size, ahead).is_ok() {
            return Ok(());
        }
        self.extend(size, missing)
    }

    fn extend(&self, size: u64, by: u64) -> io::Result<()> {
        let file = self.data.file();
        if !self.preallocates {
            file.set_len(size + by)?;
        } else if let Err(error) = syscalls::fallocate(file, size, by) {
            // A failed call keeps the blocks that it did get.
            let _ = file.set_len(size);
            return Err(error);
        }
        lock(&self.space).ranges.extend(size + by);
        Ok(())
    }
}

impl SpillExtent {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn location(&self) -> (&Arc<DataFile>, u64) {
        (&self.file.data, self.extent.as_ref().map_or(0, Extent::offset))
    }
}

impl Drop for SpillExtent {
    fn drop(&mut self) {
        if let Some(extent) = self.extent.take() {
            let mut space = lock(&self.file.space);
            space.ranges.free(extent);
            space.usage.now -= self.len as u64;
        }
    }
}

/// The error for a spill of `asked` bytes that the system refused.
pub(super) fn write_error(data: &DataFile, asked: u64, error: io::Error) -> Error {
    if !is_full(&error) {
        return Error::io("write to", data.path(), error);
    }
    let size = data.file().metadata().map_or(0, |status| status.len());
    // Where a quota or an uncounted file system refused, the count of free bytes means nothing.
    let free = Some(room(data.file(), size)).filter(|&room| room < asked).unwrap_or(0);
    Error::DiskFull { path: data.path().to_owned(), asked, free }
}

fn is_full(error: &io::Error) -> bool {
    use ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}

/// How much a file of `size` bytes may still grow.
fn room(file: &File, size: u64) -> u64 {
    let free = syscalls::file_system(file).ok().and_then(|system| system.free);
    free.unwrap_or(u64::MAX).min(syscalls::file_size_limit().saturating_sub(size))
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

fn private() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}

fn create_nameless(dir: &Path, fallbacks: &Fallbacks) -> io::Result<File> {
    // With `O_EXCL`, the file can never be given a name.
    private().custom_flags(libc::O_TMPFILE | libc::O_EXCL).open(dir).or_else(|refusal| {
        let file = create_and_unlink(dir)?;
        fallbacks.note(FallbackKind::NamedSpillFile, format!("{}: {refusal}", dir.display()));
        Ok(file)
    })
}

fn create_and_unlink(dir: &Path) -> io::Result<File> {
    // Such a name is left by a process that died in here. A live one loses nothing by its removal.
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(NAME_PREFIX.as_bytes()) {
            let _ = fs::remove_file(entry.path());
        }
    }
    let mut attempt = 0u64;
    loop {
        let path = dir.join(format!("{NAME_PREFIX}{}-{attempt}", process::id()));
        match private().create_new(true).open(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => attempt += 1,
            Err(error) => return Err(error),
            Ok(file) => {
                return match fs::remove_file(&path) {
                    Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
                    _ => Ok(file),
                };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn named_fallback_leaves_no_name_and_removes_those_of_the_dead() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(format!("{NAME_PREFIX}1-0")), "left").unwrap();
        fs::write(dir.path().join("theirs"), "kept").unwrap();
        let status = create_and_unlink(dir.path()).unwrap().metadata().unwrap();
        assert_eq!((status.nlink(), status.mode() & 0o777), (0, 0o600));
        let names: Vec<_> =
            fs::read_dir(dir.path()).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(names, ["theirs"]);
    }
}
