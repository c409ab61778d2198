//! The handle to a segment.

use std::{
    fmt,
    fs::File,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Mutex, PoisonError, atomic::Ordering::Acquire},
};

use crate::{
    Result, SegmentBuilder,
    error::failed,
    header::{EXPECTED, Header, NEXT_SLOT, UNLIMITED},
    holder::{self, Locks},
    mapping::Mapping,
    name::Name,
};

/// Memory that several processes share. It lives until its last holder is gone.
///
/// Each call to [`create`](SegmentBuilder::create), [`attach`](Self::attach),
/// [`attach_again`](Self::attach_again) or [`from_fd`](Self::from_fd) makes one holder. Clones are
/// cheap, and count as the same holder. Dropping the last clone of the creator's handle removes the
/// name.
///
/// A forked child can use the memory through the handles that it inherits, but doesn't count as a
/// holder. Nothing changes for the holders when it drops a handle or exits.
#[derive(Clone)]
pub struct Segment(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    /// Holds no lock, so it sees every holder's, and can be passed on.
    pub(crate) file: File,
    pub(crate) header: Header,
    pub(crate) mapping: Mapping,
    pub(crate) name: Option<Name>,
    pub(crate) is_creator: bool,
    has_huge_pages: bool,
    locks: Locks,
    /// A lock on a file doesn't keep one holder's own threads apart.
    removing: Mutex<()>,
}

impl Inner {
    /// Maps the file and becomes a holder, unless the segment is being reclaimed.
    pub(crate) fn hold(file: File, header: Header, name: Option<Name>) -> Result<Option<Self>> {
        let mapping = Mapping::new(&file, header)
            .map_err(failed(format_args!("map {} bytes", header.file_len())))?;
        let locks = Locks::new(&file).map_err(failed("open a segment again through /proc"))?;
        if !locks.hold(mapping.field::<NEXT_SLOT>()).map_err(failed("lock a segment"))? {
            return Ok(None);
        }
        let warn =
            |error: &_| tracing::warn!(%error, "a segment got no huge pages, and uses small ones");
        let has_huge_pages = header.huge_pages && mapping.collapse().inspect_err(warn).is_ok();
        let removing = Mutex::new(());
        Ok(Some(Self {
            file,
            header,
            mapping,
            name,
            is_creator: false,
            has_huge_pages,
            locks,
            removing,
        }))
    }

    pub(crate) fn remove_name(&self) -> Result<()> {
        let Some(name) = self.name.as_ref().filter(|_| !self.locks.is_inherited()) else {
            return Ok(());
        };
        let _removing = self.removing.lock().unwrap_or_else(PoisonError::into_inner);
        name.remove(&self.file, &self.locks)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.is_creator
            && let Err(error) = self.remove_name()
        {
            tracing::warn!(%error, "a segment's name is left for the next create or sweep");
        }
    }
}

impl Segment {
    /// Returns a builder for a segment of `len` bytes.
    pub fn builder(len: usize) -> SegmentBuilder {
        SegmentBuilder::new(len)
    }

    pub(crate) fn new(inner: Inner) -> Self {
        Self(Arc::new(inner))
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.0.header.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A random number that identifies the segment. It is the same for all its holders.
    pub fn id(&self) -> u128 {
        self.0.header.id
    }

    /// The name that it was created or attached under, even if that has been removed.
    pub fn name(&self) -> Option<&str> {
        self.0.name.as_ref().map(Name::as_str)
    }

    /// How many holders are alive now, in all processes.
    pub fn holders(&self) -> Result<usize> {
        holder::count(&self.0.file).map_err(failed("count a segment's holders"))
    }

    /// Whether the holder that created the segment is still alive.
    pub fn is_creator_alive(&self) -> Result<bool> {
        holder::has_creator(&self.0.file).map_err(failed("look for a segment's creator"))
    }

    /// How many of the [expected](SegmentBuilder::expect_peers) peers have yet to attach.
    pub fn expected_peers(&self) -> Option<u32> {
        Some(self.0.mapping.field::<EXPECTED>().load(Acquire)).filter(|&count| count != UNLIMITED)
    }

    /// Removes the name, so that nobody else can attach and a new segment can take it.
    ///
    /// It does nothing if the name has gone or has passed to a newer segment, and in a forked child.
    pub fn remove_name(&self) -> Result<()> {
        self.0.remove_name()
    }

    /// Whether huge pages were asked for and the kernel gave them, which needs Linux 6.1. If it didn't,
    /// a warning is logged and the segment uses small pages.
    pub fn has_huge_pages(&self) -> bool {
        self.0.has_huge_pages
    }

    /// Whether this process is a forked child of the holder.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.0.locks.is_inherited()
    }
}

/// The descriptor to pass to a peer. It is closed on `exec`.
impl AsFd for Segment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.file.as_fd()
    }
}

impl fmt::Debug for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Segment").field("name", &self.name()).field("len", &self.len()).finish()
    }
}
