//! The peer's side of a shared pool.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use shm_core::Segment;

use super::table::{BlockHandle, Table, check_bounds};
use crate::pool::arena::lock;
use crate::{Error, Result};

/// Turns other processes' [`BlockHandle`]s into views of their blocks.
///
/// It keeps the segments that it has attached to, so keep one and use it for every handle. One that
/// its pool has let go of is dropped when the next is attached.
#[derive(Debug, Default)]
pub struct Resolver {
    segments: Mutex<HashMap<u128, Segment>>,
}

impl Resolver {
    /// One that knows no segment yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes known a segment that a pool was laid [over](crate::PoolBuilder::over), which can't be
    /// found by its handles alone.
    pub fn add(&self, segment: Segment) {
        lock(&self.segments).insert(segment.id(), segment);
    }

    /// The block that `handle` names, or [`Error::Stale`] if it has been dropped.
    pub fn resolve(&self, handle: BlockHandle) -> Result<SharedView> {
        if handle == BlockHandle::EMPTY {
            return Ok(SharedView { segment: None, handle });
        }
        let known = lock(&self.segments).get(&handle.segment).cloned();
        let view =
            SharedView { segment: Some(known.map_or_else(|| self.attach(&handle), Ok)?), handle };
        view.confirm().map(|()| view)
    }

    fn attach(&self, handle: &BlockHandle) -> Result<Segment> {
        let name = format!("{:032x}", handle.segment);
        let segment = match Segment::attach(&name, Duration::ZERO) {
            Err(shm_core::Error::NotFound { .. }) => return Err(stale(handle)),
            other => other?,
        };
        let mut segments = lock(&self.segments);
        // One that was added may be waiting for its pool still.
        segments.retain(|_, known| known.name().is_none() || Table(known).is_in_use());
        segments.insert(handle.segment, segment.clone());
        Ok(segment)
    }
}

fn stale(handle: &BlockHandle) -> Error {
    Error::Stale { offset: handle.offset, len: handle.len }
}

/// Another process's block. The view keeps the memory mapped, but doesn't keep the block its owner's.
#[derive(Debug, Clone)]
pub struct SharedView {
    /// `None` for an empty block.
    segment: Option<Segment>,
    handle: BlockHandle,
}

impl SharedView {
    /// The block's length.
    pub fn len(&self) -> usize {
        self.handle.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies the bytes at `offset` into `to`. If the block is dropped before the copy has ended,
    /// this gives [`Error::Stale`], and `to` holds unspecified bytes.
    pub fn read(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        self.access(offset, to.len(), |segment, at| segment.read(at, to))
    }

    /// Copies `from` to the bytes at `offset`, unless the block has been dropped.
    ///
    /// The owner must keep the block until this has returned. If it doesn't, the result is
    /// [`Error::Stale`], but some bytes may have reached the memory's next owner.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.access(offset, from.len(), |segment, at| segment.write(at, from))
    }

    /// The segment that the block lies in, and its offset there: for atomics, raw access, and
    /// registering with a device. An empty block has none.
    pub fn place(&self) -> Option<(&Segment, usize)> {
        Some((self.segment.as_ref()?, self.handle.offset))
    }

    /// Fails with [`Error::Stale`] once the block has been dropped.
    pub fn confirm(&self) -> Result<()> {
        let is_alive = self.segment.iter().all(|segment| Table(segment).confirms(&self.handle));
        is_alive.then_some(()).ok_or_else(|| stale(&self.handle))
    }

    fn access(
        &self,
        offset: usize,
        len: usize,
        copy: impl FnOnce(&Segment, usize) -> shm_core::Result<()>,
    ) -> Result<()> {
        check_bounds(offset, len, self.len())?;
        self.confirm()?;
        self.place().map_or(Ok(()), |(segment, start)| copy(segment, start + offset))?;
        self.confirm()
    }
}
