//! Orders a cache's calls and replays, and frees its memory after the last of them.

use std::{
    fmt, mem,
    sync::{
        Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use device_backend::{Completer, DevicePtr, Event, Stream, StreamId, drop_later, rows::Slots};

use super::{
    RowCache,
    parts::{Parts, SlotMemory, Unchanging, take_slots},
};
use crate::{Error, Result, lock};

/// How long a call waits for another stream's replay to be queued.
const PATIENCE: Duration = Duration::from_secs(10);

/// What a cache's handles share.
pub(super) struct Shared {
    /// Only the drop takes it.
    parts: Option<Parts>,
    /// Likewise.
    unchanging: Option<Unchanging>,
    turn: Mutex<Turn>,
    replayed: Condvar,
    /// Apart from the turn, which a call may hold for long.
    slot_count: AtomicUsize,
    /// Those who wait for its end.
    pub(super) waiters: Mutex<Vec<Waiter>>,
}

/// Resolves its handle when it is dropped.
pub(super) struct Waiter(pub(super) Option<Completer<(), Error>>);

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|it| it.complete(Ok(())));
    }
}

#[derive(Default)]
pub(super) struct Turn {
    memory: SlotMemory,
    generation: u64,
    /// All the cache's work comes before it.
    pub(super) last: Option<Event>,
    pub(super) was_captured: bool,
    /// The stream whose replays are being queued, and how many.
    replaying: Option<(StreamId, usize)>,
    /// A stream that was capturing when its replay's guard was dropped, so that `last` lacks its
    /// replay.
    unmarked: Option<Stream>,
}

impl Turn {
    pub(super) fn slots(&self) -> Slots {
        let none = (0, DevicePtr::new(0));
        let (count, memory) = self.memory.as_ref().map_or(none, |it| (it.0, it.1.ptr()));
        Slots { memory, count, generation: self.generation }
    }
}

impl Shared {
    pub(super) fn new(parts: Parts, unchanging: Unchanging, memory: SlotMemory) -> Self {
        let turn = Turn { memory, ..Turn::default() };
        let (slot_count, turn) = (turn.slots().count.into(), Mutex::new(turn));
        let (parts, unchanging) = (Some(parts), Some(unchanging));
        Self {
            parts,
            unchanging,
            turn,
            replayed: Condvar::new(),
            slot_count,
            waiters: Mutex::default(),
        }
    }

    pub(super) fn parts(&self) -> &Parts {
        self.parts.as_ref().expect("only the drop takes them")
    }

    pub(super) fn slot_count(&self) -> usize {
        self.slot_count.load(Relaxed)
    }

    pub(super) fn turn(&self) -> Result<MutexGuard<'_, Turn>> {
        self.parts().runtime().check_process()?;
        Ok(lock(&self.turn))
    }

    /// Locks the turn, and makes `stream` wait for all the cache's work. A caller that queues more
    /// work must then record an event into `last`.
    pub(super) fn turn_on(&self, stream: &Stream) -> Result<MutexGuard<'_, Turn>> {
        self.parts().runtime().check_stream(stream)?;
        let is_taken = |turn: &mut Turn| turn.replaying.is_some_and(|it| it.0 != stream.id());
        let waited = self.replayed.wait_timeout_while(self.turn()?, PATIENCE, is_taken);
        let (mut turn, waited) = waited.unwrap_or_else(PoisonError::into_inner);
        if waited.timed_out() {
            return Err(Error::Invalid(format!(
                "another stream has held a replay of this row cache open for {PATIENCE:?}; end each \
                 replay as soon as its graph is launched"
            )));
        }
        if let Some(earlier) = &turn.unmarked {
            self.parts().runtime().check_stream(earlier)?;
            turn.last = turn.unmarked.take().map(|it| it.record());
        }
        if let Some(last) = turn.last.as_ref().filter(|it| it.stream_id() != stream.id()) {
            stream.wait_event(last)?;
        }
        Ok(turn)
    }

    pub(super) fn resize(&self, slots: usize) -> Result<()> {
        let parts = self.parts();
        let slots = slots.min(parts.shape.rows());
        if slots == self.turn()?.slots().count {
            return Ok(());
        }
        self.replace_slots(None, slots)?;
        match take_slots(&parts.store, parts.shape, slots)? {
            None => Ok(()),
            new => self.replace_slots(new, slots),
        }
    }

    /// Taking or dropping the memory can run other requests' wakers, so the turn isn't locked for that.
    fn replace_slots(&self, new: SlotMemory, asked: usize) -> Result<()> {
        let mut turn = self.turn()?;
        if turn.was_captured {
            return Err(Error::Invalid(format!(
                "a graph has captured this row cache's {} slots, so it can't have {asked}; make a \
                 new cache",
                turn.slots().count
            )));
        }
        let (old, last) = (mem::replace(&mut turn.memory, new), turn.last.clone());
        turn.generation += 1;
        self.slot_count.store(turn.slots().count, Relaxed);
        drop(turn);
        match (old, last) {
            (Some(old), Some(last)) if !last.is_done() => last.after(|_| drop(old)),
            (old, _) => drop(old),
        }
        Ok(())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // While the parts still keep the table. Their hold on it lasts until the work has ended.
        self.unchanging = None;
        let is_inherited = self.parts().runtime().birth.is_inherited();
        let turn = self.turn.get_mut().unwrap_or_else(PoisonError::into_inner);
        let waiters = mem::take(self.waiters.get_mut().unwrap_or_else(PoisonError::into_inner));
        let (last, all) = (turn.last.take(), (turn.memory.take(), self.parts.take(), waiters));
        match last {
            _ if is_inherited => mem::forget((last, all, turn.unmarked.take())),
            // Nothing tells when that replay ends.
            _ if turn.unmarked.is_some() => mem::forget(all),
            // These may hold the last handle to the store, whose drop waits for every kernel.
            Some(last) => last.after(|_| drop_later(all)),
            None => drop_later(all),
        }
    }
}

/// The guard around a graph's launch, from [`RowCache::replay`]. Drop it once the launch is queued.
#[must_use = "launch the graph while this lives"]
pub struct RowReplay {
    cache: RowCache,
    stream: Stream,
}

impl RowCache {
    /// Begins the replay of a graph that has [captured](Self::gather_captured) this cache's gathers.
    ///
    /// The call makes `stream` wait for the cache's earlier work. When the guard is dropped, all
    /// later calls are ordered after the work that is on `stream` by then. The cache's memory is
    /// kept until that work has ended, even if the cache, the table and the store are dropped.
    /// Other streams' calls wait for the drop, and fail after 10 seconds. The replay's errors come
    /// from [`check`](Self::check).
    pub fn replay(&self, stream: &Stream) -> Result<RowReplay> {
        let mut turn = self.0.turn_on(stream)?;
        turn.replaying.get_or_insert((stream.id(), 0)).1 += 1;
        Ok(RowReplay { cache: self.clone(), stream: stream.clone() })
    }
}

impl Drop for RowReplay {
    fn drop(&mut self) {
        let Ok(mut turn) = self.cache.0.turn() else { return mem::forget(self.stream.clone()) };
        if self.stream.is_capturing() {
            turn.unmarked = Some(self.stream.clone());
        } else {
            turn.last = Some(self.stream.record());
        }
        turn.replaying = turn.replaying.filter(|it| it.1 > 1).map(|(id, open)| (id, open - 1));
        self.cache.0.replayed.notify_all();
    }
}

impl fmt::Debug for RowReplay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RowReplay")
            .field("cache", &self.cache)
            .field("stream", &self.stream)
            .finish()
    }
}
