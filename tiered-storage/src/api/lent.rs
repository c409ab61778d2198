//! Buffers that start from the caller's own memory or file.

use std::{ops::Range, path::Path};

use device_backend::{
    DeviceBuffer, DeviceBufferMut, HostBuffer, HostBufferMut, Stream, drop_later,
};

use crate::{
    Buffer, Error, Result, Store, Tier,
    api::lease::end_on_stream,
    checkpoint::open_regular,
    copy::{BufferCopy, Space, address_of},
    home::expand_home,
    scheduler::Origin,
    state::Access,
};

/// The caller's memory, and the value that keeps it valid.
pub(crate) struct Lent {
    pub(crate) tier: Tier,
    pub(crate) copy: BufferCopy,
    pub(crate) writable: bool,
    /// Taken only by `drop`.
    owner: Option<Box<dyn Send>>,
}

impl Drop for Lent {
    /// The owner may free driver memory, or wait for a lock of the caller's.
    fn drop(&mut self) {
        self.owner.take().into_iter().for_each(drop_later);
    }
}

/// # The caller's own storage
///
/// A buffer can start from memory or a file of yours, with no copy made. That storage is the
/// buffer's copy in its tier: it counts against no budget, and is never evicted.
///
/// The store keeps the `memory` value until that copy ends, and drops it soon after. A copy ends
/// when the buffer is written in another tier, moved out with `move_to`, discarded or dropped. Pass
/// an `Arc`, or [`DeviceMemory::from_raw`](crate::DeviceMemory::from_raw), to keep the memory yours.
/// Nothing is ever written back to it.
impl Store {
    /// A buffer that reads pinned host memory. A write lease on the host fails with
    /// [`Error::ReadOnly`] for as long as that is the buffer's copy.
    pub fn lend_host(&self, memory: impl HostBuffer + Send + 'static) -> Result<Buffer> {
        self.lend_on_host(memory, false)
    }

    /// [`lend_host`](Self::lend_host), where a write lease on the host writes to the memory.
    pub fn lend_host_mut(&self, memory: impl HostBufferMut + Send + 'static) -> Result<Buffer> {
        self.lend_on_host(memory, true)
    }

    /// A buffer that reads device memory, once the work that is queued on `stream` has ended. A
    /// write lease on the device fails with [`Error::ReadOnly`] for as long as that is the buffer's
    /// copy.
    pub fn lend_device(
        &self,
        memory: impl DeviceBuffer + Send + 'static,
        stream: &Stream,
    ) -> Result<Buffer> {
        self.lend_on_device(memory, stream, false)
    }

    /// [`lend_device`](Self::lend_device), where a write lease on the device writes to the memory.
    pub fn lend_device_mut(
        &self,
        memory: impl DeviceBufferMut + Send + 'static,
        stream: &Stream,
    ) -> Result<Buffer> {
        self.lend_on_device(memory, stream, true)
    }

    /// A buffer for each range of a file, which is opened once and only ever read. Each is named
    /// for the file and its range.
    ///
    /// As with a checkpoint, a load fails once the file has changed in place, and a file that is
    /// renamed over or deleted keeps serving its old bytes.
    pub fn lend_file(
        &self,
        path: impl AsRef<Path>,
        ranges: impl IntoIterator<Item = Range<u64>>,
    ) -> Result<Vec<Buffer>> {
        self.runtime().check_process()?;
        let path = &expand_home(path.as_ref())?;
        let (file, size) = open_regular(path)?;
        let check = |range: Range<u64>| {
            let len = range.end.checked_sub(range.start).filter(|_| range.end <= size);
            let len = len.and_then(|len| usize::try_from(len).ok()).ok_or_else(|| {
                let path = path.display();
                Error::Invalid(format!("{range:?} isn't a range of {path}, which has {size} bytes"))
            })?;
            let name = path.file_name().unwrap_or_default().display();
            Ok((format!("{name}[{range:?}]"), range.start, len))
        };
        let ranges = ranges.into_iter().map(check).collect::<Result<Vec<_>>>()?;
        self.file_buffers(file, path, ranges.iter().map(|(name, at, len)| (&**name, *at, *len)))
    }

    fn lend_on_host(
        &self,
        memory: impl HostBuffer + Send + 'static,
        writable: bool,
    ) -> Result<Buffer> {
        let len = memory.len();
        let copy = BufferCopy::in_one_piece(Space::LentHost, address_of(memory.as_ptr()), len);
        let lent = Lent { tier: Tier::Host, copy, writable, owner: Some(Box::new(memory)) };
        self.add_buffer(len, None, Origin::Memory(Box::new(lent)))
    }

    fn lend_on_device(
        &self,
        memory: impl DeviceBuffer + Send + 'static,
        stream: &Stream,
        writable: bool,
    ) -> Result<Buffer> {
        self.runtime().check_process()?;
        self.runtime().check_device(stream.device(), "the stream")?;
        self.runtime().check_device(memory.device(), "the memory")?;
        memory.order_on(stream)?;
        let len = memory.len();
        let copy = BufferCopy::in_one_piece(Space::LentDevice, memory.ptr().addr(), len);
        let lent = Lent { tier: Tier::Device, copy, writable, owner: Some(Box::new(memory)) };
        let buffer = self.add_buffer(len, None, Origin::Memory(Box::new(lent)))?;
        end_on_stream(self.runtime(), vec![buffer.id()], Access::Write, stream);
        Ok(buffer)
    }
}
