//! An open checkpoint as a `memlane.Checkpoint`.

use std::collections::{HashMap, hash_map::Entry};

use pyo3::{
    IntoPyObjectExt,
    prelude::*,
    types::{PyBytes, PyDict, PyList},
};
use tiered_storage::{Checkpoint, MetadataValue, Tensor};

use crate::{dlpack::Layout, dtype::FP4_PAIR, error::Result, store::Store};

pub(crate) fn to_python<'py>(
    py: Python<'py>,
    store: &Store,
    checkpoint: &Checkpoint,
) -> Result<Bound<'py, PyAny>> {
    let (buffers, metadata, mut made) = (PyDict::new(py), PyDict::new(py), HashMap::new());
    for tensor in checkpoint.tensors() {
        let buffer = match made.entry(tensor.buffer().id()) {
            Entry::Occupied(tied) => tied.into_mut(),
            Entry::Vacant(place) => {
                place.insert(Bound::new(py, store.wrap(tensor.buffer().clone(), layout(tensor)?)?)?)
            }
        };
        buffers.set_item(tensor.name(), &*buffer)?;
    }
    for (key, it) in checkpoint.typed_metadata() {
        metadata.set_item(key, value(py, it)?)?;
    }
    let class = py.import("memlane._checkpoint")?.getattr("Checkpoint")?;
    Ok(class.call1((buffers, metadata, checkpoint.state_dict_prefix()))?)
}

fn layout(tensor: &Tensor) -> Result<Layout> {
    let mut layout = Layout::of_values(tensor.dtype(), tensor.shape())?;
    layout.strides = (!tensor.is_contiguous()).then(|| tensor.strides());
    match tensor.block_type() {
        Some(block) if block.name() == FP4_PAIR.name => layout.element = FP4_PAIR,
        block => layout.block_type = block,
    }
    Ok(layout)
}

fn value<'py>(py: Python<'py>, it: &MetadataValue) -> PyResult<Bound<'py, PyAny>> {
    match it {
        MetadataValue::Bool(truth) => truth.into_bound_py_any(py),
        MetadataValue::String(text) => text.into_bound_py_any(py),
        MetadataValue::Bytes(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
        MetadataValue::U64(number) => number.into_bound_py_any(py),
        MetadataValue::Array(items) => {
            let items = items.iter().map(|item| value(py, item)).collect::<PyResult<Vec<_>>>()?;
            Ok(PyList::new(py, items)?.into_any())
        }
        number => match number.as_float() {
            Some(float) => float.into_bound_py_any(py),
            None => number.as_integer::<i64>().into_bound_py_any(py),
        },
    }
}
