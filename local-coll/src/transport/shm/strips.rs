//! A large call is cut into *strips*, one for each thread. Each strip is a call of its own with staging of its
//! own, but all take their steps together, on the caller's thread. So helpers never wait for a peer, and are at
//! rest whenever a call can fail.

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

/// The bytes that a strip stages in one step. It is more than a lone thread's, since a step costs more.
const SLOT: usize = 512 << 10;

/// How a call's pieces are cut.
#[derive(Debug, Clone, Copy)]
pub(super) struct Strips {
    count: usize,
    /// What a strip has of the longest piece.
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

    /// What a strip has of a piece.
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

/// The staging of all ranks' strips. Each rank takes the memory for its own, so that lies on its NUMA node.
#[derive(Debug)]
pub(super) struct StripStaging {
    pub(super) layout: AreaLayout,
    /// By rank, from the first call that has strips.
    mappings: Vec<Mapping>,
    /// How many strips all ranks have room for, and how many they may ever get.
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

    /// Takes this rank's memory for that many strips.
    pub(super) fn reserve(&mut self, member: &HostMember, strips: usize) -> Result<()> {
        if self.mappings.is_empty() {
            let all = (0..member.control.size()).map(|rank| member.heap.map_strips(rank));
            self.mappings = all.collect::<Result<_>>()?;
        }
        member.heap.back_strips(strips * self.layout.len)
    }
}
