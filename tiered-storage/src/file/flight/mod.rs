//! Neighbouring chunks that travel together, and what is done to their bytes.
//!
//! The `unsafe` here rests on three things: the caller lends the items' memory until the job has
//! finished; a job finishes only once its every [`Flight`] is back; and a plan keeps each piece
//! inside both its item and its chunk, and gives no two pieces the same bytes of an item.

mod packing;
mod sifting;

use std::{ops::Range, sync::Arc};

use device_backend::{Address, SpanCopy, Stream, codec::Queued};
use smallvec::SmallVec;

use super::{
    data_file::DataFile,
    engine::Direction,
    file_copy::FileCopy,
    job::JobId,
    memory::IndexedMemory,
    pace::{RUN, Stage, TINY_FLIGHT, TINY_JOB},
    plan::{Chunk, Piece, distance},
    ring::Slots,
    sums::Tally,
};
use crate::{Error, Result};

/// What a job moves, which its flights share with whatever threads work on them.
pub(super) struct Work {
    pub items: Vec<IndexedMemory>,
    pub files: Vec<Arc<DataFile>>,
    pub chunks: Vec<Chunk>,
    pub sums: Sums,
    has_selections: bool,
}

// SAFETY: it is never changed, and its items are only addresses.
unsafe impl Sync for Work {}

/// What a job does about checksums.
pub(super) enum Sums {
    /// A load verifies each item against its copy's checksums. Keeping the copies also keeps their
    /// extents.
    Verify(Vec<FileCopy>),
    /// A spill takes one for each piece.
    Take,
    Tally(Arc<Tally>),
}

impl Work {
    pub(super) fn new(
        items: Vec<IndexedMemory>,
        files: Vec<Arc<DataFile>>,
        chunks: Vec<Chunk>,
        sums: Sums,
    ) -> Self {
        let has_selections = items.iter().any(|it| it.selection().is_some());
        Self { items, files, chunks, sums, has_selections }
    }

    pub(super) fn direction(&self) -> Direction {
        if matches!(self.sums, Sums::Verify(_)) { Direction::Read } else { Direction::Write }
    }
}

/// A run of chunks under way, with the host memory that its I/O uses. That memory mirrors one range
/// of a file. Whatever works on the flight owns it.
pub(super) struct Flight {
    pub job: JobId,
    pub len: usize,
    pub stage: Stage,
    /// `None` until its bytes have been packed or unpacked.
    pub outcome: Option<Result<()>>,
    /// A spill's, one for each piece.
    pub sums: SmallVec<[u32; RUN]>,
    /// `None` for a flight that is moved in place.
    pub slots: Option<Slots>,
    work: Arc<Work>,
    chunks: Range<usize>,
    ptr: *mut u8,
    /// What producers have put on the stream for it.
    queued: Vec<Queued<()>>,
    /// Whether the rows of a load have been laid end to end, so that it mirrors the file no more.
    is_sifted: bool,
}

// SAFETY: the pointer leads into the flight's own slots, or into pieces that no other flight has.
unsafe impl Send for Flight {}

impl Flight {
    /// # Safety
    ///
    /// The chunks must be a run of `len` bytes that no other flight has. `ptr` must be the start of
    /// enough slots, or for chunks in place that of their pieces.
    pub(super) unsafe fn new(
        job: JobId,
        work: Arc<Work>,
        (chunks, len): (Range<usize>, usize),
        (ptr, slots): (*mut u8, Option<Slots>),
        stage: Stage,
    ) -> Self {
        let (outcome, sums, queued) = Default::default();
        Self { job, len, stage, outcome, sums, slots, work, chunks, ptr, queued, is_sifted: false }
    }

    pub(super) fn ptr(&self) -> *mut u8 {
        self.ptr
    }

    pub(super) fn direction(&self) -> Direction {
        self.work.direction()
    }

    fn chunks(&self) -> &[Chunk] {
        &self.work.chunks[self.chunks.clone()]
    }

    pub(super) fn file(&self) -> &DataFile {
        &self.work.files[self.chunks()[0].file]
    }

    pub(super) fn offset(&self) -> u64 {
        self.chunks()[0].offset
    }

    /// Its pieces, with `in_chunk` counted from the flight's start.
    pub(super) fn pieces(&self) -> impl Iterator<Item = Piece> {
        self.chunks().iter().flat_map(|chunk| {
            let shift = distance(self.offset(), chunk.offset);
            chunk.pieces.iter().map(move |it| Piece { in_chunk: it.in_chunk + shift, ..*it })
        })
    }

    /// The bytes up to the end of the last piece. A file may end anywhere after them.
    pub(super) fn needed(&self) -> usize {
        self.pieces().map(|piece| piece.in_chunk + piece.len).max().unwrap_or(0)
    }

    /// Whether the reactor does better to work on its bytes than to hand it to a core.
    pub(super) fn is_tiny(&self) -> bool {
        self.len <= if self.work.chunks.len() == 1 { TINY_JOB } else { TINY_FLIGHT }
    }

    /// Whether [`process`](Self::process) has more to do than the reactor should.
    pub(super) fn needs_core(&self) -> bool {
        let item = |piece: &Piece| &self.work.items[piece.item];
        match &self.work.sums {
            Sums::Verify(copies) => {
                let has_work = |piece: Piece| {
                    copies[piece.item].checksum(piece.in_item).is_some()
                        || (self.slots.is_some() && item(&piece).has_host())
                };
                !self.is_tiny() && (self.pieces().any(has_work) || self.wants_sifting())
            }
            Sums::Take | Sums::Tally(_) => {
                let is_made_here = |it| item(&it).producer().is_some_and(|it| !it.is_on_device());
                !self.is_tiny() || self.pieces().any(is_made_here)
            }
        }
    }

    /// Its pieces, with those that follow each other in an item as one.
    fn joined(&self) -> SmallVec<[Piece; 2]> {
        let mut joined = SmallVec::<[Piece; 2]>::new();
        for piece in self.pieces() {
            match joined.last_mut() {
                Some(last)
                    if (last.item, last.in_item + last.len, last.in_chunk + last.len)
                        == (piece.item, piece.in_item, piece.in_chunk) =>
                {
                    last.len += piece.len;
                }
                _ => joined.push(piece),
            }
        }
        joined
    }

    /// Queues the flight's copies to the device for a load, or from it for a write. `None` says that
    /// it has none. Otherwise, even after a failure, it must be kept until the stream has passed.
    #[must_use]
    pub(super) fn queue_copies(&mut self, stream: &Stream) -> Option<Result<()>> {
        let (direction, mut spans) = (self.direction(), SmallVec::<[SpanCopy; 2]>::new());
        let mut queued = Vec::new();
        let is_copied = |item: &IndexedMemory| match direction {
            Direction::Read => item.has_device(),
            Direction::Write => !item.has_host(),
        };
        let rows = self.rows_to_copy().filter(|(item, _)| is_copied(item));
        for (item, run) in rows.flat_map(|(item, rows)| rows.runs().map(move |it| (item, it))) {
            let (in_item, len, mut host) = (run.to, run.len, self.ptr.wrapping_add(run.from));
            if let Some(producer) = item.producer().filter(|it| it.is_on_device()) {
                // SAFETY: see the module's comment; such a piece always lies in a slot.
                queued.push(unsafe { producer.queue(stream, in_item..in_item + len, host) });
            }
            let mut add = |at, len| {
                for (device, len) in item.on_device(at, len) {
                    let (dst, src) = match direction {
                        Direction::Read => (Address::Device(device), Address::Host(host)),
                        Direction::Write => (Address::Host(host), Address::Device(device)),
                    };
                    spans.push(SpanCopy { dst, src, len });
                    host = host.wrapping_add(len);
                }
                at + len
            };
            match self.slots {
                Some(_) => add(in_item, len),
                // Host pieces that touch may be pinned apart, and no copy may cross that line.
                None => item.on_host(in_item, len).fold(in_item, |at, (_, len)| add(at, len)),
            };
        }
        self.queued.extend(queued);
        if spans.is_empty() && self.queued.is_empty() {
            return None;
        }
        // A flight in place lies in the item's own host memory, which may not be pinned.
        // SAFETY: see the module's comment; the flight isn't back until the stream has passed.
        let queued = unsafe {
            match self.slots {
                Some(_) => stream.copy_spans_raw(&spans),
                None => spans.iter().try_for_each(|it| stream.copy_raw(it.dst, it.src, it.len)),
            }
        };
        Some(queued.map_err(Error::from))
    }

    /// What came of the producers' work, once the stream has passed it.
    pub(super) fn check_queued(&mut self) -> Result<()> {
        Ok(self.queued.drain(..).try_for_each(Queued::outcome)?)
    }
}
