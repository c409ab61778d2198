//! The kernels' argument and the layout of the books. Both must match `kernels/gpu/rows/books.cuh`.

use std::ffi::CStr;

use super::{Gather, IndexType, Shape, Slots, Table};
use crate::{Device, DevicePtr, Error, Result, codec::BLOCK, contract::ability::ROWS};

/// The bytes of the books' counters, or more.
const COUNTERS: usize = 256;
/// The bytes that describe a block, or an extent.
const ENTRY: usize = 16;
/// The books have room for so many more extents than blocks.
const SPARE_EXTENTS: usize = 16;

/// About as many teams as run at once on a large card. Each has a block's loads in flight.
const FETCH_TEAMS: usize = 384;
const SPREAD_TEAMS: usize = 2048;
/// The bytes that a team spreads at a time.
const TILE: usize = 32 << 10;

/// Where the parts of the books start.
pub(super) struct Offsets {
    pub(super) blocks: usize,
    extents: usize,
    stamps: usize,
    places: usize,
    missing: usize,
    pub(super) end: usize,
}

impl Offsets {
    pub(super) fn of(Shape { rows, row_len }: Shape) -> Self {
        let blocks = (rows * row_len).div_ceil(BLOCK);
        let extents = COUNTERS + blocks * ENTRY;
        let stamps = extents + (blocks + SPARE_EXTENTS) * ENTRY;
        let (places, missing, end) = (stamps + 8 * rows, stamps + 12 * rows, stamps + 16 * rows);
        Self { blocks: COUNTERS, extents, stamps, places, missing, end }
    }
}

/// The bytes of the list of slots in order of use, which lies before the slots' own bytes.
pub(super) fn order_len(slots: usize) -> usize {
    (4 * slots).next_multiple_of(256)
}

/// The books' entries for the blocks, and then for the extents.
pub(super) fn entries(device: &Device, shape: Shape, table: &Table) -> Result<Vec<u8>> {
    let (len, extents) = (shape.rows * shape.row_len, &table.extents);
    let (stored, blocks) = (extents.iter().map(|it| it.1).sum::<usize>(), len.div_ceil(BLOCK));
    let lens = table.layout.as_ref().map_or((len, len), |it| (it.plain_len(), it.stored_len()));
    if lens != (len, stored) {
        return Err(Error::Invalid(format!("{stored} stored bytes aren't a table of {len}")));
    }
    let is_aligned = extents.iter().all(|it| it.0.is_multiple_of(16))
        && extents.iter().rev().skip(1).all(|it| it.1.is_multiple_of(16));
    if !is_aligned || extents.len() > blocks + SPARE_EXTENTS {
        let reason = format!("the table's {} pieces are too small, or misaligned", extents.len());
        return Err(Error::Unsupported { ability: ROWS, reason });
    }

    let (mut ends, mut end) = (Vec::new(), 0);
    for &(host, len) in extents {
        let address = device.backend().address_of_pinned(DevicePtr::new(host).as_ptr())?;
        ends.push([end + len as u64, address.addr().wrapping_sub(end)]);
        end += len as u64;
    }
    let block = |number: usize| {
        let (start, len) = match &table.layout {
            Some(it) if number < it.blocks() => {
                (it.start(number), it.start(number + 1) - it.start(number))
            }
            Some(it) => (it.start(number), BLOCK),
            None => (number * BLOCK, BLOCK),
        };
        let first_extent = ends.partition_point(|&[end, _]| end <= start as u64);
        [start as u64, len as u64 | (first_extent as u64) << 32]
    };
    let words = (0..blocks).map(block).chain(ends.iter().copied()).flatten();
    Ok(words.flat_map(u64::to_le_bytes).collect())
}

/// The argument of all three kernels.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct RowCall {
    indices: DevicePtr,
    pub(super) out: DevicePtr,
    books: DevicePtr,
    stamps: DevicePtr,
    places: DevicePtr,
    missing: DevicePtr,
    blocks: DevicePtr,
    extents: DevicePtr,
    order: DevicePtr,
    slot_bytes: DevicePtr,
    tally: DevicePtr,
    mishaps: DevicePtr,
    row_len: usize,
    generation: u64,
    count: u32,
    rows: u32,
    slots: u32,
    row_blocks: u32,
    is_wide: u32,
    skips_negative: u32,
}

impl RowCall {
    /// The kernels' names, in the order in which they run.
    pub const NAMES: [&'static CStr; 3] = [c"rows_look_up", c"rows_fetch", c"rows_spread"];
    /// The threads of a team.
    pub const THREADS: u32 = 256;

    pub(super) fn new(
        shape: Shape,
        books: DevicePtr,
        slots: Slots,
        gather: &Gather,
        [tally, mishaps]: [DevicePtr; 2],
    ) -> Self {
        let (offsets, row_len) = (Offsets::of(shape), shape.row_len);
        // Rows start at multiples of this within their blocks.
        let step = 1 << (row_len | BLOCK).trailing_zeros();
        Self {
            indices: gather.indices,
            out: gather.out,
            books,
            stamps: books.add(offsets.stamps),
            places: books.add(offsets.places),
            missing: books.add(offsets.missing),
            blocks: books.add(offsets.blocks),
            extents: books.add(offsets.extents),
            order: slots.memory,
            slot_bytes: slots.at(0, shape),
            tally,
            mishaps,
            row_len,
            generation: slots.generation,
            count: narrow(gather.count),
            rows: narrow(shape.rows),
            slots: narrow(slots.count),
            row_blocks: narrow((BLOCK - step + row_len).div_ceil(BLOCK)),
            is_wide: (gather.index_type == IndexType::I64).into(),
            skips_negative: gather.skip_negative.into(),
        }
    }

    /// The teams of each kernel.
    pub(super) fn teams(&self) -> [u32; 3] {
        let parts = self.count.min(self.rows) as usize * self.row_blocks as usize;
        let tiles = self.count as usize * self.row_len.div_ceil(TILE);
        [1, parts.min(FETCH_TEAMS), tiles.min(SPREAD_TEAMS)].map(narrow)
    }
}

fn narrow(number: usize) -> u32 {
    u32::try_from(number).expect("the shape and the call have been checked")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_embedded_kernels_take_our_argument_and_use_no_read_only_cache() {
        let ptx = include_str!("../kernels/gpu/rows.ptx");
        for name in RowCall::NAMES {
            let parameter = format!("{}_param_0[{}]", name.to_string_lossy(), size_of::<RowCall>());
            assert!(ptx.contains(&parameter), "{parameter}");
        }
        assert_eq!(ptx.matches(&format!(".maxntid {}, 1, 1", RowCall::THREADS)).count(), 3);
        assert!(!ptx.contains(".local") && !ptx.contains("ld.global.nc"));
    }
}
