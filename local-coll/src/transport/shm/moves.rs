//! The one algorithm behind every collective that only moves bytes.

use std::mem;

use super::{
    Link, Shm,
    offers::{Offer, Outcome, Way},
    staging::{CACHE_LINE, Staging},
    strips::{Strip, Strips},
    tuning,
};
use crate::{
    Error, Result,
    call::{self, Kind},
    kernels::Stores,
    memory::{
        Memory,
        span::{Source, Target},
    },
};

type Move<'p, 'a> = call::Move<'p, Source<'a>, Target<'a>>;

/// A move that goes through staging.
#[derive(Clone, Copy)]
struct Staged<'p, 'a> {
    work: Move<'p, 'a>,
    strips: Strips,
    staging: Staging,
}

impl<'p, 'a> Staged<'p, 'a> {
    /// `is_mutual` means that each rank receives a piece for each one that it sends.
    #[inline(always)]
    fn new(link: &Link, work: Move<'p, 'a>, strips: Strips, is_mutual: bool) -> Self {
        let staging = match work.is_personal() {
            true => Staging::personal(link, strips, strips.len, is_mutual),
            false => Staging::common(link, strips, is_mutual),
        };
        Self { work, strips, staging }
    }

    #[inline(always)]
    fn put(&self, link: &Link, strip: Strip, round: usize) {
        let (Self { work, strips, .. }, staging) = (self, self.staging.of(strip));
        match work.is_personal() {
            true => staging.put_each(link, round, |to| strips.cut(work.outgoing(to), strip)),
            false => staging.put(link, round, strips.cut(work.sent, strip)),
        }
    }

    /// Copies the data of `round` to the output, and stages the next round.
    #[inline(always)]
    fn take(&self, link: &Link, strip: Strip, round: usize) {
        let (Self { work, strips, .. }, staging) = (self, self.staging.of(strip));
        let target = |from| staging.cut(strips.cut(work.incoming(from), strip), round);
        for peer in link.peers() {
            target(peer).fill(staging.inbox(link, peer), stores(work));
        }
        let own = staging.cut(strips.cut(work.outgoing(link.rank), strip), round);
        target(link.rank).fill(own, stores(work));
        if round + 1 < staging.rounds {
            self.put(link, strip, round + 1);
        }
    }
}

#[inline(always)]
fn stores(work: &Move<'_, '_>) -> Stores {
    tuning::stores(work.output.len(), work.swaps())
}

impl Shm {
    #[inline(always)]
    pub(super) fn carry(&mut self, work: Move<'_, '_>) -> Result<()> {
        let is_mutual = match work.call.kind {
            Kind::Gather | Kind::Scatter => false,
            // Two ranks that alternate as the root can write to the mailboxes that they have just read, if
            // all the data fits.
            Kind::Broadcast => {
                mem::replace(&mut self.last_root, work.call.root) != work.call.root
                    && self.link.size() == 2
                    && work.longest <= 2 * self.link.control.staging().mailbox_len
            }
            _ => true,
        };
        if work.longest >= tuning::DIRECT_FROM {
            return self.carry_large(work, is_mutual);
        }
        self.carry_staged(
            &Staged::new(&self.link, work, Strips::whole(work.longest), is_mutual),
            false,
        )
    }

    fn carry_large(&mut self, work: Move<'_, '_>, is_mutual: bool) -> Result<()> {
        let pieces = if work.call.kind == Kind::Broadcast { 1 } else { self.link.size() };
        let strips = self.wish(work.longest, pieces);
        let staged = |link: &Link, count| {
            Staged::new(link, work, Strips::new(count, work.longest), is_mutual)
        };
        let offer = self.offer_move(&work, strips);
        if offer.way == Way::Staged && self.link.has_staging_for(strips) {
            let first = staged(&self.link, strips);
            first.strips.each(&self.team, |strip| first.put(&self.link, strip, 0));
        }
        let exposed = work.output.only_if(offer.way == Way::Swapped);
        match self.negotiate(offer, exposed, |shm, strips| shm.pull(&work, strips))? {
            Outcome::Done => Ok(()),
            Outcome::Staged { strips, has_begun } => {
                self.carry_staged(&staged(&self.link, strips), has_begun)
            }
        }
    }

    /// Runs a move through staging. `has_begun` means that the first round has already arrived.
    #[inline(always)]
    fn carry_staged(&mut self, staged: &Staged<'_, '_>, has_begun: bool) -> Result<()> {
        let Self { link, team, .. } = self;
        if !has_begun {
            staged.strips.each(
                team,
                #[inline(always)]
                |strip| staged.put(link, strip, 0),
            );
        }
        for round in 0..staged.staging.rounds {
            if round > 0 || !has_begun {
                link.step()?;
            }
            staged.staging.receive(link);
            staged.strips.each(
                team,
                #[inline(always)]
                |strip| staged.take(link, strip, round),
            );
        }
        Ok(())
    }

    fn offer_move(&self, work: &Move<'_, '_>, strips: usize) -> Offer {
        let (input, size) = (work.sent.addresses(), self.link.size());
        let offer = if input.is_empty() || size == 1 {
            Offer::NOTHING
        } else if let Some(offset) = self.link.member.heap.locate(&input) {
            Offer::new(if work.swaps() { Way::Swapped } else { Way::Shared }, offset)
        } else if self.remote.is_on && strips == 1 && tuning::is_single_copy_better(work, size) {
            Offer::new(Way::Private, input.start)
        } else {
            Offer::STAGED
        };
        Offer { strips, ..offer }
    }

    /// Copies every piece directly from its sender's memory.
    fn pull(&mut self, work: &Move<'_, '_>, strips: usize) -> Result<()> {
        let Self { link, offers, windows, team, remote, .. } = self;
        let start = |peer: usize| offers[peer].input.saturating_add(work.origin(peer));
        for peer in link.peers() {
            let target = work.incoming(peer);
            match offers[peer].way {
                _ if target.is_empty() => {}
                Way::Private => remote.read(link, peer, start(peer), target),
                Way::Shared | Way::Swapped => windows.reach(peer, start(peer), target.len())?,
                Way::Nothing | Way::Staged => {
                    return Err(Error::Corrupt {
                        reason: format!("rank {peer} offered nothing to read"),
                    });
                }
            }
        }
        let (rank, stores, all) = (link.rank, stores(work), Strips::new(strips, work.longest));
        all.each(team, |strip| {
            all.cut(work.incoming(rank), strip).fill(all.cut(work.outgoing(rank), strip), stores);
            for peer in link.peers() {
                let target = work.incoming(peer);
                let theirs = windows.share(peer).part(start(peer), target.len());
                let (target, theirs) = (all.cut(target, strip), all.cut(theirs, strip));
                match offers[peer].way {
                    Way::Shared => target.fill(theirs.source(), stores),
                    Way::Swapped => {
                        // Each of the two takes one half.
                        let half = target.len().div_ceil(2).next_multiple_of(CACHE_LINE);
                        let which = usize::from(rank > peer);
                        target.nth(which, half).swap(theirs.nth(which, half));
                    }
                    _ => {}
                }
            }
        });
        Ok(())
    }
}
