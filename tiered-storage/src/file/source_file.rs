//! A file that we were lent and only read, such as a shard of a checkpoint.

use std::{
    fs::{File, Metadata},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::Path,
    sync::Arc,
};

use super::{changes::Baseline, data_file::DataFile, sums};
use crate::{
    Error, Result,
    fallback::{FallbackKind, Fallbacks},
};

/// A read-only file, which must stay as it was.
#[derive(Debug)]
pub(crate) struct SourceFile {
    data: Arc<DataFile>,
    baseline: Baseline,
}

impl SourceFile {
    pub(super) fn new(
        file: File,
        path: &Path,
        baseline: Baseline,
        has_checksums: bool,
        direct: bool,
        fallbacks: &Arc<Fallbacks>,
    ) -> Result<Self> {
        let status = file.metadata().map_err(|error| Error::io("inspect", path, error))?;
        let own = reopen(&file, path, &status)
            .map(|own| DataFile::new(own, path, direct, fallbacks))
            .map_err(|error| format!("can't open it a second time: {error}"))
            .and_then(|data| match data.alignment().block {
                // Reads in larger blocks would be cut elsewhere than the checksums are.
                block if has_checksums && block != sums::BLOCK => {
                    Err(format!("its checksums don't suit blocks of {block} bytes"))
                }
                _ => Ok(data),
            });
        let data = own.unwrap_or_else(|why| {
            let data = DataFile::new(file, path, false, fallbacks);
            if direct {
                data.note_buffered(&why);
            }
            data
        });
        if let Some(error) = baseline.why_unwatched() {
            let limits = "see the limits in /proc/sys/fs/inotify";
            let reason = format!("can't watch {}: {error}; {limits}", path.display());
            fallbacks.note(FallbackKind::Unwatched, reason);
        }
        Ok(Self { data: Arc::new(data.shared()), baseline })
    }

    pub(super) fn data(&self) -> &Arc<DataFile> {
        &self.data
    }

    /// Fails if the file, as it was opened, ends inside the range.
    pub(super) fn check_range(&self, offset: u64, len: usize) -> Result<()> {
        let (end, size) = (offset.saturating_add(len as u64), self.baseline.size());
        if end <= size {
            return Ok(());
        }
        Err(self.changed(format!("it has {size} bytes, and {end} are needed")))
    }

    /// Fails if the file was modified in place since it was opened.
    pub(super) fn check_unchanged(&self) -> Result<()> {
        let change = self.baseline.change(self.data.file());
        let change = change.map_err(|error| Error::io("inspect", self.data.path(), error))?;
        change.map_or(Ok(()), |change| Err(self.changed(change)))
    }

    fn changed(&self, change: String) -> Error {
        Error::FileChanged { path: self.data.path().to_owned(), change }
    }
}

/// Opens the same inode with a description of its own, whose flags we are free to change.
pub(super) fn reopen(file: &File, path: &Path, status: &Metadata) -> io::Result<File> {
    let open = |path: &Path| {
        let same = |other: Metadata| (other.dev(), other.ino()) == (status.dev(), status.ino());
        // Looking first keeps us from opening a FIFO or a device that has taken the name.
        if same(path.metadata()?) {
            let own = File::open(path)?;
            if same(own.metadata()?) {
                return Ok(own);
            }
        }
        Err(io::Error::other("another file has taken its name"))
    };
    // The link in `/proc` follows the inode through renames; the name serves where there is none.
    open(Path::new(&format!("/proc/self/fd/{}", file.as_raw_fd()))).or_else(|_| open(path))
}
