//! The three budgets of memory, and those who wait for room in each.

use std::collections::{BTreeSet, VecDeque};

use super::RequestId;
use crate::{
    BufferId, Error, Tier,
    policy::{Journal, Policy},
    space::{
        slabs::{Shape, Slabs},
        stable::Pages,
    },
};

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

/// How each budget is divided.
pub(crate) struct Spaces {
    pub(crate) device: Slabs,
    pub(crate) stable: Pages,
    pub(crate) host: Slabs,
}

impl Spaces {
    /// `None` for stable buffers, whose pages are mapped one by one.
    #[inline(always)]
    pub(super) fn slabs(&self, area: AreaId) -> Option<&Slabs> {
        match area {
            AreaId::Device => Some(&self.device),
            AreaId::Stable => None,
            AreaId::Host => Some(&self.host),
        }
    }

    #[inline(always)]
    pub(super) fn slabs_mut(&mut self, area: AreaId) -> Option<&mut Slabs> {
        match area {
            AreaId::Device => Some(&mut self.device),
            AreaId::Stable => None,
            AreaId::Host => Some(&mut self.host),
        }
    }

    pub(super) fn budget(&self, area: AreaId) -> u64 {
        self.slabs(area).map_or(self.stable.budget(), Slabs::budget)
    }

    pub(super) fn used(&self, area: AreaId) -> u64 {
        self.slabs(area).map_or(self.stable.used(), Slabs::in_rooms)
    }

    /// How far plans load ahead on the device and on the host, if that is what was `asked` for.
    pub(super) fn look_ahead(&self, asked: Option<u64>) -> [u64; 2] {
        [self.device.budget() + self.stable.budget(), self.host.budget()]
            .map(|budget| asked.unwrap_or((budget / 4).min(128 << 20)).min(budget / 2))
    }

    /// The longest buffer of that shape that would get room now.
    pub(super) fn longest(&self, area: AreaId, shape: Shape) -> u64 {
        self.slabs(area).map_or(self.stable.budget() - self.stable.used(), |it| it.longest(shape))
    }
}

/// What goes on in one budget.
pub(super) struct Area {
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

/// Room that is waited for.
#[derive(Clone, Copy)]
pub(super) struct Need {
    pub(super) waiter: Waiter,
    /// `None` asks for one hole that holds all of a request's buffers.
    pub(super) buffer: Option<BufferId>,
    pub(super) len: u64,
    pub(super) shape: Shape,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Waiter {
    Request(RequestId),
    /// This buffer, on its way out of the device.
    Eviction(BufferId),
}

impl Area {
    pub(super) fn new(policy: Box<dyn Policy>) -> Self {
        Self {
            journal: Journal::new(policy),
            line: VecDeque::new(),
            leaving: BTreeSet::new(),
            moves: 0,
            refusal: None,
            changed: false,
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
