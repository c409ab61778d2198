//! Which streams may still touch which freed addresses.
//!
//! This is kept beside the holes, not in them, so a freed block merges at once whatever its
//! streams. An address stays listed until a fence shows that the work has ended, even if it is
//! allocated again meanwhile: that can cost a needless wait but never a missing one, and lets a
//! stream reuse its own memory without changing anything here. Nothing here calls the driver.

use std::ops::Range;
use std::sync::Arc;

use device_backend::{Stream, StreamId};

use super::fence::Fence;
use super::range_set::RangeSet;

/// How many fences are kept apart for one stream, which bounds a look-up while it is stalled.
const MAX_FENCES: usize = 8;

/// How many streams may be added before all are fenced. A listed stream is kept alive, and one whose
/// memory nobody wants would otherwise stay for ever.
const SWEEP_EVERY: usize = 32;

/// How many handles to a stream are kept for new blocks.
const SPARE_HANDLES: usize = 64;

pub(super) type Fences = Vec<Arc<Fence>>;

/// The frees of one stream.
pub(super) struct StreamFrees {
    id: StreamId,
    stream: Stream,
    /// From dropped blocks. Passing one on spares two atomic operations.
    spare: Vec<Stream>,
    /// Freed since the last fence.
    unfenced: RangeSet,
    /// Oldest first. Each fence also covers the sets before its own.
    fenced: Vec<(Arc<Fence>, RangeSet)>,
}

impl StreamFrees {
    /// Takes a handle to its stream, unless it has enough.
    #[inline]
    pub(super) fn keep_handle(&mut self, handle: &mut Option<Stream>) {
        if self.spare.len() < SPARE_HANDLES
            && let Some(handle) = handle.take()
        {
            self.spare.push(handle);
        }
    }

    fn overlap_end(&self, range: &Range<u64>) -> Option<u64> {
        let fenced = self.fenced.iter().map(|(_, set)| set);
        fenced.chain([&self.unfenced]).filter_map(|set| set.overlap_end(range)).max()
    }

    /// The earliest fence after which this stream leaves `range` alone.
    fn fence(&mut self, range: &Range<u64>) -> Option<Arc<Fence>> {
        if self.unfenced.overlap_end(range).is_some() {
            let fence = Arc::new(Fence::new(&self.stream));
            self.fenced.push((fence, std::mem::take(&mut self.unfenced)));
            if self.fenced.len() > MAX_FENCES {
                let (_, oldest) = self.fenced.remove(0);
                self.fenced[0].1.absorb(oldest);
            }
        }
        let (fence, _) = self.fenced.iter().rfind(|(_, set)| set.overlap_end(range).is_some())?;
        Some(fence.clone())
    }
}

/// The frees of all streams that may still be at work on them.
///
/// In the methods that take it, `own` is a stream whose work needs no waiting for.
#[derive(Default)]
pub(super) struct PendingFrees {
    streams: Vec<StreamFrees>,
    /// The fewest streams that there have been since all were last fenced.
    swept: usize,
}

impl PendingFrees {
    /// Notes that the work queued on `stream` so far may touch `range`.
    #[inline]
    pub(super) fn note_free(&mut self, stream: &Stream, range: Range<u64>) -> &mut StreamFrees {
        let id = stream.id();
        let index = self.streams.iter().position(|frees| frees.id == id).unwrap_or_else(|| {
            let (stream, unfenced) = (stream.clone(), RangeSet::default());
            self.streams.push(StreamFrees {
                id,
                stream,
                spare: Vec::new(),
                unfenced,
                fenced: Vec::new(),
            });
            self.streams.len() - 1
        });
        self.streams[index].unfenced.insert(range);
        &mut self.streams[index]
    }

    /// A clone of `stream`.
    #[inline]
    pub(super) fn handle_to(&mut self, stream: &Stream) -> Stream {
        let frees = self.streams.iter_mut().find(|frees| frees.id == stream.id());
        frees.and_then(|frees| frees.spare.pop()).unwrap_or_else(|| stream.clone())
    }

    /// If queued work may touch `range`, the next address at which a quiet range could start.
    #[inline]
    pub(super) fn busy_until(&self, range: &Range<u64>, own: Option<StreamId>) -> Option<u64> {
        let mut until = None;
        for frees in self.streams.iter().filter(|frees| Some(frees.id) != own) {
            until = until.max(frees.overlap_end(range));
        }
        until
    }

    /// The fences that stand between `range` and a new owner.
    pub(super) fn fence(&mut self, range: &Range<u64>, own: Option<StreamId>) -> Fences {
        let others = self.streams.iter_mut().filter(|frees| Some(frees.id) != own);
        others.filter_map(|frees| frees.fence(range)).collect()
    }

    /// Fences every free so far.
    pub(super) fn fence_all(&mut self) -> Fences {
        self.swept = self.streams.len();
        self.fence(&(0..u64::MAX), None)
    }

    #[inline]
    pub(super) fn sweep_is_due(&self) -> bool {
        self.streams.len() >= self.swept + SWEEP_EVERY
    }

    /// Every fence that hasn't been retired.
    pub(super) fn outstanding(&self) -> Fences {
        self.streams
            .iter()
            .flat_map(|frees| &frees.fenced)
            .map(|(fence, _)| fence.clone())
            .collect()
    }

    /// Forgets what lies behind fences that have passed, and returns the streams left with nothing.
    #[must_use = "a stream's last handle calls the driver, so drop these outside the lock"]
    pub(super) fn retire(&mut self) -> Vec<StreamFrees> {
        for frees in &mut self.streams {
            if let Some(last) = frees.fenced.iter().rposition(|(fence, _)| fence.has_passed()) {
                frees.fenced.drain(..=last);
            }
        }
        let is_idle =
            |frees: &mut StreamFrees| frees.unfenced.is_empty() && frees.fenced.is_empty();
        let idle = self.streams.extract_if(.., is_idle).collect();
        self.swept = self.swept.min(self.streams.len());
        idle
    }
}
