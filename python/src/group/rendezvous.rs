//! A key-value store of Python's, such as PyTorch's, as the place where hosts meet.

use std::{
    io,
    sync::{Arc, PoisonError, RwLock},
};

use local_coll::{Rendezvous, async_trait};
use pyo3::{prelude::*, types::PyBytes};

/// Stands for a key that was removed. `get` waits for its key, so one that went after `check` would
/// block it.
const REMOVED: &[u8] = b"-";

/// An object with `set(key, value)`, `check(keys)` and `get(key)`.
#[derive(Clone)]
pub(crate) struct PythonStore(Arc<RwLock<Option<Py<PyAny>>>>);

impl PythonStore {
    pub(crate) fn new(store: Py<PyAny>) -> Self {
        Self(Arc::new(RwLock::new(Some(store))))
    }

    /// Waits for the calls under way and refuses later ones, so that none of our threads is inside
    /// the interpreter when that ends.
    pub(crate) fn close(&self, py: Python<'_>) {
        drop(py.detach(|| self.0.write().unwrap_or_else(PoisonError::into_inner).take()));
    }

    fn ask<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> io::Result<T> {
        let store = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let answer = store.as_ref().and_then(|store| {
            Python::try_attach(|py| call(store.bind(py)).map_err(|error| error.to_string()))
        });
        answer.unwrap_or_else(|| Err("the store has been closed".into())).map_err(io::Error::other)
    }
}

#[async_trait]
impl Rendezvous for PythonStore {
    async fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.ask(|store| {
            store.call_method1("set", (key, PyBytes::new(store.py(), value))).map(drop)
        })
    }

    async fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.ask(|store| {
            if !store.call_method1("check", (vec![key],))?.is_truthy()? {
                return Ok(None);
            }
            let value: Vec<u8> = store.call_method1("get", (key,))?.extract()?;
            Ok(Some(value).filter(|value| value != REMOVED))
        })
    }

    async fn remove(&self, key: &str) -> io::Result<()> {
        self.set(key, REMOVED).await
    }
}
