//! What a pool shares with its blocks: the memory, and the books on it under one lock.
//!
//! The lock is never held across a call to the driver, and a free makes no such call at all, so a
//! block can be dropped anywhere, a stream's host function included.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use device_backend::{Device, DeviceMemory, DevicePtr, Stream, StreamId};

use super::fence::Fence;
use super::lanes::{Fences, Lanes};
use super::stats::Stats;
use crate::{Extent, RangeError, Ranges};

/// How many holes a stream looks at for memory that it needn't wait for. The host looks at all of
/// them, since its wait blocks a thread.
const STREAM_TRIES: usize = 16;

pub(super) struct Arena {
    pub(super) device: Device,
    /// Added to one of our addresses, with wrapping, it gives the one that kernels use.
    to_device: u64,
    books: Mutex<Books>,
    refused_waits: AtomicU64,
    /// Keeps the addresses valid. Only `drop` takes it.
    memory: Option<Box<dyn Send + Sync>>,
}

struct Books {
    ranges: Ranges,
    lanes: Lanes,
    peak: u64,
    blocks: usize,
    stream_waits: u64,
    host_waits: u64,
}

impl Books {
    #[inline]
    fn count_block(&mut self) {
        self.blocks += 1;
        self.peak = self.peak.max(self.ranges.used());
    }

    /// The best fit among the places that no queued work, other than `own`'s, may touch.
    fn alloc_quiet(&mut self, len: u64, own: Option<StreamId>) -> Option<Extent> {
        let busy_until = |start, len| self.lanes.busy_until(&(start..start + len), own);
        if own.is_some() {
            // A stream's wait is cheap, so it isn't worth cutting a hole in two to avoid.
            return self.ranges.alloc_placed(len, STREAM_TRIES, |hole, len| {
                [hole.start, hole.end - len].into_iter().find(|&at| busy_until(at, len).is_none())
            });
        }
        self.ranges.alloc_placed(len, usize::MAX, |hole, len| {
            let mut at = hole.start;
            while at <= hole.end - len {
                let Some(end) = busy_until(at, len) else { return Some(at) };
                at = end;
            }
            None
        })
    }
}

impl Arena {
    pub(super) fn new(
        device: Device,
        memory: Box<dyn Send + Sync>,
        to_device: u64,
        ranges: Ranges,
    ) -> Self {
        let lanes = Lanes::default();
        let books = Books { ranges, lanes, peak: 0, blocks: 0, stream_waits: 0, host_waits: 0 };
        Self {
            device,
            to_device,
            books: books.into(),
            refused_waits: 0.into(),
            memory: Some(memory),
        }
    }

    /// Allocates memory that later work on `stream` may use, or with no stream, anyone at once.
    #[inline]
    pub(super) fn alloc(&self, len: u64, stream: Option<&Stream>) -> Result<Extent, RangeError> {
        let mut books = self.lock();
        let extent = books.ranges.alloc(len)?;
        let busy = books.lanes.busy_until(&extent.range(), stream.map(Stream::id)).is_some();
        if (busy || books.lanes.sweep_is_due()) && !extent.is_empty() {
            return self.alloc_contended(books, extent, len, stream);
        }
        books.count_block();
        Ok(extent)
    }

    fn alloc_contended<'a>(
        &'a self,
        mut books: MutexGuard<'a, Books>,
        best_fit: Extent,
        len: u64,
        stream: Option<&Stream>,
    ) -> Result<Extent, RangeError> {
        let own = stream.map(Stream::id);
        if books.lanes.sweep_is_due() {
            books.lanes.fence_all();
        } else if own.is_none() {
            // Even if other memory serves this time: a fence put off until the pool has nothing
            // else would block the host for all the work queued by then.
            books.lanes.fence(&best_fit.range(), None);
        }
        books.ranges.free(best_fit);

        let outstanding = books.lanes.outstanding();
        if !outstanding.is_empty() {
            drop(books);
            self.settle(outstanding, |fence| _ = fence.poll());
            books = self.lock();
        }

        let (extent, fences) = match books.alloc_quiet(len, own) {
            Some(extent) => (extent, Fences::new()),
            None => {
                let extent = books.ranges.alloc(len)?;
                let fences = books.lanes.fence(&extent.range(), own);
                match own {
                    _ if fences.is_empty() => {}
                    Some(_) => books.stream_waits += 1,
                    None => books.host_waits += 1,
                }
                (extent, fences)
            }
        };
        books.count_block();
        drop(books);

        for fence in fences {
            match stream {
                Some(stream) => self.hold_back(stream, &fence),
                None => fence.wait(),
            }
        }
        Ok(extent)
    }

    fn hold_back(&self, stream: &Stream, fence: &Fence) {
        // An event of failed work refuses to be waited for, but has passed.
        if let Err(error) = stream.wait_event(fence.event())
            && !fence.poll()
        {
            if self.refused_waits.fetch_add(1, Ordering::Relaxed) == 0 {
                tracing::warn!(%error, "a stream can't wait for an event, so the host waits");
            }
            fence.wait();
        }
    }

    /// Frees an extent that the work queued so far on `streams` may still touch.
    #[inline]
    pub(super) fn free<'a>(&self, extent: Extent, streams: impl Iterator<Item = &'a Stream>) {
        let mut books = self.lock();
        if !extent.is_empty() {
            streams.for_each(|stream| books.lanes.note_free(stream, extent.range()));
        }
        books.ranges.free(extent);
        books.blocks -= 1;
    }

    #[inline]
    pub(super) fn check_stream(&self, stream: &Stream) -> device_backend::Result<()> {
        if *stream.device() == self.device {
            return Ok(());
        }
        Err(device_backend::Error::Invalid(format!(
            "a pool on {} can't be used with a stream of another `Device`, on {}",
            self.device.description(),
            stream.device().description()
        )))
    }

    pub(super) fn drain(&self) {
        let fences = self.lock().lanes.fence_all();
        // Recorded first, so that no fence covers work queued during the wait for another.
        for fence in &fences {
            fence.event();
        }
        self.settle(fences, Fence::wait);
    }

    /// Runs `check` on each fence, then retires those that have passed.
    fn settle(&self, fences: Fences, check: impl Fn(&Fence)) {
        fences.iter().for_each(|fence| check(fence));
        let idle = self.lock().lanes.retire();
        drop(idle);
    }

    #[inline]
    pub(super) fn device_ptr(&self, addr: u64) -> DevicePtr {
        DevicePtr::new(addr.wrapping_add(self.to_device))
    }

    pub(super) fn range(&self) -> Range<u64> {
        self.lock().ranges.range()
    }

    pub(super) fn stats(&self) -> Stats {
        let books = self.lock();
        Stats {
            capacity: books.ranges.capacity(),
            used: books.ranges.used(),
            peak: books.peak,
            largest_hole: books.ranges.largest_hole(),
            blocks: books.blocks,
            stream_waits: books.stream_waits,
            host_waits: books.host_waits + self.refused_waits.load(Ordering::Relaxed),
        }
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, Books> {
        // No user code runs under the lock.
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        let fences = self.lock().lanes.fence_all();
        let remains = Remains { fences, _memory: self.memory.take() };
        // The last block may be dropped in a host function, where waiting for its stream would
        // never end. Lent memory drops its owner only on a thread that may block in the driver.
        // SAFETY: the range is empty.
        drop(unsafe { DeviceMemory::from_raw(&self.device, DevicePtr::new(0), 0, remains) });
    }
}

/// A dropped pool's memory, which goes back only after the work that may touch it.
struct Remains {
    fences: Fences,
    _memory: Option<Box<dyn Send + Sync>>,
}

impl Drop for Remains {
    fn drop(&mut self) {
        self.fences.iter().for_each(|fence| fence.wait());
    }
}
