//! What a store's recordings have in common: their device memory, and the turns that they take on it.

use std::{
    sync::{Arc, Condvar, Mutex, PoisonError, Weak},
    thread::{self, ThreadId},
    time::Duration,
};

use device_backend::{Event, Stream};

use crate::{Error, Pending, Result, Store, WriteLease, lock};

/// It lives as long as any capture or recording of the store does.
pub(crate) struct Stage {
    pub(super) store: Store,
    /// The stream of the leases that recordings keep. It never captures.
    pub(super) stream: Stream,
    ring: Mutex<Weak<WriteLease>>,
    /// The memory that streamed buffers are read in.
    pub(super) slots: Mutex<Vec<Weak<WriteLease>>>,
    /// The graphs that live recordings are part of.
    graphs: Mutex<Vec<Weak<u64>>>,
    turns: Mutex<Turns>,
    turn_ended: Condvar,
    patience: Duration,
}

#[derive(Default)]
struct Turns {
    /// Who is launching a replay now.
    open: Option<(ThreadId, Stream)>,
    /// How many have been begun.
    count: u64,
    /// The end of the last replay, which lies behind those of all others.
    last: Option<Event>,
}

impl Stage {
    pub(super) fn of(store: &Store) -> Result<Arc<Self>> {
        let mut known = lock(&store.runtime().stage);
        if let Some(stage) = known.upgrade() {
            return Ok(stage);
        }
        let patience = store.runtime().lock().lease_timeout();
        let stage = Arc::new(Self {
            stream: store.device().stream()?,
            store: store.clone(),
            ring: Mutex::default(),
            slots: Mutex::default(),
            graphs: Mutex::default(),
            turns: Mutex::default(),
            turn_ended: Condvar::new(),
            patience,
        });
        *known = Arc::downgrade(&stage);
        Ok(stage)
    }

    /// Registers a graph until the result is dropped, and fails if it is registered already. Two
    /// recordings in one graph would use the ring at the same time.
    pub(super) fn enter(&self, graph: u64) -> Result<Arc<u64>> {
        let mut graphs = lock(&self.graphs);
        graphs.retain(|it| it.strong_count() > 0);
        if graphs.iter().filter_map(Weak::upgrade).any(|it| *it == graph) {
            let reason =
                "the graph has a capture of this store already; load everything through that";
            return Err(Error::Invalid(reason.into()));
        }
        let entry = Arc::new(graph);
        graphs.push(Arc::downgrade(&entry));
        Ok(entry)
    }

    /// Asks for device memory within the store's budget. Nothing else uses it once it is granted,
    /// and its bytes go with the lease.
    pub(super) fn memory(&self, name: &str, len: usize) -> Result<Pending<WriteLease>> {
        Ok(self.store.build_buffer(len).name(name).build()?.write_async(&self.stream))
    }

    pub(super) fn ring(&self) -> Option<Arc<WriteLease>> {
        lock(&self.ring).upgrade()
    }

    /// Makes `memory` the ring, unless another capture has been quicker.
    pub(super) fn offer_ring(&self, memory: WriteLease) -> Arc<WriteLease> {
        let memory = Arc::new(memory);
        let mut known = lock(&self.ring);
        let ring = known.upgrade().unwrap_or_else(|| memory.clone());
        *known = Arc::downgrade(&ring);
        ring
    }

    /// Makes `stream` wait for every earlier replay, and blocks other threads' replays until
    /// [`end_turn`](Self::end_turn) is called with the number that this returns.
    pub(super) fn begin_turn(&self, stream: &Stream) -> Result<u64> {
        let thread = thread::current().id();
        let is_anothers = |it: &mut Turns| it.open.as_ref().is_some_and(|open| open.0 != thread);
        let waited =
            self.turn_ended.wait_timeout_while(lock(&self.turns), self.patience, is_anothers);
        let (mut turns, timeout) = waited.unwrap_or_else(PoisonError::into_inner);
        if timeout.timed_out() {
            let buffer = "the staging ring, for which another thread has begun a replay,".into();
            return Err(Error::Leased { buffer, waited: self.patience });
        }
        // This thread was interrupted before it could end its last turn.
        if let Some((_, earlier)) = &turns.open {
            self.store.runtime().check_stream(earlier)?;
            turns.last = Some(earlier.record());
        }
        turns.last.iter().try_for_each(|last| stream.wait_event(last))?;
        turns.open = Some((thread, stream.clone()));
        turns.count += 1;
        Ok(turns.count)
    }

    /// `end` is an event after the turn's replay. Returns an event after that replay and all
    /// earlier ones, even if a later turn has already closed this one.
    pub(super) fn end_turn(&self, number: u64, end: Option<Event>) -> Option<Event> {
        let mut turns = lock(&self.turns);
        if turns.count == number {
            turns.open = None;
            turns.last = end.or(turns.last.take());
            self.turn_ended.notify_all();
        }
        turns.last.clone()
    }
}
