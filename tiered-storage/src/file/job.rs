//! One call to `load`, `spill` or `write`: which of its chunks go next, and how it ends.

use std::{collections::HashSet, io, sync::Arc};

use super::{
    CHUNK, Done, Memory, TargetFile,
    data_file::DataFile,
    direct::Task,
    engine::{Direction, Way},
    file_copy::{Checksums, FileCopy},
    flight::{Flight, Sums, Work},
    layout::lay_out,
    memory::IndexedMemory,
    pace::{RUN, Stage, Start},
    plan::{self, Chunk, Limits},
    ring::Ring,
    rows::CLOSE,
    spill::{self, Stripes},
};
use crate::{Error, Result};

const READS: Limits = Limits { chunk: CHUNK, in_place: 128 << 10, gap: CLOSE };
const WRITES: Limits = Limits { gap: 0, ..READS };

pub(super) type JobId = u64;

pub(super) struct Job {
    kind: Kind,
    work: Arc<Work>,
    /// How many chunks have begun.
    begun: usize,
    /// The chunk at which the run from `begun` on ends, and its way, once that has been looked up.
    run: (usize, Way),
    in_flight: usize,
    error: Option<Error>,
}

/// What a job reports when it ends.
enum Kind {
    /// Only whether it succeeded.
    Outcome(Done<()>),
    /// The checksums of each item that it wrote.
    Checksums(Vec<Checksums>, Done<Vec<Checksums>>),
}

impl Job {
    fn new(kind: Kind, work: Work, error: Option<Error>) -> Self {
        Self { kind, work: Arc::new(work), begun: 0, run: (0, Way::Disk), in_flight: 0, error }
    }

    pub(super) fn load(items: Vec<(FileCopy, Memory)>, done: Done<()>) -> Self {
        let (mut plain, mut error) = ((Vec::new(), Vec::new()), None);
        for (copy, memory) in items {
            let memory = IndexedMemory::new(memory);
            error = error.or_else(|| check_item(&copy, &memory).err());
            match copy.selections() {
                Some(all) => {
                    plain.extend(all.iter().map(|it| (it.whole.clone(), memory.for_selection(it))))
                }
                None => plain.extend([(copy, memory)]),
            }
        }
        let (copies, items): (Vec<FileCopy>, Vec<_>) = plain;
        let error = error.or_else(|| copies.iter().find_map(|copy| check_range(copy).err()));
        let (files, chunks) = match error {
            None => lay_out(&items, |item, at| copies[item].locate(at), READS),
            Some(_) => Default::default(),
        };
        let work = Work::new(items, files, chunks, Sums::Verify(copies));
        Self::new(Kind::Outcome(done), work, error)
    }

    pub(super) fn spill(
        items: Vec<Memory>,
        rooms: Result<Vec<Stripes>>,
        done: Done<Vec<FileCopy>>,
    ) -> Self {
        let items: Vec<_> = items.into_iter().map(IndexedMemory::new).collect();
        let (rooms, error) = match rooms {
            Ok(rooms) => (rooms, None),
            Err(error) => (Vec::new(), Some(error)),
        };
        let layout = lay_out(&items, |item, at| rooms.get(item)?.locate(at), WRITES);
        // The callback owns the stripes, so they aren't reused while the job writes to them.
        let done = move |result: Result<Vec<Checksums>>| {
            let copy = |(stripes, checksums)| FileCopy::spilled(stripes, checksums);
            done(result.map(|all| rooms.into_iter().zip(all).map(copy).collect()));
        };
        Self::checksummed(items, layout, error, Box::new(done))
    }

    /// A write that takes a checksum of each chunk of each item.
    fn checksummed(
        items: Vec<IndexedMemory>,
        (files, chunks): (Vec<Arc<DataFile>>, Vec<Chunk>),
        error: Option<Error>,
        done: Done<Vec<Checksums>>,
    ) -> Self {
        let blanks = items.iter().map(|it| Checksums::from_elem(0, it.len().div_ceil(CHUNK)));
        let kind = Kind::Checksums(blanks.collect(), done);
        Self::new(kind, Work::new(items, files, chunks, Sums::Take), error)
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
        let work = Work::new(items, vec![file], chunks, Sums::Tally(tally));
        Self::new(Kind::Outcome(done), work, None)
    }

    #[cfg(feature = "cache")]
    pub(super) fn overwrite(items: Vec<(FileCopy, Memory)>, done: Done<Vec<Checksums>>) -> Self {
        let (places, items): (Vec<_>, Vec<_>) =
            items.into_iter().map(|(place, memory)| (place, IndexedMemory::new(memory))).unzip();
        let error = places.iter().zip(&items).find_map(|(place, it)| check_item(place, it).err());
        let layout = match error {
            None => lay_out(&items, |item, at| places[item].locate(at), WRITES),
            Some(_) => Default::default(),
        };
        Self::checksummed(items, layout, error, done)
    }

    pub(super) fn direction(&self) -> Direction {
        self.work.direction()
    }

    /// The whole job as calls that the device makes itself, unless the host must see its bytes.
    pub(super) fn direct_tasks(&self) -> Option<Vec<Task>> {
        let needs_host = match &self.work.sums {
            Sums::Verify(copies) => copies.iter().any(|copy| copy.checksum(0).is_some()),
            Sums::Take => false,
            Sums::Tally(_) => true,
        };
        if needs_host
            || self.work.items.iter().any(|item| item.has_host() || item.producer().is_some())
            || self.work.files.iter().any(|file| file.for_device().is_none())
        {
            return None;
        }
        let mut tasks = Vec::new();
        for (chunk, piece) in
            self.work.chunks.iter().flat_map(|it| it.pieces.iter().map(move |piece| (it, piece)))
        {
            let item = &self.work.items[piece.item];
            for rows in item.rows(piece.in_item, piece.len) {
                // A call for each of many runs would take longer than one read through the ring.
                (rows.count == 1).then_some(())?;
                let mut offset = chunk.offset + (piece.in_chunk + rows.from) as u64;
                for (ptr, len) in item.on_device(rows.to, rows.len) {
                    let file = Arc::clone(&self.work.files[chunk.file]);
                    // SAFETY: the caller lends the memory until the job ends, which waits for its tasks.
                    tasks.push(unsafe { Task::new(self.direction(), file, offset, ptr, len) });
                    offset += len as u64;
                }
            }
        }
        Some(tasks)
    }

    /// Every one of its direct tasks has succeeded.
    pub(super) fn finish_directly(mut self) {
        if let Kind::Checksums(checksums, _) = &mut self.kind {
            checksums.iter_mut().for_each(Checksums::clear);
        }
        self.finish();
    }

    pub(super) fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    pub(super) fn has_more(&self) -> bool {
        !self.has_failed() && self.begun < self.work.chunks.len()
    }

    pub(super) fn needs_ring(&self) -> bool {
        self.work.chunks[self.begun..].iter().any(|chunk| !chunk.in_place)
    }

    pub(super) fn is_over(&self) -> bool {
        !self.has_more() && self.in_flight == 0
    }

    /// The way that the next flight takes. There must be more chunks.
    pub(super) fn next_way(&mut self) -> Way {
        if self.run.0 <= self.begun {
            let way_of = |chunk: &Chunk| {
                let range = chunk.offset..chunk.offset + chunk.needed() as u64;
                self.work.files[chunk.file].way(self.direction(), range)
            };
            let chunks = &self.work.chunks[self.begun..];
            let (first, way) = (&chunks[0], way_of(&chunks[0]));
            let joins = |pair: &&[Chunk]| {
                let (last, next) = (&pair[0], &pair[1]);
                last.leads_to(next)
                    && end_in_run(first, next) <= RUN * CHUNK
                    && self.place_of(next)
                        == self.place_of(last).map(|it| it.wrapping_add(last.len))
                    && way_of(next) == way
            };
            self.run = (self.begun + 1 + chunks.windows(2).take_while(joins).count(), way);
        }
        self.run.1
    }

    /// The memory of a chunk that is moved in place.
    fn place_of(&self, chunk: &Chunk) -> Option<*mut u8> {
        let piece = Some(chunk.pieces[0]).filter(|_| chunk.in_place)?;
        self.work.items[piece.item].host_run(piece.in_item, piece.len)
    }

    /// Starts the next flight, unless it needs slots and too few are free.
    pub(super) fn begin(&mut self, id: JobId, ring: &mut Ring, start: Start) -> Option<Flight> {
        let stage = match (self.direction(), self.next_way()) {
            (Direction::Read, way) => Stage::in_engine(Direction::Read, way),
            (Direction::Write, _) => Stage::Preparing,
        };
        let run = &self.work.chunks[self.begun..self.run.0];
        let ends = run.iter().map(|chunk| end_in_run(&run[0], chunk));
        let (count, len) = (ends.take_while(|&end| end <= start.most.max(CHUNK)))
            .fold((0, 0), |(count, len), end| (count + 1, end.max(len)));
        let memory = match self.place_of(&run[0]) {
            Some(host) => (host, None),
            None => ring.take(len, start.warm).map(|slots| (slots.ptr(), Some(slots)))?,
        };
        let chunks = self.begun..self.begun + count;
        (self.begun, self.in_flight) = (chunks.end, self.in_flight + 1);
        // SAFETY: `next_way` has found the chunks to be a run, in the file and in place.
        Some(unsafe { Flight::new(id, Arc::clone(&self.work), (chunks, len), memory, stage) })
    }

    /// Takes back a flight that no I/O, copy or core touches any more.
    pub(super) fn end(&mut self, mut flight: Flight, ring: &mut Ring) {
        self.in_flight -= 1;
        if let Kind::Checksums(checksums, _) = &mut self.kind {
            for (piece, &sum) in flight.pieces().zip(&flight.sums) {
                checksums[piece.item][piece.in_item / CHUNK] = sum;
            }
        }
        flight.slots.take().into_iter().for_each(|slots| ring.put(slots));
    }

    /// Starts no more chunks. The first error is the one that is reported.
    pub(super) fn fail(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }

    pub(super) fn fail_io(&mut self, flight: &Flight, error: io::Error) {
        let file = flight.file();
        self.fail(match self.direction() {
            Direction::Read => Error::io("read", file.path(), error),
            Direction::Write => spill::write_error(file, total_len(&self.work.items), error),
        });
    }

    /// Reports the outcome of a job that is over, after letting go of what it held.
    pub(super) fn finish(self) {
        let mut result = self.error.map_or(Ok(()), Err);
        if let Sums::Verify(copies) = &self.work.sums {
            // A file that shrank also fails its reads, and this error explains that one.
            result = check_sources(copies).and(result);
        }
        drop(self.work);
        match self.kind {
            Kind::Outcome(done) => report(done, result),
            Kind::Checksums(checksums, done) => report(done, result.map(|()| checksums)),
        }
    }
}

/// A panic in one job's callback must not strand the other jobs.
pub(super) fn report<T>(done: Done<T>, result: Result<T>) {
    if device_backend::process::contain(|| done(result)).is_none() {
        tracing::error!("the callback of a disk job panicked");
    }
}

/// Where `chunk` ends, counted from the start of the first chunk of its run.
fn end_in_run(first: &Chunk, chunk: &Chunk) -> usize {
    plan::distance(first.offset, chunk.offset) + chunk.len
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
    Ok(())
}

fn check_range(copy: &FileCopy) -> Result<()> {
    match (copy.source(), copy.locate(0)) {
        (Some(source), Some((_, offset, _))) => source.check_range(offset, copy.len()),
        _ => Ok(()),
    }
}

fn check_sources(copies: &[FileCopy]) -> Result<()> {
    let mut seen = HashSet::new();
    (copies.iter().filter_map(FileCopy::source))
        .filter(|source| seen.insert(Arc::as_ptr(source)))
        .try_for_each(|source| source.check_unchanged())
}
