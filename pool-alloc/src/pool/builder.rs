//! The settings of a new pool.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use device_backend::{Device, DeviceMemory, HostBuffer, PinnedMemory, Registered};

use super::arena::Arena;
use super::books::Books;
use super::growth::{Addresses, Growth, Source};
use super::layout::Layout;
use super::memory::{Allocation, allocate_aligned, too_large};
use super::region::Hook;
use super::stream_frees::PendingFrees;
use super::{Memory, Pool, RegionHook, Stats};
use crate::{DEFAULT_ALIGNMENT, Error, Result};

/// The settings of a new pool, from [`Pool::device`], [`Pool::pinned`] or `Pool::shared`.
#[must_use = "a builder does nothing until `build` is called"]
pub struct PoolBuilder<M = DeviceMemory> {
    pub(super) device: Device,
    capacity: Option<u64>,
    limit: Option<u64>,
    step: u64,
    alignment: u64,
    split_share: Option<f64>,
    hook: Option<Box<dyn Hook>>,
    pub(super) supplied: Option<Result<Allocation>>,
    kind: PhantomData<fn() -> M>,
}

impl<M: Memory> PoolBuilder<M> {
    pub(super) fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            capacity: None,
            limit: None,
            step: 32 << 20,
            alignment: DEFAULT_ALIGNMENT,
            split_share: None,
            hook: None,
            supplied: None,
            kind: PhantomData,
        }
    }

    /// How many bytes the pool allocates when it is built, rounded up to the alignment. They are never
    /// trimmed.
    pub fn capacity(mut self, bytes: u64) -> Self {
        self.capacity = Some(bytes);
        self
    }

    /// Lets the pool grow, when no hole fits, until it has this many bytes. By default it is fixed.
    ///
    /// Device memory grows inside one range of addresses where the backend has virtual memory, so
    /// that holes merge across growth. The sizes are then rounded up to pages, usually of 2 MiB.
    /// Otherwise, and with a [hook](Self::hook), each growth is a region of its own.
    pub fn grow_to(mut self, bytes: u64) -> Self {
        self.limit = Some(bytes);
        self
    }

    /// The step in which the pool grows and is [trimmed](Pool::trim): 32 MiB by default.
    pub fn grow_by(mut self, bytes: u64) -> Self {
        self.step = bytes;
        self
    }

    /// What every block's address is a multiple of: a power of two, 512 by default.
    pub fn alignment(mut self, bytes: u64) -> Self {
        self.alignment = bytes;
        self
    }

    /// Splits a hole only for a request of at most this share of it, from 0 to 1. A larger request
    /// takes the whole hole. The default is 1, which always splits; the classic RDMA pool has 0.5.
    pub fn split_up_to(mut self, share: f64) -> Self {
        self.split_share = Some(share).filter(|&share| share != 1.0);
        self
    }

    /// Calls `hook` whenever a region is added or removed. No block then spans two regions.
    pub fn hook(mut self, hook: impl RegionHook) -> Self {
        self.hook = Some(Box::new(hook));
        self
    }

    /// Allocates the pool's initial memory. A fixed pool never asks the driver for more.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if there is no size or the settings conflict, [`Error::Device`] if the
    /// driver has too little memory, and [`Error::Hook`] if the hook refuses the first region.
    pub fn build(self) -> Result<Pool<M>> {
        let Self { device, capacity, limit, step, split_share, hook, supplied, .. } = self;
        let refuse = |why: &str| Err(Error::Invalid(why.into()));
        match (capacity, limit, &supplied) {
            (None, None, None) => {
                return refuse("a pool needs a size: call `capacity`, `grow_to` or `over`");
            }
            (Some(_), _, Some(_)) | (_, Some(_), Some(_)) => {
                return refuse("a pool `over` your memory has that memory's size");
            }
            (Some(capacity), Some(limit), _) if capacity > limit => {
                return refuse(&format!(
                    "the capacity, {capacity} bytes, is above the limit, {limit}"
                ));
            }
            _ => {}
        }
        if let Some(share) = split_share.filter(|share| !(0.0..=1.0).contains(share)) {
            return refuse(&format!("a share is from 0 to 1, and {share} isn't"));
        }
        let alignment = if self.alignment.is_power_of_two() {
            self.alignment.max(M::GRAIN)
        } else {
            self.alignment
        };
        let layout = Layout::new(alignment)?;

        let page =
            device.page_size().filter(|_| limit.is_some() && hook.is_none() && !M::HOST_VISIBLE);
        let unit = alignment.max(page.unwrap_or(1) as u64);
        // A size so large that rounding it up overflows means "no limit".
        let round =
            |bytes: u64| bytes.checked_next_multiple_of(unit).unwrap_or(u64::MAX / unit * unit);
        let asked = capacity.unwrap_or(0);
        let capacity =
            Some(round(asked)).filter(|&it| it < 1 << 63).ok_or_else(|| too_large(asked, unit))?;
        let stats = Stats::new(limit.map_or(capacity, round));
        let source = match page {
            Some(_) => Source::Mapped(Addresses::reserve(&device, stats.limit, unit)?),
            None => Source::Separate(allocate_aligned::<M>),
        };
        let growth = Growth { step: round(step.max(1)), source };

        let (frees, parts, notes) = (PendingFrees::default(), BTreeMap::new(), Vec::new());
        let books = Books {
            layout,
            frees,
            parts,
            changes: 0,
            notes,
            split_share,
            recording: None,
            written: Vec::new(),
            stats,
        };
        let mut arena = Arena::new(device, books, hook);
        if let Some(allocation) = supplied {
            arena.adopt(allocation?, u64::MAX, false)?;
            let stats = &mut arena.lock().stats;
            stats.limit = stats.capacity;
        } else if !arena.grow(&growth, capacity, true)? {
            return Err(too_large(asked, unit));
        }
        arena.growth = limit.map(|_| growth);
        Ok(Pool { arena: Arc::new(arena), kind: PhantomData })
    }
}

impl PoolBuilder<DeviceMemory> {
    /// Makes the pool divide your memory instead of allocating its own. The ends are rounded inwards to
    /// the alignment. Wrap a framework's memory with [`DeviceMemory::from_raw`].
    pub fn over(mut self, memory: DeviceMemory) -> Self {
        let (ptr, len) = (memory.ptr(), memory.len());
        self.supplied = Some(match *memory.device() == self.device {
            true => Ok(Allocation::new(memory, ptr.addr(), len, ptr)),
            false => Err(Error::Invalid(format!(
                "the memory is of another `Device`, on {}",
                memory.device().description()
            ))),
        });
        self
    }
}

impl PoolBuilder<PinnedMemory> {
    /// Pins your memory, such as a `Vec<u8>` or a mapping, and makes the pool divide it instead of
    /// allocating its own. The ends are rounded inwards to the alignment.
    pub fn over(mut self, memory: impl AsMut<[u8]> + Send + 'static) -> Self {
        let adopt = |pinned: Registered<_>| {
            let (start, len) =
                (HostBuffer::as_ptr(&pinned).expose_provenance(), HostBuffer::len(&pinned));
            let device_ptr = pinned.device_ptr();
            Allocation::new(pinned, start as u64, len, device_ptr)
        };
        self.supplied =
            Some(self.device.register(memory).map(adopt).map_err(|it| Error::Device(it.into())));
        self
    }
}

impl<M> fmt::Debug for PoolBuilder<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuilder")
            .field("device", &self.device)
            .field("capacity", &self.capacity)
            .field("limit", &self.limit)
            .field("alignment", &self.alignment)
            .finish_non_exhaustive()
    }
}
