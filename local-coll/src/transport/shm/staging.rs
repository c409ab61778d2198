//! Chooses the shared memory that a call's pieces pass through, and splits those that don't fit into rounds.

use super::{
    control::PAYLOAD,
    link::{Link, Tray},
    strips::{Strip, Strips},
    tuning,
};
use crate::{
    kernels::Stores,
    memory::{
        Memory,
        span::{Source, Span, Target},
    },
};

pub(super) const CACHE_LINE: usize = 64;

/// A piece that goes one way is cut into this many rounds, so that its receivers copy one while its sender
/// stages the next. A round shorter than the minimums below isn't worth its step.
const ONE_WAY_ROUNDS: usize = 8;
const LEAST_ROUND: usize = 16 << 10;
const LEAST_ROUND_OF_STRIPS: usize = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Area {
    /// One piece, which all peers read, in the flag line or in a slot.
    Line,
    Slot,
    /// A piece for each rank, side by side in the flag line.
    Packed,
    Mailboxes,
}

/// Each *round* carries the next `width` bytes of every piece.
#[derive(Debug, Clone, Copy)]
pub(super) struct Staging {
    area: Area,
    width: usize,
    pub(super) rounds: usize,
    stores: Stores,
    strip: Strip,
}

impl Staging {
    /// Staging for ranks that send all their peers the same piece. `is_mutual` means that each also receives
    /// one.
    #[inline(always)]
    pub(super) fn common(link: &Link, strips: Strips, is_mutual: bool) -> Self {
        let (longest, layout) = (strips.len, link.layout(strips.are_many()));
        if longest <= PAYLOAD && !strips.are_many() {
            Self::in_line(Area::Line, longest)
        } else if link.size() == 2 && (is_mutual || longest < tuning::LEAST_STREAMED) {
            Self::in_rounds(link, Area::Mailboxes, longest, layout.mailbox_len, is_mutual)
        } else {
            let least = if strips.are_many() { LEAST_ROUND_OF_STRIPS } else { LEAST_ROUND };
            let short = (longest / ONE_WAY_ROUNDS).next_multiple_of(CACHE_LINE).max(least);
            let width = if is_mutual { layout.slot_len } else { short.min(layout.slot_len) };
            Self::in_rounds(link, Area::Slot, longest, width, false)
        }
    }

    /// Staging for ranks that send each peer a different piece, of up to `longest` bytes in each strip.
    #[inline(always)]
    pub(super) fn personal(link: &Link, strips: Strips, longest: usize, is_mutual: bool) -> Self {
        if longest.saturating_mul(link.size()) <= PAYLOAD && !strips.are_many() {
            Self::in_line(Area::Packed, longest)
        } else {
            let width = link.layout(strips.are_many()).mailbox_len;
            Self::in_rounds(link, Area::Mailboxes, longest, width, is_mutual)
        }
    }

    /// The same staging, for one strip.
    #[inline(always)]
    pub(super) fn of(self, strip: Strip) -> Self {
        Self { strip, ..self }
    }

    #[inline(always)]
    fn in_line(area: Area, width: usize) -> Self {
        Self { area, width, rounds: 1, stores: Stores::Cached, strip: None }
    }

    /// If `are_traded`, the cache lines are in this core's cache when it writes them. Otherwise a peer has
    /// them.
    #[inline(always)]
    fn in_rounds(link: &Link, area: Area, longest: usize, width: usize, are_traded: bool) -> Self {
        let stores =
            if are_traded { Stores::Cached } else { tuning::overwriting(longest, link.is_amd) };
        let rounds = if longest <= width { 1 } else { longest.div_ceil(width) };
        Self { area, width, rounds, stores, strip: None }
    }

    /// The part of `piece` that `round` carries.
    #[inline(always)]
    pub(super) fn cut<const W: bool>(self, piece: Span<'_, W>, round: usize) -> Span<'_, W> {
        piece.nth(round, self.width)
    }

    /// Stages a round of a common piece.
    #[inline(always)]
    pub(super) fn put(self, link: &Link, round: usize, piece: Source<'_>) {
        if let Some(peer) = link.peers().next() {
            self.outbox(link, peer).fill(self.cut(piece, round), self.stores);
        }
    }

    /// Stages a round of each peer's piece.
    #[inline(always)]
    pub(super) fn put_each<'a>(
        self,
        link: &Link,
        round: usize,
        piece: impl Fn(usize) -> Source<'a>,
    ) {
        for peer in link.peers() {
            self.outbox(link, peer).fill(self.cut(piece(peer), round), self.stores);
        }
    }

    /// Must be called after each step that carried a round.
    #[inline(always)]
    pub(super) fn receive(self, link: &mut Link) {
        if self.area == Area::Mailboxes {
            link.trade_mailboxes();
        }
    }

    /// Where to write the next round for `peer`. It may be the same memory as the inbox for that peer.
    #[inline(always)]
    pub(super) fn outbox(self, link: &Link, peer: usize) -> Target<'_> {
        match self.area {
            Area::Line => link.outbox(Tray::Line),
            Area::Slot => link.own_slot(self.strip),
            Area::Packed => link.outbox(Tray::Line).nth(peer, self.width),
            Area::Mailboxes => link.mailbox(self.strip, peer),
        }
    }

    /// The data that `peer` sent in the last round.
    #[inline(always)]
    pub(super) fn inbox(self, link: &Link, peer: usize) -> Source<'_> {
        match self.area {
            Area::Line => link.inbox(Tray::Line, peer),
            Area::Slot => link.slot_of(self.strip, peer),
            Area::Packed => link.inbox(Tray::Line, peer).nth(link.rank, self.width),
            Area::Mailboxes => link.mailbox(self.strip, peer).source(),
        }
    }
}
