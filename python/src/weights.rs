//! Leases a model's weights to its operations, and learns the order in which they come.

use std::{
    mem,
    sync::{Arc, Mutex},
};

use pyo3::{prelude::*, types::PyCapsule};
use tiered_storage::{Buffer, Plan};

use crate::{
    dlpack::{self, Export, Layout},
    error::Result,
    lock,
    process::Local,
    store::{Shared, Store, buffers_of},
    wait::{self, wait},
};

/// A pass that is longer is planned up to here.
const MOST_USES: usize = 1 << 20;

#[derive(Default)]
struct Learner {
    /// How many passes are under way: they nest.
    depth: usize,
    this_pass: Vec<Buffer>,
    planned: Vec<Buffer>,
    plan: Option<Plan>,
}

#[pyclass(frozen, module = "memlane._native")]
pub(crate) struct Weights(Local<(Arc<Shared>, Mutex<Learner>)>);

#[pymethods]
impl Weights {
    #[new]
    fn new(store: &Store) -> Result<Self> {
        Ok(Self(Local::new((store.0.get()?.clone(), Mutex::default()))))
    }

    /// Leases buffers for work on the stream with that handle, or on the CPU, and gives each one's
    /// bytes as a DLPack capsule. The leases end behind that work, when the last tensor has gone.
    fn lease(
        &self,
        buffers: Bound<'_, PyAny>,
        stream: Option<usize>,
    ) -> Result<Vec<Py<PyCapsule>>> {
        let (py, buffers, (shared, learner)) = (buffers.py(), buffers_of(&buffers)?, self.0.get()?);
        lock(learner).note(&buffers);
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
        let mut learner = lock(&self.0.get()?.1);
        if is_outermost {
            (learner.depth, learner.this_pass) = Default::default();
        }
        learner.depth += 1;
        Ok(())
    }

    /// The order of the pass that ends becomes the plan for the next.
    fn end_pass(&self) -> Result<()> {
        let (shared, learner) = self.0.get()?;
        let mut learner = lock(learner);
        learner.depth = learner.depth.saturating_sub(1);
        if learner.depth > 0 || learner.this_pass.is_empty() {
            return Ok(());
        }
        let order = mem::take(&mut learner.this_pass);
        if !order.iter().map(Buffer::id).eq(learner.planned.iter().map(Buffer::id)) {
            learner.plan = None;
            learner.plan = Some(shared.store.schedule(&order)?);
            learner.planned = order;
        }
        Ok(())
    }
}

impl Learner {
    fn note(&mut self, buffers: &[Buffer]) {
        for buffer in buffers {
            let is_again = self.this_pass.last().is_some_and(|last| last.id() == buffer.id());
            if self.depth > 0 && !is_again && self.this_pass.len() < MOST_USES {
                self.this_pass.push(buffer.clone());
            }
        }
    }
}
