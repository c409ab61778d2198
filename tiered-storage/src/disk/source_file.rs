//! A file that we were lent and only read, such as a shard of a checkpoint.

use std::{
    fs::{File, Metadata},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::Path,
    sync::Arc,
};

use super::data_file::DataFile;
use crate::{Error, Result, fallback::Fallbacks};

/// A read-only file, with the size and modification time that it must keep.
#[derive(Debug)]
pub(crate) struct SourceFile {
    data: Arc<DataFile>,
    size: u64,
    modified: (i64, i64),
}

impl SourceFile {
    pub(super) fn new(
        file: File,
        path: &Path,
        direct: bool,
        fallbacks: &Arc<Fallbacks>,
    ) -> Result<Self> {
        let status = file.metadata().map_err(|error| Error::io("inspect", path, error))?;
        let data = match reopen(&file, path, &status) {
            Ok(own) => DataFile::new(own, path, direct, fallbacks),
            Err(error) => {
                let data = DataFile::new(file, path, false, fallbacks);
                if direct {
                    data.note_buffered(&format_args!("can't open it a second time: {error}"));
                }
                data
            }
        };
        Ok(Self { data: Arc::new(data), size: status.len(), modified: modified(&status) })
    }

    pub(super) fn data(&self) -> &Arc<DataFile> {
        &self.data
    }

    /// Fails if the file, as it was opened, ends inside the range.
    pub(super) fn check_range(&self, offset: u64, len: usize) -> Result<()> {
        let end = offset.saturating_add(len as u64);
        if end <= self.size {
            return Ok(());
        }
        Err(self.changed(format!("it has {} bytes, and {end} are needed", self.size)))
    }

    /// Fails if the file was modified in place since it was opened.
    pub(super) fn check_unchanged(&self) -> Result<()> {
        let status = self.data.file().metadata();
        let status = status.map_err(|error| Error::io("inspect", self.data.path(), error))?;
        let (before, now) = (self.modified, modified(&status));
        if status.len() != self.size {
            Err(self.changed(format!("its size went from {} to {} bytes", self.size, status.len())))
        } else if now != before {
            Err(self.changed(format!(
                "its modification time went from {}.{:09} to {}.{:09}",
                before.0, before.1, now.0, now.1
            )))
        } else {
            Ok(())
        }
    }

    fn changed(&self, change: String) -> Error {
        Error::FileChanged { path: self.data.path().to_owned(), change }
    }
}

fn modified(status: &Metadata) -> (i64, i64) {
    (status.mtime(), status.mtime_nsec())
}

/// Opens the same inode with a description of its own, whose flags we are free to change.
fn reopen(file: &File, path: &Path, status: &Metadata) -> io::Result<File> {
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
