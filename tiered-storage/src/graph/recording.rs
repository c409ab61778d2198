//! What a captured graph points to, and the guard around each of its launches.

use std::{
    collections::HashMap,
    fmt, mem,
    sync::{Arc, Mutex},
};

use device_backend::{DevicePtr, Event, Stream, codec::Expander, drop_later, in_host_function};

use super::Stage;
use crate::{
    Buffer, BufferId, Error, Pending, ReadLease, Result, Tier, WriteLease, lock,
    transfer::hold::HostHold,
};

/// Holds the store's memory that a captured graph reads or writes. From
/// [`Capture::finish`](super::Capture::finish).
///
/// The graph may be launched only within one of its replays. Dropping it never waits: what it holds
/// goes back once its last replay has ended. It keeps its store and its buffers alive.
pub struct Recording(Arc<Kept>);

/// A guard from [`Recording::begin_replay`]. Launch the graph while it lives, and then drop it.
#[must_use = "the replay is closed when this is dropped"]
pub struct Replay {
    kept: Arc<Kept>,
    stream: Stream,
    /// `None` if the graph uses nothing of the store's.
    turn: Option<u64>,
}

/// The memory that the graph's nodes name.
#[derive(Default)]
pub(super) struct Resources {
    pub(super) holds: HashMap<BufferId, HostHold>,
    pub(super) staying: HashMap<BufferId, (Buffer, ReadLease)>,
    pub(super) ring: Option<Arc<WriteLease>>,
    pub(super) slots: HashMap<DevicePtr, Arc<WriteLease>>,
    pub(super) expander: Option<Expander>,
    /// The plain and the stored bytes that a replay uploads.
    pub(super) moved: (usize, usize),
    _graph: Option<Arc<u64>>,
}

struct Kept {
    /// `None` only in its drop.
    stage: Option<Arc<Stage>>,
    resources: Resources,
    /// The end of its last replay.
    last: Mutex<Option<Event>>,
}

impl Resources {
    pub(super) fn new(graph: Arc<u64>) -> Self {
        Self { _graph: Some(graph), ..Self::default() }
    }
}

impl Recording {
    pub(super) fn new(stage: Arc<Stage>, resources: Resources) -> Self {
        Self(Arc::new(Kept { stage: Some(stage), resources, last: Mutex::default() }))
    }

    /// Calls `launch`, which launches the graph on `stream`, within a
    /// [replay](Self::begin_replay). The handle resolves once that has ended.
    ///
    /// # Errors
    ///
    /// Those of `begin_replay` and of `launch`, and [`Error::Device`] if the work failed or met a
    /// damaged coded copy. The bytes that the graph read may then have been wrong.
    pub fn replay<E: Into<Error>>(
        &self,
        stream: &Stream,
        launch: impl FnOnce() -> Result<(), E>,
    ) -> Pending<()> {
        let launched = self.begin_replay(stream).and_then(|_replay| launch().map_err(Into::into));
        if let Err(error) = launched {
            return Pending::ready(Err(error));
        }
        let ((pending, completer), kept) = (Pending::channel(), self.0.clone());
        stream.after(move |outcome| {
            let outcome = outcome.map_err(Into::into).and_then(|()| kept.check());
            drop(kept);
            completer.complete(outcome);
        });
        pending
    }

    /// Makes `stream` wait for the last replay of any of the store's recordings, since they share
    /// their device memory. Launch the graph on that stream, and then drop the guard.
    ///
    /// The call doesn't wait for the device, but it waits until no other thread has a guard. If
    /// this thread still has an earlier guard, that replay is closed, so launch each graph before
    /// you begin the next replay.
    ///
    /// # Errors
    ///
    /// That of [`check`](Self::check), [`Error::Invalid`] if the stream is capturing, and
    /// [`Error::Leased`] if another thread's guard outlasts the store's `lease_timeout`.
    pub fn begin_replay(&self, stream: &Stream) -> Result<Replay> {
        let (stage, resources) = (self.0.stage(), &self.0.resources);
        stage.store.runtime().check_stream(stream)?;
        self.check()?;
        let uses_store = resources.ring.is_some() || !resources.staying.is_empty();
        let turn = uses_store.then(|| stage.begin_turn(stream)).transpose()?;
        Ok(Replay { kept: self.0.clone(), stream: stream.clone(), turn })
    }

    /// Fails if any replay so far has met a damaged coded copy. It doesn't wait for replays that
    /// are still running.
    pub fn check(&self) -> Result<()> {
        self.0.check()
    }
}

impl Kept {
    fn stage(&self) -> &Stage {
        self.stage.as_ref().expect("only the drop takes it")
    }

    fn check(&self) -> Result<()> {
        self.stage().store.runtime().check_process()?;
        Ok(self.resources.expander.iter().try_for_each(Expander::check)?)
    }
}

impl Replay {
    /// The stream on which the graph must be launched.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }
}

impl Drop for Replay {
    fn drop(&mut self) {
        let (stage, (plain, stored)) = (self.kept.stage(), self.kept.resources.moved);
        let runtime = stage.store.runtime();
        let Some(turn) = self.turn.filter(|_| !runtime.leak_if_inherited()) else { return };
        if self.stream.is_capturing() {
            // Nothing can tell any more when the launch ends, so its memory never goes back.
            mem::forget(self.kept.clone());
            return drop(stage.end_turn(turn, None));
        }
        // Under the lock, so that a later replay's end can't be replaced by this one.
        let mut last = lock(&self.kept.last);
        *last = stage.end_turn(turn, Some(self.stream.record()));
        drop(last);
        runtime.lock().count_moved(Tier::Host, Tier::Device, plain, stored);
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        let Some(stage) = self.stage.take() else { return };
        let (resources, last) = (mem::take(&mut self.resources), lock(&self.last).take());
        if stage.store.runtime().leak_if_inherited() {
            return mem::forget((stage, resources, last));
        }
        if in_host_function() {
            // The driver can't be called here.
            return drop_later(Self { stage: Some(stage), resources, last: Mutex::new(last) });
        }
        let (is_idle, stream) = (last.iter().all(Event::is_done), stage.stream.clone());
        let release = move || {
            // Whatever the outcome, the replay no longer touches memory.
            last.iter().for_each(|last| _ = last.wait());
            // The store may end here, and its frees wait for every kernel.
            let store = stage.store.clone();
            drop((resources, stage));
            drop_later(store);
        };
        if is_idle { release() } else { stream.after(|_| release()) }
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Resources { holds, staying, .. } = &self.0.resources;
        f.debug_struct("Recording")
            .field("streamed", &holds.len())
            .field("staying", &staying.len())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replay").field("stream", &self.stream).finish_non_exhaustive()
    }
}
