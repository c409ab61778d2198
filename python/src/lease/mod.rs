//! A lease as Python holds it: a context manager that other libraries make tensors from.

mod held;
mod reaper;
mod stay;
mod uploads;
mod watch;

use std::sync::{Arc, Mutex, atomic::Ordering::SeqCst};

use device_backend::Stream;
use pyo3::{
    prelude::*,
    types::{PyCapsule, PyTuple},
};
use tiered_storage::Pending;

use self::held::Held;
pub(crate) use self::{held::Memory, reaper::Reaper, stay::Stay, uploads::Uploads, watch::Watch};
use crate::{
    dlpack::{self, Export, Layout, Location},
    error::{Result, invalid},
    lock,
    process::Local,
    wait::{self, wait},
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read,
    /// A read with no check for writes. The reader promises not to write.
    ReadUnchecked,
    Write,
}

/// Keeps a buffer in a tier. `from_dlpack(lease)` makes a tensor of it, in any library.
///
/// Such a tensor keeps the buffer leased for as long as it lives, even past the `with`.
#[pyclass(frozen, module = "memlane")]
pub(crate) struct Lease {
    held: Local<Mutex<Option<Arc<Held>>>>,
    location: Location,
    layout: Layout,
    access: Access,
    /// Resolves when the buffer's upload has finished. The lease may be returned before that.
    arrived: Local<Mutex<Option<Pending<()>>>>,
}

impl Lease {
    pub(crate) fn new(
        memory: Memory,
        layout: Layout,
        access: Access,
        arrived: Option<Pending<()>>,
    ) -> Self {
        let location = match memory.stream {
            Some(_) => dlpack::location(&memory.shared.place),
            None => dlpack::CPU,
        };
        let held = Arc::new(Held { memory: Arc::new(memory), is_idle: true.into() });
        let (held, arrived) = (Local::new(Mutex::new(Some(held))), Local::new(Mutex::new(arrived)));
        Self { held, location, layout, access, arrived }
    }

    fn held(&self) -> Result<Arc<Held>> {
        lock(self.held.get()?).clone().ok_or_else(|| invalid("the lease has been released"))
    }

    fn take(&self) -> Option<Arc<Held>> {
        self.held.get().ok().and_then(|held| lock(held).take())
    }
}

/// Makes the consumer's stream wait for the work on ours. The consumer's handle is valid only during
/// this call.
fn hold_back(py: Python<'_>, memory: &Memory, ours: &Stream, theirs: Option<isize>) -> Result<()> {
    let place = &memory.shared.place;
    let theirs = match usize::try_from(theirs.unwrap_or(0)) {
        // The default stream is never destroyed.
        Ok(0 | 1) => place.stream(0)?,
        // 2 names another stream on each thread, and a consumer that passes -1 names none.
        Ok(2) | Err(_) => return wait::synchronize(py, ours),
        Ok(handle) => place.borrow_stream(handle)?,
    };
    Ok(theirs.wait_event(&ours.record())?)
}

#[pymethods]
impl Lease {
    /// Releases the lease. The buffer stays leased until the tensors made from the lease have been
    /// dropped too.
    ///
    /// A lease on host memory first waits for the copies that are queued on the GPUs. A read lease
    /// raises if its memory has been written to, or if its upload has failed.
    fn release(&self, py: Python<'_>) -> Result<()> {
        let Some(held) = self.take().filter(|held| !held.is_idle.load(SeqCst)) else {
            return Ok(());
        };
        // Check this before the fence. If no tensor is left now, none can queue work after the fence.
        let is_last = Arc::strong_count(&held) == 1;
        held.memory.catch_up(py)?;
        held.is_idle.store(is_last, SeqCst);
        let watch = held.memory.is_watched.load(SeqCst).then(|| held.memory.watch.clone());
        drop(held);
        // A checked lease waits for its stream anyway. An unchecked one must not.
        let arrived = lock(self.arrived.get()?).take_if(|it| watch.is_some() || it.is_done());
        arrived.map(|it| wait(py, it)).transpose()?;
        watch.map_or(Ok(()), |watch| watch.check(py))
    }

    /// Like `release`, but doesn't wait for the GPU's kernels. A later lease raises if they wrote to
    /// the memory, or if the upload of an unchecked lease fails.
    fn _release_later(&self, py: Python<'_>) -> Result<()> {
        let Some(held) = self.take() else { return Ok(()) };
        let mut arrived = lock(self.arrived.get()?).take();
        if let Some(unchecked) = arrived.take_if(|_| self.access != Access::Read) {
            held.memory.shared.uploads.follow(unchecked);
        }
        py.detach(|| drop(held));
        arrived.map_or(Ok(()), |it| wait(py, it))
    }

    fn __enter__(this: Bound<'_, Self>) -> Result<Bound<'_, Self>> {
        this.get().held().map(|_| this)
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> Result<()> {
        self.release(py)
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
        dlpack::refuse_copies(self.location, dl_device, copy)?;
        self.layout.check_for_export()?;
        let held = self.held()?;
        let memory = &held.memory;
        if self.access == Access::Read {
            memory.watch.begin(py, memory);
        }
        if let Some(ours) = &memory.stream {
            hold_back(py, memory, ours, stream)?;
        }
        held.is_idle.store(false, SeqCst);
        let export = Export {
            ptr: std::ptr::with_exposed_provenance_mut(memory.address),
            location: self.location,
            layout: &self.layout,
            is_writable: self.access == Access::Write,
            owner: Box::new(Local::new(held)),
        };
        export.into_capsule(py, max_version.is_some_and(|(major, _)| major >= 1))
    }
}
