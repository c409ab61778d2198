//! What a copy of a buffer is: a space, a list of extents, a stored length and a coding.
//!
//! A copy is a value. It says where bytes lie and keeps no memory alive, so whoever uses one must
//! hold a lease, a borrow or a move on its buffer.

pub(crate) mod coded;
pub(crate) mod shuffle;

use std::{ops::Range, ptr, sync::Arc};

use device_backend::{Address, DevicePtr, SpanCopy, codec::Recipe};
use smallvec::{SmallVec, smallvec};

use crate::{Tier, file::FileCopy};

#[derive(Debug, Clone)]
pub(crate) struct BufferCopy {
    pub(crate) space: Space,
    /// End to end, they hold the stored bytes. A file keeps its own.
    pub(crate) extents: SmallVec<[Extent; 1]>,
    pub(crate) stored_len: usize,
    /// How the stored bytes stand for the buffer's. `None` if they are the same.
    pub(crate) code: Option<Arc<Recipe>>,
}

/// Whose memory a copy lies in.
#[derive(Debug, Clone)]
pub(crate) enum Space {
    Device,
    /// Device memory behind a stable address.
    Stable,
    Host,
    LentDevice,
    /// It may be pinned for another device, or not at all.
    LentHost,
    File(FileCopy),
    /// Room in a spill file, which is found as the bytes are written.
    Spill,
}

/// Addresses in a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) start: u64,
    pub(crate) len: usize,
}

impl Extent {
    #[expect(clippy::cast_possible_truncation, reason = "it was a pointer")]
    pub(crate) fn host_ptr(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start as usize)
    }

    pub(crate) fn device_ptr(self) -> DevicePtr {
        DevicePtr::new(self.start)
    }
}

/// The address of host memory, as an extent keeps it.
pub(crate) fn address_of(ptr: *const u8) -> u64 {
    ptr.expose_provenance() as u64
}

impl BufferCopy {
    #[inline]
    pub(crate) fn in_one_piece(space: Space, start: u64, len: usize) -> Self {
        let extents = smallvec![Extent { start, len }];
        Self { space, extents, stored_len: len, code: None }
    }

    pub(crate) fn in_pieces(space: Space, extents: impl IntoIterator<Item = Extent>) -> Self {
        let extents: SmallVec<_> = extents.into_iter().collect();
        let stored_len = extents.iter().map(|it: &Extent| it.len).sum();
        Self { space, extents, stored_len, code: None }
    }

    pub(crate) fn on_disk(space: Space, stored_len: usize) -> Self {
        Self { space, extents: SmallVec::new(), stored_len, code: None }
    }

    /// Pieces of the caller's device memory.
    pub(crate) fn of_spans(spans: &[(DevicePtr, usize)]) -> Self {
        let extents = spans.iter().map(|&(ptr, len)| Extent { start: ptr.addr(), len });
        Self::in_pieces(Space::LentDevice, extents)
    }

    /// Host memory that isn't the store's.
    pub(crate) fn of_host(ptr: *const u8, len: usize) -> Self {
        Self::in_one_piece(Space::LentHost, address_of(ptr), len)
    }

    #[inline(always)]
    pub(crate) fn coded_by(self, code: Option<&Arc<Recipe>>) -> Self {
        Self { code: code.cloned(), ..self }
    }

    /// The length of the buffer that it is a copy of.
    pub(crate) fn plain_len(&self) -> usize {
        self.code.as_ref().map_or(self.stored_len, |it| it.layout().plain_len())
    }

    /// The end of this plain copy's memory, where the stored bytes of `source` are expanded from.
    pub(crate) fn end_for(&self, source: &Self) -> Self {
        self.part(self.stored_len - source.stored_len..self.stored_len)
    }

    pub(crate) fn tier(&self) -> Tier {
        match self.space {
            Space::Device | Space::Stable | Space::LentDevice => Tier::Device,
            Space::Host | Space::LentHost => Tier::Host,
            Space::File(_) | Space::Spill => Tier::File,
        }
    }

    /// The memory that holds a range of the stored bytes.
    pub(crate) fn part(&self, range: Range<usize>) -> Self {
        let cut = |at: &mut usize, extent: &Extent| {
            let (from, to) = (range.start.max(*at), range.end.min(*at + extent.len));
            let start = extent.start + (from - *at) as u64;
            *at += extent.len;
            Some((from < to).then(|| Extent { start, len: to - from }))
        };
        Self::in_pieces(self.space.clone(), self.extents.iter().scan(0, cut).flatten())
    }

    /// The copies that carry these bytes into `to`. None crosses the end of an extent on either side.
    #[inline]
    pub(crate) fn spans_to(&self, to: &Self, mut each: impl FnMut(SpanCopy)) {
        let (mut sources, mut targets) = (self.extents.iter().copied(), to.extents.iter().copied());
        let (mut source, mut target) = (sources.next(), targets.next());
        while let (Some(src), Some(dst)) = (source, target) {
            let len = src.len.min(dst.len);
            if len > 0 {
                each(SpanCopy { dst: to.address(dst), src: self.address(src), len });
            }
            let rest = |it: Extent| {
                (it.len > len).then(|| Extent { start: it.start + len as u64, len: it.len - len })
            };
            source = rest(src).or_else(|| sources.next());
            target = rest(dst).or_else(|| targets.next());
        }
    }

    #[inline]
    fn address(&self, extent: Extent) -> Address {
        match self.tier() {
            Tier::Device => Address::Device(extent.device_ptr()),
            _ => Address::Host(extent.host_ptr()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copy(extents: &[(u64, usize)]) -> BufferCopy {
        let extents = extents.iter().map(|&(start, len)| Extent { start, len });
        BufferCopy::in_pieces(Space::Device, extents)
    }

    #[test]
    fn spans_are_cut_wherever_either_side_is() {
        let (from, to) = (copy(&[(100, 4), (900, 0), (200, 6)]), copy(&[(300, 7), (400, 3)]));
        let mut spans = Vec::new();
        from.spans_to(&to, |span| match (span.src, span.dst) {
            (Address::Device(src), Address::Device(dst)) => {
                spans.push((src.addr(), dst.addr(), span.len));
            }
            _ => unreachable!("both are on the device"),
        });
        assert_eq!(spans, [(100, 300, 4), (200, 304, 3), (203, 400, 3)]);
    }

    #[test]
    fn a_part_has_only_its_own_bytes() {
        let part = copy(&[(100, 4), (200, 6), (300, 5)]).part(3..10);
        assert_eq!((part.extents, part.stored_len), (copy(&[(103, 1), (200, 6)]).extents, 7));
    }
}
