//! Comparing what reaches the device with what plain reads of the files give.

use std::{fs::File, os::unix::fs::FileExt};

use device_backend::{Address, DeviceBuffer, PinnedMemory, Stream};
use indicatif::ProgressBar;
use tiered_storage::{Checkpoint, Tensor};

use super::{Result, progress};

/// Tensors are compared in pieces, so that the check stays out of the memory figures.
const PIECE: usize = 4 << 20;

/// Makes one more pass, and returns the CRC-32 of each tensor as read back from the device.
pub(crate) fn against_files(model: &Checkpoint, stream: &Stream) -> Result<Vec<u32>> {
    let mut checker = Checker::new(stream, super::shares::bytes(model.tensors()))?;
    let check = |tensor: &Tensor| checker.check(tensor, &tensor.buffer().read(stream)?);
    model.tensors().iter().map(check).collect()
}

pub(crate) struct Checker<'a> {
    stream: &'a Stream,
    found: PinnedMemory,
    expected: Vec<u8>,
    bar: ProgressBar,
}

impl<'a> Checker<'a> {
    /// `total` is the bytes that it will be given.
    pub(crate) fn new(stream: &'a Stream, total: u64) -> Result<Self> {
        let (found, expected) = (stream.device().pinned(PIECE)?, vec![0; PIECE]);
        Ok(Self { stream, found, expected, bar: progress::bar("Verifying".into(), total) })
    }

    /// Compares `memory` with the tensor in its file, and returns the CRC-32 of `memory`.
    pub(crate) fn check(&mut self, tensor: &Tensor, memory: &impl DeviceBuffer) -> Result<u32> {
        let Self { stream, found, expected, bar } = self;
        let unreadable = |error| format!("can't read {}: {error}", tensor.path().display());
        let file = File::open(tensor.path()).map_err(unreadable)?;
        memory.order_on(stream)?;
        let mut checksum = crc32fast::Hasher::new();
        for at in (0..memory.len()).step_by(PIECE) {
            let len = PIECE.min(memory.len() - at);
            let (to, from) =
                (Address::Host(found.as_mut_ptr()), Address::Device(memory.ptr().add(at)));
            // SAFETY: the piece lies within both `found` and `memory`, which is ordered on
            // `stream`. Neither is touched or dropped until the stream has finished the copy.
            unsafe { stream.copy_raw(to, from, len) }?;
            let read = file.read_exact_at(&mut expected[..len], tensor.offset() + at as u64);
            stream.synchronize()?;
            read.map_err(unreadable)?;
            compare(tensor, at, &found[..len], &expected[..len])?;
            checksum.update(&found[..len]);
            bar.inc(len as u64);
        }
        Ok(checksum.finalize())
    }
}

fn compare(tensor: &Tensor, start: usize, found: &[u8], expected: &[u8]) -> Result {
    if found == expected {
        return Ok(());
    }
    let at = found.iter().zip(expected).take_while(|(found, expected)| found == expected).count();
    Err(format!(
        "verification failed: byte {} of tensor {:?} is {:#04x} on the device and {:#04x} in {}",
        start + at,
        tensor.name(),
        found[at],
        expected[at],
        tensor.path().display()
    )
    .into())
}

#[cfg(test)]
mod tests {
    use device_backend::Device;
    use tiered_storage::Store;

    use super::*;
    use crate::synthetic;

    #[test]
    fn one_wrong_byte_fails_with_its_place() {
        let file = tempfile::NamedTempFile::new().unwrap();
        synthetic::write_checkpoint(file.as_file(), 1 << 20, 0).unwrap();
        let device = Device::auto().unwrap();
        let store = Store::builder(&device).device_budget(4 << 20).host_budget(4 << 20);
        let (store, stream) = (store.build().unwrap(), device.stream().unwrap());
        let model = store.open_checkpoint(file.path()).unwrap();
        assert_eq!(against_files(&model, &stream).unwrap().len(), model.len());

        model["lm_head.weight"].buffer().write_host().unwrap()[777] ^= 1;
        let error = against_files(&model, &stream).unwrap_err().to_string();
        assert!(error.contains(r#"byte 777 of tensor "lm_head.weight""#), "{error}");
    }
}
