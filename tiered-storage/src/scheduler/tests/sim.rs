//! A world for the scheduler, in which time passes and moves end only when a test says so.
//!
//! It keeps no bytes. It notes where each move has put a buffer, and fails if a later move or a lease
//! names other memory, or if two copies overlap.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use device_backend::codec::{BLOCK, Header, Recipe, survey_block};

use crate::{
    BufferId, Coding, Error, Policy, Result, Tier,
    copy::{BufferCopy, Extent},
    lock,
    policy::ReuseDistance,
    runtime::Runtime,
    scheduler::{
        Batch, BufferMove, Clock, Command, Effect, Grant, Mover, Needed, Origin, PlanId, PlanKind,
        Reply, Scheduler, Settings, Spaces, Use,
    },
    space::{
        slabs::{Memory, SlabId, Slabs},
        stable::Pages,
    },
    state::{Access, Goal},
};

pub(super) const KIB: usize = 1 << 10;
pub(super) const MIB: usize = 1 << 20;
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);
const DEVICE_BASE: u64 = 1 << 40;

type Shared<T> = Arc<Mutex<T>>;

impl Clock for Shared<Instant> {
    fn now(&self) -> Instant {
        *lock(self)
    }
}

impl Mover for Shared<Vec<Batch>> {
    fn launch_early(&self, batch: Batch) {
        lock(self).push(batch);
    }
}

/// A request's number. It tells the world which it is as it is dropped.
struct Numbered(usize, Shared<usize>);

impl Reply for Numbered {
    fn send(self: Box<Self>, _: &Arc<Runtime>, _: Result<Grant>) {}

    fn is_detached(&self) -> bool {
        false
    }
}

impl Drop for Numbered {
    fn drop(&mut self) {
        *lock(&self.1) = self.0;
    }
}

/// Counts the candidates that the default policy is asked for.
struct Counting(ReuseDistance, Shared<usize>);

impl Policy for Counting {
    fn used(&mut self, id: BufferId) {
        self.0.used(id);
    }

    fn entered(&mut self, id: BufferId, len: usize) {
        self.0.entered(id, len);
    }

    fn left(&mut self, id: BufferId) {
        self.0.left(id);
    }

    fn forget(&mut self, id: BufferId) {
        self.0.forget(id);
    }

    fn resized(&mut self, budget: u64) {
        self.0.resized(budget);
    }

    fn new_turn(&mut self) {
        self.0.new_turn();
    }

    fn victims(&self) -> Box<dyn Iterator<Item = BufferId> + '_> {
        Box::new(self.0.victims().inspect(|_| *lock(&self.1) += 1))
    }

    fn is_hot(&self, id: BufferId) -> bool {
        self.0.is_hot(id)
    }
}

pub(super) enum Work {
    Batch(Batch),
    Pin(SlabId, u64),
    Survey(BufferId, usize),
    Recode(BufferMove),
}

pub(super) struct Sim {
    pub(super) scheduler: Scheduler,
    pub(super) in_flight: VecDeque<Work>,
    /// The most that the host will pin in all.
    pub(super) host_memory: u64,
    pub(super) is_disk_full: bool,
    /// Of every ten blocks, how many a survey finds to be zeros. The others don't shrink.
    pub(super) zeros: usize,
    pub(super) surveys: usize,
    pub(super) most_pinned: usize,
    pub(super) candidates: Shared<usize>,
    clock: Shared<Instant>,
    pub(super) alarms: Vec<Instant>,
    early: Shared<Vec<Batch>>,
    last_dropped: Shared<usize>,
    requests: Vec<(Goal, Vec<BufferId>)>,
    outcomes: HashMap<usize, Result<Grant>>,
    copies: HashMap<(BufferId, Tier), Vec<Extent>>,
    /// Where recodings have put buffers, which the scheduler may or may not have taken up yet.
    recoded: HashMap<BufferId, Vec<Extent>>,
    /// The last buffer that was moved to each address, and the end of that extent.
    written: BTreeMap<u64, (u64, BufferId, Tier)>,
    next_base: u64,
}

impl Sim {
    pub(super) fn new(device: usize, host: usize, can_spill: bool) -> Self {
        Self::with_coding(device, host, can_spill, Coding::Never)
    }

    pub(super) fn with_coding(device: usize, host: usize, can_spill: bool, coding: Coding) -> Self {
        let budgets = [device as u64, host as u64];
        let (direct, look_ahead, lease_timeout, is_cpu_quick) = (None, None, TIMEOUT, true);
        let settings =
            Settings { can_spill, direct, look_ahead, lease_timeout, coding, is_cpu_quick };
        let spaces = Spaces {
            device: Slabs::of_device(budgets[0], DEVICE_BASE),
            stable: Pages::new(0),
            host: Slabs::new(budgets[1], None),
        };
        let (clock, early) = (Arc::new(Mutex::new(Instant::now())), Shared::default());
        let candidates = Shared::default();
        let policies = [budgets[0], 0, budgets[1]].map(|budget| -> Box<dyn Policy> {
            Box::new(Counting(ReuseDistance::new(budget), candidates.clone()))
        });
        let (time, mover) = (Box::new(clock.clone()), Box::new(early.clone()));
        Self {
            scheduler: Scheduler::new(settings, spaces, policies, time, mover),
            in_flight: VecDeque::new(),
            host_memory: u64::MAX,
            is_disk_full: false,
            zeros: 3,
            surveys: 0,
            most_pinned: 0,
            recoded: HashMap::new(),
            candidates,
            clock,
            alarms: Vec::new(),
            early,
            last_dropped: Shared::default(),
            requests: Vec::new(),
            outcomes: HashMap::new(),
            copies: HashMap::new(),
            written: BTreeMap::new(),
            next_base: 1 << 50,
        }
    }

    /// Changes the scheduler, and lets it run.
    pub(super) fn update<T>(&mut self, change: impl FnOnce(&mut Scheduler) -> T) -> T {
        let result = change(&mut self.scheduler);
        self.recoded.retain(|&id, extents| {
            let entry = &self.scheduler.entries[id];
            let now =
                self.scheduler.copy_in(id, Tier::Host).filter(|_| entry.state.holds(Tier::Host));
            if now.is_some_and(|it| it.extents[..] == extents[..]) {
                self.copies.insert((id, Tier::Host), extents.clone());
            }
            entry.next_room.is_some()
        });
        let effects = self.scheduler.run();
        self.most_pinned = self.most_pinned.max(self.pinned());
        let early = std::mem::take(&mut *lock(&self.early));
        let (mut replies, mut batches, mut coded) = (Vec::new(), Vec::new(), Vec::new());
        for effect in early.into_iter().map(Effect::Launch).chain(effects) {
            match effect {
                Effect::Launch(batch) => batches.push(batch),
                Effect::Pin(slabs) => {
                    self.in_flight.extend(slabs.into_iter().map(|(slab, len)| Work::Pin(slab, len)))
                }
                Effect::Survey(survey) => {
                    for (id, copy) in survey.items {
                        self.in_flight.push_back(Work::Survey(id, copy.stored_len));
                        coded.push((id, copy, None));
                    }
                }
                Effect::Recode(item) => {
                    coded.push((item.id, item.from.clone().unwrap(), Some(item.to.clone())));
                    self.in_flight.push_back(Work::Recode(item));
                }
                Effect::Alarm(at) => self.alarms.push(at),
                Effect::Shrink => {
                    let needed = self.scheduler.needed_on_device();
                    self.check_needed(&needed);
                    for (reply, outcome) in needed.replies {
                        drop(reply);
                        replies.push((*lock(&self.last_dropped), outcome));
                    }
                }
                Effect::Reply(reply, outcome) => {
                    drop(reply);
                    let number = *lock(&self.last_dropped);
                    if let (Ok(_), (Goal::Idle, named)) = (&outcome, &self.requests[number]) {
                        self.note_swap(named[0], named[1]);
                    }
                    replies.push((number, outcome));
                }
                _ => {}
            }
        }
        batches.into_iter().for_each(|batch| self.launch(batch));
        for (id, from, to) in coded {
            assert_eq!(self.copies[&(id, from.tier())], from.extents[..]);
            assert!(to.as_ref().is_some_and(|it| it.code.is_none()) == from.code.is_some());
            to.iter().for_each(|to| self.claim(id, to));
        }
        for (number, outcome) in replies {
            if let (Ok(grant), Goal::Lease(tier, _)) = (&outcome, self.requests[number].0) {
                assert_eq!(grant.buffers.len(), grant.extents.len());
                for (id, extent) in grant.buffers.iter().zip(&grant.extents) {
                    assert_eq!(extent.len, self.scheduler.entries[*id].len);
                    assert_eq!(
                        self.copies[&(*id, tier)],
                        [*extent],
                        "{id} isn't where it is leased"
                    );
                }
            }
            outcome.iter().for_each(|grant| self.check_borrow(grant));
            self.outcomes.insert(number, outcome);
        }
        result
    }

    /// No copy lies in the device memory that goes back.
    fn check_needed(&self, needed: &Needed) {
        for (id, entry) in self.scheduler.entries.iter() {
            let is_kept = |it: &pool_alloc::Extent| {
                it.range().end <= needed.budget || needed.stranded.contains(&it.range())
            };
            assert!(
                entry.rooms[Tier::Device as usize].iter().all(is_kept),
                "{id} loses its memory"
            );
        }
    }

    /// A borrow's copies are where moves have put them.
    pub(super) fn check_borrow(&self, grant: &Grant) {
        for (&id, copy) in grant.buffers.iter().zip(&grant.copies) {
            if copy.tier() != Tier::File {
                assert!(self.scheduler.state(id).is_in(copy.tier()), "{id} has left");
                for it in copy.extents.iter().filter(|it| it.len > 0) {
                    let written = (it.start + it.len as u64, id, copy.tier());
                    assert_eq!(self.written.get(&it.start), Some(&written), "{id} is overwritten");
                }
            }
        }
    }

    fn note_swap(&mut self, a: BufferId, b: BufferId) {
        let other = |id| [(a, b), (b, a)].iter().find(|it| it.0 == id).map_or(id, |it| it.1);
        self.copies = self.copies.drain().map(|((id, tier), it)| ((other(id), tier), it)).collect();
        self.written.values_mut().for_each(|it| it.1 = other(it.1));
    }

    fn launch(&mut self, batch: Batch) {
        for item in &batch.items {
            assert!(item.from.as_ref().is_none_or(|it| it.plain_len() == item.to.plain_len()));
            if let Some(from) = item.from.as_ref().filter(|it| it.tier() != Tier::File) {
                assert_eq!(self.copies[&(item.id, from.tier())], from.extents[..]);
            }
            for copy in [&item.to].into_iter().chain(item.through.as_deref()) {
                self.claim(item.id, copy);
                // An upload can be leased from its start.
                if batch.from != Some(batch.to) {
                    self.copies.insert((item.id, copy.tier()), copy.extents.to_vec());
                }
            }
        }
        self.in_flight.push_back(Work::Batch(batch));
    }

    fn claim(&mut self, id: BufferId, copy: &BufferCopy) {
        for extent in &copy.extents {
            let end = extent.start + extent.len as u64;
            // A batch that waited for host memory may have got its room before the budget fell.
            let device = &self.scheduler.spaces.device;
            let is_within = copy.tier() != Tier::Device
                || end <= DEVICE_BASE + device.budget()
                || device.stranded_at(extent.start - DEVICE_BASE) == Some(id);
            assert!(is_within, "{id} is moved beyond the budget");
            while let Some((&start, &(old_end, old, tier))) = self.written.range(..end).next_back()
                && old_end > extent.start
            {
                let entry = &self.scheduler.entries[old];
                let now = self.scheduler.copy_in(old, tier).filter(|_| entry.state.holds(tier));
                let overlaps =
                    |it: &Extent| it.start < end && extent.start < it.start + it.len as u64;
                let is_own = old == id && (tier == Tier::Device || entry.next_room.is_none());
                assert!(
                    is_own || !now.is_some_and(|it| it.extents.iter().any(overlaps)),
                    "{id} is moved over {old}"
                );
                self.written.remove(&start);
            }
            self.written.insert(extent.start, (end, id, copy.tier()));
        }
    }

    /// Ends a piece of work, as well as the disk and the host allow.
    pub(super) fn end(&mut self, work: Work) {
        match work {
            Work::Pin(slab, len) => {
                let base = self.next_base;
                self.next_base += 2 * len;
                let memory = match self.scheduler.spaces.host.taken() <= self.host_memory {
                    true => Ok(Memory { base, owner: Box::new(()) }),
                    false => Err(Error::Invalid("the host is full".into())),
                };
                self.update(|it| it.slab_pinned(slab, memory));
            }
            Work::Survey(id, len) => {
                let zeros = survey_block(&[0; BLOCK], &Header::PLAIN);
                let header = |at| if at % 10 < self.zeros { zeros } else { Header::PLAIN };
                let recipe = Recipe::new(len, (0..len / BLOCK).map(header).collect());
                self.surveys += 1;
                self.update(|it| it.survey_ended(id, Some(recipe)));
            }
            Work::Recode(item) => {
                self.recoded.insert(item.id, item.to.extents.to_vec());
                self.update(|it| it.recoding_ended(item.id, true));
            }
            Work::Batch(batch) if batch.to == Tier::File && self.is_disk_full => {
                self.update(|it| {
                    it.batch_ended(batch, Err(Error::Invalid("the disk is full".into())))
                });
            }
            Work::Batch(batch) => {
                for item in batch.items.iter().filter(|_| batch.from == Some(batch.to)) {
                    self.copies.insert((item.id, batch.to), item.to.extents.to_vec());
                }
                self.update(|it| it.batch_ended(batch, Ok(Vec::new())));
            }
        }
    }

    /// Ends all work in order, and all that follows from it.
    pub(super) fn settle(&mut self) {
        for _ in 0..1_000_000 {
            let Some(work) = self.in_flight.pop_front() else { return };
            self.end(work);
        }
        panic!("the moves never end");
    }

    pub(super) fn pass_time(&mut self, time: Duration) {
        let end = *lock(&self.clock) + time;
        while let Some((index, &at)) = self.alarms.iter().enumerate().min_by_key(|it| it.1)
            && at <= end
        {
            self.alarms.swap_remove(index);
            let now = self.clock.now();
            *lock(&self.clock) = at.max(now);
            self.update(Scheduler::expire);
        }
        *lock(&self.clock) = end;
    }

    pub(super) fn empty(&mut self, len: usize) -> BufferId {
        self.scheduler.add_buffer(len, None, Origin::Nothing)
    }

    /// A buffer whose only copy is in `tier`.
    pub(super) fn buffer_in(&mut self, tier: Tier, len: usize) -> BufferId {
        let id = self.empty(len);
        let on_host = tier == Tier::Host || self.scheduler.spaces.device.budget() == 0;
        let first = if on_host { Tier::Host } else { Tier::Device };
        self.touch(id, first, Access::Write).unwrap();
        self.run(Goal::MoveTo(tier), &[id]).unwrap();
        id
    }

    /// Returns the request's number.
    pub(super) fn submit(&mut self, goal: Goal, buffers: &[BufferId]) -> usize {
        let (number, reply) = self.reply(goal, buffers);
        self.update(|it| it.submit(Command { goal, buffers: buffers.into(), via: None, reply }));
        number
    }

    /// Returns a number, as for a request.
    pub(super) fn hint(&mut self, buffers: &[BufferId]) -> usize {
        let (number, reply) = self.reply(Goal::Load(Tier::Device), buffers);
        self.update(|it| it.add_hint(buffers, reply));
        number
    }

    /// Returns a number, as for a request.
    pub(super) fn set_device_budget(&mut self, bytes: usize) -> usize {
        let (number, reply) = self.reply(Goal::Load(Tier::Device), &[]);
        self.update(|it| it.set_device_budget(bytes as u64, DEVICE_BASE, reply));
        number
    }

    fn reply(&mut self, goal: Goal, buffers: &[BufferId]) -> (usize, Box<dyn Reply>) {
        let number = self.requests.len();
        self.requests.push((goal, buffers.into()));
        (number, Box::new(Numbered(number, self.last_dropped.clone())))
    }

    pub(super) fn outcome(&mut self, number: usize) -> Option<Result<Grant>> {
        self.outcomes.remove(&number)
    }

    /// Submits a request that must end without any time passing.
    #[track_caller]
    pub(super) fn run(&mut self, goal: Goal, buffers: &[BufferId]) -> Result<Grant> {
        let number = self.submit(goal, buffers);
        self.settle();
        self.outcome(number).expect("the request is still waiting")
    }

    /// Takes a lease and drops it.
    #[track_caller]
    pub(super) fn touch(&mut self, id: BufferId, tier: Tier, access: Access) -> Result<()> {
        self.run(Goal::Lease(tier, access), &[id])?;
        self.release(&[id], tier, access);
        self.settle();
        Ok(())
    }

    pub(super) fn release(&mut self, buffers: &[BufferId], tier: Tier, access: Access) {
        self.update(|it| it.leases_ended(buffers, tier, access, true));
    }

    pub(super) fn plan(&mut self, order: &[BufferId], learns: bool) -> PlanId {
        self.plan_of_kind(order, if learns { PlanKind::Learning } else { PlanKind::Declared })
    }

    pub(super) fn plan_of_kind(&mut self, order: &[BufferId], kind: PlanKind) -> PlanId {
        let step = |&id: &BufferId| Use { id, len: self.scheduler.entries[id].len, tier: None };
        let uses: Vec<_> = order.iter().map(step).collect();
        self.update(|it| it.add_plan(&uses, kind))
    }

    /// Reads each buffer in turn, and returns the bytes that came into `tier`, and the misses.
    pub(super) fn pass(&mut self, order: &[BufferId], tier: Tier) -> (usize, u64) {
        let figures = |sim: &Self| {
            let loaded = Tier::ALL.map(|from| sim.moved(from, tier));
            (loaded.iter().sum::<usize>(), sim.scheduler.stats.misses)
        };
        let before = figures(self);
        order.iter().for_each(|&id| self.touch(id, tier, Access::Read).unwrap());
        let after = figures(self);
        (after.0 - before.0, after.1 - before.1)
    }

    pub(super) fn moved(&self, from: Tier, to: Tier) -> usize {
        self.scheduler.stats.moved(from, to).try_into().unwrap()
    }

    pub(super) fn pinned(&self) -> usize {
        self.scheduler.stats().pinned().try_into().unwrap()
    }
}
