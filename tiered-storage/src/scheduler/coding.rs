//! Which copies are coded, and the surveys that find out what the code would save.
//!
//! A move that may encode waits for a survey of its source. So its room has the exact length, and
//! bytes that don't shrink take the same way as if there were no code.

use std::sync::Arc;

use device_backend::codec::{BLOCK, Recipe};

use super::{Effect, Scheduler, area::AreaId, batches::Owner, entry::Entry};
use crate::{
    BufferId, Coding, Move, Tier,
    copy::BufferCopy,
    space::footprint,
    state::{Access, Event, Goal},
    tier::Tiers,
};

/// A shorter buffer crosses the link in less time than a kernel's launch takes.
const LEAST_AUTO: usize = 512 << 10;
/// One more than the uploads of a program that takes turns between the host and the device.
const UPLOADS_TO_FORGET: u8 = 2;
/// Surveys end together, so this bounds how long the first waits for the others.
const SURVEY_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(super) enum Finding {
    #[default]
    Unknown,
    /// The code wouldn't pay.
    Plain,
    Shrinks(Arc<Recipe>),
}

impl Finding {
    #[inline(always)]
    pub(super) fn recipe(&self) -> Option<&Arc<Recipe>> {
        match self {
            Self::Shrinks(recipe) => Some(recipe),
            Self::Unknown | Self::Plain => None,
        }
    }
}

/// Plain copies in one tier, which stay until [`Scheduler::survey_ended`].
pub(crate) struct Survey {
    pub(crate) tier: Tier,
    pub(crate) items: Vec<(BufferId, BufferCopy)>,
    bytes: usize,
}

impl Scheduler {
    /// Whether new copies of the buffer should be coded, if that pays.
    #[inline(always)]
    pub(super) fn wants_code(&self, entry: &Entry) -> bool {
        match self.settings.coding {
            Coding::Auto => entry.len >= LEAST_AUTO && entry.host_uses == 0,
            Coding::Always => entry.len >= BLOCK,
            Coding::Never => false,
        }
    }

    /// Whether the plain copy in `from` should be encoded on its way to `to`, if that pays.
    #[inline(always)]
    pub(super) fn may_encode(&self, entry: &Entry, from: Tier, to: Tier) -> bool {
        let is_always = self.settings.coding == Coding::Always;
        to != Tier::Device
            && self.wants_code(entry)
            && match from {
                Tier::Device => {
                    let is_aligned = |it: &BufferCopy| it.extents[0].start.is_multiple_of(16);
                    let lent = entry.lent.as_ref().filter(|it| it.tier == from);
                    lent.is_none_or(|it| is_aligned(&it.copy))
                        && (is_always || to == Tier::Host || !self.is_direct())
                }
                Tier::Host => is_always || self.settings.is_cpu_quick,
                Tier::File => false,
            }
    }

    /// Whether the copy that a move makes is coded.
    #[inline(always)]
    pub(super) fn codes(&self, entry: &Entry, it: Move, owner: &Owner) -> bool {
        let Some(from) = it.from().filter(|_| it.to() != Tier::Device) else { return false };
        !owner.is_for_host_lease(it)
            && (entry.coded.has(from)
                || (from != it.to()
                    && self.may_encode(entry, from, it.to())
                    && entry.finding.recipe().is_some()))
    }

    /// The room that a move needs in `area`.
    pub(super) fn room_for(&self, id: BufferId, area: AreaId, it: Move, owner: &Owner) -> u64 {
        let entry = &self.entries[id];
        match area {
            AreaId::Host => footprint(entry.stored_len(self.codes(entry, it, owner)) as u64),
            _ => entry.footprint(area),
        }
    }

    /// The length of the copy that the buffer has on the host, or would get there without a lease.
    /// A survey may still shorten it.
    pub(crate) fn host_len(&self, id: BufferId) -> usize {
        let entry = &self.entries[id];
        match entry.state.tier() {
            _ if entry.state.holds(Tier::Host) => entry.len_in(Tier::Host),
            Some(Tier::Device) => {
                entry.stored_len(self.may_encode(entry, Tier::Device, Tier::Host))
            }
            _ => entry.len_in(Tier::File),
        }
    }

    /// Whether a survey could shorten [`host_len`](Self::host_len).
    pub(super) fn may_shrink(&self, entry: &Entry) -> bool {
        matches!(entry.finding, Finding::Unknown)
            && !entry.state.is_in(Tier::Host)
            && entry.state.is_in(Tier::Device)
            && self.may_encode(entry, Tier::Device, Tier::Host)
    }

    pub(super) fn can_shrink_now(&self, id: BufferId) -> bool {
        self.may_shrink(&self.entries[id]) && self.entries[id].state.can_code(Tier::Device)
    }

    /// Starts the survey that a move must wait for, and says whether there is one.
    #[inline(always)]
    pub(super) fn survey_first(&mut self, id: BufferId, it: Move, owner: &Owner) -> bool {
        let entry = &self.entries[id];
        let needs_one = |&from: &Tier| {
            from != it.to()
                && self.may_encode(entry, from, it.to())
                && matches!(entry.finding, Finding::Unknown)
                && !owner.is_for_host_lease(it)
                // Its caller expects the copy to be on that stream when the call returns.
                && (self.settings.coding == Coding::Always || !owner.is_on_callers_stream())
        };
        let from = it.from().filter(needs_one);
        from.map(|from| self.survey(id, from)).is_some()
    }

    /// The state must allow it.
    pub(super) fn survey(&mut self, id: BufferId, tier: Tier) {
        self.start_coding(id, tier);
        let copy = self.copy_in(id, tier).expect("a valid copy has its memory");
        let (bytes, item) = (copy.stored_len, (id, copy));
        match self.effects.last_mut() {
            Some(Effect::Survey(open))
                if open.tier == tier && open.bytes + bytes <= SURVEY_BYTES =>
            {
                open.items.push(item);
                open.bytes += bytes;
            }
            _ => self.effects.push(Effect::Survey(Survey { tier, items: vec![item], bytes })),
        }
    }

    /// With no recipe the survey has failed, and the buffer moves plain.
    pub(crate) fn survey_ended(&mut self, id: BufferId, recipe: Option<Recipe>) {
        let pays = |recipe: &Recipe| {
            let (plain, stored) = (recipe.layout().plain_len(), recipe.layout().stored_len());
            match self.settings.coding {
                Coding::Always => footprint(stored as u64) < footprint(plain as u64),
                _ => stored <= plain - plain / 10,
            }
        };
        let shrinks = |recipe| Finding::Shrinks(Arc::new(recipe));
        self.entries[id].finding = recipe.filter(pays).map_or(Finding::Plain, shrinks);
        self.end_coding(id);
        self.continue_recoding(id);
    }

    pub(super) fn start_coding(&mut self, id: BufferId, tier: Tier) {
        self.step(id, Event::CodingStarted(tier));
        // Like a move, it changes what there is to evict when it ends.
        self.entries[id].area(tier).into_iter().for_each(|area| self.areas[area].moves += 1);
    }

    pub(super) fn end_coding(&mut self, id: BufferId) {
        let entry = &self.entries[id];
        if let Some(area) = entry.state.coding().and_then(|tier| entry.area(tier)) {
            self.areas[area].moves -= 1;
            self.areas[area].changed = true;
        }
        self.step(id, Event::CodingEnded);
        self.changed.push(id);
    }

    /// Notes the form of the buffer's copy in `tier`.
    #[inline(always)]
    pub(super) fn set_coded(&mut self, id: BufferId, tier: Tier, is_coded: bool) {
        let entry = &mut self.entries[id];
        if entry.coded.has(tier) == is_coded {
            return;
        }
        let room = |len: usize| if tier == Tier::File { len as u64 } else { footprint(len as u64) };
        let saved = room(entry.len) - room(entry.stored_len(true));
        let total = &mut self.stats.tiers[tier as usize].saved;
        (entry.coded, *total) = match is_coded {
            true => (entry.coded | Tiers::only(tier), *total + saved),
            false => (entry.coded - Tiers::only(tier), *total - saved),
        };
    }

    /// The bytes may change, so a later move surveys them anew. A coded copy keeps its recipe.
    pub(super) fn forget_finding(&mut self, id: BufferId) {
        let entry = &mut self.entries[id];
        if entry.coded.is_empty() && entry.next_room.is_none() {
            entry.finding = Finding::Unknown;
        }
    }

    /// A lease is being granted.
    #[inline(always)]
    pub(super) fn note_lease(&mut self, id: BufferId, tier: Tier, access: Access) {
        let entry = &mut self.entries[id];
        // Whoever fills a new buffer on the host may never need it there again.
        if tier == Tier::Host
            && (std::mem::replace(&mut entry.was_leased_on_host, true) || access == Access::Read)
        {
            entry.host_uses = UPLOADS_TO_FORGET;
        }
        // A lease for reading hands out an address too, and with no other copy a write would last.
        if access == Access::Write || (!entry.state.is_clean(tier) && tier == Tier::Device) {
            self.forget_finding(id);
        }
    }

    /// The buffer is gathered or scattered, which takes its plain bytes.
    pub(super) fn note_spans(&mut self, id: BufferId, goal: Goal) {
        self.entries[id].host_uses = UPLOADS_TO_FORGET;
        if goal == Goal::Borrow {
            self.recode_soon(id, false);
        }
    }

    /// Whether the device reads and writes files itself.
    pub(super) fn is_direct(&self) -> bool {
        self.settings.direct.as_ref().is_some_and(|it| it.is_on())
    }
}
