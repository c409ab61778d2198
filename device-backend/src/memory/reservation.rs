//! Device addresses that stay reserved while memory is mapped and unmapped behind them.

use std::{collections::BTreeMap, fmt, mem, ops::Range, sync::Mutex};

use crate::{
    Device, DevicePtr, Error, Result,
    contract::ability::{VIRTUAL_MEMORY, VirtualMemory},
    memory::reclaim,
    sync::lock,
};

/// A range of device addresses, behind which memory is mapped and unmapped in pieces.
///
/// Dropping it unmaps what is left, and need not wait for kernels. If you queue work on
/// [`ptr`](Self::ptr), keep the reservation until that has ended.
///
/// ```
/// let device = device_backend::Device::host();
/// let page = device.page_size().expect("the host has virtual memory");
/// let addresses = device.reserve(512 * page)?;
/// addresses.map(page..3 * page)?;
/// assert_eq!(addresses.mapped(), 2 * page);
/// // SAFETY: no work has been queued on the range.
/// unsafe { addresses.unmap(0..addresses.len()) }?;
/// # Ok::<(), device_backend::Error>(())
/// ```
pub struct Reservation {
    device: Device,
    ptr: DevicePtr,
    len: usize,
    page: usize,
    pieces: Mutex<Pieces>,
}

#[derive(Default)]
struct Pieces {
    by_start: BTreeMap<usize, Piece>,
    mapped: usize,
}

struct Piece {
    end: usize,
    /// Some thread is mapping or unmapping it. The driver is called with the table unlocked.
    changing: bool,
}

impl Pieces {
    /// The pieces that overlap a range that isn't empty, from the last to the first.
    fn touching(&self, range: &Range<usize>) -> impl Iterator<Item = (Range<usize>, bool)> {
        let before_end = self.by_start.range(..range.end).rev();
        before_end
            .take_while(|(_, piece)| piece.end > range.start)
            .map(|(&start, piece)| (start..piece.end, piece.changing))
    }

    fn set(&mut self, range: &Range<usize>, changing: bool) {
        self.by_start.insert(range.start, Piece { end: range.end, changing });
    }
}

impl Device {
    /// The unit in which a [`Reservation`] is mapped, or `None` without virtual memory.
    pub fn page_size(&self) -> Option<usize> {
        self.backend().virtual_memory().map(VirtualMemory::page_size)
    }

    /// Whether one copy may span neighbouring mapped pieces of a [`Reservation`].
    pub fn joins_pieces(&self) -> bool {
        self.backend().virtual_memory().is_some_and(VirtualMemory::joins_pieces)
    }

    /// Reserves `len` bytes of addresses, rounded up to pages. This takes no memory.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] without virtual memory, and [`Error::OutOfMemory`] if there aren't
    /// that many addresses.
    pub fn reserve(&self, len: usize) -> Result<Reservation> {
        /// More than any machine has, and small enough that a driver can round it up without overflow.
        const MOST: usize = 1 << 56;
        let ability = self.virtual_memory()?;
        if len > MOST {
            return Err(Error::out_of_addresses(len));
        }
        let page = ability.page_size();
        let len = len.next_multiple_of(page);
        let ptr = if len == 0 { DevicePtr::new(0) } else { ability.reserve(len)? };
        Ok(Reservation { device: self.clone(), ptr, len, page, pieces: Mutex::default() })
    }

    pub(crate) fn virtual_memory(&self) -> Result<&dyn VirtualMemory> {
        self.backend().virtual_memory().ok_or_else(|| self.lacks(VIRTUAL_MEMORY))
    }
}

impl Reservation {
    /// The device that has the addresses.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The first address, which is aligned to a page.
    pub fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    /// The length in bytes, mapped or not.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes that have memory behind them.
    pub fn mapped(&self) -> usize {
        lock(&self.pieces).mapped
    }

    /// Maps one piece of memory behind a range of whole pages. Its contents are arbitrary.
    ///
    /// A piece is unmapped only as a whole, and a few large ones map faster than many small ones.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`], or [`Error::Invalid`] if a part of the range is mapped already.
    /// Nothing has changed then.
    pub fn map(&self, range: Range<usize>) -> Result<()> {
        self.check(&range)?;
        if range.is_empty() {
            return Ok(());
        }
        let ability = self.device.virtual_memory()?;
        {
            let mut pieces = lock(&self.pieces);
            if let Some((piece, _)) = pieces.touching(&range).next() {
                return Err(Error::Invalid(format!(
                    "can't map {range:?}: {piece:?} is mapped already"
                )));
            }
            pieces.set(&range, true);
        }
        // SAFETY: whole pages of this reservation, which the table gives to this call alone.
        let mapped = unsafe { ability.map(self.ptr.add(range.start), range.len()) };
        let mut pieces = lock(&self.pieces);
        if mapped.is_ok() {
            pieces.set(&range, false);
            pieces.mapped += range.len();
        } else {
            pieces.by_start.remove(&range.start);
        }
        mapped
    }

    /// Unmaps every piece in a range, and frees its memory. Parts of the range that aren't mapped are
    /// skipped.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the range covers only a part of a piece, and nothing has changed then. If
    /// the driver fails to unmap a piece, that piece stays mapped and the others are still unmapped.
    ///
    /// # Safety
    ///
    /// No queued work may touch the range, since this call may not wait for it.
    pub unsafe fn unmap(&self, range: Range<usize>) -> Result<()> {
        self.check(&range)?;
        if range.is_empty() {
            return Ok(());
        }
        let ability = self.device.virtual_memory()?;
        let mut outcome = Ok(());
        for piece in self.claim(&range)? {
            // SAFETY: a whole piece, which the table gives to this call alone, and which is idle.
            let unmapped = unsafe { ability.unmap(self.ptr.add(piece.start), piece.len()) };
            let mut pieces = lock(&self.pieces);
            if unmapped.is_ok() {
                pieces.by_start.remove(&piece.start);
                pieces.mapped -= piece.len();
            } else {
                pieces.set(&piece, false);
            }
            outcome = outcome.and(unmapped);
        }
        outcome
    }

    /// Marks every piece in `range` as changing, or none.
    fn claim(&self, range: &Range<usize>) -> Result<Vec<Range<usize>>> {
        let mut pieces = lock(&self.pieces);
        let claimed = pieces.touching(range).map(|(piece, changing)| {
            let fault = if piece.start < range.start || piece.end > range.end {
                "can be unmapped only as a whole"
            } else if changing {
                "is being mapped or unmapped by another thread"
            } else {
                return Ok(piece);
            };
            Err(Error::Invalid(format!("can't unmap {range:?}: the piece {piece:?} {fault}")))
        });
        let claimed = claimed.collect::<Result<Vec<_>>>()?;
        claimed.iter().for_each(|piece| pieces.set(piece, true));
        Ok(claimed)
    }

    fn check(&self, range: &Range<usize>) -> Result<()> {
        let (&Range { start, end }, len, page) = (range, self.len, self.page);
        if start <= end && end <= len && start.is_multiple_of(page) && end.is_multiple_of(page) {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "{range:?} isn't a range of whole {page}-byte pages in a reservation of {len} bytes"
        )))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.len == 0 {
            return;
        }
        let (device, ptr, len) = (self.device.clone(), self.ptr, self.len);
        let pieces = mem::take(&mut lock(&self.pieces).by_start);
        reclaim::release(move || {
            // SAFETY: whole pieces, and then the whole reservation if they all went. Whoever
            // queued work on them has promised to keep them until it has ended.
            let freed = device.virtual_memory().and_then(|ability| unsafe {
                let mut unmapped = Ok(());
                for (start, piece) in pieces {
                    unmapped = unmapped.and(ability.unmap(ptr.add(start), piece.end - start));
                }
                unmapped.and_then(|()| ability.unreserve(ptr, len))
            });
            if let Err(error) = freed {
                tracing::warn!(%error, len, "a reservation could not be freed");
            }
        });
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation")
            .field("ptr", &self.ptr)
            .field("len", &self.len)
            .field("mapped", &self.mapped())
            .finish()
    }
}
