//! Which buffers give way, and in what order.
//!
//! First come buffers that are leaving anyway, then the policy's cold ones, then those in plans,
//! needed latest first, and last the policy's hot ones.

use std::ops::ControlFlow;

use super::{
    RequestId, Scheduler,
    area::{AreaId, Space},
    entry::Entry,
    windows::Windows,
};
use crate::{BufferId, space::stable::Tally};

/// How many buffers a search looks at for the sake of a copy that nobody has asked for.
const CACHE_LOOKS: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Search {
    pub(super) area: AreaId,
    pub(super) purpose: Purpose,
    /// Whether only copies that can go without a write are taken.
    pub(super) clean_only: bool,
    /// Lets this request take buffers that younger ones wait for, and, if true, its own.
    pub(super) robs: Option<(RequestId, bool)>,
}

/// What the room is for, which limits what it may cost.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// Somebody waits for it.
    Demand,
    /// A load ahead of time. It takes nothing hot, prefetched, or within a plan's look-ahead.
    Prefetch,
    /// This victim of the device could go to disk instead, so it takes nothing needed sooner.
    Demotion(BufferId),
    /// A host copy of a passing load. It takes only cold buffers.
    Cache,
}

/// A search in progress.
struct Search_<'a> {
    scheduler: &'a Scheduler,
    search: Search,
    needs: &'a [u64],
    served: usize,
    marks: Marks,
    victims: Vec<BufferId>,
}

/// The candidates so far, kept as the area's kind of space needs them.
enum Marks {
    Extents(Windows),
    Pages(Tally),
}

impl Scheduler {
    /// Starts evictions that make holes for as many of `needs` as it can, in order. Says whether
    /// the first of them gets one.
    pub(super) fn evict_for(&mut self, needs: &[u64], search: Search) -> bool {
        self.areas[search.area].journal.catch_up();
        let area = &self.areas[search.area];
        let marks = match area.space {
            Space::Extents(_) => Marks::Extents(Windows::default()),
            Space::Pages { .. } => Marks::Pages(Tally::new(area.largest_hole())),
        };
        let mut search_ =
            Search_ { scheduler: self, search, needs, served: 0, marks, victims: Vec::new() };
        let _ = search_.run();
        let Search_ { served, victims, .. } = search_;
        for victim in victims {
            self.evict(victim, search.area, search.purpose == Purpose::Demand);
        }
        served > 0
    }
}

impl Search_<'_> {
    fn run(&mut self) -> ControlFlow<()> {
        let (scheduler, purpose) = (self.scheduler, self.search.purpose);
        let area = &scheduler.areas[self.search.area];
        if purpose != Purpose::Cache {
            area.leaving.iter().for_each(|&id| self.mark(id, 0));
            self.take()?;
        }

        let mut ranked = area.journal.policy().victims().peekable();
        let cold = std::iter::from_fn(|| ranked.next_if(|&id| !area.journal.policy().is_hot(id)));
        if purpose == Purpose::Cache {
            return self.offer_idle_first(cold.take(CACHE_LOOKS));
        }
        let is_waiting = |id| scheduler.entries.get(id).is_some_and(|entry| entry.prefetched);
        self.offer_idle_first(cold.filter(|&id| purpose != Purpose::Prefetch || !is_waiting(id)))?;

        for order in scheduler.prefetcher.orders() {
            let from = match purpose {
                Purpose::Prefetch => order.window(scheduler.settings.look_ahead).end,
                Purpose::Demotion(id) => order.next_use(id).unwrap_or(0),
                Purpose::Demand | Purpose::Cache => 0,
            };
            // A stream that is still using one is waited for: taking a buffer that is needed
            // sooner would cost a load.
            order.latest_first(from).try_for_each(|id| self.offer(id))?;
        }
        match purpose {
            Purpose::Demand => self.offer_idle_first(ranked),
            Purpose::Demotion(id) if scheduler.entries[id].plans == 0 => {
                self.offer_idle_first(ranked)
            }
            _ => ControlFlow::Continue(()),
        }
    }

    /// Puts off the buffers that a stream may still be using, so a stalled stream stalls nobody else.
    fn offer_idle_first(&mut self, ids: impl Iterator<Item = BufferId>) -> ControlFlow<()> {
        let (mut draining, on_device) = (Vec::new(), self.search.area != AreaId::Host);
        for id in ids {
            match self.scheduler.entries.get(id) {
                Some(entry)
                    if on_device
                        && (entry.state.is_draining() || entry.state.moving().is_some()) =>
                {
                    draining.push(id)
                }
                _ => self.offer(id)?,
            }
        }
        draining.into_iter().try_for_each(|id| self.offer(id))
    }

    fn offer(&mut self, id: BufferId) -> ControlFlow<()> {
        match self.scheduler.entries.get(id) {
            Some(entry) if self.may_take(entry) => {
                self.mark(id, entry.len as u64);
                self.take()
            }
            _ => ControlFlow::Continue(()),
        }
    }

    fn may_take(&self, entry: &Entry) -> bool {
        let Search { area, clean_only, robs, .. } = self.search;
        let is_unwanted = entry.queue.first().is_none_or(|&owner| {
            robs.is_some_and(|(robber, own)| owner > robber || (own && owner == robber))
        });
        // A program that runs ahead of its stream has leased and dropped buffers that haven't
        // arrived yet. Passing them over would evict the very ones that are worth keeping.
        let is_spent = entry.state.is_arriving_in(area.tier()) && !entry.prefetched;
        let is_resting = entry.state.is_in(area.tier()) && entry.state.moving().is_none();
        (is_resting || is_spent)
            && entry.area(area.tier()) == Some(area)
            && !entry.state.is_borrowed()
            && entry.eviction.is_none()
            && !entry.is_held(area)
            && (entry.state.is_clean(area.tier()) || !(clean_only || entry.state.is_leased()))
            && is_unwanted
    }

    fn mark(&mut self, id: BufferId, cost: u64) {
        let (scheduler, area) = (self.scheduler, self.search.area);
        let entry = &scheduler.entries[id];
        let room = entry.rooms[area.tier() as usize].as_ref().filter(|extent| !extent.is_empty());
        match (&mut self.marks, &scheduler.areas[area].space, room, &entry.slot) {
            (Marks::Extents(windows), Space::Extents(ranges), Some(extent), _) => {
                windows.mark(id, extent.range(), ranges.reach(extent), cost);
            }
            (Marks::Pages(tally), _, _, Some(slot)) => tally.mark(id, slot, &scheduler.pages),
            _ => {}
        }
    }

    /// Breaks once every need has its window.
    fn take(&mut self) -> ControlFlow<()> {
        while let Some(&len) = self.needs.get(self.served) {
            let found = match &mut self.marks {
                Marks::Extents(windows) => windows.take(len, &mut self.victims),
                Marks::Pages(tally) => tally.take(len, &mut self.victims),
            };
            if !found {
                return ControlFlow::Continue(());
            }
            self.served += 1;
        }
        ControlFlow::Break(())
    }
}
