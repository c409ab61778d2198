//! The tests of `pool-alloc`, through its public API.

mod api;
mod growth;
mod insight;
mod pool;
mod ranges;
mod ranges_model;
mod shared;
mod stream_order;

use std::sync::{Mutex, MutexGuard, PoisonError};

use device_backend::testing::Faults;
use pool_alloc::Device;

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// A device for one test at a time. On a GPU, a free in one test would wait for another's gate.
fn device() -> (MutexGuard<'static, ()>, Device, Faults) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let (device, faults) = Faults::wrap(&Device::auto().unwrap());
    (turn, device, faults)
}
