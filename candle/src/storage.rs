//! Reaches into a tensor's storage. candle hands that out mutably only to an in-place operation.

use std::cell::Cell;

use candle_core::{CpuStorage, InplaceOp1, Layout, Result, Tensor, bail};
#[cfg(feature = "cuda")]
use candle_core::{
    CudaDevice, CudaStorage, DType, Shape, Storage,
    cuda::{CudaStorageSlice, cudarc::driver::DevicePtrMut},
    op::BackpropOp,
};
use tiered_storage::DevicePtr;

/// Evaluates `$body` for the vector or slice of any type that has whole bytes.
macro_rules! with_elements {
    ($kind:ident, $storage:expr, $it:ident => $body:expr) => {
        with_elements!($kind, $storage, $it => $body; U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3)
    };
    ($kind:ident, $storage:expr, $it:ident => $body:expr; $($dtype:ident)*) => {
        match $storage {
            $($kind::$dtype($it) => $body,)*
            _ => bail!("the tensor's type has no whole bytes, or its lease has ended"),
        }
    };
}

/// The address of the first byte of the tensor's storage.
pub(crate) fn address_of(tensor: &Tensor) -> Result<DevicePtr> {
    struct Find(Cell<u64>);

    impl InplaceOp1 for Find {
        fn name(&self) -> &'static str {
            "memlane-address"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
            let address =
                with_elements!(CpuStorage, storage, it => it.as_mut_ptr().expose_provenance());
            self.0.set(address as u64);
            Ok(())
        }

        #[cfg(feature = "cuda")]
        fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
            let stream = storage.device.cuda_stream();
            self.0.set(with_elements!(CudaStorageSlice, &mut storage.slice, it => it.device_ptr_mut(&stream).0));
            Ok(())
        }
    }

    let find = Find(Cell::new(0));
    tensor.inplace_op1(&find).map(|()| DevicePtr::new(find.0.get()))
}

/// A tensor on memory that isn't candle's.
///
/// # Safety
///
/// The memory must hold such a tensor, aligned, until the device's stream has passed a call of [`take_back`] for it.
/// That call must come before the tensor is dropped.
#[cfg(feature = "cuda")]
pub(crate) unsafe fn alias(
    device: &CudaDevice,
    address: DevicePtr,
    dtype: DType,
    shape: &Shape,
) -> Result<Tensor> {
    let stream = device.cuda_stream();
    macro_rules! slice {
        ($($dtype:ident)*) => {
            match dtype {
                // SAFETY: the caller's promise.
                $(DType::$dtype => CudaStorageSlice::$dtype(unsafe {
                    stream.upgrade_device_ptr(address.addr(), shape.elem_count())
                }),)*
                _ => bail!("a tensor of {dtype:?} has no whole bytes"),
            }
        };
    }
    let slice = slice!(U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3);
    let storage = Storage::Cuda(CudaStorage { slice, device: device.clone() });
    Ok(Tensor::from_storage(storage, shape, BackpropOp::none(), false))
}

/// Takes the memory away from a tensor and from all of its clones and views, and frees it unless it is a GPU's.
///
/// They get an empty storage of F4. candle has no operation on that type, so any later use is an error, where an empty
/// storage of their own type would be read out of bounds.
pub(crate) fn take_back(tensor: &Tensor) -> Result<()> {
    struct Empty;

    impl InplaceOp1 for Empty {
        fn name(&self) -> &'static str {
            "memlane-take-back"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
            *storage = CpuStorage::F4(Vec::new());
            Ok(())
        }

        #[cfg(feature = "cuda")]
        fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
            // SAFETY: it has no bytes, and the driver ignores a free of the null address.
            let empty = unsafe { storage.device.cuda_stream().upgrade_device_ptr(0, 0) };
            let lent = std::mem::replace(&mut storage.slice, CudaStorageSlice::F4(empty));
            // This also makes the stream wait for the reads that other streams have queued.
            with_elements!(CudaStorageSlice, lent, it => _ = it.leak());
            Ok(())
        }
    }

    tensor.inplace_op1(&Empty)
}
