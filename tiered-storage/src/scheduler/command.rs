//! What a caller hands to the scheduler.

use std::sync::Arc;

use device_backend::Stream;

use super::{Grant, area::AreaId};
use crate::{
    BufferId, Result, Tier, runtime::Runtime, space::slabs::Shape, state::Goal,
    transfer::exchange::Exchange,
};

/// What a caller asks for.
pub(crate) struct Command {
    pub(crate) goal: Goal,
    pub(crate) buffers: Vec<BufferId>,
    pub(crate) via: Option<Via>,
    pub(crate) reply: Box<dyn Reply>,
}

impl Command {
    /// Whether the caller's own work waits for it, so that it overtakes background moves.
    pub(super) fn is_urgent(&self) -> bool {
        matches!(self.goal, Goal::Lease(..) | Goal::Hold)
            || self.is_wake()
            || matches!(self.via, Some(Via::Spans(_)))
    }

    pub(super) fn is_wake(&self) -> bool {
        self.goal == Goal::Load(Tier::Device)
    }

    /// A lease gives one address, so only the host's other copies may lie in pieces.
    pub(super) fn shape_in(&self, area: AreaId) -> Shape {
        let is_leased = matches!(self.goal, Goal::Lease(Tier::Host, _));
        if area == AreaId::Device || is_leased { Shape::OnePiece } else { Shape::Any }
    }
}

/// What of the caller's takes part in a request's moves. Dropping it may run the caller's code.
#[derive(Clone)]
pub(crate) enum Via {
    /// The moves are ordered on this stream, in place of the store's own.
    Stream(Stream),
    /// The bytes come from these spans, or go to them.
    Spans(Arc<Exchange>),
    /// New device memory is left as it is, so that no stream takes part.
    Nothing,
}

/// Where a request's outcome goes.
pub(crate) trait Reply: Send {
    /// Called without the lock. A grant of leases must be turned into something that drops them.
    fn send(self: Box<Self>, runtime: &Arc<Runtime>, outcome: Result<Grant>);

    /// Whether nobody will see the outcome.
    fn is_detached(&self) -> bool;
}
