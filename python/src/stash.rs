//! A store's stash, on the raw addresses of tensors that Python's side keeps.

use std::sync::Arc;

use device_backend::DevicePtr;
use pyo3::prelude::*;

use crate::{
    error::Result,
    process::Local,
    store::{Shared, Store},
    warnings,
};

/// Takes copies of device memory in a forward pass, and gives them back in the backward one.
#[pyclass(frozen, module = "memlane._native")]
pub(crate) struct Stash(Local<(tiered_storage::Stash, Arc<Shared>)>);

#[pyclass(frozen, module = "memlane._native")]
pub(crate) struct Stashed(Local<tiered_storage::Stashed>);

#[pymethods]
impl Stash {
    #[new]
    fn new(store: &Store) -> Result<Self> {
        let shared = store.0.get()?;
        Ok(Self(Local::new((shared.store.stash(), shared.clone()))))
    }

    /// Copies a range, behind the work on the stream with that handle, through `window` bytes of the
    /// device budget.
    fn push(
        &self,
        py: Python<'_>,
        address: u64,
        len: usize,
        window: u64,
        stream: Option<usize>,
    ) -> Result<Stashed> {
        let (stash, shared) = self.0.get()?;
        stash.set_window(window);
        // SAFETY: Python's side keeps the tensor until the stream has passed.
        let push = |on: &_| unsafe { stash.push_raw(DevicePtr::new(address), len, on) };
        let stashed = Stashed(Local::new(shared.on_stream(py, stream, push)?));
        Ok(warnings::deliver(py).map(|()| stashed)?)
    }

    /// Copies those bytes to `address`, in the same way.
    fn read(
        &self,
        py: Python<'_>,
        stashed: &Stashed,
        address: u64,
        window: u64,
        stream: Option<usize>,
    ) -> Result<()> {
        let ((stash, shared), stashed) = (self.0.get()?, stashed.0.get()?);
        stash.set_window(window);
        // SAFETY: Python's side has made a tensor of that length there, and keeps it likewise.
        shared.on_stream(py, stream, |on| unsafe { stashed.read_raw(DevicePtr::new(address), on) })
    }
}
