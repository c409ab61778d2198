//! A file in which the caller says where each item goes, and keeps the checksums.

use std::{fs::File, io, path::Path, sync::Arc};

use super::{
    Checksums, Disk, Done, FileCopy, Memory, data_file::DataFile, reactor::Message, syscalls,
};

#[derive(Debug, Clone)]
pub(crate) struct PlacedFile(Arc<DataFile>);

impl PlacedFile {
    /// Items start at multiples of this. A write pads them to the next with zeros.
    pub(crate) const BLOCK: usize = 4096;

    /// `len` bytes from `offset`, with a checksum for each chunk of them if they are to be loaded.
    pub(crate) fn place(&self, offset: u64, len: usize, checksums: &[u32]) -> FileCopy {
        FileCopy::placed(Arc::clone(&self.0), offset, len, checksums)
    }

    /// How much more the file may take once it has `size` bytes.
    pub(crate) fn room(&self, size: u64) -> u64 {
        syscalls::room(self.0.file(), size)
    }

    /// Extends the file over a range, and reserves its blocks where the file system can.
    pub(crate) fn extend(&self, offset: u64, len: u64) -> io::Result<()> {
        syscalls::extend(self.0.file(), offset, len)
    }

    pub(crate) fn file(&self) -> &File {
        self.0.file()
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Disk {
    /// The flags of `file` may be changed.
    pub(crate) fn placed(&self, file: File, path: &Path) -> PlacedFile {
        // A direct write of a larger block would cover the item's neighbours.
        let fits = syscalls::direct_alignment(&file).is_none_or(|it| it.0 <= PlacedFile::BLOCK);
        PlacedFile(Arc::new(DataFile::new(file, path, self.direct_io && fits, &self.fallbacks)))
    }

    /// Writes each memory to its [place](PlacedFile::place), then calls `done` on the reactor's thread
    /// with the checksums of each. The device must not be making the calls on files itself.
    ///
    /// # Safety
    ///
    /// As for [`spill`](Self::spill).
    pub(crate) unsafe fn overwrite(
        &self,
        items: Vec<(FileCopy, Memory)>,
        done: Done<Vec<Checksums>>,
    ) {
        self.mailbox.post(Message::Overwrite(items, done));
    }
}
