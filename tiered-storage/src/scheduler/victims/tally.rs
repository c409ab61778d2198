//! Choosing victims where only the sum of the room matters: pages, or a copy in any number of pieces.

use std::collections::{HashMap, VecDeque};

use crate::{
    BufferId,
    space::stable::{PageId, Pages, Slot},
};

#[derive(Default)]
pub(super) struct Tally {
    /// Room that no need has been promised yet.
    free: u64,
    partly_marked: HashMap<PageId, Vec<BufferId>>,
    /// Buffers that make room together, with its length, and the sum of those.
    marked: VecDeque<(u64, Vec<BufferId>)>,
    marked_bytes: u64,
}

impl Tally {
    pub(super) fn new(free: u64) -> Self {
        Self { free, ..Self::default() }
    }

    pub(super) fn mark(&mut self, buffers: Vec<BufferId>, room: u64) {
        self.marked.push_back((room, buffers));
        self.marked_bytes += room;
    }

    /// Only a page that loses all its residents makes room.
    pub(super) fn mark_in_page(&mut self, id: BufferId, slot: &Slot, pages: &Pages) {
        let marked = self.partly_marked.entry(slot.page).or_default();
        marked.push(id);
        if marked.len() == pages.residents(slot.page) {
            let buffers = std::mem::take(marked);
            self.mark(buffers, slot.page_len);
        }
    }

    /// Sets `len` aside if the marks allow it, and adds their buffers to `victims`.
    pub(super) fn take(&mut self, len: u64, victims: &mut Vec<BufferId>) -> bool {
        if self.free.saturating_add(self.marked_bytes) < len {
            return false;
        }
        while self.free < len
            && let Some((bytes, buffers)) = self.marked.pop_front()
        {
            self.marked_bytes -= bytes;
            self.free += bytes;
            victims.extend(buffers);
        }
        self.free -= len;
        true
    }
}
