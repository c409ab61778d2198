//! An open file that uses direct I/O for as long as that works.

use std::{
    fmt::Display,
    fs::File,
    io,
    ops::Range,
    os::{fd::AsFd, unix::fs::FileExt},
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use device_backend::{Device, DirectFile, drop_later};

use super::{
    CHUNK,
    engine::{Direction, Way},
    page_cache::PageCache,
    plan::Alignment,
    ram_writer::RamWriter,
    syscalls,
};
use crate::fallback::{FallbackKind, Fallbacks};

/// The smallest block. Disks often take 512 bytes, but ext4 serialises direct writes that cover
/// only part of one of its own blocks.
const MIN_BLOCK: usize = 4096;

/// What the engines read and write.
#[derive(Debug)]
pub(super) struct DataFile {
    file: File,
    /// For messages: the file, or the directory of a file with no name.
    path: PathBuf,
    alignment: Alignment,
    direct: AtomicBool,
    /// Whether others may have left some of it in the page cache.
    is_shared: bool,
    /// Set up by the first read that may find something there.
    cache: OnceLock<Option<PageCache>>,
    /// For a file on a tmpfs.
    ram_writer: Option<RamWriter>,
    /// The device's own way to the file, if it was asked for and has one.
    for_device: OnceLock<DirectFile>,
    fallbacks: Arc<Fallbacks>,
}

impl DataFile {
    /// With `direct`, the flags of `file` are changed, so its description must be ours alone.
    pub(super) fn new(file: File, path: &Path, direct: bool, fallbacks: &Arc<Fallbacks>) -> Self {
        let in_ram = syscalls::file_system(&file).is_ok_and(|system| system.in_ram);
        let mut this = Self {
            file,
            path: path.to_owned(),
            alignment: Alignment { block: MIN_BLOCK, memory: 1 },
            direct: AtomicBool::new(false),
            is_shared: false,
            cache: OnceLock::new(),
            ram_writer: in_ram.then(RamWriter::new),
            for_device: OnceLock::new(),
            fallbacks: Arc::clone(fallbacks),
        };
        if direct && let Err(error) = this.go_direct() {
            this.note_buffered(&error);
        }
        this
    }

    /// For a file that other programs have written, or may read.
    pub(super) fn shared(mut self) -> Self {
        self.is_shared = true;
        self
    }

    /// Guesses whether the page cache or the disk serves a range, which must not be empty. A read
    /// may still find that the guess was wrong.
    pub(super) fn way(&self, direction: Direction, range: Range<u64>) -> Way {
        let is_cached = match direction {
            Direction::Read => self.cache().is_some_and(|it| it.seems_to_hold(&self.file, range)),
            Direction::Write => self.ram_writer.as_ref().is_some_and(RamWriter::scales),
        };
        if is_cached { Way::Cache } else { Way::Disk }
    }

    /// The file's page cache, or `None` if it can't hold any of the file or can't be read.
    pub(super) fn cache(&self) -> Option<&PageCache> {
        let may_be_cached = self.is_shared || self.ram_writer.is_some() || !self.is_direct();
        let look = || PageCache::of(&self.file, &self.path, self.is_direct());
        may_be_cached.then(|| self.cache.get_or_init(look).as_ref()).flatten()
    }

    /// As `pwrite`.
    pub(super) fn write_in_ram(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        match &self.ram_writer {
            Some(writer) => writer.write(&self.file, bytes, offset),
            None => self.file.write_at(bytes, offset),
        }
    }

    fn go_direct(&mut self) -> io::Result<()> {
        let (block, memory) =
            syscalls::direct_alignment(&self.file).unwrap_or((MIN_BLOCK, MIN_BLOCK));
        if block == 0 {
            return Err(io::Error::other("the file system offers none"));
        }
        if !block.is_power_of_two() || !memory.is_power_of_two() || block.max(memory) > CHUNK {
            return Err(io::Error::other(format!("it needs an alignment of {block} bytes")));
        }
        syscalls::set_direct(&self.file, true)?;
        // Some drivers take any address, but only while no sector straddles two pages.
        let memory = memory.max(block.min(MIN_BLOCK));
        self.alignment = Alignment { block: block.max(MIN_BLOCK), memory };
        self.direct = AtomicBool::new(true);
        Ok(())
    }

    /// Gives up direct I/O if `error`, the answer to a direct read or write, is a refusal of it.
    /// Returns whether the I/O is worth another try.
    pub(super) fn fall_back(&self, error: &io::Error) -> bool {
        // `EFAULT` is the answer for driver memory whose pages the kernel can't pin.
        let refused =
            matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP | libc::EFAULT));
        if !refused || syscalls::set_direct(&self.file, false).is_err() {
            return false;
        }
        self.direct.store(false, Ordering::Relaxed);
        self.note_buffered(error);
        true
    }

    pub(super) fn note_buffered(&self, why: &dyn Display) {
        self.fallbacks.note(FallbackKind::BufferedIo, format!("{}: {why}", self.path.display()));
    }

    pub(super) fn open_for(&self, device: &Device) -> device_backend::Result<()> {
        device.direct_file(self.file.as_fd()).map(|file| _ = self.for_device.set(file))
    }

    pub(super) fn for_device(&self) -> Option<&DirectFile> {
        self.for_device.get()
    }

    pub(super) fn is_direct(&self) -> bool {
        self.direct.load(Ordering::Relaxed)
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn alignment(&self) -> Alignment {
        self.alignment
    }
}

impl Drop for DataFile {
    /// The last copy in a file may go under the store's lock, where no driver is called.
    fn drop(&mut self) {
        self.for_device.take().into_iter().for_each(drop_later);
    }
}
