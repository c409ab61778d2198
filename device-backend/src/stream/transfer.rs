//! Safe copies: asynchronous ones that own their buffers, and blocking ones that borrow.

use crate::{
    Address, DeviceBuffer, DeviceBufferMut, Error, Failed, HostBuffer, HostBufferMut, Pending,
    Result, Stream,
};

/// A queued copy. It hands its buffers back when it ends, in success or failure.
pub type Transfer<T> = Pending<T, Failed<T>>;

impl Stream {
    /// Copies pinned host memory to device memory of the same length.
    pub fn upload<H, D>(&self, from: H, to: D) -> Transfer<(H, D)>
    where
        H: HostBuffer + Send + 'static,
        D: DeviceBufferMut + Send + 'static,
    {
        self.transfer((from, to), |(from, to)| Ok([host_side(from), self.device_side(to)?]))
    }

    /// Copies device memory to pinned host memory of the same length.
    pub fn download<D, H>(&self, from: D, to: H) -> Transfer<(D, H)>
    where
        D: DeviceBuffer + Send + 'static,
        H: HostBufferMut + Send + 'static,
    {
        self.transfer((from, to), |(from, to)| Ok([self.device_side(from)?, host_side(to)]))
    }

    /// Copies device memory to device memory of the same length.
    pub fn copy<S, D>(&self, from: S, to: D) -> Transfer<(S, D)>
    where
        S: DeviceBuffer + Send + 'static,
        D: DeviceBufferMut + Send + 'static,
    {
        self.transfer((from, to), |(from, to)| Ok([self.device_side(from)?, self.device_side(to)?]))
    }

    /// Copies a slice to device memory of the same length, and waits for the stream.
    ///
    /// From memory that isn't pinned this is up to ten times slower than [`upload`](Self::upload).
    pub fn write(&self, to: &mut impl DeviceBufferMut, from: &[u8]) -> Result<()> {
        let from = (Address::Host(from.as_ptr().cast_mut()), from.len());
        // SAFETY: both borrows last until the wait below has returned.
        unsafe { self.queue([from, self.device_side(to)?]) }?;
        self.synchronize()
    }

    /// Copies device memory to a slice of the same length, and waits for the stream.
    ///
    /// To memory that isn't pinned this is several times slower than [`download`](Self::download).
    pub fn read(&self, from: &impl DeviceBuffer, to: &mut [u8]) -> Result<()> {
        let to = (Address::Host(to.as_mut_ptr()), to.len());
        // SAFETY: both borrows last until the wait below has returned.
        unsafe { self.queue([self.device_side(from)?, to]) }?;
        self.synchronize()
    }

    fn transfer<T: Send + 'static>(
        &self,
        buffers: T,
        sides: impl FnOnce(&T) -> Result<[Side; 2]>,
    ) -> Transfer<T> {
        // SAFETY: the buffers' traits vouch for the ranges, and the callback below owns the
        // buffers until the copy has ended.
        if let Err(error) = sides(&buffers).and_then(|sides| unsafe { self.queue(sides) }) {
            return Pending::ready(Err(Failed::new(error, buffers)));
        }
        let (transfer, completer) = Pending::channel();
        self.after(move |outcome| {
            completer.complete(match outcome {
                Ok(()) => Ok(buffers),
                Err(error) => Err(Failed::new(error, buffers)),
            });
        });
        transfer
    }

    fn device_side(&self, buffer: &impl DeviceBuffer) -> Result<Side> {
        self.check_device(buffer.device(), "memory")?;
        buffer.order_on(self)?;
        Ok((Address::Device(buffer.ptr()), buffer.len()))
    }

    /// # Safety
    ///
    /// As for [`copy_raw`](Self::copy_raw).
    unsafe fn queue(&self, [(src, from), (dst, to)]: [Side; 2]) -> Result<()> {
        if from != to {
            return Err(Error::LengthMismatch { from, to });
        }
        // SAFETY: the caller's promise.
        unsafe { self.copy_raw(dst, src, from) }
    }
}

type Side = (Address, usize);

fn host_side(buffer: &impl HostBuffer) -> Side {
    (Address::Host(buffer.as_ptr().cast_mut()), buffer.len())
}
