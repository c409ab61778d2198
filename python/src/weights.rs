//! Leases a model's weights to its operations, and makes the plans of its passes.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use device_backend::{Address, DeviceMemory, DevicePtr};
use pyo3::{prelude::*, types::PyCapsule};
use tiered_storage::{Choice, Item};

use crate::{
    buffer::{Buffer, buffers_of},
    dlpack::{self, Export, Import, Layout},
    error::{Result, invalid},
    lease::{Stay, Uploads},
    process::Local,
    put::Preference,
    store::{Plan, Shared, Store},
    wait::{self, wait},
};

#[pyclass(frozen, module = "memlane._native")]
pub(crate) struct Weights(Local<Arc<Shared>>);

#[pymethods]
impl Weights {
    #[new]
    fn new(store: &Store) -> Result<Self> {
        Ok(Self(Local::new(store.0.get()?.clone())))
    }

    /// Like the store's `put`, with a preferred place. `"device"` uses the device while it has room,
    /// which pins no host memory. `"host"` uses the host, coded if that pays, and fails if the tensor
    /// doesn't fit. `"away"` uses the host or the spill file.
    fn put(&self, tensor: Bound<'_, PyAny>, name: String, to: &str) -> Result<Buffer> {
        let preference = match to {
            "device" => Preference::FreeDevice,
            "host" => Preference::CodedHost,
            "away" => Preference::OffDevice,
            _ => return Err(invalid(format!("`to` is {to:?}; use device, host or away"))),
        };
        let buffer = self.store()?.put_with(&tensor, Some(name), preference)?;
        let len = buffer.inner.get()?.0.len();
        tensor.py().detach(|| trim_heap_after(len));
        Ok(buffer)
    }

    /// A new buffer with a copy of a range of the device, which is made behind the work on the stream
    /// with that handle. It lies on the device at first if it fits `window` bytes of the budget.
    fn take(
        &self,
        py: Python<'_>,
        range: (u64, usize),
        name: String,
        window: u64,
        stream: Option<usize>,
    ) -> Result<Buffer> {
        let (shared, (address, len)) = (self.0.get()?, range);
        let buffer = self.store()?.make(Layout::of_bytes(len), Some(name))?;
        let (inner, from) = (&buffer.inner.get()?.0, DevicePtr::new(address));
        // SAFETY: Python's side keeps the tensor until the stream has passed.
        shared.on_stream(py, stream, |on| unsafe {
            shared.store.fill_from(inner, from, window, on)
        })?;
        Ok(buffer)
    }

    /// A plan for one part's passes, which learns their order from a guess. The plans take turns.
    fn plan(&self, guess: Bound<'_, PyAny>) -> Result<Plan> {
        let plan = self.0.get()?.store.learn_in_turn(&buffers_of(&guess)?)?;
        Ok(Plan(Local::new(plan)))
    }

    /// Keeps those of the buffers on the device that fit beside a window of that size.
    fn keep(&self, buffers: Bound<'_, PyAny>, window: u64) -> Result<Vec<Option<Stay>>> {
        let (py, buffers, shared) = (buffers.py(), buffers_of(&buffers)?, self.0.get()?.clone());
        shared.reaper.settle(py)?;
        wait::run(py, move || {
            let kept = shared.store.keep(&buffers, window, &shared.stream)?;
            Ok(kept.into_iter().map(|it| Some(Stay::new(&shared, it?))).collect())
        })
    }

    /// The longest buffer that could be leased now.
    fn longest_lease(&self) -> Result<u64> {
        Ok(self.0.get()?.store.longest_lease())
    }

    /// Leases buffers for work on the stream with that handle, or on the CPU, and gives each one's
    /// bytes as a DLPack capsule. The leases end behind that work, when the last tensor has gone.
    ///
    /// It waits for the upload, and raises if that fails. On a GPU, passing `later` defers both to that
    /// object.
    #[pyo3(signature = (buffers, stream, later = None))]
    fn lease(
        &self,
        buffers: Bound<'_, PyAny>,
        stream: Option<usize>,
        later: Option<&Uploads>,
    ) -> Result<Vec<Py<PyCapsule>>> {
        let (py, buffers, shared) = (buffers.py(), buffers_of(&buffers)?, self.0.get()?);
        let on = shared.stream_of(stream)?;
        let leases = Arc::new(wait(py, shared.store.acquire(&buffers, &on))?);
        match later.filter(|_| stream.is_some()) {
            Some(later) => later.add(leases.arrived())?,
            None => wait(py, leases.arrived())?,
        }
        if stream.is_none() {
            wait::synchronize(py, &on)?;
        }
        leases.iter().map(|span| export(py, shared, span, leases.clone())).collect()
    }

    /// As `lease`, for writing. The buffers' other copies become stale.
    fn lease_mut(
        &self,
        buffers: Bound<'_, PyAny>,
        stream: Option<usize>,
    ) -> Result<Vec<Py<PyCapsule>>> {
        let (py, buffers, shared) = (buffers.py(), buffers_of(&buffers)?, self.0.get()?);
        let on = shared.stream_of(stream)?;
        let leases = Arc::new(wait(py, shared.store.acquire_mut(&buffers, &on))?);
        if stream.is_none() {
            wait::synchronize(py, &on)?;
        }
        leases.iter().map(|span| export(py, shared, span, leases.clone())).collect()
    }

    /// Copies a buffer into a new, contiguous tensor on the store's device. It needs no budget.
    fn copy_out(&self, buffer: &Buffer, out: Bound<'_, PyAny>) -> Result<()> {
        let (py, buffer, shared) = (out.py(), &buffer.inner.get()?.0, self.0.get()?);
        let target = Import::to_fill(&out, &shared.place, &shared.stream)?;
        let (device, len) = (&shared.place.device, target.layout.bytes()?);
        let ptr = match (target.address, &target.stream) {
            (Address::Host(ptr), _) if device.is_host() => {
                DevicePtr::new(ptr.expose_provenance() as u64)
            }
            (Address::Device(ptr), Some(stream)) if stream.device() == device => ptr,
            _ => return Err(invalid("the tensor isn't on the store's device")),
        };
        // SAFETY: the import keeps the memory, and has ordered our stream behind the work on it.
        // The caller uses the tensor only once this has returned.
        let span = unsafe { DeviceMemory::from_raw(device, ptr, len, Mutex::new(target)) };
        wait(py, shared.store.scatter([buffer], vec![vec![span]], &shared.stream)).map(drop)
    }

    /// The store that the weights are in.
    #[getter]
    fn store(&self) -> Result<Store> {
        Ok(Store(Local::new(self.0.get()?.clone())))
    }
}

/// Takes each weight's size and number of uses, in order of use. Returns whether each stays on the
/// device, and the size of the window through which the rest stream.
#[pyfunction]
pub(crate) fn choose_what_stays(items: Vec<(u64, u32)>, budget: u64) -> (Vec<bool>, u64) {
    let items: Vec<_> = items.into_iter().map(|(len, uses)| Item { len, uses }).collect();
    let Choice { stays, window } = Choice::new(&items, budget);
    (stays, window)
}

/// Returns free heap memory to the system after every 32 MiB of weights. The caller frees each tensor
/// after putting it, but glibc keeps freed blocks of up to 32 MiB when small objects lie between them.
/// Without this, a model that passes through RAM would end up occupying its full size there.
fn trim_heap_after(len: usize) {
    static SINCE: AtomicUsize = AtomicUsize::new(0);
    if SINCE.fetch_add(len, Relaxed) >= 32 << 20 {
        SINCE.store(0, Relaxed);
        #[cfg(target_env = "gnu")]
        // SAFETY: always safe.
        unsafe {
            libc::malloc_trim(0)
        };
    }
}

fn export(
    py: Python<'_>,
    shared: &Shared,
    (ptr, len): (DevicePtr, usize),
    leases: impl Send + Sync + 'static,
) -> Result<Py<PyCapsule>> {
    let (location, layout) = (dlpack::location(&shared.place), &Layout::of_bytes(len));
    let owner = Box::new(Local::new(leases));
    // An unversioned capsule doesn't say whether it may be written.
    Export { ptr: ptr.as_ptr(), location, layout, is_writable: false, owner }
        .into_capsule(py, false)
}
