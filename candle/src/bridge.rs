//! One device, as both libraries see it.

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use tiered_storage::{DeviceMemory, Stream};

use crate::{error::During, storage};

/// A candle device and a memlane device that share one stream, so their work runs in one order.
///
/// Make your tensors on [`candle`](Self::candle). A GPU that was opened with `Device::new_cuda` can't take its place,
/// since that uses another stream on each thread. Clones are cheap.
#[derive(Debug, Clone)]
pub struct Bridge {
    candle: Device,
    stream: Stream,
}

impl Bridge {
    /// The CPU, with memlane's host backend.
    pub fn cpu() -> Result<Self> {
        let stream = tiered_storage::Device::host().stream().during("making a stream")?;
        Ok(Self { candle: Device::Cpu, stream })
    }

    /// The NVIDIA GPU of that number.
    #[cfg(feature = "cuda")]
    pub fn cuda(ordinal: usize) -> Result<Self> {
        let candle = Device::new_cuda_with_stream(ordinal)?;
        let theirs = candle.as_cuda_device()?.cuda_stream();
        // SAFETY: this crate asks `ordering` for the stream, which refuses one that is capturing.
        let stream =
            unsafe { Stream::from_cudarc_0_19(&theirs) }.during("adopting candle's stream")?;
        Ok(Self { candle, stream })
    }

    /// The first GPU if the feature `cuda` is on and there is one, and otherwise the CPU. It follows
    /// `MEMLANE_BACKEND`.
    pub fn auto() -> Result<Self> {
        #[cfg(feature = "cuda")]
        if !tiered_storage::Device::auto().during("choosing a device")?.is_host() {
            return Self::cuda(0);
        }
        Self::cpu()
    }

    /// The device for your tensors.
    pub fn candle(&self) -> &Device {
        &self.candle
    }

    /// The device for your stores.
    pub fn device(&self) -> &tiered_storage::Device {
        self.stream.device()
    }

    /// The stream for your leases. On a GPU, candle's kernels run on it too. Don't use it while candle captures a graph.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub(crate) fn ordering(&self) -> Result<&Stream> {
        if self.stream.is_capturing() {
            bail!("memlane's layers wait on the host, so they can't be captured in a graph");
        }
        Ok(&self.stream)
    }

    /// A new tensor, and its memory for the caller to fill before the tensor is used.
    pub(crate) fn blank(&self, dtype: DType, shape: &Shape) -> Result<(Tensor, DeviceMemory)> {
        let tensor = Tensor::zeros(shape, dtype, &self.candle)?;
        // SAFETY: it is new, and the caller uses it only once it has been filled.
        unsafe { self.memory_of(&tensor) }.map(|memory| (tensor, memory))
    }

    /// # Safety
    ///
    /// The tensor must be contiguous, be all of its storage, and not be used by candle while the result is.
    pub(crate) unsafe fn memory_of(&self, tensor: &Tensor) -> Result<DeviceMemory> {
        if !tensor.device().same_device(&self.candle) {
            bail!("a tensor is on {:?}, which isn't the bridge's `candle()`", tensor.device());
        }
        let len = tensor.elem_count() * tensor.dtype().size_in_bytes();
        let address = storage::address_of(tensor)?;
        // SAFETY: the clone keeps the storage. candle's earlier work on it is on our stream, or has ended.
        Ok(unsafe { DeviceMemory::from_raw(self.device(), address, len, tensor.clone()) })
    }
}
