//! One rank's way through the steps: what it posts, what it checks, and how it fails.

use std::{
    sync::{
        Arc,
        atomic::{
            Ordering::{Acquire, Relaxed},
            fence,
        },
    },
    time::Duration,
};

use crate::{
    Error, Result,
    board::{Board, Cause, Liveness, Pace, Patience, Peers, Protocol, Stop, byte},
    call::{Call, Fingerprint, Kind},
    kernels,
    member::Member,
    span::{Source, Target},
};

/// Where a rank puts what it has to say in a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Tray {
    /// With its flag.
    Line,
    Slot,
}

#[derive(Debug)]
pub(super) struct Link {
    pub(super) member: Arc<Member>,
    /// The member's, one pointer nearer.
    pub(super) board: Board,
    pub(super) rank: usize,
    pub(super) patience: Patience,
    pub(super) is_amd: bool,
    /// The last that this rank has posted.
    step: u32,
    pub(super) call: Fingerprint,
    /// Whether each pair of ranks holds its mailboxes the other way round than at first.
    are_mailboxes_traded: bool,
    liveness: Arc<Liveness>,
}

impl Link {
    pub(super) fn new(member: Member) -> Result<Self> {
        let (board, rank) = (member.board.clone(), member.rank);
        let (liveness, patience) = (Arc::new(Liveness::start(&board)?), Patience::default());
        member.channels.set_liveness(&liveness);
        let call = Call::plain(Kind::Join).fingerprint(0);
        Ok(Self {
            member: Arc::new(member),
            board,
            rank,
            patience,
            is_amd: kernels::is_amd(),
            step: 0,
            call,
            are_mailboxes_traded: false,
            liveness,
        })
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        self.board.size()
    }

    #[inline]
    pub(super) fn peers(&self) -> Peers {
        self.board.peers()
    }

    /// Sets the call that the following steps belong to.
    #[inline]
    pub(super) fn begin(&mut self, call: Call) {
        self.call = call.fingerprint(self.member.counters.calls.get());
    }

    /// What the peers will see after the next step.
    #[inline]
    pub(super) fn outbox(&self, tray: Tray) -> Target<'_> {
        self.tray(tray, self.step.wrapping_add(1), self.rank)
    }

    /// What a peer put out for the last step. It stands until this rank writes to its outbox.
    #[inline]
    pub(super) fn inbox(&self, tray: Tray, rank: usize) -> Source<'_> {
        self.tray(tray, self.step, rank).source()
    }

    #[inline]
    fn tray(&self, tray: Tray, step: u32, rank: usize) -> Target<'_> {
        match tray {
            Tray::Line => self.board.payload(step, rank),
            Tray::Slot => self.board.slot(step, rank),
        }
    }

    /// The mailbox that this rank holds, of the two between it and a peer.
    #[inline]
    pub(super) fn mailbox(&self, peer: usize) -> Target<'_> {
        match self.are_mailboxes_traded {
            false => self.board.mailbox(self.rank, peer),
            true => self.board.mailbox(peer, self.rank),
        }
    }

    /// Takes each peer's mailbox and gives it this rank's. All ranks do so after the same step.
    ///
    /// A rank then writes to the cache lines that it has just read, and so has already. Were they
    /// always the same rank's to write, each would cross between the cores twice.
    #[inline]
    pub(super) fn trade_mailboxes(&mut self) {
        self.are_mailboxes_traded = !self.are_mailboxes_traded;
    }

    /// Posts the next step, waits until all have, and checks that they are in the same call.
    #[inline]
    pub(super) fn step(&mut self) -> Result<()> {
        self.post();
        let waited = self.board.wait(self.step, &mut self.patience);
        self.conclude(waited)
    }

    /// [`step`](Self::step), at a pace of the caller's.
    pub(super) fn step_at(&mut self, pace: &mut impl Pace) -> Result<()> {
        self.post();
        self.conclude(self.board.wait(self.step, pace))
    }

    #[inline]
    fn post(&mut self) {
        self.step = self.step.wrapping_add(1);
        self.board.detail(self.step, self.rank).store(self.call.detail, Relaxed);
        self.board.post(self.step, self.call.tag);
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
            // The last rank has come after all, so this wait ends at its first look.
            Error::Timeout { missing, .. } if missing.is_empty() => self
                .board
                .wait(self.step, &mut Patience::default())
                .map_err(|stop| self.explain(stop)),
            error => Err(error),
        }
        .map_err(|error| self.fail_from(self.step, error))
    }

    #[inline]
    fn call_of(&self, rank: usize) -> Fingerprint {
        let detail = self.board.detail(self.step, rank).load(Relaxed);
        Fingerprint { tag: self.board.posted(self.step, rank).1, detail }
    }

    #[cold]
    fn mismatch(&self, other_rank: usize) -> Error {
        let compared = self.call.compare(self.rank, self.call_of(other_rank), other_rank);
        compared.err().unwrap_or_else(|| self.explain(Stop::Trouble(Cause::Nonsense)))
    }

    pub(super) fn idle(&mut self, leader: usize) -> Result<()> {
        let began = std::time::Instant::now();
        self.patience.begin_call(Duration::MAX);
        let waited = self.board.idle(self.step.wrapping_add(1), leader, &mut self.patience);
        waited.map_err(|stop| match stop {
            // Only an interruption ends an idle so. No rank is behind, so the last step stands.
            Stop::GaveUp => Error::Timeout { missing: vec![self.rank], waited: began.elapsed() },
            Stop::Trouble(_) => self.explain(stop),
        })
    }

    /// Only for a rank that has a step of its call ahead of it, which no peer can have passed.
    pub(super) fn check_trouble(&self) -> Result<()> {
        self.board.trouble().map_or(Ok(()), |cause| Err(self.explain(Stop::Trouble(cause))))
    }

    /// After a failure, whether some rank may have passed the last step that this one posted.
    pub(super) fn may_have_been_passed(&self) -> bool {
        let is_complete = self.board.is_complete(self.step);
        // A head is posted after its detail.
        fence(Acquire);
        is_complete && self.peers().all(|peer| self.call_of(peer) == self.call)
    }

    /// The ranks that haven't come, or else those that haven't posted the last step.
    pub(super) fn missing(&self) -> Vec<usize> {
        let ranks = (0..self.size()).filter(|&rank| rank != self.rank);
        let absent: Vec<_> = ranks.clone().filter(|&rank| !self.board.has_come(rank)).collect();
        if !absent.is_empty() {
            return absent;
        }
        ranks.filter(|&rank| self.board.posted(self.step, rank).0 != self.step).collect()
    }

    #[cold]
    pub(super) fn explain(&self, stop: Stop) -> Error {
        let nonsense =
            || Error::Corrupt { reason: "the group's shared memory has been overwritten".into() };
        let known = |rank: u8| usize::from(rank) < self.size();
        // The line of a rank that is merely late holds one of the last two steps.
        let is_plausible = |peer| self.step.wrapping_sub(self.board.posted(self.step, peer).0) <= 2;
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
                    let waited =
                        Duration::from_micros(self.board.record(by.into()).waited_us.load(Relaxed));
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
    pub(super) fn leave(&self) {
        self.member.channels.close();
        if Arc::strong_count(&self.liveness) > 1 {
            self.board.publish(self.step.wrapping_add(1), Cause::Left(byte(self.rank)));
        }
    }

    /// Ends the group for an error that arose between steps. The last step stands.
    #[cold]
    pub(super) fn fail(&self, error: Error) -> Error {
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
                // A rank that was given up on may be a step behind, and gets no result from it.
                if *missing != [self.rank] {
                    step = step.wrapping_sub(1);
                }
                let waited = u64::try_from(waited.as_micros()).unwrap_or(u64::MAX);
                self.board.record(self.rank).waited_us.store(waited, Relaxed);
                let late = missing.first().map(|&rank| Cause::Late(byte(rank), byte(self.rank)));
                late.unwrap_or(Cause::Failed(byte(self.rank)))
            }
            Error::SizeMismatch { other_rank, other_size, .. } => {
                Cause::OtherSize(byte(*other_rank), byte(other_size - 1))
            }
            Error::Corrupt { .. } => Cause::Nonsense,
            _ => Cause::Failed(byte(self.rank)),
        };
        self.board.publish(step, cause);
        error
    }
}
