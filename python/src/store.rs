//! The store and its buffers, for tensors of any library.

use std::{
    collections::VecDeque,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use device_backend::{DevicePtr, HostBuffer, Stream};
use pyo3::{
    prelude::*,
    types::{IntoPyDict, PyDict, PyTuple},
};
use tiered_storage::{Stats, Tier};

use crate::{
    checkpoint, derived,
    device::{self, Budget, Coding, Place, Size},
    dlpack::{Import, Layout},
    dtype::Element,
    error::{Result, invalid},
    lease::{Access, Lease, Memory, Reaper, Uploads, Watch},
    lock,
    process::Local,
    put,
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
    fn lease_stream(&self) -> Result<Stream> {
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

/// A tensor's bytes in a store, which moves them between the device, host memory and disk as needed.
#[pyclass(frozen, module = "memlane")]
pub(crate) struct Buffer {
    pub(crate) inner: Local<(tiered_storage::Buffer, Arc<Shared>)>,
    pub(crate) layout: Layout,
    pub(crate) watch: Arc<Watch>,
}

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

pub(crate) fn buffers_of(buffers: &Bound<'_, PyAny>) -> Result<Vec<tiered_storage::Buffer>> {
    let inner = |buffer: PyResult<Bound<'_, PyAny>>| {
        Ok(buffer?.cast::<Buffer>().map_err(PyErr::from)?.get().inner.get()?.0.clone())
    };
    buffers.try_iter()?.map(inner).collect()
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

impl Buffer {
    pub(crate) fn new(buffer: tiered_storage::Buffer, shared: Arc<Shared>, layout: Layout) -> Self {
        Self { inner: Local::new((buffer, shared)), layout, watch: Arc::default() }
    }

    /// Waits for the reaper to end the leases whose tensors have been dropped, and returns the buffer
    /// and its store.
    pub(crate) fn settled(&self, py: Python<'_>) -> Result<&(tiered_storage::Buffer, Arc<Shared>)> {
        let inner = self.inner.get()?;
        inner.1.reaper.settle(py).map(|()| inner)
    }

    fn lease(&self, py: Python<'_>, tier: Tier, access: Access) -> Result<Lease> {
        let (buffer, shared) = self.settled(py)?;
        shared.uploads.check()?;
        if access != Access::Write {
            self.watch.before_read(py)?;
        }
        let is_on_gpu = tier == Tier::Device && !shared.place.device.is_host();
        let stream = is_on_gpu.then(|| shared.lease_stream()).transpose()?;
        let on = stream.as_ref().unwrap_or(&shared.stream);
        let mut arrived = None;
        let (address, _lease) = match (tier, access) {
            (Tier::Device, Access::Write) => {
                let lease = wait(py, shared.store.acquire_mut([buffer], on))?;
                on_device(lease.ptr(0), lease)
            }
            (Tier::Device, _) => {
                let lease = wait(py, shared.store.acquire([buffer], on))?;
                arrived = Some(lease.arrived());
                on_device(lease.ptr(0), lease)
            }
            (_, Access::Write) => on_host(wait(py, buffer.write_host_async())?),
            (_, _) => on_host(wait(py, buffer.read_host_async())?),
        };
        if tier == Tier::Device && !is_on_gpu {
            wait::synchronize(py, on)?;
            arrived.take().map(|it| wait(py, it)).transpose()?;
        }
        if access == Access::Write {
            self.watch.before_write(py)?;
        }
        let (len, watch, shared) = (buffer.len(), self.watch.clone(), shared.clone());
        let memory =
            Memory { address, len, stream, watch, is_watched: false.into(), _lease, shared };
        Ok(Lease::new(memory, self.layout.clone(), access, arrived))
    }
}

/// An address, and the store's lease on it.
type Leased = (usize, Box<dyn Send + Sync>);

fn on_device(ptr: Option<DevicePtr>, lease: impl Send + Sync + 'static) -> Leased {
    (ptr.unwrap_or(DevicePtr::new(0)).as_ptr().expose_provenance(), Box::new(lease))
}

fn on_host(lease: impl HostBuffer + Send + Sync + 'static) -> Leased {
    (lease.as_ptr().expose_provenance(), Box::new(lease))
}

fn reading(check: bool) -> Access {
    if check { Access::Read } else { Access::ReadUnchecked }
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

    /// The stride of each dimension, in elements.
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.layout.strides())
    }

    /// The block format of a quantized tensor, such as GGUF's `Q4_K`, or `None`. For such a tensor,
    /// `dtype` and `shape` describe the stored bytes.
    #[getter]
    fn block_type(&self) -> Option<&'static str> {
        self.layout.block_type.map(|block| block.name())
    }

    /// The shape of the tensor after dequantization. It equals `shape` if there is no block type.
    #[getter]
    fn value_shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let Layout { element, shape, block_type, .. } = &self.layout;
        let of_blocks = block_type.map(|block| block.value_shape(element.dtype, shape));
        PyTuple::new(py, of_blocks.as_ref().unwrap_or(shape))
    }

    /// Its length in bytes, from its first element to its last.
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

    /// Returns a view of the buffer as a flat `uint8` tensor, for a library that lacks its type.
    /// Nothing is copied.
    fn as_bytes(&self) -> Result<Self> {
        let inner = Local::new(self.inner.get()?.clone());
        Ok(Self { inner, layout: Layout::of_bytes(self.nbytes()?), watch: self.watch.clone() })
    }

    /// Returns a contiguous view with another shape and type, and the same number of bytes. Nothing is
    /// copied.
    fn view(&self, shape: Vec<usize>, dtype: Bound<'_, PyAny>) -> Result<Self> {
        let layout = Layout::new(Element::named(&dtype.to_string())?, shape);
        let (inner, wanted) = (self.inner.get()?.clone(), layout.bytes()?);
        if wanted != inner.0.len() {
            let (name, shape, len) = (layout.element.name, layout.shape, inner.0.len());
            return Err(invalid(format!(
                "{name} of shape {shape:?} has {wanted} bytes, but the buffer has {len}"
            )));
        }
        Ok(Self { inner: Local::new(inner), layout, watch: self.watch.clone() })
    }

    /// Returns a new buffer with the indices `start:stop` of dimension `dim`, without reading any data.
    /// This buffer's bytes must be in files.
    fn slice(&self, py: Python<'_>, dim: isize, start: isize, stop: isize) -> Result<Self> {
        derived::slice(self, py, dim, (start, stop))
    }

    /// Fills the contiguous CPU tensor `out` with the buffer's bytes, starting at byte `offset`. It
    /// reads from whichever tier has them, uses no budget, and doesn't move the buffer.
    #[pyo3(signature = (out, offset = 0))]
    fn read_into(&self, out: Bound<'_, PyAny>, offset: isize) -> Result<()> {
        derived::read_into(self, &out, offset)
    }

    /// Like `read_into`, but fills `out` with rows of equal length, which start at the byte offsets in
    /// `starts`.
    fn read_rows_into(&self, out: Bound<'_, PyAny>, starts: Vec<usize>) -> Result<()> {
        derived::read_rows_into(self, &out, starts)
    }

    /// Leases the buffer on the device, for reading.
    ///
    /// When the lease ends, the bytes are fingerprinted, and a write to them raises an error.
    /// `check=False` skips that check.
    #[pyo3(signature = (*, check = true))]
    fn read(&self, py: Python<'_>, check: bool) -> Result<Lease> {
        self.lease(py, Tier::Device, reading(check))
    }

    /// Leases the buffer on the device exclusively, for reading and writing. Its other copies become
    /// stale.
    fn write(&self, py: Python<'_>) -> Result<Lease> {
        self.lease(py, Tier::Device, Access::Write)
    }

    /// Like `read`, but in pinned host memory.
    #[pyo3(signature = (*, check = true))]
    fn read_host(&self, py: Python<'_>, check: bool) -> Result<Lease> {
        self.lease(py, Tier::Host, reading(check))
    }

    /// Like `write`, but in pinned host memory.
    fn write_host(&self, py: Python<'_>) -> Result<Lease> {
        self.lease(py, Tier::Host, Access::Write)
    }

    /// Moves the buffer to the tier `device`, `host` or `file`, and drops its copies in faster tiers.
    fn move_to(&self, py: Python<'_>, tier: &str) -> Result<()> {
        let Some((tier, _)) = TIERS.into_iter().find(|it| it.1 == tier) else {
            return Err(invalid(format!("the tier is {tier:?}; it must be device, host or file")));
        };
        wait(py, self.settled(py)?.0.move_to(tier))
    }

    /// Discards the contents, and frees their memory in every tier.
    fn discard(&self, py: Python<'_>) -> Result<()> {
        wait(py, self.settled(py)?.0.discard())?;
        self.watch.after_discard(py);
        Ok(())
    }

    fn __repr__(&self) -> String {
        format!("Buffer(shape={:?}, dtype={})", self.layout.shape, self.dtype())
    }
}
