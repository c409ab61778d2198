//! Conversions from the types of cudarc 0.19.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtrMut, DeviceRepr};

use super::driver::Driver;
use crate::{Device, DeviceMemory, DevicePtr, Error, Failed, RawStream, Result, Stream};

// SAFETY: a transparent `u64`, which is how a kernel takes a pointer.
unsafe impl DeviceRepr for DevicePtr {}

impl Device {
    /// The device of a cudarc context, which must be the primary one, as it is by default.
    pub fn from_cudarc_0_19(context: &CudaContext) -> Result<Self> {
        if !context.is_primary() {
            return Err(Error::Invalid(
                "the cudarc context isn't the primary one; make it with `CudaContext::new`".into(),
            ));
        }
        Self::cuda(context.ordinal())
    }
}

impl Stream {
    /// Adopts a cudarc stream, so that our copies and its kernels run in one order.
    ///
    /// # Safety
    ///
    /// The stream must not be capturing a graph during any call of ours that uses it.
    pub unsafe fn from_cudarc_0_19(stream: &Arc<CudaStream>) -> Result<Self> {
        let raw = RawStream(stream.cu_stream().expose_provenance());
        // SAFETY: the clone keeps the stream alive, and the caller vouches for the rest.
        unsafe { Device::from_cudarc_0_19(stream.context())?.adopt_stream(raw, stream.clone()) }
    }
}

impl DeviceMemory {
    /// Takes over a cudarc allocation, after waiting for the work that is queued on it.
    ///
    /// # Safety
    ///
    /// If the slice's context has event tracking turned off, no work on streams other than the
    /// slice's own may still be using it.
    pub unsafe fn from_cudarc_0_19<T: 'static>(
        mut slice: CudaSlice<T>,
    ) -> Result<Self, Failed<CudaSlice<T>>> {
        let stream = slice.stream().clone();
        let addr = slice.device_ptr_mut(&stream).0;
        let idle = Device::from_cudarc_0_19(stream.context()).and_then(|device| {
            let code = stream.synchronize().map_or_else(|error| error.0 as i32, |()| 0);
            Driver::get()?.check("cuStreamSynchronize", code).map(|()| device)
        });
        match idle {
            // SAFETY: the slice owns the range, is idle, and is out of anyone else's reach.
            Ok(device) => Ok(unsafe {
                Self::from_raw(&device, DevicePtr::new(addr), slice.num_bytes(), slice)
            }),
            Err(error) => Err(Failed::new(error, slice)),
        }
    }
}
