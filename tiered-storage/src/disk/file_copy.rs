//! One buffer's bytes on disk.

use std::{ops::Range, sync::Arc};

use smallvec::SmallVec;

use super::{CHUNK, data_file::DataFile, source_file::SourceFile, spill_file::SpillExtent};
use crate::{Error, Result};

/// The CRC-32 of each [`CHUNK`] bytes of an item.
pub(super) type Checksums = SmallVec<[u32; 4]>;

/// One buffer's bytes on disk. The last drop of a spilled one frees its extent, with no I/O.
#[derive(Debug, Clone)]
pub(crate) struct FileCopy(Arc<Place>);

#[derive(Debug)]
enum Place {
    /// A spill of no bytes, which needs no file.
    Empty,
    Lent {
        source: Arc<SourceFile>,
        offset: u64,
        len: usize,
    },
    Spilled {
        extent: SpillExtent,
        checksums: Checksums,
    },
    /// It keeps all of the whole on disk.
    Slice {
        whole: FileCopy,
        range: Range<usize>,
    },
}

impl FileCopy {
    /// A range of a file that is never written to.
    pub(crate) fn lent(source: Arc<SourceFile>, offset: u64, len: usize) -> Self {
        Self(Arc::new(Place::Lent { source, offset, len }))
    }

    pub(super) fn spilled(extent: Option<SpillExtent>, checksums: Checksums) -> Self {
        Self(Arc::new(extent.map_or(Place::Empty, |extent| Place::Spilled { extent, checksums })))
    }

    /// A part that is loaded and verified as the whole would be. `range` must start at a multiple
    /// of [`CHUNK`], and end at one or at the end.
    #[cfg_attr(not(test), allow(dead_code))]
    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        let Range { start, end } = range;
        assert!(
            start.is_multiple_of(CHUNK)
                && (start..=self.len()).contains(&end)
                && (end.is_multiple_of(CHUNK) || end == self.len()),
            "{range:?} doesn't cut {} bytes between chunks",
            self.len()
        );
        Self(Arc::new(Place::Slice { whole: self.clone(), range }))
    }

    pub(super) fn source(&self) -> Option<&Arc<SourceFile>> {
        match &*self.0 {
            Place::Lent { source, .. } => Some(source),
            Place::Slice { whole, .. } => whole.source(),
            _ => None,
        }
    }

    pub(super) fn len(&self) -> usize {
        match &*self.0 {
            Place::Empty => 0,
            Place::Lent { len, .. } => *len,
            Place::Spilled { extent, .. } => extent.len(),
            Place::Slice { range, .. } => range.len(),
        }
    }

    /// The file and the offset in it.
    pub(super) fn location(&self) -> Option<(&Arc<DataFile>, u64)> {
        match &*self.0 {
            Place::Empty => None,
            Place::Lent { source, offset, .. } => Some((source.data(), *offset)),
            Place::Spilled { extent, .. } => Some(extent.location()),
            Place::Slice { whole, range } => {
                whole.location().map(|(file, at)| (file, at.saturating_add(range.start as u64)))
            }
        }
    }

    /// Holds the piece that starts at byte `at` against its checksum, if it has one.
    pub(super) fn verify(&self, at: usize, piece: &[u8]) -> Result<()> {
        let (extent, checksums) = match &*self.0 {
            Place::Spilled { extent, checksums } => (extent, checksums),
            Place::Slice { whole, range } => return whole.verify(range.start + at, piece),
            Place::Empty | Place::Lent { .. } => return Ok(()),
        };
        let (expected, found) = (checksums[at / CHUNK], crc32fast::hash(piece));
        if found == expected {
            return Ok(());
        }
        let (file, start) = extent.location();
        let offset = start + at as u64;
        Err(Error::Corrupt { path: file.path().to_owned(), offset, expected, found })
    }
}
