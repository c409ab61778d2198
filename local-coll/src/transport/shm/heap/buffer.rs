//! A buffer that the peers can reach.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    ptr::{self, NonNull},
    sync::Arc,
};

use super::{HUGE_PAGE, Heap};
use crate::{Error, Pod, Result, error::require};

/// What every buffer is aligned to.
const ALIGNMENT: usize = 256;

/// A reduction goes through all ranks' buffers at the same offset. Each rank starts its own a little
/// further in, so that those bytes don't all fall into one set of a cache.
///
/// The step is measured. One of a page or two has Intel's stride prefetcher take lines from the next
/// rank's part, and one of 64 KiB and a few lines collides in AMD's first-level cache. Either
/// doubles the time of some calls.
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
        // SAFETY: they are mapped, aligned and plain, and peers write only under a `&mut`.
        unsafe { self.elements.as_ref() }
    }
}

impl<T> DerefMut for GroupBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and peers read only under another borrow.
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
