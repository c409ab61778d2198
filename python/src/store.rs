//! The store and its plans, for tensors of any library.

use std::{
    collections::VecDeque,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use device_backend::Stream;
use pyo3::{
    prelude::*,
    types::{IntoPyDict, PyDict, PyTuple},
};
use tiered_storage::{Stats, Tier};

use crate::{
    buffer::{Buffer, buffers_of},
    checkpoint, derived,
    device::{self, Budget, Coding, Place, Size},
    dlpack::{Import, Layout},
    dtype::Element,
    error::Result,
    lease::{Reaper, Uploads},
    lock,
    process::Local,
    put,
    wait::{self, wait},
};

pub(crate) const TIERS: [(Tier, &str); 3] =
    [(Tier::Device, "device"), (Tier::Host, "host"), (Tier::File, "file")];

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Store>()?;
    module.add_class::<Buffer>()?;
    module.add_class::<Plan>()?;
    module.add_function(wrap_pyfunction!(bytes_of, module)?)
}

/// The bytes in a size like `2GiB`, or in a share like `80%` of that device's memory.
#[pyfunction]
#[pyo3(signature = (size, device = "cpu"))]
fn bytes_of(py: Python<'_>, size: Budget, device: &str) -> Result<u64> {
    Ok(size.0.on(&Place::named(py, Some(device))?.device)?)
}

pub(crate) struct Shared {
    pub(crate) store: tiered_storage::Store,
    pub(crate) place: Place,
    /// For the store's own copies, and for leases on the CPU.
    pub(crate) stream: Stream,
    lease_streams: Mutex<VecDeque<Stream>>,
    pub(crate) reaper: Reaper,
    /// The uploads of leases that were released without waiting. If one fails, a later lease raises.
    pub(crate) uploads: Uploads,
}

impl Shared {
    /// The caller's stream with that handle, or ours for the CPU.
    pub(crate) fn stream_of(&self, handle: Option<usize>) -> Result<Stream> {
        handle.map_or_else(|| Ok(self.stream.clone()), |it| self.place.stream(it))
    }

    /// Queues work on a tensor's raw address. On the CPU the work has finished when this returns.
    /// Ctrl-C doesn't interrupt that wait, because the caller would then free the tensor.
    pub(crate) fn on_stream<T: Send>(
        &self,
        py: Python<'_>,
        handle: Option<usize>,
        queue: impl FnOnce(&Stream) -> tiered_storage::Result<T> + Send,
    ) -> Result<T> {
        let stream = self.stream_of(handle)?;
        py.detach(|| {
            let queued = queue(&stream);
            let ended = if handle.is_none() { stream.synchronize() } else { Ok(()) };
            Ok(queued.and_then(|it| Ok(ended.map(|()| it)?))?)
        })
    }

    /// Returns the next of several streams. Ending a lease makes its stream wait for all the GPU's
    /// work, including prefetches, and the next lease shouldn't have to wait for that.
    pub(crate) fn lease_stream(&self) -> Result<Stream> {
        const STREAMS: usize = 4;
        let mut streams = lock(&self.lease_streams);
        let oldest = if streams.len() < STREAMS { None } else { streams.pop_front() };
        let stream = oldest.map_or_else(|| self.place.device.stream(), Ok)?;
        streams.push_back(stream.clone());
        Ok(stream)
    }
}

/// Keeps tensors on a device, in pinned host memory and on disk, under hard budgets.
///
/// `device` is `cpu`, `cuda` or `cuda:N`. By default it is the current GPU, if there is one.
/// `device_budget` and `host_budget` are a number of bytes, a size like `"2GiB"` or a share like
/// `"80%"`. Buffers that fit neither budget go to `spill_dir`. A lease that finds no room raises after
/// `lease_timeout` seconds.
#[pyclass(frozen, weakref, module = "memlane")]
pub(crate) struct Store(pub(crate) Local<Arc<Shared>>);

/// The order in which buffers will be used. While the plan lives, the store prefetches and evicts by
/// it.
#[pyclass(frozen, module = "memlane")]
pub(crate) struct Plan(pub(crate) Local<tiered_storage::Plan>);

#[pymethods]
impl Plan {
    /// Marks the start of a pass. A learning plan forgets the leases taken since the last pass ended.
    fn begin_pass(&self) -> Result<()> {
        self.0.get().map(tiered_storage::Plan::begin_pass)
    }

    /// Marks the end of a pass. This is optional, since a learning plan also detects the end by itself.
    fn end_pass(&self) -> Result<()> {
        self.0.get().map(tiered_storage::Plan::end_pass)
    }
}

impl Store {
    pub(crate) fn wrap(&self, buffer: tiered_storage::Buffer, layout: Layout) -> Result<Buffer> {
        Ok(Buffer::new(buffer, self.0.get()?.clone(), layout))
    }

    pub(crate) fn make(&self, layout: Layout, name: Option<String>) -> Result<Buffer> {
        let builder = self.0.get()?.store.build_buffer(layout.bytes()?);
        self.wrap(name.into_iter().fold(builder, |it, name| it.name(name)).build()?, layout)
    }

    pub(crate) fn put_with(
        &self,
        tensor: &Bound<'_, PyAny>,
        name: Option<String>,
        preference: put::Preference,
    ) -> Result<Buffer> {
        let (py, shared) = (tensor.py(), self.0.get()?);
        shared.reaper.settle(py)?;
        let source = Import::of(tensor, &shared.place, &shared.stream)?;
        let buffer = self.make(source.layout.clone(), name)?;
        put::fill(py, shared, &buffer.inner.get()?.0, source, preference)?;
        Ok(buffer)
    }
}

#[pymethods]
impl Store {
    #[new]
    #[pyo3(signature = (
        device = None, *, device_budget = Budget::none(), host_budget = Budget::none(),
        spill_dir = None, look_ahead = None, lease_timeout = 10.0, coding = Coding::default()
    ))]
    #[expect(clippy::too_many_arguments, reason = "Python passes them by name")]
    fn new(
        py: Python<'_>,
        device: Option<Bound<'_, PyAny>>,
        device_budget: Budget,
        host_budget: Budget,
        spill_dir: Option<PathBuf>,
        look_ahead: Option<Size>,
        lease_timeout: f64,
        coding: Coding,
    ) -> Result<Self> {
        let place = Place::named(py, device.map(|name| name.to_string()).as_deref())?;
        #[cfg(feature = "testing")]
        let place = Place { device: crate::faults::wrapped(place.device), ..place };
        let on_device = device_budget.0.on(&place.device)?;
        let mut builder = tiered_storage::Store::builder(&place.device)
            .device_budget(on_device)
            .host_budget(host_budget.on_host()?)
            .coding(coding.0)
            .lease_timeout(device::seconds(lease_timeout)?);
        builder = spill_dir.into_iter().fold(builder, |it, dir| it.spill_dir(dir));
        builder = look_ahead.into_iter().fold(builder, |it, size| it.look_ahead(size.0));
        let build = move || {
            tiered_storage::make_room(&place.device, on_device);
            let (store, stream, reaper) =
                (builder.build()?, place.device.stream()?, Reaper::start()?);
            let (lease_streams, uploads) = Default::default();
            Ok(Shared { store, place, stream, lease_streams, reaper, uploads })
        };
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
        self.make(Layout::new(Element::named(&dtype.to_string())?, shape), name)
    }

    /// Copies a tensor, from the CPU or any GPU, into a new buffer.
    #[pyo3(signature = (tensor, *, name = None))]
    fn put(&self, tensor: Bound<'_, PyAny>, name: Option<String>) -> Result<Buffer> {
        self.put_with(&tensor, name, put::Preference::Nearest)
    }

    /// Opens a safetensors, GGUF or PyTorch file, or a model's folder, and returns a buffer for each
    /// tensor.
    ///
    /// Only headers are read. A `variant` such as `fp16` chooses a folder's `model.fp16.safetensors`.
    #[pyo3(signature = (path, *, variant = None))]
    fn open_checkpoint<'py>(
        &self,
        py: Python<'py>,
        path: PathBuf,
        variant: Option<String>,
    ) -> Result<Bound<'py, PyAny>> {
        let store = self.0.get()?.store.clone();
        let open = move || match variant {
            Some(variant) => Ok(store.open_checkpoint_with(path).variant(variant).open()?),
            None => Ok(store.open_checkpoint(path)?),
        };
        checkpoint::to_python(py, self, &wait::run(py, open)?)
    }

    /// Concatenates buffers along a dimension, without reading any data. Their bytes must be in files.
    #[pyo3(signature = (buffers, dim = 0))]
    fn concat(&self, buffers: Bound<'_, PyAny>, dim: isize) -> Result<Buffer> {
        derived::concat(self, &buffers, dim)
    }

    /// Declares the order in which buffers will be leased, pass after pass.
    fn schedule(&self, order: Bound<'_, PyAny>) -> Result<Plan> {
        Ok(Plan(Local::new(self.0.get()?.store.schedule(&buffers_of(&order)?)?)))
    }

    /// Returns a plan that learns the order of one pass's leases, and prefetches by it in the next
    /// pass.
    fn learn(&self) -> Result<Plan> {
        Ok(Plan(Local::new(self.0.get()?.store.learn())))
    }

    /// Raises or lowers the device budget. Lowering it evicts buffers, and returns their memory to the
    /// driver. Memory that is leased is returned when its lease ends.
    fn set_device_budget(&self, py: Python<'_>, size: Budget) -> Result<()> {
        let shared = self.0.get()?;
        shared.reaper.settle(py)?;
        let (device, now) = (&shared.place.device, shared.store.stats().reserved());
        let bytes = size.0.on(device)?;
        py.detach(|| tiered_storage::make_room(device, bytes.saturating_sub(now)));
        wait(py, shared.store.set_device_budget(bytes))
    }

    /// Frees the pinned memory that no buffer uses.
    fn trim(&self, py: Python<'_>) -> Result<()> {
        let shared = self.0.get()?;
        shared.reaper.settle(py)?;
        wait(py, shared.store.trim())
    }

    /// Starts to load buffers to the device. It is a hint, and doesn't wait.
    fn prefetch(&self, buffers: Bound<'_, PyAny>) -> Result<()> {
        let started = self.0.get()?.store.prefetch(&buffers_of(&buffers)?);
        if started.is_done() { Ok(started.wait()?) } else { Ok(()) }
    }

    /// Returns the store's memory use and counters, as a `Stats`.
    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        stats(py, &self.0.get()?.store.stats())
    }
}

/// A `memlane.Stats`.
pub(crate) fn stats<'py>(py: Python<'py>, stats: &Stats) -> Result<Bound<'py, PyAny>> {
    let fields = PyDict::new(py);
    let by_tier = |of: fn(&Stats, Tier) -> u64| {
        TIERS.map(|(tier, name)| (name, of(stats, tier))).into_py_dict(py)
    };
    let by_route = |of: fn(&Stats, Tier, Tier) -> u64| {
        let routes = TIERS.into_iter().flat_map(|from| TIERS.map(|to| (from, to)));
        let routes = routes.filter(|(from, to)| from != to);
        routes.map(|(from, to)| ((from.1, to.1), of(stats, from.0, to.0))).into_py_dict(py)
    };
    fields.set_item("used", by_tier(Stats::used)?)?;
    fields.set_item("plain", by_tier(Stats::plain)?)?;
    fields.set_item("peak", by_tier(Stats::peak)?)?;
    fields.set_item("budget", by_tier(Stats::budget)?)?;
    fields.set_item("moved", by_route(Stats::moved)?)?;
    fields.set_item("moved_stored", by_route(Stats::moved_stored)?)?;
    fields.set_item("reserved", stats.reserved())?;
    fields.set_item("pinned", stats.pinned())?;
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
