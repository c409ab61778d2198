//! A pool's allocations and frees, as they happen.

use std::collections::HashMap;

use super::{Lifetime, Trace};
use crate::BlockInfo;

#[derive(Debug, Clone, Default)]
pub(crate) struct Recording {
    pub(crate) events: Vec<Event>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Event {
    pub(crate) addr: u64,
    pub(crate) size: u64,
    /// The bytes that were asked for, or `None` for a free.
    pub(crate) asked: Option<u64>,
}

impl Recording {
    /// Starts with the allocation of the blocks that are alive.
    pub(crate) fn from_blocks(blocks: impl Iterator<Item = BlockInfo>) -> Self {
        let mut this = Self::default();
        blocks.for_each(|block| this.allocated(block.addr, block.size, block.asked));
        this
    }

    pub(crate) fn allocated(&mut self, addr: u64, size: u64, asked: u64) {
        self.events.push(Event { addr, size, asked: Some(asked) });
    }

    pub(crate) fn freed(&mut self, addr: u64, size: u64) {
        self.events.push(Event { addr, size, asked: None });
    }

    /// Each event's number is its time.
    pub(crate) fn into_trace(self) -> Trace {
        let (mut lifetimes, mut alive, end) =
            (Vec::new(), HashMap::new(), self.events.len() as u64);
        for (time, Event { addr, asked, .. }) in (0..).zip(self.events) {
            if let Some(bytes) = asked {
                alive.insert(addr, lifetimes.len());
                lifetimes.push(Lifetime { start: time, end, bytes });
            } else if let Some(block) = alive.remove(&addr) {
                lifetimes[block].end = time;
            }
        }
        Trace { lifetimes }
    }
}
