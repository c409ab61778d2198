//! The memory and the stream on which kernels are tried.

use std::{
    ptr,
    sync::{Arc, Mutex},
};

use hip_sys::hiprt::hipStreamNonBlocking;

use super::gpu::Gpu;
use crate::{
    DevicePtr, RawStream, Result,
    backends::vendor::{
        checked,
        kernels::{Bench, Place, ROOM},
    },
    memory::mapping::Mapping,
    sync::lock,
};

pub(super) struct PinnedBench {
    gpu: Arc<Gpu>,
    /// Pinned at the first trial, and for good: unpinning would wait for every kernel on the GPU.
    place: Mutex<Option<Place>>,
}

impl PinnedBench {
    pub(super) fn new(gpu: &Arc<Gpu>) -> Self {
        Self { gpu: gpu.clone(), place: Mutex::default() }
    }

    fn pin(&self) -> Result<Place> {
        let mut mapping = Mapping::new(ROOM)?;
        mapping.hide_from_children().and_then(|()| mapping.commit())?;
        // SAFETY: once it is registered, it is never unmapped.
        let device = unsafe { self.gpu.register(mapping.base(), ROOM) }?;
        Ok(Place { host: DevicePtr::of_host(mapping.into_raw()), device })
    }
}

// SAFETY: the lock keeps the place for one trial, and the stream is waited for whatever happens.
unsafe impl Bench for PinnedBench {
    fn run(&self, bytes: &mut [u8], queue: &dyn Fn(RawStream, Place) -> Result<()>) -> Result<()> {
        assert!(bytes.len() <= ROOM);
        let (mut kept, mut stream) = (lock(&self.place), ptr::null_mut());
        // It goes back only once no kernel can still be writing to it.
        let place = kept.take().map_or_else(|| self.pin(), Ok)?;
        // SAFETY: the place has room for the bytes, and no work but that between the two copies.
        self.gpu.enter(|hip| unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), place.host.as_ptr(), bytes.len());
            checked!(hip, hipStreamCreateWithFlags(&raw mut stream, hipStreamNonBlocking))?;
            let queued = queue(RawStream(stream.expose_provenance()), place);
            let ended = checked!(hip, hipStreamSynchronize(stream));
            ended.and(checked!(hip, hipStreamDestroy(stream)))?;
            ptr::copy_nonoverlapping(place.host.as_ptr(), bytes.as_mut_ptr(), bytes.len());
            *kept = Some(place);
            queued
        })
    }
}
