//! Budgets that follow the memory that is free.

mod guard;
mod redirect;

use std::{
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use pyo3::prelude::*;
use tiered_storage::ElasticBudget;

use crate::{device::Place, error::Result, process::Local, store::Store, warnings};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Elastic>()?;
    module.add_function(wrap_pyfunction!(guard::guard_allocations, module)?)?;
    module.add_function(wrap_pyfunction!(make_room, module)?)?;
    module.add_function(wrap_pyfunction!(spare_memory, module)?)?;
    module.add_function(wrap_pyfunction!(default_spill_dir, module)?)
}

/// Keeps a store's device budget at what the device can spare.
#[pyclass(frozen, module = "memlane._native")]
struct Elastic(Local<ElasticBudget>);

#[pymethods]
impl Elastic {
    /// With `is_guarded`, the budget learns of allocations before they happen, and so leaves less
    /// memory free.
    #[new]
    fn new(store: &Store, is_guarded: bool) -> Result<Self> {
        let store = &store.0.get()?.store;
        let memory = store.device().memory_info()?;
        let headroom = if is_guarded { memory.least_headroom() } else { memory.headroom() };
        Ok(Self(Local::new(ElasticBudget::new(store, headroom))))
    }

    /// Has `let_go` called before the budget falls, on a thread of its own.
    ///
    /// The allocating thread waits for `let_go` while it holds its allocator's lock, and the GIL's
    /// holder may be waiting for that lock. So the wait has two timeouts: one to get the GIL, and one
    /// for the call.
    fn before_change(&self, let_go: Py<PyAny>) -> Result<()> {
        const PATIENCE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(60)];
        let let_go = Arc::new(let_go);
        self.0.get()?.before_change(move || {
            let (let_go, (has_gil, steps)) = (let_go.clone(), mpsc::channel());
            let call = move |py: Python<'_>| {
                // If the wait has timed out, skip the call. It would undo what a later pass has set up.
                if has_gil.send(()).is_ok() {
                    let_go.call0(py).map_or_else(|error| error.write_unraisable(py, None), drop);
                }
            };
            let thread = thread::Builder::new().name("memlane-let-go".into());
            drop(thread.spawn(|| Python::try_attach(call)));
            PATIENCE.into_iter().all(|it| steps.recv_timeout(it).is_ok());
        });
        Ok(())
    }

    /// The budget now.
    #[getter]
    fn budget(&self) -> Result<u64> {
        Ok(self.0.get()?.bytes())
    }

    /// Sets the budget to what the device can spare now, within that range.
    fn set_range(&self, py: Python<'_>, least: u64, most: u64) -> Result<()> {
        let budget = self.0.get()?;
        Ok(py.detach(|| budget.set_range(least..=most))?)
    }

    /// Adjusts the budget to the free memory. It calls `empty_cache` first when that may free some.
    fn begin_pass(&self, py: Python<'_>, empty_cache: Py<PyAny>) -> Result<()> {
        let (budget, mut emptied) = (self.0.get()?, Ok(()));
        let empty = || emptied = Python::attach(|py| empty_cache.call0(py).map(drop));
        py.detach(|| budget.begin_pass(empty))?;
        emptied?;
        warnings::deliver(py).map_err(Into::into)
    }
}

/// Shrinks the elastic budgets on `device` to make room for an allocation of `size` bytes.
#[pyfunction]
fn make_room(py: Python<'_>, device: &str, size: u64) -> Result<()> {
    let place = Place::named(py, Some(device))?;
    py.detach(|| tiered_storage::make_room(&place.device, size));
    Ok(())
}

/// The bytes that are free on that device, beyond what the rest of a program should be left.
#[pyfunction]
fn spare_memory(py: Python<'_>, device: &str) -> Result<u64> {
    Ok(Place::named(py, Some(device))?.device.memory_info()?.spare())
}

/// A directory on a real disk to spill to, if there is one.
#[pyfunction]
fn default_spill_dir(py: Python<'_>) -> Option<PathBuf> {
    py.detach(tiered_storage::default_spill_dir)
}
