//! How each budget is divided among buffers. Nothing here touches memory.

pub(crate) mod growth;
pub(crate) mod room;
pub(crate) mod slabs;
pub(crate) mod stable;

/// Blocks start at multiples of this, which suits both kernels and direct I/O.
pub(crate) const ALIGNMENT: u64 = 512;

/// The room that `len` bytes take.
pub(crate) fn footprint(len: u64) -> u64 {
    len.checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX)
}

/// A length as an allocator takes it. One that no address space holds stays too long.
pub(crate) fn in_memory(len: u64) -> usize {
    usize::try_from(len).unwrap_or(usize::MAX)
}
