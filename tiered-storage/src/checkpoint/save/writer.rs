//! Streams a header and borrowed buffers into a file, a few segments at a time.
//!
//! What is in memory goes straight to the file tier. What is on disk or coded is first loaded,
//! verified and decoded into ordinary memory that belongs to its segment. A strided tensor is put
//! in order there.

use std::{collections::VecDeque, mem, ops::Range, sync::Arc};

use device_backend::Pending as Handle;

use crate::{
    Pending, Result, Tier,
    checkpoint::Strided,
    copy::{BufferCopy, Space},
    file::{CHUNK, FileCopy, Memory, TargetFile, Urgency},
    transfer::{borrow::Borrowed, on_disk::memory_of, spread::Joint, trace},
};

/// How much of the file is written at a time.
const SEGMENT: usize = 32 * CHUNK;
/// How many segments are being loaded or written: enough to refill a disk that ends its whole queue
/// at once. There are fewer while any has memory of its own, which bounds what a save takes.
const IN_FLIGHT: usize = 8;
const IN_FLIGHT_STAGED: usize = 4;

/// `layouts` has an item for each of the borrowed buffers.
pub(super) fn write(
    header: &mut [u8],
    mut borrowed: Borrowed,
    layouts: Vec<Option<Arc<Strided>>>,
    file: &TargetFile,
) -> Result<()> {
    // Each is dropped once it has been used, since a copy on disk keeps its extent.
    let mut sources = VecDeque::from_iter(mem::take(&mut borrowed.copies).into_iter().zip(layouts));
    let buffers = sources.len();
    sources.push_front((BufferCopy::of_host(header.as_mut_ptr(), header.len()), None));
    // Declared after what its segments point into, so that it is dropped before.
    let mut writer = Writer { segments: VecDeque::new(), spare: Vec::new(), borrowed, file };
    let (mut at, mut offset, mut span) = (0, 0, Vec::new());
    while !sources.is_empty() {
        let (mut parts, mut gathered, mut len) = (Vec::new(), Vec::new(), 0);
        while let Some((source, layout)) = sources.front().filter(|_| len < SEGMENT).cloned() {
            let total = layout.as_ref().map_or(source.plain_len(), |it| it.len());
            let end = total.min(at + SEGMENT - len);
            if let Some(layout) = layout {
                if at == 0 {
                    span = vec![0; source.plain_len()];
                    writer.borrowed.read_into(&source, 0, &mut span)?;
                }
                let mut bytes = layout.gather(&span, at..end);
                parts.push((BufferCopy::of_host(bytes.as_mut_ptr(), bytes.len()), 0..bytes.len()));
                gathered.push(bytes);
            } else {
                parts.push((source, at..end));
            }
            len += end - at;
            at = end;
            if end == total {
                (at, span) = (0, Vec::new());
                sources.pop_front();
            }
        }
        writer.add(&parts, gathered, offset, buffers.saturating_sub(sources.len()))?;
        offset += len as u64;
    }
    writer.drain(0)
}

struct Writer<'a> {
    /// Oldest first. Dropped first, which waits for their I/O.
    segments: VecDeque<Segment>,
    spare: Vec<Vec<u8>>,
    borrowed: Borrowed,
    file: &'a TargetFile,
}

struct Segment {
    offset: u64,
    /// Empty once their write has started.
    parts: Vec<Memory>,
    /// The load, and then the write.
    io: Option<Pending<()>>,
    staging: Vec<u8>,
    /// Its parts of strided tensors.
    gathered: Vec<Vec<u8>>,
    /// The bytes that it takes from each tier.
    bytes: [usize; 3],
    /// How many of the buffers end in it or before it.
    buffers_done: usize,
    _spans: Vec<tracing::Span>,
}

impl Segment {
    fn wait(&mut self) -> Result<()> {
        self.io.take().map_or(Ok(()), Handle::wait)
    }

    fn start(&mut self, submit: impl FnOnce(Box<dyn FnOnce(Result<()>) + Send>)) {
        let (pending, completer) = Pending::channel();
        self.io = Some(pending);
        submit(Box::new(|outcome| completer.complete(outcome)));
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}

impl Writer<'_> {
    fn add(
        &mut self,
        parts: &[(BufferCopy, Range<usize>)],
        gathered: Vec<Vec<u8>>,
        offset: u64,
        buffers_done: usize,
    ) -> Result<()> {
        let is_staging =
            self.segments.iter().any(|it| !(it.staging.is_empty() && it.gathered.is_empty()));
        self.drain(if is_staging { IN_FLIGHT_STAGED } else { IN_FLIGHT } - 1)?;
        // A copy on disk can be cut only between its checksums.
        let staged = |(source, part): &(BufferCopy, Range<usize>)| match &source.space {
            _ if source.code.is_some() => part.len(),
            Space::File(copy) => copy.widen(part).len(),
            _ => 0,
        };
        let mut staging = self.spare.pop().unwrap_or_default();
        staging.resize(staging.len().max(parts.iter().map(staged).sum()), 0);

        let (mut free, mut loads, mut bytes) =
            (staging.as_mut_ptr(), Vec::<(FileCopy, _)>::new(), [0; 3]);
        let mut decodes = Vec::new();
        let memory = |(source, part): &(BufferCopy, Range<usize>)| {
            let (at, len) = (part.start, part.len());
            bytes[source.tier() as usize] += len;
            match &source.space {
                _ if source.code.is_some() => {
                    let ptr = free;
                    free = free.wrapping_add(len);
                    decodes.push((source.clone(), part.clone(), BufferCopy::of_host(ptr, len)));
                    Memory::Host { ptr, len }
                }
                Space::File(copy) => {
                    let (wide, ptr) = (copy.widen(part), free);
                    free = free.wrapping_add(wide.len());
                    loads.push((copy.slice(wide.clone()), Memory::Host { ptr, len: wide.len() }));
                    Memory::Host { ptr: ptr.wrapping_add(at - wide.start), len }
                }
                _ => memory_of(&source.part(part.clone())),
            }
        };
        let memories = parts.iter().map(memory).collect();
        let span = |from: Tier| {
            let count = parts.iter().filter(|(source, ..)| source.tier() == from).count();
            (count > 0)
                .then(|| trace::span(Some(from), Tier::File, bytes[from as usize], count, "save"))
        };
        let _spans = Tier::ALL.into_iter().filter_map(span).collect();
        let mut segment = Segment {
            offset,
            parts: memories,
            io: None,
            staging,
            gathered,
            bytes,
            buffers_done,
            _spans,
        };
        if !(loads.is_empty() && decodes.is_empty()) {
            let (runtime, urgency) = (self.borrowed.runtime(), Urgency::background);
            // SAFETY: the ranges lie apart in the staging memory, which the segment keeps until
            // its I/O has ended. The buffers are borrowed for as long.
            segment.start(|done| unsafe {
                let joint = Joint::new(false, done);
                for (source, part, out) in decodes {
                    runtime.decode_part(&source, part, out, urgency(), &joint);
                }
                if !loads.is_empty() {
                    runtime.disk.load(loads, urgency(), Box::new(move |it| joint.note(it)));
                }
            });
        }
        // The one before is written only now, so that this one's load runs beside it.
        let is_loading = segment.io.is_some();
        self.segments.push_back(segment);
        self.start_writes(self.segments.len() - usize::from(is_loading))
    }

    fn start_writes(&mut self, count: usize) -> Result<()> {
        for segment in self.segments.iter_mut().take(count).filter(|it| !it.parts.is_empty()) {
            segment.wait()?;
            let (parts, offset) = (mem::take(&mut segment.parts), segment.offset);
            let disk = &self.borrowed.runtime().disk;
            // SAFETY: the parts lie in the header, the segment's own memory and borrowed buffers,
            // which all outlast the segment's I/O unchanged.
            segment.start(|done| unsafe { disk.write(parts, self.file, offset, done) });
        }
        Ok(())
    }

    /// Waits until only `keep` segments are left.
    fn drain(&mut self, keep: usize) -> Result<()> {
        self.start_writes(self.segments.len() - keep.min(self.segments.len()).min(1))?;
        while self.segments.len() > keep
            && let Some(mut segment) = self.segments.pop_front()
        {
            segment.wait()?;
            self.spare.push(mem::take(&mut segment.staging));
            self.borrowed.return_first(segment.buffers_done);
            let mut scheduler = self.borrowed.runtime().lock();
            for (from, bytes) in Tier::ALL.into_iter().zip(segment.bytes) {
                scheduler.count_moved(from, Tier::File, bytes, bytes);
            }
        }
        Ok(())
    }
}
