//! The CPU's work on a flight's bytes. Its `unsafe` rests on what the parent module's does.

use std::{ptr, slice};

use crc32fast::Hasher;
use smallvec::SmallVec;

use super::{Flight, Sums};
use crate::{
    Result,
    error::contained,
    file::{
        engine::Direction,
        memory::IndexedMemory,
        pace::{RUN, STEP},
        plan::Piece,
        rows::Rows,
    },
};

impl Flight {
    /// Does the CPU's work between the flight's two hops, and sets its outcome.
    pub(in crate::file) fn process(&mut self) {
        let outcome = contained(|| match self.direction() {
            Direction::Read => {
                let mut unpacker = self.unpacker();
                let mut ends = (STEP..self.len + STEP).step_by(STEP);
                // SAFETY: the read has ended, and covered every piece.
                let outcome = ends.try_for_each(|end| unsafe { unpacker.advance(end) });
                drop(unpacker);
                outcome.map(|()| self.sift())
            }
            Direction::Write => self.pack().map(|sums| self.sums = sums),
        });
        self.outcome = Some(outcome);
    }

    pub(in crate::file) fn unpacker(&self) -> Unpacker<'_, impl Iterator<Item = Piece>> {
        let mut pieces = self.pieces();
        Unpacker { flight: self, piece: pieces.next(), pieces, done: 0, sum: Hasher::new() }
    }

    /// Readies the flight for its write, once its downloads have ended: adds the items that are in
    /// host memory, takes checksums, and clears the padding, which holds an earlier flight's bytes.
    fn pack(&self) -> Result<SmallVec<[u32; RUN]>> {
        let (mut sums, mut pieces) = (SmallVec::new(), self.pieces().peekable());
        while let Some(Piece { item, in_item, in_chunk, len }) = pieces.next() {
            let (item, start) = (&self.work.items[item], self.ptr.wrapping_add(in_chunk));
            if let Some(producer) = item.producer().filter(|it| !it.is_on_device()) {
                // SAFETY: see the module's comment; such a piece always lies in a slot.
                unsafe {
                    producer.write(in_item..in_item + len, slice::from_raw_parts_mut(start, len))
                }?;
            }
            let mut sum = Hasher::new();
            for (at, len) in (0..len).step_by(STEP).map(|at| (at, STEP.min(len - at))) {
                let mut to = start.wrapping_add(at);
                for (host, len) in item.on_host(in_item + at, len).filter(|_| self.slots.is_some())
                {
                    // SAFETY: see the module's comment; a slot overlaps no item.
                    unsafe { ptr::copy_nonoverlapping(host, to, len) };
                    to = to.wrapping_add(len);
                }
                // SAFETY: see the module's comment; nothing writes to these bytes any more.
                let bytes = unsafe { slice::from_raw_parts(start.add(at), len) };
                match &self.work.sums {
                    Sums::Tally(tally) => tally.add(self.offset() + (in_chunk + at) as u64, bytes),
                    _ => sum.update(bytes),
                }
            }
            sums.push(sum.finalize());
            let padding = pieces.peek().map_or(self.len, |next| next.in_chunk) - in_chunk - len;
            // SAFETY: extents are disjoint, so no piece lies there, and a flight in place has none.
            unsafe { start.add(len).write_bytes(0, padding) };
        }
        Ok(sums)
    }
}

/// # Safety
///
/// The rows' targets in the item's host memory must be the caller's to write.
unsafe fn copy_to_host(bytes: &[u8], rows: Rows, item: &IndexedMemory) {
    let target = rows.target();
    let mut parts = item.on_host(target.start, target.len());
    if let Some((start, _)) = parts.next().filter(|it| it.1 == target.len()) {
        for run in rows.runs() {
            let (from, to) = (bytes[run.source()].as_ptr(), start.wrapping_add(run.to - rows.to));
            // SAFETY: the caller's promise.
            unsafe { to.copy_from_nonoverlapping(from, run.len) };
        }
        return;
    }
    for run in rows.runs() {
        let mut bytes = &bytes[run.source()];
        for (host, len) in item.on_host(run.to, run.len) {
            // SAFETY: the caller's promise.
            unsafe { host.copy_from_nonoverlapping(bytes[..len].as_ptr(), len) };
            bytes = &bytes[len..];
        }
    }
}

/// Verifies the bytes of a load as they arrive, and copies them to the items in host memory.
pub(in crate::file) struct Unpacker<'a, I> {
    flight: &'a Flight,
    piece: Option<Piece>,
    pieces: I,
    /// How much of `piece` it has been through, and the checksum of that.
    done: usize,
    sum: Hasher,
}

impl<I: Iterator<Item = Piece>> Unpacker<'_, I> {
    /// # Safety
    ///
    /// Every piece's bytes before byte `end` of the flight must have been read.
    pub(in crate::file) unsafe fn advance(&mut self, end: usize) -> Result<()> {
        let Flight { work, ptr, slots, .. } = self.flight;
        let Sums::Verify(copies) = &work.sums else { return Ok(()) };
        while let Some(piece) = self.piece {
            let from = piece.in_chunk + self.done;
            let len = end.saturating_sub(from).min(piece.len - self.done);
            // SAFETY: see the module's comment, and the caller's promise.
            let bytes = unsafe { slice::from_raw_parts(ptr.add(from), len) };
            let copy = &copies[piece.item];
            if copy.checksum(piece.in_item).is_some() {
                self.sum.update(bytes);
            }
            let item = &work.items[piece.item];
            if slots.is_some() && item.has_host() {
                for rows in item.rows(piece.in_item + self.done, len) {
                    // SAFETY: see the module's comment; a slot overlaps no item.
                    unsafe { copy_to_host(bytes, rows, item) };
                }
            }
            self.done += len;
            if self.done < piece.len {
                break;
            }
            copy.verify(piece.in_item, self.sum.clone().finalize())?;
            self.sum.reset();
            (self.piece, self.done) = (self.pieces.next(), 0);
        }
        Ok(())
    }
}
