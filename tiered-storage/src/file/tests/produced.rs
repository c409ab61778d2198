//! Bytes that are made on demand are written, and checked, like any others.

use std::{ops::Range, sync::Arc, thread};

use device_backend::{
    Stream,
    codec::{Queued, Recipe},
    testing::{pattern, skip},
};

use super::rig::{Rig, each_config, outcome, small_ring};
use crate::{
    Error, Result,
    file::{CHUNK, DiskConfig, Memory, Producer, Urgency},
};

/// Copies its bytes, but fails or panics for the part that holds byte `bad`.
#[derive(Debug)]
struct OnCpu {
    bytes: Vec<u8>,
    bad: Option<(usize, bool)>,
}

impl Producer for OnCpu {
    fn len(&self) -> usize {
        self.bytes.len()
    }

    fn is_on_device(&self) -> bool {
        false
    }

    unsafe fn queue(&self, _: &Stream, _: Range<usize>, _: *mut u8) -> Queued<()> {
        unreachable!("it isn't on the device")
    }

    unsafe fn write(&self, part: Range<usize>, out: &mut [u8]) -> Result<()> {
        assert_eq!(thread::current().name(), Some("memlane-core"));
        out.copy_from_slice(&self.bytes[part.clone()]);
        match self.bad.filter(|(at, _)| part.contains(at)) {
            Some((_, true)) => panic!("on purpose"),
            Some(_) => Err(Error::Invalid("on purpose".into())),
            None => Ok(()),
        }
    }
}

/// Encodes in the stream's order. The host backend's memory is the CPU's.
#[derive(Debug)]
struct OnStream {
    plain: Vec<u8>,
    recipe: Arc<Recipe>,
}

impl Producer for OnStream {
    fn len(&self) -> usize {
        self.recipe.layout().stored_len()
    }

    fn is_on_device(&self) -> bool {
        true
    }

    unsafe fn queue(&self, stream: &Stream, part: Range<usize>, out: *mut u8) -> Queued<()> {
        let end = if part.end == self.len() { 0 } else { part.end };
        assert!([part.start, end, out.addr()].iter().all(|it| it.is_multiple_of(16)));
        let address =
            |ptr: *const u8| device_backend::DevicePtr::new(ptr.expose_provenance() as u64);
        let (coder, plain) = (stream.device().coder().unwrap(), address(self.plain.as_ptr()));
        // SAFETY: the caller's promise.
        unsafe { coder.encode(stream, plain, &self.recipe, part, address(out)) }
    }

    unsafe fn write(&self, _: Range<usize>, _: &mut [u8]) -> Result<()> {
        unreachable!("it is on the device")
    }
}

fn on_cpu(bytes: &[u8], bad: Option<(usize, bool)>) -> Memory {
    Memory::Produced(Arc::new(OnCpu { bytes: bytes.to_vec(), bad }))
}

#[test]
fn a_core_makes_the_bytes_and_its_failure_or_panic_is_the_spills() {
    each_config(|config| {
        let (rig, bytes) = (Rig::new(config), pattern(4 * CHUNK + 3, 1));
        let spill = |bad| rig.spill(vec![on_cpu(&bytes[..7], None), on_cpu(&bytes, bad)]);
        assert!(matches!(spill(Some((CHUNK, false))), Err(Error::Invalid(_))));
        assert!(matches!(spill(Some((CHUNK, true))), Err(Error::Device(_))));
        let copies = spill(None).unwrap();
        assert_eq!(copies[1].checksum(CHUNK), Some(crc32fast::hash(&bytes[CHUNK..2 * CHUNK])));
        assert!(rig.load_bytes(&copies[0]).unwrap() == bytes[..7]);
        assert!(rig.load_bytes(&copies[1]).unwrap() == bytes);
        let into_nothing = rig.load(vec![(copies[1].clone(), on_cpu(&bytes, None))]);
        assert!(matches!(into_nothing, Err(Error::Invalid(_))));
    });
}

#[test]
fn a_stream_gets_aligned_parts_of_merged_and_of_buffered_spills() {
    for direct_io in [true, false] {
        let rig = Rig::new(DiskConfig { direct_io, ..small_ring() });
        if !rig.device.is_host() {
            return skip("its plain bytes are in the CPU's memory");
        }
        let pause = rig.pause();
        let spills = [70_001, 33, 70_003, 3 * CHUNK + 1].map(|len| {
            let plain: Vec<_> = pattern(len, 2).into_iter().map(|byte| byte & 0x81).collect();
            let recipe = Arc::new(Recipe::survey(&plain));
            let mut stored = vec![0; recipe.layout().stored_len()];
            recipe.encode(&plain, 0..stored.len(), &mut stored).unwrap();
            let (done, wait) = outcome();
            let items = vec![Memory::Produced(Arc::new(OnStream { plain, recipe }))];
            // SAFETY: the producer owns what it reads.
            unsafe { rig.disk.spill(items, Urgency::demand(), done) };
            (wait, stored)
        });
        drop(pause);
        for (wait, stored) in spills {
            assert!(rig.load_bytes(&wait().unwrap()[0]).unwrap() == stored);
        }
    }
}
