//! Keeping a buffer's copy on the host as it is, for work that reads it again and again.

use std::sync::Arc;

use device_backend::codec::Layout;

use crate::{
    Buffer, Pending, Tier,
    copy::BufferCopy,
    scheduler::Grant,
    state::{Access, Goal},
};

/// A read lease on a buffer's stored bytes on the host, which may be coded and lie in pieces.
///
/// Until it is dropped, that copy is not evicted, moved, recoded or freed. The buffer can still be
/// read, uploaded and evicted from the device. Whatever needs the copy changed fails with `Leased`.
/// It keeps the buffer and its store alive, and must outlive all work that reads the copy.
#[derive(Debug)]
pub(crate) struct HostHold {
    buffer: Buffer,
    copy: BufferCopy,
}

impl Buffer {
    /// Brings the buffer to the host, coded if the store would code it, and holds that copy.
    ///
    /// It waits for no room that leases, pins or other holds take, and fails with `NoRoom` at once.
    pub(crate) fn hold_on_host(&self) -> Pending<HostHold> {
        let buffer = self.clone();
        self.runtime().request(Goal::Hold, [self], None, |_, Grant { mut copies, .. }| {
            Ok(HostHold { buffer, copy: copies.pop().expect("a valid copy has its memory") })
        })
    }
}

impl HostHold {
    /// Its extents, end to end, are the stored bytes. None crosses from one slab into another.
    pub(crate) fn copy(&self) -> &BufferCopy {
        &self.copy
    }

    /// `None` if the stored bytes are the plain ones.
    pub(crate) fn layout(&self) -> Option<&Arc<Layout>> {
        self.copy.code.as_ref().map(|it| it.layout())
    }
}

impl Drop for HostHold {
    fn drop(&mut self) {
        let ids = [self.buffer.id()];
        let runtime = self.buffer.runtime();
        runtime.update_if_ours(|it| it.leases_ended(&ids, Tier::Host, Access::Read, true));
    }
}
