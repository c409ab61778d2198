//! A pool's bookkeeping, which its one lock guards. Nothing here calls the driver or the user's code.

use std::collections::BTreeMap;
use std::sync::Arc;

use device_backend::{Stream, StreamId};

use super::layout::{Layout, Stretch};
use super::memory::Backing;
use super::stream_frees::PendingFrees;
use super::{Region, Stats};
use crate::trace::Recording;
use crate::{BlockInfo, Extent};

/// How many holes a stream looks at for memory that it needn't wait for. The host looks at all of
/// them, since its wait blocks a thread.
const STREAM_TRIES: usize = 16;

pub(super) struct Books {
    pub(super) layout: Layout,
    pub(super) frees: PendingFrees,
    /// By their start.
    pub(super) parts: BTreeMap<u64, Part>,
    /// How many times a part has come or gone.
    pub(super) changes: u64,
    /// By the index of each live block's extent.
    pub(super) notes: Vec<Note>,
    /// A hole is split only for a request of at most this share of it.
    pub(super) split_share: Option<f64>,
    /// Dropped blocks that a peer was writing to. They count as blocks until that has ended.
    pub(super) written: Vec<Extent>,
    pub(super) recording: Option<Recording>,
    /// The statistics, except for the largest hole, which is computed on demand.
    pub(super) stats: Stats,
}

/// Memory that is added to the pool, and removed from it, as a whole.
pub(super) struct Part {
    pub(super) region: Region,
    /// `None` for a piece of the pool's reserved addresses.
    pub(super) backing: Option<Arc<dyn Backing>>,
    /// Whether it was added by growing.
    pub(super) can_trim: bool,
}

#[derive(Default)]
pub(super) struct Note {
    pub(super) asked: u64,
    pub(super) label: Option<Box<str>>,
    /// The serial number of its handle, or zero if it has none.
    pub(super) export: u64,
}

impl Books {
    /// The best fit, whatever work is queued on it.
    #[inline(always)]
    pub(super) fn best_fit(&mut self, len: u64) -> Option<Extent> {
        let extent = self.layout.ranges.alloc(len).ok()?;
        Some(match self.split_share {
            None => extent,
            Some(share) => self.split_or_not(extent, share),
        })
    }

    /// Whether a new extent must take the slow path, because another stream may touch it or a sweep is
    /// due.
    #[inline(always)]
    pub(super) fn is_contended(&self, extent: &Extent, stream: Option<&Stream>) -> bool {
        let is_busy = self.frees.busy_until(&extent.range(), stream.map(Stream::id)).is_some();
        (is_busy || self.frees.sweep_is_due()) && !extent.is_empty()
    }

    /// Counts a fresh extent as a block.
    #[inline(always)]
    pub(super) fn hand_out(&mut self, extent: Extent, asked: u64) -> Extent {
        self.stats.blocks += 1;
        self.stats.peak_blocks = self.stats.peak_blocks.max(self.stats.blocks);
        if extent.is_empty() {
            return extent;
        }
        if self.notes.len() <= extent.index() {
            self.notes.resize_with(extent.index() + 1, Note::default);
        }
        self.notes[extent.index()].asked = asked;
        let stats = &mut self.stats;
        stats.used += extent.len();
        stats.peak = stats.peak.max(stats.used);
        if let Some(recording) = &mut self.recording {
            recording.allocated(extent.offset(), extent.len(), asked);
        }
        extent
    }

    #[inline(always)]
    pub(super) fn take_back(&mut self, extent: Extent) {
        if extent.is_empty() {
            self.stats.blocks -= 1;
            return;
        }
        let note = &mut self.notes[extent.index()];
        note.label = None;
        if std::mem::take(&mut note.export) != 0 {
            return self.take_back_exported(extent);
        }
        self.release(extent);
    }

    #[inline(never)]
    fn take_back_exported(&mut self, extent: Extent) {
        self.take_back_written();
        if self.backing_at(&extent).is_some_and(|backing| backing.revoke(extent.offset())) {
            self.written.push(extent);
        } else {
            self.release(extent);
        }
    }

    /// Frees the dropped blocks whose peers have stopped writing.
    pub(super) fn take_back_written(&mut self) {
        for extent in std::mem::take(&mut self.written) {
            if self.backing_at(&extent).is_some_and(|it| it.is_written(extent.offset())) {
                self.written.push(extent);
            } else {
                self.release(extent);
            }
        }
    }

    fn backing_at(&self, extent: &Extent) -> Option<&dyn Backing> {
        self.part_at(extent.offset())?.backing.as_deref()
    }

    #[inline(always)]
    fn release(&mut self, extent: Extent) {
        self.stats.blocks -= 1;
        if let Some(recording) = &mut self.recording {
            recording.freed(extent.offset(), extent.len());
        }
        self.stats.used -= extent.len();
        self.layout.ranges.free(extent);
    }

    #[inline(never)]
    fn split_or_not(&mut self, mut extent: Extent, share: f64) -> Extent {
        let hole = self.layout.ranges.reach(&extent);
        if !extent.is_empty() && extent.len() as f64 > share * (hole.end - hole.start) as f64 {
            self.layout.ranges.widen(&mut extent);
        }
        extent
    }

    /// The best fit among the places that no queued work, other than `own`'s, may touch.
    ///
    /// `split_share` may then widen the extent over places that queued work does touch.
    pub(super) fn quiet_fit(&mut self, len: u64, own: Option<StreamId>) -> Option<Extent> {
        let extent = self.quiet_place(len, own)?;
        Some(
            self.split_share
                .into_iter()
                .fold(extent, |extent, share| self.split_or_not(extent, share)),
        )
    }

    fn quiet_place(&mut self, len: u64, own: Option<StreamId>) -> Option<Extent> {
        let busy_until = |start, len| self.frees.busy_until(&(start..start + len), own);
        if own.is_some() {
            // A stream's wait is cheap, so it isn't worth cutting a hole in two to avoid.
            return self.layout.ranges.alloc_placed(len, STREAM_TRIES, |hole, len| {
                [hole.start, hole.end - len].into_iter().find(|&at| busy_until(at, len).is_none())
            });
        }
        self.layout.ranges.alloc_placed(len, usize::MAX, |hole, len| {
            let mut at = hole.start;
            while at <= hole.end - len {
                let Some(end) = busy_until(at, len) else { return Some(at) };
                at = end;
            }
            None
        })
    }

    pub(super) fn part_at(&self, addr: u64) -> Option<&Part> {
        let (_, part) = self.parts.range(..=addr).next_back()?;
        Some(part).filter(|part| part.region.range.contains(&addr))
    }

    /// Pieces of reserved addresses that touch are one region.
    pub(super) fn regions(&self) -> Vec<Region> {
        let mut regions = Vec::<Region>::new();
        for Part { region, backing, .. } in self.parts.values() {
            match regions.last_mut() {
                Some(last) if backing.is_none() && last.range.end == region.base() => {
                    last.range.end = region.range.end;
                }
                _ => regions.push(region.clone()),
            }
        }
        regions
    }

    /// The live blocks that aren't empty, from the lowest up.
    pub(super) fn blocks(&self) -> impl Iterator<Item = BlockInfo> {
        self.layout.walk().filter_map(|(range, stretch)| match stretch {
            Stretch::Block(index) => Some(self.describe(range, index)),
            Stretch::Gap | Stretch::Hole => None,
        })
    }

    pub(super) fn describe(&self, range: std::ops::Range<u64>, index: usize) -> BlockInfo {
        let Note { asked, label, .. } = &self.notes[index];
        BlockInfo {
            addr: range.start,
            asked: *asked,
            size: range.end - range.start,
            label: label.clone(),
        }
    }
}
