//! Leases a model's weights to its operations, and tells their plan where its passes begin and end.

use std::sync::{Arc, Mutex};

use pyo3::{prelude::*, types::PyCapsule};
use tiered_storage::Plan;

use crate::{
    dlpack::{self, Export, Layout},
    error::Result,
    lock,
    process::Local,
    put::Preference,
    store::{Buffer, Shared, Store, buffers_of},
    wait::{self, wait},
};

#[derive(Default)]
struct Passes {
    /// How many are under way: they nest.
    depth: usize,
    plan: Option<Plan>,
}

#[pyclass(frozen, module = "memlane._native")]
pub(crate) struct Weights(Local<(Arc<Shared>, Mutex<Passes>)>);

#[pymethods]
impl Weights {
    #[new]
    fn new(store: &Store) -> Result<Self> {
        Ok(Self(Local::new((store.0.get()?.clone(), Mutex::default()))))
    }

    /// As the store's `put`, to the device while that has room: what stays there pins no host memory.
    /// With `to_host` it goes there at once, coded if that pays, or fails if it doesn't fit.
    fn put(&self, tensor: Bound<'_, PyAny>, name: String, to_host: bool) -> Result<Buffer> {
        let store = Store(Local::new(self.0.get()?.0.clone()));
        let preference = if to_host { Preference::CodedHost } else { Preference::FreeDevice };
        store.put_with(&tensor, Some(name), preference)
    }

    /// Starts to learn the order of use, from a guess.
    fn learn(&self, guess: Bound<'_, PyAny>) -> Result<()> {
        let (shared, passes) = self.0.get()?;
        let plan = shared.store.learn_from(&buffers_of(&guess)?)?;
        plan.begin_pass();
        lock(passes).plan = Some(plan);
        Ok(())
    }

    /// Leases buffers for work on the stream with that handle, or on the CPU, and gives each one's
    /// bytes as a DLPack capsule. The leases end behind that work, when the last tensor has gone.
    fn lease(
        &self,
        buffers: Bound<'_, PyAny>,
        stream: Option<usize>,
    ) -> Result<Vec<Py<PyCapsule>>> {
        let (py, buffers, (shared, _)) = (buffers.py(), buffers_of(&buffers)?, self.0.get()?);
        let on = stream.map_or_else(|| Ok(shared.stream.clone()), |it| shared.place.stream(it))?;
        let leases = Arc::new(wait(py, shared.store.acquire(&buffers, &on))?);
        if stream.is_none() {
            wait::synchronize(py, &on)?;
        }
        let export = |(ptr, len): (device_backend::DevicePtr, _)| {
            let (location, layout) = (dlpack::location(&shared.place), &Layout::of_bytes(len));
            let owner = Box::new(Local::new(leases.clone()));
            Export { ptr: ptr.as_ptr(), location, layout, is_writable: false, owner }
                .into_capsule(py, false)
        };
        leases.iter().map(export).collect()
    }

    /// The outermost starts afresh, since one that was interrupted has never ended.
    fn begin_pass(&self, is_outermost: bool) -> Result<()> {
        let mut passes = lock(&self.0.get()?.1);
        passes.depth = if is_outermost { 1 } else { passes.depth + 1 };
        passes.plan.iter().filter(|_| passes.depth == 1).for_each(Plan::begin_pass);
        Ok(())
    }

    /// The order of the pass that ends becomes the plan for the next.
    fn end_pass(&self) -> Result<()> {
        let mut passes = lock(&self.0.get()?.1);
        passes.depth = passes.depth.saturating_sub(1);
        passes.plan.iter().filter(|_| passes.depth == 0).for_each(Plan::end_pass);
        Ok(())
    }
}
