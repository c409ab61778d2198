//! The memory side of what is loaded or spilled.

use std::sync::Arc;

use device_backend::DevicePtr;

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
}

// SAFETY: these are only addresses. Whoever passes one to `load` or `spill` vouches for it.
unsafe impl Send for Memory {}

/// A [`Memory`] in which any byte is quick to find.
pub(super) struct Item {
    memory: Memory,
    /// Where each of its spans ends, if it has spans.
    ends: Box<[usize]>,
}

impl Item {
    pub(super) fn new(memory: Memory) -> Self {
        let spans = if let Memory::Spans(spans) = &memory { &spans[..] } else { &[] };
        let ends = spans.iter().scan(0, |end: &mut usize, &(_, len)| {
            *end = end.saturating_add(len);
            Some(*end)
        });
        Self { ends: ends.collect(), memory }
    }

    pub(super) fn len(&self) -> usize {
        match self.memory {
            Memory::Device { len, .. } | Memory::Host { len, .. } | Memory::Both { len, .. } => len,
            Memory::Spans(_) => self.ends.last().copied().unwrap_or(0),
        }
    }

    pub(super) fn host(&self) -> Option<*mut u8> {
        match self.memory {
            Memory::Host { ptr: host, .. } | Memory::Both { host, .. } => Some(host),
            Memory::Device { .. } | Memory::Spans(_) => None,
        }
    }

    /// The device memory of `len` bytes from byte `at` on, in order. A host item has none.
    pub(super) fn on_device(
        &self,
        at: usize,
        len: usize,
    ) -> impl Iterator<Item = (DevicePtr, usize)> {
        let (whole, spans) = match &self.memory {
            Memory::Device { ptr, .. } | Memory::Both { device: ptr, .. } => {
                (Some((ptr.add(at), len)), &[][..])
            }
            Memory::Host { .. } => (None, &[][..]),
            Memory::Spans(spans) => (None, &spans[..]),
        };
        let first = self.ends.partition_point(|&end| end <= at);
        let cut = move |(&(ptr, span), &end): (&(DevicePtr, usize), &usize)| {
            let (from, to) = ((end - span).max(at), end.min(at + len));
            (end - span < at + len).then(|| (ptr.add(from - (end - span)), to - from))
        };
        let parts = spans[first..].iter().zip(&self.ends[first..]).map_while(cut);
        whole.into_iter().chain(parts).filter(|&(_, len)| len > 0)
    }
}
