//! A lease as Python holds it: a context manager that other libraries make tensors from.

use std::sync::{Arc, Mutex};

use device_backend::Stream;
use pyo3::{
    exceptions::PyBufferError,
    prelude::*,
    types::{PyCapsule, PyTuple},
};

use crate::{
    device::Place,
    dlpack::{self, Export, Layout, Location},
    error::{Result, invalid},
    lock,
    process::Local,
};

/// A lease of the store's. It ends when Python's lease has, and every tensor made from it has gone.
pub(crate) struct Held {
    pub(crate) address: usize,
    /// The GPU and the lease's stream. `None` if the memory is the CPU's, and ready.
    pub(crate) on_gpu: Option<(Place, Stream)>,
    pub(crate) _lease: Box<dyn Send + Sync>,
}

/// One tensor's share in a lease.
struct Use {
    held: Arc<Held>,
    /// Where its library works on it.
    stream: Option<Stream>,
}

impl Drop for Use {
    fn drop(&mut self) {
        if let (Some(theirs), Some((_, ours))) = (&self.stream, &self.held.on_gpu) {
            let end = theirs.record();
            if ours.wait_event(&end).is_err() {
                let _ = end.wait();
            }
        }
    }
}

/// Keeps a buffer in a tier. `from_dlpack(lease)` makes a tensor of it, in any library.
///
/// Such a tensor keeps the buffer leased for as long as it lives, even past the `with`.
#[pyclass(frozen, module = "memlane")]
pub(crate) struct Lease {
    held: Local<Mutex<Option<Arc<Held>>>>,
    location: Location,
    layout: Layout,
    is_writable: bool,
}

impl Lease {
    pub(crate) fn new(held: Held, layout: Layout, is_writable: bool) -> Self {
        let location = held.on_gpu.as_ref().map_or(dlpack::CPU, |it| dlpack::location(&it.0));
        Self { held: Local::new(Mutex::new(Some(Arc::new(held)))), location, layout, is_writable }
    }

    fn held(&self) -> Result<Arc<Held>> {
        lock(self.held.get()?).clone().ok_or_else(|| invalid("the lease has been released"))
    }
}

#[pymethods]
impl Lease {
    /// Ends the lease, once no tensor that was made from it is left.
    fn release(&self) {
        let held = self.held.get().ok().and_then(|held| lock(held).take());
        drop(held);
    }

    fn __enter__(this: Bound<'_, Self>) -> Result<Bound<'_, Self>> {
        this.get().held().map(|_| this)
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.release();
    }

    fn __dlpack_device__(&self) -> Location {
        self.location
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__(
        &self,
        py: Python<'_>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<Location>,
        copy: Option<bool>,
    ) -> Result<Py<PyCapsule>> {
        if copy == Some(true) || dl_device.is_some_and(|wanted| wanted != self.location) {
            return Err(PyBufferError::new_err("a lease makes no copies; copy its tensor").into());
        }
        let held = self.held()?;
        let stream = match &held.on_gpu {
            Some((place, ours)) => {
                // Even a consumer that asks for no ordering, with -1, must not read too early.
                let theirs = place.stream(stream.and_then(|it| it.try_into().ok()).unwrap_or(0))?;
                theirs.wait_event(&ours.record())?;
                Some(theirs)
            }
            None => None,
        };
        let export = Export {
            ptr: std::ptr::with_exposed_provenance_mut(held.address),
            location: self.location,
            layout: &self.layout,
            is_writable: self.is_writable,
            owner: Box::new(Local::new(Use { held, stream })),
        };
        export.into_capsule(py, max_version.is_some_and(|(major, _)| major >= 1))
    }
}
