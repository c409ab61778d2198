//! The pages behind stable addresses: which buffers share one, and which must be mapped.
//!
//! A page is a reservation of its own that is mapped whole. It counts against the budget while any
//! of its buffers has room in it. Mapping and unmapping are left to the worker.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use device_backend::{DevicePtr, Reservation};
use pool_alloc::{Extent, Ranges};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PageId(u64);

/// A stable buffer's addresses, for life.
pub(crate) struct Slot {
    pub(crate) page: PageId,
    pub(crate) page_len: u64,
    pub(crate) ptr: DevicePtr,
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
pub(crate) struct Pages {
    budget: u64,
    used: u64,
    pages: HashMap<PageId, Page>,
    next: u64,
    /// The shared page that is being filled. Buffers that are made together mostly sleep together,
    /// so filling older pages' gaps would keep those pages mapped for unrelated buffers.
    open: Option<PageId>,
    /// Shared pages in which a buffer has left a gap of half the page.
    roomy: BTreeSet<PageId>,
    /// Pages that have lost their last resident since the worker last looked.
    retired: Vec<(PageId, Arc<Reservation>)>,
}

impl Pages {
    pub(crate) fn new(budget: u64) -> Self {
        Self { budget, ..Self::default() }
    }

    pub(crate) fn budget(&self) -> u64 {
        self.budget
    }

    pub(crate) fn used(&self) -> u64 {
        self.used
    }

    /// A slot in a shared page that exists, for a buffer of at most half a page.
    pub(crate) fn share(&mut self, len: usize) -> Option<Slot> {
        loop {
            if let Some(slot) = self.open.and_then(|page| self.slot_in(page, len)) {
                return Some(slot);
            }
            self.open = Some(self.roomy.pop_first()?);
        }
    }

    /// A slot in a new page, which is shared if the buffer takes at most half of it.
    pub(crate) fn add(&mut self, addresses: Reservation, len: usize, shared: bool) -> Slot {
        let (page, page_len, ptr) = (PageId(self.next), addresses.len() as u64, addresses.ptr());
        self.next += 1;
        let shares = shared.then(|| Box::new(Ranges::new(0..page_len)));
        self.pages.insert(page, Page { addresses: Arc::new(addresses), shares, residents: 0 });
        self.open = shared.then_some(page).or(self.open);
        self.slot_in(page, len).unwrap_or(Slot { page, page_len, ptr, share: None })
    }

    fn slot_in(&mut self, id: PageId, len: usize) -> Option<Slot> {
        let page = self.pages.get_mut(&id)?;
        // An empty buffer takes a share too, which keeps the page alive.
        let share = page.shares.as_mut()?.alloc(len.max(1) as u64).ok()?;
        let ptr = DevicePtr::new(page.addresses.ptr().addr() + share.offset());
        Some(Slot { page: id, page_len: page.addresses.len() as u64, ptr, share: Some(share) })
    }

    /// The buffer is gone, and had no room.
    pub(crate) fn vacate(&mut self, slot: Slot) {
        let shares = self.pages.get_mut(&slot.page).and_then(|page| page.shares.as_mut());
        if let (Some(shares), Some(share)) = (shares, slot.share) {
            shares.free(share);
            if shares.used() > 0 {
                if shares.largest_hole() >= slot.page_len / 2 {
                    self.roomy.insert(slot.page);
                }
                return;
            }
        }
        self.roomy.remove(&slot.page);
        self.retired.extend(self.pages.remove(&slot.page).map(|page| (slot.page, page.addresses)));
    }

    pub(crate) fn residents(&self, page: PageId) -> usize {
        self.pages.get(&page).map_or(0, |page| page.residents)
    }

    pub(crate) fn addresses(&self, page: PageId) -> &Arc<Reservation> {
        &self.pages[&page].addresses
    }

    /// Gives a buffer room in its page, if the budget has it.
    pub(crate) fn enter(&mut self, slot: &Slot) -> bool {
        let len = if self.residents(slot.page) == 0 { slot.page_len } else { 0 };
        let fits = len <= self.budget - self.used;
        if fits {
            self.used += len;
            self.pages.entry(slot.page).and_modify(|page| page.residents += 1);
        }
        fits
    }

    /// Says whether that was the page's last resident.
    pub(crate) fn leave(&mut self, slot: &Slot) -> bool {
        let Some(page) = self.pages.get_mut(&slot.page) else { return false };
        page.residents -= 1;
        if page.residents == 0 {
            self.used -= slot.page_len;
            self.retired.push((slot.page, page.addresses.clone()));
        }
        page.residents == 0
    }

    pub(crate) fn retired_count(&self) -> usize {
        self.retired.len()
    }

    /// The retired pages that nobody has come back to.
    pub(crate) fn take_retired(&mut self) -> Vec<Arc<Reservation>> {
        let retired = std::mem::take(&mut self.retired).into_iter();
        retired.filter(|(id, _)| self.residents(*id) == 0).map(|(_, it)| it).collect()
    }
}
