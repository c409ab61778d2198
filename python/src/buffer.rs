//! A store's buffer: its layout as a tensor, its views and its leases.

use std::sync::Arc;

use device_backend::{DevicePtr, HostBuffer};
use pyo3::{prelude::*, types::PyTuple};
use tiered_storage::Tier;

use crate::{
    derived,
    dlpack::Layout,
    dtype::Element,
    error::{Result, invalid},
    lease::{Access, Lease, Memory, Watch},
    process::Local,
    store::{Shared, TIERS},
    wait::{self, wait},
};

/// A tensor's bytes in a store, which moves them between the device, host memory and disk as needed.
#[pyclass(frozen, module = "memlane")]
pub(crate) struct Buffer {
    pub(crate) inner: Local<(tiered_storage::Buffer, Arc<Shared>)>,
    pub(crate) layout: Layout,
    pub(crate) watch: Arc<Watch>,
}

pub(crate) fn buffers_of(buffers: &Bound<'_, PyAny>) -> Result<Vec<tiered_storage::Buffer>> {
    let inner = |buffer: PyResult<Bound<'_, PyAny>>| {
        Ok(buffer?.cast::<Buffer>().map_err(PyErr::from)?.get().inner.get()?.0.clone())
    };
    buffers.try_iter()?.map(inner).collect()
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
