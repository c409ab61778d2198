//! The memory side of what is loaded or spilled.

use std::{fmt::Debug, ops::Range, sync::Arc};

use device_backend::{DevicePtr, Stream, codec::Queued};

use super::{rows::Rows, selection::Selection};
use crate::Result;

/// Bytes that are made when they are wanted, a few MiB at a time, in any order.
pub(crate) trait Producer: Send + Sync + Debug {
    fn len(&self) -> usize;

    /// Whether its bytes come from [`queue`](Self::queue), and not from [`write`](Self::write).
    fn is_on_device(&self) -> bool;

    /// Queues `part` into pinned memory. In a spill, `out` and the part's start are multiples of
    /// 16, and so is its end unless that is the end of all.
    ///
    /// # Safety
    ///
    /// `out` must be the host's address of pinned memory for the part. It, the result, and whatever
    /// the bytes are made from must be kept until the stream has passed.
    unsafe fn queue(&self, stream: &Stream, part: Range<usize>, out: *mut u8) -> Queued<()>;

    /// Writes any part, on this thread. Several threads may each write one at once.
    ///
    /// # Safety
    ///
    /// Whatever the bytes are made from must be valid, and written by nothing.
    unsafe fn write(&self, part: Range<usize>, out: &mut [u8]) -> Result<()>;
}

/// The memory side of an item. Host memory may have any alignment, and needn't be pinned.
#[derive(Debug, Clone)]
pub(crate) enum Memory {
    Device {
        ptr: DevicePtr,
        len: usize,
    },
    Host {
        ptr: *mut u8,
        len: usize,
    },
    /// For loads: both ranges are filled.
    Both {
        host: *mut u8,
        device: DevicePtr,
        len: usize,
    },
    /// Pieces of device memory, laid end to end.
    Spans(Arc<[(DevicePtr, usize)]>),
    /// Pieces of host memory, laid end to end. A load also fills one range from `device` on.
    Pieces {
        host: Arc<[(*mut u8, usize)]>,
        device: Option<DevicePtr>,
    },
    /// For spills and writes: the bytes are made straight into the ring.
    Produced(Arc<dyn Producer>),
}

// SAFETY: these are only addresses. Whoever passes one to `load` or `spill` vouches for it.
unsafe impl Send for Memory {}

impl Memory {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Device { len, .. } | Self::Host { len, .. } | Self::Both { len, .. } => *len,
            Self::Spans(spans) => spans.iter().map(|it| it.1).fold(0, usize::saturating_add),
            Self::Pieces { host, .. } => host.iter().map(|it| it.1).fold(0, usize::saturating_add),
            Self::Produced(producer) => producer.len(),
        }
    }
}

/// A [`Memory`] in which any byte is quick to find.
pub(super) struct IndexedMemory {
    memory: Memory,
    /// Where each of its spans or pieces ends, if it has any.
    ends: Option<Arc<[usize]>>,
    /// If the item fills only some of the memory, with only some of its bytes.
    selection: Option<Arc<Selection>>,
}

impl IndexedMemory {
    pub(super) fn new(memory: Memory) -> Self {
        let ends = match &memory {
            Memory::Spans(spans) => Some(ends(spans)),
            Memory::Pieces { host, .. } => Some(ends(host)),
            _ => None,
        };
        Self { memory, ends, selection: None }
    }

    /// The same memory, as the target of one of a derived copy's selections.
    pub(super) fn for_selection(&self, selection: &Arc<Selection>) -> Self {
        let (memory, ends) = (self.memory.clone(), self.ends.clone());
        Self { memory, ends, selection: Some(Arc::clone(selection)) }
    }

    pub(super) fn selection(&self) -> Option<&Selection> {
        self.selection.as_deref()
    }

    /// Where in the memory `len` bytes of the item's copy belong, from byte `at` on. Each `from` is
    /// counted from there.
    pub(super) fn rows(&self, at: usize, len: usize) -> impl Iterator<Item = Rows> {
        let all = (self.selection.is_none() && len > 0).then(|| Rows::run(0, at, len));
        let some = self.selection().into_iter().flat_map(move |it| it.within(at..at + len));
        all.into_iter().chain(some.map(move |it| Rows { from: it.from - at, ..it }))
    }

    fn ends(&self) -> &[usize] {
        self.ends.as_deref().unwrap_or_default()
    }

    pub(super) fn len(&self) -> usize {
        self.ends().last().copied().unwrap_or_else(|| self.memory.len())
    }

    pub(super) fn has_host(&self) -> bool {
        !matches!(self.memory, Memory::Device { .. } | Memory::Spans(_) | Memory::Produced(_))
    }

    pub(super) fn has_device(&self) -> bool {
        !matches!(
            self.memory,
            Memory::Host { .. } | Memory::Pieces { device: None, .. } | Memory::Produced(_)
        )
    }

    pub(super) fn producer(&self) -> Option<&dyn Producer> {
        match &self.memory {
            Memory::Produced(producer) => Some(&**producer),
            _ => None,
        }
    }

    /// The address of `len` bytes of the item's copy from byte `at` on, if they belong in one contiguous
    /// range of host memory and nowhere else.
    pub(super) fn host_run(&self, at: usize, len: usize) -> Option<*mut u8> {
        let mut rows = self.rows(at, len);
        let run = rows.next().filter(|it| it.len == len && rows.next().is_none())?;
        let mut parts = self.on_host(run.to, len);
        let (start, first) = parts.next()?;
        let follow = |end: *mut u8, (ptr, len)| (ptr == end).then(|| end.wrapping_add(len));
        parts.try_fold(start.wrapping_add(first), follow).map(|_| start)
    }

    /// The host memory of `len` bytes from byte `at` on, in order, if there is any.
    pub(super) fn on_host(&self, at: usize, len: usize) -> impl Iterator<Item = (*mut u8, usize)> {
        let (whole, pieces) = match &self.memory {
            Memory::Host { ptr, .. } | Memory::Both { host: ptr, .. } => (Some(*ptr), &[][..]),
            Memory::Pieces { host, .. } => (None, &host[..]),
            Memory::Device { .. } | Memory::Spans(_) | Memory::Produced(_) => (None, &[][..]),
        };
        self.cut(whole, pieces, at, len).map(|(ptr, skip, len)| (ptr.wrapping_add(skip), len))
    }

    /// The device memory of `len` bytes from byte `at` on, in order, if there is any.
    pub(super) fn on_device(
        &self,
        at: usize,
        len: usize,
    ) -> impl Iterator<Item = (DevicePtr, usize)> {
        let (whole, spans) = match &self.memory {
            Memory::Device { ptr, .. } | Memory::Both { device: ptr, .. } => (Some(*ptr), &[][..]),
            Memory::Pieces { device, .. } => (*device, &[][..]),
            Memory::Host { .. } | Memory::Produced(_) => (None, &[][..]),
            Memory::Spans(spans) => (None, &spans[..]),
        };
        self.cut(whole, spans, at, len).map(|(ptr, skip, len)| (ptr.add(skip), len))
    }

    /// The ranges that hold `len` bytes from byte `at` on, each as its start, the bytes to skip in
    /// it and the bytes to take. One side of a memory is either `whole` or in `parts`.
    fn cut<P: Copy>(
        &self,
        whole: Option<P>,
        parts: &[(P, usize)],
        at: usize,
        len: usize,
    ) -> impl Iterator<Item = (P, usize, usize)> {
        let ends = &self.ends()[..parts.len()];
        let first = ends.partition_point(|&end| end <= at);
        let cut = move |(&(ptr, part), &end): (&(P, usize), &usize)| {
            let (from, to) = ((end - part).max(at), end.min(at + len));
            (end - part < at + len).then(|| (ptr, from - (end - part), to - from))
        };
        let parts = parts[first..].iter().zip(&ends[first..]).map_while(cut);
        whole.map(|ptr| (ptr, at, len)).into_iter().chain(parts).filter(|&(.., len)| len > 0)
    }
}

fn ends<P>(parts: &[(P, usize)]) -> Arc<[usize]> {
    let add = |end: &mut usize, &(_, len): &(P, usize)| {
        *end = end.saturating_add(len);
        Some(*end)
    };
    parts.iter().scan(0, add).collect()
}
