//! The pages behind stable addresses: which buffers share one, and which must be mapped.
//!
//! A page is a reservation of its own that is mapped whole. It counts against the budget while any
//! of its buffers has room in it. Mapping and unmapping are left to the keeper.

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    sync::Arc,
};

use device_backend::{DevicePtr, Reservation};
use pool_alloc::{Extent, Ranges};

use crate::BufferId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct PageId(u64);

/// A stable buffer's addresses, for life.
pub(super) struct Seat {
    pub(super) page: PageId,
    pub(super) page_len: u64,
    pub(super) ptr: DevicePtr,
    /// `None` in a page of its own.
    share: Option<Extent>,
}

struct Page {
    addresses: Arc<Reservation>,
    shares: Option<Box<Ranges>>,
    /// How many of its buffers have room in it now.
    residents: usize,
}

#[derive(Default)]
pub(super) struct Pages {
    pages: HashMap<PageId, Page>,
    next: u64,
    /// The shared page that is being filled. Buffers that are made together mostly sleep together,
    /// so filling older pages' gaps would keep those pages mapped for a stranger's sake.
    open: Option<PageId>,
    /// Shared pages in which a buffer has left a gap of half the page.
    roomy: BTreeSet<PageId>,
    /// Pages that have lost their last resident since the keeper last looked.
    retired: Vec<(PageId, Arc<Reservation>)>,
}

impl Pages {
    /// A seat in a shared page that exists, for a buffer of at most half a page.
    pub(super) fn share(&mut self, len: usize) -> Option<Seat> {
        loop {
            if let Some(seat) = self.open.and_then(|page| self.seat_in(page, len)) {
                return Some(seat);
            }
            self.open = Some(self.roomy.pop_first()?);
        }
    }

    /// A seat in a new page, which is shared if the buffer takes at most half of it.
    pub(super) fn add(&mut self, addresses: Reservation, len: usize, shared: bool) -> Seat {
        let (page, page_len, ptr) = (PageId(self.next), addresses.len() as u64, addresses.ptr());
        self.next += 1;
        let shares = shared.then(|| Box::new(Ranges::new(0..page_len)));
        self.pages.insert(page, Page { addresses: Arc::new(addresses), shares, residents: 0 });
        self.open = shared.then_some(page).or(self.open);
        self.seat_in(page, len).unwrap_or(Seat { page, page_len, ptr, share: None })
    }

    fn seat_in(&mut self, id: PageId, len: usize) -> Option<Seat> {
        let page = self.pages.get_mut(&id)?;
        // An empty buffer takes a share too, which keeps the page alive.
        let share = page.shares.as_mut()?.alloc(len.max(1) as u64).ok()?;
        let ptr = DevicePtr::new(page.addresses.ptr().addr() + share.offset());
        Some(Seat { page: id, page_len: page.addresses.len() as u64, ptr, share: Some(share) })
    }

    /// The buffer is gone, and had no room.
    pub(super) fn vacate(&mut self, seat: Seat) {
        let shares = self.pages.get_mut(&seat.page).and_then(|page| page.shares.as_mut());
        if let (Some(shares), Some(share)) = (shares, seat.share) {
            shares.free(share);
            if shares.used() > 0 {
                if shares.largest_hole() >= seat.page_len / 2 {
                    self.roomy.insert(seat.page);
                }
                return;
            }
        }
        self.roomy.remove(&seat.page);
        self.retired.extend(self.pages.remove(&seat.page).map(|page| (seat.page, page.addresses)));
    }

    pub(super) fn residents(&self, page: PageId) -> usize {
        self.pages.get(&page).map_or(0, |page| page.residents)
    }

    pub(super) fn addresses(&self, page: PageId) -> &Arc<Reservation> {
        &self.pages[&page].addresses
    }

    pub(super) fn enter(&mut self, page: PageId) {
        self.pages.entry(page).and_modify(|page| page.residents += 1);
    }

    /// Says whether that was the page's last resident.
    pub(super) fn leave(&mut self, id: PageId) -> bool {
        let Some(page) = self.pages.get_mut(&id) else { return false };
        page.residents -= 1;
        if page.residents == 0 {
            self.retired.push((id, page.addresses.clone()));
        }
        page.residents == 0
    }

    pub(super) fn retired_count(&self) -> usize {
        self.retired.len()
    }

    /// The retired pages that nobody has come back to.
    pub(super) fn take_retired(&mut self) -> Vec<Arc<Reservation>> {
        let retired = std::mem::take(&mut self.retired).into_iter();
        retired.filter(|(id, _)| self.residents(*id) == 0).map(|(_, it)| it).collect()
    }
}

/// Choosing victims among stable buffers. Only a page that loses all its residents makes room.
#[derive(Default)]
pub(super) struct Tally {
    /// Room that no need has been promised yet.
    free: u64,
    seen: HashSet<BufferId>,
    partly_marked: HashMap<PageId, Vec<BufferId>>,
    /// Pages whose residents are all marked, with their lengths, and the sum of those.
    marked: VecDeque<(u64, Vec<BufferId>)>,
    marked_bytes: u64,
}

impl Tally {
    pub(super) fn new(free: u64) -> Self {
        Self { free, ..Self::default() }
    }

    pub(super) fn mark(&mut self, id: BufferId, seat: &Seat, pages: &Pages) {
        if !self.seen.insert(id) {
            return;
        }
        let marked = self.partly_marked.entry(seat.page).or_default();
        marked.push(id);
        if marked.len() == pages.residents(seat.page) {
            self.marked.push_back((seat.page_len, std::mem::take(marked)));
            self.marked_bytes += seat.page_len;
        }
    }

    /// Sets `len` aside if the marked pages allow it, and adds their buffers to `victims`.
    pub(super) fn take(&mut self, len: u64, victims: &mut Vec<BufferId>) -> bool {
        if self.free + self.marked_bytes < len {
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
