//! Fingerprints of device memory, which tell whether its bytes have changed.
//!
//! The pinned memory that a GPU needs for them is kept, with its [`Device`], for
//! the life of the process. The host backend needs none, and so takes no lock that a forked child
//! could inherit.

mod by_copies;
mod by_kernel;
mod sum;

use std::{
    slice,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use crate::{
    Device, DeviceBuffer, DevicePtr, Failed, Pending, Result, Stream,
    contract::ability::FINGERPRINT,
};
pub use sum::fingerprint;

/// Returns the sum of a range's terms. It is called, or dropped, only once the queued work has ended.
type Outcome = Box<dyn FnOnce() -> Result<u64> + Send>;

impl Device {
    /// Succeeds if [`Stream::fingerprint`] runs on the device, and otherwise returns the reason that it
    /// copies the bytes to the host. Like a first fingerprint, this may test the kernel on a known
    /// pattern.
    pub fn check_fingerprint_kernel(&self) -> Result<()> {
        if self.is_host() {
            return Ok(());
        }
        by_kernel::Slots::if_trusted(self, self.kernels_for(FINGERPRINT)?)?.map(drop)
    }
}

impl Stream {
    /// Computes the [`fingerprint`] of device memory, in stream order: after the work queued so far,
    /// and before any later work. The buffer is returned on success and on failure.
    ///
    /// A kernel computes it where the device has one. Elsewhere the bytes pass through the host,
    /// which is no faster than a download. A GPU's first call pins a little memory, and waits
    /// while the kernel is tried on a known pattern.
    pub fn fingerprint<D>(&self, of: D) -> Pending<(D, u64), Failed<D>>
    where
        D: DeviceBuffer + Send + 'static,
    {
        let ordered = self.check_device(of.device(), "memory").and_then(|()| of.order_on(self));
        if let Err(error) = ordered {
            return Pending::ready(Err(Failed::new(error, of)));
        }
        let (pending, completer) = Pending::channel();
        let (src, len) = (of.ptr(), of.len());
        let report = move |result| {
            completer.complete(match result {
                Ok(fingerprint) => Ok((of, fingerprint)),
                Err(error) => Err(Failed::new(error, of)),
            });
        };
        // SAFETY: the buffer's trait vouches for the range, and `report` owns the buffer.
        unsafe { self.fingerprint_then(src, len, report) };
        pending
    }

    /// As [`fingerprint`](Self::fingerprint), for a raw range of any alignment and length. The
    /// handle resolves, even with an error, only when the range is no longer read.
    ///
    /// # Safety
    ///
    /// As for the source of [`copy_raw`](Self::copy_raw).
    pub unsafe fn fingerprint_raw(&self, src: DevicePtr, len: usize) -> Pending<u64> {
        let (pending, completer) = Pending::channel();
        // SAFETY: the caller's promise.
        unsafe { self.fingerprint_then(src, len, |result| completer.complete(result)) };
        pending
    }

    /// # Safety
    ///
    /// As for [`fingerprint_raw`](Self::fingerprint_raw).
    unsafe fn fingerprint_then(
        &self,
        src: DevicePtr,
        len: usize,
        report: impl FnOnce(Result<u64>) + Send + 'static,
    ) {
        // SAFETY: the caller's promise.
        let queued = unsafe { self.queue_sum(src, len) };
        self.after(move |ended| {
            let sum = queued.and_then(|outcome| ended.and_then(|()| outcome()));
            report(sum.map(|sum| sum::finish(sum, len)));
        });
    }

    /// # Safety
    ///
    /// As for [`fingerprint_raw`](Self::fingerprint_raw).
    unsafe fn queue_sum(&self, src: DevicePtr, len: usize) -> Result<Outcome> {
        let device = self.device();
        if len == 0 {
            return Ok(Box::new(|| Ok(0)));
        }
        if device.is_host() {
            let total = Arc::new(AtomicU64::new(0));
            let outcome = total.clone();
            self.call(move || {
                // SAFETY: the CPU can read this device's memory, and the caller vouches for it.
                let bytes = unsafe { slice::from_raw_parts(src.as_ptr(), len) };
                total.store(sum::sum(bytes, 0), SeqCst);
            })?;
            return Ok(Box::new(move || Ok(outcome.load(SeqCst))));
        }
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(kernels) = device.backend().kernels()
                && let Ok(slots) = by_kernel::Slots::if_trusted(device, kernels)?
            {
                return slots.queue(self, kernels, src, len);
            }
            by_copies::queue(self, src, len)
        }
    }
}
