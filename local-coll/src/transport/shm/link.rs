//! One rank's side of the steps: what it announces, what it checks, and how it fails.

use std::{
    sync::{
        Arc, Weak,
        atomic::{
            Ordering::{Acquire, Relaxed},
            fence,
        },
    },
    time::Duration,
};

use super::{
    HostMember,
    control::{AreaLayout, Cause, Control, Liveness, Pace, Patience, Peers, Protocol, Stop, byte},
    strips::{Strip, StripStaging},
};
use crate::{
    Error, FallbackKind, Result,
    call::{Call, Fingerprint, Kind, Steps},
    kernels,
    memory::span::{Source, Target},
};

/// Where a rank writes the data that it sends in a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tray {
    /// In its flag line, beside the step's number.
    Line,
    Slot,
}

#[derive(Debug)]
pub(crate) struct Link {
    pub(crate) member: Arc<HostMember>,
    /// A copy of `member.control`, which saves a pointer dereference.
    pub(crate) control: Control,
    pub(crate) rank: usize,
    pub(crate) patience: Patience,
    pub(crate) is_amd: bool,
    /// The last step that this rank has announced.
    step: u32,
    call: Fingerprint,
    /// Whether each pair of ranks currently has its two mailboxes swapped.
    are_mailboxes_traded: bool,
    pub(super) strips: StripStaging,
    liveness: Arc<Liveness>,
}

impl Link {
    pub(crate) fn new(member: Arc<HostMember>) -> Result<Self> {
        let (control, rank) = (member.control.clone(), member.rank);
        let (liveness, patience) = (Arc::new(Liveness::start(&control)?), Patience::default());

        let call = Call::plain(Kind::Join).fingerprint(0);
        Ok(Self {
            strips: StripStaging::new(&member),
            member,
            control,
            rank,
            patience,
            is_amd: kernels::is_amd(),
            step: 0,
            call,
            are_mailboxes_traded: false,
            liveness,
        })
    }

    /// The rank stays in the group while anyone holds a strong reference to this.
    pub(crate) fn liveness(&self) -> Weak<Liveness> {
        Arc::downgrade(&self.liveness)
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.control.size()
    }

    #[inline]
    pub(crate) fn peers(&self) -> Peers {
        self.control.peers()
    }

    /// Where this rank writes the data that its peers will read after the next step.
    #[inline]
    pub(crate) fn outbox(&self, tray: Tray) -> Target<'_> {
        self.tray(tray, self.step.wrapping_add(1), self.rank)
    }

    /// The data that a peer sent in the last step. It is valid until this rank writes to its outbox.
    #[inline]
    pub(crate) fn inbox(&self, tray: Tray, rank: usize) -> Source<'_> {
        self.tray(tray, self.step, rank).source()
    }

    #[inline]
    fn tray(&self, tray: Tray, step: u32, rank: usize) -> Target<'_> {
        match tray {
            Tray::Line => self.control.payload(step, rank),
            Tray::Slot => self.slot(None, step, rank),
        }
    }

    /// As [`outbox`](Self::outbox), for a strip's slot.
    #[inline(always)]
    pub(super) fn own_slot(&self, strip: Strip) -> Target<'_> {
        self.slot(strip, self.step.wrapping_add(1), self.rank)
    }

    /// As [`inbox`](Self::inbox), for a strip's slot.
    #[inline(always)]
    pub(super) fn slot_of(&self, strip: Strip, rank: usize) -> Source<'_> {
        self.slot(strip, self.step, rank).source()
    }

    #[inline(always)]
    fn slot(&self, strip: Strip, step: u32, rank: usize) -> Target<'_> {
        self.layout(strip.is_some()).slot(self.area(strip, rank), step)
    }

    /// Of the two mailboxes between this rank and `peer`, returns the one that this rank currently holds.
    #[inline(always)]
    pub(super) fn mailbox(&self, strip: Strip, peer: usize) -> Target<'_> {
        let (owner, other) =
            if self.are_mailboxes_traded { (peer, self.rank) } else { (self.rank, peer) };
        self.layout(strip.is_some()).mailbox(self.area(strip, owner), other)
    }

    #[inline(always)]
    fn area(&self, strip: Strip, rank: usize) -> Target<'_> {
        match strip {
            None => self.control.area(rank),
            Some(number) => self.strips.area(rank, number),
        }
    }

    #[inline(always)]
    pub(super) fn layout(&self, has_strips: bool) -> AreaLayout {
        if has_strips { self.strips.layout } else { self.control.staging() }
    }

    pub(super) fn has_staging_for(&self, strips: usize) -> bool {
        strips <= self.strips.room
    }

    /// Has every rank allocate staging for `strips` strips, and returns how many of them have staging.
    pub(super) fn make_staging_for(&mut self, strips: usize) -> Result<usize> {
        if strips.min(self.strips.most) > self.strips.room {
            let strips = strips.min(self.strips.most);
            let reserved = self.strips.reserve(&self.member, strips).map_err(|it| it.to_string());
            match self.agree(reserved, "take memory for it")? {
                Ok(()) => self.strips.room = strips,
                Err(reason) => {
                    self.strips.most = self.strips.room;
                    let reason = format!("there is no staging for {strips} threads: {reason}");
                    self.member.counters.fallbacks.note(FallbackKind::FewerThreads, reason);
                }
            }
        }
        Ok(strips.min(self.strips.room))
    }

    /// Swaps mailboxes with each peer. All ranks do so after the same step.
    ///
    /// A rank then writes to the cache lines that it has just read, which are already in its cache. If the
    /// same rank always wrote them, each line would move between the cores twice.
    #[inline]
    pub(crate) fn trade_mailboxes(&mut self) {
        self.are_mailboxes_traded = !self.are_mailboxes_traded;
    }

    /// Announces the next step, waits until all have, and checks that they are in the same call.
    #[inline]
    pub(crate) fn step(&mut self) -> Result<()> {
        self.announce();
        let waited = self.control.wait(self.step, &mut self.patience);
        self.conclude(waited)
    }

    /// As [`step`](Self::step), but `pace` decides how to wait.
    pub(crate) fn step_at(&mut self, pace: &mut impl Pace) -> Result<()> {
        self.announce();
        self.conclude(self.control.wait(self.step, pace))
    }

    #[inline]
    fn announce(&mut self) {
        self.step = self.step.wrapping_add(1);
        self.control.detail(self.step, self.rank).store(self.call.detail, Relaxed);
        self.control.announce(self.step, self.call.tag);
        self.member.step.store(self.step, Relaxed);
    }

    #[inline]
    fn conclude(&self, waited: Result<(), Stop>) -> Result<()> {
        if let Err(stop) = waited {
            self.halt(stop)?;
        }
        match self.peers().find(|&peer| self.call_of(peer) != self.call) {
            None => Ok(()),
            Some(rank) => Err(self.mismatch(rank)),
        }
    }

    #[cold]
    fn halt(&self, stop: Stop) -> Result<()> {
        match self.explain(stop) {
            // The last rank has arrived after all, so this wait ends at its first check.
            Error::Timeout { missing, .. } if missing.is_empty() => self
                .control
                .wait(self.step, &mut Patience::default())
                .map_err(|stop| self.explain(stop)),
            error => Err(error),
        }
        .map_err(|error| self.fail_from(self.step, error))
    }

    #[inline]
    fn call_of(&self, rank: usize) -> Fingerprint {
        let detail = self.control.detail(self.step, rank).load(Relaxed);
        Fingerprint { tag: self.control.announced(self.step, rank).1, detail }
    }

    #[cold]
    fn mismatch(&self, other_rank: usize) -> Error {
        let compared = self.call.compare(self.rank, self.call_of(other_rank), other_rank);
        compared.err().unwrap_or_else(|| self.explain(Stop::Trouble(Cause::Nonsense)))
    }

    pub(crate) fn idle(&mut self, leader: usize) -> Result<()> {
        let began = std::time::Instant::now();
        self.patience.begin_call(Duration::MAX);
        let waited = self.control.idle(self.step.wrapping_add(1), leader, &mut self.patience);
        waited.map_err(|stop| match stop {
            // An idle wait gives up only when it is interrupted. No rank is behind, so the last step
            // remains valid.
            Stop::GaveUp => Error::Timeout { missing: vec![self.rank], waited: began.elapsed() },
            Stop::Trouble(_) => self.explain(stop),
        })
    }

    /// Returns an error if a rank has failed, died or left. Call it only while the current call has a step
    /// left, so that no peer can have finished the call.
    pub(crate) fn check_trouble(&self) -> Result<()> {
        self.control.trouble().map_or(Ok(()), |cause| Err(self.explain(Stop::Trouble(cause))))
    }

    /// After a failure, whether some rank may have passed the last step that this one announced.
    pub(crate) fn may_have_been_passed(&self) -> bool {
        let is_complete = self.control.is_complete(self.step);
        // A peer writes `detail` before `head`, so this fence makes its `detail` visible.
        fence(Acquire);
        is_complete && self.peers().all(|peer| self.call_of(peer) == self.call)
    }

    /// The ranks that haven't joined or, if all have, those that haven't announced the last step.
    pub(crate) fn missing(&self) -> Vec<usize> {
        let ranks = (0..self.size()).filter(|&rank| rank != self.rank);
        let absent: Vec<_> = ranks.clone().filter(|&rank| !self.control.has_come(rank)).collect();
        if !absent.is_empty() {
            return absent;
        }
        ranks.filter(|&rank| self.control.announced(self.step, rank).0 != self.step).collect()
    }

    #[cold]
    pub(crate) fn explain(&self, stop: Stop) -> Error {
        let nonsense =
            || Error::Corrupt { reason: "the group's shared memory has been overwritten".into() };
        let known = |rank: u8| usize::from(rank) < self.size();
        // The line of a rank that is merely late holds one of the last two steps.
        let is_plausible =
            |peer| self.step.wrapping_sub(self.control.announced(self.step, peer).0) <= 2;
        match stop {
            Stop::GaveUp if !self.peers().all(is_plausible) => nonsense(),
            Stop::GaveUp => {
                Error::Timeout { missing: self.missing(), waited: self.patience.timeout() }
            }
            Stop::Trouble(cause) => match cause {
                Cause::Died(rank) if known(rank) => Error::Died { rank: rank.into() },
                Cause::Left(rank) if known(rank) => Error::Left { rank: rank.into() },
                Cause::Aborted(rank) if known(rank) => Error::Aborted { rank: rank.into() },
                Cause::Failed(rank) if known(rank) => Error::PeerFailed { rank: rank.into() },
                Cause::Late(rank, by) if known(rank) && known(by) => {
                    let missing = Some(self.missing()).filter(|all| all.contains(&rank.into()));
                    let waited = Duration::from_micros(
                        self.control.record(by.into()).waited_us.load(Relaxed),
                    );
                    Error::Timeout { missing: missing.unwrap_or_else(|| vec![rank.into()]), waited }
                }
                Cause::OtherSize(rank, last) => Error::SizeMismatch {
                    rank: self.rank,
                    size: self.size(),
                    other_rank: rank.into(),
                    other_size: usize::from(last) + 1,
                },
                _ => nonsense(),
            },
        }
    }

    /// Ends this rank's part in collectives. Its channels may keep it in the group.
    pub(crate) fn leave(&self) {
        if Arc::strong_count(&self.liveness) > 1 {
            self.control.publish(self.step.wrapping_add(1), Cause::Left(byte(self.rank)));
        }
    }

    /// Ends the group for an error that arose between steps. The last step remains valid.
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        self.fail_from(self.step.wrapping_add(1), error)
    }

    #[cold]
    fn fail_from(&self, mut step: u32, error: Error) -> Error {
        if !self.member.end(&error) {
            return error;
        }
        let cause = match &error {
            Error::Died { rank } => Cause::Died(byte(*rank)),
            Error::Left { rank } => Cause::Left(byte(*rank)),
            Error::Timeout { missing, waited } => {
                // The rank that we timed out on may still be in the previous step, which must fail too.
                if *missing != [self.rank] {
                    step = step.wrapping_sub(1);
                }
                let waited = u64::try_from(waited.as_micros()).unwrap_or(u64::MAX);
                self.control.record(self.rank).waited_us.store(waited, Relaxed);
                let late = missing.first().map(|&rank| Cause::Late(byte(rank), byte(self.rank)));
                late.unwrap_or(Cause::Failed(byte(self.rank)))
            }
            Error::SizeMismatch { other_rank, other_size, .. } => {
                Cause::OtherSize(byte(*other_rank), byte(other_size - 1))
            }
            Error::Corrupt { .. } => Cause::Nonsense,
            _ => Cause::Failed(byte(self.rank)),
        };
        self.control.publish(step, cause);
        error
    }
}

impl Link {
    /// Takes a step to compare outcomes. Returns `outcome` if every rank succeeded, or else why one failed.
    pub(crate) fn agree<T>(
        &mut self,
        outcome: Result<T, String>,
        action: &str,
    ) -> Result<Result<T, String>> {
        // The two values differ in every bit, so that corruption can't make one rank take a different route.
        const ABLE: usize = 0x5555_5555_5555_5555;
        const UNABLE: usize = !ABLE;
        self.outbox(Tray::Line).set_word(0, if outcome.is_ok() { ABLE } else { UNABLE });
        self.step()?;
        let mut unable = None;
        for peer in self.peers() {
            match self.inbox(Tray::Line, peer).word(0) {
                ABLE => {}
                UNABLE => unable = unable.or(Some(peer)),
                _ => {
                    return Err(Error::Corrupt {
                        reason: format!("rank {peer} sent an invalid status"),
                    });
                }
            }
        }
        Ok(outcome.and_then(|value| match unable {
            None => Ok(value),
            Some(rank) => Err(format!("rank {rank} can't {action}")),
        }))
    }
}

impl Steps for Link {
    #[inline(always)]
    fn begin(&mut self, call: Call) {
        self.call = call.fingerprint(self.member.counters.calls.get());
    }

    fn show(&mut self, counts: &mut dyn Iterator<Item = &usize>) -> Result<()> {
        for (number, &count) in counts.enumerate() {
            self.outbox(Tray::Slot).set_word(number, count);
        }
        self.step()
    }

    fn shown(&self, rank: usize, number: usize) -> usize {
        self.inbox(Tray::Slot, rank).word(number)
    }
}
