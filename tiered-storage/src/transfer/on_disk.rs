//! The routes to and from files. As in [`run`](super::run), a batch owns its memory.

use std::{mem, sync::Arc};

use super::{on_cpu, on_device::Encoder, route::Route};
use crate::{
    Tier,
    copy::{BufferCopy, Space},
    file::Memory,
    runtime::Runtime,
    scheduler::{Batch, BufferMove},
};

impl Runtime {
    pub(super) fn run_on_disk(self: &Arc<Self>, mut batch: Batch) {
        let (this, urgency) = (self.clone(), batch.urgency.clone());
        if batch.to == Tier::File {
            let source = |item: &BufferMove| match (item.route(), item.from.as_ref()?) {
                (Some(Route::EncodeAndWrite), plain) => {
                    let (plain, recipe) = (plain.clone(), item.to.code.clone()?);
                    let coder = self.coders().coder.clone();
                    Some(Memory::Produced(Arc::new(Encoder { plain, recipe, coder })))
                }
                (_, from) => Some(memory_of(from)),
            };
            let items = batch.items.iter().filter_map(source).collect();
            // SAFETY: the batch owns the memory, and the callback owns the batch.
            unsafe {
                self.disk.spill(items, urgency, Box::new(move |outcome| this.end(batch, outcome)))
            }
        } else {
            let load = |item: &mut BufferMove| {
                let end = match (item.route(), &item.from) {
                    (Some(Route::ReadAndExpand), Some(from)) => Some(item.to.end_for(from)),
                    _ => None,
                };
                let to = end.as_ref().unwrap_or(&item.to);
                // The file tier lets go of the extent before it reports.
                match (mem::replace(&mut item.from.as_mut()?.space, Space::Spill), &item.through) {
                    (Space::File(copy), None) => Some((copy, memory_of(to))),
                    (Space::File(copy), Some(host)) => Some((copy, both(host, to))),
                    _ => None,
                }
            };
            let items = batch.items.iter_mut().filter_map(load).collect();
            let done = move |outcome| this.go_on(batch, outcome, Self::expand_loaded);
            // SAFETY: as above.
            unsafe { self.disk.load(items, urgency, Box::new(done)) }
        }
    }

    /// The stored bytes of each item lie at the end of its target.
    pub(super) fn expand_loaded(self: &Arc<Self>, batch: Batch) {
        if !batch.items.iter().any(BufferMove::converts) {
            self.end(batch, Ok(Vec::new()));
        } else if batch.to == Tier::Device {
            let coders = self.coders();
            // SAFETY: the batch owns the memory, and is kept until the stream has passed.
            let work = unsafe { coders.expand(&coders.at_once, &batch.items) };
            self.end_behind(&coders.at_once, batch, Ok(()), work);
        } else {
            let coded = |it: &BufferMove| Some((it.coded_source()?.code.clone()?, it.to.clone()));
            let items: Vec<_> = batch.items.iter().filter_map(coded).collect();
            let joint = self.end_with_joint(batch);
            for (recipe, memory) in items {
                // SAFETY: the joint owns the batch, and a plain copy from a coded one is for a
                // lease, and so in one piece.
                unsafe { on_cpu::expand(&self.disk.cores, joint.clone(), recipe, memory, 0) };
            }
        }
    }
}

/// A copy in memory, as the file tier takes it.
pub(crate) fn memory_of(copy: &BufferCopy) -> Memory {
    match (copy.tier(), &copy.extents[..]) {
        (Tier::Device, &[it]) => Memory::Device { ptr: it.device_ptr(), len: it.len },
        (Tier::Device, extents) => {
            Memory::Spans(extents.iter().map(|it| (it.device_ptr(), it.len)).collect())
        }
        (_, &[it]) => Memory::Host { ptr: it.host_ptr(), len: it.len },
        (_, extents) => Memory::Pieces {
            host: extents.iter().map(|it| (it.host_ptr(), it.len)).collect(),
            device: None,
        },
    }
}

/// For a load to the device that fills a host copy on its way.
fn both(host: &BufferCopy, device: &BufferCopy) -> Memory {
    let device = device.extents[0].device_ptr();
    match memory_of(host) {
        Memory::Host { ptr, len } => Memory::Both { host: ptr, device, len },
        Memory::Pieces { host, .. } => Memory::Pieces { host, device: Some(device) },
        _ => unreachable!("the copy is on the host"),
    }
}
