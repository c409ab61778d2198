//! Starting moves, gathering them into batches for the mover, and committing them.

use std::{num::NonZeroU64, sync::Arc};

use device_backend::{Event as StreamEvent, Reservation};

use super::{
    Ask, Effect, RequestId, Scheduler, Via,
    area::{AreaId, footprint},
    victims::{Purpose, Search},
};
use crate::{
    BufferId, Move, Result, Tier,
    copy::Place,
    file::{FileCopy, Urgency},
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
    pub(crate) items: Vec<Item>,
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
    cause: Cause,
    word: &'static str,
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
pub(crate) struct Item {
    pub(crate) id: BufferId,
    pub(crate) len: usize,
    pub(crate) from: Option<Place>,
    /// `None` for a file, where the mover finds the room.
    pub(crate) to: Option<Place>,
    /// A host copy to fill on the way.
    pub(crate) through: Option<Place>,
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
    via: Option<Via>,
}

impl Owner {
    pub(super) fn of(id: RequestId, ask: &Ask) -> Self {
        let word = match ask.goal {
            Goal::Lease(..) => "lease",
            Goal::Load => "wake",
            Goal::Fill(_) => "gather",
            _ => "move",
        };
        Self { cause: Cause::Request(id), word, urgent: ask.is_urgent(), via: ask.via.clone() }
    }

    pub(super) fn eviction(urgent: bool) -> Self {
        Self { cause: Cause::Eviction, word: "eviction", urgent, via: None }
    }

    pub(super) fn prefetch(hint: Option<u64>) -> Self {
        Self { cause: Cause::Prefetch(hint), word: "prefetch", urgent: false, via: None }
    }
}

impl Scheduler {
    /// Starts a move that the state machine asked for, if there is a hole for it.
    #[inline(always)]
    pub(super) fn try_start(&mut self, id: BufferId, mut it: Move, owner: &Owner) -> bool {
        if !self.take_room(id, it.to()) {
            return false;
        }
        let caches = it.passes_host() && !self.settings.direct.is_on() && self.take_cache_room(id);
        if caches {
            it = it.through_host();
        }
        if owner.via.is_none() {
            it = it.promised();
        }
        self.step(id, Event::Start(it));
        for tier in [Tier::Device, Tier::Host] {
            if let Some(area) = self.entries[id].area(tier).filter(|_| it.tiers().has(tier)) {
                self.areas[area].moves += 1;
            }
        }
        let item = Item {
            id,
            len: self.entries[id].len,
            from: it.from().and_then(|from| self.place(id, from)),
            to: self.place(id, it.to()),
            through: if caches { self.place(id, Tier::Host) } else { None },
        };
        self.add_to_batch(item, it, owner);
        true
    }

    /// Room on the host for a copy of what comes from disk, if it costs nothing that is better.
    fn take_cache_room(&mut self, id: BufferId) -> bool {
        let (entry, host) = (&self.entries[id], &self.areas[AreaId::Host]);
        let len = footprint(entry.len as u64);
        if !host.line.is_empty() || len > host.capacity() {
            return false;
        }
        let search =
            Search { area: AreaId::Host, purpose: Purpose::Cache, clean_only: true, robs: None };
        // In a cycle, keeping what came first hits as often as any other choice, and costs least.
        let may_evict = entry.plans == 0;
        let found = self.take_room(id, Tier::Host)
            || (may_evict && self.evict_for(&[len], search) && self.take_room(id, Tier::Host));
        self.prefetcher.host_is_short |= !found;
        found
    }

    #[inline(always)]
    fn add_to_batch(&mut self, item: Item, it: Move, owner: &Owner) {
        let takes = |batch: &Batch| {
            (batch.from, batch.to, batch.cause) == (it.from(), it.to(), owner.cause)
                && batch.urgency.is_demand() == owner.urgent
                && batch.bytes + item.len <= BATCH_BYTES
                && batch.items.len() < BATCH_ITEMS
        };
        // One request has at most three routes open.
        let open = self.open_batches.len();
        let index = (open.saturating_sub(4)..open).rev().find(|&at| takes(&self.open_batches[at]));
        let index = index.unwrap_or_else(|| self.open_batch(it, owner));
        let batch = &mut self.open_batches[index];
        if it.tiers().has(Tier::File) && !owner.urgent {
            self.entries[item.id].urgency = Some(batch.urgency.clone());
        }
        if let Some(slot) = self.entries[item.id].slot.as_ref().filter(|_| it.to() == Tier::Device)
        {
            let page = self.pages.addresses(slot.page);
            if !batch.pages.last().is_some_and(|last| Arc::ptr_eq(last, page)) {
                batch.pages.push(page.clone());
            }
        }
        self.entries[item.id].arrival = batch.arrival_id;
        batch.bytes += item.len;
        batch.items.push(item);
    }

    /// Returns its index among the open batches.
    #[cold]
    fn open_batch(&mut self, it: Move, owner: &Owner) -> usize {
        let is_long =
            |batch: &mut Batch| batch.arrival.is_some() && batch.items.len() >= WORTH_HANDING_OVER;
        let full = self.open_batches.pop_if(is_long);
        // One long batch is usually followed by another.
        let items = Vec::with_capacity(full.as_ref().map_or(1, |batch| batch.items.len()));
        full.into_iter().for_each(&self.hand_over);

        let arrival = it.is_promised().then(|| Arc::new(OnceResult::new()));
        let arrival_id = arrival.clone().map(|arrival| {
            let id = ArrivalId(NonZeroU64::MIN.saturating_add(self.uploads));
            self.uploads += 1;
            self.arrivals.insert(id, arrival);
            id
        });
        self.open_batches.push(Batch {
            from: it.from(),
            to: it.to(),
            items,
            bytes: 0,
            urgency: if owner.urgent { Urgency::demand() } else { Urgency::background() },
            via: owner.via.clone(),
            arrival,
            arrival_id,
            pages: Vec::new(),
            span: None,
            cause: owner.cause,
            word: owner.word,
        });
        self.open_batches.len() - 1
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
        batch.arrival_id.and_then(|id| self.arrivals.remove(&id));
        let (mut copies, error) = match outcome {
            Ok(copies) => (copies.into_iter(), None),
            Err(error) => (Vec::new().into_iter(), Some(error)),
        };
        let cached: usize =
            batch.items.iter().filter(|it| it.through.is_some()).map(|it| it.len).sum();
        // Their file copies go too, so that an extent is free by the time its move is reported.
        let ids: Vec<_> = batch.items.drain(..).map(|item| item.id).collect();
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
            self.step(id, if error.is_none() { Event::Finished } else { Event::Failed });
        }
        self.changed.extend(ids.iter().rev());
        if let (None, Some(from)) = (&error, batch.source()) {
            self.stats.moved[from as usize][batch.to as usize] += batch.bytes as u64;
            self.stats.moved[from as usize][Tier::Host as usize] += cached as u64;
        }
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
        self.effects.extend(batch.via.map(|via| Effect::Drop(Box::new(via))));
    }
}
