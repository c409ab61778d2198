//! Giving copies on the host the form that suits them, in the background.
//!
//! Bytes that come from a file or through a host lease arrive plain. They are surveyed, and encoded
//! into a second room while uploads go on from the first. A coded copy that is scattered goes the
//! other way. A recoding waits only for other recodings: whatever else stands in its way cancels it.

use std::{
    collections::{HashMap, VecDeque},
    mem,
};

use super::{BufferMove, Effect, Scheduler, area::AreaId, coding::Finding, entry::NextRoom};
use crate::{
    BufferId, Coding, Tier,
    space::{footprint, slabs::SlabId},
    state::{Access, Goal},
};

/// Enough to keep many cores busy. A write or a move of a buffer that is among them waits.
const IN_FLIGHT_BYTES: usize = 128 << 20;

#[derive(Default)]
pub(super) struct Recoder {
    queue: VecDeque<Recoding>,
    in_flight: HashMap<BufferId, Recoding>,
    in_flight_bytes: usize,
    /// How many have a second room, and whether the queue waits for one of them to free its first.
    with_room: usize,
    is_short: bool,
    /// Those whose second room is still being pinned.
    unpinned: Vec<BufferId>,
    /// How many are new, and the room of the longest since there was none.
    new: usize,
    reserve: u64,
    /// Whether the last one that was surveyed shrinks.
    pub(super) has_paid: bool,
}

#[derive(Clone, Copy)]
struct Recoding {
    id: BufferId,
    len: usize,
    /// Whether the copy has only just got its room.
    is_new: bool,
    /// Whether the second room has the bytes, and waits for an upload from the first to end.
    is_filled: bool,
}

impl Recoder {
    /// Whether room is about to come free. New copies get theirs through the host's line, so they
    /// can't keep that line waiting for ever.
    pub(super) fn makes_room(&self) -> bool {
        self.new > 0
    }

    fn put_back(&mut self, id: BufferId) {
        let it = self.in_flight.remove(&id).expect("it is in flight");
        self.in_flight_bytes -= it.len;
        self.queue.push_front(it);
        self.is_short = true;
    }
}

impl Scheduler {
    /// Whether new room on the host would leave the new copies none to be recoded into. Plain copies
    /// that come quickly would otherwise fill the budget, and stay plain.
    #[inline(always)]
    pub(super) fn takes_reserve(&self, id: BufferId, is_coded: bool) -> bool {
        let (entry, host, reserve) = (&self.entries[id], &self.spaces.host, self.recoder.reserve);
        let wanted = || footprint(entry.stored_len(is_coded) as u64).saturating_add(reserve);
        reserve > 0
            && entry.next_room.is_none()
            && wanted() > host.budget().saturating_sub(host.used())
    }

    /// Queues the buffer, unless its host copy is as it should be.
    #[inline(always)]
    pub(super) fn recode_soon(&mut self, id: BufferId, is_new: bool) {
        if self.should_recode(id) && !mem::replace(&mut self.entries[id].is_recoding, true) {
            let (len, recoder) = (self.entries[id].len, &mut self.recoder);
            recoder.queue.push_back(Recoding { id, len, is_new, is_filled: false });
            if is_new {
                recoder.new += 1;
                recoder.reserve = recoder.reserve.max(footprint(len as u64));
            }
        }
    }

    #[inline(always)]
    fn should_recode(&self, id: BufferId) -> bool {
        let entry = &self.entries[id];
        if entry.coded.has(Tier::Host) {
            return self.settings.coding == Coding::Auto && entry.host_uses > 0;
        }
        self.may_encode(entry, Tier::Host, Tier::Host)
            && !matches!(entry.finding, Finding::Plain)
            && entry.state.is_in(Tier::Host)
            && entry.area(Tier::Host).is_some()
    }

    /// Starts the next in the queue, and says whether there was one and its turn had come.
    #[inline]
    pub(super) fn start_recoding(&mut self) -> bool {
        let Recoder { queue, in_flight, in_flight_bytes, is_short, .. } = &mut self.recoder;
        let is_full = *is_short || (in_flight.len() >= 2 && *in_flight_bytes >= IN_FLIGHT_BYTES);
        let Some(it) = queue.front().copied().filter(|_| !is_full) else { return false };
        queue.pop_front();
        let entry = &self.entries[it.id];
        // The buffer may have gone, and its id be another's.
        if entry.len != it.len || !self.can_recode(it.id) {
            self.close_recoding(it);
            return true;
        }
        self.recoder.in_flight.insert(it.id, it);
        self.recoder.in_flight_bytes += it.len;
        match entry.finding {
            Finding::Unknown => self.survey(it.id, Tier::Host),
            _ => self.continue_recoding(it.id),
        }
        true
    }

    fn can_recode(&self, id: BufferId) -> bool {
        let entry = &self.entries[id];
        let goal =
            entry.queue.first().and_then(|it| self.requests.get(it)).map(|it| it.command.goal);
        let is_doomed = matches!(
            goal,
            Some(
                Goal::Lease(_, Access::Write)
                    | Goal::Discard
                    | Goal::Fill(_)
                    | Goal::MoveTo(Tier::Device)
            )
        );
        self.should_recode(id)
            && !is_doomed
            && entry.references > 0
            && entry.state.can_code(Tier::Host)
            && !entry.state.is_leased_in(Tier::Host)
            && entry.eviction.is_none_or(|it| it.tier != Tier::Host)
    }

    /// Finds the second room, if the buffer is being recoded and its finding is known.
    pub(super) fn continue_recoding(&mut self, id: BufferId) {
        if !self.recoder.in_flight.contains_key(&id) {
            return;
        }
        let entry = &self.entries[id];
        self.recoder.has_paid = entry.finding.recipe().is_some();
        let is_coded = !entry.coded.has(Tier::Host);
        let (len, plain) = (entry.stored_len(is_coded) as u64, entry.len as u64);
        let room = self.can_recode(id).then(|| self.spaces.host.alloc_compactly(id, len, plain));
        let room = match room {
            Some(Some(room)) => room,
            Some(None) if self.recoder.with_room > 0 => return self.recoder.put_back(id),
            _ => return self.finish_recoding(id),
        };
        self.recoder.with_room += 1;
        self.note_peak(Tier::Host);
        self.entries[id].next_room = Some(Box::new(NextRoom { room, is_coded, is_seat: false }));
        self.start_coding(id, Tier::Host);
        self.launch_recoding(id);
    }

    fn launch_recoding(&mut self, id: BufferId) {
        let Some(to) = self.target_in(id, Tier::Host) else {
            return self.recoder.unpinned.push(id);
        };
        let from = self.copy_in(id, Tier::Host);
        self.effects.push(Effect::Recode(BufferMove { id, from, to, through: None }));
    }

    /// A slab has been pinned, or else `refused`.
    pub(super) fn launch_pinned_recodings(&mut self, refused: Option<SlabId>) {
        for id in mem::take(&mut self.recoder.unpinned) {
            match refused.is_some_and(|slab| self.is_moving_into(id, slab)) {
                true => self.recoding_ended(id, false),
                false => self.launch_recoding(id),
            }
        }
    }

    /// Nothing touches the second room any more.
    pub(crate) fn recoding_ended(&mut self, id: BufferId, is_filled: bool) {
        let state = self.entries[id].state;
        let is_wanted = is_filled
            && state.is_in(Tier::Host)
            && !state.is_leased_in(Tier::Host)
            && state.moving().is_none_or(|it| !it.leaves());
        if is_wanted && state.moving().is_some() {
            self.recoder.in_flight.entry(id).and_modify(|it| it.is_filled = true);
            return;
        }
        self.end_relocation(id, is_wanted);
        (self.recoder.with_room, self.recoder.is_short) = (self.recoder.with_room - 1, false);
        if !is_filled {
            self.forget_finding(id);
        }
        self.end_coding(id);
        self.finish_recoding(id);
    }

    /// An upload has ended, well or not.
    #[inline(always)]
    pub(super) fn recode_after_upload(&mut self, id: BufferId) {
        if self.entries[id].state.coding().is_none() {
            self.recode_soon(id, false);
        } else if self.recoder.in_flight.get(&id).is_some_and(|it| it.is_filled) {
            self.recoding_ended(id, true);
        }
    }

    fn finish_recoding(&mut self, id: BufferId) {
        if let Some(it) = self.recoder.in_flight.remove(&id) {
            self.recoder.in_flight_bytes -= it.len;
            self.close_recoding(it);
        }
    }

    fn close_recoding(&mut self, Recoding { id, is_new, .. }: Recoding) {
        let recoder = &mut self.recoder;
        recoder.new -= usize::from(is_new);
        if recoder.new == 0 {
            recoder.reserve = 0;
        }
        self.entries[id].is_recoding = recoder.in_flight.contains_key(&id);
        self.changed.push(id);
        self.areas[AreaId::Host].changed = true;
    }
}
