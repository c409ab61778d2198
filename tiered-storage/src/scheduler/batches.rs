//! Gathering moves into batches for the mover.

use std::{collections::BTreeMap, num::NonZeroU64, sync::Arc};

use device_backend::{Event as StreamEvent, Reservation};

use super::{Command, Mover, RequestId, Via, area::AreaId};
use crate::{
    BufferId, Move, Tier,
    copy::BufferCopy,
    file::Urgency,
    space::slabs::Shape,
    state::Goal,
    transfer::{once::OnceResult, route::Route},
};

/// A batch commits as one. These keep it large enough to hide its own cost, and small enough for
/// its buffers not to wait long for each other.
const BATCH_BYTES: usize = 16 << 20;
const BATCH_ITEMS: usize = 1000;

/// A full batch of at least this many buffers starts while the rest of its request is placed.
const WORTH_HANDING_OVER: usize = 256;

pub(crate) type Arrival = Arc<Upload>;

/// The progress of an upload, for the leases that were granted before it ended.
pub(crate) struct Upload {
    /// Opens once its copies are on a stream, with their end, or once it has failed.
    pub(crate) queued: OnceResult<StreamEvent>,
    pub(crate) ended: OnceResult<()>,
}

/// Entries keep this in place of an [`Arrival`]. A reference count would cost each an atomic
/// operation, which waits for all the cache misses before it.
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
    /// Whether its copies trade places on the host, so that sources and targets overlap.
    pub(crate) is_in_place: bool,
    /// Of such a batch, the memory that its copies leave and none of them gets.
    pub(super) vacated: Vec<pool_alloc::Extent>,
    /// Of such a batch, how many of the first items lose their copy if it fails now.
    pub(crate) at_stake: usize,
    pub(super) arrival_id: Option<ArrivalId>,
    /// Whether some of its host memory is still being pinned, and so has no address yet.
    pub(super) is_unpinned: bool,
    pub(super) cause: Cause,
    word: &'static str,
    pub(super) is_for_host_lease: bool,
}

impl Batch {
    /// The tier that the bytes come from, which is the device if they are in the caller's spans.
    pub(crate) fn source(&self) -> Option<Tier> {
        match &self.via {
            Some(Via::Spans(exchange)) => self.from.or(Some(exchange.tier())),
            _ => self.from,
        }
    }

    /// Whether it is an upload that nobody waits for, and that lasts much longer than a thread's waking.
    pub(crate) fn is_long_prefetch(&self) -> bool {
        matches!(self.cause, Cause::Prefetch(None))
            && self.arrival.is_some()
            && self.bytes >= BATCH_BYTES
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

    pub(crate) fn route(&self) -> Option<Route> {
        Route::between(self.from.as_ref(), &self.to)
    }

    /// Its source, if that is decoded on the way.
    pub(crate) fn coded_source(&self) -> Option<&BufferCopy> {
        self.from.as_ref().filter(|it| it.code.is_some() && self.to.code.is_none())
    }

    /// The bytes that cross its route.
    pub(super) fn stored_len(&self) -> usize {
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
    pub(super) cause: Cause,
    word: &'static str,
    pub(super) urgent: bool,
    /// Of the room that it takes on the host.
    pub(super) shape: Shape,
    /// Whether a load from disk may leave a copy on the host.
    pub(super) caches: bool,
    pub(super) via: Option<Via>,
}

impl Owner {
    pub(super) fn of(id: RequestId, command: &Command) -> Self {
        let word = match command.goal {
            Goal::Lease(..) => "lease",
            Goal::Load(Tier::Device) => "wake",
            Goal::Hold => "hold",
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
    pub(super) unpinned: Vec<Batch>,
    /// Of the uploads in flight, and how many there have been.
    pub(super) arrivals: BTreeMap<ArrivalId, Arrival>,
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
    pub(super) fn for_move(
        &mut self,
        it: Move,
        len: usize,
        owner: &Owner,
        mover: &dyn Mover,
    ) -> &mut Batch {
        let takes = |batch: &Batch| {
            (batch.from, batch.to, batch.cause) == (it.from(), it.to(), owner.cause)
                && batch.urgency.is_demand() == owner.urgent
                && batch.arrival.is_some() == it.is_promised()
                && batch.is_for_host_lease == owner.is_for_host_lease(it)
                && !batch.is_in_place
                && batch.bytes + len <= BATCH_BYTES
                && batch.items.len() < BATCH_ITEMS
        };
        // One request has at most three routes open.
        let open = self.open.len();
        let index = (open.saturating_sub(4)..open).rev().find(|&at| takes(&self.open[at]));
        let index = index.unwrap_or_else(|| self.add(it, owner, mover));
        &mut self.open[index]
    }

    /// A batch of its own, for copies that trade places.
    pub(super) fn in_place(&mut self, it: Move, owner: &Owner, mover: &dyn Mover) -> &mut Batch {
        let index = self.add(it, owner, mover);
        self.open[index].is_in_place = true;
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

        let arrival = (it.is_promised())
            .then(|| Arc::new(Upload { queued: OnceResult::new(), ended: OnceResult::new() }));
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
            is_in_place: false,
            vacated: Vec::new(),
            at_stake: 0,
            pages: Vec::new(),
            span: None,
            cause: owner.cause,
            word: owner.word,
            is_for_host_lease: owner.is_for_host_lease(it),
        });
        self.open.len() - 1
    }
}
