//! Queueing a call's work on a stream, and waiting for a stream as for a peer.

use std::{
    marker::PhantomData,
    thread,
    time::{Duration, Instant},
};

use device_backend::{DevicePtr, Reduction, SpanCopy, Stream};

use crate::{
    DType, Error, MAX_RANKS, Op, Result,
    memory::{
        Memory,
        region::{Readable, Writable},
    },
    transport::shm::{
        Link,
        control::{Pace, Pause},
    },
};

/// Each sleep is this fraction of the time waited so far, which bounds the added delay.
const NAPS: u32 = 32;
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// Work on regions that live for `'a`. Dropping it waits until none is left on the stream.
pub(super) struct Work<'a> {
    stream: &'a Stream,
    is_queued: bool,
    spans: Vec<SpanCopy>,
    /// Invariant, so that a shorter borrow can't pass for `'a`.
    regions: PhantomData<fn(&'a ()) -> &'a ()>,
}

impl<'a> Work<'a> {
    pub(super) fn new(stream: &'a Stream) -> Self {
        Self { stream, is_queued: false, spans: Vec::new(), regions: PhantomData }
    }

    /// Copies as many bytes as both of each pair have. A region is in place already.
    pub(super) fn copy(
        &mut self,
        pairs: impl IntoIterator<Item = (Writable<'a>, Readable<'a>)>,
    ) -> Result<()> {
        let spans = pairs.into_iter().map(|(to, from)| SpanCopy {
            dst: to.start(),
            src: from.start(),
            len: to.len().min(from.len()),
        });
        self.spans.clear();
        self.spans.extend(spans.filter(|span| span.len > 0 && span.dst != span.src));
        self.is_queued |= !self.spans.is_empty();
        // SAFETY: the regions outlive the wait in `drop`. Each pair is of two buffers or blocks,
        // the targets are different parts, and the steps order the peers' work against this.
        Ok(unsafe { self.stream.copy_spans_raw(&self.spans) }?)
    }

    /// Reduces device memory, of which each source is as long as the target.
    pub(super) fn reduce(
        &mut self,
        target: Writable<'a>,
        regions: impl Iterator<Item = Readable<'a>>,
        dtype: DType,
        op: Op,
    ) -> Result<()> {
        if target.len() == 0 {
            return Ok(());
        }
        let address = |region: Readable<'_>| {
            assert_eq!(region.len(), target.len());
            region.device_ptr().expect("the CPU reduces what is staged on the host")
        };
        let (mut sources, mut given) = ([DevicePtr::new(0); MAX_RANKS], 0);
        for region in regions {
            sources[given] = address(region);
            given += 1;
        }
        let (dst, count) = (address(target.readable()), target.len() / (dtype.bits() / 8));
        let reduction = Reduction::new(dst, &sources[..given], count, dtype, op);
        self.is_queued = true;
        // SAFETY: as in `copy`. The target is one of the sources, or the caller's buffer.
        Ok(unsafe { self.stream.reduce_raw(reduction) }?)
    }

    pub(super) fn finish(&mut self, link: &mut Link) -> Result<()> {
        if self.is_queued {
            link.wait_for(self.stream)?;
            self.is_queued = false;
        }
        Ok(())
    }
}

impl Drop for Work<'_> {
    fn drop(&mut self) {
        if self.is_queued {
            // The call has failed already, so this error is ignored. The work has ended even if the
            // wait fails.
            let _ = self.stream.synchronize();
        }
    }
}

impl Link {
    /// Waits for the work queued so far, until the call's deadline or the group's end.
    pub(crate) fn wait_for(&mut self, stream: &Stream) -> Result<()> {
        let event = stream.record();
        if !self.patience.spin(|| event.is_done()) {
            let began = Instant::now();
            while !event.is_done() {
                self.check_trouble()?;
                match self.patience.pause() {
                    Pause::Over => {}
                    Pause::Sleep(limit) => {
                        thread::sleep((began.elapsed() / NAPS).min(LONGEST_NAP).min(limit));
                    }
                    Pause::GiveUp => {
                        let waited = self.patience.timeout();
                        return Err(Error::Timeout { missing: vec![self.rank], waited });
                    }
                }
            }
        }
        Ok(event.wait()?)
    }
}
