//! The reduction algorithms. Each folds all ranks' values in rank order and in one pass, so they all give the
//! same bits, however a call is split.

use std::iter;

use super::{
    Link, Shm,
    offers::{Offer, Outcome, Way},
    staging::{CACHE_LINE, Staging},
    strips::{Strip, Strips},
    tuning,
};
use crate::{
    Result,
    call::{self, Kind},
    kernels::Stores,
    memory::{
        Memory,
        span::{Source, Target, fold},
    },
};

type Reduction<'a> = call::Reduction<Source<'a>, Target<'a>>;

#[inline(always)]
fn stores(work: &Reduction<'_>) -> Stores {
    tuning::stores(work.input.len(), work.is_in_place)
}

/// The algorithm in which each receiver folds the whole input. It reads the most, but takes one step per
/// round.
#[derive(Clone, Copy)]
struct Whole<'a> {
    work: Reduction<'a>,
    strips: Strips,
    staging: Staging,
}

impl<'a> Whole<'a> {
    #[inline(always)]
    fn new(link: &Link, work: Reduction<'a>, strips: Strips) -> Self {
        Self {
            work,
            strips,
            staging: Staging::common(link, strips, work.call.kind == Kind::AllReduce),
        }
    }

    #[inline(always)]
    fn put(&self, link: &Link, strip: Strip, round: usize) {
        let Reduction { call, input, .. } = self.work;
        let sent = input.only_if(call.kind != Kind::Reduce || call.root != link.rank);
        self.staging.of(strip).put(link, round, self.strips.cut(sent, strip));
    }

    /// Folds what has arrived in a round, and stages the next.
    #[inline(always)]
    fn fold(&self, link: &Link, strip: Strip, round: usize) {
        let (Self { work, strips, .. }, staging) = (self, self.staging.of(strip));
        let own = staging.cut(strips.cut(work.input, strip), round);
        let output = staging.cut(strips.cut(work.output, strip), round);
        let source = |from| if from == link.rank { own } else { staging.inbox(link, from) };
        fold(
            work.kernel,
            (0..link.size()).map(source),
            iter::once(output),
            output.len(),
            stores(work),
        );
        if round + 1 < staging.rounds {
            self.put(link, strip, round + 1);
        }
    }
}

/// The algorithm in which each rank folds one part of each strip. The results go back through the mailboxes
/// that brought the inputs.
#[derive(Clone, Copy)]
struct ByParts<'a> {
    work: Reduction<'a>,
    strips: Strips,
    /// The last parts may be shorter, or empty.
    part_len: usize,
    staging: Staging,
}

impl<'a> ByParts<'a> {
    #[inline(always)]
    fn new(link: &Link, work: Reduction<'a>, strips: Strips) -> Self {
        let part_len = match work.call.kind {
            Kind::ReduceScatter => strips.len,
            _ => strips.len.div_ceil(link.size()).next_multiple_of(CACHE_LINE),
        };
        Self { work, strips, part_len, staging: Staging::personal(link, strips, part_len, true) }
    }

    #[inline(always)]
    fn is_result_sent(&self) -> bool {
        self.work.call.kind != Kind::ReduceScatter
    }

    /// The part that rank `owner` folds, of an input or of an output of the same length. Where possible a
    /// strip is one contiguous range, since the caller's own threads most likely wrote the data that way.
    #[inline(always)]
    fn part<M: Memory>(&self, all: M, strip: Strip, owner: usize) -> M {
        match self.is_result_sent() {
            true => self.strips.cut(all, strip).nth(owner, self.part_len),
            false => self.strips.cut(all.nth(owner, self.work.call.bytes), strip),
        }
    }

    /// Where this rank keeps the part that it folds.
    #[inline(always)]
    fn kept(&self, strip: Strip, rank: usize) -> Target<'a> {
        self.part(self.work.output, strip, if self.is_result_sent() { rank } else { 0 })
    }

    #[inline(always)]
    fn put(&self, link: &Link, strip: Strip, round: usize) {
        if round < self.staging.rounds {
            self.staging
                .of(strip)
                .put_each(link, round, |owner| self.part(self.work.input, strip, owner));
        }
    }

    #[inline(always)]
    fn fold(&self, link: &Link, strip: Strip, round: usize) {
        let (work, staging, rank) = (&self.work, self.staging.of(strip), link.rank);
        let own = staging.cut(self.part(work.input, strip, rank), round);
        let source = |from| if from == rank { own } else { staging.inbox(link, from) };
        let receivers = link.peers().filter(|&peer| work.is_all_for(peer));
        let kept = staging.cut(self.kept(strip, rank), round);
        let targets = iter::once(kept).chain(receivers.map(|peer| staging.outbox(link, peer)));
        let stores = if self.is_result_sent() { Stores::Cached } else { stores(work) };
        fold(work.kernel, (0..link.size()).map(source), targets, own.len(), stores);
        if !self.is_result_sent() {
            self.put(link, strip, round + 1);
        }
    }

    /// Copies the peers' results of `round` to the output, and stages the next round.
    #[inline(always)]
    fn collect(&self, link: &Link, strip: Strip, round: usize) {
        let staging = self.staging.of(strip);
        for peer in link.peers() {
            let target = staging.cut(self.part(self.work.output, strip, peer), round);
            target.fill(staging.inbox(link, peer), stores(&self.work));
        }
        self.put(link, strip, round + 1);
    }
}

impl Shm {
    #[inline(always)]
    pub(super) fn combine(&mut self, work: Reduction<'_>) -> Result<()> {
        if work.input.len() >= tuning::DIRECT_FROM {
            return self.combine_large(work);
        }
        self.combine_staged(work, Strips::whole(work.call.bytes), false)
    }

    #[inline(always)]
    fn folds_whole(&self, work: &Reduction<'_>, strips: Strips) -> bool {
        let until = if strips.are_many() {
            tuning::whole_strips_until(self.link.size())
        } else {
            self.whole_until
        };
        work.call.kind != Kind::ReduceScatter && strips.len <= until
    }

    fn combine_large(&mut self, work: Reduction<'_>) -> Result<()> {
        let pieces = if work.call.kind == Kind::ReduceScatter { self.link.size() } else { 1 };
        let (count, exposed) = (
            self.wish(work.call.bytes, pieces),
            work.output.only_if(work.call.kind != Kind::ReduceScatter),
        );
        let (Self { link, team, .. }, strips) = (&*self, Strips::new(count, work.call.bytes));
        let shared = link.member.heap.locate(&work.input.addresses()).and_then(|input| {
            let output = match exposed.addresses() {
                none if none.is_empty() => 0,
                same if same == work.input.addresses() => input,
                other => link.member.heap.locate(&other)?,
            };
            Some(Offer { output, ..Offer::new(Way::Shared, input) })
        });
        if shared.is_none() && link.has_staging_for(count) {
            if self.folds_whole(&work, strips) {
                let whole = Whole::new(link, work, strips);
                strips.each(team, |strip| whole.put(link, strip, 0));
            } else {
                let parts = ByParts::new(link, work, strips);
                strips.each(team, |strip| parts.put(link, strip, 0));
            }
        }
        let offer = Offer { strips: count, ..shared.unwrap_or(Offer::STAGED) };
        let directly =
            |shm: &mut Self, count| shm.combine_directly(work, Strips::new(count, work.call.bytes));
        match self.negotiate(offer, exposed.only_if(shared.is_some()), directly)? {
            Outcome::Done => Ok(()),
            Outcome::Staged { strips, has_begun } => {
                self.combine_staged(work, Strips::new(strips, work.call.bytes), has_begun)
            }
        }
    }

    /// Runs a reduction through staging. `has_begun` means that the first round has already arrived.
    #[inline(always)]
    fn combine_staged(
        &mut self,
        work: Reduction<'_>,
        strips: Strips,
        has_begun: bool,
    ) -> Result<()> {
        if !self.folds_whole(&work, strips) {
            return self.combine_by_parts(work, strips, has_begun);
        }
        let Self { link, team, .. } = self;
        let whole = Whole::new(link, work, strips);
        if !has_begun {
            strips.each(
                team,
                #[inline(always)]
                |strip| whole.put(link, strip, 0),
            );
        }
        for round in 0..whole.staging.rounds {
            if round > 0 || !has_begun {
                link.step()?;
            }
            whole.staging.receive(link);
            strips.each(
                team,
                #[inline(always)]
                |strip| whole.fold(link, strip, round),
            );
        }
        Ok(())
    }

    #[inline(always)]
    fn combine_by_parts(
        &mut self,
        work: Reduction<'_>,
        strips: Strips,
        has_begun: bool,
    ) -> Result<()> {
        let Self { link, team, .. } = self;
        let parts = ByParts::new(link, work, strips);
        if !has_begun {
            strips.each(
                team,
                #[inline(always)]
                |strip| parts.put(link, strip, 0),
            );
        }
        for round in 0..parts.staging.rounds {
            if round > 0 || !has_begun {
                link.step()?;
            }
            parts.staging.receive(link);
            strips.each(
                team,
                #[inline(always)]
                |strip| parts.fold(link, strip, round),
            );
            if parts.is_result_sent() {
                link.step()?;
                parts.staging.receive(link);
                strips.each(
                    team,
                    #[inline(always)]
                    |strip| parts.collect(link, strip, round),
                );
            }
        }
        Ok(())
    }

    /// Folds this rank's parts straight from every input into every output.
    fn combine_directly(&mut self, work: Reduction<'_>, strips: Strips) -> Result<()> {
        let Self { link, team, offers, windows, .. } = self;
        for peer in link.peers() {
            let Offer { input, output, .. } = offers[peer];
            windows.reach(peer, input.max(output), work.input.len())?;
        }
        let (rank, parts) = (link.rank, ByParts::new(link, work, strips));
        strips.each(team, |strip| {
            let theirs = |peer, offset| {
                parts.part(windows.share(peer).part(offset, work.input.len()), strip, rank)
            };
            let own = parts.part(work.input, strip, rank);
            let source =
                |from| if from == rank { own } else { theirs(from, offers[from].input).source() };
            let receivers = link.peers().filter(|&peer| work.is_all_for(peer));
            let targets = receivers.map(|peer| theirs(peer, offers[peer].output));
            let targets = iter::once(parts.kept(strip, rank)).chain(targets);
            let stores = match (work.call.kind, stores(&work)) {
                (Kind::AllReduce, Stores::Cached) => tuning::spreading(own.len(), link.is_amd),
                (_, stores) => stores,
            };
            fold(work.kernel, (0..link.size()).map(source), targets, own.len(), stores);
        });
        Ok(())
    }
}
