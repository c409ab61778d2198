//! One buffer's bytes on disk.

use std::{ops::Range, path::Path, sync::Arc};

use smallvec::SmallVec;

use super::{
    CHUNK, data_file::DataFile, rows::Rows, selection::Selection, source_file::SourceFile,
    spill::Stripes, sums,
};
use crate::{Error, Result};

/// The CRC-32 of each chunk of an item, or none if the device or another program wrote it.
pub(crate) type Checksums = SmallVec<[u32; 4]>;

/// One buffer's bytes on disk. The last drop of a spilled one frees its extent, with no I/O.
#[derive(Debug, Clone)]
pub(crate) struct FileCopy(Arc<Backing>);

#[derive(Debug)]
enum Backing {
    Lent {
        source: Arc<SourceFile>,
        offset: u64,
        len: usize,
        checksums: Checksums,
    },
    Spilled {
        stripes: Stripes,
        checksums: Checksums,
    },
    /// Its owner chose the place, and keeps the checksums. It starts at a block.
    #[cfg_attr(not(feature = "cache"), expect(dead_code))]
    Placed {
        file: Arc<DataFile>,
        offset: u64,
        len: usize,
        checksums: Checksums,
    },
    /// A range of another copy, all of which it keeps on disk.
    Slice {
        whole: FileCopy,
        range: Range<usize>,
    },
    /// Each of its bytes is the target of one row. A job takes it apart, so it has no place or checksum
    /// of its own.
    Derived {
        selections: Box<[Arc<Selection>]>,
        len: usize,
    },
}

impl FileCopy {
    /// A range of a file that is never written to.
    pub(crate) fn lent(source: Arc<SourceFile>, offset: u64, len: usize) -> Self {
        Self::saved(source, offset, len, Vec::new())
    }

    /// [`lent`](Self::lent), with a checksum for each of its [`pieces`](sums::pieces) or for none.
    pub(crate) fn saved(
        source: Arc<SourceFile>,
        offset: u64,
        len: usize,
        checksums: Vec<u32>,
    ) -> Self {
        Self(Arc::new(Backing::Lent { source, offset, len, checksums: checksums.into() }))
    }

    pub(super) fn spilled(stripes: Stripes, checksums: Checksums) -> Self {
        Self(Arc::new(Backing::Spilled { stripes, checksums }))
    }

    #[cfg(feature = "cache")]
    pub(super) fn placed(file: Arc<DataFile>, offset: u64, len: usize, checksums: &[u32]) -> Self {
        Self(Arc::new(Backing::Placed { file, offset, len, checksums: checksums.into() }))
    }

    /// A copy of `len` bytes, which each part takes from its own. No two targets may overlap.
    pub(crate) fn derived(len: usize, parts: impl IntoIterator<Item = (Self, Rows)>) -> Self {
        let selections = Selection::of(parts);
        let rows = || selections.iter().flat_map(|it| it.all());
        assert!(
            rows().all(|it| it.target().end <= len)
                && rows().map(Rows::bytes).sum::<usize>() == len,
            "the rows don't fill {len} bytes"
        );
        Self(Arc::new(Backing::Derived { selections, len }))
    }

    /// Any range of its bytes. A load of that reads and verifies all that is under a checksum with them.
    pub(crate) fn part(&self, range: Range<usize>) -> Self {
        if range == (0..self.len()) {
            return self.clone();
        }
        let rows = (!range.is_empty()).then(|| Rows::run(range.start, 0, range.len()));
        Self::derived(range.len(), rows.map(|rows| (self.clone(), rows)))
    }

    /// `None` unless it is derived.
    pub(super) fn selections(&self) -> Option<&[Arc<Selection>]> {
        match &*self.0 {
            Backing::Derived { selections, .. } => Some(selections),
            _ => None,
        }
    }

    /// The same for its clones, and for no other copy while it lives.
    pub(super) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// The file and the offset of its first byte, if it has one.
    pub(crate) fn start(&self) -> Option<(&Path, u64)> {
        let (whole, at) = match self.selections() {
            Some(selections) => selections.iter().find_map(|selection| {
                Some((&selection.whole, selection.all().find(|it| it.to == 0)?.from))
            })?,
            None => (self, 0),
        };
        whole.locate(at).map(|(file, offset, _)| (file.path(), offset))
    }

    /// The least range around `part` that is cut only between checksums.
    pub(crate) fn widen(&self, part: &Range<usize>) -> Range<usize> {
        if self.checksum(0).is_none() {
            return part.clone();
        }
        let lead = self.lead();
        let start = ((part.start + lead) / CHUNK * CHUNK).saturating_sub(lead);
        start..((part.end + lead).next_multiple_of(CHUNK) - lead).min(self.len())
    }

    /// By how much its first chunk falls short of a whole one.
    fn lead(&self) -> usize {
        match &*self.0 {
            Backing::Lent { offset, .. } => sums::lead(*offset),
            Backing::Spilled { .. } | Backing::Placed { .. } | Backing::Derived { .. } => 0,
            Backing::Slice { whole, range } => (whole.lead() + range.start) % CHUNK,
        }
    }

    /// A part that is loaded and verified as the whole would be. [`widen`](Self::widen) must leave
    /// `range` as it is.
    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        assert!(
            (range.start..=self.len()).contains(&range.end) && self.widen(&range) == range,
            "{range:?} doesn't cut {} bytes between chunks",
            self.len()
        );
        match self.selections() {
            Some(_) => self.part(range),
            None => Self(Arc::new(Backing::Slice { whole: self.clone(), range })),
        }
    }

    pub(super) fn source(&self) -> Option<&Arc<SourceFile>> {
        match &*self.0 {
            Backing::Lent { source, .. } => Some(source),
            Backing::Slice { whole, .. } => whole.source(),
            Backing::Spilled { .. } | Backing::Placed { .. } | Backing::Derived { .. } => None,
        }
    }

    pub(crate) fn len(&self) -> usize {
        match &*self.0 {
            Backing::Lent { len, .. }
            | Backing::Placed { len, .. }
            | Backing::Derived { len, .. } => *len,
            Backing::Spilled { stripes, .. } => stripes.len(),
            Backing::Slice { range, .. } => range.len(),
        }
    }

    /// The file and the offset of byte `at`, and how many of the copy's bytes follow it there.
    pub(super) fn locate(&self, at: usize) -> Option<(&Arc<DataFile>, u64, usize)> {
        let left = self.len().checked_sub(at).filter(|&left| left > 0)?;
        match &*self.0 {
            Backing::Lent { source, offset, .. } => {
                Some((source.data(), offset.saturating_add(at as u64), left))
            }
            Backing::Spilled { stripes, .. } => stripes.locate(at),
            Backing::Placed { file, offset, .. } => Some((file, offset + at as u64, left)),
            Backing::Slice { whole, range } => whole
                .locate(range.start + at)
                .map(|(file, offset, run)| (file, offset, run.min(left))),
            Backing::Derived { .. } => None,
        }
    }

    /// The checksum of the chunk that starts at byte `at`, if it has one.
    pub(super) fn checksum(&self, at: usize) -> Option<u32> {
        match &*self.0 {
            Backing::Lent { checksums, .. }
            | Backing::Spilled { checksums, .. }
            | Backing::Placed { checksums, .. } => {
                checksums.get((self.lead() + at) / CHUNK).copied()
            }
            Backing::Slice { whole, range } => whole.checksum(range.start + at),
            Backing::Derived { .. } => None,
        }
    }

    /// Compares `found` with the checksum of the piece that starts at byte `at`, if it has one.
    pub(super) fn verify(&self, at: usize, found: u32) -> Result<()> {
        let Some(expected) = self.checksum(at) else { return Ok(()) };
        if found == expected {
            return Ok(());
        }
        let (path, offset) =
            self.locate(at).map(|(file, at, _)| (file.path().to_owned(), at)).unwrap_or_default();
        Err(match self.source() {
            Some(_) => Error::corrupt_save(path, offset, expected, found),
            None => Error::Corrupt {
                path,
                offset,
                expected,
                found,
                advice: "check the disk that it was spilled to",
            },
        })
    }
}
