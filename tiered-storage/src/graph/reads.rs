//! Reading buffers in a captured pass, where they lie or through the recordings' own memory.

use std::{
    collections::HashSet,
    sync::{Arc, Weak},
    time::Duration,
};

use device_backend::DevicePtr;

use super::{Capture, capture::Draft};
use crate::{Buffer, Result, Tier, lock};

/// A buffer's place on the device at every replay, from [`Capture::read`].
///
/// The bytes are there for the work that the capture's stream captures until this is dropped. Work
/// on another stream must be ordered against that one by you. Nothing may write to them.
#[derive(Debug)]
pub struct CapturedRead<'a> {
    capture: &'a Capture,
    ptr: DevicePtr,
    len: usize,
}

/// # Captured passes
impl Capture {
    /// Divides the device budget for a pass that [reads](Self::read) these buffers, and uses at
    /// most `at_once` of them at a time.
    ///
    /// The call loads the buffers that fit. If some don't, it makes room for the staging ring and
    /// for `at_once` buffers of the longest length. The buffers that are then still on the device
    /// stay there while the recording lives.
    ///
    /// # Errors
    ///
    /// As for [a lease](Buffer#leases).
    pub fn plan<'a>(
        &self,
        pass: impl IntoIterator<Item = &'a Buffer>,
        at_once: usize,
    ) -> Result<()> {
        let mut seen = HashSet::new();
        let pass: Vec<_> = pass.into_iter().collect();
        self.with(|draft| {
            draft.stage.store.prefetch(pass.iter().copied()).wait()?;
            let pass: Vec<_> = pass.into_iter().filter(|it| seen.insert(it.id())).collect();
            if !pass.iter().all(|it| is_on_device(it)) {
                // Making room may evict any buffer but a stable one, which has a budget of its own.
                let may_stream = |it: &&&Buffer| !is_on_device(it) || it.stable_ptr().is_none();
                let longest = pass.iter().filter(may_stream).map(|it| it.len()).max().unwrap_or(0);
                while !draft.prepare_ring(Duration::MAX)? {}
                let busy = draft.busy_slots.len();
                (0..at_once).try_for_each(|_| draft.take_slot(longest).map(drop))?;
                draft.busy_slots.truncate(busy);
            }
            draft.keep_on_device(pass.into_iter().filter(|it| is_on_device(it)).collect())
        })
    }

    /// Gives the buffer a place on the device for the work that is captured next.
    ///
    /// A buffer that is on the device stays where it is for the recording's life, a stable one at
    /// its stable address. Any other is [loaded](Self::load) at each replay, into memory that the
    /// store's recordings share and that counts against the device budget. Call
    /// [`plan`](Self::plan) first, or the buffers that stay may leave no room for that memory.
    ///
    /// # Errors
    ///
    /// As for [`load`](Self::load).
    pub fn read(&self, buffer: &Buffer) -> Result<CapturedRead<'_>> {
        let ptr = self.with(|draft| {
            let id = draft.stage.store.runtime().ids([buffer])?[0];
            if is_on_device(buffer) && !draft.resources.holds.contains_key(&id) {
                draft.keep_on_device(vec![buffer])?;
            }
            if let Some((_, lease)) = draft.resources.staying.get(&id) {
                return Ok(lease.ptr());
            }
            let slot = draft.take_slot(buffer.len())?;
            // SAFETY: the recording keeps the slot. Replays take turns, and within one, all that
            // read the slot before lies earlier on this stream.
            unsafe { draft.load(&self.stream, buffer, slot) }.map(|()| slot)
        })?;
        Ok(CapturedRead { capture: self, ptr, len: buffer.len() })
    }
}

fn is_on_device(buffer: &Buffer) -> bool {
    buffer.state().is_in(Tier::Device)
}

impl Draft {
    /// Leases buffers for the recording's life, and waits until their bytes are there.
    fn keep_on_device(&mut self, mut buffers: Vec<&Buffer>) -> Result<()> {
        buffers.retain(|it| !self.resources.staying.contains_key(&it.id()));
        if buffers.is_empty() {
            return Ok(());
        }
        let leases =
            self.stage.store.acquire(buffers.iter().copied(), &self.stage.stream).wait()?;
        leases.arrived().wait()?;
        self.stage.stream.synchronize()?;
        let kept = buffers.into_iter().cloned().zip(leases.into_leases());
        self.resources.staying.extend(kept.map(|it| (it.0.id(), it)));
        Ok(())
    }

    /// Takes the shortest idle slot that is long enough, of any recording, or else makes one.
    fn take_slot(&mut self, len: usize) -> Result<DevicePtr> {
        let live: Vec<_> = lock(&self.stage.slots).iter().filter_map(Weak::upgrade).collect();
        let idle = live.into_iter().filter(|it| !self.busy_slots.contains(&it.ptr()));
        let slot = match idle.filter(|it| it.len() >= len).min_by_key(|it| it.len()) {
            Some(slot) => slot,
            None => {
                let slot =
                    Arc::new(self.stage.memory("a graph's staging buffer", len.max(1))?.wait()?);
                let mut slots = lock(&self.stage.slots);
                slots.retain(|it| it.strong_count() > 0);
                slots.push(Arc::downgrade(&slot));
                slot
            }
        };
        let ptr = slot.ptr();
        self.busy_slots.push(ptr);
        self.resources.slots.insert(ptr, slot);
        Ok(ptr)
    }
}

impl CapturedRead<'_> {
    /// The first byte's address, aligned to at least 256 bytes unless the memory was lent.
    pub fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl Drop for CapturedRead<'_> {
    fn drop(&mut self) {
        // A capture that has failed has no slots.
        let _ = self.capture.with(|draft| {
            draft.busy_slots.retain(|&slot| slot != self.ptr);
            Ok(())
        });
    }
}
