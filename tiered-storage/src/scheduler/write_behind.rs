//! Sending a buffer that was written out of the device before its room is asked for.
//!
//! Otherwise each load of an order with writes in it would first wait for a write-back, and the two
//! directions of the link would take turns.

use std::mem;

use super::{Scheduler, area::AreaId, entry::Haste, plans::Reach};
use crate::{BufferId, space::slabs::Shape};

/// One eviction on demand shows that room is short, for so many budgets' worth of write-backs. An
/// order that fits after all then comes to rest.
const BUDGETS_FOR_AN_EVICTION: u64 = 4;

/// What becomes of a buffer once the device has passed a write to it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum AfterWrite {
    #[default]
    Stays,
    /// It was loaded or made for this write, in a pass.
    LeavesIfShort,
    Leaves,
}

impl Scheduler {
    /// The buffer won't be needed for long after its next write.
    pub(crate) fn leave_once_written(&mut self, id: BufferId) {
        self.entries[id].after_write = AfterWrite::Leaves;
    }

    /// A buffer that has stayed on the device since its last use goes on staying.
    #[inline]
    pub(super) fn note_stay(&mut self, id: BufferId, has_stayed: bool) {
        let entry = &mut self.entries[id];
        if entry.after_write != AfterWrite::Leaves {
            let streams = !has_stayed && (entry.is_planned || self.plans.is_learning());
            entry.after_write = if streams { AfterWrite::LeavesIfShort } else { AfterWrite::Stays };
        }
    }

    pub(super) fn note_device_is_short(&mut self) {
        let budget = self.spaces.budget(AreaId::Device);
        self.write_behind_credit = budget.saturating_mul(BUDGETS_FOR_AN_EVICTION);
    }

    /// The device has passed a write to the buffer.
    pub(super) fn write_behind(&mut self, id: BufferId) {
        let (area, entry) = (AreaId::Device, &mut self.entries[id]);
        let (after, len) = (mem::take(&mut entry.after_write), entry.footprint(area));
        let is_idle = entry.queue.is_empty() && !entry.state.is_draining() && entry.references > 0;
        if after == AfterWrite::Stays
            || !(is_idle && entry.can_give_way(area))
            || !(self.settings.can_spill || len <= self.spaces.longest(AreaId::Host, Shape::Any))
        {
            return;
        }
        if after == AfterWrite::LeavesIfShort {
            let wanted = self.plans.look_ahead[0].saturating_add(len);
            if self.write_behind_credit == 0
                || self.spaces.longest(area, Shape::OnePiece) >= wanted
                || !self.plans.reaches(id, Reach::BeyondLookAhead)
            {
                return;
            }
            self.write_behind_credit = self.write_behind_credit.saturating_sub(len);
        }
        self.start_eviction(id, area, Haste::Optional);
    }
}
