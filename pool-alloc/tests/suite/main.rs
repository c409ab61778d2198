//! The tests of `pool-alloc`, through its public API.

mod pool;
mod ranges;
mod ranges_model;
mod stream_order;

use std::sync::{Mutex, MutexGuard, PoisonError};

use device_backend::testing::Faults;
use pool_alloc::Device;

/// A device for one test at a time. On a GPU, a free in one test would wait for another's gate.
fn device() -> (MutexGuard<'static, ()>, Device, Faults) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let (device, faults) = Faults::wrap(&Device::auto().unwrap());
    (turn, device, faults)
}
