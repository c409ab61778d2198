//! A large call is cut into *strips*, one for each thread. Each strip runs like a separate call with its own
//! staging, but the caller's thread takes the steps for all of them. Helper threads therefore never wait for
//! a peer, and are idle whenever a call can fail.

use super::{
    control::{AreaLayout, Protocol},
    heap::Mapping,
    member::HostMember,
    staging::CACHE_LINE,
};
use crate::{
    Result,
    memory::{Memory, span::Target},
    threads::{MAX_THREADS, Team},
};

/// The bytes that a strip stages in one step. A single-threaded call stages less, since its steps cost less.
const SLOT: usize = 512 << 10;

/// How a call's pieces are cut.
#[derive(Debug, Clone, Copy)]
pub(super) struct Strips {
    count: usize,
    /// The length of one strip of the longest piece.
    pub(super) len: usize,
}

/// The number of a strip, or `None` for all of a call that isn't cut.
pub(super) type Strip = Option<usize>;

impl Strips {
    #[inline(always)]
    pub(super) fn whole(longest: usize) -> Self {
        Self { count: 1, len: longest }
    }

    pub(super) fn new(count: usize, longest: usize) -> Self {
        let len =
            if count > 1 { longest.div_ceil(count).next_multiple_of(CACHE_LINE) } else { longest };
        Self { count, len }
    }

    #[inline(always)]
    pub(super) fn are_many(self) -> bool {
        self.count > 1
    }

    /// The part of `piece` that belongs to `strip`.
    #[inline(always)]
    pub(super) fn cut<M: Memory>(self, piece: M, strip: Strip) -> M {
        strip.map_or(piece, |number| piece.nth(number, self.len))
    }

    #[inline(always)]
    pub(super) fn each(self, team: &Team, work: impl Fn(Strip) + Sync) {
        if self.are_many() {
            team.each(self.count, &|number| work(Some(number)))
        } else {
            work(None)
        }
    }
}

/// The staging of all ranks' strips. Each rank allocates its own, so that the memory is on its NUMA node.
#[derive(Debug)]
pub(super) struct StripStaging {
    pub(super) layout: AreaLayout,
    /// One mapping for each rank. Empty until the first call that has strips.
    mappings: Vec<Mapping>,
    /// `room` is how many strips every rank has staging for, and `most` is the limit to which that may grow.
    pub(super) room: usize,
    pub(super) most: usize,
}

impl StripStaging {
    pub(super) fn new(member: &HostMember) -> Self {
        let layout = AreaLayout::new(member.control.size(), SLOT);
        let most = (member.heap.strips_len() / layout.len).clamp(1, MAX_THREADS);
        Self { layout, mappings: Vec::new(), room: 1, most }
    }

    pub(super) fn area(&self, rank: usize, strip: usize) -> Target<'_> {
        self.mappings[rank].span().nth(strip, self.layout.len)
    }

    /// Allocates this rank's staging for `strips` strips.
    pub(super) fn reserve(&mut self, member: &HostMember, strips: usize) -> Result<()> {
        if self.mappings.is_empty() {
            let all = (0..member.control.size()).map(|rank| member.heap.map_strips(rank));
            self.mappings = all.collect::<Result<_>>()?;
        }
        member.heap.back_strips(strips * self.layout.len)
    }
}
