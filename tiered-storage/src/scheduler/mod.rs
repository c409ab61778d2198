//! Every decision of a store, under one lock: who gets room, who is evicted, what is prefetched.
//!
//! Nothing here blocks, or calls a driver, a disk or a waker. Such work is queued as an [`Effect`],
//! which the caller carries out once it has unlocked.
//!
//! A caller's command becomes a *request*: one goal for a set of buffers. Requests on a buffer take
//! turns in order of arrival. For each buffer the state machine says whether the goal holds, must be
//! waited for, or needs a move. A move first stands in its area's line for room, and the head of
//! that line causes evictions. When no line is waiting, plans and hints prefetch.
//!
//! The [`Clock`] and the [`Mover`] come from outside, so the tests run it with no thread or memory.

mod area;
mod batches;
mod buffers;
mod coding;
mod command;
mod cpu_hints;
mod entry;
mod eviction;
mod leases;
mod memory;
mod moves;
mod parking;
mod plans;
mod prefetch;
mod recoding;
mod refusals;
mod request;
mod resizing;
mod room;
mod seating;
mod tables;
#[cfg(test)]
mod tests;
mod victims;
mod waiting;
mod write_behind;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

pub(crate) use self::{
    area::Spaces,
    batches::{Arrival, Batch, BufferMove},
    buffers::Origin,
    coding::Survey,
    command::{Command, Reply, Via},
    leases::Grant,
    plans::{PlanId, PlanKind, Use},
    resizing::Needed,
};
use self::{
    area::{Area, AreaId},
    batches::Batches,
    entry::Entries,
    plans::Plans,
    prefetch::Prefetcher,
    recoding::Recoder,
    request::{Request, RequestId},
    resizing::Shrinking,
    waiting::Waiting,
};
use crate::{
    BufferId, Coding, Policy, Result, State, Tier,
    api::stats::Stats,
    file::DirectSwitch,
    policy::News,
    space::{room::Room, slabs::SlabId},
    state::{self, Event, Goal, Verdict},
};

pub(crate) struct Scheduler {
    settings: Settings,
    clock: Box<dyn Clock>,
    mover: Box<dyn Mover>,
    entries: Entries,
    spaces: Spaces,
    areas: [Area; AreaId::ALL.len()],
    requests: BTreeMap<RequestId, Request>,
    next_request: u64,
    /// Requests that can get further.
    runnable: VecDeque<RequestId>,
    waiting: Waiting,
    /// Buffers whose state has changed since those who wait on them last looked.
    changed: Vec<BufferId>,
    plans: Plans,
    prefetcher: Prefetcher,
    /// How many more bytes may be [written behind](write_behind) for lack of room.
    write_behind_credit: u64,
    recoder: Recoder,
    shrinking: Shrinking,
    /// Whether a coded copy has ever been [seated](seating), which may have displaced plain ones.
    has_seated: bool,
    /// How many borrows of a buffer there are.
    borrowed: usize,
    /// How many row caches each of their tables has.
    row_caches: BTreeMap<BufferId, usize>,
    /// Rooms on the host that copies have moved out of, and that a borrow may still read.
    old_rooms: BTreeMap<BufferId, Vec<Room>>,
    batches: Batches,
    effects: Vec<Effect>,
    stats: Stats,
}

pub(crate) struct Settings {
    pub(crate) can_spill: bool,
    /// Says whether loads pass the host by. `None` if they never do.
    pub(crate) direct: Option<Arc<DirectSwitch>>,
    /// `None` leaves it to the budgets.
    pub(crate) look_ahead: Option<u64>,
    pub(crate) lease_timeout: Duration,
    pub(crate) coding: Coding,
    /// Whether the CPU codes faster than a disk reads.
    pub(crate) is_cpu_quick: bool,
}

pub(crate) trait Clock: Send {
    fn now(&self) -> Instant;
}

/// Whoever runs the batches, and reports each to [`Scheduler::batch_ended`]. Most reach it as an
/// [`Effect::Launch`].
pub(crate) trait Mover: Send {
    /// Has another thread launch a batch while the scheduler is still at work. It must not block.
    fn launch_early(&self, batch: Batch);
}

/// Work for whoever unlocks the scheduler.
pub(crate) enum Effect {
    Launch(Batch),
    Survey(Survey),
    /// Encode or decode within the host, and call [`Scheduler::recoding_ended`].
    Recode(BufferMove),
    /// Call [`Scheduler::catch_up`], on a thread that nobody waits for.
    CatchUp,
    Reply(Box<dyn Reply>, Result<Grant>),
    /// A reply that must wait until the retired pages are unmapped.
    ReplyUnmapped(Box<dyn Reply>, Result<Grant>),
    /// Unmap what [`Scheduler::take_retired`] gives.
    Unmap,
    /// Give back the device memory that [`Scheduler::needed_on_device`] leaves out.
    Shrink,
    /// Pin slabs of these lengths, and call [`Scheduler::slab_pinned`] for each.
    Pin(Vec<(SlabId, u64)>),
    /// Pinned memory, whose drop waits for running kernels.
    Unpin(Vec<Box<dyn Send>>),
    /// Call [`Scheduler::expire`] at this time.
    Alarm(Instant),
    /// Something whose destructor may run the user's code.
    Drop(Box<dyn Send>),
}

impl Scheduler {
    /// The policies are the device's, the stable buffers' and the host's.
    pub(crate) fn new(
        settings: Settings,
        spaces: Spaces,
        policies: [Box<dyn Policy>; AreaId::ALL.len()],
        clock: Box<dyn Clock>,
        mover: Box<dyn Mover>,
    ) -> Self {
        Self {
            waiting: Waiting::new(settings.lease_timeout),
            plans: Plans::new(spaces.look_ahead(settings.look_ahead)),
            settings,
            clock,
            mover,
            entries: Entries::default(),
            spaces,
            areas: policies.map(Area::new),
            requests: BTreeMap::new(),
            next_request: 0,
            runnable: VecDeque::new(),
            changed: Vec::new(),
            prefetcher: Prefetcher::default(),
            write_behind_credit: 0,
            recoder: Recoder::default(),
            shrinking: Shrinking::default(),
            has_seated: false,
            borrowed: 0,
            row_caches: BTreeMap::new(),
            old_rooms: BTreeMap::new(),
            batches: Batches::default(),
            effects: Vec::new(),
            stats: Stats::new(),
        }
    }

    pub(crate) fn state(&self, id: BufferId) -> State {
        self.entries[id].state
    }

    pub(crate) fn lease_timeout(&self) -> Duration {
        self.settings.lease_timeout
    }

    /// The stored length of the buffer's copy in `tier`.
    pub(crate) fn len_in(&self, id: BufferId, tier: Tier) -> usize {
        self.entries[id].len_in(tier)
    }

    pub(crate) fn stats(&self) -> Stats {
        let mut stats = self.stats.clone();
        for id in AreaId::ALL {
            let usage = &mut stats.tiers[id.tier() as usize];
            usage.used += self.spaces.used(id);
            usage.budget += self.spaces.budget(id);
        }
        let (usage, excess) =
            (&mut stats.tiers[Tier::Device as usize], self.spaces.device.excess());
        (usage.used, usage.budget) = (usage.used + excess, usage.budget + excess);
        stats.pinned = self.spaces.host.taken();
        stats
    }

    /// Counts bytes that were copied out of a buffer, or into one, by other means than a batch.
    pub(crate) fn count_moved(&mut self, from: Tier, to: Tier, plain: usize, stored: usize) {
        self.stats.moved[from as usize][to as usize] += plain as u64;
        self.stats.moved_stored[from as usize][to as usize] += stored as u64;
    }

    /// Takes everything as far as it can go, and returns what must be done about it.
    pub(crate) fn run(&mut self) -> Vec<Effect> {
        loop {
            if let Some(id) = self.changed.pop() {
                self.review(id);
            } else if let Some(id) = self.runnable.pop_front() {
                self.advance(id);
            } else if self.start_recoding() {
                continue;
            } else if let Some(id) = AreaId::ALL.into_iter().rfind(|&id| self.areas[id].changed) {
                self.areas[id].changed = false;
                self.serve_line(id);
            } else if !self.clear_stranded() && !self.prefetch() {
                break;
            }
        }
        self.announce_slabs();
        self.effects.extend(self.batches.close().map(Effect::Launch));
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
            let entry = self.entries.remove(id);
            if entry.is_planned {
                let planned = &mut self.prefetcher.planned_bytes;
                *planned = planned.saturating_sub(entry.footprint(AreaId::Device));
            }
            if let Some(slot) = entry.slot {
                self.vacate(*slot);
            }
            self.plans.forget(id);
            self.areas.iter_mut().for_each(|area| area.journal.note(News::Forgotten(id)));
        }
    }
}
