//! The algorithms that reduce. Each folds all ranks' values in rank order and in one pass, so they
//! all give the same bits.

use std::iter;

use super::{
    Engine,
    offers::{Offer, Outcome, Way},
    staging::{CACHE_LINE, Staging},
    tuning,
};
use crate::{
    Result,
    kernels::{Kernel, Stores},
    span::{Source, Target, fold},
};

/// Who gets the result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Receivers {
    All,
    Root(usize),
    /// Each rank gets its own part.
    Owners,
}

impl Receivers {
    /// Whether that rank gets all of it.
    #[inline(always)]
    fn include(self, rank: usize) -> bool {
        self == Self::All || self == Self::Root(rank)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Reduction<'a> {
    pub(super) kernel: Kernel,
    pub(super) receivers: Receivers,
    pub(super) input: Source<'a>,
    /// Empty on a rank that gets nothing.
    pub(super) output: Target<'a>,
    pub(super) stores: Stores,
}

impl<'a> Reduction<'a> {
    /// The length of the part that each rank folds. The last ones may be shorter, or empty.
    #[inline(always)]
    fn part_len(self, size: usize) -> usize {
        match self.receivers {
            Receivers::Owners => self.input.len() / size,
            _ => self.input.len().div_ceil(size).next_multiple_of(CACHE_LINE),
        }
    }

    /// Where this rank keeps the part that it folds.
    #[inline(always)]
    fn own_output(self, rank: usize, part_len: usize) -> Target<'a> {
        if self.receivers == Receivers::Owners {
            self.output
        } else {
            self.output.nth(rank, part_len)
        }
    }
}

impl Engine {
    #[inline(always)]
    pub(super) fn combine(&mut self, work: Reduction<'_>) -> Result<()> {
        if work.receivers != Receivers::Owners && work.input.len() <= self.whole_until {
            self.combine_whole(work)
        } else {
            self.combine_by_parts(work)
        }
    }

    /// Each receiver folds everything: the most reading, but only one step a round.
    #[inline(always)]
    fn combine_whole(&mut self, work: Reduction<'_>) -> Result<()> {
        let (rank, size) = (self.link.rank, self.link.size());
        let staging =
            Staging::common(&self.link, work.input.len(), work.receivers == Receivers::All);
        let sent = work.input.only_if(work.receivers != Receivers::Root(rank));
        let outcome = self.try_directly(work, |engine| staging.put(&engine.link, 0, sent))?;
        if outcome == Outcome::Done {
            return Ok(());
        }
        for round in 0..staging.rounds {
            if round > 0 || outcome == Outcome::Restart {
                staging.put(&self.link, round, sent);
                self.link.step()?;
            }
            staging.receive(&mut self.link);
            let (own, output) = (staging.cut(work.input, round), staging.cut(work.output, round));
            let source = |from| if from == rank { own } else { staging.inbox(&self.link, from) };
            fold(work.kernel, (0..size).map(source), iter::once(output), output.len(), work.stores);
        }
        Ok(())
    }

    /// Each rank folds one part. The result goes back in the mailboxes that brought the inputs.
    fn combine_by_parts(&mut self, work: Reduction<'_>) -> Result<()> {
        let (rank, size) = (self.link.rank, self.link.size());
        let part_len = work.part_len(size);
        let staging = Staging::personal(&self.link, part_len, true);
        let part = |owner| work.input.nth(owner, part_len);
        let outcome = self.try_directly(work, |engine| staging.put_each(&engine.link, 0, part))?;
        if outcome == Outcome::Done {
            return Ok(());
        }
        let is_result_sent = work.receivers != Receivers::Owners;
        for round in 0..staging.rounds {
            if round > 0 || outcome == Outcome::Restart {
                staging.put_each(&self.link, round, part);
                self.link.step()?;
            }
            staging.receive(&mut self.link);
            let (link, own) = (&self.link, staging.cut(part(rank), round));
            let sources =
                (0..size).map(|from| if from == rank { own } else { staging.inbox(link, from) });
            let receivers = link.peers().filter(|&peer| work.receivers.include(peer));
            let kept = staging.cut(work.own_output(rank, part_len), round);
            let targets = iter::once(kept).chain(receivers.map(|peer| staging.outbox(link, peer)));
            let stores = if is_result_sent { Stores::Cached } else { work.stores };
            fold(work.kernel, sources, targets, own.len(), stores);

            if is_result_sent {
                self.link.step()?;
                staging.receive(&mut self.link);
                for peer in self.link.peers() {
                    let target = staging.cut(work.output.nth(peer, part_len), round);
                    target.fill(staging.inbox(&self.link, peer), work.stores);
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn try_directly(&mut self, work: Reduction<'_>, stage: impl Fn(&Self)) -> Result<Outcome> {
        if work.input.len() < tuning::DIRECT_FROM {
            return Ok(Outcome::Restart);
        }
        self.offer_reduction(work, &stage)
    }

    fn offer_reduction(&mut self, work: Reduction<'_>, stage: &dyn Fn(&Self)) -> Result<Outcome> {
        let exposed = work.output.only_if(work.receivers != Receivers::Owners);
        let heap = &self.member().heap;
        let offer = heap.locate(&work.input.addresses()).and_then(|input| {
            let output = match exposed.addresses() {
                none if none.is_empty() => 0,
                same if same == work.input.addresses() => input,
                other => heap.locate(&other)?,
            };
            Some(Offer { way: Way::Shared, input, output })
        });
        if offer.is_none() {
            stage(self);
        }
        let exposed = exposed.only_if(offer.is_some());
        self.negotiate(offer.unwrap_or(Offer::STAGED), exposed, |engine| {
            engine.combine_directly(work)
        })
    }

    /// Folds this rank's part straight from every input into every output.
    fn combine_directly(&mut self, work: Reduction<'_>) -> Result<()> {
        let (rank, size) = (self.link.rank, self.link.size());
        let part_len = work.part_len(size);
        for peer in self.link.peers() {
            let Offer { input, output, .. } = self.offers[peer];
            self.windows.reach(peer, input.max(output), work.input.len())?;
        }
        let theirs = |peer, offset| {
            self.windows.share(peer).part(offset, work.input.len()).nth(rank, part_len)
        };
        let own = work.input.nth(rank, part_len);
        let sources = (0..size).map(|from| {
            if from == rank { own } else { theirs(from, self.offers[from].input).source() }
        });
        let receivers = self.link.peers().filter(|&peer| work.receivers.include(peer));
        let targets = receivers.map(|peer| theirs(peer, self.offers[peer].output));
        let targets = iter::once(work.own_output(rank, part_len)).chain(targets);
        let stores = match (work.receivers, work.stores) {
            (Receivers::All, Stores::Cached) => tuning::spreading(own.len(), self.link.is_amd),
            (_, stores) => stores,
        };
        fold(work.kernel, sources, targets, own.len(), stores);
        Ok(())
    }
}
