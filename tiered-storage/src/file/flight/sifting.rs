//! The rows that a load takes from a flight. Its `unsafe` rests on what the parent module's does.

use std::slice;

use super::Flight;
use crate::file::{memory::IndexedMemory, rows::Rows};

/// A core moves runs that are shorter than this on average together, for less than it would cost to
/// upload each by itself.
const SHORT: usize = 8 << 10;
/// So few copies are quick, however short.
const FEW: usize = 16;

impl Flight {
    /// Its items' bytes, each with `from` counted from the flight's start.
    fn rows(&self) -> impl Iterator<Item = (&IndexedMemory, Rows)> {
        self.joined().into_iter().flat_map(|piece| {
            let item = &self.work.items[piece.item];
            let shift = move |it: Rows| (item, Rows { from: piece.in_chunk + it.from, ..it });
            item.rows(piece.in_item, piece.len).map(shift)
        })
    }

    /// Its items' bytes, as they lie in the flight now.
    pub(super) fn rows_to_copy(&self) -> impl Iterator<Item = (&IndexedMemory, Rows)> {
        self.rows().scan(0, |packed, (item, rows)| {
            let moved = if self.is_sifted { rows.packed_at(*packed) } else { rows };
            *packed += rows.bytes();
            Some((item, moved))
        })
    }

    /// Whether [`sift`](Self::sift) has work to do.
    pub(super) fn wants_sifting(&self) -> bool {
        if !self.work.has_selections || self.slots.is_none() {
            return false;
        }
        let (mut bytes, mut saved) = (0, 0);
        for (item, rows) in self.rows() {
            bytes += rows.bytes();
            saved += if item.has_device() { rows.count - rows.packed_at(0).count } else { 0 };
        }
        // Items that take the same bytes may have more of them than the flight has room for.
        saved > FEW.max(bytes / SHORT) && bytes <= self.len
    }

    /// Lays the rows of a load that has been unpacked end to end, if that spares many uploads.
    pub(in crate::file) fn sift(&mut self) {
        self.is_sifted = self.wants_sifting();
        if !self.is_sifted {
            return;
        }
        // SAFETY: see the module's comment; the flight has slots, and its read has ended.
        let bytes = unsafe { slice::from_raw_parts_mut(self.ptr, self.len) };
        let follows = |end, (_, rows): (_, Rows)| (end <= rows.from).then(|| rows.source().end);
        let runs = self.rows().flat_map(|(_, rows)| rows.runs());
        if self.rows().try_fold(0, follows).is_some() {
            runs.fold(0, |at, run| {
                bytes.copy_within(run.source(), at);
                at + run.len
            });
        } else {
            // Rows that lie among each other would be overwritten before their turn.
            let mut packed = Vec::with_capacity(self.len);
            runs.for_each(|run| packed.extend_from_slice(&bytes[run.source()]));
            bytes[..packed.len()].copy_from_slice(&packed);
        }
    }
}
