//! Pinning several pieces of memory at once.

use std::{mem, sync::Arc};

use super::{
    mapping::Mapping,
    populate::{Helpers, Populating},
};
use crate::{Device, Error, PinnedMemory, Result, process::Birth};

/// Pins memory as [`Device::pinned`] does, in two halves that overlap from piece to piece.
///
/// [`start`](Self::start) has other cores fetch a piece's pages, in the order of the calls.
/// [`Pinning::finish`] registers them with the driver, which takes one piece at a time. So start
/// every piece, and then finish and use each in turn. An idle pinner has no threads.
///
/// ```
/// # use device_backend::{Device, Pinner, Result};
/// let pinner = Pinner::new(&Device::auto()?);
/// let pieces: Vec<_> = (0..4).map(|_| pinner.start(16 << 20)).collect::<Result<_>>()?;
/// for piece in pieces {
///     piece.finish()?.fill(7);
/// }
/// # Ok::<(), device_backend::Error>(())
/// ```
#[derive(Debug)]
pub struct Pinner {
    device: Device,
    helpers: Arc<Helpers>,
    birth: Birth,
}

/// Memory that a [`Pinner`] has started on. Dropping it gives the memory back.
#[derive(Debug)]
#[must_use = "the memory is pinned by `finish`"]
pub struct Pinning {
    /// It goes before the mapping, which helpers touch until then.
    pages: Option<Populating>,
    mapping: Option<Mapping>,
    len: usize,
    device: Device,
    birth: Birth,
}

impl Pinner {
    /// For memory that `device` reads and writes.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), helpers: Helpers::on(device.node()), birth: Birth::now() }
    }

    /// Starts on `len` bytes, and returns at once.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if the host refuses even the addresses.
    pub fn start(&self, len: usize) -> Result<Pinning> {
        check_process(self.birth)?;
        let mut mapping = Mapping::new(len.max(1))?;
        mapping.hide_from_children()?;
        let range = mapping.range();
        self.device.node().inspect(|node| node.prefer_for(range));
        // SAFETY: the mapping is new, and the result keeps it for longer than `pages`.
        let pages = unsafe { self.helpers.start(range.cast().as_ptr(), range.len()) };
        let (device, birth) = (self.device.clone(), self.birth);
        Ok(Pinning { pages: Some(pages), mapping: Some(mapping), len, device, birth })
    }
}

impl Pinning {
    /// Fetches the pages that are still missing, and registers the memory.
    ///
    /// # Errors
    ///
    /// As for [`Device::pinned`].
    pub fn finish(mut self) -> Result<PinnedMemory> {
        check_process(self.birth)?;
        self.pages.take().map_or(Ok(()), Populating::finish)?;
        let mapping = self.mapping.take().expect("only this call takes the mapping");
        PinnedMemory::register(&self.device, mapping, self.len)
    }
}

impl Drop for Pinning {
    fn drop(&mut self) {
        // A forked child would wait for helpers that it doesn't have.
        if self.birth.is_inherited() {
            mem::forget(self.pages.take());
        }
    }
}

fn check_process(birth: Birth) -> Result<()> {
    if birth.is_inherited() {
        return Err(Error::Invalid("a forked child can't use its parent's pinner".into()));
    }
    Ok(())
}
