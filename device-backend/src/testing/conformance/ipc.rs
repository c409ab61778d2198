//! The checks of exported memory, within one process.

use super::contents;
use crate::{
    Device, DeviceMemory, Error, Exported, IpcHandle, Result,
    testing::{pattern, skip},
};

fn exported(device: &Device, len: usize) -> Result<Option<Exported>> {
    match device.alloc_exported(len) {
        Err(error @ Error::Unsupported { .. }) => {
            skip(error);
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// Two imports see what the exporter wrote, and each lasts when the others are gone.
pub fn imports_share_a_block_and_outlive_it(device: &Device) -> Result<()> {
    for len in [1, 4097, (2 << 20) + 1] {
        let Some(block) = exported(device, len)? else { return Ok(()) };
        assert!(block.len() == len && block.ptr().addr().is_multiple_of(256));
        let (stream, bytes) = (device.stream()?, pattern(len, 5));
        let handle = IpcHandle::from_bytes(&block.handle().to_bytes())?;
        let imports = [device.import(&handle)?, device.import(&handle)?];
        // SAFETY: each view owns its range, and they are used in turn.
        let mut view = unsafe { DeviceMemory::from_raw(device, block.ptr(), len, block) };
        stream.write(&mut view, &bytes)?;
        drop(view);
        for import in imports {
            assert_eq!(import.len(), len);
            // SAFETY: as above.
            let view = unsafe { DeviceMemory::from_raw(device, import.ptr(), len, import) };
            assert!(contents(&stream, &view)? == bytes);
        }
    }
    Ok(())
}

/// A handle that is damaged, too long, of another backend or of a freed block is an error.
pub fn wrong_handles_are_refused(device: &Device) -> Result<()> {
    let Some(block) = exported(device, 4096)? else { return Ok(()) };
    let handle = block.handle();
    let with = |at: usize, byte| {
        let mut bytes = handle.to_bytes();
        bytes[at] = byte;
        IpcHandle::from_bytes(&bytes)
    };
    for (at, byte) in [(0, 0), (7, 2), (9, 0), (15, 0x80), (16, 0)] {
        assert!(matches!(with(at, byte), Err(Error::Invalid(_))), "byte {at}");
    }
    let bytes = handle.to_bytes();
    for wrong in (0..bytes.len()).map(|len| &bytes[..len]).chain([&*[&bytes[..], &[0]].concat()]) {
        assert!(matches!(IpcHandle::from_bytes(wrong), Err(Error::Invalid(_))));
    }
    let mut nameless = bytes[..40].to_vec();
    nameless[32..].fill(0);
    let nameless = IpcHandle::from_bytes(&nameless)?;
    assert!(matches!(device.import(&nameless), Err(Error::Unsupported { .. })));
    assert!(matches!(device.import(&with(12, 1)?), Err(Error::Invalid(_))));
    assert!(matches!(device.import(&with(16, b'?')?), Err(Error::Unsupported { .. })));
    assert!(matches!(device.alloc_exported(0), Err(Error::Invalid(_))));
    assert!(matches!(device.alloc_exported(usize::MAX), Err(Error::OutOfMemory { .. })));
    drop(block);
    let _successor = device.alloc_exported(4096)?;
    assert!(matches!(device.import(&handle), Err(Error::Unsupported { .. })));
    Ok(())
}
