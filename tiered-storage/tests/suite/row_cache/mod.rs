//! The row cache: the table's bytes, for no more traffic than a plain LRU's misses.

mod gathers;
mod graphs;
mod lifetimes;

use std::{sync::Arc, thread};

use device_backend::testing::{
    Ability, Call, Gate, pattern, skip,
    weights::{Float, mixture, normal},
};
use tiered_storage::{
    Buffer, Coding, DeviceError, DeviceMemory, Error, FallbackKind, Gather, IndexType, RowCache,
    Stream, Tier,
};

use crate::{
    coding::{damaged, is_damaged},
    fixture::{Fixture, HEAD_START, MIB, Outcome, eventually},
};

const UNTOUCHED: u8 = 0xa5;

/// Where the table lies, and who fetches from it.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Setup {
    Plain,
    Coded,
    OnDisk,
    CodedOnDisk,
    NoKernels,
}

use Setup::*;

struct Rig {
    it: Fixture,
    table: Buffer,
    cache: RowCache,
    bytes: Vec<u8>,
}

impl Rig {
    fn new(setup: Setup, bytes: Vec<u8>, row_len: usize, slots: usize) -> Self {
        let coding =
            if matches!(setup, Coded | CodedOnDisk) { Coding::Always } else { Coding::Never };
        let host = if matches!(setup, OnDisk | CodedOnDisk) { 0 } else { 3 * bytes.len() + MIB };
        let it = Fixture::with(3 * bytes.len() + 4 * MIB, host, |builder| builder.coding(coding));
        let table = it.holding(Tier::Device, &bytes);
        table.move_to(if host == 0 { Tier::File } else { Tier::Host }).wait().unwrap();
        if setup == NoKernels {
            it.faults.hide(Ability::Kernels);
        }
        let cache = it.store.row_cache(&table, row_len, slots).unwrap();
        assert_eq!(cache.is_capturable(), !it.took(FallbackKind::RowsOnCpu));
        if matches!(setup, Plain | Coded)
            && it.device.backend_name() == "rocm"
            && !cache.is_capturable()
        {
            skip("the device has no kernels for rows");
        } else {
            let fallbacks = it.store.stats().fallbacks().to_vec();
            assert_eq!(cache.is_capturable(), matches!(setup, Plain | Coded), "{fallbacks:?}");
        }
        Self { it, table, cache, bytes }
    }

    /// Sixteen rows of 1,000 bytes.
    fn small(setup: Setup, slots: usize) -> Self {
        Self::new(setup, pattern(16_000, 1), 1000, slots)
    }

    fn memory(&self, bytes: &[u8], stream: &Stream) -> DeviceMemory {
        let mut memory = self.it.device.alloc(bytes.len()).unwrap();
        stream.write(&mut memory, bytes).unwrap();
        memory
    }

    /// The indices and the output of a call.
    fn arguments(
        &self,
        indices: &[i64],
        index_type: IndexType,
        stream: &Stream,
    ) -> [DeviceMemory; 2] {
        let named =
            indices.iter().flat_map(|it| it.to_le_bytes().into_iter().take(index_type.size()));
        let out = vec![UNTOUCHED; indices.len() * self.cache.row_len()];
        [named.collect(), out].map(|bytes| self.memory(&bytes, stream))
    }

    fn gather_on(
        &self,
        indices: &[i64],
        index_type: IndexType,
        stream: &Stream,
    ) -> Result<(), Error> {
        let [named, out] = self.arguments(indices, index_type, stream);
        let (_, out) = self.cache.gather_skipping(named, index_type, out, stream).wait()?;
        assert_rows(&self.bytes, &out, indices, stream);
        Ok(())
    }

    fn gather(&self, indices: &[i64]) -> Result<(), Error> {
        self.gather_on(indices, IndexType::I64, &self.it.stream)
    }

    fn last(&self) -> [u64; 2] {
        [self.cache.stats().last_hits, self.cache.stats().last_misses]
    }
}

fn raw([named, out]: &[DeviceMemory; 2]) -> Gather {
    Gather::new(named.ptr(), IndexType::I64, named.len() / 8, out.ptr())
}

#[track_caller]
fn assert_rows(table: &[u8], out: &DeviceMemory, indices: &[i64], stream: &Stream) {
    let (mut found, len) = (vec![0; out.len()], out.len() / indices.len());
    stream.read(out, &mut found).unwrap();
    for (position, (found, &index)) in found.chunks(len).zip(indices).enumerate() {
        let is_right = match usize::try_from(index).ok().and_then(|it| table.chunks(len).nth(it)) {
            Some(row) => found == row,
            None => found.iter().all(|&byte| byte == if index == -1 { UNTOUCHED } else { 0 }),
        };
        assert!(
            is_right,
            "position {position} of {} isn't row {index}, of {len} bytes",
            indices.len()
        );
    }
}
