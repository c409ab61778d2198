//! Lends a lease's bytes to candle as a tensor, for the length of a closure.

use candle_core::{DType, Result, Shape, Tensor, bail};
use tiered_storage::{DeviceBuffer, ReadLease, WriteLease, device_backend::Address};

use crate::{
    Bridge,
    error::During,
    storage::{self, Empty},
};

/// A tensor that loses its memory when this is dropped, also by a panic.
pub(crate) struct Loan<'a> {
    pub(crate) tensor: Tensor,
    bridge: &'a Bridge,
    lease: &'a dyn DeviceBuffer,
    empty: Empty,
}

impl<'a> Loan<'a> {
    /// On a GPU the tensor lies in the lease's memory. On the CPU it is a copy, since candle's storage is a `Vec`.
    ///
    /// The lease must end behind the work on the bridge's stream, as one that was taken on that stream does.
    pub(crate) fn new(
        bridge: &'a Bridge,
        lease: &'a dyn DeviceBuffer,
        dtype: DType,
        shape: &Shape,
    ) -> Result<Self> {
        let (stream, size) = (bridge.ordering()?, dtype.size_in_bytes());
        let len = shape.dims().iter().try_fold(size, |len, &it| len.checked_mul(it));
        if size == 0 || len != Some(lease.len()) {
            bail!(
                "a lease of {} bytes doesn't hold a tensor of {dtype:?} and shape {shape:?}",
                lease.len()
            );
        }
        if lease.device() != bridge.device() {
            bail!("the lease's store isn't on the bridge's `device()`");
        }
        lease.order_on(stream).during("ordering a lease")?;
        let empty = Empty::on(bridge.candle());
        #[cfg(feature = "cuda")]
        if let candle_core::Device::Cuda(gpu) = bridge.candle() {
            if !lease.ptr().addr().is_multiple_of(size as u64) {
                bail!("the lease's memory isn't aligned for {dtype:?}");
            }
            // SAFETY: the lease is borrowed until `drop` has taken the memory back.
            let tensor = unsafe { storage::alias(gpu, lease.ptr(), dtype, shape) }?;
            return Ok(Self { tensor, bridge, lease, empty });
        }
        let (tensor, memory) = bridge.blank(dtype, shape)?;
        // SAFETY: both are as long, and live until the stream has ended below.
        unsafe {
            stream.copy_raw(
                Address::Device(memory.ptr()),
                Address::Device(lease.ptr()),
                lease.len(),
            )
        }
        .and_then(|()| stream.synchronize())
        .during("copying a lease")?;
        Ok(Self { tensor, bridge, lease, empty })
    }

    /// Runs `work`, and says whether it wrote to the tensor.
    fn watching<T>(&self, work: impl FnOnce(&Tensor) -> Result<T>) -> Result<(Result<T>, bool)> {
        let sample = || {
            let address = storage::address_of(&self.tensor)?;
            // SAFETY: the tensor has that much memory, and keeps it until the wait has ended.
            unsafe { self.bridge.ordering()?.fingerprint_raw(address, self.lease.len()) }
                .wait()
                .during("checking a lease")
        };
        let (before, result) = (sample()?, work(&self.tensor));
        Ok((result, sample()? != before))
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        // It fails only if the tensor has no memory left.
        let _ = self.empty.take_back(&self.tensor);
    }
}

/// Waits for the whole device when it is dropped. The caller's work on a lent tensor may be on any stream, and the lease
/// ends behind only its own.
struct Draining<'a>(&'a Bridge);

impl Drop for Draining<'_> {
    fn drop(&mut self) {
        let _ = self.0.ordering().map(|it| it.synchronize());
        #[cfg(feature = "cuda")]
        if let (Ok(gpu), Ok(_)) = (self.0.candle().as_cuda_device(), self.0.ordering()) {
            let _ = gpu.cuda_stream().context().synchronize();
        }
    }
}

/// # Leases as tensors
///
/// On a GPU the tensor lies in the lease's own memory, with no copy. On the CPU it is a copy. Either way it lives only
/// as long as the closure runs. A clone or a view that gets out has no memory any more, so reading or writing
/// it fails, usually with an error about its type. Return a result, or a `copy()`.
///
/// Both calls wait for the device before they return. A custom operation must not replace the tensor's storage.
impl Bridge {
    /// Calls `work` with the lease's bytes as a contiguous tensor, which it may only read.
    ///
    /// # Errors
    ///
    /// If the type and shape don't fill the lease exactly, if its upload failed, or if `work` wrote to the tensor. On a
    /// GPU such a write has reached the buffer's copy there, until that is evicted.
    pub fn with_tensor<T>(
        &self,
        lease: &ReadLease,
        dtype: DType,
        shape: impl Into<Shape>,
        work: impl FnOnce(&Tensor) -> Result<T>,
    ) -> Result<T> {
        lease.arrived().wait().during("uploading a leased buffer")?;
        let _draining = Draining(self);
        match Loan::new(self, lease, dtype, &shape.into())?.watching(work)? {
            (result, false) => result,
            (_, true) => bail!("the tensor of a read lease was written to; use `with_tensor_mut`"),
        }
    }

    /// Calls `work` with the lease's bytes as a contiguous tensor. What it writes in place, as with `slice_set`, goes
    /// to the buffer, even if it then fails.
    ///
    /// # Errors
    ///
    /// If the type and shape don't fill the lease exactly.
    pub fn with_tensor_mut<T>(
        &self,
        lease: &mut WriteLease,
        dtype: DType,
        shape: impl Into<Shape>,
        work: impl FnOnce(&Tensor) -> Result<T>,
    ) -> Result<T> {
        let _draining = Draining(self);
        let loan = Loan::new(self, lease, dtype, &shape.into())?;
        // `work` may use the tensor on another stream.
        self.ordering()?.synchronize().during("uploading a leased buffer")?;
        let (result, stream) = (work(&loan.tensor), self.ordering()?);
        if self.candle().is_cpu() {
            let from = Address::Device(storage::address_of(&loan.tensor)?);
            // SAFETY: both are as long, and live until the stream has ended below.
            unsafe { stream.copy_raw(Address::Device(lease.ptr()), from, lease.len()) }
                .during("writing to a lease")?;
        }
        stream.synchronize().during("writing to a lease")?;
        result
    }
}
