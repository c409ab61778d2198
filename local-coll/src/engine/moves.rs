//! The one algorithm behind every collective that only moves bytes.

use super::{
    Engine,
    offers::{Offer, Outcome, Way},
    staging::{CACHE_LINE, Staging},
    tuning,
};
use crate::{
    Error, Result,
    kernels::Stores,
    span::{Source, Target},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Pattern {
    /// One rank has one piece for all the others.
    Broadcast,
    /// The same, when it had the last broadcast from its only peer.
    Reply,
    /// Each rank has one piece for the same one.
    Gather,
    /// One rank has another piece for each.
    Scatter,
    /// Each rank has one piece for all the others.
    AllGather,
    /// Each rank has another piece for each.
    AllToAll,
    /// And each piece is replaced by the one that comes back.
    Swap,
}

/// One rank's side of a move.
pub(super) struct Move<'a, O, I> {
    pub(super) pattern: Pattern,
    /// The longest piece of any rank's.
    pub(super) longest: usize,
    /// What the pieces that this rank sends are cut from. Empty if it sends none.
    pub(super) input: Source<'a>,
    /// What the pieces that it receives go to.
    pub(super) output: Target<'a>,
    /// The piece for a rank. This rank's own too, which may lie outside `input`.
    pub(super) outgoing: O,
    /// Where a rank's piece lies in its `input`, and where it goes. This rank's own too.
    pub(super) incoming: I,
}

impl Pattern {
    #[inline(always)]
    fn is_personal(self) -> bool {
        matches!(self, Self::Scatter | Self::AllToAll | Self::Swap)
    }

    #[inline(always)]
    fn is_mutual(self) -> bool {
        matches!(self, Self::Reply | Self::AllGather | Self::AllToAll | Self::Swap)
    }
}

impl Engine {
    #[inline(always)]
    pub(super) fn carry<'a>(
        &mut self,
        work: &Move<'a, impl Fn(usize) -> Source<'a>, impl Fn(usize) -> (usize, Target<'a>)>,
    ) -> Result<()> {
        let (rank, pattern) = (self.link.rank, work.pattern);
        let staging = if pattern.is_personal() {
            Staging::personal(&self.link, work.longest, pattern.is_mutual())
        } else {
            Staging::common(&self.link, work.longest, pattern.is_mutual())
        };
        let stores = tuning::stores(work.output.len(), pattern == Pattern::Swap);
        let stage = |engine: &Self, round| {
            if pattern.is_personal() {
                staging.put_each(&engine.link, round, &work.outgoing);
            } else {
                staging.put(&engine.link, round, work.input);
            }
        };

        let mut outcome = Outcome::Restart;
        if work.longest >= tuning::DIRECT_FROM {
            let offer = self.offer_move(work);
            if offer.way == Way::Staged {
                stage(self, 0);
            }
            let exposed = work.output.only_if(offer.way == Way::Swapped);
            outcome = self.negotiate(offer, exposed, |engine| engine.pull(work, stores))?;
            if outcome == Outcome::Done {
                return Ok(());
            }
        }
        for round in 0..staging.rounds {
            if round > 0 || outcome == Outcome::Restart {
                stage(self, round);
                self.link.step()?;
            }
            staging.receive(&mut self.link);
            for peer in self.link.peers() {
                let arrived = staging.inbox(&self.link, peer);
                staging.cut((work.incoming)(peer).1, round).fill(arrived, stores);
            }
            let own = staging.cut((work.outgoing)(rank), round);
            staging.cut((work.incoming)(rank).1, round).fill(own, stores);
        }
        Ok(())
    }

    fn offer_move<O, I>(&self, work: &Move<'_, O, I>) -> Offer {
        let input = work.input.addresses();
        if input.is_empty() || self.link.size() == 1 {
            Offer::NOTHING
        } else if let Some(offset) = self.member().heap.locate(&input) {
            Offer::new(
                if work.pattern == Pattern::Swap { Way::Swapped } else { Way::Shared },
                offset,
            )
        } else if self.remote.is_on
            && tuning::is_single_copy_better(work.pattern, work.longest, self.link.size())
        {
            Offer::new(Way::Private, input.start)
        } else {
            Offer::STAGED
        }
    }

    /// Fetches every piece from where its sender has it.
    fn pull<'a>(
        &mut self,
        work: &Move<'a, impl Fn(usize) -> Source<'a>, impl Fn(usize) -> (usize, Target<'a>)>,
        stores: Stores,
    ) -> Result<()> {
        let rank = self.link.rank;
        (work.incoming)(rank).1.fill((work.outgoing)(rank), stores);
        for peer in self.link.peers() {
            let (Offer { way, input, .. }, (from, target)) =
                (self.offers[peer], (work.incoming)(peer));
            let (start, len) = (input.saturating_add(from), target.len());
            match way {
                _ if len == 0 => {}
                Way::Private => self.remote.read(&self.link, peer, start, target),
                Way::Shared | Way::Swapped => {
                    self.windows.reach(peer, start, len)?;
                    let theirs = self.windows.share(peer).part(start, len);
                    if way == Way::Shared {
                        target.fill(theirs.source(), stores);
                    } else {
                        // Each of the two takes one half.
                        let half = len.div_ceil(2).next_multiple_of(CACHE_LINE);
                        let which = usize::from(rank > peer);
                        target.nth(which, half).swap(theirs.nth(which, half));
                    }
                }
                Way::Nothing | Way::Staged => {
                    return Err(Error::Corrupt {
                        reason: format!("rank {peer} offered nothing to read"),
                    });
                }
            }
        }
        Ok(())
    }
}
