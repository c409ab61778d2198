//! A store with more data than memory, and a record of what each buffer should hold.

use device_backend::{Device, Stream};
use fastrand::Rng;
use tiered_storage::{Buffer, Coding, Error, ReadLease, Sleep, Store, Tier};

use super::{
    FOREVER, budget,
    contents::Contents,
    faults::{Injector, cause},
};
use crate::{Result, options::Assignment, work::Work};

const BUFFERS: usize = 48;
const STABLE: usize = 4;
/// More than two of the disk's chunks.
const LONGEST: usize = 5 << 19;
const TIERS: [Tier; 3] = [Tier::Device, Tier::Host, Tier::File];

pub(super) struct Buffers {
    pub(super) store: Store,
    entries: Vec<Entry>,
}

struct Entry {
    buffer: Buffer,
    /// `None` if it was never written, or its last write failed.
    contents: Option<Contents>,
    /// A write can still fail after its lease is dropped, which leaves the buffer empty.
    may_be_empty: bool,
}

impl Buffers {
    pub(super) fn new(
        device: &Device,
        assignment: &Assignment,
        faults: &Injector,
        rng: &mut Rng,
    ) -> Result<Self> {
        let store = Store::builder(device)
            .device_budget(budget::LEAST)
            .stable_budget(8 << 20)
            .coding(if rng.bool() { Coding::Auto } else { Coding::Always })
            .host_budget(3 << 20)
            .ring_size(3 << 20)
            .spill_dir(&assignment.dir)
            .direct_io(rng.bool())
            .lease_timeout(FOREVER)
            .io_faults(&faults.io)
            .build()?;
        let entries = (0..BUFFERS).map(|index| Entry::new(&store, index, rng));
        Ok(Self { entries: entries.collect::<Result<_>>()?, store })
    }

    pub(super) fn step(&mut self, stream: &Stream, is_faulty: bool, rng: &mut Rng) -> Result {
        let index = rng.usize(..BUFFERS);
        let (store, entry) = (&self.store, &mut self.entries[index]);
        let (buffer, tier) = (entry.buffer.clone(), TIERS[rng.usize(..TIERS.len())]);
        let Some(contents) = entry.contents else {
            return entry.rewrite(store, stream, is_faulty, rng);
        };
        let outcome = match rng.u32(..17) {
            0..4 => return entry.rewrite(store, stream, is_faulty, rng),
            4 => return Entry::new(store, index, rng).map(|new| *entry = new),
            5 => return self.stream_some(index, stream),
            6 | 7 => buffer.move_to(tier).wait().map_err(Into::into),
            8 => {
                // These stay in flight, and race with the next steps.
                drop((buffer.move_to(tier), store.prefetch([&buffer]), buffer.read_async(stream)));
                Ok(())
            }
            9 if index < STABLE => store.sleep([&buffer], Sleep::File).wait().map_err(Into::into),
            9 | 10 => scatter(store, &buffer, contents, stream),
            11 | 12 => read_host(&buffer, contents),
            13 => return budget::change(store, is_faulty, rng),
            _ => read_counting_coded(store, &buffer, contents, stream),
        };
        entry.excuse(outcome)
    }

    /// A lease on some buffer, with what it holds.
    pub(super) fn lease(
        &mut self,
        stream: &Stream,
        is_faulty: bool,
        rng: &mut Rng,
    ) -> Result<(ReadLease, Contents)> {
        let entry = &mut self.entries[rng.usize(..BUFFERS)];
        loop {
            if let Some(contents) = entry.contents {
                match entry.buffer.read(stream) {
                    Ok(lease) => return Ok((lease, contents)),
                    Err(error) => entry.excuse(Err(error.into()))?,
                }
            }
            entry.rewrite(&self.store, stream, is_faulty, rng)?;
        }
    }

    /// Reads a run of buffers under a plan, as a pass through a model does.
    fn stream_some(&mut self, first: usize, stream: &Stream) -> Result {
        let run = &mut self.entries[first..BUFFERS.min(first + 12)];
        let _plan = self.store.schedule(run.iter().map(|entry| &entry.buffer))?;
        run.iter_mut().try_for_each(|entry| {
            let outcome = entry.contents.map_or(Ok(()), |it| read(&entry.buffer, it, stream));
            entry.excuse(outcome)
        })
    }
}

impl Entry {
    fn new(store: &Store, index: usize, rng: &mut Rng) -> Result<Self> {
        let builder = store.build_buffer(Contents::random(LONGEST, rng).len);
        let buffer = if index < STABLE { builder.stable() } else { builder }.build()?;
        Ok(Self { buffer, contents: None, may_be_empty: false })
    }

    fn rewrite(
        &mut self,
        store: &Store,
        stream: &Stream,
        is_faulty: bool,
        rng: &mut Rng,
    ) -> Result {
        let (buffer, new) = (&self.buffer, Contents { len: self.buffer.len(), seed: rng.u64(..) });
        match rng.u32(..4) {
            0 => buffer.write_host()?.copy_from_slice(&new.bytes()),
            1 => {
                let mut span = store.device().alloc(new.len)?;
                new.write(&mut span, stream)?;
                self.contents = None;
                store.gather([buffer], vec![vec![span]], stream).wait().map_err(cause)?;
            }
            _ => {
                // A lease that is refused must leave the old bytes.
                let mut lease = buffer.write(stream)?;
                self.contents = None;
                new.write(&mut lease, stream)?;
            }
        }
        (self.contents, self.may_be_empty) = (Some(new), is_faulty);
        Ok(())
    }

    fn excuse(&mut self, outcome: Result) -> Result {
        let error = outcome.as_ref().err().and_then(|error| error.downcast_ref());
        if self.may_be_empty && matches!(error, Some(Error::Empty { .. })) {
            self.contents = None;
            return Ok(());
        }
        outcome
    }
}

fn read(buffer: &Buffer, contents: Contents, stream: &Stream) -> Result {
    contents.verify_on("a lease", &buffer.read(stream)?, stream)
}

/// A read counts as coded if fewer bytes crossed to the device than they stood for.
fn read_counting_coded(
    store: &Store,
    buffer: &Buffer,
    contents: Contents,
    stream: &Stream,
) -> Result {
    let saved = || {
        let stats = store.stats();
        let from = |tier| stats.moved(tier, Tier::Device) - stats.moved_stored(tier, Tier::Device);
        from(Tier::Host) + from(Tier::File)
    };
    let before = saved();
    read(buffer, contents, stream)?;
    Work::CodedReads.add((saved() > before).into());
    Ok(())
}

fn read_host(buffer: &Buffer, contents: Contents) -> Result {
    contents.verify("a host lease", &buffer.read_host()?)
}

fn scatter(store: &Store, buffer: &Buffer, contents: Contents, stream: &Stream) -> Result {
    let spans = vec![vec![store.device().alloc(contents.len)?]];
    let spans = store.scatter([buffer], spans, stream).wait().map_err(cause)?;
    contents.verify_on("a scatter", &spans[0][0], stream)
}
