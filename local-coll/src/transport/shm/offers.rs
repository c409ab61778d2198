//! How the ranks of a large call learn whether they can skip staging.
//!
//! In the call's first step, each rank makes an *offer*: how its data can be reached, and how many strips it
//! wants. A rank that has to stage has already staged its first round by then. So if all ranks stage with the
//! same number of strips, the offers cost no extra step.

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

/// How peers can reach a rank's data. `input` and `output` are offsets in the rank's share of the heap,
/// except that `input` is an address for [`Way::Private`].
#[derive(Debug, Clone, Copy)]
pub(super) struct Offer {
    pub(super) way: Way,
    pub(super) input: usize,
    pub(super) output: usize,
    /// How many strips the rank wants. The call uses the largest number that any rank wants.
    pub(super) strips: usize,
}

impl Offer {
    pub(super) const NOTHING: Self = Self::new(Way::Nothing, 0);
    pub(super) const STAGED: Self = Self::new(Way::Staged, 0);

    pub(super) const fn new(way: Way, input: usize) -> Self {
        Self { way, input, output: 0, strips: 1 }
    }

    /// Detects a corrupt offset that points into another buffer, which the bounds checks would miss.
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
    /// The call must be staged in `strips` strips. `has_begun` means that the first round has already
    /// arrived.
    Staged {
        strips: usize,
        has_begun: bool,
    },
}

impl Shm {
    /// Chooses this rank's threads for a call with `pieces` pieces of up to `longest` bytes, and returns how
    /// many strips to ask for. The choice depends on nothing else that differs between ranks with the same
    /// cores.
    pub(super) fn wish(&mut self, longest: usize, pieces: usize) -> usize {
        let limit = self.link.strips.most.min(longest / tuning::LEAST_STRIP);
        self.team.begin(longest.saturating_mul(pieces), limit)
    }

    /// Exchanges offers in the call's first step. If no rank has to stage, runs `work` on the peers' memory
    /// with the agreed number of strips, and takes a final step. No rank may touch its data again before that
    /// step.
    ///
    /// `exposed` is the memory that the offer lets the peers write.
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
        // Publish the failure before withdrawing the memory, so that no peer mistakes what it then reads for
        // a result.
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
