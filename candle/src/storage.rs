//! Reaches into a tensor's storage. candle hands that out mutably only to an in-place operation.

use std::cell::Cell;

use candle_core::{CpuStorage, Device, InplaceOp1, Layout, Result, Tensor, bail};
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

/// The address of the tensor's storage, which must be exactly as long as the tensor.
pub(crate) fn address_of(tensor: &Tensor) -> Result<DevicePtr> {
    /// The address and the length.
    struct Find(Cell<(u64, usize)>);

    impl InplaceOp1 for Find {
        fn name(&self) -> &'static str {
            "memlane-address"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
            with_elements!(CpuStorage, storage, it => {
                self.0.set((it.as_mut_ptr().expose_provenance() as u64, size_of_val(&it[..])));
            });
            Ok(())
        }

        #[cfg(feature = "cuda")]
        fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
            let stream = storage.device.cuda_stream();
            with_elements!(CudaStorageSlice, &mut storage.slice, it => {
                let len = it.num_bytes();
                self.0.set((it.device_ptr_mut(&stream).0, len));
            });
            Ok(())
        }
    }

    let find = Find(Cell::default());
    // candle refuses an in-place operation on a shape such as [3, 0], whose strides repeat elements.
    tensor.flatten_all()?.inplace_op1(&find)?;
    let (address, len) = find.0.get();
    if len != tensor.elem_count() * tensor.dtype().size_in_bytes() {
        bail!("an operation has replaced the storage of a lent tensor");
    }
    Ok(DevicePtr::new(address))
}

/// A tensor on memory that isn't candle's.
///
/// # Safety
///
/// The memory must hold such a tensor, aligned, until the device's stream has passed a call of [`Empty::take_back`] for it.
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

/// An empty storage of F4, which takes the place of a lent tensor's.
///
/// candle has no arithmetic on that type, so a later use of the tensor fails. An empty storage of the tensor's own
/// type would be read out of bounds.
pub(crate) struct Empty {
    #[cfg(feature = "cuda")]
    slice: Cell<Option<CudaStorageSlice>>,
}

impl Empty {
    /// It is made before the loan, since cudarc panics here if the device has failed.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub(crate) fn on(device: &Device) -> Self {
        Self {
            #[cfg(feature = "cuda")]
            slice: Cell::new(device.as_cuda_device().ok().map(|gpu| {
                // SAFETY: it has no bytes, and the driver ignores a free of the null address.
                CudaStorageSlice::F4(unsafe { gpu.cuda_stream().upgrade_device_ptr(0, 0) })
            })),
        }
    }

    /// Takes the memory away from a tensor and from all of its clones and views, and frees it unless it is a GPU's.
    pub(crate) fn take_back(&self, tensor: &Tensor) -> Result<()> {
        tensor.flatten_all()?.inplace_op1(self)
    }
}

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
        if let Some(empty) = self.slice.take() {
            let lent = std::mem::replace(&mut storage.slice, empty);
            with_elements!(CudaStorageSlice, lent, it => _ = it.leak());
        }
        Ok(())
    }
}
