//! A budget of memory, and those who wait for room in it.

use std::collections::{BTreeSet, VecDeque};

use pool_alloc::{Extent, Ranges};

use super::RequestId;
use crate::{BufferId, Error, Tier, policy::Policy};

/// Blocks start at multiples of this, which suits both kernels and direct I/O.
pub(crate) const ALIGNMENT: u64 = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum AreaId {
    Device,
    Host,
}

impl AreaId {
    pub(super) const ALL: [Self; 2] = [Self::Device, Self::Host];

    pub(super) fn tier(self) -> Tier {
        match self {
            Self::Device => Tier::Device,
            Self::Host => Tier::Host,
        }
    }

    /// The builder's method that sets the budget.
    pub(super) fn setting(self) -> &'static str {
        match self {
            Self::Device => "device_budget",
            Self::Host => "host_budget",
        }
    }
}

pub(crate) struct Area {
    pub(super) ranges: Ranges,
    pub(super) policy: Box<dyn Policy>,
    pub(super) peak: u64,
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

/// A wish for room.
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
    pub(crate) fn new(capacity: u64, policy: Box<dyn Policy>) -> Self {
        Self {
            ranges: Ranges::new(0..capacity),
            policy,
            peak: 0,
            line: VecDeque::new(),
            leaving: BTreeSet::new(),
            moves: 0,
            refusal: None,
            changed: false,
        }
    }

    pub(super) fn alloc(&mut self, len: usize) -> Option<Extent> {
        let extent = self.ranges.alloc(len as u64).ok()?;
        self.peak = self.peak.max(self.ranges.used());
        Some(extent)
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
