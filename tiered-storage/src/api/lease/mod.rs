//! Leases: the only way to a buffer's address.

mod held;
mod set;
mod single;

use device_backend::Stream;

use self::held::Held;
pub(crate) use self::held::end_on_stream;
pub use self::{
    set::{LeaseSet, Member, WriteLeaseSet},
    single::{HostReadLease, HostWriteLease, ReadLease, WriteLease},
};
use crate::{Buffer, Pending, Result, scheduler::Via, state::Access};

/// # Leases
///
/// A lease brings the buffer to its tier if need be, and keeps it there. It resolves once every
/// disk and checksum step has succeeded; only a device copy may still be pending, and the stream
/// waits for that. Readers share a buffer. A writer has it alone, and makes its other copies stale.
/// A buffer with no data can't be read, and is zeroed for a writer.
///
/// A request that conflicts with other leases waits for at most the store's
/// [`lease_timeout`](crate::StoreBuilder::lease_timeout).
///
/// # Errors
///
/// | [`Error`](crate::Error) | When |
/// |---|---|
/// | `TooLarge` | The buffer can never fit the tier's budget |
/// | `NoRoom`, `Leased` | Other leases or pins were in the way until the timeout |
/// | `Empty` | A reader finds no data |
/// | `ReadOnly` | A writer finds memory that was lent for reading |
/// | `NoSpillDir`, `DiskFull` | A buffer had to be evicted to make room, and couldn't be spilled |
/// | `Io`, `Corrupt`, `FileChanged`, `Device` | A move failed. The buffer is still where it was |
impl Buffer {
    /// Leases the buffer on the device for reading, ordered on `stream`.
    ///
    /// # Errors
    ///
    /// As for [every lease](Self#leases).
    pub fn read(&self, stream: &Stream) -> Result<ReadLease> {
        self.read_async(stream).wait()
    }

    /// Leases the buffer on the device for writing, ordered on `stream`.
    ///
    /// # Errors
    ///
    /// As for [every lease](Self#leases).
    pub fn write(&self, stream: &Stream) -> Result<WriteLease> {
        self.write_async(stream).wait()
    }

    /// As [`write`](Self::write), but a buffer with no data isn't zeroed first.
    pub(crate) fn write_uninit(&self, stream: &Stream) -> Result<WriteLease> {
        let (stream, via) = (Some(stream), Some(Via::Nothing));
        Held::request_via(self.runtime(), [self], Access::Write, stream, via, WriteLease).wait()
    }

    /// Leases the buffer on the host for reading.
    ///
    /// # Errors
    ///
    /// As for [every lease](Self#leases).
    pub fn read_host(&self) -> Result<HostReadLease> {
        self.read_host_async().wait()
    }

    /// Leases the buffer on the host for writing.
    ///
    /// # Errors
    ///
    /// As for [every lease](Self#leases).
    pub fn write_host(&self) -> Result<HostWriteLease> {
        self.write_host_async().wait()
    }

    /// [`read`](Self::read), without blocking.
    pub fn read_async(&self, stream: &Stream) -> Pending<ReadLease> {
        Held::request(self.runtime(), [self], Access::Read, Some(stream), ReadLease)
    }

    /// [`write`](Self::write), without blocking.
    pub fn write_async(&self, stream: &Stream) -> Pending<WriteLease> {
        Held::request(self.runtime(), [self], Access::Write, Some(stream), WriteLease)
    }

    /// [`read_host`](Self::read_host), without blocking.
    pub fn read_host_async(&self) -> Pending<HostReadLease> {
        Held::request(self.runtime(), [self], Access::Read, None, HostReadLease)
    }

    /// [`write_host`](Self::write_host), without blocking.
    pub fn write_host_async(&self) -> Pending<HostWriteLease> {
        Held::request(self.runtime(), [self], Access::Write, None, HostWriteLease)
    }
}
