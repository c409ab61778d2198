//! The pinned staging memory, in slots of one chunk. It is pinned when it is first wanted.
//!
//! Pinning is slow and takes the driver lock, so a thread of its own does it. That thread delivers
//! a small segment first, which lets I/O start while it pins the rest.

use std::{collections::VecDeque, mem, sync::Arc, thread};

use device_backend::{Device, FallbackKind, Fallbacks, PinnedMemory, drop_later, process::contain};

use super::CHUNK;
use crate::{Error, Result};

const FIRST_SEGMENT: usize = 8 * CHUNK;

/// [`CHUNK`] bytes, aligned to a page, for the use of whoever holds this. It keeps its segment
/// mapped, so I/O or a copy that owns one is safe whatever becomes of the reactor.
#[derive(Debug)]
pub(super) struct Slot {
    ptr: *mut u8,
    pub(super) _memory: Arc<PinnedMemory>,
}

// SAFETY: the slot is the only way to its bytes, and it keeps them alive.
unsafe impl Send for Slot {}

impl Slot {
    pub(super) fn ptr(&self) -> *mut u8 {
        self.ptr
    }
}

/// Carries a segment, or the error that ended the pinning, to [`Ring::receive`].
type Deliver = Arc<dyn Fn(Result<PinnedMemory>) + Send + Sync>;

pub(super) struct Ring {
    /// The free slots, the one used last at the back.
    free: VecDeque<Slot>,
    segments: Vec<Arc<PinnedMemory>>,
    /// Its size once all of it is pinned.
    bytes: usize,
    is_pinning: bool,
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
            free: VecDeque::new(),
            segments: Vec::new(),
            // With two slots, both hops can still run at once.
            bytes: bytes.div_ceil(CHUNK).max(2).saturating_mul(CHUNK),
            is_pinning: false,
            device: device.clone(),
            fallbacks: fallbacks.clone(),
            deliver: Arc::new(deliver),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn is_pinning(&self) -> bool {
        self.is_pinning
    }

    /// Starts to pin the ring, unless it has memory or is getting some.
    pub(super) fn pin(&mut self) {
        if self.is_pinning || !self.segments.is_empty() {
            return;
        }
        self.is_pinning = true;
        let (device, deliver, bytes) = (self.device.clone(), Arc::clone(&self.deliver), self.bytes);
        let pin = move || {
            let first = bytes.min(FIRST_SEGMENT);
            for len in [first, bytes - first].into_iter().filter(|&len| len > 0) {
                let segment = contain(|| device.pinned(len));
                match segment.unwrap_or(Err(device_backend::Error::Panicked)) {
                    Ok(segment) => deliver(Ok(segment)),
                    Err(error) => return deliver(Err(error.into())),
                }
            }
        };
        if let Err(error) = thread::Builder::new().name("memlane-ring".into()).spawn(pin) {
            (self.deliver)(Err(Error::io("start", "the thread that pins the ring", error)));
        }
    }

    /// Takes in what was delivered. It fails if that leaves the ring with no slot at all, and the
    /// next [`pin`](Self::pin) then tries again.
    pub(super) fn receive(&mut self, segment: Result<PinnedMemory>) -> Result<()> {
        self.is_pinning = false;
        match segment.map(Arc::new) {
            Ok(memory) => {
                for at in (0..memory.len()).step_by(CHUNK) {
                    let ptr = memory.host_ptr().wrapping_add(at);
                    self.free.push_front(Slot { ptr, _memory: Arc::clone(&memory) });
                }
                self.segments.push(memory);
                self.is_pinning =
                    self.segments.iter().map(|it| it.len()).sum::<usize>() < self.bytes;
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
        self.free.clear();
        self.segments.drain(..).for_each(drop_later);
    }

    /// Keeps the memory mapped for ever.
    pub(super) fn leak(&mut self) {
        mem::forget(mem::take(&mut self.segments));
    }

    /// A slot that is likely to be in the CPU's cache still, or one that is likely to have left it.
    pub(super) fn take(&mut self, warm: bool) -> Option<Slot> {
        self.pin();
        if warm { self.free.pop_back() } else { self.free.pop_front() }
    }

    pub(super) fn put(&mut self, slot: Slot) {
        self.free.push_back(slot);
    }
}
