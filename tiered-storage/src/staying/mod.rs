//! Buffers that stay on the device from pass to pass, and are used there with no further lease.

mod choice;

use std::{cmp::Reverse, mem};

pub use self::choice::{Choice, Item};
use crate::{Buffer, DevicePtr, ReadLease, Result, Store, Stream, Tier, space::footprint};

/// Keeps a buffer at one address on the device, where it may be read and written.
///
/// The buffer keeps its other copies meanwhile, so [`end`](Self::end) moves nothing unless the
/// buffer was written. Before you end or drop this, order all work on the address before the next
/// work of the stream that [`Store::keep`] was given. Dropping it without `end` may lose any write,
/// so do that only if the buffer is never read again.
#[derive(Debug)]
pub struct Kept {
    buffer: Buffer,
    lease: ReadLease,
    stream: Stream,
    fingerprint: u64,
}

impl Kept {
    /// The first byte's address.
    pub fn ptr(&self) -> DevicePtr {
        self.lease.ptr()
    }

    /// The buffer that is kept.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Lets the buffer be evicted again, and returns whether it was written to, which a fingerprint
    /// of its bytes shows. If it was, its other copies are dropped.
    ///
    /// # Errors
    ///
    /// As for a write lease. The buffer is then never evicted, so the write isn't lost.
    pub fn end(self) -> Result<bool> {
        let Self { buffer, lease, stream, fingerprint } = self;
        // SAFETY: the lease ends behind the work on its stream.
        let now = unsafe { stream.fingerprint_raw(lease.ptr(), lease.len()) }.wait();
        if now.is_ok_and(|it| it == fingerprint) {
            return Ok(false);
        }
        let pin = buffer.pin(Tier::Device);
        // The stale copies go while the lease lives. A request that waits for the lease runs as soon
        // as it is dropped, and would take them for current ones.
        let drop_stale = |tier| buffer.runtime().drop_copies([&buffer], tier).wait();
        let dropped = [Tier::Host, Tier::File].into_iter().try_for_each(drop_stale);
        drop(lease);
        dropped.and_then(|()| buffer.write(&stream)).map(|_| true).inspect_err(|_| mem::forget(pin))
    }
}

/// # Buffers that stay
impl Store {
    /// The longest buffer that could be leased on the device now, without waiting for a lease or a
    /// pin to be dropped. It looks at every buffer.
    pub fn longest_lease(&self) -> u64 {
        self.runtime().lock_if_ours().map_or(0, |it| it.longest_unheld())
    }

    /// Keeps as many of the buffers on the device as fit beside one free range of `window` bytes. It
    /// blocks until they have arrived. [`Choice`] says which to ask for.
    ///
    /// A buffer that is on the device already moves only if the window needs its place, so
    /// fragmentation may leave no place for another. That buffer gets `None`, and the window is widened for it if necessary.
    ///
    /// # Errors
    ///
    /// As for [a lease](Buffer#leases). None is then kept.
    pub fn keep(
        &self,
        buffers: &[Buffer],
        window: u64,
        stream: &Stream,
    ) -> Result<Vec<Option<Kept>>> {
        let mut leases = self.place(buffers, window, stream)?;
        let left = buffers.iter().zip(&leases).filter(|(_, lease)| lease.is_none());
        let wider = left.map(|(it, _)| 2 * footprint(it.len() as u64)).max().unwrap_or(0);
        if wider > self.longest_lease() {
            leases.clear();
            leases = self.place(buffers, wider.max(window), stream)?;
        }
        // SAFETY: each lease ends behind the work on its stream.
        let sample = |it: &ReadLease| unsafe { stream.fingerprint_raw(it.ptr(), it.len()) };
        let samples: Vec<_> = leases.iter().map(|it| it.as_ref().map(sample)).collect();
        let kept = buffers.iter().zip(leases).zip(samples).map(|((buffer, lease), sample)| {
            let Some((lease, sample)) = lease.zip(sample) else { return Ok(None) };
            lease.arrived().wait()?;
            let (buffer, stream) = (buffer.clone(), stream.clone());
            Ok(Some(Kept { buffer, lease, stream, fingerprint: sample.wait()? }))
        });
        kept.collect()
    }

    fn place(
        &self,
        buffers: &[Buffer],
        window: u64,
        stream: &Stream,
    ) -> Result<Vec<Option<ReadLease>>> {
        let mut leases: Vec<_> = buffers.iter().map(|_| None).collect();
        let mut lease = |places: &[usize]| -> Result<()> {
            let set = self.acquire(places.iter().map(|&it| &buffers[it]), stream).wait()?;
            places.iter().zip(set.into_leases()).for_each(|(&at, it)| leases[at] = Some(it));
            Ok(())
        };
        let is_there = |at: &usize| buffers[*at].state().is_in(Tier::Device);

        // The window goes where it costs none of the buffers, if there is such a place.
        let mut pins: Vec<_> = buffers.iter().map(|it| it.pin(Tier::Device)).collect();
        if self.longest_lease() < window {
            pins.clear();
        }
        let len = usize::try_from(window.min(self.longest_lease())).unwrap_or(0);
        // With no handle left, its bytes are never written back.
        let _window = self.buffer(len)?.write(stream)?;
        drop(pins);

        let (there, mut left): (Vec<_>, Vec<_>) = (0..buffers.len()).partition(is_there);
        lease(&there)?;
        left.sort_by_key(|&at| Reverse(buffers[at].len()));
        loop {
            let mut room = self.longest_lease();
            let fits = |at: &mut usize| {
                let rest = room.checked_sub(footprint(buffers[*at].len() as u64));
                rest.inspect(|&it| room = it).is_some()
            };
            let mut next: Vec<_> = left.extract_if(.., fits).collect();
            if next.is_empty() {
                return Ok(leases);
            }
            // In their files' order, as far as the caller's is that.
            next.sort_unstable();
            // Unlike a lease, this leaves no copy on the host. If it fails, the lease tells why.
            drop(self.copy_to(next.iter().map(|&it| &buffers[it]), Tier::Device).wait());
            lease(&next)?;
        }
    }
}
