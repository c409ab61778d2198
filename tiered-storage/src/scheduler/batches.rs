//! Starting moves, gathering them into batches for the mover, and committing them.

use std::{collections::BTreeMap, mem, num::NonZeroU64, sync::Arc};

use device_backend::{Event as StreamEvent, Reservation};

use super::{
    Command, Effect, Mover, RequestId, Scheduler, Via,
    area::AreaId,
    entry::NextRoom,
    victims::{Purpose, Search},
};
use crate::{
    BufferId, Error, Move, Result, Tier,
    copy::{BufferCopy, Space},
    file::{FileCopy, Urgency},
    space::{
        footprint,
        slabs::{Shape, SlabId},
    },
    state::{Event, Goal},
    tier::Tiers,
    transfer::once::OnceResult,
};

/// A batch commits as one. These keep it large enough to hide its own cost, and small enough for
/// its buffers not to wait long for each other.
const BATCH_BYTES: usize = 16 << 20;
const BATCH_ITEMS: usize = 1000;

/// A full batch of at least this many buffers starts while the rest of its request is placed.
const WORTH_HANDING_OVER: usize = 256;

/// Opens once an upload's copies are on a stream, with their end, or once it has failed.
pub(crate) type Arrival = Arc<OnceResult<StreamEvent>>;

/// What entries keep in its place. A reference count would cost each an atomic operation, which
/// waits for all the cache misses before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ArrivalId(NonZeroU64);

/// Moves along one route, which succeed or fail together.
pub(crate) struct Batch {
    pub(crate) from: Option<Tier>,
    pub(crate) to: Tier,
    pub(crate) items: Vec<BufferMove>,
    /// Plain ones.
    pub(crate) bytes: usize,
    pub(crate) urgency: Urgency,
    pub(crate) via: Option<Via>,
    /// For an upload that leases may count on before it has ended.
    pub(crate) arrival: Option<Arrival>,
    /// The pages that must be mapped before it starts.
    pub(crate) pages: Vec<Arc<Reservation>>,
    /// The mover opens and closes it, since a subscriber must not run under the lock.
    pub(crate) span: Option<tracing::Span>,
    arrival_id: Option<ArrivalId>,
    /// Whether some of its host memory is still being pinned, and so has no address yet.
    is_unpinned: bool,
    cause: Cause,
    word: &'static str,
    is_for_host_lease: bool,
}

impl Batch {
    /// The tier that the bytes come from, which is the device if they are in the caller's spans.
    pub(crate) fn source(&self) -> Option<Tier> {
        self.from.or(matches!(self.via, Some(Via::Spans(_))).then_some(Tier::Device))
    }

    /// Why it runs, in a word.
    pub(crate) fn cause(&self) -> &'static str {
        self.word
    }
}

/// One buffer's part in a batch. The memory is the batch's until it is handed back.
pub(crate) struct BufferMove {
    pub(crate) id: BufferId,
    /// `None` if the buffer gets its first bytes.
    pub(crate) from: Option<BufferCopy>,
    pub(crate) to: BufferCopy,
    /// A host copy to fill on the way.
    pub(crate) through: Option<Box<BufferCopy>>,
}

impl BufferMove {
    /// Whether one side is coded, and the other plain.
    #[inline(always)]
    pub(crate) fn converts(&self) -> bool {
        self.from.as_ref().is_some_and(|it| it.code.is_some() != self.to.code.is_some())
    }

    /// Its source, if that is decoded on the way.
    pub(crate) fn coded_source(&self) -> Option<&BufferCopy> {
        self.from.as_ref().filter(|it| it.code.is_some() && self.to.code.is_none())
    }

    /// The bytes that cross its route.
    fn stored_len(&self) -> usize {
        self.from.as_ref().map_or(usize::MAX, |it| it.stored_len).min(self.to.stored_len)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    Request(RequestId),
    Eviction,
    /// For a plan, or for the hint with this number.
    Prefetch(Option<u64>),
}

/// On whose behalf a move runs.
pub(super) struct Owner {
    cause: Cause,
    word: &'static str,
    urgent: bool,
    /// Of the room that it takes on the host.
    shape: Shape,
    /// Whether a load from disk may leave a copy on the host.
    caches: bool,
    via: Option<Via>,
}

impl Owner {
    pub(super) fn of(id: RequestId, command: &Command) -> Self {
        let word = match command.goal {
            Goal::Lease(..) => "lease",
            Goal::Load(Tier::Device) => "wake",
            Goal::Fill(_) => "gather",
            _ => "move",
        };
        Self {
            cause: Cause::Request(id),
            word,
            urgent: command.is_urgent(),
            shape: command.shape_in(AreaId::Host),
            // What wakes from disk was put there to give the host's memory back.
            caches: !command.is_wake(),
            via: command.via.clone(),
        }
    }

    pub(super) fn eviction(urgent: bool) -> Self {
        let (cause, shape) = (Cause::Eviction, Shape::Any);
        Self { cause, word: "eviction", urgent, shape, caches: false, via: None }
    }

    pub(super) fn prefetch(hint: Option<u64>, shape: Shape) -> Self {
        let cause = Cause::Prefetch(hint);
        Self { cause, word: "prefetch", urgent: false, shape, caches: true, via: None }
    }

    pub(super) fn is_on_callers_stream(&self) -> bool {
        matches!(self.via, Some(Via::Stream(_)))
    }

    /// Whether the move makes a copy that is to be leased on the host, and so must be plain.
    #[inline(always)]
    pub(super) fn is_for_host_lease(&self, it: Move) -> bool {
        it.to() == Tier::Host && self.shape == Shape::OnePiece
    }
}

/// The batches that the mover hasn't been given yet.
#[derive(Default)]
pub(super) struct Batches {
    /// Those that are still being gathered.
    open: Vec<Batch>,
    /// Those that wait for their host memory.
    unpinned: Vec<Batch>,
    /// Of the uploads in flight, and how many there have been.
    arrivals: BTreeMap<ArrivalId, Arrival>,
    uploads: u64,
}

impl Batches {
    pub(super) fn arrival(&self, id: ArrivalId) -> Arrival {
        self.arrivals[&id].clone()
    }

    /// Ends the gathering, and gives those that can start.
    pub(super) fn close(&mut self) -> impl Iterator<Item = Batch> {
        self.unpinned.extend(self.open.extract_if(.., |batch| batch.is_unpinned));
        self.open.drain(..)
    }

    /// The open batch that takes a move of `len`.
    #[inline(always)]
    fn for_move(&mut self, it: Move, len: usize, owner: &Owner, mover: &dyn Mover) -> &mut Batch {
        let takes = |batch: &Batch| {
            (batch.from, batch.to, batch.cause) == (it.from(), it.to(), owner.cause)
                && batch.urgency.is_demand() == owner.urgent
                && batch.arrival.is_some() == it.is_promised()
                && batch.is_for_host_lease == owner.is_for_host_lease(it)
                && batch.bytes + len <= BATCH_BYTES
                && batch.items.len() < BATCH_ITEMS
        };
        // One request has at most three routes open.
        let open = self.open.len();
        let index = (open.saturating_sub(4)..open).rev().find(|&at| takes(&self.open[at]));
        let index = index.unwrap_or_else(|| self.add(it, owner, mover));
        &mut self.open[index]
    }

    /// Returns its index among the open batches.
    #[cold]
    fn add(&mut self, it: Move, owner: &Owner, mover: &dyn Mover) -> usize {
        let is_long =
            |batch: &mut Batch| batch.arrival.is_some() && batch.items.len() >= WORTH_HANDING_OVER;
        let full = self.open.pop_if(is_long);
        // One long batch is usually followed by another.
        let items = Vec::with_capacity(full.as_ref().map_or(1, |batch| batch.items.len()));
        full.into_iter().for_each(|batch| mover.launch_early(batch));

        let arrival = it.is_promised().then(|| Arc::new(OnceResult::new()));
        let arrival_id = arrival.clone().map(|arrival| {
            let id = ArrivalId(NonZeroU64::MIN.saturating_add(self.uploads));
            self.uploads += 1;
            self.arrivals.insert(id, arrival);
            id
        });
        self.open.push(Batch {
            from: it.from(),
            to: it.to(),
            items,
            bytes: 0,
            urgency: if owner.urgent { Urgency::demand() } else { Urgency::background() },
            via: owner.via.clone(),
            arrival,
            arrival_id,
            is_unpinned: false,
            pages: Vec::new(),
            span: None,
            cause: owner.cause,
            word: owner.word,
            is_for_host_lease: owner.is_for_host_lease(it),
        });
        self.open.len() - 1
    }
}

impl Scheduler {
    /// Starts a move that the state machine asked for, if there is room for it.
    #[inline(always)]
    pub(super) fn try_start(&mut self, id: BufferId, mut it: Move, owner: &Owner) -> bool {
        let is_coded = self.codes(&self.entries[id], it, owner);
        if !self.take_room(id, it.to(), owner.shape, is_coded) {
            return false;
        }
        self.has_decoded |= owner.is_for_host_lease(it) && self.entries[id].coded.has(Tier::Host);
        let caches = it.passes_host() && owner.caches && self.take_cache_room(id);
        if caches {
            it = it.through_host();
        }
        if owner.via.is_none() && !self.entries[id].is_doubted {
            it = it.promised();
        }
        self.step(id, Event::Start(it));
        for tier in [Tier::Device, Tier::Host] {
            if let Some(area) = self.entries[id].area(tier).filter(|_| it.tiers().has(tier)) {
                self.areas[area].moves += 1;
            }
        }

        let (len, to) = (self.entries[id].len, self.target_in(id, it.to()));
        let through = caches.then(|| self.target_in(id, Tier::Host));
        let is_unpinned = to.is_none() || matches!(through, Some(None));
        let unpinned = || BufferCopy::in_pieces(Space::Host, []);
        let item = BufferMove {
            id,
            from: match it.from() {
                Some(from) => self.copy_in(id, from),
                None => None,
            },
            to: to.unwrap_or_else(unpinned),
            through: through.map(|copy| Box::new(copy.unwrap_or_else(unpinned))),
        };
        let entry = &mut self.entries[id];
        let batch = self.batches.for_move(it, len, owner, &*self.mover);
        if it.tiers().has(Tier::File) && !owner.urgent {
            entry.urgency = Some(batch.urgency.clone());
        }
        if let Some(slot) = entry.slot.as_ref().filter(|_| it.to() == Tier::Device) {
            let page = self.spaces.stable.addresses(slot.page);
            if !batch.pages.last().is_some_and(|last| Arc::ptr_eq(last, page)) {
                batch.pages.push(page.clone());
            }
        }
        entry.arrival = batch.arrival_id;
        batch.is_unpinned |= is_unpinned;
        batch.bytes += len;
        batch.items.push(item);
        true
    }

    /// The copy that a move in flight makes in `tier`. `None` while its memory is being pinned.
    #[inline(always)]
    pub(super) fn target_in(&self, id: BufferId, tier: Tier) -> Option<BufferCopy> {
        let entry = &self.entries[id];
        if tier == Tier::Host
            && let Some(NextRoom { room, is_coded }) = entry.next_room.as_deref()
        {
            let copy = self.copy_of(room, AreaId::Host, entry.stored_len(*is_coded))?;
            return Some(copy.coded_by(entry.code(*is_coded)));
        }
        self.copy_in(id, tier)
    }

    /// Room on the host for a copy of what comes from disk, if it costs nothing that is better.
    fn take_cache_room(&mut self, id: BufferId) -> bool {
        let (entry, area, shape) = (&self.entries[id], AreaId::Host, Shape::Any);
        let (len, is_coded) =
            (footprint(entry.len_in(Tier::File) as u64), entry.coded.has(Tier::File));
        if self.is_direct() || !self.areas[area].line.is_empty() || len > self.spaces.budget(area) {
            return false;
        }
        let search =
            Search { area, purpose: Purpose::Cache, shape, clean_only: true, preempts: None };
        // In a cycle, keeping what came first hits as often as any other choice, and costs least.
        let may_evict = !entry.is_planned;
        let found = self.take_room(id, Tier::Host, shape, is_coded)
            || (may_evict
                && self.evict_for(&[len], search)
                && self.take_room(id, Tier::Host, shape, is_coded));
        self.prefetcher.host_is_short |= !found;
        found
    }

    /// Launches the batches whose host memory is all there now.
    pub(super) fn launch_pinned(&mut self) {
        for mut batch in mem::take(&mut self.batches.unpinned) {
            let fill_in = |item: &mut BufferMove| {
                let copy = item.through.as_deref_mut().unwrap_or(&mut item.to);
                if copy.tier() == Tier::Host && copy.extents.is_empty() {
                    *copy = self.target_in(item.id, Tier::Host)?;
                }
                Some(())
            };
            match batch.items.iter_mut().try_for_each(fill_in) {
                Some(()) => self.effects.push(Effect::Launch(batch)),
                None => self.batches.unpinned.push(batch),
            }
        }
    }

    /// Ends the batches that wait for a slab which can't be had. Their owners try again.
    pub(super) fn abandon_batches_in(&mut self, slab: SlabId, error: &Error) {
        let unpinned = mem::take(&mut self.batches.unpinned);
        let needs_it =
            |batch: &Batch| batch.items.iter().any(|it| self.is_moving_into(it.id, slab));
        let (abandoned, others): (Vec<_>, _) = unpinned.into_iter().partition(needs_it);
        self.batches.unpinned = others;
        for mut batch in abandoned {
            let ids = self.commit(&mut batch, None);
            if let Cause::Prefetch(hint) = batch.cause {
                // A hint needs no host copy, so it goes on without. Plans pause.
                hint.into_iter().for_each(|hint| self.hint_again(&ids, batch.to, hint));
                let error = hint.is_none().then(|| error.clone());
                self.prefetch_ended(hint, ids.len(), batch.bytes, error);
            }
        }
    }

    /// An upload's copies couldn't all be queued, so no further lease may count on it.
    pub(crate) fn withdraw_promise(&mut self, batch: &Batch) {
        for item in &batch.items {
            self.step(item.id, Event::Withdrawn);
            self.entries[item.id].arrival = None;
        }
    }

    /// Nothing touches the batch's memory any more. A batch to a file brings a copy for each item.
    pub(crate) fn batch_ended(&mut self, mut batch: Batch, outcome: Result<Vec<FileCopy>>) {
        let error = outcome.as_ref().err().cloned();
        let ids = self.commit(&mut batch, outcome.ok());
        match (batch.cause, error) {
            (Cause::Prefetch(hint), error) => {
                self.prefetch_ended(hint, ids.len(), batch.bytes, error)
            }
            // A wake that is being undone has its error, and must wait for its other loads.
            (Cause::Request(id), _)
                if batch.to == Tier::Device
                    && self.requests.get(&id).is_some_and(|it| it.is_undoing()) => {}
            (Cause::Request(id), Some(error)) => self.finish(id, Err(error)),
            (Cause::Eviction, Some(error)) => {
                ids.into_iter().for_each(|id| self.fail_eviction(id, error.clone()));
            }
            (_, None) => {}
        }
    }

    /// Ends each move, as a success if there is a list of file copies. Returns the buffers.
    fn commit(&mut self, batch: &mut Batch, copies: Option<Vec<FileCopy>>) -> Vec<BufferId> {
        batch.arrival_id.and_then(|id| self.batches.arrivals.remove(&id));
        let (has_moved, mut copies) = (copies.is_some(), copies.into_iter().flatten());
        if let Some(from) = batch.source().filter(|_| has_moved) {
            for copy in batch.items.iter().filter_map(|it| it.through.as_ref()) {
                self.count_moved(from, Tier::Host, copy.plain_len(), copy.stored_len);
            }
            let stored = batch.items.iter().map(BufferMove::stored_len).sum();
            self.count_moved(from, batch.to, batch.bytes, stored);
        }
        // Their file copies go too, so that an extent is free by the time its move is reported.
        let ids: Vec<_> = batch.items.drain(..).map(|item| item.id).collect();
        let is_within_host = (batch.from, batch.to) == (Some(Tier::Host), Tier::Host);
        for (index, &id) in ids.iter().enumerate() {
            self.entries.prefetch(&ids, index);
            let entry = &mut self.entries[id];
            (entry.arrival, entry.urgency) = (None, None);
            if let Some(copy) = copies.next() {
                entry.file = Some(copy);
            }
            let tiers = entry.state.moving().map_or(Tiers::NONE, |it| it.tiers());
            for tier in [Tier::Device, Tier::Host] {
                if let Some(area) = entry.area(tier).filter(|_| tiers.has(tier)) {
                    self.areas[area].moves -= 1;
                    self.areas[area].changed = true;
                }
            }
            if is_within_host {
                self.end_relocation(id, has_moved);
            }
            self.step(id, if has_moved { Event::Finished } else { Event::Failed });
            if (batch.from, batch.to) == (Some(Tier::Host), Tier::Device) {
                let entry = &mut self.entries[id];
                entry.is_doubted = !has_moved && entry.coded.has(Tier::Host);
                entry.host_uses = entry.host_uses.saturating_sub(1);
                self.recode_after_read(id);
            } else if !has_moved && batch.from != Some(Tier::File) {
                self.forget_finding(id);
            } else if matches!(batch.from, None | Some(Tier::File)) && !batch.is_for_host_lease {
                self.recode_soon(id, true);
            }
        }
        self.changed.extend(ids.iter().rev());
        self.effects.extend(batch.via.take().map(|via| Effect::Drop(Box::new(via))));
        ids
    }
}
