//! A device budget that takes what the device can spare, and shrinks when the rest of the program
//! needs memory.

mod patience;

use std::{
    fmt,
    ops::RangeInclusive,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use device_backend::{
    drop_later,
    process::{Birth, contain},
};

use self::patience::{Chance, Patience};
use crate::{
    Device, Error, Result, Store, lock,
    space::{ALIGNMENT, footprint},
};

/// The least time between two queries of the free memory, which would slow short passes down.
const BETWEEN_LOOKS: Duration = Duration::from_millis(200);
/// How long a call waits for a change of the budget. The change waits for streams, and those may be
/// waiting for our caller.
const DEADLINE: Duration = Duration::from_secs(60);

/// This process's budgets. The lock is never held while another is taken.
fn all() -> MutexGuard<'static, Vec<Weak<Shared>>> {
    /// One list for each generation of forks, since a forked child may find its parent's lock held.
    static ALL: [Mutex<Vec<Weak<Shared>>>; 16] = [const { Mutex::new(Vec::new()) }; _];
    lock(&ALL[(Birth::now().generation() % 16) as usize])
}

/// Keeps a store's device budget at what the device can spare, within a range.
///
/// The budget leaves some device memory free: the *headroom*. When less than half of the headroom
/// is free, or would be after an allocation that is announced to [`make_room`], the budget falls
/// until all of the headroom is free again. The budget rises once memory has been unused for some
/// passes.
///
/// ```
/// # use tiered_storage::{Device, ElasticBudget, Store, make_room};
/// let device = Device::auto()?;
/// let store = Store::builder(&device).host_budget(64 << 20).build()?;
/// let budget = ElasticBudget::new(&store, device.memory_info()?.headroom());
/// budget.set_range(4 << 20..=64 << 20)?; // the largest lease, and all of the buffers
/// for _pass in 0..3 {
///     budget.begin_pass(|| { /* empty your own allocator's cache */ })?;
///     make_room(&device, 1 << 20); // before each allocation from the driver
///     let _activations = device.alloc(1 << 20)?;
/// }
/// # Ok::<(), tiered_storage::Error>(())
/// ```
///
/// Its calls block. Dropping it leaves the budget as it is.
pub struct ElasticBudget(Arc<Shared>);

struct Shared {
    store: Store,
    headroom: u64,
    bytes: AtomicU64,
    /// Held for the length of a change.
    change: Mutex<()>,
    /// Held only for a moment.
    state: Mutex<State>,
    let_go: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

struct State {
    least: u64,
    most: u64,
    /// The highest that the budget has been, up to the most.
    best: u64,
    has_given_way: bool,
    patience: Patience,
    last_pass: Instant,
    last_look: Instant,
}

impl ElasticBudget {
    /// Takes over the device budget of `store`, which stays as it is until it gets a range.
    pub fn new(store: &Store, headroom: u64) -> Self {
        let bytes = store.runtime().lock_if_ours().map_or(0, |it| it.device_budget());
        let now = Instant::now();
        let state = State {
            least: bytes,
            most: bytes,
            best: bytes,
            has_given_way: false,
            patience: Patience::new(),
            last_pass: now,
            last_look: now,
        };
        let (store, change, state) = (store.clone(), Mutex::default(), Mutex::new(state));
        let (bytes, let_go) = (bytes.into(), OnceLock::new());
        let shared = Arc::new(Shared { store, headroom, bytes, change, state, let_go });
        let mut all = all();
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(&shared));
        Self(shared)
    }

    /// Registers `let_go`, which is called before each change of the budget that leases would
    /// obstruct. It should end the leases of [buffers that stay](crate::Kept). Only the first
    /// function that is registered is used.
    ///
    /// The function runs on whichever thread causes the change, perhaps inside an allocator. It
    /// must not wait for that allocator or change this budget.
    pub fn before_change(&self, let_go: impl Fn() + Send + Sync + 'static) {
        drop(self.0.let_go.set(Box::new(let_go)));
    }

    /// The budget now.
    pub fn bytes(&self) -> u64 {
        self.0.bytes.load(Relaxed)
    }

    /// Sets the budget's minimum and maximum, and takes as much as the device can spare now.
    ///
    /// The minimum is taken even if that uses up the headroom. The device's other elastic budgets
    /// shrink until this one has an equal share. Once this budget has had to shrink, it may later
    /// exceed the maximum by up to an eighth, to make up for fragmentation.
    ///
    /// # Errors
    ///
    /// As for [`Store::set_device_budget`], if even the minimum can't be allocated.
    pub fn set_range(&self, range: RangeInclusive<u64>) -> Result<()> {
        let (this, device) = (&self.0, self.0.store.device());
        this.store.runtime().check_process()?;
        let (least, most) = (footprint(*range.start()), footprint(*range.end()));
        if least > most {
            return Err(Error::Invalid(format!(
                "the budget's minimum of {least} bytes is more than its maximum of {most}"
            )));
        }
        let mut others = OnDevice::of(device);
        let held: u64 = others.0.iter().map(|it| it.bytes.load(Relaxed)).sum();
        let share = (held + this.spare()?) / others.0.len().max(1) as u64;
        others.0.retain(|it| !Arc::ptr_eq(it, this));
        others.make_room(device, share.clamp(least, most).saturating_sub(self.bytes()), true)?;

        let _change = lock(&this.change);
        let wanted = (self.bytes() + this.spare()?).clamp(least, most);
        // Another program may have taken the memory since it was seen.
        this.set(wanted).or_else(|_| this.set(self.bytes().clamp(least, most)))?;
        let mut state = lock(&this.state);
        (state.least, state.most, state.best) = (least, most, self.bytes());
        Ok(())
    }

    /// Call this at the start of each pass of the program, so that the budget follows the free
    /// memory. Most calls only count the pass.
    ///
    /// `empty_cache` is called when memory that the budget gave up may lie unused in the program's
    /// own allocator. While that doesn't help, it is called less and less often.
    ///
    /// # Errors
    ///
    /// Fails if the device can't report its free memory. A change of the budget that fails is no
    /// error, and is tried again in a later pass.
    pub fn begin_pass(&self, empty_cache: impl FnOnce()) -> Result<()> {
        let (this, now, step) = (&self.0, Instant::now(), self.0.headroom / 4);
        this.store.runtime().check_process()?;
        let mut state = lock(&this.state);
        let is_squeezed = self.bytes() < state.best;
        let chance = state.patience.begin_pass(is_squeezed);
        state.last_pass = now;
        if chance != Chance::Cached && now - state.last_look < BETWEEN_LOOKS {
            return Ok(());
        }
        state.last_look = now;
        drop(state);

        if chance == Chance::Cached {
            empty_cache();
        }
        let free = this.store.device().memory_info()?.free;
        if free < this.headroom / 2 {
            make_room(this.store.device(), 0);
        } else if chance != Chance::None {
            let _change = lock(&this.change);
            let (most, before) = (lock(&this.state).ceiling(), self.bytes());
            let wanted = (before + free.saturating_sub(this.headroom)).min(most);
            if wanted > before && wanted >= (before + step).min(most) && this.set(wanted).is_ok() {
                let mut state = lock(&this.state);
                state.best = state.best.max(self.bytes().min(state.most));
                state.patience.grew();
            }
        }
        Ok(())
    }
}

impl State {
    /// Buffers that have come and gone leave holes, so all of them then need more than their sum.
    fn ceiling(&self) -> u64 {
        let holes = (self.most / 8).min(self.least.saturating_mul(4));
        self.most.saturating_add(if self.has_given_way { holes } else { 0 })
    }
}

impl Shared {
    fn spare(&self) -> Result<u64> {
        Ok(self.store.device().memory_info()?.free.saturating_sub(self.headroom))
    }

    /// How far the budget could fall.
    fn slack(&self) -> u64 {
        self.bytes.load(Relaxed).saturating_sub(lock(&self.state).least)
    }

    /// Sets the store's budget, and returns whether the change ended within the deadline. The
    /// caller holds `change`.
    fn set(&self, bytes: u64) -> Result<bool> {
        let (before, bytes) = (self.bytes.load(Relaxed), bytes - bytes % ALIGNMENT);
        if bytes == before {
            return Ok(true);
        }
        let is_in_the_way = bytes < before || !self.store.device().joins_pieces();
        if let Some(let_go) = self.let_go.get().filter(|_| is_in_the_way) {
            contain(let_go);
        }
        // Whoever reads the figure must never see more than the store has.
        self.bytes.fetch_min(bytes, Relaxed);
        let change = |bytes| {
            let pending = self.store.set_device_budget(bytes);
            pending.wait_timeout(DEADLINE).then(|| pending.wait())
        };
        let Some(outcome) = change(bytes) else {
            tracing::warn!(bytes, "a change of the device budget still waits for a stream");
            return Ok(false);
        };
        if outcome.is_err() && bytes < before {
            // Buffers that have no other place keep the memory, so it may as well be used.
            change(before);
        }
        // An error doesn't tell whether the budget has changed.
        self.bytes.store(self.store.runtime().lock().device_budget(), Relaxed);
        outcome.map(|()| true)
    }

    /// Lowers the budget by up to `bytes`. Returns whether it fell, so that lowering it further
    /// could help.
    fn give(&self, bytes: u64) -> bool {
        let _change = lock(&self.change);
        let (before, given) = (self.bytes.load(Relaxed), footprint(bytes).min(self.slack()));
        let has_ended = self.set(before - given).unwrap_or_else(|error| {
            tracing::warn!(%error, "a store couldn't give device memory back");
            false
        });
        let has_fallen = self.bytes.load(Relaxed) < before;
        if has_fallen {
            let mut state = lock(&self.state);
            state.has_given_way = true;
            state.patience.gave_way();
        }
        has_fallen && has_ended
    }
}

/// Lowers the [elastic budgets](ElasticBudget) on `device` so that `bytes` can be allocated there,
/// with their headroom still free. The budget whose last pass began longest ago is lowered first.
/// If all of them together couldn't free that much, none is lowered.
///
/// An allocator calls this, from any thread, before it allocates from the driver. The call waits
/// for the evictions, and so for work that is queued on the buffers, but never for a lease to be
/// dropped.
pub fn make_room(device: &Device, bytes: u64) {
    // The allocation that follows reports a device that has failed.
    let _ = OnDevice::of(device).make_room(device, bytes, false);
}

/// The elastic budgets on one device, in the order in which they give way.
struct OnDevice(Vec<Arc<Shared>>);

impl OnDevice {
    fn of(device: &Device) -> Self {
        let mut all = Self(all().iter().filter_map(Weak::upgrade).collect());
        let is_elsewhere = |it: &mut Arc<Shared>| {
            it.store.device() != device || it.store.runtime().check_process().is_err()
        };
        drop(Self(all.0.extract_if(.., is_elsewhere).collect()));
        all.0.sort_by_cached_key(|it| lock(&it.state).last_pass);
        all
    }

    /// With `is_strict`, they give way before any of the headroom is used.
    fn make_room(&self, device: &Device, bytes: u64, is_strict: bool) -> Result<()> {
        let Some(headroom) = self.0.iter().map(|it| it.headroom).max() else { return Ok(()) };
        let enough = bytes.saturating_add(if is_strict { headroom } else { headroom / 2 });
        let mut free = device.memory_info()?.free;
        if self.0.iter().map(|it| it.slack()).fold(free, u64::saturating_add) < bytes {
            return Ok(());
        }
        for budget in &self.0 {
            // A fall frees less than its size while leases lie beyond it.
            while free < enough && budget.give(bytes.saturating_add(headroom) - free) {
                free = device.memory_info()?.free;
            }
        }
        Ok(())
    }
}

impl Drop for OnDevice {
    /// The last handle to a store is dropped on another thread, since the caller may hold an
    /// allocator's lock.
    fn drop(&mut self) {
        self.0.drain(..).filter_map(Arc::into_inner).for_each(drop_later);
    }
}

impl fmt::Debug for ElasticBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ElasticBudget")
            .field("bytes", &self.bytes())
            .field("headroom", &self.0.headroom)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forked_child_makes_room_though_the_list_of_budgets_was_locked() {
        if !device_backend::testing::in_own_process(|_| {}) {
            return;
        }
        let (device, mut status) = (Device::host(), -1);
        let _held = all();
        // SAFETY: the child takes no lock of another thread's, and the alarm ends it if it hangs.
        unsafe {
            match libc::fork() {
                0 => {
                    libc::alarm(10);
                    make_room(&device, 1);
                    libc::_exit(0)
                }
                child => libc::waitpid(child, &raw mut status, 0),
            }
        };
        assert_eq!(status, 0);
    }
}
