//! A buffer that the peers can reach.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    ptr::{self, NonNull},
    sync::Arc,
};

use super::{HUGE_PAGE, Heap};
use crate::{Error, Pod, Result, error::require};

/// The alignment of every buffer, in bytes.
const ALIGNMENT: usize = 256;

/// The offset at which a rank's buffer starts in its allocation. A reduction reads all ranks' buffers at the
/// same index, and different offsets keep those bytes from all falling into one cache set.
///
/// The distance between ranks was chosen by measurement. With a page or two, Intel's stride prefetcher takes
/// lines from the next rank's part. With 64 KiB plus a few lines, accesses collide in AMD's first-level
/// cache. Either doubles the time of some calls.
fn skew(rank: usize, bytes: usize) -> usize {
    rank % 16 * if bytes < HUGE_PAGE { 3 * ALIGNMENT } else { (64 << 10) + 9 * ALIGNMENT }
}

/// A slice in memory that the ranks of one group share, aligned to 256 bytes. See
/// [`Group::alloc`](crate::Group::alloc).
///
/// Peers access the buffer only during a collective that it is passed to. It stays valid after its
/// group has been dropped, and other groups treat it as ordinary memory. A forked child shares the
/// memory with its parent.
pub struct GroupBuffer<T> {
    elements: NonNull<[T]>,
    /// The heap, and the address that it allocated. An empty buffer has neither.
    heap: Option<(Arc<Heap>, usize)>,
}

// SAFETY: it owns its elements, as a `Box` does.
unsafe impl<T: Send> Send for GroupBuffer<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for GroupBuffer<T> {}

impl<T: Pod> GroupBuffer<T> {
    pub(crate) fn new(heap: &Arc<Heap>, len: usize) -> Result<Self> {
        let (size, alignment) = (size_of::<T>(), align_of::<T>());
        require!(
            alignment <= ALIGNMENT,
            "a group buffer is aligned to {ALIGNMENT}, not {alignment}"
        );
        let bytes = len.checked_mul(size).filter(|&bytes| bytes < isize::MAX.cast_unsigned());
        let bytes = bytes.ok_or_else(|| {
            Error::Invalid(format!("{len} elements of {size} bytes are more than an address space"))
        })?;
        if bytes == 0 {
            let start =
                NonNull::new(ptr::without_provenance_mut(ALIGNMENT)).unwrap_or(NonNull::dangling());
            return Ok(Self { elements: NonNull::slice_from_raw_parts(start, len), heap: None });
        }
        let skew = skew(heap.rank, bytes);
        let address = heap.alloc(skew + bytes).map_err(|error| match error {
            Error::OutOfMemory { place, free, .. } => {
                Error::OutOfMemory { asked: bytes as u64, place, free }
            }
            other => other,
        })?;
        // SAFETY: an address inside a mapping isn't null.
        let start =
            unsafe { NonNull::new_unchecked(ptr::with_exposed_provenance_mut(address + skew)) };
        let elements = NonNull::slice_from_raw_parts(start, len);
        Ok(Self { elements, heap: Some((heap.clone(), address)) })
    }
}

impl<T> Deref for GroupBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the elements are mapped, aligned and `Pod`. Peers write only while a call has a `&mut` to
        // them.
        unsafe { self.elements.as_ref() }
    }
}

impl<T> DerefMut for GroupBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and peers read only while a call borrows the buffer.
        unsafe { self.elements.as_mut() }
    }
}

impl<T> AsRef<[T]> for GroupBuffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T> AsMut<[T]> for GroupBuffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T> Drop for GroupBuffer<T> {
    fn drop(&mut self) {
        if let Some((heap, address)) = &self.heap {
            heap.free(*address);
        }
    }
}

impl<T> fmt::Debug for GroupBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GroupBuffer").field("len", &self.len()).finish()
    }
}
