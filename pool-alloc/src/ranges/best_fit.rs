//! The index that finds the smallest hole of at least a given length.
//!
//! Each power of two is cut into 64 bins, and two levels of bitmap find the next bin in use. Most
//! bins hold one hole or none, which is the path that is inlined. A fuller bin is a binary trie
//! on the remaining bits of the length, with a hole at every node: it needs no balancing, and is
//! never deeper than a length has bits. Holes of one length share a node, as a chain of twins.

use super::spans::{Id, NONE, ROOT, Span, Spans, TAKEN};

const BINS: usize = 64 * 64;

/// How far a hole walks down its chain of twins to find its place by address. Low addresses first
/// pack tighter, but a full sort would make a free cost as much as the chain is long.
const SORTED_TWINS: usize = 8;

/// The bin of a length, which isn't zero.
#[inline(always)]
fn bin_of(len: u64) -> u32 {
    let power = (len | 1).ilog2();
    power * 64 + ((len << (63 - power) >> 57) & 63) as u32
}

/// Whether a hole could have the length `len` where it stands, as a large one mostly can when a
/// small block is cut from it or merges with it.
#[inline(always)]
pub(super) fn is_alone_in_bin_of(hole: &Span, len: u64) -> bool {
    hole.up == ROOT + bin_of(len) && hole.twin == NONE && hole.children == [NONE; 2]
}

/// The bits of a length that its bin doesn't fix, from the top bit down: its path in the trie.
fn path_of(len: u64) -> u64 {
    len << len.leading_zeros() << 7
}

/// Consumes one step of a path.
fn step(path: &mut u64) -> usize {
    let side = usize::from(*path >> 63 == 1);
    *path <<= 1;
    side
}

pub(super) struct Holes {
    /// Bit `n` is set if `bins[n]` isn't zero.
    powers: u64,
    /// Bit `m` of word `n` is set if bin `64 * n + m` has a hole.
    bins: [u64; 64],
    roots: Box<[Id; BINS]>,
}

impl Holes {
    pub(super) fn new() -> Self {
        Self { powers: 0, bins: [0; 64], roots: Box::new([NONE; BINS]) }
    }

    /// The first of the shortest holes of at least `len` bytes, or `NONE`.
    #[inline(always)]
    pub(super) fn best_fit(&self, spans: &Spans, len: u64) -> Id {
        let bin = bin_of(len);
        let root = self.root(bin);
        if root != NONE {
            let span = &spans[root];
            if span.children != [NONE; 2] {
                let found = search(spans, root, len);
                if found != NONE {
                    return found;
                }
            } else if span.len >= len {
                return root;
            }
        }
        let Some(bin) = self.bin_above(bin) else { return NONE };
        let root = self.root(bin);
        if spans[root].children == [NONE; 2] { root } else { shortest(spans, root) }
    }

    /// The hole that follows `id` in order of length, or `NONE`.
    pub(super) fn next(&self, spans: &Spans, id: Id) -> Id {
        match (spans[id].twin, spans[id].len.checked_add(1)) {
            (NONE, Some(longer)) => self.best_fit(spans, longer),
            (twin, _) => twin,
        }
    }

    /// The length of the longest hole.
    pub(super) fn longest(&self, spans: &Spans) -> u64 {
        let Some(power) = self.powers.checked_ilog2() else { return 0 };
        let mut id = self.root(power * 64 + self.bins[power as usize].ilog2());
        let mut longest = 0;
        while id != NONE {
            longest = longest.max(spans[id].len);
            let [low, high] = spans[id].children;
            id = if high == NONE { low } else { high };
        }
        longest
    }

    /// Makes a hole of an allocated span.
    #[inline(always)]
    pub(super) fn insert(&mut self, spans: &mut Spans, id: Id) {
        let span = &mut spans[id];
        let bin = bin_of(span.len);
        let root = self.root(bin);
        if root == NONE {
            span.up = ROOT + bin;
            self.roots[bin as usize % BINS] = id;
            self.bins[bin as usize / 64 % 64] |= 1 << (bin % 64);
            self.powers |= 1 << (bin / 64);
        } else {
            self.insert_below(spans, root, id);
        }
    }

    /// Makes an allocated span of a hole, with its links in the bin cleared.
    #[inline(always)]
    pub(super) fn remove(&mut self, spans: &mut Spans, id: Id) {
        let span = &mut spans[id];
        if span.up >= ROOT && span.twin == NONE && span.children == [NONE; 2] {
            let bin = std::mem::replace(&mut span.up, TAKEN) - ROOT;
            self.roots[bin as usize % BINS] = NONE;
            let word = &mut self.bins[bin as usize / 64 % 64];
            *word &= !(1 << (bin % 64));
            self.powers &= !(u64::from(*word == 0) << (bin / 64));
        } else {
            self.remove_among_others(spans, id);
        }
    }

    #[inline(always)]
    fn root(&self, bin: u32) -> Id {
        self.roots[bin as usize % BINS]
    }

    #[inline(always)]
    fn bin_above(&self, bin: u32) -> Option<u32> {
        let power = bin / 64 % 64;
        let above = self.bins[power as usize] & (!1 << (bin % 64));
        if above != 0 {
            return Some(power * 64 + above.trailing_zeros());
        }
        let power = (self.powers & (!1 << power)).trailing_zeros();
        Some(power * 64 + self.bins.get(power as usize)?.trailing_zeros())
    }

    fn insert_below(&mut self, spans: &mut Spans, mut node: Id, id: Id) {
        let (offset, len) = (spans[id].offset, spans[id].len);
        let mut path = path_of(len);
        while spans[node].len != len {
            let child = &mut spans[node].children[step(&mut path)];
            if *child == NONE {
                *child = id;
                spans[id].up = node;
                return;
            }
            node = *child;
        }

        if offset < spans[node].offset {
            self.replace(spans, node, id);
            spans[id].twin = node;
            spans[node].up = id;
            return;
        }
        let mut next = spans[node].twin;
        for _ in 2..SORTED_TWINS {
            if next == NONE || spans[next].offset > offset {
                break;
            }
            (node, next) = (next, spans[next].twin);
        }
        spans[node].twin = id;
        (spans[id].up, spans[id].twin) = (node, next);
        if next != NONE {
            spans[next].up = id;
        }
    }

    fn remove_among_others(&mut self, spans: &mut Spans, id: Id) {
        let twin = std::mem::replace(&mut spans[id].twin, NONE);
        // Any leaf below a node shares its path so far, and so can stand in its place.
        let heir = if twin == NONE { detach_leaf(spans, id) } else { twin };
        self.replace(spans, id, heir);
        spans[id].up = TAKEN;
    }

    /// Hands the place and the children of `old` to `new`, which is `NONE` only for a leaf.
    #[inline(always)]
    fn replace(&mut self, spans: &mut Spans, old: Id, new: Id) {
        let up = spans[old].up;
        if up >= ROOT {
            self.roots[(up - ROOT) as usize % BINS] = new;
        } else if spans[up].twin == old {
            spans[up].twin = new;
        } else {
            let children = &mut spans[up].children;
            children[usize::from(children[1] == old)] = new;
        }
        if new != NONE {
            let children = std::mem::take(&mut spans[old].children);
            (spans[new].up, spans[new].children) = (up, children);
            for child in children {
                if child != NONE {
                    spans[child].up = new;
                }
            }
        }
    }
}

/// The shortest hole of at least `len` bytes in the trie of that length's own bin, or `NONE`.
fn search(spans: &Spans, mut id: Id, len: u64) -> Id {
    let mut path = path_of(len);
    let mut best = NONE;
    let mut consider = |id: Id| {
        if spans[id].len >= len && (best == NONE || spans[id].len < spans[best].len) {
            best = id;
        }
    };
    // Of the subtrees that the path passes on their low side, the deepest has the shortest holes.
    let mut longer = NONE;
    while id != NONE {
        if spans[id].len == len {
            return id;
        }
        consider(id);
        let (children, side) = (spans[id].children, step(&mut path));
        if side == 0 && children[1] != NONE {
            longer = children[1];
        }
        id = children[side];
    }
    if longer != NONE {
        consider(shortest(spans, longer));
    }
    best
}

fn shortest(spans: &Spans, mut id: Id) -> Id {
    let mut best = id;
    while id != NONE {
        if spans[id].len < spans[best].len {
            best = id;
        }
        let [low, high] = spans[id].children;
        id = if low == NONE { high } else { low };
    }
    best
}

/// Cuts off a leaf below `id` and returns it, or `NONE` if `id` is a leaf itself.
fn detach_leaf(spans: &mut Spans, id: Id) -> Id {
    let (mut parent, mut side, mut leaf) = (NONE, 0, id);
    while spans[leaf].children != [NONE; 2] {
        side = usize::from(spans[leaf].children[1] != NONE);
        (parent, leaf) = (leaf, spans[leaf].children[side]);
    }
    if parent == NONE {
        return NONE;
    }
    spans[parent].children[side] = NONE;
    leaf
}
