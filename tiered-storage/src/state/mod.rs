//! One buffer's state machine: a pure function from a state and an event to a state and actions.
//!
//! It knows nothing of addresses, budgets, threads or other buffers. The scheduler feeds it events
//! and carries out what it answers.

mod moves;
#[cfg(test)]
mod tests;

pub use self::moves::Move;
use self::moves::Way;
use crate::tier::{Tier, Tiers};

/// Where a buffer's bytes are, and what is being done with them, at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct State {
    /// The tiers that hold the current bytes.
    valid: Tiers,
    /// The tiers that hold memory: the valid ones, a move's targets, and stale copies in use.
    held: Tiers,
    /// Whether the file copy is the caller's file, which costs nothing to keep.
    lent_file: bool,
    moving: Option<Move>,
    /// Read leases on the device and on the host.
    readers: [u32; 2],
    /// The store's own reads, for a save or a scatter. They end by themselves.
    borrowers: u32,
    /// The copy that is being surveyed or recoded. That ends by itself, and holds up no reader and
    /// no upload. If an upload leaves the copy, its memory stays until then.
    coding: Option<Tier>,
    writer: Option<Tier>,
    /// Device leases that were dropped but that their streams haven't passed, by [`Access`].
    draining: [u32; 2],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// What a caller or the scheduler wants to become true.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Goal {
    /// A lease could be granted.
    Lease(Tier, Access),
    /// A read lease on the host could be granted, on the copy in whatever form and pieces it has.
    Hold,
    /// The tier is the fastest that has the bytes, and what was left is released.
    MoveTo(Tier),
    /// The tier has a copy, and the other copies are kept. Only the device is given zeros for no data.
    Load(Tier),
    /// Never holds: it asks to move the host's copy to other host memory.
    Relocate,
    /// `tier` holds no memory. If it has the only copy, that goes to `to`.
    Evict { tier: Tier, to: Tier },
    /// The buffer holds no data and no memory.
    Discard,
    /// The buffer holds data. If it has none, its first bytes go to this tier.
    Fill(Tier),
    /// The store could read any valid copy at once.
    Borrow,
    /// Nothing uses the buffer's memory.
    Idle,
    /// A survey could start, unless there is a writer or no data.
    Survey,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Event {
    Want(Goal),
    /// Room has been found for the move that [`Verdict::Needs`] asked for.
    Start(Move),
    /// A [promised](Move::promised) upload could not be queued, and will fail.
    Withdrawn,
    Finished,
    Failed,
    /// A move within the host has failed, and its source is lost too: it was made in place.
    Spoiled,
    /// A lease is handed out, [`Goal::Lease`] having been ready.
    Grant(Tier, Access),
    /// A lease was dropped. One on the device drains until [`Event::Passed`].
    Dropped(Tier, Access),
    /// A dropped device lease's stream has passed the drop, with or without an error.
    Passed {
        access: Access,
        ok: bool,
    },
    /// The store starts to read, [`Goal::Borrow`] having been ready.
    Borrowed,
    Returned,
    /// The store starts to survey or to recode this tier's copy.
    CodingStarted(Tier),
    CodingEnded,
}

/// The answer to an event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// The goal holds, or the event has been applied.
    Ready,
    /// Find room for this move and start it.
    Needs(Move),
    /// Work is under way that ends by itself. Command again then.
    Busy,
    /// A lease is in the way, and only its holder can end that.
    Leased,
    /// There is no data to read.
    Empty,
    /// The event can't happen in this state, which is unchanged.
    Impossible,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Actions {
    pub(crate) verdict: Verdict,
    /// The tiers whose memory nothing uses any more.
    pub(crate) release: Tiers,
}

/// The state machine. Inlined where the event is known, it is a few instructions.
#[inline(always)]
pub(crate) fn step(before: State, event: Event) -> (State, Actions) {
    let mut state = before;
    let Some(verdict) = state.apply(event) else {
        return (before, Actions { verdict: Verdict::Impossible, release: Tiers::NONE });
    };
    state.held = state.needed();
    state.lent_file &= state.held.has(Tier::File);
    (state, Actions { verdict, release: before.held - state.held })
}

impl State {
    /// The fastest tier that has the bytes, or `None` if the buffer holds no data.
    pub fn tier(&self) -> Option<Tier> {
        self.valid.fastest()
    }

    /// Whether the buffer has been written, and not discarded since.
    pub fn has_data(&self) -> bool {
        !self.valid.is_empty()
    }

    /// Whether `tier` has a valid copy.
    pub fn is_in(&self, tier: Tier) -> bool {
        self.valid.has(tier)
    }

    /// The move that is in flight. Its source stays valid until it has fully succeeded.
    pub fn moving(&self) -> Option<Move> {
        self.moving
    }

    /// Whether a lease on the buffer is alive.
    pub fn is_leased(&self) -> bool {
        !self.leased().is_empty()
    }

    /// A buffer whose bytes are in the caller's own storage.
    pub(crate) fn lent(tier: Tier) -> Self {
        let only = Tiers::only(tier);
        Self { valid: only, held: only, lent_file: tier == Tier::File, ..Self::default() }
    }

    /// Whether the caller's file has the current bytes.
    pub(crate) fn is_in_lent_file(&self) -> bool {
        self.lent_file && self.is_in(Tier::File)
    }

    pub(crate) fn holds(&self, tier: Tier) -> bool {
        self.held.has(tier)
    }

    pub(crate) fn is_leased_in(&self, tier: Tier) -> bool {
        self.leased().has(tier)
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining != [0, 0]
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        self.borrowers > 0
    }

    /// The tier whose copy is being surveyed or recoded.
    pub(crate) fn coding(&self) -> Option<Tier> {
        self.coding
    }

    pub(crate) fn can_code(&self, tier: Tier) -> bool {
        self.is_in(tier)
            && self.coding.is_none()
            && self.writer.is_none()
            && self.draining[Access::Write as usize] == 0
            && self.moving.is_none_or(|it| it.is_upload() && !it.leaves)
    }

    /// The tiers in which it can be leased at once.
    #[inline(always)]
    pub(crate) fn present(&self) -> Tiers {
        self.valid | self.moving.map_or(Tiers::NONE, |it| Tiers::only(it.to).when(it.is_promised()))
    }

    /// Whether `tier`'s copy can be leased, and is only waiting for its upload to end.
    pub(crate) fn is_arriving_in(&self, tier: Tier) -> bool {
        self.moving.is_some_and(|it| it.is_promised() && it.to == tier)
    }

    /// Whether the device memory is stale, and goes once the dropped leases have drained.
    pub(crate) fn awaits_only_streams(&self) -> bool {
        self.is_draining()
            && !(self.valid | self.leased()).has(Tier::Device)
            && self.moving.is_none_or(|it| it.to != Tier::Device)
    }

    /// Whether `tier`'s copy can go without writing anything.
    pub(crate) fn is_clean(&self, tier: Tier) -> bool {
        self.valid != Tiers::only(tier)
    }

    fn leased(&self) -> Tiers {
        let read = |tier| Tiers::only(tier).when(self.readers[tier as usize] > 0);
        let written = self.writer.map_or(Tiers::NONE, Tiers::only);
        read(Tier::Device) | read(Tier::Host) | written
    }

    /// The tiers whose memory can't be released.
    #[inline(always)]
    fn needed(&self) -> Tiers {
        let moving = self.moving.map_or(Tiers::NONE, |it| it.tiers());
        let coding = self.coding.map_or(Tiers::NONE, Tiers::only);
        self.valid
            | self.leased()
            | moving
            | coding
            | Tiers::only(Tier::Device).when(self.is_draining())
    }

    /// `None` if the event is impossible.
    #[inline(always)]
    fn apply(&mut self, event: Event) -> Option<Verdict> {
        match event {
            Event::Want(goal) => return Some(self.want(goal)),
            Event::Start(it) => {
                self.can_start(it).then_some(())?;
                self.moving = Some(it);
            }
            Event::Withdrawn => {
                self.moving.as_mut().filter(|it| it.is_promised())?.way = Way::Usual
            }
            Event::Finished => {
                let it = self.moving.take()?;
                self.valid = (self.valid | it.targets()) - self.left_by(it);
            }
            Event::Failed => _ = self.moving.take()?,
            Event::Spoiled => {
                self.moving.take().filter(|it| it.is_within_host() && !self.is_borrowed())?;
                self.valid = self.valid - Tiers::only(Tier::Host);
            }
            Event::Grant(tier, access) => {
                (self.lease(tier, access) == Verdict::Ready).then_some(())?;
                match access {
                    Access::Read => self.readers[tier as usize] += 1,
                    Access::Write => (self.writer, self.valid) = (Some(tier), Tiers::only(tier)),
                }
            }
            Event::Dropped(tier, access) => {
                match access {
                    Access::Read => count_down(&mut self.readers[tier as usize])?,
                    Access::Write => _ = self.writer.take_if(|held| *held == tier)?,
                }
                self.draining[access as usize] += u32::from(tier == Tier::Device);
            }
            Event::Passed { access, ok } => {
                count_down(&mut self.draining[access as usize])?;
                if access == Access::Write && !ok {
                    // Nobody knows how much of the write happened.
                    self.valid = self.valid - Tiers::only(Tier::Device);
                }
            }
            Event::Borrowed => {
                (self.want(Goal::Borrow) == Verdict::Ready).then_some(())?;
                self.borrowers += 1;
            }
            Event::Returned => count_down(&mut self.borrowers)?,
            Event::CodingStarted(tier) => self.coding = Some(self.can_code(tier).then_some(tier)?),
            Event::CodingEnded => _ = self.coding.take()?,
        }
        Some(Verdict::Ready)
    }

    #[inline(always)]
    fn want(&mut self, goal: Goal) -> Verdict {
        match goal {
            Goal::Lease(tier, access) => self.lease(tier, access),
            Goal::Hold => self.lease(Tier::Host, Access::Read),
            _ if self.moving.is_some() => Verdict::Busy,
            Goal::Load(tier) if self.is_in(tier) => Verdict::Ready,
            Goal::Load(tier) if tier != Tier::Device && !self.has_data() => Verdict::Ready,
            Goal::Load(tier) => self.bring(tier, false),
            Goal::Relocate if self.is_in(Tier::Host) => self.bring(Tier::Host, false),
            Goal::Relocate => Verdict::Empty,
            Goal::MoveTo(tier) if self.valid.is_empty() || self.is_in(tier) => {
                self.give_up(Tiers::faster_than(tier))
            }
            Goal::MoveTo(tier) => self.bring(tier, true),
            Goal::Evict { tier, .. } if self.is_clean(tier) => self.give_up(Tiers::only(tier)),
            Goal::Evict { to, .. } => self.bring(to, true),
            Goal::Discard => self.give_up(self.held),
            Goal::Fill(_) if self.has_data() => Verdict::Ready,
            Goal::Fill(tier) => self.bring(tier, false),
            Goal::Borrow if self.writer.is_some() => Verdict::Leased,
            Goal::Borrow if self.draining[Access::Write as usize] > 0 => Verdict::Busy,
            Goal::Borrow if self.has_data() => Verdict::Ready,
            Goal::Borrow => Verdict::Empty,
            Goal::Idle if self.is_leased() => Verdict::Leased,
            Goal::Idle | Goal::Survey if self.coding.is_some() => Verdict::Busy,
            Goal::Idle if self.is_draining() || self.is_borrowed() => Verdict::Busy,
            Goal::Survey if self.draining[Access::Write as usize] > 0 => Verdict::Busy,
            Goal::Idle | Goal::Survey => Verdict::Ready,
        }
    }

    #[inline(always)]
    fn lease(&self, tier: Tier, access: Access) -> Verdict {
        if self.writer.is_some() || (access == Access::Write && self.is_leased()) {
            return Verdict::Leased;
        }
        match self.moving {
            Some(it) if it.is_promised() && (tier, access) == (Tier::Device, Access::Read) => {
                Verdict::Ready
            }
            Some(_) => Verdict::Busy,
            None if access == Access::Write && (self.is_borrowed() || self.coding.is_some()) => {
                Verdict::Busy
            }
            None if self.is_in(tier) => Verdict::Ready,
            None if self.valid.is_empty() && access == Access::Read => Verdict::Empty,
            None => self.bring(tier, false),
        }
    }

    /// Asks for a copy in a tier. With no source, the copy is zeros.
    #[inline(always)]
    fn bring(&self, to: Tier, leaves: bool) -> Verdict {
        let from = if self.is_in(Tier::Host) { Some(Tier::Host) } else { self.tier() };
        let it = Move { from, to, leaves, way: Way::Usual };
        if self.writer.is_some() || self.leased().meets(self.left_by(it) | it.targets()) {
            Verdict::Leased
        } else if self.can_start(it) {
            Verdict::Needs(it)
        } else {
            Verdict::Busy
        }
    }

    #[inline(always)]
    fn can_start(&self, it: Move) -> bool {
        self.moving.is_none()
            && self.writer.is_none()
            && self.draining[Access::Write as usize] == 0
            && it.from.map_or(self.valid.is_empty(), |from| self.is_in(from))
            && match it.is_within_host() {
                true => !self.is_leased_in(Tier::Host),
                false => !self.held.meets(it.targets()),
            }
            && !self.leased().meets(self.left_by(it))
            && !(it.leaves && self.is_borrowed())
            && (self.coding.is_none() || it.is_upload())
    }

    /// The copies that a finished move gives up.
    fn left_by(&self, it: Move) -> Tiers {
        let source = it.from.filter(|&from| !(from == Tier::File && self.lent_file));
        (Tiers::faster_than(it.to) | source.map_or(Tiers::NONE, Tiers::only)).when(it.leaves)
    }

    /// Drops copies. The goal is reached once their memory has gone too.
    #[inline(always)]
    fn give_up(&mut self, tiers: Tiers) -> Verdict {
        if self.leased().meets(tiers) {
            return Verdict::Leased;
        }
        if !self.is_borrowed() && !self.coding.is_some_and(|it| tiers.has(it)) {
            self.valid = self.valid - tiers;
        }
        if self.needed().meets(tiers) { Verdict::Busy } else { Verdict::Ready }
    }
}

fn count_down(count: &mut u32) -> Option<()> {
    count.checked_sub(1).map(|less| *count = less)
}
