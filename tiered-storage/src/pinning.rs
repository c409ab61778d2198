//! Pinning the host tier's slabs.
//!
//! A slab gets its pages, is registered, and is copied to. Other cores fetch the pages of the slabs
//! that wait, one thread registers each in turn, and a slab's copies start as soon as it is
//! registered. So the three overlap from slab to slab.

use std::sync::Arc;

use device_backend::{Device, PinnedMemory};

use crate::{
    Result,
    copy::address_of,
    error::contained,
    runtime::Runtime,
    space::{
        in_memory,
        slabs::{Memory, SlabId},
    },
    worker::Worker,
};

/// Pins a slab on this thread.
pub(crate) fn pin_slab(device: &Device, len: u64) -> Result<Memory> {
    Ok(into_memory(device.pinned(in_memory(len))?))
}

impl Runtime {
    /// The thread that pins and unpins.
    pub(crate) fn pin_thread(&self) -> &Worker {
        self.pin_thread.as_ref().unwrap_or(&self.worker)
    }

    /// Pins new slabs. They are queued behind earlier unpinning, so the old memory is freed first.
    pub(crate) fn pin(self: &Arc<Self>, slabs: Vec<(SlabId, u64)>) {
        let this = self.clone();
        self.pin_thread().run(move || {
            for (slab, len) in slabs {
                let (started, runtime) =
                    (contained(|| this.pinner.start(in_memory(len))), this.clone());
                // Registering is a separate task, so that slabs which arrive meanwhile start to
                // fetch their pages.
                this.pin_thread().run(move || {
                    let pinned = started.and_then(|it| contained(|| it.finish())).map(into_memory);
                    runtime.update(|scheduler| scheduler.slab_pinned(slab, pinned));
                });
            }
        });
    }
}

fn into_memory(pinned: PinnedMemory) -> Memory {
    Memory { base: address_of(pinned.host_ptr()), owner: Box::new(pinned) }
}
