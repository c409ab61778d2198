//! A store's part in a graph that is being captured.

use std::{
    collections::{HashMap, hash_map::Entry},
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use device_backend::{CapturedEvent, DeviceBufferMut, DevicePtr, Stream};

use super::{Recording, Stage, chunks::LEAST_RING, recording::Resources, uploads::Uploads};
use crate::{
    Buffer, BufferId, DeviceError, Error, Pending, Result, Store, WriteLease, lock,
    transfer::hold::HostHold,
};

/// Puts a store's uploads into a graph that a stream is capturing. From [`Store::capture`].
///
/// If a call fails, the capture releases everything that it held, and every later call returns the
/// same error. Dropping the capture releases everything too. In both cases the stream's own capture
/// can still be ended, but its graph must not be launched.
pub struct Capture {
    pub(super) stream: Stream,
    draft: Mutex<Result<Draft>>,
}

/// The state of a capture that has neither finished nor failed.
pub(super) struct Draft {
    pub(super) stage: Arc<Stage>,
    pub(super) resources: Resources,
    graph: u64,
    staging: usize,
    /// Until the first load, when it goes to `uploads`.
    start: Option<CapturedEvent>,
    uploads: Option<Uploads>,
    /// The requests for the ring and for host copies that are still pending.
    coming_ring: Option<Pending<WriteLease>>,
    coming_holds: HashMap<BufferId, Pending<HostHold>>,
    /// The addresses of the slots that a [`CapturedRead`](super::CapturedRead) has now.
    pub(super) busy_slots: Vec<DevicePtr>,
}

/// # Graphs
impl Store {
    /// Starts to put this store's uploads into the graph that `stream` is capturing, whoever began
    /// that capture. At a replay no upload starts before this point of the graph, so call this
    /// early.
    ///
    /// The uploads pass through a staging ring on the device, which counts against the device
    /// budget. All live recordings of a store share one. If there is none at the first load, it is
    /// made with `staging` bytes. Uploads run up to that many bytes ahead of the kernels. A ring of
    /// 32 KiB or more works for any buffer, and one of 128 MiB or more gives the fewest graph
    /// nodes.
    ///
    /// ```
    /// # use tiered_storage::{Device, Store};
    /// # let (device, mut bytes) = (Device::host(), [0; 4096]);
    /// # let store = Store::builder(&device).device_budget(1 << 20).host_budget(1 << 20).build()?;
    /// # let (stream, buffer) = (device.stream()?, store.buffer(4096)?);
    /// # buffer.write_from(&[7; 4096])?;
    /// let mut memory = device.alloc(buffer.len())?;
    /// // SAFETY: nothing marks the stream or waits for it until the capture has ended.
    /// let capturing = unsafe { stream.begin_capture() }?;
    /// let capture = store.capture(&stream, 256 << 10)?;
    /// capture.load(&buffer, &mut memory)?; // launch your kernels on `memory`
    /// let (recording, graph) = (capture.finish()?, capturing.end()?);
    ///
    /// // SAFETY: the launch is part of a replay, and `memory` outlives it.
    /// recording.replay(&stream, || unsafe { graph.launch(&stream) }).wait()?;
    /// # stream.read(&memory, &mut bytes)?;
    /// # assert_eq!(bytes, [7; 4096]);
    /// # Ok::<(), tiered_storage::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Device`] on a device without graphs. [`Error::Invalid`] if the stream isn't capturing,
    /// if its graph has a capture of this store already, or if `staging` is less than 512.
    pub fn capture(&self, stream: &Stream, staging: usize) -> Result<Capture> {
        self.runtime().check_process()?;
        self.runtime().check_device(stream.device(), "the stream")?;
        if staging < LEAST_RING {
            let reason = format!("`staging` is {staging} bytes; it must be at least {LEAST_RING}");
            return Err(Error::Invalid(reason));
        }
        let (start, stage) = (stream.record_captured()?, Stage::of(self)?);
        let graph = stream.capture_id().ok_or_else(outside)?;
        let draft = Draft {
            resources: Resources::new(stage.enter(graph)?),
            stage,
            graph,
            staging,
            start: Some(start),
            uploads: None,
            coming_ring: None,
            coming_holds: HashMap::new(),
            busy_slots: Vec::new(),
        };
        Ok(Capture { stream: stream.clone(), draft: Mutex::new(Ok(draft)) })
    }
}

fn outside() -> Error {
    let reason = "the stream isn't part of the capture, or the capture has ended or been invalidated; \
                  use the capturing stream, or one that has waited for it";
    Error::Invalid(reason.into())
}

impl Capture {
    /// Captures the work that puts the buffer's bytes into `dst`, behind what the stream has captured
    /// so far. The graph knows `dst` only by its address.
    ///
    /// The first load of a buffer waits until it has a copy on the host, coded if the store would
    /// code it. The recording holds that copy, so the buffer can be read but not changed.
    ///
    /// # Errors
    ///
    /// [`Error::NoRoom`] or [`Error::TooLarge`], which name the budget to raise, if the host can't
    /// hold the copy or the device the ring. [`Error::Invalid`] unless `dst` is as long as the buffer
    /// and aligned to 16 bytes. The others are as for [a lease](Buffer#leases).
    pub fn load(&self, buffer: &Buffer, dst: &mut impl DeviceBufferMut) -> Result<()> {
        self.with(|draft| {
            draft.stage.store.runtime().check_device(dst.device(), "the memory")?;
            if dst.len() != buffer.len() {
                let (id, len, given) = (buffer.id(), buffer.len(), dst.len());
                return Err(Error::Invalid(format!("can't load {id} of {len} bytes into {given}")));
            }
            // SAFETY: nothing runs until a launch, whose caller vouches for the graph's memory.
            unsafe { draft.load(&self.stream, buffer, dst.ptr()) }
        })
    }

    /// [`load`](Self::load) to an address, on the capturing stream or on one that has joined it.
    ///
    /// # Errors
    ///
    /// As for `load`, and [`Error::Invalid`] if the stream isn't part of the capture.
    ///
    /// # Safety
    ///
    /// At each replay, the buffer's length from `dst` on must be as for the destination of
    /// [`Stream::copy_raw`].
    pub unsafe fn load_raw(&self, buffer: &Buffer, dst: DevicePtr, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.with(|draft| unsafe { draft.load(stream, buffer, dst) })
    }

    /// Starts to prepare the buffer's host copy and the staging ring, which a load would wait for,
    /// and returns whether both are ready. It waits for at most about `timeout`. Call it with a
    /// zero timeout for many buffers to bring them to the host in parallel.
    ///
    /// # Errors
    ///
    /// As for [`load`](Self::load).
    pub fn prepare(&self, buffer: &Buffer, timeout: Duration) -> Result<bool> {
        self.with(|draft| draft.prepare(buffer, timeout))
    }

    /// Returns the recording, through which every launch of the graph must go. This call captures
    /// nothing, so it may come before or after the end of the stream's capture.
    ///
    /// # Errors
    ///
    /// The error of an earlier call, if one failed.
    pub fn finish(self) -> Result<Recording> {
        let finished = Err(Error::Invalid("the capture has been finished".into()));
        let Draft { stage, resources, .. } = std::mem::replace(&mut *lock(&self.draft), finished)?;
        Ok(Recording::new(stage, resources))
    }

    /// Runs a step. If that fails, the graph lacks a part, so the capture fails for good.
    pub(super) fn with<T>(&self, step: impl FnOnce(&mut Draft) -> Result<T>) -> Result<T> {
        let mut draft = lock(&self.draft);
        let outcome = step(draft.as_mut().map_err(|error| error.clone())?);
        if let Err(error) = &outcome {
            let failed = std::mem::replace(&mut *draft, Err(error.clone()));
            drop(draft);
            failed.into_iter().for_each(Draft::abandon);
        }
        outcome
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        let draft = std::mem::replace(&mut *lock(&self.draft), Err(DeviceError::Aborted.into()));
        draft.into_iter().for_each(Draft::abandon);
    }
}

impl Draft {
    /// Releases the resources as the drop of a recording does, without waiting for the driver.
    fn abandon(self) {
        if self.stage.store.runtime().leak_if_inherited() {
            return std::mem::forget(self);
        }
        let Self { stage, resources, uploads, coming_ring, coming_holds, .. } = self;
        drop((uploads, coming_ring, coming_holds));
        drop(Recording::new(stage, resources));
    }

    /// Says whether there is a ring now.
    pub(super) fn prepare_ring(&mut self, timeout: Duration) -> Result<bool> {
        if self.resources.ring.is_none() && self.coming_ring.is_none() {
            self.resources.ring = self.stage.ring();
            if self.resources.ring.is_none() {
                self.coming_ring = Some(self.stage.memory("the staging ring", self.staging)?);
            }
        }
        if let Some(memory) = self.coming_ring.take_if(|it| it.wait_timeout(timeout)) {
            self.resources.ring = Some(self.stage.offer_ring(memory.wait()?));
        }
        Ok(self.resources.ring.is_some())
    }

    fn prepare(&mut self, buffer: &Buffer, timeout: Duration) -> Result<bool> {
        let id = self.stage.store.runtime().ids([buffer])?[0];
        if buffer.is_empty() {
            return Ok(true);
        }
        if !self.resources.holds.contains_key(&id) {
            let coming = match self.coming_holds.entry(id) {
                Entry::Occupied(coming) => coming,
                Entry::Vacant(place) => place.insert_entry(buffer.hold_on_host()),
            };
            if !coming.get().wait_timeout(timeout) {
                return Ok(false);
            }
            self.resources.holds.insert(id, coming.remove().wait()?);
        }
        self.prepare_ring(timeout)
    }

    /// # Safety
    ///
    /// As for [`Capture::load_raw`].
    pub(super) unsafe fn load(
        &mut self,
        stream: &Stream,
        buffer: &Buffer,
        dst: DevicePtr,
    ) -> Result<()> {
        let runtime = self.stage.store.runtime().clone();
        runtime.check_process()?;
        runtime.check_device(stream.device(), "the stream")?;
        if !dst.addr().is_multiple_of(16) {
            return Err(Error::Invalid(format!(
                "{dst:?} must be aligned to 16 bytes to be loaded"
            )));
        }
        while !self.prepare(buffer, Duration::MAX)? {}
        if stream.capture_id() != Some(self.graph) {
            return Err(outside());
        }
        let Resources { ring, holds, expander, moved, .. } = &mut self.resources;
        // An empty buffer has no hold.
        let (Some(ring), Some(hold)) = (ring, holds.get(&buffer.id())) else { return Ok(()) };
        if let Some(start) = self.start.take() {
            self.uploads = Some(Uploads::new(ring.clone(), runtime.device.stream()?, start));
        }
        if hold.layout().is_some() && expander.is_none() {
            *expander = Some(runtime.coders().coder.expander()?);
        }
        *moved = (moved.0 + buffer.len(), moved.1 + hold.copy().stored_len);
        let uploads = self.uploads.as_mut().expect("the first load has made them");
        // SAFETY: the caller vouches for `dst`. The recording keeps the rest, and its replays have
        // the ring to themselves.
        unsafe { uploads.load(stream, hold, expander.as_mut(), dst) }
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capture").field("stream", &self.stream).finish_non_exhaustive()
    }
}
