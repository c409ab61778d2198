//! Runs the lossless code on a device's streams.

use std::{
    fmt,
    ops::Range,
    ptr, slice,
    sync::{Arc, Mutex},
};

use super::{Layout, Recipe, gpu::Gpu, on_host};
use crate::{
    Device, DevicePtr, Error, Result, Stream, backend::Kernels, contract::ability::CODING,
    sync::lock,
};

/// Surveys, encodes and expands device memory, in stream order. Clones are cheap.
///
/// No call waits for the device, or frees anything.
#[derive(Debug, Clone)]
pub struct Coder {
    device: Device,
    /// `None` on the host backend, where the stream's thread does the work.
    pub(super) gpu: Option<Gpu>,
}

/// Work that a [`Coder`] has queued. It owns the memory through which the work reports its result.
///
/// Keep it until the stream has finished that work, even if the work fails.
#[must_use]
pub struct Queued<T> {
    queued: Result<()>,
    outcome: Box<dyn FnOnce() -> Result<T> + Send>,
}

impl<T> Queued<T> {
    /// `outcome` owns what the work uses. It is called only if all of the work was queued.
    pub(super) fn new(
        queued: Result<()>,
        outcome: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Self {
        Self { queued, outcome: Box::new(outcome) }
    }

    /// For work of which nothing was queued.
    pub(super) fn refused(error: Error) -> Self {
        Self::new(Err(error.clone()), || Err(error))
    }

    /// Returns the work's result, or the error that kept some of it from being queued. Call it only
    /// after the stream has finished the work.
    pub fn outcome(self) -> Result<T> {
        self.queued.and_then(|()| (self.outcome)())
    }

    /// Whether all of the work is on the stream.
    pub fn is_queued(&self) -> bool {
        self.queued.is_ok()
    }
}

impl<T> fmt::Debug for Queued<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queued").field("queued", &self.queued).finish_non_exhaustive()
    }
}

impl Device {
    /// Returns the device's coder. The first call on a GPU tests the kernels on a known pattern, which
    /// blocks, and takes a little memory for the life of the process.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if there are no such kernels, or if they get the pattern wrong.
    pub fn coder(&self) -> Result<Coder> {
        let kernels = self.kernels_for(CODING)?;
        let gpu = match kernels.codec() {
            Err(_) if self.is_host() => None,
            loaded => Some(Gpu::if_trusted(self, loaded?)?),
        };
        Ok(Coder { device: self.clone(), gpu })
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
        if let Err(error) = self.check(stream, &[plain]) {
            return Queued::refused(error);
        }
        if let Some(gpu) = &self.gpu {
            // SAFETY: the caller's promise.
            return unsafe { gpu.survey(stream, plain, len) };
        }
        on_its_thread(stream, move || {
            // SAFETY: the CPU can read this device's memory, and the caller vouches for it.
            on_host::survey(unsafe { slice::from_raw_parts(on_the_cpu(plain), len) })
        })
    }

    /// Queues the encoding of `part`, a range of the stored bytes, into `out`. The range must start at
    /// a multiple of 16, and end at such a multiple or at the end. The outcome is as for
    /// [`Recipe::encode`].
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
        if let Err(error) =
            self.check(stream, &[plain, out]).and_then(|()| check_cuts(recipe, &part))
        {
            return Queued::refused(error);
        }
        if let Some(gpu) = &self.gpu {
            // SAFETY: the caller's promise, and the part has been checked.
            return unsafe { gpu.encode(stream, plain, recipe, part, out) };
        }
        let recipe = recipe.clone();
        on_its_thread(stream, move || {
            // SAFETY: the CPU can reach this device's memory, and the caller vouches for it.
            let (plain, out) = unsafe {
                let plain = slice::from_raw_parts(on_the_cpu(plain), recipe.layout().plain_len());
                (plain, slice::from_raw_parts_mut(on_the_cpu(out), part.len()))
            };
            on_host::encode(&recipe, plain, part, out)
        })
    }

    /// Like [`encode`](Self::encode), but `out` is the host's address of pinned memory, which may
    /// differ from the device's address of it.
    ///
    /// # Safety
    ///
    /// As for [`encode`](Self::encode).
    pub unsafe fn encode_to_host(
        &self,
        stream: &Stream,
        plain: DevicePtr,
        recipe: &Arc<Recipe>,
        part: Range<usize>,
        out: *mut u8,
    ) -> Queued<()> {
        match self.device.backend().address_of_pinned(out) {
            // SAFETY: the caller's promise.
            Ok(out) => unsafe { self.encode(stream, plain, recipe, part, out) },
            Err(error) => Queued::refused(error),
        }
    }

    /// Queues decoding in place, as [`Layout::expand`] does. Even corrupt stored bytes can't make it
    /// touch anything outside the memory.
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
        if let Err(error) = self.check(stream, &[memory]) {
            return Queued::refused(error);
        }
        if let Some(gpu) = &self.gpu {
            // SAFETY: the caller's promise.
            return unsafe { gpu.expand(stream, memory, layout) };
        }
        let layout = layout.clone();
        on_its_thread(stream, move || {
            // SAFETY: the CPU can write this device's memory, and the caller vouches for it.
            on_host::expand(&layout, unsafe {
                slice::from_raw_parts_mut(on_the_cpu(memory), layout.plain_len())
            })
        })
    }

    /// Checks the device and the alignment. On a GPU a misaligned access would crash the context, and
    /// the host backend applies the same rule.
    pub(super) fn check(&self, stream: &Stream, addresses: &[DevicePtr]) -> Result<()> {
        stream.check_device(&self.device, "the coder")?;
        match addresses.iter().find(|it| !it.addr().is_multiple_of(16)) {
            Some(it) => {
                Err(Error::Invalid(format!("{it:?} must be aligned to 16 bytes to be coded")))
            }
            None => Ok(()),
        }
    }
}

fn check_cuts(recipe: &Recipe, part: &Range<usize>) -> Result<()> {
    recipe.check_part(part)?;
    let is_cut = |at: usize| at.is_multiple_of(16) || at == recipe.layout().stored_len();
    if is_cut(part.start) && is_cut(part.end) {
        return Ok(());
    }
    Err(Error::Invalid(format!("a device cuts stored bytes at multiples of 16, and not {part:?}")))
}

/// Empty memory has the address 0, which no slice may have.
pub(super) fn on_the_cpu(ptr: DevicePtr) -> *mut u8 {
    if ptr.addr() == 0 { ptr::dangling_mut() } else { ptr.as_ptr() }
}

fn on_its_thread<T: Send + 'static>(
    stream: &Stream,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Queued<T> {
    let outcome = Arc::new(Mutex::new(None));
    let result = outcome.clone();
    // An empty launch goes first, so that a backend which wraps the host can refuse or delay this
    // work as it would a GPU's.
    // SAFETY: the stream is alive, and there are no spans.
    let launch = |kernels: &dyn Kernels| unsafe { kernels.copy_spans(stream.raw(), &[]) };
    let queued = stream.device().backend().kernels().map_or(Ok(()), launch).and_then(|()| {
        stream.call(move || {
            let outcome = work();
            *lock(&result) = Some(outcome);
        })
    });
    Queued::new(queued, move || lock(&outcome).take().unwrap_or(Err(Error::Panicked)))
}
