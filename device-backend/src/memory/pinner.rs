//! Pinning several pieces of memory at once.

use std::{mem, sync::Arc};

use super::{
    mapping::Mapping,
    populate::{Helpers, Populating},
};
use crate::{Device, Error, PinnedMemory, Result, process::Birth};

/// Pins several pieces of memory faster than [`Device::pinned`] does, by faulting in the pages of later
/// pieces while an earlier piece is registered.
///
/// [`start`](Self::start) makes other threads fault in a piece's pages, in the order of the calls.
/// [`Pinning::finish`] registers the piece with the driver, which handles one piece at a time. So start
/// every piece first, and then finish and use each in turn. An idle pinner has no threads.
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

/// Memory that a [`Pinner`] has started to pin. Dropping it frees the memory.
#[derive(Debug)]
#[must_use = "the memory is pinned by `finish`"]
pub struct Pinning {
    /// Declared first, so that the helper threads stop before the mapping is dropped.
    pages: Option<Populating>,
    mapping: Option<Mapping>,
    len: usize,
    device: Device,
    birth: Birth,
}

impl Pinner {
    /// Makes a pinner for memory that `device` will read and write.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), helpers: Helpers::on(device.node()), birth: Birth::now() }
    }

    /// Starts to pin `len` bytes, and returns at once.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if the host can't map that many bytes.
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
    /// Faults in the pages that are still missing, and registers the memory with the driver.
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
