//! The nodes and edges that carry a held copy through the staging ring.

use std::{ops::Range, sync::Arc};

use device_backend::{
    Address, ByteSize, CapturedEvent, DevicePtr, SpanCopy, Stream,
    codec::{BLOCK, Expander},
};

use super::chunks::{Places, cut};
use crate::{
    Error, Result, WriteLease,
    copy::{BufferCopy, Space},
    transfer::hold::HostHold,
};

/// One capture's side stream, and its use of the ring.
pub(super) struct Uploads {
    ring: Arc<WriteLease>,
    side: Stream,
    /// The capture's start, until the side stream has waited for it.
    start: Option<CapturedEvent>,
    places: Places<CapturedEvent>,
}

impl Uploads {
    pub(super) fn new(ring: Arc<WriteLease>, side: Stream, start: CapturedEvent) -> Self {
        Self { places: Places::new(ring.len()), ring, side, start: Some(start) }
    }

    /// Captures the work that leaves the plain bytes at `dst`. Even after a failure, `stream` has
    /// waited for the side stream if it can, so that the capture can be ended.
    ///
    /// # Safety
    ///
    /// `stream` must be part of the capture. The hold, the ring, the expander and `dst` must be valid
    /// at each replay, in which nothing else uses the ring. A coded copy needs an expander.
    pub(super) unsafe fn load(
        &mut self,
        stream: &Stream,
        hold: &HostHold,
        mut expander: Option<&mut Expander>,
        dst: DevicePtr,
    ) -> Result<()> {
        let (copy, ring) = (hold.copy(), self.ring.len());
        let chunks = cut(copy.plain_len(), ring, hold.layout().is_some()).ok_or_else(|| {
            let [ring, block] = [ring, BLOCK].map(|len| ByteSize(len as u64));
            Error::Invalid(format!(
                "a staging ring of {ring} can't hold a coded block of {block}; raise `staging`"
            ))
        })?;
        for plain in chunks {
            let dst = dst.add(plain.start);
            let coded =
                hold.layout().map(|it| it.slice(plain.clone()).expect("it is cut at blocks"));
            let (stored, layout) = coded.map_or((plain, None), |it| (it.0, Some(it.1)));
            let (place, readers) = self.places.take(stored.len());
            let staged = self.ring.ptr().add(place.start);
            // SAFETY: the caller's promise, and the upload follows all who read that place. The side
            // stream is used for nothing but captured work.
            unsafe {
                let uploaded = self.upload(&copy.part(stored), &place, &readers);
                let joined = self.side.record_captured().and_then(|it| stream.wait_captured(&it));
                uploaded.and(joined)?;
                match layout.zip(expander.as_deref_mut()) {
                    Some((layout, expander)) => expander.expand(stream, dst, staged, layout),
                    None => {
                        stream.copy_raw(Address::Device(dst), Address::Device(staged), place.len())
                    }
                }?;
            }
            self.places.read_until(place, stream.record_captured()?);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`load`](Self::load), and `readers` must follow all earlier reads of the place.
    unsafe fn upload(
        &mut self,
        source: &BufferCopy,
        place: &Range<usize>,
        readers: &[CapturedEvent],
    ) -> device_backend::Result<()> {
        // A stream's later mark stands for its earlier ones.
        let last_of_each = readers.chunk_by(|a, b| a.stream_id() == b.stream_id());
        for event in self.start.take().iter().chain(last_of_each.filter_map(<[_]>::last)) {
            // SAFETY: the side stream is used for nothing but captured work.
            unsafe { self.side.wait_captured(event) }?;
        }
        let start = self.ring.ptr().add(place.start).addr();
        let mut queued = Ok(());
        // Never a kernel, which would take the device's cores from the work that it runs beside.
        let copy = |SpanCopy { dst, src, len }| {
            if queued.is_ok() {
                // SAFETY: the caller's promise.
                queued = unsafe { self.side.copy_raw(dst, src, len) };
            }
        };
        source.spans_to(&BufferCopy::in_one_piece(Space::Device, start, place.len()), copy);
        queued
    }
}
