//! How ranks wait for each other, sleep, and learn of a failure. `tests/model.rs` checks this file with loom.
//!
//! Ranks go through numbered *steps*. In each, every rank *announces* the step's number in its own flag line,
//! and waits until all others have. No rank is therefore more than one step ahead of another. Each rank
//! alternates between two lines and two staging slots, so nothing is overwritten while it is read.
//!
//! Reading a line that another core has written moves it to the reader's cache. So a rank never rereads its
//! own line, which would fetch it back. In a group of two, the ranks swap lines: each announces in the one
//! that it has just read, which halves the transfers.
//!
//! - A rank that is about to sleep marks the *bell*, a futex word, and then checks the flags again. A rank
//!   that finds a step complete checks the bell, and *rings* it (wakes the sleepers) if it is marked. Both
//!   sides have a fence between their store and their load, so at least one sees the other's store.
//! - A rank that fails publishes a *verdict*, the failing step and its cause, before it returns to its
//!   caller. Every rank checks the verdict after every step, so none returns a result that it read from
//!   memory whose owner had left the call.

use std::{
    sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst},
    time::Duration,
};

use super::sync::{AtomicU32, AtomicU64, fence};

/// The bits that a rank sets in the bell before it sleeps. The higher bits count how often it was rung.
pub(crate) const WAITER: u32 = 1;
const IDLER: u32 = 2;

/// Values of a rank's `life` word, which is zero until the rank has joined. The kernel writes `DIED`.
pub(crate) const DIED: u32 = 0xc000_0000;
pub(crate) const LEFT: u32 = 0x4000_0000;

/// Why a group can't continue. A variant's first field is the rank that it is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    Died(u8),
    Left(u8),
    /// The late rank, and the rank that timed out waiting for it.
    Late(u8, u8),
    Aborted(u8),
    Failed(u8),
    /// The rank, and the highest rank of the group size that it gave.
    OtherSize(u8, u8),
    Nonsense,
}

impl Cause {
    fn encode(self) -> u32 {
        u32::from_le_bytes(match self {
            Self::Died(rank) => [1, rank, 0, 0],
            Self::Left(rank) => [2, rank, 0, 0],
            Self::Late(rank, by) => [3, rank, by, 0],
            Self::Aborted(rank) => [4, rank, 0, 0],
            Self::Failed(rank) => [5, rank, 0, 0],
            Self::OtherSize(rank, last) => [6, rank, last, 0],
            Self::Nonsense => [7, 0, 0, 0],
        })
    }

    fn decode(code: u32) -> Self {
        match code.to_le_bytes() {
            [1, rank, 0, 0] => Self::Died(rank),
            [2, rank, 0, 0] => Self::Left(rank),
            [3, rank, by, 0] => Self::Late(rank, by),
            [4, rank, 0, 0] => Self::Aborted(rank),
            [5, rank, 0, 0] => Self::Failed(rank),
            [6, rank, last, 0] => Self::OtherSize(rank, last),
            _ => Self::Nonsense,
        }
    }
}

/// Why a wait failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stop {
    Trouble(Cause),
    GaveUp,
}

pub(crate) enum Pause {
    /// Check again at once.
    Over,
    Sleep(Duration),
    GiveUp,
}

/// How a rank waits. The protocol is correct whatever this chooses.
pub(crate) trait Pace {
    /// Starts a wait. It may poll `is_over` a few times, and returns whether that became true.
    fn spin(&mut self, is_over: impl FnMut() -> bool) -> bool;
    fn pause(&mut self) -> Pause;
}

/// A word to sleep on.
pub(crate) trait Bell {
    fn bell(&self) -> &AtomicU32;
    /// Sleeps until [`wake`](Self::wake), unless the bell no longer has that value.
    fn sleep(&self, bell: u32, limit: Duration);
    fn wake(&self);

    #[inline(never)]
    fn wait_until(
        &self,
        mut is_over: impl FnMut() -> bool,
        trouble: impl Fn() -> Option<Cause>,
        mark: u32,
        pace: &mut impl Pace,
    ) -> Result<(), Stop> {
        while !is_over() {
            let (pause, mut bell) = (pace.pause(), 0);
            if let Pause::Sleep(_) = pause {
                bell = self.bell().fetch_or(mark, AcqRel) | mark;
                fence(SeqCst);
            }
            // Check for failures before checking the step: a rank that finished the step and then left must
            // not make it fail.
            let trouble = trouble();
            if is_over() {
                break;
            }
            match (trouble, pause) {
                (Some(cause), _) => return Err(Stop::Trouble(cause)),
                (None, Pause::GiveUp) => return Err(Stop::GaveUp),
                (None, Pause::Sleep(limit)) => self.sleep(bell, limit),
                (None, Pause::Over) => {}
            }
        }
        Ok(())
    }

    #[inline]
    fn ring_if(&self, marks: u32) {
        fence(SeqCst);
        if self.bell().load(Relaxed) & marks != 0 {
            self.ring();
        }
    }

    #[cold]
    fn ring(&self) {
        let next = |bell: u32| Some((bell | WAITER | IDLER).wrapping_add(1));
        let _ = self.bell().fetch_update(AcqRel, Relaxed, next);
        self.wake();
    }
}

/// The atomic words that a group shares, and the protocol's operations on them.
pub(crate) trait Protocol: Bell {
    fn size(&self) -> usize;
    /// This rank. It waits only for the others, never for its own line.
    fn rank(&self) -> usize;
    /// A line's first word, with a step's number in the high half and a tag in the low. Each rank has two
    /// lines.
    fn head(&self, line: usize) -> &AtomicU64;
    fn life(&self, rank: usize) -> &AtomicU32;
    /// Zero, or the first failing step in the high half and the cause in the low half.
    fn verdict(&self) -> &AtomicU64;
    /// The other ranks, starting after this one, so that the ranks don't all access the same peer at once.
    #[inline]
    fn peers(&self) -> Peers {
        Peers { last: self.rank(), rank: self.rank(), size: self.size() }
    }

    /// The index of the line in which `rank` announces `step`.
    #[inline]
    fn line_of(&self, step: u32, rank: usize) -> usize {
        let parity = (step & 1) as usize;
        if self.size() == 2 { rank ^ parity } else { parity * self.size() + rank }
    }

    /// Announces `step`. A rank that finds the step complete sees everything that this rank wrote before.
    #[inline]
    fn announce(&self, step: u32, tag: u32) {
        self.head(self.line_of(step, self.rank())).store(pack(step, tag), Release);
    }

    /// The step and the tag that are currently in the line that `peer` uses for `step`.
    #[inline]
    fn announced(&self, step: u32, peer: usize) -> (u32, u32) {
        unpack(self.head(self.line_of(step, peer)).load(Relaxed))
    }

    /// Whether all peers have announced `step`. No branch depends on a load, so the loads' cache misses
    /// overlap.
    #[inline]
    fn is_complete(&self, step: u32) -> bool {
        self.peers().fold(0, |odd, peer| odd | (self.announced(step, peer).0 ^ step)) == 0
    }

    /// Waits until all peers have announced `step`. This rank must have announced it already.
    #[inline]
    fn wait(&self, step: u32, pace: &mut impl Pace) -> Result<(), Stop> {
        if !pace.spin(|| self.is_complete(step)) {
            // A rank in `idle` waits only for this rank's announcement, not for the step to be complete.
            self.ring_if(IDLER);
            self.wait_until(|| self.is_complete(step), || self.trouble(), WAITER, pace)?;
        }
        self.ring_if(WAITER | IDLER);
        match unpack(self.verdict().load(Relaxed)) {
            (0, 0) => Ok(()),
            // The verdict is for a later step, which a rank that is ahead is waiting in or has yet to
            // announce.
            (first, _) if matches!(first.wrapping_sub(step), 1 | 2) => Ok(()),
            (_, code) => Err(Stop::Trouble(Cause::decode(code))),
        }
    }

    /// Waits until `leader` has announced `step`, which this rank hasn't announced yet.
    fn idle(&self, step: u32, leader: usize, pace: &mut impl Pace) -> Result<(), Stop> {
        let has_announced = || self.announced(step, leader).0 == step;
        if pace.spin(has_announced) {
            Ok(())
        } else {
            self.wait_until(has_announced, || self.trouble(), IDLER, pace)
        }
    }

    /// Returns the verdict's cause, or else a rank that has died, or else one that has left.
    fn trouble(&self) -> Option<Cause> {
        let mut gone = None;
        for (rank, number) in (0..self.size()).zip(0..=u8::MAX) {
            match self.life(rank).load(Acquire) {
                DIED if !matches!(gone, Some(Cause::Died(_))) => gone = Some(Cause::Died(number)),
                LEFT if gone.is_none() => gone = Some(Cause::Left(number)),
                _ => {}
            }
        }
        // Read the verdict last, since a failing rank publishes it and then leaves.
        match self.verdict().load(Acquire) {
            0 => gone,
            verdict => Some(Cause::decode(unpack(verdict).1)),
        }
    }

    /// Makes `step` and all later ones fail. Of several verdicts, the first cause and the earliest step are
    /// kept.
    ///
    /// If a step isn't complete after this, no rank will ever pass it.
    fn publish(&self, step: u32, cause: Cause) {
        let _ = self.verdict().fetch_update(AcqRel, Acquire, |verdict| match unpack(verdict) {
            (0, 0) => Some(pack(step, cause.encode())),
            (first, code) => is_before(step, first).then_some(pack(step, code)),
        });
        fence(SeqCst);
        self.ring();
    }
}

pub(crate) struct Peers {
    last: usize,
    rank: usize,
    size: usize,
}

impl Iterator for Peers {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        let next = if self.last + 1 == self.size { 0 } else { self.last + 1 };
        (next != self.rank).then(|| {
            self.last = next;
            next
        })
    }
}

/// Steps wrap around, and those that are compared lie close together.
fn is_before(step: u32, other: u32) -> bool {
    step.wrapping_sub(other).cast_signed() < 0
}

#[inline]
fn pack(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[inline]
#[expect(clippy::cast_possible_truncation, reason = "the low half is meant")]
fn unpack(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}
