//! Comparing what reaches the device with what plain reads of the files give.

use std::{collections::BTreeMap, fs::File, os::unix::fs::FileExt};

use device_backend::{Address, Stream};
use tiered_storage::{Checkpoint, Tensor};

use crate::{Result, progress};

/// Tensors are compared in pieces, so that the check stays out of the memory figures.
const PIECE: usize = 4 << 20;

/// Makes one more pass, and returns the CRC-32 of each tensor as read back from the device.
pub(crate) fn against_files<'a>(
    model: &'a Checkpoint,
    stream: &Stream,
) -> Result<BTreeMap<&'a str, u32>> {
    let bar = progress::bar("Verifying".into(), model.total_bytes());
    let (mut found, mut expected) = (stream.device().pinned(PIECE)?, vec![0; PIECE]);
    let mut checksums = BTreeMap::new();
    for tensor in model.tensors() {
        let unreadable = |error| format!("can't read {}: {error}", tensor.path().display());
        let file = File::open(tensor.path()).map_err(unreadable)?;
        let lease = tensor.buffer().read(stream)?;
        let mut checksum = crc32fast::Hasher::new();
        for at in (0..lease.len()).step_by(PIECE) {
            let len = PIECE.min(lease.len() - at);
            let (to, from) =
                (Address::Host(found.as_mut_ptr()), Address::Device(lease.ptr().add(at)));
            // SAFETY: the piece lies within both `found` and the lease, which is ordered on
            // `stream`. Neither is touched or dropped until the stream has finished the copy.
            unsafe { stream.copy_raw(to, from, len) }?;
            let read = file.read_exact_at(&mut expected[..len], tensor.offset() + at as u64);
            stream.synchronize()?;
            read.map_err(unreadable)?;
            compare(tensor, at, &found[..len], &expected[..len])?;
            checksum.update(&found[..len]);
            bar.inc(len as u64);
        }
        checksums.insert(tensor.name(), checksum.finalize());
    }
    Ok(checksums)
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
    use integration_tests::synthetic;
    use tiered_storage::Store;

    use super::*;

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
