//! The native part of the Python package. `memlane/_native.pyi` has its types.
//!
//! It knows nothing of PyTorch. Tensors come in and go out through DLPack, or as an address with an
//! owner, and streams as their handles.

mod buffer;
mod cache;
mod channel;
mod checkpoint;
mod command;
mod derived;
mod device;
mod dlpack;
mod dtype;
mod elastic;
mod error;
#[cfg(feature = "testing")]
mod faults;
mod fingerprints;
mod graphs;
mod group;
mod lease;
mod process;
mod put;
mod region;
mod rows;
mod stash;
mod store;
mod wait;
mod warnings;
mod weights;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    warnings::install();
    region::allocator::watch_forks();

    store::register(module)?;
    cache::register(module)?;
    module.add_function(wrap_pyfunction!(fingerprints::fingerprints, module)?)?;
    elastic::register(module)?;
    region::register(module)?;
    module.add_class::<lease::Lease>()?;
    module.add_class::<lease::Stay>()?;
    module.add_class::<weights::Weights>()?;
    module.add_class::<lease::Uploads>()?;
    module.add_function(wrap_pyfunction!(weights::choose_what_stays, module)?)?;
    module.add_class::<graphs::CaptureNotice>()?;
    module.add_class::<graphs::Recording>()?;
    module.add_class::<rows::RowCache>()?;
    module.add_class::<stash::Stash>()?;
    module.add_class::<stash::Stashed>()?;
    #[cfg(feature = "testing")]
    module.add_function(wrap_pyfunction!(faults::delay_copies, module)?)?;
    group::register(module)?;
    channel::register(module)?;
    module.add_function(wrap_pyfunction!(command::run_command, module)?)?;
    Ok(())
}

/// Ignores poison: a panic has become an exception, and left no value half-changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
