//! The state that a pool shares with its blocks: the memory, and its bookkeeping under one lock.
//!
//! The lock is never held across a call to the driver, and a free makes no such call at all, so a
//! block can be dropped anywhere, a stream's host function included.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use device_backend::{Device, DeviceMemory, DevicePtr, Stream, process::Birth};

use super::block::Claim;
use super::books::{Books, Part};
use super::fence::Fence;
use super::growth::Growth;
use super::lock::{Guard, Lock};
use super::region::Hook;
use super::stats::Stats;
use super::stream_frees::Fences;
use crate::{Error, Extent, Result};

/// How often an allocation may find the limit reached while other threads grow and trim.
const MOST_REFUSALS: usize = 16;

pub(super) const FORKED: &str = "a forked child can't use its parent's pool";

pub(super) struct Arena {
    pub(super) device: Device,
    /// `None` for a pool of fixed size.
    pub(super) growth: Option<Growth>,
    pub(super) hook: Option<Box<dyn Hook>>,
    /// The blocks that foreign code holds by address. Like any block, each keeps the arena alive.
    pub(super) raw: Mutex<HashMap<u64, Claim>>,
    books: Lock<Books>,
    refused_waits: AtomicU64,
    pub(super) birth: Birth,
}

impl Arena {
    pub(super) fn new(device: Device, books: Books, hook: Option<Box<dyn Hook>>) -> Self {
        Self {
            device,
            growth: None,
            hook,
            raw: Mutex::default(),
            books: Lock::new(books),
            refused_waits: 0.into(),
            birth: Birth::now(),
        }
    }

    /// The fast path: allocates a block whose first stream is `home`, if that needs no fence and no
    /// growth. Later work on `ordered` may use the block. If `ordered` is `None`, anyone may use it at
    /// once.
    #[inline(always)]
    pub(super) fn alloc_quickly(
        self: &Arc<Self>,
        len: usize,
        home: Option<&Stream>,
        ordered: Option<&Stream>,
    ) -> Option<Claim> {
        let mut books = self.lock();
        let extent = books.best_fit(len as u64)?;
        if books.is_contended(&extent, ordered) {
            books.layout.ranges.free(extent);
            return None;
        }
        let extent = books.hand_out(extent, len as u64);
        let home = home.map(|stream| books.frees.handle_to(stream));
        drop(books);
        Some(Claim::new(self.clone(), extent, len, home))
    }

    /// The slow path of [`alloc_quickly`](Self::alloc_quickly), which may wait for fences and grow the
    /// pool.
    pub(super) fn alloc(
        self: &Arc<Self>,
        len: usize,
        home: Option<&Stream>,
        ordered: Option<&Stream>,
    ) -> Result<Claim> {
        home.map_or(Ok(()), |stream| self.check_stream(stream))?;
        let found = self.try_alloc(len as u64, ordered);
        let extent = found.map_or_else(|| self.alloc_from_more(len as u64, ordered), Ok)?;
        Ok(Claim::new(self.clone(), extent, len, home.cloned()))
    }

    fn try_alloc(&self, len: u64, stream: Option<&Stream>) -> Option<Extent> {
        let mut books = self.lock();
        books.take_back_written();
        let extent = books.best_fit(len)?;
        if books.is_contended(&extent, stream) {
            return self.alloc_contended(books, extent, len, stream);
        }
        Some(books.hand_out(extent, len))
    }

    /// Grows the pool. At the limit, or if the driver has no memory, it trims idle parts and tries
    /// again.
    fn alloc_from_more(&self, len: u64, stream: Option<&Stream>) -> Result<Extent> {
        let growth = self.growth.as_ref().filter(|_| len <= self.lock().stats.limit);
        let mut refusals = 0;
        loop {
            let before = self.lock().changes;
            let grown = growth.map_or(Ok(false), |it| self.grow(it, len, false));
            let is_refused = !matches!(grown, Ok(true));
            if is_refused && growth.is_some() {
                self.trim();
            }
            if let Some(extent) = self.try_alloc(len, stream) {
                return Ok(extent);
            }
            refusals += usize::from(is_refused);
            let books = self.lock();
            // Try again if any thread has changed the pool's memory since, by growing or by trimming.
            if is_refused && (books.changes == before || refusals == MOST_REFUSALS) {
                grown?;
                return Err(books.out_of_memory(len));
            }
        }
    }

    fn alloc_contended<'a>(
        &'a self,
        mut books: Guard<'a, Books>,
        best_fit: Extent,
        len: u64,
        stream: Option<&Stream>,
    ) -> Option<Extent> {
        let own = stream.map(Stream::id);
        if books.frees.sweep_is_due() {
            books.frees.fence_all();
        } else if own.is_none() {
            // Make the fence now, even if other memory is used this time. If it were made only once the
            // pool had nothing else, the host would wait for all the work queued by then.
            books.frees.fence(&best_fit.range(), None);
        }
        books.layout.ranges.free(best_fit);

        let outstanding = books.frees.outstanding();
        if !outstanding.is_empty() {
            drop(books);
            self.settle(outstanding, |fence| _ = fence.poll());
            books = self.lock();
        }

        let extent = books.quiet_fit(len, own).or_else(|| books.best_fit(len))?;
        let fences = books.frees.fence(&extent.range(), own);
        match own {
            _ if fences.is_empty() => {}
            Some(_) => books.stats.stream_waits += 1,
            None => books.stats.host_waits += 1,
        }
        let extent = books.hand_out(extent, len);
        drop(books);

        for fence in fences {
            match stream {
                Some(stream) => self.hold_back(stream, &fence),
                None => fence.wait(),
            }
        }
        Some(extent)
    }

    fn hold_back(&self, stream: &Stream, fence: &Fence) {
        // Waiting for an event of failed work is an error too, but that work has ended.
        if let Err(error) = stream.wait_event(fence.event())
            && !fence.poll()
        {
            if self.refused_waits.fetch_add(1, Ordering::Relaxed) == 0 {
                tracing::warn!(%error, "a stream can't wait for an event, so the host waits");
            }
            fence.wait();
        }
    }

    /// Frees an extent that the work queued so far on `home` and `others` may still touch.
    #[inline(always)]
    pub(super) fn free(&self, extent: Extent, home: &mut Option<Stream>, others: &[Stream]) {
        let mut books = self.lock();
        if !extent.is_empty() {
            for stream in others {
                books.frees.note_free(stream, extent.range());
            }
            if let Some(frees) = home.as_ref().map(|it| books.frees.note_free(it, extent.range())) {
                frees.keep_handle(home);
            }
        }
        books.take_back(extent);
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

    /// In a forked child, leaks the arena and returns true. Every handle calls this when it is dropped,
    /// since dropping the arena would wait for streams whose threads the child doesn't have.
    #[inline]
    pub(super) fn leak_if_inherited(self: &Arc<Self>) -> bool {
        self.birth.is_inherited().then(|| std::mem::forget(self.clone())).is_some()
    }

    pub(super) fn drain(&self) {
        let Some(fences) = self.lock_if_ours().map(|mut it| it.frees.fence_all()) else { return };
        self.settle(fences, Fence::wait);
    }

    /// Runs `check` on each fence, then retires those that have passed.
    pub(super) fn settle(&self, fences: Fences, check: impl Fn(&Fence)) {
        // Recorded first, so that no fence covers work queued during the wait for another.
        fences.iter().for_each(|fence| _ = fence.event());
        fences.iter().for_each(|fence| check(fence));
        let idle = self.lock().frees.retire();
        drop(idle);
    }

    pub(super) fn stats(&self) -> Stats {
        let Some(books) = self.lock_if_ours() else { return Stats::new(0) };
        Stats {
            largest_hole: books.layout.ranges.largest_hole(),
            host_waits: books.stats.host_waits + self.refused_waits.load(Ordering::Relaxed),
            ..books.stats
        }
    }

    #[inline]
    pub(super) fn lock(&self) -> Guard<'_, Books> {
        self.books.lock()
    }

    /// Returns `None` in a forked child, where a thread of the parent's may have held the lock at the
    /// fork.
    #[inline]
    pub(super) fn lock_if_ours(&self) -> Option<Guard<'_, Books>> {
        (!self.birth.is_inherited()).then(|| self.lock())
    }

    /// A forked child has neither the pinned memory nor the streams' threads, and its parent would
    /// hand the same shared memory out again.
    #[inline]
    pub(super) fn check_process(&self) -> Result<()> {
        if self.birth.is_inherited() { Err(Error::Invalid(FORKED.into())) } else { Ok(()) }
    }
}

/// Ignores poison, since no user code runs under the pool's locks.
#[inline]
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Drop for Arena {
    fn drop(&mut self) {
        let books = self.books.get_mut();
        let (fences, parts) = (books.frees.fence_all(), std::mem::take(&mut books.parts));
        let remains =
            Remains { fences, parts, hook: self.hook.take(), _growth: self.growth.take() };
        // The last block may be dropped in a host function, where waiting for its stream would never
        // end. So wrap the remains in an empty `DeviceMemory`, which drops its owner on a thread that
        // may block.
        // SAFETY: the range is empty.
        drop(unsafe { DeviceMemory::from_raw(&self.device, DevicePtr::new(0), 0, remains) });
    }
}

/// A dropped pool's memory, which goes back only after the work that may touch it.
struct Remains {
    fences: Fences,
    parts: BTreeMap<u64, Part>,
    hook: Option<Box<dyn Hook>>,
    _growth: Option<Growth>,
}

impl Drop for Remains {
    fn drop(&mut self) {
        self.fences.iter().for_each(|fence| fence.wait());
        if let Some(hook) = &self.hook {
            self.parts.values().for_each(|part| hook.remove(&part.region));
        }
    }
}
