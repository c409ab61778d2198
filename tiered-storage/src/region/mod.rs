//! Regions: allocations at fixed addresses, which sleep and wake together.
//!
//! A region is a client of its store. Its slabs are stable buffers, each pinned to the device for
//! life, so that only the region's own sleep takes one away. Nobody reports writes to a slab, so
//! the store's other copies of an awake slab may be out of date. A sleep sees to that first.

mod allocation;
mod kept;
mod slabs;
mod sleep;
mod stats;

use std::{
    fmt, mem,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use device_backend::Stream;

pub use self::{
    allocation::{Allocation, AllocationLease},
    stats::RegionStats,
};
use self::{slabs::Slabs, stats::Totals};
use crate::{Error, Result, Store, lock};

/// Device memory that can go back to the driver, and come back at the same addresses.
///
/// A region serves code that holds plain addresses and takes no lease for each use, such as a
/// framework's tensors or a captured graph. All of its allocations are on the device from a
/// [`wake`](Self::wake) until the next [`sleep`](Self::sleep), and every write to them lasts.
///
/// Its memory counts against its store's [stable budget](crate::StoreBuilder::stable_budget), and
/// sleeps in that store's host budget and spill directories. Several regions and other buffers can
/// share a store. Clones are cheap and name the same region.
///
/// ```
/// use tiered_storage::{Device, Region, Sleep, Store};
///
/// let device = Device::auto()?;
/// let stream = device.stream()?;
/// let store = Store::builder(&device).stable_budget(1 << 30).host_budget(16 << 20).build()?;
/// let region = Region::new(&store)?;
///
/// let weights = region.allocate(4)?; // build `weights.ptr()` into your tensors and graphs
/// stream.write(&mut weights.lease()?, &[1, 2, 3, 4])?;
///
/// region.sleep(Sleep::Host)?;
/// assert_eq!(region.stats().used(tiered_storage::Tier::Device), 0);
/// region.wake()?;
///
/// let mut bytes = [0; 4];
/// stream.read(&weights.lease()?, &mut bytes)?;
/// assert_eq!(bytes, [1, 2, 3, 4]);
/// # Ok::<(), tiered_storage::Error>(())
/// ```
#[derive(Clone)]
pub struct Region(Arc<Shared>);

struct Shared {
    store: Store,
    /// For fingerprints, and for the spans that outlast a discard.
    stream: Stream,
    /// Held throughout a call that depends on whether the region sleeps, or that changes it.
    turn: Mutex<()>,
    /// Never held during a wait, since an allocation may be dropped by the thread that would end it.
    slabs: Mutex<Slabs>,
    totals: Mutex<Totals>,
    leases: AtomicUsize,
    is_asleep: AtomicBool,
    is_frozen: AtomicBool,
}

impl Region {
    /// Makes an empty region, which is awake and takes no memory.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if the device has no virtual memory.
    pub fn new(store: &Store) -> Result<Self> {
        store.runtime().check_process()?;
        // A device with no virtual memory says so here, and not at the first allocation.
        store.device().reserve(0)?;
        Ok(Self(Arc::new(Shared {
            store: store.clone(),
            stream: store.device().stream()?,
            turn: Mutex::default(),
            slabs: Mutex::default(),
            totals: Mutex::default(),
            leases: AtomicUsize::new(0),
            is_asleep: AtomicBool::new(false),
            is_frozen: AtomicBool::new(false),
        })))
    }

    /// The store that has the region's memory.
    pub fn store(&self) -> &Store {
        &self.0.store
    }

    /// Whether a sleep has succeeded, and no wake since.
    pub fn is_asleep(&self) -> bool {
        self.0.is_asleep.load(SeqCst)
    }

    /// Whether the [hint](Self::set_frozen) is on.
    pub fn is_frozen(&self) -> bool {
        self.0.is_frozen.load(SeqCst)
    }

    /// Waits for another thread's sleep or wake.
    fn take_turn(&self) -> Result<MutexGuard<'_, ()>> {
        self.store().runtime().check_process()?;
        Ok(lock(&self.0.turn))
    }

    fn keep_awake(&self) -> Result<MutexGuard<'_, ()>> {
        let turn = self.take_turn()?;
        if self.is_asleep() {
            return Err(Error::Invalid("the region is asleep; call wake() first".into()));
        }
        Ok(turn)
    }

    /// Whether this process is a forked child, which may find the locks held and has no driver.
    fn is_inherited(&self) -> bool {
        self.store().runtime().check_process().is_err()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.is_inherited() {
            mem::forget(self.0.clone());
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("is_asleep", &self.is_asleep())
            .field("is_frozen", &self.is_frozen())
            .finish_non_exhaustive()
    }
}
