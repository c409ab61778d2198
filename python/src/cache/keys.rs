//! A cache's keys, which are bytes or texts.

use pyo3::{
    prelude::*,
    types::{PyBytes, PyString},
};

use crate::error::invalid;

/// A text stands for its bytes in UTF-8.
pub(super) struct Key(Vec<u8>);

impl AsRef<[u8]> for Key {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl FromPyObject<'_, '_> for Key {
    type Error = PyErr;

    fn extract(key: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(bytes) = key.cast::<PyBytes>() {
            return Ok(Self(bytes.as_bytes().to_vec()));
        }
        if let Ok(text) = key.cast::<PyString>() {
            return Ok(Self(text.to_cow()?.as_bytes().to_vec()));
        }
        let kind = key.get_type().name()?;
        Err(invalid(format!("a key must be bytes or a str, and this is of type {kind}")).into())
    }
}

pub(super) struct Keys(pub(super) Vec<Key>);

impl FromPyObject<'_, '_> for Keys {
    type Error = PyErr;

    fn extract(keys: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        // A text would pass for a list of its letters.
        if keys.is_instance_of::<PyString>() || keys.is_instance_of::<PyBytes>() {
            return Err(invalid("this call takes a list of keys, and was given one key").into());
        }
        keys.try_iter()?.map(|key| key?.extract()).collect::<PyResult<_>>().map(Self)
    }
}
