//! Why an allocation or a free by address failed.

use std::cmp::Reverse;
use std::fmt;

use device_backend::ByteSize;

use super::books::Books;
use super::layout::Stretch;
use crate::{AddressFault, Error};

/// How many blocks an error names.
const NAMED: usize = 8;

/// A live block, as an error or a snapshot shows it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BlockInfo {
    pub(crate) addr: u64,
    pub(crate) asked: u64,
    pub(crate) size: u64,
    pub(crate) label: Option<Box<str>>,
}

#[expect(clippy::len_without_is_empty, reason = "the pool lists no empty block")]
impl BlockInfo {
    /// Its address.
    pub fn addr(&self) -> u64 {
        self.addr
    }

    /// The bytes that it takes from the pool.
    pub fn len(&self) -> u64 {
        self.size
    }

    /// What [`Block::set_label`](crate::Block::set_label) called it.
    pub fn label(&self) -> Option<&str> {
        self.label.as_deref()
    }
}

impl fmt::Display for BlockInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.label() {
            Some(label) => write!(f, "{label:?} of {}", ByteSize(self.size)),
            None => write!(f, "{} at {:#x}", ByteSize(self.size), self.addr),
        }
    }
}

impl Books {
    pub(super) fn out_of_memory(&self, asked: u64) -> Error {
        let (capacity, limit) = (self.stats.capacity, self.stats.limit);
        Error::OutOfMemory {
            asked,
            free: capacity - self.stats.used,
            largest_hole: self.layout.ranges.largest_hole(),
            capacity,
            limit,
            in_the_way: if asked > limit { Vec::new() } else { self.in_the_way(asked) },
        }
    }

    /// Returns the largest blocks in the range of `len` bytes that has the fewest allocated bytes. If
    /// no region is that long, the pool's limit is the obstacle, and it returns the largest blocks of
    /// all.
    fn in_the_way(&self, len: u64) -> Vec<BlockInfo> {
        let all: Vec<_> = self.layout.walk().collect();
        let cost = |at: usize| match &all[at] {
            (range, Stretch::Block(_)) => range.end - range.start,
            _ => 0,
        };
        let (mut first, mut held, mut best) = (0, 0, (u64::MAX, 0..all.len()));
        for (last, (range, stretch)) in all.iter().enumerate() {
            if *stretch == Stretch::Gap {
                (first, held) = (last + 1, 0);
                continue;
            }
            held += cost(last);
            while first <= last && range.end - all[first].0.start >= len {
                if held < best.0 {
                    best = (held, first..last + 1);
                }
                (first, held) = (first + 1, held - cost(first));
            }
        }
        let mut blocks: Vec<_> = best.1.filter(|&at| cost(at) > 0).collect();
        blocks.sort_by_key(|&at| Reverse(cost(at)));
        let describe = |&at: &usize| match &all[at] {
            (range, Stretch::Block(index)) => Some(self.describe(range.clone(), *index)),
            _ => None,
        };
        blocks.iter().take(NAMED).filter_map(describe).collect()
    }

    /// `addr` is not that of a block that was given up by `into_raw`.
    pub(super) fn bad_address(&self, addr: u64) -> Error {
        let fault = match self.layout.walk().find(|(range, _)| range.contains(&addr)) {
            Some((range, Stretch::Block(_))) if range.start == addr => AddressFault::Owned,
            Some((range, Stretch::Block(_))) => AddressFault::Interior { start: range.start },
            Some((_, Stretch::Hole)) => AddressFault::Free,
            Some((_, Stretch::Gap)) | None => AddressFault::Unknown,
        };
        Error::BadAddress { addr, fault }
    }
}
