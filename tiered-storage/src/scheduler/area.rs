//! A budget of memory, and those who wait for room in it.

use std::collections::{BTreeSet, VecDeque};

use pool_alloc::Ranges;

use super::RequestId;
use crate::{
    BufferId, Error, Tier,
    policy::{Journal, Policy},
};

/// Blocks start at multiples of this, which suits both kernels and direct I/O.
pub(crate) const ALIGNMENT: u64 = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum AreaId {
    Device,
    /// The device memory behind stable addresses.
    Stable,
    Host,
}

impl AreaId {
    pub(super) const ALL: [Self; 3] = [Self::Device, Self::Stable, Self::Host];

    pub(super) fn tier(self) -> Tier {
        match self {
            Self::Device | Self::Stable => Tier::Device,
            Self::Host => Tier::Host,
        }
    }

    /// The builder's method that sets the budget.
    pub(super) fn setting(self) -> &'static str {
        match self {
            Self::Device => "device_budget",
            Self::Stable => "stable_budget",
            Self::Host => "host_budget",
        }
    }
}

/// How a budget is divided.
pub(super) enum Space {
    /// One block of memory, in which each buffer needs a hole.
    Extents(Box<Ranges>),
    /// Pages that are mapped one by one, so that only their sum matters.
    Pages { used: u64, capacity: u64 },
}

pub(crate) struct Area {
    pub(super) space: Space,
    pub(super) journal: Journal,
    /// Room is given strictly in this order, so that large buffers don't starve.
    pub(super) line: VecDeque<Need>,
    /// Victims whose memory hasn't been released yet.
    pub(super) leaving: BTreeSet<BufferId>,
    /// Moves in flight that touch this area. Each may free room, or a victim, when it ends.
    pub(super) moves: usize,
    /// Why a write-back for this waiter failed. It gets clean victims only, and then this error.
    pub(super) refusal: Option<(Waiter, Error)>,
    /// Whether the line may be able to move on.
    pub(super) changed: bool,
}

/// An ask for room.
#[derive(Clone, Copy)]
pub(super) struct Need {
    pub(super) waiter: Waiter,
    /// `None` asks for one hole that holds all of a request's buffers.
    pub(super) buffer: Option<BufferId>,
    pub(super) len: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Waiter {
    Request(RequestId),
    /// This buffer, on its way out of the device.
    Eviction(BufferId),
}

impl Area {
    /// `capacity` is a multiple of [`ALIGNMENT`].
    pub(crate) fn of_extents(capacity: u64, policy: Box<dyn Policy>) -> Self {
        Self::new(Space::Extents(Box::new(Ranges::new(0..capacity))), policy)
    }

    pub(crate) fn of_pages(capacity: u64, policy: Box<dyn Policy>) -> Self {
        Self::new(Space::Pages { used: 0, capacity }, policy)
    }

    fn new(space: Space, policy: Box<dyn Policy>) -> Self {
        Self {
            space,
            journal: Journal::new(policy),
            line: VecDeque::new(),
            leaving: BTreeSet::new(),
            moves: 0,
            refusal: None,
            changed: false,
        }
    }

    pub(super) fn capacity(&self) -> u64 {
        match &self.space {
            Space::Extents(ranges) => ranges.capacity(),
            Space::Pages { capacity, .. } => *capacity,
        }
    }

    pub(super) fn used(&self) -> u64 {
        match &self.space {
            Space::Extents(ranges) => ranges.used(),
            Space::Pages { used, .. } => *used,
        }
    }

    pub(super) fn largest_hole(&self) -> u64 {
        match &self.space {
            Space::Extents(ranges) => ranges.largest_hole(),
            Space::Pages { used, capacity } => capacity - used,
        }
    }

    /// Whether something in flight will change the picture by itself.
    pub(super) fn is_settling(&self) -> bool {
        self.moves > 0 || !self.leaving.is_empty()
    }

    /// Takes a waiter's `count` needs out of the line, looking no further than the last of them.
    pub(super) fn withdraw(&mut self, waiter: Waiter, mut count: usize) {
        let mut kept = Vec::new();
        while count > 0
            && let Some(need) = self.line.pop_front()
        {
            if need.waiter == waiter { count -= 1 } else { kept.push(need) }
        }
        kept.into_iter().rev().for_each(|need| self.line.push_front(need));
        self.refusal.take_if(|(refused, _)| *refused == waiter);
        self.changed = true;
    }
}

impl<T> std::ops::Index<AreaId> for [T; AreaId::ALL.len()] {
    type Output = T;

    fn index(&self, id: AreaId) -> &T {
        &self[id as usize]
    }
}

impl<T> std::ops::IndexMut<AreaId> for [T; AreaId::ALL.len()] {
    fn index_mut(&mut self, id: AreaId) -> &mut T {
        &mut self[id as usize]
    }
}

/// The room that `len` bytes take.
pub(crate) fn footprint(len: u64) -> u64 {
    len.checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX)
}
