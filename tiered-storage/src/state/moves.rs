//! A move, as the state machine sees it.

use crate::tier::{Tier, Tiers};

/// A copy between tiers that is in flight.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
// Aligned, so that copies of it are single loads and stores.
#[repr(align(4))]
pub struct Move {
    pub(super) from: Option<Tier>,
    pub(super) to: Tier,
    /// Whether it is a move proper, which gives up what it leaves, or makes one more clean copy.
    pub(super) leaves: bool,
    pub(super) way: Way,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Way {
    Usual,
    /// A load from file to device that fills a host copy on its way.
    ThroughHost,
    /// All that is left of it is work on a stream, which a lease's stream can wait for.
    Promised,
}

impl Move {
    /// The tier that it reads, or `None` if it gives a buffer with no data its first bytes.
    pub fn from(&self) -> Option<Tier> {
        self.from
    }

    /// The tier that it fills.
    pub fn to(&self) -> Tier {
        self.to
    }

    /// Whether it could fill a host copy on its way.
    pub(crate) fn passes_host(&self) -> bool {
        (self.from, self.to, self.leaves) == (Some(Tier::File), Tier::Device, false)
    }

    pub(crate) fn through_host(self) -> Self {
        Self { way: Way::ThroughHost, ..self }
    }

    /// An upload that leases may count on from its start.
    pub(crate) fn promised(self) -> Self {
        if self.is_upload() { Self { way: Way::Promised, ..self } } else { self }
    }

    pub(crate) fn is_promised(&self) -> bool {
        self.way == Way::Promised
    }

    /// Whether it takes the host's copy to other host memory.
    pub(crate) fn is_within_host(&self) -> bool {
        (self.from, self.to) == (Some(Tier::Host), Tier::Host)
    }

    /// Whether it gives up its source.
    pub(crate) fn leaves(&self) -> bool {
        self.leaves
    }

    pub(super) fn is_upload(&self) -> bool {
        (self.from, self.to) == (Some(Tier::Host), Tier::Device)
    }

    pub(crate) fn targets(&self) -> Tiers {
        Tiers::only(self.to) | Tiers::only(Tier::Host).when(self.way == Way::ThroughHost)
    }

    /// Every tier that it touches.
    pub(crate) fn tiers(&self) -> Tiers {
        self.targets() | self.from.map_or(Tiers::NONE, Tiers::only)
    }
}
