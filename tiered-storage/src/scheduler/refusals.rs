//! Requests that can't be served, and the errors that say why.

use std::{cmp::Reverse, collections::HashSet, time::Duration};

use device_backend::ByteSize;

use super::{Request, Scheduler, area::AreaId, entry::Entry};
use crate::{
    BufferId, Error, Result, Tier,
    space::{footprint, stable::PageId},
    state::{Access, Goal},
};

/// What a request's members need in each area: their bytes, and the room that those take.
#[derive(Default)]
pub(super) struct Totals {
    areas: [(u64, u64); AreaId::ALL.len()],
    pages: HashSet<PageId>,
    /// Whether surveys could lessen the host's.
    pub(super) may_shrink: bool,
}

impl Scheduler {
    #[inline(always)]
    pub(super) fn add_up(&self, totals: &mut Totals, id: BufferId, goal: Goal) {
        let tier = match goal {
            Goal::Lease(tier, _) | Goal::MoveTo(tier) | Goal::Fill(tier) | Goal::Load(tier) => tier,
            Goal::Hold => Tier::Host,
            _ => return,
        };
        let entry = &self.entries[id];
        if let Some(area) = entry.area(tier) {
            let (asked, room) = &mut totals.areas[area];
            if let (AreaId::Host, Goal::MoveTo(_) | Goal::Load(_) | Goal::Hold) = (area, goal) {
                let len = self.host_len(id) as u64;
                (*asked, *room) = (asked.saturating_add(len), room.saturating_add(footprint(len)));
                totals.may_shrink |= self.may_shrink(entry);
                return;
            }
            *asked = asked.saturating_add(entry.len as u64);
            if self.counts(id, area, &mut totals.pages) {
                *room = room.saturating_add(entry.footprint(area));
            }
        }
    }

    /// Refuses what no amount of waiting would make possible.
    pub(super) fn check(&self, request: &Request, totals: &Totals) -> Result<()> {
        if matches!(request.command.goal, Goal::Lease(_, Access::Write))
            && request.members.len() < request.command.buffers.len()
        {
            return Err(Error::Invalid("a buffer is named twice in one write lease".into()));
        }
        for area in AreaId::ALL {
            let ((asked, room), budget) = (totals.areas[area], self.spaces.budget(area));
            if room > budget {
                let what = match request.members[..] {
                    [id] => self.entries[id].describe(id),
                    _ => format!("a set of {} buffers", request.members.len()),
                };
                let asked = if asked > budget { asked } else { room };
                return Err(Error::TooLarge {
                    what,
                    tier: area.tier(),
                    asked,
                    budget,
                    setting: area.setting(),
                });
            }
        }
        Ok(())
    }

    /// [`check`](Self::check), with what surveys have found since.
    pub(super) fn check_again(&self, request: &Request) -> Result<()> {
        let mut totals = Totals::default();
        request.members.iter().for_each(|&id| self.add_up(&mut totals, id, request.command.goal));
        self.check(request, &totals)
    }

    /// The longest range of the device budget in which no buffer is leased or pinned.
    pub(crate) fn longest_unheld(&self) -> u64 {
        let budget = self.spaces.device.budget();
        let held = self.entries.iter().map(|(_, it)| it).filter(|it| it.is_held(AreaId::Device));
        let range = |it: &Entry| {
            let start = it.rooms[Tier::Device as usize].first()?.offset();
            Some((start.min(budget), start + footprint(it.len as u64)))
        };
        let mut ranges: Vec<_> = held.filter_map(range).chain([(0, 0), (budget, budget)]).collect();
        ranges.sort_unstable();
        ranges.windows(2).map(|it| it[1].0.saturating_sub(it[0].1)).max().unwrap_or(0)
    }

    pub(super) fn no_room(&self, area: AreaId, asked: u64, waited: Duration) -> Error {
        const NAMED: usize = 4;
        let mut held: Vec<_> = self.entries.iter().filter(|(_, it)| it.is_held(area)).collect();
        let len = |entry: &Entry| entry.len_in(area.tier()) as u64;
        held.sort_by_key(|(_, entry)| Reverse(len(entry)));
        let mut holders: Vec<_> = (held.iter().take(NAMED))
            .map(|(id, entry)| format!("{} of {}", entry.describe(*id), ByteSize(len(entry))))
            .collect();
        if held.len() > NAMED {
            holders.push(format!("and {} more", held.len() - NAMED));
        }
        Error::NoRoom {
            tier: area.tier(),
            asked,
            budget: self.spaces.budget(area),
            held: held.iter().map(|(_, entry)| len(entry)).sum(),
            holders: holders.join(", "),
            waited,
            setting: area.setting(),
        }
    }
}
