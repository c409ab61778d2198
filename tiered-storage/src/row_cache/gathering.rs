//! The ways to call a gather.

use device_backend::{
    Completer, DeviceBuffer, DeviceBufferMut, RawStream, Stream,
    rows::{Gather, IndexType, Mishaps},
};

use super::{RowCache, on_cpu, parts::Way};
use crate::{Error, Failed, Result, Transfer, lock};

/// # Gathers
///
/// Row `indices[i]` of the table goes to row `i` of the output, in stream order. Indices may
/// repeat, and may be more than the slots. Each distinct row that isn't cached is transferred once.
/// It takes the least recently used slot that this call doesn't need, if there is one.
///
/// An index out of range gives a row of zeros, and [`Error::NoSuchRow`]. The call's handle returns
/// that error. If the call has no handle, or the handle has been dropped, the error comes from
/// [`check`](Self::check) or from the next gather.
impl RowCache {
    /// Gathers a row for each of `indices` into `out`, which must be exactly that long. The handle
    /// returns `indices` and `out` when the work has ended.
    pub fn gather<I, O>(
        &self,
        indices: I,
        index_type: IndexType,
        out: O,
        stream: &Stream,
    ) -> Transfer<(I, O)>
    where
        I: DeviceBuffer + Send + 'static,
        O: DeviceBufferMut + Send + 'static,
    {
        self.gather_owned((indices, out), index_type, false, stream)
    }

    /// As [`gather`](Self::gather), but an index of -1 leaves its row of `out` as it is.
    pub fn gather_skipping<I, O>(
        &self,
        indices: I,
        index_type: IndexType,
        out: O,
        stream: &Stream,
    ) -> Transfer<(I, O)>
    where
        I: DeviceBuffer + Send + 'static,
        O: DeviceBufferMut + Send + 'static,
    {
        self.gather_owned((indices, out), index_type, true, stream)
    }

    /// Queues a gather on raw addresses. It costs the host three launches and an event.
    ///
    /// # Errors
    ///
    /// Those of [`check`](Self::check), and [`Error::Invalid`] if the stream is capturing, with nothing
    /// queued. After a driver's error, a part of the work may be on the stream.
    ///
    /// # Safety
    ///
    /// The indices and the output must be memory of the store's device, must not overlap, and must
    /// stay valid until the stream has passed this call. Until then nothing that isn't ordered against
    /// it may write to either, or read the output.
    pub unsafe fn gather_raw(&self, gather: &Gather, stream: &Stream) -> Result<()> {
        self.check()?;
        // SAFETY: the caller's promise, and the parts keep their mishaps.
        unsafe { self.queue(gather, stream, &self.0.parts().mishaps) }
    }

    /// As [`gather_raw`](Self::gather_raw), for a stream that is capturing a graph. It only launches
    /// kernels, and orders nothing. From then on the cache can't be [resized](Self::resize).
    ///
    /// # Errors
    ///
    /// `Unsupported`, with what to change, unless the cache [is capturable](Self::is_capturable).
    ///
    /// # Safety
    ///
    /// `stream` must be a live one of the store's device. The captured work may run only under a
    /// guard from [`replay`](Self::replay), on that guard's stream, and never at the same time as
    /// another gather of this cache. Each time, the addresses must be as for `gather_raw`.
    pub unsafe fn gather_captured(&self, gather: &Gather, stream: RawStream) -> Result<()> {
        let (parts, mut turn) = (self.0.parts(), self.0.turn()?);
        let fetcher = parts.fetcher()?;
        parts.shape.check(gather)?;
        turn.was_captured = true;
        // SAFETY: the caller's promise. The replay's guard keeps the parts, and the slots never
        // change.
        Ok(unsafe { fetcher.gather(stream, gather, turn.slots(), &parts.mishaps) }?)
    }

    /// # Safety
    ///
    /// As for [`gather_raw`](Self::gather_raw). `mishaps` must be the cache's, and be kept until the
    /// stream has passed.
    unsafe fn queue(&self, gather: &Gather, stream: &Stream, mishaps: &Mishaps) -> Result<()> {
        let parts = self.0.parts();
        parts.shape.check(gather)?;
        let mut turn = self.0.turn_on(stream)?;
        let slots = turn.slots();
        // SAFETY: the caller's promise. The stream is behind all other gathers, and the parts and the
        // slots are dropped only behind the last event.
        let queued = unsafe {
            match &parts.way {
                Way::Kernels { fetcher, .. } => {
                    fetcher.gather(stream.raw(), gather, slots, mishaps).map_err(Error::from)
                }
                Way::Cpu { lru, .. } => {
                    on_cpu::gather(parts, &mut lock(lru), slots, gather, stream, mishaps)
                }
            }
        };
        turn.last = Some(stream.record());
        queued
    }

    fn gather_owned<I, O>(
        &self,
        buffers: (I, O),
        index_type: IndexType,
        skip_negative: bool,
        stream: &Stream,
    ) -> Transfer<(I, O)>
    where
        I: DeviceBuffer + Send + 'static,
        O: DeviceBufferMut + Send + 'static,
    {
        let (gather, mishaps) = match self.prepare(&buffers.0, index_type, &buffers.1, stream) {
            Ok(prepared) => prepared,
            Err(error) => return Transfer::ready(Err(Failed::new(error, buffers))),
        };
        // SAFETY: the buffers' traits vouch for the ranges, and the callback keeps them and the mishaps.
        let queued = unsafe { self.queue(&gather.skip_negative(skip_negative), stream, &mishaps) };
        let (pending, completer): (_, Completer<_, Failed<_>>) = Transfer::channel();
        let (rows, unheard) = (self.rows(), self.0.parts().mishaps.clone());
        stream.after(move |ended| {
            let mishap = mishaps.take();
            mishap.filter(|_| completer.is_detached()).into_iter().for_each(|it| unheard.note(it));
            let mishap = mishap.map(|it| super::parts::error_of(it, rows));
            completer.complete(match queued.err().or(ended.err().map(Error::from)).or(mishap) {
                Some(error) => Err(Failed::new(error, buffers)),
                None => Ok(buffers),
            });
        });
        pending
    }

    fn prepare(
        &self,
        indices: &impl DeviceBuffer,
        index_type: IndexType,
        out: &impl DeviceBuffer,
        stream: &Stream,
    ) -> Result<(Gather, Mishaps)> {
        let (parts, size, row_len) = (self.0.parts(), index_type.size(), self.row_len());
        self.check()?;
        parts.runtime().check_stream(stream)?;
        parts.runtime().check_device(indices.device(), "the list of indices")?;
        parts.runtime().check_device(out.device(), "the output")?;
        let (named, room, count) = (indices.len(), out.len(), indices.len() / size);
        if count * size != named || count.checked_mul(row_len) != Some(room) {
            return Err(Error::Invalid(format!(
                "an output of {room} bytes doesn't hold one row of {row_len} bytes for each index: \
                 there are {named} bytes of indices, of {size} bytes each"
            )));
        }
        indices.order_on(stream)?;
        out.order_on(stream)?;
        let mishaps = match &parts.way {
            Way::Kernels { fetcher, .. } => fetcher.mishaps()?,
            Way::Cpu { .. } => Mishaps::default(),
        };
        Ok((Gather::new(indices.ptr(), index_type, count, out.ptr()), mishaps))
    }
}
