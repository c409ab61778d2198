//! Where a call's pieces pass through shared memory, and how they are cut up when they don't fit.

use super::{
    link::{Link, Tray},
    tuning,
};
use crate::{
    board::{PAYLOAD, SLOT},
    kernels::Stores,
    span::{Source, Span, Target},
};

pub(super) const CACHE_LINE: usize = 64;

/// A piece that goes one way is cut into this many rounds, so that its receivers copy one while its
/// sender stages the next. But a round shorter than this isn't worth its step.
const ONE_WAY_ROUNDS: usize = 8;
const LEAST_ROUND: usize = 16 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Area {
    /// One piece, which all peers read.
    Common(Tray),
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
}

impl Staging {
    /// For ranks that send all their peers the same piece, of up to `longest` bytes. If that
    /// `is_mutual`, each gets one back.
    #[inline(always)]
    pub(super) fn common(link: &Link, longest: usize, is_mutual: bool) -> Self {
        if longest <= PAYLOAD {
            Self::in_line(Area::Common(Tray::Line), longest)
        } else if link.size() == 2 && (is_mutual || longest < tuning::LEAST_STREAMED) {
            Self::in_rounds(link, Area::Mailboxes, longest, link.board.mailbox_len(), is_mutual)
        } else {
            let short = (longest / ONE_WAY_ROUNDS).next_multiple_of(CACHE_LINE).max(LEAST_ROUND);
            let width = if is_mutual { SLOT } else { short.min(SLOT) };
            Self::in_rounds(link, Area::Common(Tray::Slot), longest, width, false)
        }
    }

    /// For ranks that send each peer another piece.
    #[inline(always)]
    pub(super) fn personal(link: &Link, longest: usize, is_mutual: bool) -> Self {
        if longest.saturating_mul(link.size()) <= PAYLOAD {
            Self::in_line(Area::Packed, longest)
        } else {
            Self::in_rounds(link, Area::Mailboxes, longest, link.board.mailbox_len(), is_mutual)
        }
    }

    #[inline(always)]
    fn in_line(area: Area, width: usize) -> Self {
        Self { area, width, rounds: 1, stores: Stores::Cached }
    }

    /// Lines that `are_traded` are in this core's cache when it writes them. Others are in a peer's.
    #[inline(always)]
    fn in_rounds(link: &Link, area: Area, longest: usize, width: usize, are_traded: bool) -> Self {
        let stores =
            if are_traded { Stores::Cached } else { tuning::overwriting(longest, link.is_amd) };
        let rounds = if longest <= width { 1 } else { longest.div_ceil(width) };
        Self { area, width, rounds, stores }
    }

    /// What a round carries of a piece.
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

    /// Follows each step that has carried a round.
    #[inline(always)]
    pub(super) fn receive(self, link: &mut Link) {
        if self.area == Area::Mailboxes {
            link.trade_mailboxes();
        }
    }

    /// What a peer will get in the next round. It may be the same bytes as its inbox.
    #[inline(always)]
    pub(super) fn outbox(self, link: &Link, peer: usize) -> Target<'_> {
        match self.area {
            Area::Common(tray) => link.outbox(tray),
            Area::Packed => link.outbox(Tray::Line).nth(peer, self.width),
            Area::Mailboxes => link.mailbox(peer),
        }
    }

    /// What has come from a peer in the last round.
    #[inline(always)]
    pub(super) fn inbox(self, link: &Link, peer: usize) -> Source<'_> {
        match self.area {
            Area::Common(tray) => link.inbox(tray, peer),
            Area::Packed => link.inbox(Tray::Line, peer).nth(link.rank, self.width),
            Area::Mailboxes => link.mailbox(peer).source(),
        }
    }
}
