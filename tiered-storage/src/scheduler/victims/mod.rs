//! Which buffers are evicted, and in what order.
//!
//! First come buffers that are leaving anyway, then the policy's cold ones, then those of plans that
//! rest, then those in other plans, needed latest first, and last the policy's hot ones. Choosing
//! changes nothing.

mod tally;
mod windows;

use std::{
    collections::HashSet,
    ops::{ControlFlow, Range},
};

use pool_alloc::Extent;

use self::{tally::Tally, windows::Windows};
use super::{
    RequestId,
    area::{Area, AreaId, Spaces},
    entry::{Entries, Entry},
    plans::{Class, Plans, Reach},
};
use crate::{
    BufferId,
    space::slabs::{Shape, Slabs},
};

/// How many buffers a search looks at for the sake of a copy that nobody has asked for.
const CACHE_LOOKS: usize = 64;
/// Candidates that lie scattered make no hole until nearly all are marked. So after this many, each
/// takes its neighbours with it.
const MOST_SCATTERED: usize = 16;
/// How many candidates may fail at that, before a demand takes any neighbours and others give up.
const MOST_TRIES: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct Search {
    pub(super) area: AreaId,
    pub(super) purpose: Purpose,
    pub(super) shape: Shape,
    /// Whether only copies that can go without a write are taken.
    pub(super) clean_only: bool,
    /// Lets this request take buffers that younger ones wait for, and, if true, its own.
    pub(super) preempts: Option<(RequestId, bool)>,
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
    /// A host copy of a passing load. It takes only buffers that are cold, or whose plan rests.
    Cache,
}

/// What a search looks at.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub(super) entries: &'a Entries,
    pub(super) area: &'a Area,
    pub(super) spaces: &'a Spaces,
    pub(super) plans: &'a Plans,
}

#[derive(Default)]
pub(super) struct Choice {
    /// How many of the needs get room, from the first on.
    pub(super) served: usize,
    pub(super) victims: Vec<BufferId>,
    /// The offsets that are being cleared, for needs in one piece.
    pub(super) windows: Vec<Range<u64>>,
    /// Candidates that were passed over for a lease.
    pub(super) leased: Vec<BufferId>,
}

/// A search in progress.
struct Selection<'a> {
    view: View<'a>,
    search: Search,
    needs: &'a [u64],
    marks: Marks<'a>,
    marked: HashSet<BufferId>,
    /// How many candidates have been marked since the last need was served.
    scattered: usize,
    choice: Choice,
}

/// The candidates so far, kept as the kind of room needs them.
enum Marks<'a> {
    Windows(Windows, &'a Slabs),
    /// Pages, or bytes anywhere.
    Tally(Tally),
}

/// Chooses victims that make room for as many of `needs` as it can, in order.
pub(super) fn choose(view: View<'_>, needs: &[u64], search: Search) -> Choice {
    let marks = match view.spaces.slabs(search.area) {
        Some(slabs) if search.shape == Shape::OnePiece => {
            Marks::Windows(Windows::new(slabs.headroom()), slabs)
        }
        _ => Marks::Tally(Tally::new(view.spaces.longest(search.area, Shape::Any))),
    };
    let (marked, choice) = Default::default();
    let mut selection = Selection { view, search, needs, marks, marked, scattered: 0, choice };
    let _ = selection.run();
    selection.choice
}

impl Selection<'_> {
    fn run(&mut self) -> ControlFlow<()> {
        let (View { entries, area, plans, .. }, Search { purpose, .. }) = (self.view, self.search);
        if purpose != Purpose::Cache {
            area.leaving.iter().for_each(|&id| self.mark(id, 0));
            self.take()?;
        }

        let mut ranked = area.journal.policy().victims().peekable();
        let cold = std::iter::from_fn(|| ranked.next_if(|&id| !area.journal.policy().is_hot(id)));
        if purpose == Purpose::Cache {
            let resting = plans.resting_victims(self.search.area);
            return self.offer_idle_first(cold.chain(resting).take(CACHE_LOOKS));
        }
        let tier = self.search.area.tier();
        let is_waiting = |id| entries.get(id).is_some_and(|entry| entry.prefetched.has(tier));
        self.offer_idle_first(cold.filter(|&id| purpose != Purpose::Prefetch || !is_waiting(id)))?;

        plans.resting_victims(self.search.area).try_for_each(|id| self.offer(id))?;
        if matches!(purpose, Purpose::Demotion(id) if plans.rests(id)) {
            return ControlFlow::Continue(());
        }

        // A stream that is still using one is waited for: taking a buffer that is needed sooner
        // would cost a load.
        let (spare, area) = (self.spare_reach(), self.search.area);
        let planned = [(Class::Streamed, spare), (Class::Other, spare)];
        let soon = [(Class::Streamed, Reach::All), (Class::Other, Reach::All)];
        let soon = soon.into_iter().filter(|_| purpose == Purpose::Demand);
        for (class, reach) in planned.into_iter().chain(soon) {
            plans.victims(area, class, reach).try_for_each(|id| self.offer(id))?;
        }
        if self.may_take_hot() { self.offer_idle_first(ranked) } else { ControlFlow::Continue(()) }
    }

    /// The part of each plan that costs least.
    fn spare_reach(&self) -> Reach {
        match self.search.purpose {
            Purpose::Demotion(id) => Reach::After(id),
            _ => Reach::BeyondLookAhead,
        }
    }

    fn may_take_hot(&self) -> bool {
        match self.search.purpose {
            Purpose::Demand => true,
            Purpose::Demotion(id) => !self.view.entries[id].is_planned,
            Purpose::Prefetch | Purpose::Cache => false,
        }
    }

    /// Puts off the buffers that a stream may still be using, so a stalled stream stalls nobody else.
    fn offer_idle_first(&mut self, ids: impl Iterator<Item = BufferId>) -> ControlFlow<()> {
        let (mut draining, on_device) = (Vec::new(), self.search.area != AreaId::Host);
        for id in ids {
            match self.view.entries.get(id) {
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
        let Some(entry) = self.view.entries.get(id) else { return ControlFlow::Continue(()) };
        if entry.state.is_leased_in(self.search.area.tier()) {
            self.choice.leased.push(id);
        } else if self.may_take(entry) && !self.marked.contains(&id) {
            self.mark(id, entry.len_in(self.search.area.tier()) as u64);
            self.scattered += 1;
            if self.scattered > MOST_SCATTERED {
                self.mark_neighbours(entry)?;
            }
            return self.take();
        }
        ControlFlow::Continue(())
    }

    fn may_take(&self, entry: &Entry) -> bool {
        let Search { area, clean_only, preempts, .. } = self.search;
        let is_unwanted = entry.queue.first().is_none_or(|&owner| {
            preempts.is_some_and(|(older, own)| owner > older || (own && owner == older))
        });
        entry.can_give_way(area)
            && (!clean_only || entry.state.is_clean(area.tier()))
            && is_unwanted
    }

    /// Marks outwards from a candidate, until the next need has a window or neither side can go on.
    fn mark_neighbours(&mut self, entry: &Entry) -> ControlFlow<()> {
        let (View { entries, area, plans, .. }, tier) = (self.view, self.search.area.tier());
        let (&Marks::Windows(_, slabs), Some(first)) =
            (&self.marks, entry.rooms[tier as usize].first())
        else {
            return ControlFlow::Continue(());
        };
        let takes_any = self.scattered > MOST_SCATTERED + MOST_TRIES;
        if takes_any && self.search.purpose != Purpose::Demand {
            return ControlFlow::Break(());
        }
        let need = self.needs[self.choice.served];
        for side in [1, 0] {
            let mut extent: &Extent = first;
            while let Marks::Windows(windows, _) = &self.marks
                && !windows.has(need)
                && let Some((id, next)) =
                    slabs.neighbour(extent, side, |id| &entries[id].rooms[tier as usize])
            {
                let is_spare = || match entries[id].is_planned {
                    true => {
                        self.search.purpose != Purpose::Cache
                            && plans.reaches(id, self.spare_reach())
                    }
                    false => !entries[id].prefetched.has(tier) && !area.journal.policy().is_hot(id),
                };
                if !windows.is_marked(next.range()) {
                    if self.marked.contains(&id)
                        || !self.may_take(&entries[id])
                        || !(takes_any || is_spare())
                    {
                        break;
                    }
                    self.mark(id, entries[id].len_in(tier) as u64);
                }
                extent = next;
            }
        }
        ControlFlow::Continue(())
    }

    fn mark(&mut self, id: BufferId, cost: u64) {
        let (entry, area) = (&self.view.entries[id], self.search.area);
        let room = &entry.rooms[area.tier() as usize];
        self.marked.insert(id);
        match (&mut self.marks, &entry.slot) {
            (Marks::Windows(windows, slabs), _) => {
                for extent in room.iter() {
                    let slab = slabs.releasable_around(extent.offset());
                    if let Some(reach) = slabs.open_reach(extent) {
                        windows.mark(id, extent.range(), reach, slab, cost);
                    }
                }
            }
            (Marks::Tally(tally), Some(slot)) if area == AreaId::Stable => {
                tally.mark_in_page(id, slot, &self.view.spaces.stable);
            }
            (Marks::Tally(tally), _) => tally.mark(vec![id], room.iter().map(Extent::len).sum()),
        }
    }

    /// Breaks once every need has its room.
    fn take(&mut self) -> ControlFlow<()> {
        let Choice { served, victims, windows: cleared, .. } = &mut self.choice;
        while let Some(&len) = self.needs.get(*served) {
            let found = match &mut self.marks {
                Marks::Windows(windows, _) => windows.take(len, victims, cleared),
                Marks::Tally(tally) => tally.take(len, victims),
            };
            if !found {
                return ControlFlow::Continue(());
            }
            (*served, self.scattered) = (*served + 1, 0);
        }
        ControlFlow::Break(())
    }
}
