//! The slab of spans that tile a range, each linked to its neighbours.

use std::ops::{Index, IndexMut};

/// A span's place in the slab. Half the size of a pointer, which keeps a span in 40 bytes.
pub(super) type Id = u32;

/// No span. It indexes a real entry that is never a hole and closes the ring of neighbours, so
/// that neither end of the range is a special case.
pub(super) const NONE: Id = 0;

/// The first value of [`Span::up`] that isn't an id. `ROOT + n` marks the root of bin `n`.
pub(super) const ROOT: u32 = u32::MAX - 0xffff;
/// The value of [`Span::up`] in a slab entry that awaits reuse.
const SPARE: u32 = u32::MAX - 1;
/// The value of [`Span::up`] in an allocated span.
pub(super) const TAKEN: u32 = u32::MAX;

/// A hole, or an allocated extent.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) offset: u64,
    pub(super) len: u64,
    /// The neighbour at lower offsets.
    pub(super) before: Id,
    /// The neighbour at higher offsets.
    pub(super) after: Id,
    /// In a hole, the span whose `children` or `twin` names this one, or its bin as a root.
    pub(super) up: u32,
    /// In a hole, the next hole of the same length.
    pub(super) twin: Id,
    /// In a hole, the subtrees of its bin's trie.
    pub(super) children: [Id; 2],
}

impl Span {
    const EMPTY: Self = Self {
        offset: 0,
        len: 0,
        before: NONE,
        after: NONE,
        up: TAKEN,
        twin: NONE,
        children: [NONE; 2],
    };

    #[inline]
    pub(super) fn is_hole(&self) -> bool {
        self.up < SPARE
    }

    #[inline]
    pub(super) fn end(&self) -> u64 {
        self.offset + self.len
    }
}

pub(super) struct Spans {
    slab: Vec<Span>,
    /// The head of the entries that await reuse, chained through `after`.
    spare: Id,
}

impl Spans {
    pub(super) fn new() -> Self {
        Self { slab: vec![Span::EMPTY], spare: NONE }
    }

    #[inline]
    pub(super) fn get(&self, id: Id) -> Option<&Span> {
        self.slab.get(id as usize)
    }

    /// Whether ids are left for the two spans that one allocation can add.
    #[inline]
    pub(super) fn can_split(&self) -> bool {
        self.slab.len() + 2 <= ROOT as usize
            || (self.spare != NONE && self[self.spare].after != NONE)
    }

    /// Links a new allocated span in below `after`, or at the top of the range if that is `NONE`.
    #[inline(always)]
    pub(super) fn insert_before(&mut self, after: Id, offset: u64, len: u64) -> Id {
        let id = if self.spare == NONE { self.grow() } else { self.spare };
        let before = std::mem::replace(&mut self[after].before, id);
        self[before].after = id;
        let span = Span { offset, len, before, after, ..Span::EMPTY };
        self.spare = std::mem::replace(&mut self[id], span).after;
        id
    }

    /// Unlinks a span that is in no bin.
    #[inline(always)]
    pub(super) fn remove(&mut self, id: Id) {
        let spare = std::mem::replace(&mut self.spare, id);
        let span = &mut self[id];
        let (before, after) = (span.before, span.after);
        (span.up, span.after) = (SPARE, spare);
        self[before].after = after;
        self[after].before = before;
    }

    #[expect(clippy::cast_possible_truncation, reason = "callers check `can_split`")]
    fn grow(&mut self) -> Id {
        self.slab.push(Span::EMPTY);
        (self.slab.len() - 1) as Id
    }
}

impl Index<Id> for Spans {
    type Output = Span;

    #[inline(always)]
    fn index(&self, id: Id) -> &Span {
        &self.slab[id as usize]
    }
}

impl IndexMut<Id> for Spans {
    #[inline(always)]
    fn index_mut(&mut self, id: Id) -> &mut Span {
        &mut self.slab[id as usize]
    }
}
