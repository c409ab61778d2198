//! The parts of a slab that outlast a discard.

use std::ops::Range;

use device_backend::{Address, DevicePtr, Result, Stream};

/// Ranges of one slab, and their bytes once those have been taken.
#[derive(Default)]
pub(super) struct Kept {
    ranges: Vec<Range<usize>>,
    /// End to end, in ordinary memory: they are few, and pinning costs more than it would save.
    bytes: Vec<u8>,
}

impl Kept {
    /// Those of the spans, each an address and a length, that lie in the slab.
    pub(super) fn among(spans: &[(u64, usize)], slab: DevicePtr, slab_len: usize) -> Self {
        let inside = spans.iter().filter_map(|&(address, len)| {
            let start = usize::try_from(address.checked_sub(slab.addr())?).ok()?;
            Some(start..start.checked_add(len).filter(|&end| len > 0 && end <= slab_len)?)
        });
        Self { ranges: inside.collect(), bytes: Vec::new() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub(super) fn take_from_host(&mut self, copy: &[u8]) {
        self.bytes = self.ranges.iter().map(|it| &copy[it.clone()]).collect::<Vec<_>>().concat();
    }

    /// # Safety
    ///
    /// The slab must be mapped, and be touched by no other stream.
    pub(super) unsafe fn take_from_device(
        &mut self,
        stream: &Stream,
        slab: DevicePtr,
    ) -> Result<()> {
        self.bytes = vec![0; self.ranges.iter().map(Range::len).sum()];
        // SAFETY: the caller's promise, and `copy_each` waits for the stream.
        self.copy_each(stream, slab, |host, device, len| unsafe {
            stream.copy_raw(host, device, len)
        })
    }

    /// # Safety
    ///
    /// As for [`take_from_device`](Self::take_from_device), and the bytes must have been taken.
    pub(super) unsafe fn put_back(&mut self, stream: &Stream, slab: DevicePtr) -> Result<()> {
        // SAFETY: the caller's promise, and `copy_each` waits for the stream.
        self.copy_each(stream, slab, |host, device, len| unsafe {
            stream.copy_raw(device, host, len)
        })
    }

    fn copy_each(
        &mut self,
        stream: &Stream,
        slab: DevicePtr,
        copy: impl Fn(Address, Address, usize) -> Result<()>,
    ) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let mut next = self.bytes.as_mut_ptr();
        let queued = self.ranges.iter().try_for_each(|range| {
            let host = Address::Host(next);
            next = next.wrapping_add(range.len());
            copy(host, Address::Device(slab.add(range.start)), range.len())
        });
        stream.synchronize().and(queued)
    }
}
