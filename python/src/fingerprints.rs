//! Fingerprints of the caller's memory, by which a prefix cache tells one model's weights from
//! another's.

use std::{ptr, slice};

use device_backend::DevicePtr;
use pyo3::prelude::*;

use crate::{device::Place, error::Result};

/// One for each range of an address and a length, for which Python's side vouches. A GPU's are read
/// behind the work on `stream`. Ctrl-C doesn't end the wait, as the caller would free the memory.
#[pyfunction]
pub(crate) fn fingerprints(
    py: Python<'_>,
    ranges: Vec<(usize, usize)>,
    device: &str,
    stream: Option<usize>,
) -> Result<Vec<u64>> {
    let place = Place::named(py, Some(device))?;
    if place.device.is_host() {
        return Ok(py.detach(|| ranges.into_iter().map(on_host).collect()));
    }
    let stream = place.stream(stream.unwrap_or(0))?;
    py.detach(|| {
        // SAFETY: the caller keeps the ranges, and all of these are waited for before we return.
        let start = |(at, len)| unsafe { stream.fingerprint_raw(DevicePtr::new(at as u64), len) };
        let started: Vec<_> = ranges.into_iter().map(start).collect();
        let ended: Vec<_> = started.into_iter().map(|it| Ok(it.wait()?)).collect();
        ended.into_iter().collect()
    })
}

fn on_host((address, len): (usize, usize)) -> u64 {
    device_backend::fingerprint(match len {
        0 => &[],
        // SAFETY: the caller keeps the range during the call.
        _ => unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), len) },
    })
}
