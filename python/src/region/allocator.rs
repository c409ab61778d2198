//! The functions that PyTorch's pluggable allocator calls, from any thread and with no need of the GIL.
//!
//! They get no context pointer. The calling thread doesn't identify the region either, since autograd's
//! thread allocates on behalf of a thread that captures. So each region gets its own allocating
//! function from a fixed table.

use std::{
    collections::BTreeMap,
    ffi::{c_int, c_void},
    mem,
    panic::catch_unwind,
    ptr,
    sync::{
        Arc, Mutex, MutexGuard, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use device_backend::{
    drop_later,
    process::{Birth, hold_across_forks},
};
use tiered_storage::Allocation;

use crate::{
    error::{Result, invalid},
    lock,
    region::RegionState,
};

type Allocate = extern "C" fn(usize, c_int, *mut c_void) -> *mut c_void;
type Free = extern "C" fn(*mut c_void, usize, c_int, *mut c_void);

const ROW: usize = 32;
const SLOTS: usize = ROW * ROW;

macro_rules! table {
    ($($index:literal)*) => { table!(@rows [$($index)*] $($index)*) };
    (@rows $columns:tt $($row:literal)*) => { [$(table!(@row $row $columns)),*] };
    (@row $row:literal [$($column:literal)*]) => { [$(allocate_for::<{ $row * ROW + $column }>),*] };
}

#[allow(clippy::erasing_op, clippy::identity_op, reason = "rows and columns count from zero")]
static FUNCTIONS: [[Allocate; ROW]; ROW] =
    table!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);

struct Registry {
    slots: BTreeMap<usize, Weak<RegionState>>,
    /// Slots are taken in turn, so a pool that outlives its region finds its slot empty.
    next: usize,
    /// By address.
    allocations: BTreeMap<u64, (Allocation, Arc<RegionState>)>,
}

/// Never held while a region's own locks are taken.
static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { slots: BTreeMap::new(), next: 0, allocations: BTreeMap::new() });
static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// The fork generation of the process that last made a region. A forked child must not call the driver.
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// The addresses of the region's allocating function, and of the freeing one.
pub(crate) fn functions_for(region: &Arc<RegionState>) -> Result<(usize, usize)> {
    GENERATION.store(Birth::now().generation(), Relaxed);
    let mut registry = lock(&REGISTRY);
    registry.slots.retain(|_, region| region.strong_count() > 0);
    let mut slots = (0..SLOTS).map(|step| (registry.next + step) % SLOTS);
    let slot = slots.find(|slot| !registry.slots.contains_key(slot)).ok_or_else(|| {
        invalid(format!(
            "{SLOTS} regions are in use, which is the most; drop some, and their tensors"
        ))
    })?;
    registry.slots.insert(slot, Arc::downgrade(region));
    registry.next = slot + 1;
    Ok((FUNCTIONS[slot / ROW][slot % ROW] as usize, free_for_pytorch as Free as usize))
}

pub(crate) fn allocate(region: &Arc<RegionState>, len: usize) -> Result<u64> {
    tiered_storage::make_room(region.memory.store().device(), len as u64);
    let allocation = region.memory.allocate(len)?;
    let address = allocation.ptr().addr();
    lock(&REGISTRY).allocations.insert(address, (allocation, region.clone()));
    Ok(address)
}

pub(crate) fn free(address: u64) {
    if IS_EXITING.load(Relaxed) {
        return;
    }
    let Some((allocation, region)) = lock(&REGISTRY).allocations.remove(&address) else { return };
    // PyTorch frees memory that kernels may still use, because `cudaFree` would wait for them.
    allocation.free();
    // Dropping a region joins its threads, which shouldn't happen under PyTorch's lock.
    Arc::into_inner(region).into_iter().for_each(drop_later);
}

pub(crate) fn region_at(address: u64) -> Option<Arc<RegionState>> {
    let registry = lock(&REGISTRY);
    let (start, (allocation, region)) = registry.allocations.range(..=address).next_back()?;
    (address - start < allocation.len() as u64).then(|| region.clone())
}

/// Stops freeing memory, since the driver may be unloaded before the last tensor is dropped.
pub(crate) fn begin_exit() {
    IS_EXITING.store(true, Relaxed);
    lock(&REGISTRY).slots.values().for_each(|region| mem::forget(region.upgrade()));
}

/// Lets a forked child use the registry. Call it before the first region is made.
pub(crate) fn watch_forks() {
    hold_across_forks!(MutexGuard<'static, Registry> = lock(&REGISTRY));
}

extern "C" fn allocate_for<const SLOT: usize>(len: usize, _: c_int, _: *mut c_void) -> *mut c_void {
    allocate_in(SLOT, len)
}

/// PyTorch turns null into its own error for a lack of memory.
#[inline(never)]
fn allocate_in(slot: usize, len: usize) -> *mut c_void {
    let address = catch_unwind(|| {
        if Birth::now().generation() != GENERATION.load(Relaxed) {
            return None;
        }
        let region = lock(&REGISTRY).slots.get(&slot)?.upgrade()?;
        usize::try_from(allocate(&region, len).ok()?).ok()
    });
    ptr::with_exposed_provenance_mut(address.ok().flatten().unwrap_or(0))
}

extern "C" fn free_for_pytorch(address: *mut c_void, _: usize, _: c_int, _: *mut c_void) {
    if Birth::now().generation() == GENERATION.load(Relaxed) {
        let _ = catch_unwind(|| free(address.addr() as u64));
    }
}
