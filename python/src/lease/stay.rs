//! A weight that stays on the device, under tensors that any stream may use.

use std::sync::{Arc, Mutex};

use pyo3::{prelude::*, types::PyCapsule};
use tiered_storage::Kept;

use super::{Memory, held::Held};
use crate::{
    dlpack::{self, Export, Layout},
    error::{Result, invalid},
    lock,
    process::Local,
    store::Shared,
};

#[pyclass(frozen, module = "memlane._native")]
pub(crate) struct Stay(Local<Mutex<Option<Staying>>>);

struct Staying {
    held: Arc<Held>,
    kept: Arc<Mutex<Option<Kept>>>,
}

impl Stay {
    /// The buffer was kept on the store's own stream.
    pub(crate) fn new(shared: &Arc<Shared>, kept: Kept) -> Self {
        let (address, len) = (kept.ptr().as_ptr().expose_provenance(), kept.buffer().len());
        let kept = Arc::new(Mutex::new(Some(kept)));
        let memory = Memory {
            address,
            len,
            stream: (!shared.place.device.is_host()).then(|| shared.stream.clone()),
            watch: Arc::default(),
            is_watched: false.into(),
            _lease: Box::new(kept.clone()),
            shared: shared.clone(),
        };
        let held = Arc::new(Held { memory: Arc::new(memory), is_idle: false.into() });
        Self(Local::new(Mutex::new(Some(Staying { held, kept }))))
    }
}

#[pymethods]
impl Stay {
    /// Returns the weight's bytes as a DLPack capsule. They stay on the device while any tensor uses
    /// them.
    fn capsule(&self, py: Python<'_>) -> Result<Py<PyCapsule>> {
        let held = lock(self.0.get()?).as_ref().map(|it| it.held.clone());
        let held = held.ok_or_else(|| invalid("the weight no longer stays"))?;
        let memory = held.memory.clone();
        let export = Export {
            ptr: std::ptr::with_exposed_provenance_mut(memory.address),
            location: dlpack::location(&memory.shared.place),
            layout: &Layout::of_bytes(memory.len),
            is_writable: false,
            owner: Box::new(Local::new(held)),
        };
        export.into_capsule(py, false)
    }

    /// Whether a tensor has its bytes.
    #[getter]
    fn is_shared(&self) -> Result<bool> {
        Ok(lock(self.0.get()?).as_ref().is_some_and(|it| Arc::strong_count(&it.held) > 1))
    }

    /// Allows the buffer to be evicted after all queued GPU work. Returns whether the buffer was
    /// written to.
    fn end(&self, py: Python<'_>) -> Result<bool> {
        let staying = lock(self.0.get()?).take_if(|it| Arc::strong_count(&it.held) == 1);
        let staying = staying.ok_or_else(|| invalid("a tensor still has the weight's bytes"))?;
        if let Err(error) = staying.held.memory.catch_up(py) {
            *lock(self.0.get()?) = Some(staying);
            return Err(error);
        }
        staying.held.is_idle.store(true, std::sync::atomic::Ordering::SeqCst);
        let kept = lock(&staying.kept).take();
        Ok(py.detach(|| kept.map_or(Ok(false), Kept::end))?)
    }
}
