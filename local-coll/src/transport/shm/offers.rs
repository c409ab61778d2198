//! How the ranks of a large call learn whether they can skip staging.
//!
//! In the call's first step each rank says how its data can be reached, and how many strips it wants. One that has to stage has
//! staged its first round by then, so when all do so alike, asking has cost nothing.

use super::{Shm, link::Tray, tuning};
use crate::{Error, Result, memory::span::Target, threads::MAX_THREADS};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    /// No peer needs anything from this rank.
    Nothing,
    Staged,
    /// In a group buffer.
    Shared,
    /// In a group buffer that is the output too, so pieces must be swapped.
    Swapped,
    /// In memory that the kernel can copy from.
    Private,
}

const WAYS: [Way; 5] = [Way::Nothing, Way::Staged, Way::Shared, Way::Swapped, Way::Private];

/// Offsets in the rank's share, or for [`Way::Private`] an address.
#[derive(Debug, Clone, Copy)]
pub(super) struct Offer {
    pub(super) way: Way,
    pub(super) input: usize,
    pub(super) output: usize,
    /// How many the rank wants. The call gets the most that any rank does.
    pub(super) strips: usize,
}

impl Offer {
    pub(super) const NOTHING: Self = Self::new(Way::Nothing, 0);
    pub(super) const STAGED: Self = Self::new(Way::Staged, 0);

    pub(super) const fn new(way: Way, input: usize) -> Self {
        Self { way, input, output: 0, strips: 1 }
    }

    /// Bounds are checked anyway. This keeps a damaged offset from leading into another buffer.
    fn checksum(self) -> usize {
        let mix = |sum: usize, word: usize| {
            (sum.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        [self.way as usize, self.input, self.output, self.strips].into_iter().fold(1, mix)
    }
}

/// What is left to do after the offers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Done,
    /// Stage in so many strips. If that `has_begun`, the first round has arrived.
    Staged {
        strips: usize,
        has_begun: bool,
    },
}

impl Shm {
    /// Chooses this rank's threads for a call with so many `pieces` of up to `longest` bytes, and says how many
    /// strips they want. It depends on nothing else that differs between ranks with the same cores.
    pub(super) fn wish(&mut self, longest: usize, pieces: usize) -> usize {
        let limit = self.link.strips.most.min(longest / tuning::LEAST_STRIP);
        self.team.begin(longest.saturating_mul(pieces), limit)
    }

    /// Takes the call's first step. If no rank has to stage, runs `work` on the peers' memory in so many strips, and
    /// takes a last step, before which no rank may touch its data again.
    ///
    /// `exposed` is what the offer lets the peers write.
    pub(super) fn negotiate(
        &mut self,
        offer: Offer,
        exposed: Target<'_>,
        work: impl FnOnce(&mut Self, usize) -> Result<()>,
    ) -> Result<Outcome> {
        let words = [offer.way as usize, offer.input, offer.output, offer.strips, offer.checksum()];
        for (number, word) in words.into_iter().enumerate() {
            self.link.outbox(Tray::Line).set_word(number, word);
        }
        let (error, is_exposed) = match self.link.step() {
            Ok(()) => match self.follow_offers(offer, work) {
                Ok(outcome) => return self.prepare(outcome),
                Err(error) => (error, true),
            },
            Err(error @ Error::Corrupt { .. }) => (error, true),
            Err(error) => (error, self.link.may_have_been_passed()),
        };
        // The verdict first: a peer must not take what it reads from now on for a result.
        let error = self.link.fail(error);
        if is_exposed {
            self.link.member.heap.withdraw(exposed);
        }
        Err(error)
    }

    fn prepare(&mut self, mut outcome: Outcome) -> Result<Outcome> {
        if let Outcome::Staged { strips, .. } = &mut outcome {
            *strips = self.link.make_staging_for(*strips)?;
        }
        if !self.team.is_alone() && !matches!(outcome, Outcome::Staged { strips: 1, .. }) {
            self.link.member.counters.threaded_calls.add_one();
        }
        Ok(outcome)
    }

    fn follow_offers(
        &mut self,
        own: Offer,
        work: impl FnOnce(&mut Self, usize) -> Result<()>,
    ) -> Result<Outcome> {
        let mut seen = [false; WAYS.len()];
        let (mut most, mut are_alike) = (own.strips, true);
        seen[own.way as usize] = true;
        for rank in self.link.peers() {
            let [way, input, output, strips, checksum] =
                [0, 1, 2, 3, 4].map(|number| self.link.inbox(Tray::Line, rank).word(number));
            let offer = WAYS.get(way).map(|&way| Offer { way, input, output, strips });
            let Some(offer) =
                offer.filter(|it| it.checksum() == checksum && (1..=MAX_THREADS).contains(&strips))
            else {
                return Err(Error::Corrupt {
                    reason: format!("rank {rank}'s flag line names no buffer"),
                });
            };
            (self.offers[rank], seen[way]) = (offer, true);
            (most, are_alike) = (most.max(strips), are_alike && strips == own.strips);
        }
        let [_, staged, shared, swapped, private] = seen;
        let restart = Outcome::Staged { strips: most, has_begun: false };
        if !(shared || swapped || private) {
            let has_begun = are_alike && self.link.has_staging_for(most);
            return Ok(Outcome::Staged { strips: most, has_begun });
        }
        if staged || swapped && (shared || private) {
            return Ok(restart);
        }

        work(self, most)?;
        self.remote.report(&self.link);
        self.link.step()?;
        let counters = &self.link.member.counters;
        if !private {
            counters.direct_calls.add_one();
        } else if self.remote.agree(&self.link) {
            counters.single_copy_calls.add_one();
        } else {
            return Ok(restart);
        }
        Ok(Outcome::Done)
    }
}
