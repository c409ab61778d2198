//! A coder's calls as blocking ones, with guard bytes around all that they write.

use std::{ops::Range, sync::Arc};

use crate::{
    Device, DeviceMemory, Result, Stream,
    codec::{Coder, Layout, Recipe},
    testing::{
        conformance::{contents, filled},
        skip,
    },
};

/// Its length leaves what follows aligned to 16 bytes, and no more.
const GUARD: [u8; 4112] = [0xa5; _];

/// In the results of its methods, the outer error is the driver's and the inner the coder's.
pub(crate) struct Bench {
    pub(crate) coder: Coder,
    pub(crate) stream: Stream,
}

impl Bench {
    /// On a backend that has no kernels for the code, this says that the test was skipped.
    pub(crate) fn new(device: &Device) -> Result<Option<Self>> {
        let has_kernels = device.backend().kernels().is_some_and(|it| it.codec().is_ok());
        match device.coder() {
            // CUDA's are embedded, so a failure to load them is our mistake.
            Err(error) if !has_kernels && device.backend_name() != "cuda" => {
                skip(error);
                Ok(None)
            }
            coder => Ok(Some(Self { coder: coder?, stream: device.stream()? })),
        }
    }

    pub(crate) fn upload(&self, bytes: &[u8]) -> Result<DeviceMemory> {
        filled(&self.stream, bytes)
    }

    pub(crate) fn survey(&self, plain: &DeviceMemory) -> Result<Recipe> {
        // SAFETY: the memory and the result outlive the wait.
        let queued = unsafe { self.coder.survey(&self.stream, plain.ptr(), plain.len()) };
        self.stream.synchronize().and_then(|()| queued.outcome())
    }

    /// Encodes to pinned memory.
    pub(crate) fn encode(
        &self,
        plain: &DeviceMemory,
        recipe: &Arc<Recipe>,
        part: Range<usize>,
    ) -> Result<Result<Vec<u8>>> {
        let mut host = self.stream.device().pinned(part.len() + 2 * GUARD.len())?;
        host.fill(GUARD[0]);
        let out = host.device_ptr().add(GUARD.len());
        // SAFETY: the memory and the result outlive the wait.
        let queued = unsafe { self.coder.encode(&self.stream, plain.ptr(), recipe, part, out) };
        self.stream.synchronize()?;
        let stored = inside_guards(&host);
        Ok(queued.outcome().map(|()| stored))
    }

    pub(crate) fn expand(&self, layout: &Arc<Layout>, stored: &[u8]) -> Result<Result<Vec<u8>>> {
        let memory =
            self.upload(&[&GUARD, &*vec![0x5a; layout.saved()], stored, &GUARD].concat())?;
        // SAFETY: the memory and the result outlive the wait.
        let queued =
            unsafe { self.coder.expand(&self.stream, memory.ptr().add(GUARD.len()), layout) };
        self.stream.synchronize()?;
        let plain = inside_guards(&contents(&self.stream, &memory)?);
        Ok(queued.outcome().map(|()| plain))
    }

    /// Both sides encode the same bytes, which both decode. `plain` holds `bytes`.
    pub(crate) fn round_trip_by(
        &self,
        recipe: &Arc<Recipe>,
        plain: &DeviceMemory,
        bytes: &[u8],
    ) -> Result<()> {
        let (layout, expected) = (recipe.layout(), encoded_on_the_cpu(recipe, bytes)?);
        let stored = self.encode(plain, recipe, 0..layout.stored_len())??;
        assert_same(&stored, &expected, "stored");
        assert_same(&self.expand(layout, &expected)??, bytes, "plain");
        let mut on_the_cpu = [vec![0; layout.saved()], stored].concat();
        layout.expand(&mut on_the_cpu).map(|()| assert_same(&on_the_cpu, bytes, "the CPU's plain"))
    }

    /// By the device's survey, and by the CPU's.
    pub(crate) fn round_trip(&self, bytes: &[u8]) -> Result<()> {
        let plain = self.upload(bytes)?;
        self.round_trip_by(&Arc::new(self.survey(&plain)?), &plain, bytes)?;
        self.round_trip_by(&Arc::new(Recipe::survey(bytes)), &plain, bytes)
    }
}

pub(crate) fn encoded_on_the_cpu(recipe: &Recipe, bytes: &[u8]) -> Result<Vec<u8>> {
    let mut stored = vec![0; recipe.layout().stored_len()];
    recipe.encode(bytes, 0..stored.len(), &mut stored).map(|()| stored)
}

fn inside_guards(bytes: &[u8]) -> Vec<u8> {
    let inside = bytes.strip_prefix(&GUARD).and_then(|it| it.strip_suffix(&GUARD));
    inside.expect("no guard byte is written").to_vec()
}

fn assert_same(found: &[u8], expected: &[u8], which: &str) {
    let first = || found.iter().zip(expected).position(|(found, expected)| found != expected);
    assert!(found == expected, "{} {which} bytes differ from {:?} on", expected.len(), first());
}
