//! Checks that an import really shows its exporter's bytes.
//!
//! Some hosts, such as those with an IOMMU or ACS in the way, report peer access and then drop the
//! data. So an exporter writes a pattern, and each importer reads it by every means that it will use.
//! Only importers ever cross to a peer, and only to read.

use std::hash::{BuildHasher, RandomState};

use device_backend::{Address, DevicePtr, Reduction, SpanCopy, Stream};

use crate::{DType, DeviceError, Op};

/// The bytes of a pattern. It starts with the seed from which the rest follows.
pub(crate) const LEN: usize = 64 << 10;
/// Enough small spans for them to go to the copy kernel.
const SPANS: usize = 16;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Means {
    CopyEngine,
    CopyKernel,
    ReduceKernel,
}

/// No seed gives a run of equal words, which is what a lost read leaves.
fn pattern(seed: u64) -> Vec<u8> {
    let next = |word: &u64| Some(word.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1));
    std::iter::successors(Some(seed), next).flat_map(u64::to_le_bytes).take(LEN).collect()
}

fn is_pattern(bytes: &[u8]) -> bool {
    bytes.first_chunk().is_some_and(|&seed| bytes == pattern(u64::from_le_bytes(seed)))
}

/// Writes a pattern, and waits until it is there.
///
/// # Safety
///
/// [`LEN`] bytes at `to` must be memory of the stream's device that nothing else uses.
pub(crate) unsafe fn write(stream: &Stream, to: DevicePtr) -> Result<(), DeviceError> {
    let mut bytes = pattern(RandomState::new().hash_one(to));
    // SAFETY: the caller's promise, and the bytes outlive the wait.
    unsafe { stream.copy_raw(Address::Device(to), Address::Host(bytes.as_mut_ptr()), LEN) }?;
    stream.synchronize()
}

/// Reads a peer's pattern into `scratch`. A wrong one is [`DeviceError::Unsupported`].
///
/// # Safety
///
/// `scratch` is as for [`write`], and [`LEN`] bytes at `theirs` must be an import on that device.
pub(crate) unsafe fn check(
    stream: &Stream,
    theirs: DevicePtr,
    scratch: DevicePtr,
    means: Means,
) -> Result<(), DeviceError> {
    let (mut found, len) = (vec![0; LEN], LEN / SPANS);
    let at = |start: DevicePtr, span: usize| Address::Device(start.add(span * len));
    let spans =
        (0..SPANS).map(|span| SpanCopy { dst: at(scratch, span), src: at(theirs, span), len });
    // SAFETY: the caller's promise, and `found` outlives the wait.
    let queued = unsafe {
        (stream.fill_raw(scratch, 0, LEN))
            .and_then(|()| match means {
                Means::CopyEngine => stream.copy_raw(at(scratch, 0), at(theirs, 0), LEN),
                Means::CopyKernel => stream.copy_spans_raw(&Vec::from_iter(spans)),
                Means::ReduceKernel => {
                    stream.reduce_raw(Reduction::new(scratch, &[theirs], LEN, DType::U8, Op::Sum))
                }
            })
            .and_then(|()| stream.copy_raw(Address::Host(found.as_mut_ptr()), at(scratch, 0), LEN))
    };
    queued.and(stream.synchronize())?;
    let how = match means {
        Means::CopyEngine => "a copy",
        Means::CopyKernel => "the copy kernel",
        Means::ReduceKernel => "the reduce kernel",
    };
    is_pattern(&found).then_some(()).ok_or_else(|| DeviceError::Unsupported {
        ability: "IPC",
        reason: format!(
            "{how} read a wrong test pattern from the peer's GPU; check the host's IOMMU and ACS settings"
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lost_or_damaged_bytes_are_no_pattern() {
        assert!(!is_pattern(&vec![0; LEN]) && !is_pattern(&vec![0xff; LEN]));
        let mut bytes = pattern(7);
        assert!(is_pattern(&bytes));
        for at in [0, 8, LEN - 1] {
            bytes[at] ^= 1;
            assert!(!is_pattern(&bytes), "byte {at}");
            bytes[at] ^= 1;
        }
    }
}
