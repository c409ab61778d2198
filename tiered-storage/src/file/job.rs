//! One call to `load`, `spill` or `write`, and what is done to the bytes of each of its chunks.
//!
//! The `unsafe` here rests on three things: the caller lends the items' memory
//! until the job has finished; a job finishes only once its every [`Flight`] is back; and a plan
//! keeps each piece inside both its item and its chunk.

use std::{collections::HashSet, io, ptr, slice, sync::Arc};

use device_backend::{Address, SpanCopy, Stream, codec::Queued};

use super::{
    CHUNK, Done, Memory, TargetFile,
    data_file::DataFile,
    direct::Task,
    engine::{Direction, Op},
    file_copy::{Checksums, FileCopy},
    layout::lay_out,
    memory::IndexedMemory,
    plan::{self, Chunk, Limits},
    ring::{Ring, Slot},
    spill::{self, Spill, Stripes},
    sums::Tally,
};
use crate::{Error, Result};

const READS: Limits = Limits { chunk: CHUNK, in_place: 128 << 10, gap: 32 << 10 };
const WRITES: Limits = Limits { gap: 0, ..READS };

pub(super) type JobId = u64;

/// A chunk under way, with the host memory that its I/O uses. Whatever works on the chunk owns it.
#[derive(Debug)]
pub(super) struct Flight {
    pub job: JobId,
    pub len: usize,
    chunk: usize,
    ptr: *mut u8,
    /// `None` for a chunk that is moved in place.
    slot: Option<Slot>,
    /// What producers have put on the stream for it.
    queued: Vec<Queued<()>>,
}

// SAFETY: the pointer leads into the flight's own slot, or into a piece that no other flight has.
unsafe impl Send for Flight {}

impl Flight {
    pub(super) fn ptr(&self) -> *mut u8 {
        self.ptr
    }

    #[cfg(test)]
    pub(super) fn segment(&self) -> Option<&Arc<device_backend::PinnedMemory>> {
        self.slot.as_ref().map(|slot| &slot._memory)
    }
}

pub(super) struct Job {
    kind: Kind,
    items: Vec<IndexedMemory>,
    files: Vec<Arc<DataFile>>,
    chunks: Vec<Chunk>,
    begun: usize,
    in_flight: usize,
    error: Option<Error>,
}

/// The file side of each item. Holding it keeps extents from being reused under the job's I/O.
enum Kind {
    Load { copies: Vec<FileCopy>, done: Done<()> },
    Spill { written: Vec<(Stripes, Checksums)>, done: Done<Vec<FileCopy>> },
    Write { tally: Arc<Tally>, done: Done<()> },
}

impl Job {
    pub(super) fn load(items: Vec<(FileCopy, Memory)>, done: Done<()>) -> Self {
        let (copies, items): (Vec<_>, Vec<_>) =
            items.into_iter().map(|(copy, memory)| (copy, IndexedMemory::new(memory))).unzip();
        let error = copies.iter().zip(&items).find_map(|(copy, item)| check_item(copy, item).err());
        let (files, chunks) = match error {
            None => lay_out(&items, |item, at| copies[item].locate(at), READS),
            Some(_) => Default::default(),
        };
        let kind = Kind::Load { copies, done };
        Self { kind, items, files, chunks, begun: 0, in_flight: 0, error }
    }

    pub(super) fn spill(items: Vec<Memory>, spill: &Arc<Spill>, done: Done<Vec<FileCopy>>) -> Self {
        let items: Vec<_> = items.into_iter().map(IndexedMemory::new).collect();
        let lens: Vec<usize> = items.iter().map(IndexedMemory::len).collect();
        let (rooms, error) = match spill.reserve(&lens) {
            Ok(rooms) => (rooms, None),
            Err(error) => (Vec::new(), Some(error)),
        };
        let (files, chunks) = lay_out(&items, |item, at| rooms.get(item)?.locate(at), WRITES);
        let blanks = lens.iter().map(|len| Checksums::from_elem(0, len.div_ceil(CHUNK)));
        let kind = Kind::Spill { written: rooms.into_iter().zip(blanks).collect(), done };
        Self { kind, items, files, chunks, begun: 0, in_flight: 0, error }
    }

    pub(super) fn write(
        items: Vec<Memory>,
        TargetFile { data: file, tally, .. }: TargetFile,
        offset: u64,
        done: Done<()>,
    ) -> Self {
        let items: Vec<_> = items.into_iter().map(IndexedMemory::new).collect();
        let lens: Vec<usize> = items.iter().map(IndexedMemory::len).collect();
        let chunks = plan::end_to_end(offset, &lens, file.alignment().block, CHUNK);
        let kind = Kind::Write { tally, done };
        Self { kind, items, files: vec![file], chunks, begun: 0, in_flight: 0, error: None }
    }

    pub(super) fn direction(&self) -> Direction {
        match self.kind {
            Kind::Load { .. } => Direction::Read,
            Kind::Spill { .. } | Kind::Write { .. } => Direction::Write,
        }
    }

    /// The whole job as calls that the device makes itself, unless the host must see its bytes.
    pub(super) fn direct_tasks(&self) -> Option<Vec<Task>> {
        let needs_host = match &self.kind {
            Kind::Load { copies, .. } => copies.iter().any(|copy| copy.checksum(0).is_some()),
            Kind::Spill { .. } => false,
            Kind::Write { .. } => true,
        };
        if needs_host
            || self.items.iter().any(|item| item.has_host() || item.producer().is_some())
            || self.files.iter().any(|file| file.for_device().is_none())
        {
            return None;
        }
        let mut tasks = Vec::new();
        for (chunk, piece) in
            self.chunks.iter().flat_map(|it| it.pieces.iter().map(move |piece| (it, piece)))
        {
            let mut offset = chunk.offset + piece.in_chunk as u64;
            for (ptr, len) in self.items[piece.item].on_device(piece.in_item, piece.len) {
                let file = Arc::clone(&self.files[chunk.file]);
                // SAFETY: see the module's comment; the job waits for its tasks as for flights.
                tasks.push(unsafe { Task::new(self.direction(), file, offset, ptr, len) });
                offset += len as u64;
            }
        }
        Some(tasks)
    }

    /// Every one of its direct tasks has succeeded.
    pub(super) fn finish_directly(mut self) {
        if let Kind::Spill { written, .. } = &mut self.kind {
            written.iter_mut().for_each(|(_, checksums)| checksums.clear());
        }
        self.finish();
    }

    pub(super) fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    pub(super) fn has_more(&self) -> bool {
        !self.has_failed() && self.begun < self.chunks.len()
    }

    pub(super) fn needs_ring(&self) -> bool {
        self.chunks[self.begun..].iter().any(|chunk| !chunk.in_place)
    }

    pub(super) fn is_over(&self) -> bool {
        !self.has_more() && self.in_flight == 0
    }

    /// Starts the next chunk, unless it needs a slot and none is free.
    pub(super) fn begin(&mut self, id: JobId, ring: &mut Ring, warm: bool) -> Option<Flight> {
        let chunk = &self.chunks[self.begun];
        let first = chunk.pieces[0];
        let (ptr, slot) = match self.items[first.item].host_run(first.in_item, first.len) {
            Some(host) if chunk.in_place => (host, None),
            _ => ring.take(warm).map(|slot| (slot.ptr(), Some(slot)))?,
        };
        let flight =
            Flight { job: id, len: chunk.len, chunk: self.begun, ptr, slot, queued: Vec::new() };
        self.begun += 1;
        self.in_flight += 1;
        Some(flight)
    }

    /// Takes back a chunk that no I/O or copy touches any more.
    pub(super) fn end(&mut self, flight: Flight, ring: &mut Ring) {
        self.in_flight -= 1;
        if let Some(slot) = flight.slot {
            ring.put(slot);
        }
    }

    /// Starts no more chunks. The first error is the one that is reported.
    pub(super) fn fail(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }

    pub(super) fn fail_io(&mut self, flight: &Flight, error: io::Error) {
        let file = &self.files[self.chunks[flight.chunk].file];
        self.fail(match self.direction() {
            Direction::Read => Error::io("read", file.path(), error),
            Direction::Write => spill::write_error(file, total_len(&self.items), error),
        });
    }

    pub(super) fn op(&self, flight: Flight) -> Op {
        let chunk = &self.chunks[flight.chunk];
        // SAFETY: a slot holds any chunk, and a chunk in place is exactly its one piece.
        unsafe { Op::new(self.direction(), Arc::clone(&self.files[chunk.file]), chunk, flight) }
    }

    /// Queues the chunk's copies to the device for a load, or from it for a spill. Returns whether
    /// it has any. If so, even after a failure, the flight must be kept until the stream passes.
    #[must_use]
    pub(super) fn queue_copies(&mut self, flight: &mut Flight, stream: &Stream) -> bool {
        let direction = self.direction();
        let mut spans = Vec::new();
        for piece in &self.chunks[flight.chunk].pieces {
            let item = &self.items[piece.item];
            if direction == Direction::Write && item.has_host() {
                continue;
            }
            let mut host = flight.ptr.wrapping_add(piece.in_chunk);
            if let Some(producer) = item.producer().filter(|it| it.is_on_device()) {
                let part = piece.in_item..piece.in_item + piece.len;
                // SAFETY: see the module's comment; such a piece always lies in a slot.
                flight.queued.push(unsafe { producer.queue(stream, part, host) });
            }
            for (device, len) in item.on_device(piece.in_item, piece.len) {
                let (dst, src) = match direction {
                    Direction::Read => (Address::Device(device), Address::Host(host)),
                    Direction::Write => (Address::Host(host), Address::Device(device)),
                };
                spans.push(SpanCopy { dst, src, len });
                host = host.wrapping_add(len);
            }
        }
        // A chunk in place lies in the item's own host memory, which may not be pinned.
        // SAFETY: see the module's comment; the flight isn't back until the stream has passed.
        let queued = unsafe {
            match flight.slot {
                Some(_) => stream.copy_spans_raw(&spans),
                None => spans.iter().try_for_each(|it| stream.copy_raw(it.dst, it.src, it.len)),
            }
        };
        if let Err(error) = queued {
            self.fail(error.into());
        }
        !spans.is_empty() || !flight.queued.is_empty()
    }

    /// The stream has passed the chunk's copies.
    pub(super) fn check_queued(&mut self, flight: &mut Flight) {
        for error in flight.queued.drain(..).filter_map(|it| it.outcome().err()) {
            self.fail(error.into());
        }
    }

    /// Verifies a chunk that was read, and copies it to the items that are in host memory.
    pub(super) fn unpack(&mut self, flight: &Flight) {
        let Kind::Load { copies, .. } = &self.kind else { return };
        for piece in &self.chunks[flight.chunk].pieces {
            // SAFETY: see the module's comment; the read has ended and covered every piece.
            let bytes = unsafe { slice::from_raw_parts(flight.ptr.add(piece.in_chunk), piece.len) };
            if let Err(error) = copies[piece.item].verify(piece.in_item, bytes) {
                self.error.get_or_insert(error);
                return;
            }
            if flight.slot.is_some() {
                let mut done = 0;
                for (host, len) in self.items[piece.item].on_host(piece.in_item, piece.len) {
                    // SAFETY: see the module's comment; a slot overlaps no item.
                    unsafe { host.copy_from_nonoverlapping(bytes[done..][..len].as_ptr(), len) };
                    done += len;
                }
            }
        }
    }

    /// Readies a chunk for its write, once its downloads have ended: adds the items that are in
    /// host memory, takes checksums, and clears the padding, which holds an earlier chunk's bytes.
    pub(super) fn pack(&mut self, flight: &Flight) {
        let chunk = &self.chunks[flight.chunk];
        for (index, piece) in chunk.pieces.iter().enumerate() {
            let next = chunk.pieces.get(index + 1).map_or(chunk.len, |next| next.in_chunk);
            // SAFETY: see the module's comment; a slot overlaps no item, and extents are disjoint,
            // so the padding lies between this piece and the next. Items themselves are only read.
            let bytes = unsafe {
                let start = flight.ptr.add(piece.in_chunk);
                if flight.slot.is_some() {
                    let producer = self.items[piece.item].producer();
                    if let Some(producer) = producer.filter(|it| !it.is_on_device())
                        && let Err(error) = producer.write(
                            piece.in_item..piece.in_item + piece.len,
                            slice::from_raw_parts_mut(start, piece.len),
                        )
                    {
                        self.error.get_or_insert(error);
                    }
                    let mut to = start;
                    for (host, len) in self.items[piece.item].on_host(piece.in_item, piece.len) {
                        ptr::copy_nonoverlapping(host, to, len);
                        to = to.add(len);
                    }
                    start.add(piece.len).write_bytes(0, next - piece.in_chunk - piece.len);
                }
                slice::from_raw_parts(start, piece.len)
            };
            match &mut self.kind {
                Kind::Spill { written, .. } => {
                    written[piece.item].1[piece.in_item / CHUNK] = crc32fast::hash(bytes);
                }
                Kind::Write { tally, .. } => tally.add(chunk.offset + piece.in_chunk as u64, bytes),
                Kind::Load { .. } => {}
            }
        }
    }

    /// Reports the outcome of a job that is over, after letting go of what it held.
    pub(super) fn finish(self) {
        let result = self.error.map_or(Ok(()), Err);
        match self.kind {
            Kind::Load { copies, done } => {
                // A file that shrank also fails its reads, and this error explains that one.
                let result = check_sources(&copies).and(result);
                drop(copies);
                report(done, result);
            }
            Kind::Spill { written, done } => {
                let copy = |(stripes, checksums)| FileCopy::spilled(stripes, checksums);
                report(done, result.map(|()| written.into_iter().map(copy).collect()));
            }
            Kind::Write { done, .. } => report(done, result),
        }
    }
}

/// A panic in one job's callback must not strand the other jobs.
pub(super) fn report<T>(done: Done<T>, result: Result<T>) {
    if device_backend::process::contain(|| done(result)).is_none() {
        tracing::error!("the callback of a disk job panicked");
    }
}

fn total_len(items: &[IndexedMemory]) -> u64 {
    items.iter().map(|item| item.len() as u64).fold(0, u64::saturating_add)
}

fn check_item(copy: &FileCopy, memory: &IndexedMemory) -> Result<()> {
    if memory.producer().is_some() {
        return Err(Error::Invalid("can't load into bytes that are made on demand".into()));
    }
    let (from, to) = (copy.len(), memory.len());
    if from != to {
        return Err(Error::Invalid(format!("can't copy {from} bytes into {to} bytes")));
    }
    match (copy.source(), copy.locate(0)) {
        (Some(source), Some((_, offset, _))) => source.check_range(offset, from),
        _ => Ok(()),
    }
}

fn check_sources(copies: &[FileCopy]) -> Result<()> {
    let mut seen = HashSet::new();
    (copies.iter().filter_map(FileCopy::source))
        .filter(|source| seen.insert(Arc::as_ptr(source)))
        .try_for_each(|source| source.check_unchanged())
}
