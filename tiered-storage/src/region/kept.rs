//! The parts of a slab that outlast a discard.

use std::ops::Range;

use device_backend::{Address, DevicePtr, Result, Stream};

use crate::{
    Buffer, Pending, Tier,
    copy::BufferCopy,
    file::Urgency,
    transfer::{on_cpu, spread::Joint},
};

/// Ranges of one slab, in ascending order and apart, and their bytes once those have been taken.
#[derive(Default)]
pub(super) struct Kept {
    ranges: Vec<Range<usize>>,
    /// End to end, in ordinary memory: they are few, and pinning costs more than it would save.
    bytes: Vec<u8>,
}

impl Kept {
    /// What of the spans lies in the slab.
    pub(super) fn among(spans: &[(DevicePtr, usize)], slab: DevicePtr, slab_len: usize) -> Self {
        let offset = |address: u64| {
            usize::try_from(address.saturating_sub(slab.addr()))
                .map_or(slab_len, |it| it.min(slab_len))
        };
        let clip = |&(ptr, len): &(DevicePtr, usize)| {
            offset(ptr.addr())..offset(ptr.addr().saturating_add(len as u64))
        };
        let mut ranges: Vec<_> = spans.iter().map(clip).filter(|it| !it.is_empty()).collect();
        ranges.sort_unstable_by_key(|it| it.start);
        ranges.dedup_by(|next, last| {
            let touches = next.start <= last.end;
            if touches {
                last.end = last.end.max(next.end);
            }
            touches
        });
        Self { ranges, bytes: Vec::new() }
    }

    /// The part of this that `other` names too, for a second discard in one sleep.
    pub(super) fn within(&self, other: &Self) -> Self {
        let (mut both, mut at) = (Self::default(), 0);
        for ours in &self.ranges {
            let first = other.ranges.partition_point(|it| it.end <= ours.start);
            for theirs in other.ranges[first..].iter().take_while(|it| it.start < ours.end) {
                let range = ours.start.max(theirs.start)..ours.end.min(theirs.end);
                let taken = self.bytes.get(at + range.start - ours.start..).unwrap_or_default();
                both.bytes.extend(taken.iter().take(range.len()));
                both.ranges.push(range);
            }
            at += ours.len();
        }
        both
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// Whether there are bytes to keep that only the slab has.
    pub(super) fn is_in_slab(&self) -> bool {
        !self.is_empty() && self.bytes.is_empty()
    }

    /// Says whether the slab was still on the host. Unlike a lease, this needs no room there.
    pub(super) fn take_from_host(&mut self, slab: &Buffer) -> crate::Result<bool> {
        let (runtime, borrowed) = (slab.runtime(), slab.wait_to_borrow()?);
        let copy = &borrowed.copies[0];
        if copy.tier() != Tier::Host {
            return Ok(false);
        }
        let mut bytes = vec![0; self.ranges.iter().map(Range::len).sum()];
        let ((taken, completer), mut next) = (Pending::channel(), bytes.as_mut_ptr());
        let joint = Joint::new(true, |it| completer.complete(it));
        for range in self.ranges.iter().cloned() {
            let out = BufferCopy::of_host(next, range.len());
            next = next.wrapping_add(range.len());
            // SAFETY: the borrow and the bytes are kept until the joint has ended.
            unsafe {
                match copy.code {
                    Some(_) => runtime.decode_part(copy, range, out, Urgency::demand(), &joint),
                    None => on_cpu::copy(Some(&copy.part(range)), &out),
                }
            }
        }
        drop(joint);
        taken.wait()?;
        self.bytes = bytes;
        Ok(true)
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
        let taken = self.copy_each(stream, slab, |host, device, len| unsafe {
            stream.copy_raw(host, device, len)
        });
        taken.inspect_err(|_| self.bytes.clear())
    }

    /// Leaves the slab with the kept bytes, and zeros around them.
    ///
    /// # Safety
    ///
    /// As for [`take_from_device`](Self::take_from_device).
    pub(super) unsafe fn put_back(
        &mut self,
        stream: &Stream,
        slab: DevicePtr,
        slab_len: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and `copy_each` waits for the stream.
        unsafe {
            if self.is_in_slab() {
                self.take_from_device(stream, slab)?;
            }
            stream.fill_raw(slab, 0, slab_len)?;
            self.copy_each(stream, slab, |host, device, len| stream.copy_raw(device, host, len))
        }
    }

    fn copy_each(
        &mut self,
        stream: &Stream,
        slab: DevicePtr,
        copy: impl Fn(Address, Address, usize) -> Result<()>,
    ) -> Result<()> {
        let mut next = self.bytes.as_mut_ptr();
        let queued = self.ranges.iter().try_for_each(|range| {
            let host = Address::Host(next);
            next = next.wrapping_add(range.len());
            copy(host, Address::Device(slab.add(range.start)), range.len())
        });
        stream.synchronize().and(queued)
    }
}
