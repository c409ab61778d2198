//! Tensors as groups and channels take them: an address and a length, and a stream if they are on a
//! device. Python's side vouches for these, and keeps the tensor for as long as a blocking call runs.

use std::{ptr, slice};

use device_backend::{Device, DeviceBuffer, DeviceBufferMut, DevicePtr, Stream};
use local_coll::Pod;
use pyo3::prelude::*;

use crate::{
    device::Place,
    error::{Result, invalid},
    process::Local,
};

/// The stream that a call on device memory is ordered on.
#[pyclass(frozen, module = "memlane._native")]
pub(crate) struct DeviceStream(Local<Stream>);

#[pymethods]
impl DeviceStream {
    /// On `cpu` it is a new stream of the host backend, which takes a GPU's path with no GPU.
    #[new]
    fn new(py: Python<'_>, device: &str, handle: usize) -> Result<Self> {
        let place = Place::named(py, Some(device))?;
        let stream = match place.device.is_host() {
            true => place.device.stream()?,
            false => place.stream(handle)?,
        };
        Ok(Self(Local::new(stream)))
    }
}

pub(crate) fn stream_of(stream: Option<&DeviceStream>) -> Result<Option<&Stream>> {
    stream.map(|stream| stream.0.get()).transpose()
}

#[derive(Clone, Copy)]
pub(crate) struct CallerMemory {
    address: usize,
    pub(crate) len: usize,
}

impl FromPyObject<'_, '_> for CallerMemory {
    type Error = PyErr;

    fn extract(memory: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (address, len) = memory.extract()?;
        if address == 0 && len > 0 {
            return Err(invalid("the tensor has no memory behind it").into());
        }
        Ok(Self { address, len })
    }
}

impl CallerMemory {
    pub(crate) const NONE: Self = Self { address: 0, len: 0 };

    /// Every call that has an input and an output asks first.
    pub(crate) fn check_apart(self, other: Self) -> Result<()> {
        let start = self.address.max(other.address);
        match start < (self.address + self.len).min(other.address + other.len) {
            true => Err(invalid("a call's input and output overlap")),
            false => Ok(()),
        }
    }

    fn typed<T: Pod>(self) -> Result<*mut [T]> {
        let start = match self.len {
            0 => ptr::dangling_mut(),
            _ => ptr::with_exposed_provenance_mut::<T>(self.address),
        };
        if !start.is_aligned() {
            return Err(invalid(format!("the tensor at {start:?} isn't aligned for its type")));
        }
        Ok(ptr::slice_from_raw_parts_mut(start, self.len / size_of::<T>()))
    }

    pub(crate) fn slice<T: Pod>(&self) -> Result<&[T]> {
        // SAFETY: it is aligned, and Python's side vouches for the rest.
        Ok(unsafe { &*self.typed()? })
    }

    pub(crate) fn slice_mut<T: Pod>(&mut self) -> Result<&mut [T]> {
        // SAFETY: as above, and the call's other memory lies apart.
        Ok(unsafe { &mut *self.typed()? })
    }

    pub(crate) fn on(self, stream: &Stream) -> OnDevice {
        OnDevice { memory: self, device: stream.device().clone(), _owner: None }
    }

    /// For a transfer that outlasts the call.
    pub(crate) fn held_on(self, stream: &Stream, owner: Py<PyAny>) -> OnDevice {
        OnDevice { _owner: Some(owner), ..self.on(stream) }
    }

    /// For a transfer that outlasts the call.
    pub(crate) fn held(self, owner: Py<PyAny>) -> OnHost {
        OnHost { memory: Self { address: self.address.max(1), ..self }, _owner: owner }
    }
}

pub(crate) struct OnHost {
    /// Its address isn't null.
    memory: CallerMemory,
    _owner: Py<PyAny>,
}

impl AsRef<[u8]> for OnHost {
    fn as_ref(&self) -> &[u8] {
        let CallerMemory { address, len } = self.memory;
        // SAFETY: the owner keeps the range.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), len) }
    }
}

impl AsMut<[u8]> for OnHost {
    fn as_mut(&mut self) -> &mut [u8] {
        let CallerMemory { address, len } = self.memory;
        // SAFETY: the owner keeps the range, and PyTorch's rule is to leave it alone meanwhile.
        unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address), len) }
    }
}

pub(crate) struct OnDevice {
    memory: CallerMemory,
    device: Device,
    _owner: Option<Py<PyAny>>,
}

// SAFETY: the owner or the caller keeps the range, and earlier work on it is on the call's stream.
unsafe impl DeviceBuffer for OnDevice {
    fn device(&self) -> &Device {
        &self.device
    }

    fn ptr(&self) -> DevicePtr {
        DevicePtr::new(self.memory.address as u64)
    }

    fn len(&self) -> usize {
        self.memory.len
    }
}

// SAFETY: PyTorch's rule is to leave a tensor alone until the call that writes it has ended.
unsafe impl DeviceBufferMut for OnDevice {}
