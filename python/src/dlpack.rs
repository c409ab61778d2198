//! Tensors in and out through DLPack, in its first form and its versioned one.

use std::{
    ffi::{CStr, c_void},
    ptr::{self, NonNull},
    slice,
};

use device_backend::{Address, DType, DevicePtr, Stream};
use pyo3::{
    exceptions::{PyBufferError, PyTypeError},
    ffi,
    prelude::*,
    types::{PyCapsule, PyDict},
};
use tiered_storage::BlockType;

use crate::{
    device::Place,
    dtype::{self, Element},
    error::{Result, invalid},
};

/// A `DLDevice`: its type, and its ordinal.
pub(crate) type Location = (i32, i32);

pub(crate) const CPU: Location = (1, 0);
/// The CPU's memory, and that pinned by CUDA and by ROCm.
const HOST_TYPES: [i32; 3] = [1, 3, 11];
const GPU_TYPES: [(i32, &str); 2] = [(2, "cuda"), (10, "rocm")];
const READ_ONLY: u64 = 1;

pub(crate) fn location(place: &Place) -> Location {
    let found = GPU_TYPES.iter().find(|it| it.1 == place.device.backend_name());
    found.map_or(CPU, |it| (it.0, i32::try_from(place.ordinal).unwrap_or(-1)))
}

/// A tensor's type and shape, and where its elements lie.
#[derive(Clone)]
pub(crate) struct Layout {
    pub(crate) element: Element,
    pub(crate) shape: Vec<usize>,
    /// The strides in elements, or `None` if the tensor is contiguous. The checkpoint reader has
    /// checked their span.
    pub(crate) strides: Option<Vec<usize>>,
    pub(crate) block_type: Option<BlockType>,
}

impl Layout {
    /// A contiguous layout.
    pub(crate) fn new(element: Element, shape: Vec<usize>) -> Self {
        Self { element, shape, strides: None, block_type: None }
    }

    pub(crate) fn of_bytes(len: usize) -> Self {
        Self::new(dtype::BYTE, vec![len])
    }

    /// Takes a shape that counts values, as a checkpoint's does. PyTorch pairs FP4 values along the
    /// last dimension.
    pub(crate) fn of_values(dtype: DType, shape: &[usize]) -> Result<Self> {
        Ok(match shape {
            [outer @ .., last] if dtype == DType::F4 && last.is_multiple_of(2) => {
                Self::new(dtype::FP4_PAIR, [outer, &[last / 2]].concat())
            }
            _ => Self::new(Element::of(dtype)?, shape.into()),
        })
    }

    /// Refuses a layout that DLPack's consumers can't represent.
    pub(crate) fn check_for_export(&self) -> Result<()> {
        if self.element.has_an_address() {
            return self.bytes().map(drop);
        }
        Err(invalid(format!(
            "no tensor can hold {} of shape {:?}, whose elements don't fill whole bytes; lease \
             buffer.as_bytes() for the packed bytes",
            self.element.name, self.shape
        )))
    }

    /// The number of bytes from the start of the first element to the end of the last.
    pub(crate) fn bytes(&self) -> Result<usize> {
        if let Some(strides) = &self.strides {
            let steps =
                self.shape.iter().zip(strides).map(|(extent, stride)| (extent - 1) * stride);
            return Ok((steps.sum::<usize>() + 1) * (self.element.bits() / 8));
        }
        // Strides are signed, and must fit even if a dimension is zero.
        let mut extents = self.shape.iter().map(|&extent| extent.max(1));
        let bits =
            extents.try_fold(self.element.bits() as u128, |it, by| it.checked_mul(by as u128));
        let bytes = bits.and_then(|bits| usize::try_from(bits.div_ceil(8)).ok());
        match bytes.filter(|&bytes| isize::try_from(bytes).is_ok()) {
            Some(bytes) => Ok(if self.shape.contains(&0) { 0 } else { bytes }),
            None => Err(invalid(format!("a tensor of shape {:?} is too large", self.shape))),
        }
    }

    pub(crate) fn strides(&self) -> Vec<i64> {
        if let Some(strides) = &self.strides {
            return strides.iter().map(|it| it.cast_signed() as i64).collect();
        }
        let mut strides = vec![1; self.shape.len()];
        for at in (1..strides.len()).rev() {
            strides[at - 1] = strides[at] * self.shape[at].max(1).cast_signed() as i64;
        }
        strides
    }
}

/// A `DLTensor`.
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: usize,
}

/// A `DLManagedTensor`.
#[repr(C)]
struct Plain {
    tensor: Tensor,
    context: *mut c_void,
    delete: unsafe extern "C" fn(*mut Self),
}

/// A `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    delete: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Tensor,
}

trait Managed: Sized {
    const NAME: &CStr;

    fn new(tensor: Tensor, flags: u64) -> Self;
}

impl Managed for Plain {
    const NAME: &CStr = c"dltensor";

    fn new(tensor: Tensor, _: u64) -> Self {
        Self { tensor, context: ptr::null_mut(), delete: delete::<Self> }
    }
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";

    fn new(tensor: Tensor, flags: u64) -> Self {
        Self { version: [1, 0], context: ptr::null_mut(), delete: delete::<Self>, flags, tensor }
    }
}

/// The consumer sees only the first field.
#[repr(C)]
struct Whole<M> {
    managed: M,
    shape: Vec<i64>,
    strides: Vec<i64>,
    owner: Box<dyn Send>,
}

/// Any thread may call it, with the GIL or without.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the box that `capsule` made, and DLPack deletes it once.
    drop(unsafe { Box::from_raw(managed.cast::<Whole<M>>()) });
}

/// A consumer renames the capsule, and then deletes the tensor itself.
unsafe extern "C" fn delete_unused<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes a live capsule, which under this name holds our box.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) != 0 {
            delete(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast::<M>());
        }
    }
}

/// Memory on its way to another library.
pub(crate) struct Export<'a> {
    pub(crate) ptr: *mut u8,
    pub(crate) location: Location,
    pub(crate) layout: &'a Layout,
    pub(crate) is_writable: bool,
    /// It keeps the memory, and is dropped with the last tensor that uses it.
    pub(crate) owner: Box<dyn Send>,
}

impl Export<'_> {
    /// Only the versioned form can say that the memory is read-only.
    pub(crate) fn into_capsule(self, py: Python<'_>, is_versioned: bool) -> Result<Py<PyCapsule>> {
        if is_versioned { self.capsule::<Versioned>(py) } else { self.capsule::<Plain>(py) }
    }

    fn capsule<M: Managed>(self, py: Python<'_>) -> Result<Py<PyCapsule>> {
        let Self { ptr, location, layout, is_writable, owner } = self;
        layout.check_for_export()?;
        let shape: Vec<_> = layout.shape.iter().map(|it| it.cast_signed() as i64).collect();
        let strides = layout.strides();
        let tensor = Tensor {
            data: ptr,
            device: location.into(),
            dimensions: shape.len().try_into().map_err(|_| invalid("too many dimensions"))?,
            code: layout.element.code,
            bits: layout.element.dtype.bits().try_into().unwrap_or(0),
            lanes: layout.element.lanes,
            shape: shape.as_ptr(),
            strides: strides.as_ptr(),
            byte_offset: 0,
        };
        let managed = M::new(tensor, if is_writable { 0 } else { READ_ONLY });
        let whole = NonNull::from(Box::leak(Box::new(Whole { managed, shape, strides, owner })));
        // SAFETY: the destructor fits the name and the box. Without a capsule the box is still ours.
        unsafe {
            let destructor = Some(delete_unused::<M> as _);
            let made =
                PyCapsule::new_with_pointer_and_destructor(py, whole.cast(), M::NAME, destructor);
            Ok(made.inspect_err(|_| delete(whole.cast::<M>().as_ptr()))?.unbind())
        }
    }
}

/// Refuses the arguments of `__dlpack__` that ask for a copy of the memory at `location`.
pub(crate) fn refuse_copies(
    location: Location,
    dl_device: Option<Location>,
    copy: Option<bool>,
) -> Result<()> {
    if copy == Some(true) || dl_device.is_some_and(|wanted| wanted != location) {
        let message = "memlane exports memory without copying it; make the tensor, then copy that";
        return Err(PyBufferError::new_err(message).into());
    }
    Ok(())
}

fn check_is_tensor(tensor: &Bound<'_, PyAny>) -> Result<()> {
    if tensor.hasattr("__dlpack__")? {
        return Ok(());
    }
    let kind = tensor.get_type().name()?;
    Err(invalid(format!("a {kind} isn't a tensor: it has no __dlpack__")))
}

/// Runs an export of `tensor` while its GPU is the current one.
fn on_its_gpu<T>(tensor: &Bound<'_, PyAny>, export: impl FnOnce() -> Result<T>) -> Result<T> {
    check_is_tensor(tensor)?;
    let py = tensor.py();
    let guard = py.import("memlane._current_gpu")?.call_method1("set_for", (tensor,))?;
    guard.call_method0("__enter__")?;
    let exported = export();
    guard.call_method1("__exit__", (py.None(), py.None(), py.None()))?;
    exported
}

/// Another library's tensor.
pub(crate) struct Import {
    pub(crate) address: Address,
    pub(crate) layout: Layout,
    /// The stream that it is ready on, if it is on a GPU.
    pub(crate) stream: Option<Stream>,
    /// The capsule is never marked as consumed, so dropping it releases the tensor.
    capsule: Py<PyAny>,
    is_read_only: bool,
}

impl Import {
    /// A tensor at `place` is made ready on `stream`, and one on another GPU on a new stream there.
    pub(crate) fn of(tensor: &Bound<'_, PyAny>, place: &Place, stream: &Stream) -> Result<Self> {
        on_its_gpu(tensor, || Self::put_in_a_row(tensor, place, stream))
    }

    /// The tensor's own memory, never a copy, for writing.
    pub(crate) fn to_fill(
        tensor: &Bound<'_, PyAny>,
        place: &Place,
        stream: &Stream,
    ) -> Result<Self> {
        // DLPack has no flag for this, so PyTorch would negate the values that we write.
        if tensor.hasattr("is_neg")? && tensor.call_method0("is_neg")?.is_truthy()? {
            return Err(invalid("the tensor to fill is a negated view; fill a new tensor"));
        }
        match on_its_gpu(tensor, || Self::if_in_a_row(tensor, place, stream))? {
            Some(import) if import.is_read_only => Err(invalid("the tensor to fill is read-only")),
            import => import.ok_or_else(|| invalid("the tensor to fill isn't contiguous")),
        }
    }

    /// Returns the object that keeps the tensor's memory alive.
    pub(crate) fn into_owner(self) -> Py<PyAny> {
        self.capsule
    }

    fn put_in_a_row(tensor: &Bound<'_, PyAny>, place: &Place, stream: &Stream) -> Result<Self> {
        // PyTorch can't export a tensor that requires a gradient, or a conjugated or negated view.
        let mut tensor = tensor.clone();
        for step in ["detach", "resolve_conj", "resolve_neg", "contiguous"] {
            if tensor.hasattr(step)? {
                tensor = tensor.call_method0(step)?;
            }
        }
        match Self::if_in_a_row(&tensor, place, stream)? {
            None if tensor.hasattr("copy")? => {
                Self::if_in_a_row(&tensor.call_method0("copy")?, place, stream)?
            }
            import => import,
        }
        .ok_or_else(|| invalid("the tensor isn't contiguous"))
    }

    fn if_in_a_row(
        tensor: &Bound<'_, PyAny>,
        place: &Place,
        stream: &Stream,
    ) -> Result<Option<Self>> {
        let (py, at) =
            (tensor.py(), tensor.call_method0("__dlpack_device__")?.extract::<Location>()?);
        let (is_on_host, options) = (HOST_TYPES.contains(&at.0), PyDict::new(py));
        let stream = match GPU_TYPES.iter().find(|it| it.0 == at.0) {
            _ if is_on_host => None,
            _ if at == location(place) => Some(stream.clone()),
            Some((_, backend)) => {
                let ordinal = at.1.try_into().unwrap_or(usize::MAX);
                Some(py.detach(|| Place::gpu(backend, Some(ordinal))?.device.stream())?)
            }
            None => return Err(invalid("the tensor is on neither the CPU nor a CUDA or ROCm GPU")),
        };
        if let Some(stream) = &stream {
            options.set_item("stream", stream.raw().0)?;
        }
        let versioned = options.copy()?;
        versioned.set_item("max_version", (1, 0))?;
        let capsule = match tensor.call_method("__dlpack__", (), Some(&versioned)) {
            Err(error) if error.is_instance_of::<PyTypeError>(py) => {
                tensor.call_method("__dlpack__", (), Some(&options))
            }
            exported => exported,
        }?;

        let pointer = |name| capsule.cast::<PyCapsule>().ok()?.pointer_checked(Some(name)).ok();
        // SAFETY: a capsule of that name holds that structure, whose first version we asked for.
        let found = unsafe {
            let versioned =
                pointer(Versioned::NAME).map(|it| &it.cast::<Versioned>().as_ref().tensor);
            versioned.or_else(|| pointer(Plain::NAME).map(|it| &it.cast::<Plain>().as_ref().tensor))
        };
        // SAFETY: as above.
        let flags =
            pointer(Versioned::NAME).map(|it| unsafe { it.cast::<Versioned>().as_ref().flags });
        let is_read_only = flags.is_some_and(|it| it & READ_ONLY != 0);
        let found = found.ok_or_else(|| invalid("not a DLPack tensor"))?;
        let numbers = |ptr: *const i64| match usize::try_from(found.dimensions) {
            // SAFETY: an array that is there has a number for each dimension.
            Ok(len) if !ptr.is_null() => unsafe { slice::from_raw_parts(ptr, len) },
            _ => &[],
        };
        let shape = numbers(found.shape).iter().map(|&it| it.try_into().unwrap_or(usize::MAX));
        let element = Element::coded(found.code, found.bits, found.lanes)?;
        let layout = Layout::new(element, shape.collect());
        let is_empty = layout.bytes()? == 0;
        if found.data.is_null() && !is_empty {
            return Err(invalid("the tensor has no memory behind it"));
        }
        let mut strides = numbers(found.strides).iter().zip(layout.strides()).zip(&layout.shape);
        let is_in_a_row =
            is_empty || strides.all(|((&it, ours), &extent)| it == ours || extent == 1);

        let ptr = found.data.wrapping_add(found.byte_offset);
        let address = match is_on_host {
            true => Address::Host(ptr),
            false => Address::Device(DevicePtr::new(ptr.expose_provenance() as u64)),
        };
        Ok(is_in_a_row.then(|| Self {
            address,
            layout,
            stream,
            capsule: capsule.unbind(),
            is_read_only,
        }))
    }
}
