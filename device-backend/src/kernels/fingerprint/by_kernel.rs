//! Fingerprints by a device's kernel, which leaves partial sums in a slot of pinned memory.

use std::{
    slice,
    sync::{Arc, Mutex},
};

use super::{Outcome, sum::sum};
use crate::{
    Device, DevicePtr, Error, PinnedMemory, Result, Stream, backend::Kernels,
    contract::ability::FINGERPRINT, sync::lock,
};

/// The partial sums in a slot. Each comes from one block of threads, and this many blocks fill any GPU.
const SUMS: usize = 1024;
const SLOT: usize = SUMS * size_of::<u64>();
/// Slots are pinned this many bytes at a time.
const PAGE: usize = 2 << 20;

/// A device's idle slots, each as a page and an offset.
pub(super) struct Slots(Mutex<Vec<(Arc<PinnedMemory>, usize)>>);

/// The slots of a device whose kernel passed, or else why it isn't used.
type Verdict = Result<Arc<Slots>>;

/// The devices that have been tried.
static TRIED: Mutex<Vec<(Device, Verdict)>> = Mutex::new(Vec::new());

impl Slots {
    /// Tests the device's kernel on a known pattern, once. The inner result is an error if there is no
    /// kernel, or if it gives a wrong result.
    pub(super) fn if_trusted(device: &Device, kernels: &dyn Kernels) -> Result<Verdict> {
        if let Some((_, slots)) = lock(&TRIED).iter().find(|(tried, _)| tried == device) {
            return Ok(slots.clone());
        }
        // `TRIED` isn't locked here, since pinning takes the driver lock. Threads that race only repeat
        // the test.
        let slots = match Self::after_trial(device, kernels) {
            Err(error @ Error::Unsupported { .. }) => {
                tracing::warn!(%error, "fingerprints will be taken through copies to the host");
                Err(error)
            }
            other => Ok(other?),
        };
        lock(&TRIED).push((device.clone(), slots.clone()));
        Ok(slots)
    }

    /// The first page holds the pattern too, so that the trial frees nothing: a free would wait
    /// for every kernel on the device.
    fn after_trial(device: &Device, kernels: &dyn Kernels) -> Result<Arc<Self>> {
        let (stream, mut page) = (device.stream()?, device.pinned(PAGE)?);
        for (at, byte) in page.iter_mut().enumerate() {
            *byte = (at % 251).to_le_bytes()[0];
        }
        let page = Arc::new(page);
        let slots = Arc::new(Self(Mutex::new(vec![(page.clone(), 0)])));
        for (skew, len) in [(0, 300_007), (8, 70_000), (3, 70_001), (5, 2)] {
            let start = SLOT + skew;
            // SAFETY: the range lies in the page, past its one slot, and outlives the wait.
            let outcome =
                unsafe { slots.queue(&stream, kernels, page.device_ptr().add(start), len) }?;
            stream.synchronize()?;
            if outcome()? != sum(&page[start..][..len], 0) {
                let reason = format!("it gave a wrong result on {}", device.description());
                return Err(Error::Unsupported { ability: FINGERPRINT, reason });
            }
        }
        slots.add_all_but_the_first(&page);
        Ok(slots)
    }

    fn add_all_but_the_first(&self, page: &Arc<PinnedMemory>) {
        lock(&self.0).extend((SLOT..PAGE).step_by(SLOT).map(|offset| (page.clone(), offset)));
    }

    fn take(self: &Arc<Self>, device: &Device) -> Result<Slot> {
        let idle = lock(&self.0).pop();
        let (page, offset) = match idle {
            Some(idle) => idle,
            None => {
                let page = Arc::new(device.pinned(PAGE)?);
                self.add_all_but_the_first(&page);
                (page, 0)
            }
        };
        Ok(Slot { home: self.clone(), page, offset })
    }

    /// # Safety
    ///
    /// As for [`Stream::fingerprint_raw`], with a length that isn't zero. The slots and the kernels
    /// must be those of the stream's device.
    pub(super) unsafe fn queue(
        self: &Arc<Self>,
        stream: &Stream,
        kernels: &dyn Kernels,
        src: DevicePtr,
        len: usize,
    ) -> Result<Outcome> {
        let slot = self.take(stream.device())?;
        let sums = slot.page.device_ptr().add(slot.offset);
        // SAFETY: the caller vouches for the source, and the outcome keeps the slot.
        let count = unsafe { kernels.fingerprint(stream.raw(), src, len, sums, SUMS) }?;
        Ok(Box::new(move || Ok(slot.total(count))))
    }
}

/// Pinned memory for one fingerprint's sums. Dropping it returns it to the idle slots.
struct Slot {
    home: Arc<Slots>,
    page: Arc<PinnedMemory>,
    offset: usize,
}

impl Slot {
    fn total(&self, count: usize) -> u64 {
        #[expect(clippy::cast_ptr_alignment, reason = "pages and slots are aligned")]
        let first = self.page.host_ptr().wrapping_add(self.offset).cast::<u64>();
        // SAFETY: the slot lies in its page, and its kernel has ended.
        let sums = unsafe { slice::from_raw_parts(first, count.min(SUMS)) };
        sums.iter().fold(0, |total, &sum| total.wrapping_add(sum))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        lock(&self.home.0).push((self.page.clone(), self.offset));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{RawStream, SpanCopy, testing::pattern};

    /// Runs at once, on the CPU. The faulty kind forgets where its blocks lie in the range.
    struct Blocks {
        is_faulty: bool,
    }

    // SAFETY: the tests' streams are idle, and only the given ranges are touched.
    unsafe impl Kernels for Blocks {
        unsafe fn copy_spans(&self, _: RawStream, _: &[SpanCopy]) -> Result<()> {
            unreachable!("the tests copy no spans")
        }

        unsafe fn fingerprint(
            &self,
            _: RawStream,
            src: DevicePtr,
            len: usize,
            sums: DevicePtr,
            room: usize,
        ) -> Result<usize> {
            let share = len.div_ceil(room).next_multiple_of(8);
            // SAFETY: the caller's promise, on the host backend.
            let blocks = unsafe { slice::from_raw_parts(src.as_ptr(), len) }.chunks(share);
            for (at, block) in blocks.enumerate() {
                let sum = sum(block, if self.is_faulty { 0 } else { at * share });
                // SAFETY: there are at most `room` blocks.
                unsafe { sums.add(at * 8).as_ptr().cast::<[u8; 8]>().write(sum.to_ne_bytes()) };
            }
            Ok(len.div_ceil(share))
        }
    }

    #[test]
    fn a_kernel_that_gets_the_pattern_wrong_is_not_used() -> Result<()> {
        assert!(Slots::if_trusted(&Device::host(), &Blocks { is_faulty: true })?.is_err());
        Ok(())
    }

    #[test]
    fn each_fingerprint_in_flight_has_a_slot_which_is_used_again() -> Result<()> {
        let (device, kernels) = (Device::host(), Blocks { is_faulty: false });
        let (stream, slots) = (device.stream()?, Slots::after_trial(&device, &kernels)?);
        let bytes = pattern(300, 1);
        let src = DevicePtr::of_host(bytes.as_ptr().cast_mut());
        for _round in 0..2 {
            // SAFETY: the ranges lie in `bytes`, and this kernel ends at once.
            let start = |len| unsafe { slots.queue(&stream, &kernels, src, len) };
            let outcomes = (1..=300).map(start).collect::<Result<Vec<_>>>()?;
            for (len, outcome) in (1..).zip(outcomes) {
                assert_eq!(outcome()?, sum(&bytes[..len], 0));
            }
            assert_eq!(lock(&slots.0).len(), 2 * PAGE / SLOT);
        }
        Ok(())
    }
}
