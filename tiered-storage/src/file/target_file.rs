//! A file of the caller's that is written from its start to its end.

use std::{
    fs::File,
    io,
    ops::Range,
    os::{fd::AsRawFd, unix::fs::FileExt},
    path::Path,
    sync::Arc,
};

use super::{data_file::DataFile, spill::write_error, sums::Tally, syscalls};
use crate::{Result, fallback::Fallbacks};

/// An empty file that is to hold `len` bytes.
#[derive(Debug, Clone)]
pub(crate) struct TargetFile {
    pub(super) data: Arc<DataFile>,
    pub(super) tally: Arc<Tally>,
    len: u64,
}

impl TargetFile {
    /// Takes the disk space for all of it, so that a full disk shows before any byte is moved.
    pub(super) fn new(
        file: File,
        path: &Path,
        len: u64,
        summed: Vec<Range<u64>>,
        direct: bool,
        fallbacks: &Arc<Fallbacks>,
    ) -> Result<Self> {
        let data = Arc::new(DataFile::new(mappable(file), path, direct, fallbacks));
        let (file, padded) = (data.file(), len.next_multiple_of(data.alignment().block as u64));
        let reserved = if padded > syscalls::room(file, 0) {
            Err(io::ErrorKind::StorageFull.into())
        } else {
            syscalls::extend(file, 0, padded)
        };
        reserved.map_err(|error| write_error(&data, len, error))?;
        Ok(Self { data, tally: Arc::new(Tally::new(summed)), len })
    }

    /// The checksums that were asked for, once every write has ended.
    pub(crate) fn checksums(&self) -> Vec<u32> {
        self.tally.sums()
    }

    /// Writes `head` over the start, cuts the padding off, and waits until the disk has everything.
    pub(crate) fn finish(&self, head: &[u8]) -> Result<()> {
        let file = self.data.file();
        // `head` may lie anywhere in memory, and end inside one of the disk's blocks.
        let buffered =
            if self.data.is_direct() { syscalls::set_direct(file, false) } else { Ok(()) };
        let synced = buffered
            .and_then(|()| file.write_all_at(head, 0))
            .and_then(|()| file.set_len(self.len))
            .and_then(|()| file.sync_all());
        synced.map_err(|error| write_error(&self.data, self.len, error))
    }
}

/// Many cores write a file in RAM through a mapping, for which it must be open for reading too.
fn mappable(file: File) -> File {
    if !syscalls::file_system(&file).is_ok_and(|system| system.in_ram) {
        return file;
    }
    let link = format!("/proc/self/fd/{}", file.as_raw_fd());
    File::options().read(true).write(true).open(link).unwrap_or(file)
}
