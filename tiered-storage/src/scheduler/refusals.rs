//! Requests that can't be served, and the errors that say why.

use std::{cmp::Reverse, collections::HashSet, time::Duration};

use device_backend::ByteSize;

use super::{Request, Scheduler, area::AreaId};
use crate::{
    Error, Result, Tier,
    state::{Access, Goal},
};

impl Scheduler {
    /// Refuses what no amount of waiting would make possible.
    pub(super) fn check(&self, request: &Request) -> Result<()> {
        let tier = match request.wish.goal {
            Goal::Lease(_, Access::Write) if request.members.len() < request.wish.buffers.len() => {
                return Err(Error::Invalid("a buffer is named twice in one write lease".into()));
            }
            Goal::Lease(tier, _) | Goal::MoveTo(tier) | Goal::Fill(tier) => tier,
            Goal::Load => Tier::Device,
            Goal::Evict { .. } | Goal::Discard | Goal::Borrow | Goal::Idle => return Ok(()),
        };
        let (mut totals, mut pages) = ([(0u64, 0u64); AreaId::ALL.len()], HashSet::new());
        for &id in &request.members {
            let entry = &self.entries[id];
            if let Some(area) = entry.area(tier) {
                let (asked, room) = &mut totals[area];
                *asked = asked.saturating_add(entry.len as u64);
                if self.counts(id, area, &mut pages) {
                    *room = room.saturating_add(entry.footprint(area));
                }
            }
        }
        for area in AreaId::ALL {
            let ((asked, room), budget) = (totals[area], self.areas[area].capacity());
            if room > budget {
                let what = match request.members[..] {
                    [id] => self.entries[id].describe(id),
                    _ => format!("a set of {} buffers", request.members.len()),
                };
                let asked = if asked > budget { asked } else { room };
                return Err(Error::TooLarge { what, tier, asked, budget, setting: area.setting() });
            }
        }
        Ok(())
    }

    pub(super) fn no_room(&self, area: AreaId, asked: u64, waited: Duration) -> Error {
        const NAMED: usize = 4;
        let mut held: Vec<_> = self.entries.iter().filter(|(_, it)| it.is_held(area)).collect();
        held.sort_by_key(|(_, entry)| Reverse(entry.len));
        let mut holders: Vec<_> = (held.iter().take(NAMED))
            .map(|(id, entry)| format!("{} of {}", entry.describe(*id), ByteSize(entry.len as u64)))
            .collect();
        if held.len() > NAMED {
            holders.push(format!("and {} more", held.len() - NAMED));
        }
        Error::NoRoom {
            tier: area.tier(),
            asked,
            budget: self.areas[area].capacity(),
            held: held.iter().map(|(_, entry)| entry.len as u64).sum(),
            holders: holders.join(", "),
            waited,
            setting: area.setting(),
        }
    }
}
