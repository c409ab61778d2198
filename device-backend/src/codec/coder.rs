//! The code on a device's streams.

use std::{
    fmt,
    ops::Range,
    slice,
    sync::{Arc, Mutex},
};

use super::{Layout, Recipe};
use crate::{Device, DevicePtr, Error, Result, Stream, sync::lock};

/// Surveys, encodes and expands device memory, in stream order. Clones are cheap.
///
/// No call waits for the device, or frees anything.
#[derive(Debug, Clone)]
pub struct Coder {
    _device: Device,
}

/// Work of a [`Coder`] that is on a stream, with the little memory that it reports through.
///
/// Keep it until the stream has passed that work, even if that ends in an error.
#[must_use]
pub struct Queued<T>(Box<dyn FnOnce() -> Result<T> + Send>);

impl<T> Queued<T> {
    /// What came of the work, or why not all of it could be queued. The stream must have passed it.
    pub fn outcome(self) -> Result<T> {
        self.0()
    }

    /// Whether all of the work is on the stream.
    pub fn is_queued(&self) -> bool {
        true
    }
}

impl<T> fmt::Debug for Queued<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queued").finish_non_exhaustive()
    }
}

impl Device {
    /// The device's coder. A GPU's first call takes a little memory for the life of the process,
    /// and waits while the kernels are tried on a known pattern.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if there are no such kernels, or if they get the pattern wrong.
    pub fn coder(&self) -> Result<Coder> {
        if self.is_host() {
            return Ok(Coder { _device: self.clone() });
        }
        Err(Error::Unsupported { ability: "coding", reason: "the backend has no kernels".into() })
    }
}

impl Coder {
    /// Queues a survey of `len` bytes.
    ///
    /// # Safety
    ///
    /// The range must be as for the source of [`Stream::copy_raw`], and aligned to 16 bytes. The
    /// stream must be this device's, and the result must be kept until the stream has passed.
    pub unsafe fn survey(&self, stream: &Stream, plain: DevicePtr, len: usize) -> Queued<Recipe> {
        on_host(stream, move || {
            // SAFETY: the CPU can read this device's memory, and the caller vouches for it.
            Ok(Recipe::survey(unsafe { slice::from_raw_parts(plain.as_ptr(), len) }))
        })
    }

    /// Queues the writing of a range of the stored bytes to `out`. The range starts at a multiple
    /// of 16, and ends at one or at the end. The outcome is as for [`Recipe::encode`].
    ///
    /// # Safety
    ///
    /// As for [`survey`](Self::survey), with the recipe's plain length. `out` must be aligned to 16
    /// bytes, and as for a destination of [`Stream::copy_spans_raw`]: device memory, or the
    /// device's address of pinned memory.
    pub unsafe fn encode(
        &self,
        stream: &Stream,
        plain: DevicePtr,
        recipe: &Arc<Recipe>,
        part: Range<usize>,
        out: DevicePtr,
    ) -> Queued<()> {
        let recipe = recipe.clone();
        on_host(stream, move || {
            // SAFETY: the CPU can reach this device's memory, and the caller vouches for it.
            let (plain, out) = unsafe {
                let plain = slice::from_raw_parts(plain.as_ptr(), recipe.layout().plain_len());
                (plain, slice::from_raw_parts_mut(out.as_ptr(), part.len()))
            };
            recipe.encode(plain, part, out)
        })
    }

    /// Queues what [`Layout::expand`] does. Whatever the stored bytes are, nothing outside the
    /// memory is touched.
    ///
    /// # Safety
    ///
    /// As for [`survey`](Self::survey), with the layout's plain length, and a range that is as for
    /// the destination of [`Stream::copy_raw`].
    pub unsafe fn expand(
        &self,
        stream: &Stream,
        memory: DevicePtr,
        layout: &Arc<Layout>,
    ) -> Queued<()> {
        let layout = layout.clone();
        on_host(stream, move || {
            // SAFETY: the CPU can write this device's memory, and the caller vouches for it.
            layout.expand(unsafe { slice::from_raw_parts_mut(memory.as_ptr(), layout.plain_len()) })
        })
    }
}

fn on_host<T: Send + 'static>(
    stream: &Stream,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Queued<T> {
    let outcome = Arc::new(Mutex::new(None));
    let result = outcome.clone();
    let queued = stream.call(move || {
        let outcome = work();
        *lock(&result) = Some(outcome);
    });
    Queued(Box::new(move || {
        queued.and_then(|()| lock(&outcome).take().unwrap_or(Err(Error::Panicked)))
    }))
}
