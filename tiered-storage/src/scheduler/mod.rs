//! Every decision of a store, under one lock: who gets room, who is evicted, what is prefetched.
//!
//! Nothing here blocks, or calls a driver, a disk or a waker. Such work is queued as an [`Effect`],
//! which the caller carries out once it has unlocked.
//!
//! A caller's ask is a *request*: one goal for a set of buffers. Requests on a buffer take turns
//! in order of arrival. For each buffer the state machine says whether the goal holds, must be
//! waited for, or needs a move. A move first stands in its area's line for room, and the head of
//! that line causes evictions. When no line is waiting, plans and hints prefetch.

mod area;
mod batches;
mod buffers;
mod cpu_hints;
mod entry;
mod eviction;
mod leases;
mod memory;
pub(crate) mod order;
mod parking;
mod prefetch;
mod refusals;
mod request;
mod room;
mod victims;
mod windows;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use area::AreaId;
pub(crate) use area::{Area, footprint};
use batches::{Arrival, ArrivalId};
pub(crate) use batches::{Batch, Item};
pub(crate) use buffers::Origin;
use entry::Entries;
pub(crate) use leases::Grant;
use parking::Parked;
pub(crate) use prefetch::PlanId;
use prefetch::Prefetcher;
pub(crate) use request::{Ask, Reply, Via};
use request::{Request, RequestId};

use crate::{
    BufferId, Result, State, Tier,
    api::stats::Stats,
    copy::Bases,
    file::DirectSwitch,
    policy::News,
    space::stable::Pages,
    state::{self, Event, Goal, Verdict},
};

pub(crate) struct Scheduler {
    settings: Settings,
    entries: Entries,
    areas: [Area; AreaId::ALL.len()],
    pages: Pages,
    requests: BTreeMap<RequestId, Request>,
    next_request: u64,
    /// Requests that can get further.
    runnable: VecDeque<RequestId>,
    /// Requests that wait for a lease to be dropped, and hold nothing meanwhile.
    parked: BTreeMap<RequestId, Parked>,
    /// When the worker will next call [`Self::expire`].
    alarm: Option<Instant>,
    /// Buffers whose state has changed since those who wait on them last looked.
    changed: Vec<BufferId>,
    prefetcher: Prefetcher,
    /// How many borrows of a buffer there are.
    borrowed: usize,
    /// Of the uploads in flight, and how many there have been.
    arrivals: BTreeMap<ArrivalId, Arrival>,
    uploads: u64,
    /// Moves that have started and are still being gathered into batches.
    open_batches: Vec<Batch>,
    /// Has another thread launch a batch, without waiting for this one to unlock. It doesn't block.
    hand_over: Box<dyn Fn(Batch) + Send>,
    effects: Vec<Effect>,
    stats: Stats,
}

pub(crate) struct Settings {
    pub(crate) bases: Bases,
    pub(crate) can_spill: bool,
    pub(crate) direct: Arc<DirectSwitch>,
    pub(crate) look_ahead: u64,
    pub(crate) lease_timeout: Duration,
}

/// Work for whoever unlocks the scheduler.
pub(crate) enum Effect {
    Launch(Batch),
    /// Call [`Scheduler::catch_up`], on a thread that nobody waits for.
    CatchUp,
    Reply(Box<dyn Reply>, Result<Grant>),
    /// A reply that must wait until the retired pages are unmapped.
    ReplyUnmapped(Box<dyn Reply>, Result<Grant>),
    /// Unmap what [`Scheduler::take_retired`] gives.
    Unmap,
    /// Call [`Scheduler::expire`] at this time.
    Alarm(Instant),
    /// Something whose destructor may run the user's code.
    Drop(Box<dyn Send>),
}

impl Scheduler {
    /// The areas are the device's, the stable buffers' and the host's.
    pub(crate) fn new(
        settings: Settings,
        areas: [Area; AreaId::ALL.len()],
        hand_over: Box<dyn Fn(Batch) + Send>,
    ) -> Self {
        Self {
            settings,
            entries: Entries::default(),
            areas,
            hand_over,
            pages: Pages::default(),
            requests: BTreeMap::new(),
            next_request: 0,
            runnable: VecDeque::new(),
            parked: BTreeMap::new(),
            alarm: None,
            changed: Vec::new(),
            prefetcher: Prefetcher::default(),
            arrivals: BTreeMap::new(),
            uploads: 0,
            borrowed: 0,
            open_batches: Vec::new(),
            effects: Vec::new(),
            stats: Stats::new(),
        }
    }

    pub(crate) fn state(&self, id: BufferId) -> State {
        self.entries[id].state
    }

    pub(crate) fn stats(&self) -> Stats {
        let mut stats = self.stats.clone();
        for id in AreaId::ALL {
            let (area, usage) = (&self.areas[id], &mut stats.tiers[id.tier() as usize]);
            usage.used += area.used();
            usage.budget += area.capacity();
        }
        stats
    }

    /// Counts bytes that were copied out of a buffer, or into one, by other means than a batch.
    pub(crate) fn count_moved(&mut self, from: Tier, to: Tier, bytes: usize) {
        self.stats.moved[from as usize][to as usize] += bytes as u64;
    }

    /// Takes everything as far as it can go, and returns what must be done about it.
    pub(crate) fn run(&mut self) -> Vec<Effect> {
        loop {
            if let Some(id) = self.changed.pop() {
                self.review(id);
            } else if let Some(id) = self.runnable.pop_front() {
                self.advance(id);
            } else if let Some(id) = AreaId::ALL.into_iter().rfind(|&id| self.areas[id].changed) {
                self.areas[id].changed = false;
                self.serve_line(id);
            } else if !self.prefetch() {
                break;
            }
        }
        self.effects.extend(self.open_batches.drain(..).map(Effect::Launch));
        match self.areas.iter().map(|area| area.journal.backlog()).sum() {
            0 => {}
            1..256 | 100_000.. => self.catch_up(),
            _ if self.requests.is_empty() => self.effects.push(Effect::CatchUp),
            _ => {}
        }
        std::mem::take(&mut self.effects)
    }

    /// Tells the policies all that has happened.
    pub(crate) fn catch_up(&mut self) {
        self.areas.iter_mut().for_each(|area| area.journal.catch_up());
    }

    /// Feeds the state machine, and carries out what concerns the buffer's own memory.
    #[inline(always)]
    fn step(&mut self, id: BufferId, event: Event) -> Verdict {
        let state = &mut self.entries[id].state;
        let before = *state;
        let (after, actions) = state::step(before, event);
        debug_assert_ne!(actions.verdict, Verdict::Impossible, "{event:?} in {before:?}");
        *state = after;
        if !actions.release.is_empty() {
            self.release(id, actions.release);
        }
        if after.present() != before.present() {
            self.rank(id);
        }
        if after.awaits_only_streams() {
            self.note_leaving(id);
        }
        actions.verdict
    }

    fn note_leaving(&mut self, id: BufferId) {
        if let Some(area) = self.entries[id].area(Tier::Device) {
            self.areas[area].leaving.insert(id);
        }
    }

    /// Lets whoever waits on a buffer see its new state, and frees it if nothing names it.
    fn review(&mut self, id: BufferId) {
        if self.entries[id].eviction.is_some() {
            self.continue_eviction(id);
        }
        let entry = &mut self.entries[id];
        if entry.eviction.is_some() {
            return;
        }
        if std::mem::take(&mut entry.watched) {
            let request = entry.queue[0];
            self.look_again(request, id);
        } else if entry.references == 0
            && entry.queue.is_empty()
            && self.step(id, Event::Want(Goal::Discard)) == Verdict::Ready
        {
            if let Some(slot) = self.entries.remove(id).slot {
                self.vacate(*slot);
            }
            self.areas.iter_mut().for_each(|area| area.journal.note(News::Forgotten(id)));
        }
    }
}
