//! Pinning the host tier's slabs.
//!
//! A slab gets its pages, is registered, and is copied to. Other cores fetch the pages of the slabs
//! that wait, one thread registers each in turn, and a slab's copies start as soon as it is
//! registered. So the three overlap from slab to slab.

use std::sync::Arc;

use device_backend::{Device, PinnedMemory, process::contain};

use crate::{
    Result,
    copy::address_of,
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

    /// The slabs take no pages until those that were let go before them have gone.
    pub(crate) fn pin(self: &Arc<Self>, slabs: Vec<(SlabId, u64)>) {
        let this = self.clone();
        self.pin_thread().run(move || {
            for (slab, len) in slabs {
                let (started, runtime) =
                    (contained(|| this.pinner.start(in_memory(len))), this.clone());
                // Each slow half is a task of its own, so that slabs which come meanwhile start too.
                this.pin_thread().run(move || {
                    let pinned = started.and_then(|it| contained(|| it.finish())).map(into_memory);
                    runtime.update(|scheduler| scheduler.slab_pinned(slab, pinned));
                });
            }
        });
    }
}

/// An application's driver lock or backend may panic, and the slab's requests must still end.
fn contained<T>(call: impl FnOnce() -> device_backend::Result<T>) -> Result<T> {
    Ok(contain(call).unwrap_or(Err(device_backend::Error::Panicked))?)
}

fn into_memory(pinned: PinnedMemory) -> Memory {
    Memory { base: address_of(pinned.host_ptr()), owner: Box::new(pinned) }
}
