//! One rank's staging for one thread: two slots for what all its peers read, and a mailbox for each peer.

use super::{LINE_PAIR, PAGE};
use crate::memory::{Memory, span::Target};

/// A reduction reads the same offset of many slots or mailboxes. With a power of two between them,
/// they would all fall into one set of the cache.
const STAGGER: usize = 3 * LINE_PAIR;

/// Lengths in bytes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct AreaLayout {
    pub(crate) slot_len: usize,
    pub(crate) mailbox_len: usize,
    pub(crate) len: usize,
}

impl AreaLayout {
    /// The layout for `size` ranks that each stage `slot_len` bytes in a step, in a slot or over all
    /// mailboxes.
    pub(crate) fn new(size: usize, slot_len: usize) -> Self {
        let mailbox_len = slot_len / size / LINE_PAIR * LINE_PAIR;
        let used = 2 * (slot_len + STAGGER) + size * (mailbox_len + STAGGER);
        Self { slot_len, mailbox_len, len: used.next_multiple_of(PAGE) + STAGGER }
    }

    #[inline(always)]
    pub(crate) fn slot(self, area: Target<'_>, step: u32) -> Target<'_> {
        area.part((step & 1) as usize * (self.slot_len + STAGGER), self.slot_len)
    }

    #[inline(always)]
    pub(crate) fn mailbox(self, area: Target<'_>, peer: usize) -> Target<'_> {
        area.part(
            2 * (self.slot_len + STAGGER) + peer * (self.mailbox_len + STAGGER),
            self.mailbox_len,
        )
    }
}
