//! Many copies in one call.

use crate::{Address, Device, Result, Stream, backend::Kernels, contract::ability::KERNELS};

/// Spans of this length and more go to the copy engine, which leaves the device's cores alone but
/// costs microseconds for each copy.
const ENGINE_FROM: usize = 256 << 10;

/// A launch costs about as much as this many copies.
const FEW: usize = 2;

/// One of the copies in [`Stream::copy_spans_raw`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SpanCopy {
    /// Where the bytes go.
    pub dst: Address,
    /// Where they come from.
    pub src: Address,
    /// How many there are.
    pub len: usize,
}

impl SpanCopy {
    fn is_small(&self) -> bool {
        (1..ENGINE_FROM).contains(&self.len)
    }
}

impl Device {
    /// Whether [`Stream::copy_spans_raw`] has a kernel for small spans. Without one it queues a
    /// copy for each, which is many times slower for spans of a few KiB.
    pub fn has_kernels(&self) -> bool {
        self.backend().kernels().is_some()
    }

    /// Like [`has_kernels`](Self::has_kernels), but returns the reason if the device has none.
    pub fn check_kernels(&self) -> Result<()> {
        self.kernels_for(KERNELS).map(drop)
    }

    pub(crate) fn kernels_for(&self, ability: &'static str) -> Result<&dyn Kernels> {
        self.backend().kernels().ok_or_else(|| match self.backend().why_no_kernels() {
            Some(error) => error.into_unsupported(ability),
            None => self.lacks(ability),
        })
    }
}

impl Stream {
    /// Queues many copies, of any alignment, length and direction, in no order among themselves.
    ///
    /// # Errors
    ///
    /// Unlike [`copy_raw`](Self::copy_raw), this may have queued some of the copies when it fails.
    /// Wait for the stream before you let go of any range.
    ///
    /// # Safety
    ///
    /// As for [`copy_raw`](Self::copy_raw), for each span. No destination may overlap another
    /// span's source or destination. Each host range must lie in memory that is pinned for this
    /// device, and no range may cross from one allocation or registration into another.
    pub unsafe fn copy_spans_raw(&self, spans: &[SpanCopy]) -> Result<()> {
        let small = spans.iter().filter(|span| span.is_small()).count();
        // SAFETY: the caller's promise.
        let copy = |span: &SpanCopy| unsafe { self.copy_raw(span.dst, span.src, span.len) };
        let Some(kernels) = self.device().backend().kernels().filter(|_| small > FEW) else {
            return spans.iter().try_for_each(copy);
        };
        // SAFETY: the stream is alive, no small span is empty, and the caller vouches for them.
        let launch = |spans: &[SpanCopy]| unsafe { kernels.copy_spans(self.raw(), spans) };
        if small == spans.len() {
            return launch(spans);
        }
        // The large ones first, so that the link is busy while the rest are gathered.
        spans.iter().filter(|span| !span.is_small()).try_for_each(copy)?;
        launch(&spans.iter().copied().filter(SpanCopy::is_small).collect::<Vec<_>>())
    }
}
