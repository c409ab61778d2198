//! The pinned staging memory, in slots of one chunk. It is pinned when it is first wanted.
//!
//! Pinning is slow and takes the driver lock, so threads of its own do it. A small segment comes
//! first, which lets I/O start while the rest are pinned side by side.

use std::{mem, ops::Range, sync::Arc, thread};

use device_backend::{Device, FallbackKind, Fallbacks, PinnedMemory, drop_later, process::contain};

use super::{CHUNK, pace::RUN};
use crate::{Error, Result, error::contained};

const FIRST_SEGMENT: usize = 2 * RUN * CHUNK;
/// The rest is cut into no more than this many segments, of at least this size.
const MOST_SHARES: usize = 4;
const LEAST_SHARE: usize = 8 * RUN * CHUNK;

/// Slots in a row, aligned to a page, for the use of whoever holds this. It keeps its segment
/// mapped, so I/O or a copy that owns one is safe whatever becomes of the reactor.
#[derive(Debug)]
pub(super) struct Slots {
    pub(super) memory: Arc<PinnedMemory>,
    segment: usize,
    slots: Range<usize>,
}

impl Slots {
    pub(super) fn ptr(&self) -> *mut u8 {
        self.memory.host_ptr().wrapping_add(self.slots.start * CHUNK)
    }
}

/// Memory that was pinned in one piece. No copy may cross from one into another.
struct Segment {
    memory: Arc<PinnedMemory>,
    is_free: Vec<bool>,
}

/// Carries a segment, or the reason why there is none, to [`Ring::receive`].
type Deliver = Arc<dyn Fn(Result<PinnedMemory>) + Send + Sync>;

pub(super) struct Ring {
    segments: Vec<Segment>,
    /// The segment and the slot after those that were taken last.
    next: (usize, usize),
    /// Its size once all of it is pinned.
    bytes: usize,
    /// How many segments are being pinned.
    awaited: usize,
    device: Device,
    fallbacks: Arc<Fallbacks>,
    deliver: Deliver,
}

impl Ring {
    pub(super) fn new(
        device: &Device,
        bytes: usize,
        fallbacks: &Arc<Fallbacks>,
        deliver: impl Fn(Result<PinnedMemory>) + Send + Sync + 'static,
    ) -> Self {
        Self {
            segments: Vec::new(),
            next: (0, 0),
            // With two slots, both hops can still run at once.
            bytes: bytes.div_ceil(CHUNK).max(2).saturating_mul(CHUNK),
            awaited: 0,
            device: device.clone(),
            fallbacks: fallbacks.clone(),
            deliver: Arc::new(deliver),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn is_pinning(&self) -> bool {
        self.awaited > 0
    }

    /// Starts to pin the ring, unless it has memory or is getting some.
    pub(super) fn pin(&mut self) {
        if !self.is_pinning() && self.segments.is_empty() {
            self.pin_segment(self.bytes.min(FIRST_SEGMENT));
        }
    }

    fn pin_segment(&mut self, len: usize) {
        self.awaited += 1;
        let (device, deliver) = (self.device.clone(), Arc::clone(&self.deliver));
        let pin = move || deliver(contained(|| device.pinned(len)));
        if let Err(error) = thread::Builder::new().name("memlane-ring".into()).spawn(pin) {
            (self.deliver)(Err(Error::io("start", "the thread that pins the ring", error)));
        }
    }

    /// Takes in what was delivered. It fails if that leaves the ring with no slot at all, and the
    /// next [`pin`](Self::pin) then tries again.
    pub(super) fn receive(&mut self, segment: Result<PinnedMemory>) -> Result<()> {
        self.awaited -= 1;
        match segment.map(Arc::new) {
            Ok(memory) => {
                if self.segments.is_empty() {
                    let rest = self.bytes - memory.len();
                    let share = rest.div_ceil(MOST_SHARES).next_multiple_of(LEAST_SHARE);
                    for at in (0..rest).step_by(share.max(1)) {
                        self.pin_segment(share.min(rest - at));
                    }
                }
                self.segments.push(Segment { is_free: vec![true; memory.len() / CHUNK], memory });
            }
            Err(error) if self.segments.is_empty() => return Err(error),
            Err(error) => {
                let reason = format!("only a part of the ring could be pinned: {error}");
                contain(|| self.fallbacks.note(FallbackKind::SmallRing, reason));
            }
        }
        Ok(())
    }

    /// Gives the memory back. No slot may be in use, and no pinning under way.
    pub(super) fn release(&mut self) {
        self.segments.drain(..).for_each(|segment| drop_later(segment.memory));
    }

    /// Keeps the memory mapped for ever.
    pub(super) fn leak(&mut self) {
        mem::forget(mem::take(&mut self.segments));
    }

    /// Slots for `len` bytes. The first that are free are likely to be in the CPU's cache still, and
    /// those after the last that were taken are likely to have left it.
    pub(super) fn take(&mut self, len: usize, warm: bool) -> Option<Slots> {
        self.pin();
        let count = len.div_ceil(CHUNK);
        let find = |(first, from): (usize, usize)| {
            self.segments.iter().enumerate().skip(first).find_map(|(index, segment)| {
                let skipped = if index == first { from } else { 0 };
                let mut rows = segment.is_free.windows(count).enumerate().skip(skipped);
                rows.find(|(_, row)| !row.contains(&false)).map(|(slot, _)| (index, slot))
            })
        };
        let (segment, slot) = if warm { None } else { find(self.next) }.or_else(|| find((0, 0)))?;
        let (slots, Segment { memory, is_free }) =
            (slot..slot + count, &mut self.segments[segment]);
        is_free[slots.clone()].fill(false);
        self.next = (segment, slots.end);
        Some(Slots { memory: Arc::clone(memory), segment, slots })
    }

    pub(super) fn put(&mut self, Slots { segment, slots, .. }: Slots) {
        self.segments[segment].is_free[slots].fill(true);
    }
}
