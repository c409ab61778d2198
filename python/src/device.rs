//! Devices by PyTorch's names, and the caller's streams by their handles.

use std::{collections::BTreeMap, sync::Mutex};

use device_backend::{Device, Error, RawStream, Stream, process::Birth};
use pyo3::{
    prelude::*,
    types::{PyBool, PyString},
};

use crate::{
    error::{Failure, Result, invalid},
    lock,
};

/// A device, and where Python's libraries see it.
#[derive(Clone)]
pub(crate) struct Place {
    pub(crate) device: Device,
    pub(crate) ordinal: usize,
}

impl Place {
    /// Takes `cpu`, `cuda` or `cuda:N`. As in PyTorch, `cuda` is the current GPU, and may be AMD's.
    /// With no name, it is the current GPU if there is one.
    pub(crate) fn named(py: Python<'_>, name: Option<&str>) -> Result<Self> {
        let Some(name) = name else {
            let chosen = torchs_gpu(py)?;
            return py.detach(|| {
                let device = chosen.map_or_else(Device::auto_current, Device::auto_nth)?;
                let current = || Device::current_ordinal(device.backend_name());
                let ordinal = chosen.filter(|_| !device.is_host()).map_or_else(current, Ok)?;
                Ok(Self { device, ordinal })
            });
        };
        let (kind, ordinal) = name.split_once(':').map_or((name, None), |it| (it.0, Some(it.1)));
        match (kind, ordinal.map(str::parse).transpose()) {
            ("cpu", Ok(_)) => Ok(Self { device: Device::host(), ordinal: 0 }),
            ("cuda", Ok(ordinal)) => {
                let ordinal = if ordinal.is_some() { ordinal } else { torchs_gpu(py)? };
                Ok(py.detach(|| match Self::gpu("cuda", ordinal) {
                    Err(Error::Unavailable { .. }) if cfg!(feature = "rocm") => {
                        Self::gpu("rocm", ordinal)
                    }
                    opened => opened,
                })?)
            }
            _ => Err(invalid(format!("the device is {name:?}; it must be cpu, cuda or cuda:N"))),
        }
    }

    /// A GPU of the backend `cuda` or `rocm`. With no ordinal, it is the driver's current one.
    pub(crate) fn gpu(backend: &str, ordinal: Option<usize>) -> device_backend::Result<Self> {
        let ordinal = ordinal.map_or_else(|| Device::current_ordinal(backend), Ok)?;
        let open = if backend == "rocm" { Device::rocm } else { Device::cuda };
        Ok(Self { device: open(ordinal)?, ordinal })
    }

    pub(crate) fn name(&self) -> String {
        if self.device.is_host() { "cpu".into() } else { format!("cuda:{}", self.ordinal) }
    }

    /// Returns the caller's stream with this handle. The stream must never be destroyed, which holds
    /// for PyTorch's. Adopting a stream starts a thread, so each is adopted only once.
    pub(crate) fn stream(&self, handle: usize) -> Result<Stream> {
        /// The key includes the fork generation, since a forked child has none of the threads.
        static ADOPTED: Mutex<BTreeMap<(u64, usize), Vec<Stream>>> = Mutex::new(BTreeMap::new());
        if self.device.is_host() {
            return Err(invalid("the CPU has no streams"));
        }
        // DLPack calls the default stream 1.
        let handle = if handle == 1 { 0 } else { handle };
        let mut adopted = lock(&ADOPTED);
        let adopted = adopted.entry((Birth::now().generation(), handle)).or_default();
        if let Some(stream) = adopted.iter().find(|it| *it.device() == self.device) {
            return Ok(stream.clone());
        }
        // SAFETY: Python's side vouches for the handle whenever it passes it.
        let stream = unsafe { self.device.adopt_stream(RawStream(handle), ()) }?;
        adopted.push(stream.clone());
        Ok(stream)
    }

    /// A stream that its owner may destroy once the current call returns. Don't keep it.
    pub(crate) fn borrow_stream(&self, handle: usize) -> Result<Stream> {
        // SAFETY: Python's side vouches for the handle during the call.
        Ok(unsafe { self.device.adopt_stream(RawStream(handle), ()) }?)
    }
}

fn torchs_gpu(py: Python<'_>) -> PyResult<Option<usize>> {
    py.import("memlane._current_gpu")?.call_method0("ordinal")?.extract()
}

/// Bytes, given as a number or as a text like `2GiB`.
#[derive(Clone, Copy)]
pub(crate) struct Size(pub(crate) u64);

impl FromPyObject<'_, '_> for Size {
    type Error = PyErr;

    fn extract(size: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(text) = size.cast::<PyString>() {
            let parsed = text.to_cow()?.parse::<device_backend::ByteSize>();
            return Ok(Self(parsed.map_err(|error| invalid(error.to_string()))?.0));
        }
        Self::of_number(&size).or_else(|why| {
            let (size, advice) = (size.repr()?, "give bytes, like 2e9, or a text like \"512MiB\"");
            Err(invalid(format!("{size} is not a size: {why}; {advice}")).into())
        })
    }
}

/// A size, or a share like `80%`.
#[derive(Clone, Copy)]
pub(crate) struct Budget(pub(crate) device_backend::Budget);

impl FromPyObject<'_, '_> for Budget {
    type Error = PyErr;

    fn extract(budget: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let Ok(text) = budget.cast::<PyString>() else {
            return Size::extract(budget).map(|it| Self(it.0.into()));
        };
        let parsed = text.to_cow()?.parse::<device_backend::Budget>();
        Ok(Self(parsed.map_err(|error| invalid(error.to_string()))?))
    }
}

impl Budget {
    pub(crate) fn none() -> Self {
        Self(0.into())
    }

    pub(crate) fn on_host(self) -> Result<u64> {
        Ok(self.0.on(&Device::host())?)
    }
}

impl Size {
    /// Below this, a number with a fraction was meant as a share of the memory, or as gigabytes.
    const LEAST_WITH_A_FRACTION: f64 = 1024.0;

    fn of_number(size: &Bound<'_, PyAny>) -> std::result::Result<Self, &'static str> {
        // NumPy's and PyTorch's scalars give Python's own.
        let size = size.call_method0("item").unwrap_or_else(|_| size.clone());
        if size.is_instance_of::<PyBool>() {
            return Err("it is a truth value");
        }
        if let Ok(bytes) = size.extract() {
            return Ok(Self(bytes));
        }
        match size.extract::<f64>().unwrap_or(f64::NAN) {
            it if it.is_nan() => Err("it isn't a number"),
            it if it < 0.0 => Err("it is negative"),
            it if it >= u64::MAX as f64 => Err("it is too large"),
            it if it < Self::LEAST_WITH_A_FRACTION && it.fract() != 0.0 => {
                Err("a fraction needs a unit")
            }
            #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "in range")]
            it => Ok(Self(it as u64)),
        }
    }
}

/// When a store codes its copies.
#[derive(Default)]
pub(crate) struct Coding(pub(crate) tiered_storage::Coding);

impl FromPyObject<'_, '_> for Coding {
    type Error = PyErr;

    fn extract(coding: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        // Whatever isn't a text gets the same error as a wrong one, which lists the choices.
        let text = coding.extract::<String>().or_else(|_| coding.repr()?.extract())?;
        Ok(Self(text.parse().map_err(Failure::from)?))
    }
}

/// A timeout in seconds. Infinity is none.
pub(crate) fn seconds(seconds: f64) -> Result<std::time::Duration> {
    if seconds >= 0.0 {
        return Ok(
            std::time::Duration::try_from_secs_f64(seconds).unwrap_or(std::time::Duration::MAX)
        );
    }
    Err(invalid(format!("a timeout can't be {seconds} seconds")))
}
