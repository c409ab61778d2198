//! Buffers that are derived from files, and reads into ordinary memory.

use std::slice;

use device_backend::{Address, DType};
use pyo3::prelude::*;
use tiered_storage::Tensor;

use crate::{
    buffer::Buffer,
    dlpack::{Import, Layout},
    error::{Result, invalid},
    store::Store,
    wait, warnings,
};

/// The buffer as the crate's tensor. A pair of values that share a byte counts as that byte.
fn tensor_of(buffer: &Buffer, py: Python<'_>) -> Result<Tensor> {
    let Layout { element, shape, strides, block_type } = &buffer.layout;
    let dtype = if element.lanes > 1 { DType::U8 } else { element.dtype };
    Ok(buffer.settled(py)?.0.as_tensor_with(dtype, shape, strides.as_deref(), *block_type)?)
}

/// The buffer of a tensor that was made from `like`.
fn wrap(like: &Buffer, tensor: &Tensor) -> Result<Buffer> {
    let strides = (!tensor.is_contiguous()).then(|| tensor.strides());
    let layout = Layout { shape: tensor.shape().into(), strides, ..like.layout };
    Ok(Buffer::new(tensor.buffer().clone(), like.inner.get()?.1.clone(), layout))
}

/// A negative dimension counts from the last.
fn dimension(buffer: &Buffer, dim: isize) -> Result<usize> {
    let shape = &buffer.layout.shape;
    let found = usize::try_from(dim).ok().or(shape.len().checked_add_signed(dim));
    found.ok_or_else(|| invalid(format!("a tensor of shape {shape:?} has no dimension {dim}")))
}

fn index(name: &str, value: isize) -> Result<usize> {
    value.try_into().map_err(|_| invalid(format!("`{name}` is {value}; it can't be negative")))
}

pub(crate) fn slice(
    buffer: &Buffer,
    py: Python<'_>,
    dim: isize,
    (start, stop): (isize, isize),
) -> Result<Buffer> {
    let range = index("start", start)?..index("stop", stop)?;
    wrap(buffer, &tensor_of(buffer, py)?.slice(dimension(buffer, dim)?, range)?)
}

pub(crate) fn concat(store: &Store, buffers: &Bound<'_, PyAny>, dim: isize) -> Result<Buffer> {
    let py = buffers.py();
    let cast = |it: PyResult<_>| Ok(Bound::cast_into::<Buffer>(it?).map_err(PyErr::from)?);
    let buffers = buffers.try_iter()?.map(cast).collect::<Result<Vec<_>>>()?;
    let first = buffers.first().ok_or_else(|| invalid("there are no buffers to join"))?.get();
    let tensor =
        |buffer: &Bound<'_, Buffer>| match [first, buffer.get()].map(|it| it.layout.element.name) {
            [ours, theirs] if ours == theirs => tensor_of(buffer.get(), py),
            [ours, theirs] => Err(invalid(format!("can't join {ours} and {theirs}"))),
        };
    let tensors = buffers.iter().map(tensor).collect::<Result<Vec<_>>>()?;
    wrap(first, &store.0.get()?.store.concat_along(dimension(first, dim)?, tensors)?)
}

pub(crate) fn read_into(buffer: &Buffer, out: &Bound<'_, PyAny>, offset: isize) -> Result<()> {
    let offset = index("offset", offset)?;
    fill(buffer, out, move |buffer, out| buffer.read_into(offset, out))
}

pub(crate) fn read_rows_into(
    buffer: &Buffer,
    out: &Bound<'_, PyAny>,
    starts: Vec<usize>,
) -> Result<()> {
    fill(buffer, out, move |buffer, out| buffer.read_rows_into(&starts, out))
}

fn fill(
    buffer: &Buffer,
    out: &Bound<'_, PyAny>,
    read: impl FnOnce(&tiered_storage::Buffer, &mut [u8]) -> tiered_storage::Result<()> + Send,
) -> Result<()> {
    let py = out.py();
    let (inner, shared) = buffer.settled(py)?;
    buffer.watch.before_read(py)?;
    let out = Import::to_fill(out, &shared.place, &shared.stream)?;
    let (Address::Host(ptr), len) = (out.address, out.layout.bytes()?) else {
        return Err(invalid("the tensor to fill is on a GPU; it must be on the CPU"));
    };
    if inner.state().is_leased() {
        // A read of nothing waits for the lease, and can be left behind at Ctrl-C.
        let inner = inner.clone();
        wait::run(py, move || Ok(inner.read_into(0, &mut [])?))?;
    }
    // SAFETY: the tensor has that many writable bytes in a row, and `out` keeps it.
    let bytes = if len == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(ptr, len) } };
    // This read is never left behind, or it would write to a tensor that the caller has back.
    py.detach(|| read(inner, bytes))?;
    Ok(warnings::deliver(py)?)
}
