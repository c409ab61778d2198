//! The lower layer: best fit, split and merge over plain numbers.

mod best_fit;
mod neighbours;
mod reshaping;
mod spans;

use std::fmt;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use device_backend::ByteSize;

use best_fit::Holes;
use spans::{Id, NONE, Spans, TAKEN};

/// The alignment of offsets and lengths unless another is chosen.
pub const DEFAULT_ALIGNMENT: u64 = 512;

/// Hands out parts of a range of numbers: addresses, or offsets in a file. It touches no memory
/// that they may stand for.
///
/// An allocation takes the start of the smallest hole that fits, and a free merges with the holes
/// on both sides. Among holes of equal length the lowest goes first, for as long as no more than
/// eight of them exist at once. Neither operation slows down with the number of extents or holes.
///
/// ```
/// use pool_alloc::Ranges;
///
/// let mut ranges = Ranges::new(0..4096);
/// let first = ranges.alloc(1000)?;
/// let second = ranges.alloc(1)?;
/// assert_eq!((first.range(), second.range()), (0..1024, 1024..1536));
///
/// ranges.free(first);
/// assert_eq!(ranges.reach(&second), 0..4096);
/// # Ok::<(), pool_alloc::RangeError>(())
/// ```
pub struct Ranges {
    spans: Spans,
    holes: Holes,
    start: u64,
    end: u64,
    used: u64,
    /// The alignment, less one.
    mask: u64,
    /// Tells our extents from those of other instances, in its high half.
    owner: NonZeroU64,
}

/// An allocated part of a [`Ranges`]. It stays allocated until it is passed to [`Ranges::free`].
#[derive(Debug, PartialEq, Eq)]
#[must_use = "an extent that is dropped stays allocated"]
pub struct Extent {
    offset: u64,
    len: u64,
    /// The owner in the high half, and the span in the low. Two fields would be written separately and
    /// read together, which stalls the CPU on every move of an extent.
    tag: NonZeroU64,
}

impl Extent {
    #[inline(always)]
    fn new(offset: u64, len: u64, span: Id, owner: NonZeroU64) -> Self {
        Self { offset, len, tag: owner | u64::from(span) }
    }

    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "it is the low half")]
    fn span(&self) -> Id {
        self.tag.get() as Id
    }

    #[inline(always)]
    fn is_of(&self, owner: NonZeroU64) -> bool {
        (self.tag.get() ^ owner.get()) >> 32 == 0
    }

    /// Where it starts, in the numbers of the range (not counted from the range's start).
    #[inline]
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The length that was asked for, rounded up to the range's alignment.
    #[inline]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether its length is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The numbers that it covers.
    #[inline]
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.len
    }
}

/// Why a [`Ranges`] refused a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum RangeError {
    /// No hole can hold the request.
    #[non_exhaustive]
    NoRoom {
        /// The length that was asked for.
        asked: u64,
        /// The sum of all holes.
        free: u64,
        /// The length of the longest hole.
        largest_hole: u64,
        /// The length of the whole range.
        capacity: u64,
    },

    /// An alignment isn't a power of two.
    #[non_exhaustive]
    BadAlignment {
        /// The alignment that was asked for.
        alignment: u64,
    },
}

impl fmt::Display for RangeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NoRoom { asked, free, largest_hole, capacity } => {
                let [asked, free, hole, capacity] =
                    [asked, free, largest_hole, capacity].map(ByteSize);
                write!(
                    f,
                    "no room for {asked}: {free} of {capacity} is free, and the largest hole is {hole}"
                )
            }
            Self::BadAlignment { alignment } => {
                write!(f, "an alignment must be a power of two, and {alignment} isn't")
            }
        }
    }
}

impl std::error::Error for RangeError {}

impl Ranges {
    /// Manages `range` with the [default alignment](DEFAULT_ALIGNMENT).
    ///
    /// Both ends are rounded inwards to the alignment.
    pub fn new(range: Range<u64>) -> Self {
        Self::with_mask(range, DEFAULT_ALIGNMENT - 1)
    }

    /// Manages `range` so that every offset and length is a multiple of `alignment`.
    ///
    /// Both ends are rounded inwards to the alignment, which must be a power of two.
    pub fn with_alignment(range: Range<u64>, alignment: u64) -> Result<Self, RangeError> {
        Ok(Self::with_mask(range, mask_of(alignment)?))
    }

    fn with_mask(range: Range<u64>, mask: u64) -> Self {
        static OWNERS: AtomicU32 = AtomicU32::new(0);
        let start = range.start.saturating_add(mask) & !mask;
        let owner = u64::from(OWNERS.fetch_add(1, Ordering::Relaxed)) << 32;
        let owner =
            NonZeroU64::new(owner).unwrap_or(const { NonZeroU64::new(u64::MAX << 32).unwrap() });
        let (spans, holes) = (Spans::new(), Holes::new());
        let mut ranges = Self { spans, holes, start, end: start, used: 0, mask, owner };
        ranges.extend(range.end);
        ranges
    }

    /// Takes `len`, rounded up to the alignment, from the smallest hole that fits.
    ///
    /// A length of zero takes no room and always succeeds.
    ///
    /// # Errors
    ///
    /// [`RangeError::NoRoom`] if no hole fits.
    #[inline(always)]
    pub fn alloc(&mut self, len: u64) -> Result<Extent, RangeError> {
        // An overflow wraps to zero, so one test sends both rare cases out of line.
        let rounded = len.wrapping_add(self.mask) & !self.mask;
        if rounded != 0 && self.spans.can_split() {
            let hole = self.holes.best_fit(&self.spans, rounded);
            if hole != NONE {
                return Ok(self.take(hole, rounded));
            }
        }
        if len == 0 { Ok(self.empty(self.start)) } else { Err(self.no_room(len)) }
    }

    /// Like [`alloc`](Self::alloc), at an offset that is also a multiple of `alignment`.
    ///
    /// What is skipped to reach that offset stays free. The search visits every hole that is long
    /// enough but too badly placed, so prefer [`with_alignment`](Self::with_alignment) when all
    /// extents need the same alignment.
    ///
    /// # Errors
    ///
    /// [`RangeError::NoRoom`] if no hole fits, and [`RangeError::BadAlignment`] unless `alignment`
    /// is a power of two.
    pub fn alloc_aligned(&mut self, len: u64, alignment: u64) -> Result<Extent, RangeError> {
        let mask = mask_of(alignment)? | self.mask;
        if len == 0 {
            return Ok(self.empty(self.start.saturating_add(mask) & !mask));
        }
        self.alloc_placed(len, usize::MAX, |hole, _| Some(hole.start.checked_add(mask)? & !mask))
            .ok_or_else(|| self.no_room(len))
    }

    /// Offers up to `tries` holes to `place`, shortest first, with the rounded length. It answers
    /// with an aligned offset from the hole's start on, which is taken if the length fits there.
    pub(crate) fn alloc_placed(
        &mut self,
        len: u64,
        tries: usize,
        mut place: impl FnMut(Range<u64>, u64) -> Option<u64>,
    ) -> Option<Extent> {
        let len = len.wrapping_add(self.mask) & !self.mask;
        if len == 0 || !self.spans.can_split() {
            return None;
        }
        let mut id = self.holes.best_fit(&self.spans, len);
        for _ in 0..tries {
            if id == NONE {
                break;
            }
            let (start, end) = (self.spans[id].offset, self.spans[id].end());
            if let Some(offset) = place(start..end, len).filter(|&offset| offset <= end - len) {
                return Some(self.take_at(id, offset, len));
            }
            id = self.holes.next(&self.spans, id);
        }
        None
    }

    /// Gives an extent back, and merges it with the holes beside it.
    ///
    /// Returns `false`, and changes nothing, if the extent came from another `Ranges`.
    #[inline(always)]
    pub fn free(&mut self, extent: Extent) -> bool {
        if !self.holds(&extent) {
            return extent.is_empty() && extent.is_of(self.owner);
        }
        self.used -= extent.len;
        self.release(extent.span());
        true
    }

    /// The hole that freeing `extent` would leave: itself, and the holes on both sides.
    ///
    /// It is empty for an empty extent, and for one from another `Ranges`.
    pub fn reach(&self, extent: &Extent) -> Range<u64> {
        if !self.holds(extent) {
            return extent.offset..extent.offset;
        }
        let span = &self.spans[extent.span()];
        let (before, after) = (&self.spans[span.before], &self.spans[span.after]);
        let start = if before.is_hole() { before.offset } else { span.offset };
        start..if after.is_hole() { after.end() } else { span.end() }
    }

    /// Moves the end of the range up to `to_end`, rounded down to the alignment.
    ///
    /// The new room merges with a hole at the old end. The range never shrinks.
    pub fn extend(&mut self, to_end: u64) {
        let end = to_end & !self.mask;
        if end > self.end && self.spans.can_split() {
            let added = self.spans.insert_before(NONE, self.end, end - self.end);
            self.end = end;
            self.release(added);
        }
    }

    /// The range that is managed, with its ends rounded to the alignment.
    pub fn range(&self) -> Range<u64> {
        self.start..self.end
    }

    /// What every offset and length is a multiple of.
    pub fn alignment(&self) -> u64 {
        self.mask + 1
    }

    /// The length of the range.
    pub fn capacity(&self) -> u64 {
        self.end - self.start
    }

    /// The sum of the lengths of all extents.
    pub fn used(&self) -> u64 {
        self.used
    }

    /// The longest length that [`alloc`](Self::alloc) would accept now.
    pub fn largest_hole(&self) -> u64 {
        self.holes.longest(&self.spans)
    }

    /// Whether `extent` names an allocated span of ours. Owner numbers wrap, so the span itself is
    /// compared too.
    #[inline(always)]
    fn holds(&self, extent: &Extent) -> bool {
        extent.is_of(self.owner)
            && extent.span() != NONE
            && self.spans.get(extent.span()).is_some_and(|span| {
                span.up == TAKEN && span.offset == extent.offset && span.len == extent.len
            })
    }

    /// Allocates the first `len` of a hole.
    #[inline(always)]
    fn take(&mut self, hole: Id, len: u64) -> Extent {
        let (offset, end) = (self.spans[hole].offset, self.spans[hole].end());
        let span = if offset + len == end {
            self.holes.remove(&mut self.spans, hole);
            hole
        } else {
            self.reshape(hole, offset + len..end);
            self.spans.insert_before(hole, offset, len)
        };
        self.used += len;
        Extent::new(offset, len, span, self.owner)
    }

    /// Allocates `len` of a hole from `offset` on.
    fn take_at(&mut self, hole: Id, offset: u64, len: u64) -> Extent {
        let (start, end) = (self.spans[hole].offset, self.spans[hole].end());
        if offset > start {
            self.reshape(hole, offset..end);
            let skipped = self.spans.insert_before(hole, start, offset - start);
            self.holes.insert(&mut self.spans, skipped);
        }
        self.take(hole, len)
    }

    /// Turns an allocated span into a hole, or into part of a neighbouring one.
    #[inline(always)]
    fn release(&mut self, id: Id) {
        let span = self.spans[id];
        let (before, after) = (&self.spans[span.before], &self.spans[span.after]);
        let (hole, merged) = match (before.is_hole(), after.is_hole()) {
            (false, false) => return self.holes.insert(&mut self.spans, id),
            (true, false) => (span.before, before.offset..span.end()),
            (false, true) => (span.after, span.offset..after.end()),
            (true, true) => {
                let merged = before.offset..after.end();
                self.holes.remove(&mut self.spans, span.before);
                self.spans.remove(span.before);
                (span.after, merged)
            }
        };
        self.spans.remove(id);
        self.reshape(hole, merged);
    }

    #[inline(always)]
    fn reshape(&mut self, hole: Id, to: Range<u64>) {
        let len = to.end - to.start;
        let changes_place = !best_fit::is_alone_in_bin_of(&self.spans[hole], len);
        if changes_place {
            self.holes.remove(&mut self.spans, hole);
        }
        let span = &mut self.spans[hole];
        (span.offset, span.len) = (to.start, len);
        if changes_place {
            self.holes.insert(&mut self.spans, hole);
        }
    }

    fn empty(&self, offset: u64) -> Extent {
        Extent::new(offset, 0, NONE, self.owner)
    }

    #[cold]
    fn no_room(&self, asked: u64) -> RangeError {
        let (capacity, largest_hole) = (self.capacity(), self.largest_hole());
        RangeError::NoRoom { asked, free: capacity - self.used, largest_hole, capacity }
    }
}

impl fmt::Debug for Ranges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ranges")
            .field("range", &self.range())
            .field("alignment", &self.alignment())
            .field("used", &self.used)
            .field("largest_hole", &self.largest_hole())
            .finish()
    }
}

fn mask_of(alignment: u64) -> Result<u64, RangeError> {
    if alignment.is_power_of_two() {
        Ok(alignment - 1)
    } else {
        Err(RangeError::BadAlignment { alignment })
    }
}
