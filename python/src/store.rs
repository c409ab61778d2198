//! The store and its buffers, for tensors of any library.

use std::{path::PathBuf, sync::Arc};

use device_backend::{Address, DevicePtr, HostBuffer, Stream};
use pyo3::{
    prelude::*,
    types::{PyDict, PyTuple},
};
use tiered_storage::Tier;

use crate::{
    device::{self, Place, Size},
    dlpack::{Import, Layout},
    dtype::Element,
    error::{Result, invalid},
    lease::{Held, Lease},
    process::Local,
    wait::{self, wait},
};

const TIERS: [(Tier, &str); 3] =
    [(Tier::Device, "device"), (Tier::Host, "host"), (Tier::File, "file")];

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Store>()?;
    module.add_class::<Buffer>()?;
    module.add_class::<Plan>()?;
    module.add_function(wrap_pyfunction!(bytes_of, module)?)
}

/// The bytes in a size like `2GiB`.
#[pyfunction]
fn bytes_of(size: Size) -> u64 {
    size.0
}

pub(crate) struct Shared {
    pub(crate) store: tiered_storage::Store,
    pub(crate) place: Place,
    /// Leases are ordered on it, and each consumer's stream against it.
    pub(crate) stream: Stream,
}

/// Keeps tensors on a device, in pinned host memory and on disk, under hard budgets.
#[pyclass(frozen, module = "memlane")]
pub(crate) struct Store(pub(crate) Local<Arc<Shared>>);

/// A tensor's bytes, which a store keeps in whichever tiers it must.
#[pyclass(frozen, module = "memlane")]
pub(crate) struct Buffer {
    pub(crate) inner: Local<(tiered_storage::Buffer, Arc<Shared>)>,
    layout: Layout,
}

/// An order of use, which drives prefetch and eviction while this lives.
#[pyclass(frozen, module = "memlane")]
struct Plan(#[expect(dead_code, reason = "it is kept to be dropped")] Local<tiered_storage::Plan>);

pub(crate) fn buffers_of(buffers: &Bound<'_, PyAny>) -> Result<Vec<tiered_storage::Buffer>> {
    let inner = |buffer: PyResult<Bound<'_, PyAny>>| {
        Ok(buffer?.cast::<Buffer>().map_err(PyErr::from)?.get().inner.get()?.0.clone())
    };
    buffers.try_iter()?.map(inner).collect()
}

impl Store {
    fn wrap(&self, buffer: tiered_storage::Buffer, layout: Layout) -> Result<Buffer> {
        Ok(Buffer { inner: Local::new((buffer, self.0.get()?.clone())), layout })
    }

    fn make(&self, layout: Layout, name: Option<String>) -> Result<Buffer> {
        let builder = self.0.get()?.store.build_buffer(layout.bytes()?);
        self.wrap(name.into_iter().fold(builder, |it, name| it.name(name)).build()?, layout)
    }
}

#[pymethods]
impl Store {
    #[new]
    #[pyo3(signature = (
        device = None, *, device_budget = Size(0), host_budget = Size(0), spill_dir = None,
        look_ahead = None, lease_timeout = 10.0
    ))]
    fn new(
        py: Python<'_>,
        device: Option<Bound<'_, PyAny>>,
        device_budget: Size,
        host_budget: Size,
        spill_dir: Option<PathBuf>,
        look_ahead: Option<Size>,
        lease_timeout: f64,
    ) -> Result<Self> {
        let place = Place::named(py, device.map(|name| name.to_string()).as_deref())?;
        let mut builder = tiered_storage::Store::builder(&place.device)
            .device_budget(device_budget.0)
            .host_budget(host_budget.0)
            .lease_timeout(device::seconds(lease_timeout)?);
        builder = spill_dir.into_iter().fold(builder, |it, dir| it.spill_dir(dir));
        builder = look_ahead.into_iter().fold(builder, |it, size| it.look_ahead(size.0));
        let build =
            || Ok(Shared { store: builder.build()?, stream: place.device.stream()?, place });
        Ok(Self(Local::new(Arc::new(wait::run(py, build)?))))
    }

    /// The device, as PyTorch names it.
    #[getter]
    fn device(&self) -> Result<String> {
        Ok(self.0.get()?.place.name())
    }

    /// Makes a buffer that holds no data, and takes no memory until it is written.
    #[pyo3(signature = (shape, dtype, *, name = None))]
    fn empty(
        &self,
        shape: Vec<usize>,
        dtype: Bound<'_, PyAny>,
        name: Option<String>,
    ) -> Result<Buffer> {
        self.make(Layout { element: Element::named(&dtype.to_string())?, shape }, name)
    }

    /// Copies a tensor, from the CPU or the store's device, into a new buffer.
    #[pyo3(signature = (tensor, *, name = None))]
    fn put(&self, tensor: Bound<'_, PyAny>, name: Option<String>) -> Result<Buffer> {
        let (py, Shared { store, place, stream }) = (tensor.py(), &**self.0.get()?);
        let source = Import::of(&tensor, place, stream.raw().0)?;
        let buffer = self.make(source.layout.clone(), name)?;
        let (inner, from) = (&buffer.inner.get()?.0, source.address);
        let fits = |tier| inner.len() as u64 <= store.stats().budget(tier);
        let is_for_host =
            fits(Tier::Host) && (matches!(from, Address::Host(_)) || !fits(Tier::Device));
        let (to, lease): (_, Box<dyn Send>) = if is_for_host {
            let mut lease = wait(py, inner.write_host_async())?;
            (Address::Host(lease.as_mut_ptr()), Box::new(lease))
        } else {
            let lease = wait(py, inner.write_async(stream))?;
            (Address::Device(lease.ptr()), Box::new(lease))
        };
        // SAFETY: the source is ready on this stream, and it and the lease outlive the copy.
        py.detach(|| unsafe { stream.copy_raw(to, from, inner.len()) }.and(stream.synchronize()))?;
        drop((lease, source));
        Ok(buffer)
    }

    /// A buffer for each tensor of a safetensors file or a model's folder. Only headers are read.
    ///
    /// A `variant` such as `fp16` chooses a folder's `model.fp16.safetensors`.
    #[pyo3(signature = (path, *, variant = None))]
    fn open_checkpoint<'py>(
        &self,
        py: Python<'py>,
        path: PathBuf,
        variant: Option<String>,
    ) -> Result<Bound<'py, PyDict>> {
        let (store, buffers) = (self.0.get()?.store.clone(), PyDict::new(py));
        let open = move || match variant {
            Some(variant) => Ok(store.open_checkpoint_variant(path, &variant)?),
            None => Ok(store.open_checkpoint(path)?),
        };
        for tensor in wait::run(py, open)?.tensors() {
            let layout = Layout::of_values(tensor.dtype(), tensor.shape())?;
            buffers.set_item(tensor.name(), self.wrap(tensor.buffer().clone(), layout)?)?;
        }
        Ok(buffers)
    }

    /// Declares the order in which buffers will be leased, pass after pass.
    fn schedule(&self, order: Bound<'_, PyAny>) -> Result<Plan> {
        Ok(Plan(Local::new(self.0.get()?.store.schedule(&buffers_of(&order)?)?)))
    }

    /// Starts to load buffers to the device. It is a hint, and doesn't wait.
    fn prefetch(&self, buffers: Bound<'_, PyAny>) -> Result<()> {
        let started = self.0.get()?.store.prefetch(&buffers_of(&buffers)?);
        if started.is_done() { Ok(started.wait()?) } else { Ok(()) }
    }

    /// What the store holds and has done.
    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        stats(py, &self.0.get()?.store.stats())
    }
}

/// A `memlane.Stats`.
pub(crate) fn stats<'py>(
    py: Python<'py>,
    stats: &tiered_storage::Stats,
) -> Result<Bound<'py, PyAny>> {
    let (fields, moved) = (PyDict::new(py), PyDict::new(py));
    let [used, peak, budget] = [(); 3].map(|()| PyDict::new(py));
    for (tier, name) in TIERS {
        used.set_item(name, stats.used(tier))?;
        peak.set_item(name, stats.peak(tier))?;
        budget.set_item(name, stats.budget(tier))?;
        for (to, to_name) in TIERS.into_iter().filter(|to| to.0 != tier) {
            moved.set_item((name, to_name), stats.moved(tier, to))?;
        }
    }
    for (name, table) in [("used", used), ("peak", peak), ("budget", budget), ("moved", moved)] {
        fields.set_item(name, table)?;
    }
    fields.set_item("hits", stats.hits())?;
    fields.set_item("misses", stats.misses())?;
    fields.set_item("stalls", stats.stalls())?;
    fields.set_item("stall_seconds", stats.stall_time().as_secs_f64())?;
    fields.set_item("evictions", stats.evictions())?;
    fields.set_item(
        "fallbacks",
        PyTuple::new(py, stats.fallbacks().iter().map(|it| it.to_string()))?,
    )?;
    Ok(py.import("memlane._stats")?.getattr("Stats")?.call((), Some(&fields))?)
}

impl Buffer {
    fn on_device(&self, py: Python<'_>, is_writable: bool) -> Result<Lease> {
        let (buffer, shared) = self.inner.get()?;
        let Shared { store, place, stream } = &**shared;
        let (ptr, lease): (_, Box<dyn Send + Sync>) = if is_writable {
            let lease = wait(py, store.acquire_mut([buffer], stream))?;
            (lease.ptr(0), Box::new(lease))
        } else {
            let lease = wait(py, store.acquire([buffer], stream))?;
            (lease.ptr(0), Box::new(lease))
        };
        let on_gpu = (!place.device.is_host()).then(|| (place.clone(), stream.clone()));
        if on_gpu.is_none() {
            wait::synchronize(py, stream)?;
        }
        let address = ptr.unwrap_or(DevicePtr::new(0)).as_ptr().expose_provenance();
        let held = Held { address, on_gpu, _lease: lease };
        Ok(Lease::new(held, self.layout.clone(), is_writable))
    }

    fn on_host(&self, lease: impl HostBuffer + Send + Sync + 'static, is_writable: bool) -> Lease {
        let address = lease.as_ptr().expose_provenance();
        let held = Held { address, on_gpu: None, _lease: Box::new(lease) };
        Lease::new(held, self.layout.clone(), is_writable)
    }
}

#[pymethods]
impl Buffer {
    /// The tensor's shape.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.layout.shape)
    }

    /// The name of its element type, such as `bfloat16`.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.layout.element.name
    }

    /// Its length in bytes.
    #[getter]
    fn nbytes(&self) -> Result<usize> {
        self.layout.bytes()
    }

    /// The tiers that have a valid copy, from the fastest.
    #[getter]
    fn tiers<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyTuple>> {
        let state = self.inner.get()?.0.state();
        let names = TIERS.into_iter().filter(|it| state.is_in(it.0)).map(|it| it.1);
        Ok(PyTuple::new(py, names.collect::<Vec<_>>())?)
    }

    /// The same buffer as a row of `uint8`, for a type that a library lacks. Nothing is copied.
    fn as_bytes(&self) -> Result<Self> {
        let inner = Local::new(self.inner.get()?.clone());
        Ok(Self { inner, layout: Layout::of_bytes(self.nbytes()?) })
    }

    /// Leases the buffer on the device, for reading.
    fn read(&self, py: Python<'_>) -> Result<Lease> {
        self.on_device(py, false)
    }

    /// Leases the buffer on the device, for its holder alone. Its other copies become stale.
    fn write(&self, py: Python<'_>) -> Result<Lease> {
        self.on_device(py, true)
    }

    /// Leases the buffer in pinned host memory, for reading.
    fn read_host(&self, py: Python<'_>) -> Result<Lease> {
        Ok(self.on_host(wait(py, self.inner.get()?.0.read_host_async())?, false))
    }

    /// Leases the buffer in pinned host memory, for its holder alone.
    fn write_host(&self, py: Python<'_>) -> Result<Lease> {
        Ok(self.on_host(wait(py, self.inner.get()?.0.write_host_async())?, true))
    }

    /// Makes `device`, `host` or `file` the fastest tier that has the bytes.
    fn move_to(&self, py: Python<'_>, tier: &str) -> Result<()> {
        let Some((tier, _)) = TIERS.into_iter().find(|it| it.1 == tier) else {
            return Err(invalid(format!("the tier is {tier:?}; it must be device, host or file")));
        };
        wait(py, self.inner.get()?.0.move_to(tier))
    }

    /// Forgets the bytes, and releases their memory in every tier.
    fn discard(&self, py: Python<'_>) -> Result<()> {
        wait(py, self.inner.get()?.0.discard())
    }

    fn __repr__(&self) -> String {
        format!("Buffer(shape={:?}, dtype={})", self.layout.shape, self.dtype())
    }
}
