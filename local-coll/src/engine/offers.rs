//! How the ranks of a large call learn whether they can skip staging.
//!
//! In the call's first step each rank says how its data can be reached. One that has to stage has
//! staged its first round by then, so when all do, asking has cost nothing.

use super::{Engine, link::Tray};
use crate::{Error, Result, span::Target};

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
}

impl Offer {
    pub(super) const NOTHING: Self = Self::new(Way::Nothing, 0);
    pub(super) const STAGED: Self = Self::new(Way::Staged, 0);

    pub(super) const fn new(way: Way, input: usize) -> Self {
        Self { way, input, output: 0 }
    }

    /// Bounds are checked anyway. This keeps a damaged offset from leading into another buffer.
    fn checksum(self) -> usize {
        let mix = |sum: usize, word: usize| {
            (sum.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        [self.way as usize, self.input, self.output].into_iter().fold(1, mix)
    }
}

/// What is left to do after the offers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Done,
    /// Stage, and the first round is in the trays.
    Continue,
    /// Stage from the start.
    Restart,
}

impl Engine {
    /// Takes the call's first step. If no rank has to stage, runs `work` on the peers' memory, and
    /// takes a last step, before which no rank may touch its data again.
    ///
    /// `exposed` is what the offer lets the peers write.
    pub(super) fn negotiate(
        &mut self,
        offer: Offer,
        exposed: Target<'_>,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Outcome> {
        let words = [offer.way as usize, offer.input, offer.output, offer.checksum()];
        for (number, word) in words.into_iter().enumerate() {
            self.link.outbox(Tray::Line).set_word(number, word);
        }
        let (error, is_exposed) = match self.link.step() {
            Ok(()) => match self.follow_offers(offer, work) {
                Ok(outcome) => return Ok(outcome),
                Err(error) => (error, true),
            },
            Err(error @ Error::Corrupt { .. }) => (error, true),
            Err(error) => (error, self.link.may_have_been_passed()),
        };
        // The verdict first: a peer must not take what it reads from now on for a result.
        let error = self.fail(error);
        if is_exposed {
            self.member().heap.withdraw(exposed);
        }
        Err(error)
    }

    fn follow_offers(
        &mut self,
        own: Offer,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Outcome> {
        let mut seen = [false; WAYS.len()];
        seen[own.way as usize] = true;
        for rank in self.link.peers() {
            let [way, input, output, checksum] =
                [0, 1, 2, 3].map(|number| self.link.inbox(Tray::Line, rank).word(number));
            let offer = WAYS.get(way).map(|&way| Offer { way, input, output });
            let Some(offer) = offer.filter(|offer| offer.checksum() == checksum) else {
                return Err(Error::Corrupt {
                    reason: format!("rank {rank}'s flag line names no buffer"),
                });
            };
            (self.offers[rank], seen[way]) = (offer, true);
        }
        let [_, staged, shared, swapped, private] = seen;
        if !(shared || swapped || private) {
            return Ok(Outcome::Continue);
        }
        if staged || swapped && (shared || private) {
            return Ok(Outcome::Restart);
        }

        work(self)?;
        self.remote.report(&self.link);
        self.link.step()?;
        let counters = &self.link.member.counters;
        if !private {
            counters.direct_calls.add_one();
        } else if self.remote.agree(&self.link) {
            counters.single_copy_calls.add_one();
        } else {
            return Ok(Outcome::Restart);
        }
        Ok(Outcome::Done)
    }
}
