//! A region's slabs: how long a new one is, and where an allocation goes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use device_backend::DevicePtr;
use pool_alloc::{Extent, Ranges};

use super::kept::Kept;
use crate::{Buffer, Error, PinGuard, Result, Store, Tier};

/// As in PyTorch's own allocator, and in [`Ranges`].
const ALIGNMENT: usize = 512;
/// Mapping a slab takes about as long as copying 2 MiB, so smaller allocations than this share one.
const LEAST_ALONE: usize = 16 << 20;
const MOST_SHARED: usize = 32 << 20;
/// The unit of a shared slab, on a device whose pages are no larger.
const LEAST_SHARED: usize = 2 << 20;

/// A stable buffer that holds one large allocation, or any number of small ones.
pub(super) struct Slab {
    pub(super) buffer: Buffer,
    pub(super) ptr: DevicePtr,
    /// Of the bytes that its other copies have, if they were made while the region was frozen.
    pub(super) fingerprint: Mutex<Option<u64>>,
    pub(super) kept: Mutex<Kept>,
    _resident: PinGuard,
}

impl Slab {
    /// Maps a new slab. It queues nothing on any stream.
    pub(super) fn new(store: &Store, len: usize) -> Result<Self> {
        let buffer = store.build_buffer(len).name("a region's slab").stable().build()?;
        let resident = buffer.pin(Tier::Device);
        store.wake_uninit([&buffer]).wait()?;
        Ok(Self {
            ptr: buffer.stable_ptr().expect("the buffer is stable, and this process's"),
            buffer,
            fingerprint: Mutex::default(),
            kept: Mutex::default(),
            _resident: resident,
        })
    }

    pub(super) fn len(&self) -> usize {
        self.buffer.len()
    }

    pub(super) fn is_in(&self, tier: Tier) -> bool {
        self.buffer.state().is_in(tier)
    }
}

/// The room that an allocation of `len` bytes takes.
pub(super) fn room_for(len: usize) -> Result<usize> {
    (len.max(1).checked_next_multiple_of(ALIGNMENT))
        .ok_or_else(|| Error::Invalid(format!("{len} bytes is more than a region can hold")))
}

/// An allocation's part of a slab.
pub(super) struct Place {
    slab: u64,
    extent: Extent,
}

impl Place {
    pub(super) fn ptr(&self) -> DevicePtr {
        DevicePtr::new(self.slab + self.extent.offset())
    }
}

struct Entry {
    slab: Arc<Slab>,
    ranges: Ranges,
    is_shared: bool,
}

#[derive(Default)]
pub(super) struct Slabs {
    by_address: BTreeMap<u64, Entry>,
    /// Each slab's largest hole, and its address.
    holes: BTreeSet<(u64, u64)>,
    shared_bytes: usize,
}

impl Slabs {
    pub(super) fn all(&self) -> Vec<Arc<Slab>> {
        self.by_address.values().map(|entry| entry.slab.clone()).collect()
    }

    /// The lengths to try for a new slab that has `room`: the best, and the least.
    pub(super) fn lens_for(&self, room: usize, page: usize) -> [usize; 2] {
        [self.shared_bytes, 0].map(|shared_bytes| slab_len(room, shared_bytes, page))
    }

    /// In the slab whose largest hole fits best, if any has room.
    pub(super) fn place(&mut self, room: usize) -> Option<Place> {
        let &(_, slab) = self.holes.range((room as u64, 0)..).next()?;
        self.place_in(slab, room)
    }

    /// Adds a slab, with its first allocation.
    pub(super) fn add(&mut self, slab: Slab, room: usize) -> Place {
        let (address, len, is_shared) = (slab.ptr.addr(), slab.len(), room < LEAST_ALONE);
        self.shared_bytes += if is_shared { len } else { 0 };
        let entry = Entry { slab: Arc::new(slab), ranges: Ranges::new(0..len as u64), is_shared };
        self.by_address.insert(address, entry);
        self.place_in(address, room).expect("the slab was made for it")
    }

    /// Hands the slab out if that was its last allocation.
    pub(super) fn free(&mut self, Place { slab, extent }: Place) -> Option<Arc<Slab>> {
        let ranges = &mut self.by_address.get_mut(&slab)?.ranges;
        self.holes.remove(&(ranges.largest_hole(), slab));
        ranges.free(extent);
        if ranges.used() > 0 {
            self.holes.insert((ranges.largest_hole(), slab));
            return None;
        }
        let Entry { slab, is_shared, .. } = self.by_address.remove(&slab)?;
        self.shared_bytes -= if is_shared { slab.len() } else { 0 };
        Some(slab)
    }

    fn place_in(&mut self, slab: u64, room: usize) -> Option<Place> {
        let ranges = &mut self.by_address.get_mut(&slab)?.ranges;
        let before = ranges.largest_hole();
        let extent = ranges.alloc(room as u64).ok()?;
        self.holes.remove(&(before, slab));
        self.holes.insert((ranges.largest_hole(), slab));
        Some(Place { slab, extent })
    }
}

/// A slab is mapped and copied whole, so shared ones start at a page and grow with those that
/// exist. Each fits a whole number of allocations like its first, since more of those tend to follow.
fn slab_len(room: usize, shared_bytes: usize, page: usize) -> usize {
    if room >= LEAST_ALONE {
        return room;
    }
    let count = ((shared_bytes / 4).min(MOST_SHARED) / room).max(1);
    (count * room).next_multiple_of(page.max(LEAST_SHARED))
}
