//! Taking memory from the driver and giving it back.
//!
//! One change runs at a time, under the driver lock. A lock of the pool's own would deadlock against
//! an application that holds the driver lock while it allocates. No stream is waited for under it.

use std::ops::Range;

use device_backend::{Device, DevicePtr, Reservation, driver_lock};

use super::Region;
use super::arena::Arena;
use super::books::Part;
use super::fence::Fence;
use super::memory::Allocation;
use crate::{Error, Result};

/// How many times the limit is reserved in addresses, so that a block which fits no gap between
/// those that stay can go behind them all.
const SPARE_ADDRESSES: u64 = 4;

pub(super) struct Growth {
    pub(super) step: u64,
    pub(super) source: Source,
}

pub(super) enum Source {
    /// Pieces of one range of addresses, whose holes merge.
    Mapped(Addresses),
    /// Allocations that are regions of their own, for a length and an alignment.
    Separate(fn(&Device, u64, u64) -> Result<Allocation>),
}

pub(super) struct Addresses {
    reservation: Reservation,
    bounds: Range<u64>,
    unit: u64,
}

impl Addresses {
    /// `unit` is a multiple of the device's page.
    pub(super) fn reserve(device: &Device, limit: u64, unit: u64) -> Result<Self> {
        let most = limit.min(device.memory_info()?.total).next_multiple_of(unit);
        let reserve = |len: u64| {
            let padded = usize::try_from(len.saturating_add(unit)).unwrap_or(usize::MAX);
            device.reserve(padded).map(|reservation| (reservation, len))
        };
        let (reservation, len) =
            reserve(most.saturating_mul(SPARE_ADDRESSES)).or_else(|_| reserve(most))?;
        let start = reservation.ptr().addr().next_multiple_of(unit);
        Ok(Self { reservation, bounds: start..start + len, unit })
    }

    #[expect(clippy::cast_possible_truncation, reason = "offsets into addresses that exist")]
    fn offsets(&self, range: &Range<u64>) -> Range<usize> {
        let base = self.reservation.ptr().addr();
        (range.start - base) as usize..(range.end - base) as usize
    }

    /// Maps all of a range in pieces of `step`, or none of it.
    fn map(&self, range: &Range<u64>, step: u64) -> Result<Vec<Range<u64>>> {
        let mut pieces = Vec::new();
        let mut start = range.start;
        while start < range.end {
            let piece = start..range.end.min(start.saturating_add(step));
            if let Err(error) = self.reservation.map(self.offsets(&piece)) {
                // SAFETY: no block has been made of the range.
                unsafe { self.unmap(range) };
                return Err(error.into());
            }
            start = piece.end;
            pieces.push(piece);
        }
        Ok(pieces)
    }

    /// # Safety
    ///
    /// No block may lie in the range, and no queued work may touch it.
    unsafe fn unmap(&self, range: &Range<u64>) {
        // SAFETY: the caller's promise.
        if let Err(error) = unsafe { self.reservation.unmap(self.offsets(range)) } {
            tracing::warn!(%error, "a pool's memory could not be given back");
        }
    }
}

impl Arena {
    /// Grows the pool until it has a hole of `len` bytes. Returns `false` if the limit doesn't allow
    /// that.
    ///
    /// It adds a whole step if it can. The initial memory isn't rounded up to a step, and is never
    /// trimmed.
    pub(super) fn grow(&self, growth: &Growth, len: u64, is_initial: bool) -> Result<bool> {
        let _guard = driver_lock::lock();
        let books = self.lock();
        let (alignment, allowed) =
            (books.layout.ranges.alignment(), books.stats.limit - books.stats.capacity);
        let Some(len) = len.checked_next_multiple_of(alignment) else { return Ok(false) };
        if len <= books.layout.ranges.largest_hole() {
            return Ok(true);
        }
        let ample = |needed: u64, most: u64| match is_initial {
            true => needed,
            false => needed.checked_next_multiple_of(growth.step).unwrap_or(needed).min(most),
        };
        match &growth.source {
            Source::Separate(_) if len > allowed => return Ok(false),
            Source::Separate(allocate) => {
                drop(books);
                let take = |len| allocate(&self.device, len, alignment).map(|it| (it, len));
                let ample = ample(len, allowed);
                let (allocation, len) = take(ample)
                    .or_else(|error| if ample > len { take(len) } else { Err(error) })?;
                self.adopt(allocation, len, !is_initial)?;
            }
            Source::Mapped(addresses) => {
                let place = books.layout.cheapest_growth(len, &addresses.bounds, addresses.unit);
                drop(books);
                let Some((needed, end)) = place.filter(|(it, _)| it.end - it.start <= allowed)
                else {
                    return Ok(false);
                };
                let start = needed.start;
                let ample = start..start + ample(needed.end - start, allowed.min(end - start));
                let map = |range| addresses.map(range, growth.step);
                for range in map(&ample)
                    .or_else(|error| if ample != needed { map(&needed) } else { Err(error) })?
                {
                    let region =
                        Region { device_ptr: DevicePtr::new(range.start), range, key: None };
                    self.add_part(Part { region, backing: None, can_trim: !is_initial })?;
                }
            }
        }
        Ok(true)
    }

    /// Makes a region of up to `most` bytes of an allocation.
    pub(super) fn adopt(&self, allocation: Allocation, most: u64, can_trim: bool) -> Result<()> {
        let alignment = self.lock().layout.ranges.alignment();
        let Some(mut region) = allocation.region(alignment, most) else { return Ok(()) };
        self.hook.iter().try_for_each(|hook| hook.add(&mut region))?;
        self.add_part(Part { region, backing: Some(allocation.backing), can_trim })
    }

    fn add_part(&self, part: Part) -> Result<()> {
        let mut books = self.lock();
        if !books.layout.add(&part.region.range, part.backing.is_some()) {
            drop(books);
            self.hook.iter().for_each(|hook| hook.remove(&part.region));
            return Err(Error::Invalid(format!("{:?} can't be a pool's memory", part.region)));
        }
        books.changes += 1;
        books.stats.capacity += part.region.len();
        books.stats.peak_capacity = books.stats.peak_capacity.max(books.stats.capacity);
        books.parts.insert(part.region.base(), part);
        Ok(())
    }

    /// Gives back the parts that were added by growing and hold no block, and says how many bytes.
    pub(super) fn trim(&self) -> u64 {
        let (mut idle, mut fences) = (Vec::new(), Vec::new());
        {
            let Some(mut books) = self.lock_if_ours() else { return 0 };
            let books = &mut *books;
            books.take_back_written();
            for range in
                books.parts.values().filter(|part| part.can_trim).map(|part| &part.region.range)
            {
                if books.layout.is_free(range) {
                    fences.extend(books.frees.fence(range, None));
                    idle.push(range.clone());
                }
            }
        }
        if idle.is_empty() {
            return 0;
        }
        self.settle(fences, Fence::wait);

        let _guard = driver_lock::lock();
        let mut trimmed = 0;
        for range in idle {
            let mut books = self.lock();
            // It may have been used, or trimmed and added in another shape, during the wait.
            let is_same = books.part_at(range.start).is_some_and(|part| part.region.range == range);
            if !(is_same
                && books.frees.busy_until(&range, None).is_none()
                && books.layout.remove(&range))
            {
                continue;
            }
            let Some(part) = books.parts.remove(&range.start) else { continue };
            books.changes += 1;
            books.stats.capacity -= part.region.len();
            drop(books);
            trimmed += part.region.len();
            self.hook.iter().for_each(|hook| hook.remove(&part.region));
            if let Some(Growth { source: Source::Mapped(addresses), .. }) = &self.growth {
                // SAFETY: the range was free and quiet, and is out of the books.
                unsafe { addresses.unmap(&range) };
            }
        }
        trimmed
    }
}
