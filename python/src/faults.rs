//! The fault injector, for the package's own tests.

use std::{sync::Mutex, time::Duration};

use device_backend::{Device, testing::Faults};
use pyo3::prelude::*;

use crate::{error::Result, lock};

static DELAY: Mutex<Duration> = Mutex::new(Duration::ZERO);
/// Each device, and the one that stands for it. There is one for each, since only equals mix.
static WRAPPED: Mutex<Vec<(Device, Device, Faults)>> = Mutex::new(Vec::new());

/// Holds every copy of the stores that are made from now on back for so long. Zero ends that.
#[pyfunction]
pub(crate) fn delay_copies(seconds: f64) -> Result<()> {
    let delay = crate::device::seconds(seconds)?;
    *lock(&DELAY) = delay;
    lock(&WRAPPED).iter().for_each(|it| it.2.delay_copies(delay));
    Ok(())
}

pub(crate) fn wrapped(device: Device) -> Device {
    let delay = *lock(&DELAY);
    if delay.is_zero() {
        return device;
    }
    let mut known = lock(&WRAPPED);
    if let Some(found) = known.iter().find(|it| it.0 == device) {
        return found.1.clone();
    }
    let (faulty, faults) = Faults::wrap(&device);
    faults.delay_copies(delay);
    known.push((device, faulty.clone(), faults));
    faulty
}
