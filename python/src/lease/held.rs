//! Leased memory, and how its lease ends after work that other libraries queued on unknown streams.

use std::{
    ptr, slice,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use device_backend::{DevicePtr, Event, Pending, Stream};
use pyo3::prelude::*;

use super::Watch;
use crate::{error::Result, store::Shared, wait};

/// The store's lease on some memory. Dropping it ends the lease at once, so only [`Held`] should drop
/// it.
pub(crate) struct Memory {
    pub(crate) address: usize,
    pub(crate) len: usize,
    /// The lease's stream, if the memory is a GPU's. The CPU's memory is ready.
    pub(crate) stream: Option<Stream>,
    pub(crate) watch: Arc<Watch>,
    /// Whether a reader has had its address, and so may have written to it.
    pub(crate) is_watched: AtomicBool,
    pub(crate) _lease: Box<dyn Send + Sync>,
    pub(crate) shared: Arc<Shared>,
}

impl Memory {
    /// Records events after all the work that may use the memory, and returns those that the host must
    /// wait for. For GPU memory the lease's stream waits instead, and none are returned.
    fn fence(&self) -> Result<Vec<Event>> {
        let device = &self.shared.place.device;
        if !device.is_host() {
            crate::graphs::check_no_capture()?;
        }
        Ok(match &self.stream {
            Some(stream) => stream.wait_event(&device.record_all()?).map(|()| Vec::new())?,
            // Such a store's memory isn't pinned, so a GPU's copy stages it within the call.
            None if device.is_host() => Vec::new(),
            None => device.record_everywhere()?,
        })
    }

    /// Fingerprints the memory for the watch. On a GPU that work is only queued.
    pub(super) fn sample(&self) {
        self.watch.add(match &self.stream {
            // SAFETY: the lease ends behind the work on its stream.
            Some(stream) => unsafe {
                stream.fingerprint_raw(DevicePtr::new(self.address as u64), self.len)
            },
            None if self.len == 0 => Pending::ready(Ok(device_backend::fingerprint(&[]))),
            None => {
                let start = ptr::with_exposed_provenance(self.address);
                // SAFETY: the lease keeps the memory, and no other lease may write to it.
                let bytes = unsafe { slice::from_raw_parts(start, self.len) };
                Pending::ready(Ok(device_backend::fingerprint(bytes)))
            }
        });
    }

    fn sample_if_watched(&self) {
        if self.is_watched.load(SeqCst) {
            self.sample();
        }
    }

    /// Orders the lease after all the work that is queued so far, and then fingerprints the memory if
    /// it is watched.
    pub(super) fn catch_up(&self, py: Python<'_>) -> Result<()> {
        let fence = py.detach(|| self.fence())?;
        if fence.iter().all(Event::is_done) {
            fence.iter().try_for_each(Event::wait)?;
        } else {
            let passed = wait::start(move || Ok(fence.iter().try_for_each(Event::wait)?))?;
            wait::for_gpus(py, passed)?;
        }
        py.detach(|| self.sample_if_watched());
        Ok(())
    }
}

/// Shared by Python's lease and its tensors. Dropping the last reference ends the lease, without
/// blocking.
pub(super) struct Held {
    pub(super) memory: Arc<Memory>,
    /// Whether no tensor or queued work can use the memory any more, so that no fence is needed.
    pub(super) is_idle: AtomicBool,
}

impl Drop for Held {
    fn drop(&mut self) {
        if *self.is_idle.get_mut() {
            return;
        }
        let memory = &self.memory;
        let ending = Ending { memory: memory.clone(), fence: memory.fence().ok() };
        if ending.would_block() {
            memory.shared.reaper.take(ending);
        } else {
            drop(ending.finish());
        }
    }
}

/// A lease that no tensor holds, though queued work may still use its memory.
pub(super) struct Ending {
    memory: Arc<Memory>,
    /// `None` if the fence couldn't be recorded, as while a graph is being captured.
    fence: Option<Vec<Event>>,
}

impl Ending {
    fn would_block(&self) -> bool {
        let samples_here = self.memory.stream.is_none() && self.memory.is_watched.load(SeqCst);
        samples_here || !self.fence.as_ref().is_some_and(|it| it.iter().all(Event::is_done))
    }

    /// Waits for the fence and ends the lease. If there is no fence, it returns itself, to be tried
    /// again.
    pub(super) fn finish(self) -> Option<Self> {
        let Some(fence) = &self.fence else { return Some(self) };
        // Work that has failed no longer uses the memory either.
        fence.iter().for_each(|event| drop(event.wait()));
        self.memory.sample_if_watched();
        None
    }

    pub(super) fn fence_again(self) -> Self {
        Self { fence: self.memory.fence().ok(), ..self }
    }
}
