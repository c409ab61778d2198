//! The device's side of a row cache, which `tiered-storage` builds on. It isn't part of the public API.
//!
//! A *table* of equally long rows lies in pinned memory, plain or coded. A *gather* copies the rows
//! that some indices name to device memory, and keeps the most recently used in *slots*. The *books*
//! are the cache's metadata, which record the slot of each row. On a GPU they lie in device memory, and
//! three kernels do all the work.

mod arguments;
mod fetcher;
mod lru;
mod on_host;
mod reports;
#[cfg(test)]
mod tests;
mod trial;

use std::sync::Arc;

use crate::{DevicePtr, Error, Result, codec::Layout};
pub use arguments::RowCall;
pub use fetcher::{Fetcher, Fetching};
pub use lru::{Lru, Miss, Plan, Source};
pub use reports::{Mishap, Mishaps, RowStats, Tally};

/// The kernels count rows and indices in 31 bits.
const MOST: usize = (1 << 31) - 1;

/// How many rows a table has, and how long they are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    rows: usize,
    row_len: usize,
}

impl Shape {
    /// Refuses an empty table, and one that is too large.
    pub fn new(rows: usize, row_len: usize) -> Result<Self> {
        let len = rows.checked_mul(row_len).filter(|len| (1..1 << 46).contains(len));
        if len.is_some() && rows <= MOST {
            return Ok(Self { rows, row_len });
        }
        Err(Error::Invalid(format!(
            "a row cache can't have {rows} rows of {row_len} bytes: it takes 1 to {MOST} rows of at \
             least one byte, and less than 64 TiB in all"
        )))
    }

    /// The number of rows.
    pub fn rows(self) -> usize {
        self.rows
    }

    /// The bytes of each.
    pub fn row_len(self) -> usize {
        self.row_len
    }

    /// The device memory that the books take.
    pub fn books_len(self) -> usize {
        arguments::Offsets::of(self).end
    }

    /// The device memory that so many slots take. They must be no more than the rows.
    pub fn slots_len(self, slots: usize) -> usize {
        arguments::order_len(slots) + slots * self.row_len
    }

    /// Rejects a gather that is too large, has a null address, or has misaligned indices.
    pub fn check(self, gather: &Gather) -> Result<()> {
        let &Gather { indices, count, index_type, out, .. } = gather;
        let problem = if count > MOST || count.checked_mul(self.row_len).is_none() {
            format!("can't gather {count} rows of {} bytes in one call", self.row_len)
        } else if count > 0 && (indices.addr() == 0 || out.addr() == 0) {
            format!("can't gather {count} rows with a null address")
        } else if !indices.addr().is_multiple_of(index_type.size() as u64) {
            format!("indices of {} bytes must be aligned, unlike {indices:?}", index_type.size())
        } else {
            return Ok(());
        };
        Err(Error::Invalid(problem))
    }
}

/// The type of a gather's indices.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IndexType {
    /// `i32`
    I32,
    /// `i64`
    I64,
}

impl IndexType {
    /// The bytes of one index.
    pub fn size(self) -> usize {
        match self {
            Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// The indices that these bytes hold.
    pub fn parse(self, bytes: &[u8]) -> Vec<i64> {
        match self {
            Self::I32 => {
                bytes.as_chunks().0.iter().map(|&it| i32::from_ne_bytes(it).into()).collect()
            }
            Self::I64 => bytes.as_chunks().0.iter().map(|&it| i64::from_ne_bytes(it)).collect(),
        }
    }
}

/// One gather on raw addresses: row `indices[i]` goes to `out + i * row_len`.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Gather {
    /// The first index, in device memory.
    pub indices: DevicePtr,
    /// Their type.
    pub index_type: IndexType,
    /// How many there are.
    pub count: usize,
    /// Device memory for that many rows.
    pub out: DevicePtr,
    /// Whether an index of -1 leaves its row of `out` as it is, instead of being out of range.
    pub skip_negative: bool,
}

impl Gather {
    /// A gather in which every index must name a row.
    pub fn new(indices: DevicePtr, index_type: IndexType, count: usize, out: DevicePtr) -> Self {
        Self { indices, index_type, count, out, skip_negative: false }
    }

    /// Sets [`skip_negative`](field@Self::skip_negative).
    #[must_use]
    pub fn skip_negative(self, skip_negative: bool) -> Self {
        Self { skip_negative, ..self }
    }
}

/// A table's stored bytes in pinned memory.
#[derive(Debug, Clone)]
pub struct Table {
    /// The host's address and the length of each piece. End to end, they are the stored bytes.
    pub extents: Vec<(u64, usize)>,
    /// The layout of the coded bytes, or `None` if the table is plain.
    pub layout: Option<Arc<Layout>>,
}

/// The slots that a gather uses.
#[derive(Debug, Clone, Copy)]
pub struct Slots {
    /// [`Shape::slots_len`] bytes, aligned to 256.
    pub memory: DevicePtr,
    /// How many there are.
    pub count: usize,
    /// This must change whenever `memory` or `count` does, or the memory is used for something else.
    /// The next gather then treats the slots as empty.
    pub generation: u64,
}

impl Slots {
    /// The address of a slot's bytes.
    pub fn at(self, slot: usize, shape: Shape) -> DevicePtr {
        self.memory.add(arguments::order_len(self.count) + slot * shape.row_len)
    }
}
