//! The pinned staging memory, in slots of one chunk.

use std::{collections::VecDeque, mem, sync::Arc};

use device_backend::{Device, PinnedMemory};

use super::CHUNK;
use crate::Result;

/// [`CHUNK`] bytes, aligned to a page, for the use of whoever holds this. It keeps the whole ring
/// mapped, so I/O or a copy that owns one is safe whatever becomes of the reactor.
#[derive(Debug)]
pub(super) struct Slot {
    ptr: *mut u8,
    _memory: Arc<PinnedMemory>,
}

// SAFETY: the slot is the only way to its bytes, and it keeps them alive.
unsafe impl Send for Slot {}

impl Slot {
    pub(super) fn ptr(&self) -> *mut u8 {
        self.ptr
    }
}

/// The free slots, the one used last at the back.
pub(super) struct Ring {
    free: VecDeque<Slot>,
    memory: Arc<PinnedMemory>,
}

impl Ring {
    pub(super) fn new(device: &Device, bytes: usize) -> Result<Self> {
        // With two slots, both hops can still run at once.
        let slots = bytes.div_ceil(CHUNK).max(2);
        let bytes = slots.saturating_mul(CHUNK);
        let memory = Arc::new(device.pinned(bytes)?);
        let base = memory.host_ptr();
        let slot = |at| Slot { ptr: base.wrapping_add(at * CHUNK), _memory: Arc::clone(&memory) };
        Ok(Self { free: (0..slots).rev().map(slot).collect(), memory })
    }

    pub(super) fn bytes(&self) -> usize {
        self.memory.len()
    }

    /// Keeps the memory mapped for ever.
    pub(super) fn leak(&self) {
        mem::forget(Arc::clone(&self.memory));
    }

    /// A slot that is likely to be in the CPU's cache still, or one that is likely to have left it.
    pub(super) fn take(&mut self, warm: bool) -> Option<Slot> {
        if warm { self.free.pop_back() } else { self.free.pop_front() }
    }

    pub(super) fn put(&mut self, slot: Slot) {
        self.free.push_back(slot);
    }
}
