//! A region as Python holds it: on a store of its own, with waits that answer Ctrl-C.

pub(crate) mod allocator;

use std::{
    path::PathBuf,
    sync::{
        Arc, Condvar, Mutex, MutexGuard,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
    },
};

use device_backend::DevicePtr;
use pyo3::{
    prelude::*,
    types::{IntoPyDict, PyCapsule, PyDict},
};
use tiered_storage::{Sleep, Store, Tier};

use crate::{
    device::{Budget, Coding, Place},
    dlpack::{self, Export, Layout},
    error::{Result, invalid},
    lock,
    process::Local,
    wait::{self, TICK},
};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Region>()?;
    let at_exit = wrap_pyfunction!(begin_exit, module)?;
    module.py().import("atexit")?.call_method1("register", (at_exit,)).map(drop)
}

#[pyfunction]
fn begin_exit() {
    allocator::begin_exit();
}

/// What a region's handle and its allocations keep alive.
pub(crate) struct RegionState {
    pub(crate) memory: tiered_storage::Region,
    activity: Mutex<Activity>,
    settled: Condvar,
    /// Awake and not falling asleep. A forked child may read it.
    is_usable: Arc<AtomicBool>,
}

#[derive(Default)]
struct Activity {
    entries: usize,
    is_moving: bool,
}

impl RegionState {
    /// Waits for a sleep or a wake that another thread began, or that Ctrl-C left running.
    fn settle(&self, py: Python<'_>) -> Result<MutexGuard<'_, Activity>> {
        loop {
            let activity = lock(&self.activity);
            if !activity.is_moving {
                return Ok(activity);
            }
            drop(activity);
            py.detach(|| {
                drop(self.settled.wait_timeout_while(lock(&self.activity), TICK, |it| it.is_moving))
            });
            py.check_signals()?;
        }
    }
}

/// The right to put a region to sleep or to wake it.
struct Turn(Arc<RegionState>);

impl Turn {
    fn take(shared: &Arc<RegionState>, mut activity: MutexGuard<'_, Activity>) -> Self {
        activity.is_moving = true;
        shared.is_usable.store(false, Release);
        Self(shared.clone())
    }

    fn run(
        self,
        py: Python<'_>,
        work: impl FnOnce(&tiered_storage::Region) -> tiered_storage::Result<()> + Send + 'static,
    ) -> Result<()> {
        wait::run(py, move || {
            let outcome = work(&self.0.memory);
            drop(self);
            Ok(outcome?)
        })
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.is_usable.store(!self.0.memory.is_asleep(), Release);
        lock(&self.0.activity).is_moving = false;
        self.0.settled.notify_all();
    }
}

/// Frees an allocation when its last tensor has gone.
struct Allocation(u64);

impl Drop for Allocation {
    fn drop(&mut self) {
        allocator::free(self.0);
    }
}

/// The memory of a `memlane.torch.Region`.
#[pyclass(frozen, module = "memlane._native")]
struct Region {
    shared: Local<Arc<RegionState>>,
    is_usable: Arc<AtomicBool>,
    location: dlpack::Location,
    /// The addresses of the functions that allocate and free, for a pluggable allocator.
    #[pyo3(get)]
    functions: (usize, usize),
}

impl Region {
    fn inspect<T>(
        &self,
        py: Python<'_>,
        look: impl FnOnce(&tiered_storage::Region) -> T,
    ) -> Result<T> {
        let shared = self.shared.get()?;
        let _activity = shared.settle(py)?;
        Ok(look(&shared.memory))
    }
}

#[pymethods]
impl Region {
    #[new]
    #[pyo3(signature = (device, host_budget, spill_dir, coding = Coding::default()))]
    fn new(
        py: Python<'_>,
        device: &str,
        host_budget: Option<Budget>,
        spill_dir: Option<PathBuf>,
        coding: Coding,
    ) -> Result<Self> {
        let place = Place::named(py, Some(device))?;
        let builder = Store::builder(&place.device)
            .coding(coding.0)
            .stable_budget(u64::MAX)
            .host_budget(host_budget.map_or(Ok(u64::MAX), Budget::on_host)?);
        let builder = spill_dir.into_iter().fold(builder, |it, dir| it.spill_dir(dir));
        let memory = py.detach(|| tiered_storage::Region::new(&builder.build()?))?;
        let is_usable = Arc::new(AtomicBool::new(true));
        let shared = Arc::new(RegionState {
            memory,
            activity: Mutex::default(),
            settled: Condvar::new(),
            is_usable: is_usable.clone(),
        });
        let (functions, location) = (allocator::functions_for(&shared)?, dlpack::location(&place));
        Ok(Self { shared: Local::new(shared), is_usable, location, functions })
    }

    #[getter]
    fn asleep(&self, py: Python<'_>) -> Result<bool> {
        if self.is_usable.load(Acquire) { Ok(false) } else { self.inspect(py, |it| it.is_asleep()) }
    }

    #[getter]
    fn frozen(&self, py: Python<'_>) -> Result<bool> {
        self.inspect(py, |it| it.is_frozen())
    }

    fn set_frozen(&self, py: Python<'_>, is_frozen: bool) -> Result<()> {
        Ok(self.inspect(py, |it| it.set_frozen(is_frozen))??)
    }

    /// Keeps the region awake until `leave`.
    fn enter(&self, py: Python<'_>) -> Result<()> {
        let shared = self.shared.get()?;
        let mut activity = shared.settle(py)?;
        if shared.memory.is_asleep() {
            return Err(invalid("the region is asleep; call wake() first"));
        }
        activity.entries += 1;
        Ok(())
    }

    fn leave(&self) {
        if let Ok(shared) = self.shared.get() {
            let mut activity = lock(&shared.activity);
            activity.entries = activity.entries.saturating_sub(1);
        }
    }

    /// New bytes in the region, as a DLPack capsule.
    fn allocate(&self, py: Python<'_>, len: usize) -> Result<Py<PyCapsule>> {
        let shared = self.shared.get()?;
        let address = py.detach(|| allocator::allocate(shared, len))?;
        let export = Export {
            ptr: DevicePtr::new(address).as_ptr(),
            location: self.location,
            layout: &Layout::of_bytes(len),
            is_writable: true,
            owner: Box::new(Local::new(Allocation(address))),
        };
        export.into_capsule(py, false)
    }

    /// Whether the address is this region's or another's. `None` if it is no region's.
    fn owns(&self, address: u64) -> Result<Option<bool>> {
        let shared = self.shared.get()?;
        Ok(allocator::region_at(address).map(|owner| Arc::ptr_eq(&owner, shared)))
    }

    /// The caller has waited for all work on the region's memory. A discard spares the spans in
    /// `keep`, each an address and a length.
    #[pyo3(signature = (to, keep = Vec::new()))]
    fn sleep(&self, py: Python<'_>, to: &str, keep: Vec<(u64, usize)>) -> Result<()> {
        let to = match to {
            "host" => Sleep::Host,
            "disk" => Sleep::File,
            "discard" => Sleep::Discard,
            _ => return Err(invalid(format!("can't sleep to {to:?}; say host, disk or discard"))),
        };
        let shared = self.shared.get()?;
        let activity = shared.settle(py)?;
        if activity.entries > 0 {
            return Err(invalid("the region can't sleep while a thread is inside its `with`"));
        }
        // The Python caller has synchronized the device, and doesn't touch a sleeping region.
        let keep: Vec<_> = keep.into_iter().map(|(at, len)| (DevicePtr::new(at), len)).collect();
        Turn::take(shared, activity).run(py, move |memory| match to {
            Sleep::Discard => memory.discard_except(&keep),
            _ => memory.sleep(to),
        })
    }

    fn wake(&self, py: Python<'_>) -> Result<()> {
        let shared = self.shared.get()?;
        let activity = shared.settle(py)?;
        if self.is_usable.load(Acquire) {
            return Ok(());
        }
        Turn::take(shared, activity).run(py, |region| {
            tiered_storage::make_room(region.store().device(), region.stats().size());
            region.wake()
        })
    }

    /// The fields of a `RegionStats`.
    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        let stats = self.inspect(py, tiered_storage::Region::stats)?;
        let fields = [
            ("size", stats.size()),
            ("device", stats.used(Tier::Device)),
            ("host", stats.used(Tier::Host)),
            ("disk", stats.used(Tier::File)),
            ("plain_host", stats.plain(Tier::Host)),
            ("plain_disk", stats.plain(Tier::File)),
            ("sleeps", stats.sleeps()),
            ("wakes", stats.wakes()),
            ("saved", stats.saved()),
            ("restored", stats.restored()),
        ];
        Ok(fields.into_py_dict(py)?)
    }
}
