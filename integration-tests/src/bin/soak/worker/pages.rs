//! Conversations whose pages all workers put into one cache, and load from it.

use std::process;

use device_backend::{Device, DeviceMemory, Stream};
use fastrand::Rng;
use pool_alloc::Block;
use tiered_storage::{Cache, Error, Failed};

use super::{
    FOREVER,
    blocks::Blocks,
    contents::{Contents, download, verify},
    faults::{Injector, cause},
};
use crate::{Result, cache_dir, options::Assignment, work::Work};

const CONVERSATIONS: u64 = 32;
const TURNS: u64 = 8;
const LONGEST: usize = 256 << 10;
/// A page starts with its writer's process id and its version, from which the rest follows.
const HEADER: usize = 8;

type Key = [u8; 8];

pub(super) struct Pages {
    cache: Cache,
    /// The evictions that have been counted.
    evicted: u64,
}

impl Pages {
    pub(super) fn new(device: &Device, assignment: &Assignment, faults: &Injector) -> Result<Self> {
        let cache = cache_dir::builder(device, &assignment.dir)
            .host_budget([1 << 20, 8 << 20, 0][assignment.rank % 3])
            .timeout(FOREVER)
            .io_faults(&faults.io)
            .open()?;
        Ok(Self { cache, evicted: 0 })
    }

    /// Loads the cached prefix of a conversation and puts the rest, as a server does.
    pub(super) fn step(
        &mut self,
        blocks: &Blocks,
        stream: &Stream,
        is_faulty: bool,
        rng: &mut Rng,
    ) -> Result {
        let first = rng.u64(..CONVERSATIONS) * TURNS;
        let keys: Vec<_> = (first..=first + rng.u64(..TURNS)).map(u64::to_le_bytes).collect();
        let (before, hold) = (self.cache.stats(), self.cache.hold(&keys));
        // Some steps ask for missing pages too, and some replace pages that others may be reading.
        let wanted = if rng.u32(..4) == 0 { keys.len() } else { hold.len() };
        let present = if rng.u32(..4) == 0 { 0 } else { hold.len() };
        match rng.u32(..3) {
            0 => self.get(&keys[..wanted]),
            1 => self.load_host(&keys[..wanted]),
            _ => self.load(&keys[..wanted], blocks, stream),
        }?;
        drop(hold);

        let after = self.cache.stats();
        Work::CacheEvictions.add(after.evicted - self.evicted);
        self.evicted = after.evicted;
        if !is_faulty && after.damaged > before.damaged {
            return Err("a page was damaged, though no read has failed".into());
        }
        self.put(&keys[present..], blocks, stream, rng)?;
        self.cache.touch(&keys);
        match rng.u32(..16) {
            0 => Ok(self.cache.remove(&keys[rng.usize(..keys.len())..]).wait()?),
            1 => Ok(self.cache.flush().wait()?),
            _ => Ok(()),
        }
    }

    fn put(&self, keys: &[Key], blocks: &Blocks, stream: &Stream, rng: &mut Rng) -> Result {
        let header = [process::id(), rng.u32(..)].map(u32::to_le_bytes);
        let pages = keys.iter().map(|&key| page(key, header.as_flattened()));
        if rng.bool() {
            self.cache.put_host(keys, pages.map(|it| vec![it]).collect()).wait().map_err(cause)?;
        } else {
            let spans = pages.map(|it| upload_in_two(&it, blocks, stream));
            self.cache.put(keys, spans.collect::<Result<_>>()?, stream).wait().map_err(cause)?;
        }
        Work::CachePuts.add(keys.len() as u64);
        Ok(())
    }

    fn get(&self, keys: &[Key]) -> Result {
        keys.iter().try_for_each(|&key| {
            self.cache.get(key)?.map_or(Ok(()), |found| verify_page(key, &found.bytes))
        })
    }

    fn load_host(&self, keys: &[Key]) -> Result {
        let spans = keys.iter().map(|&key| vec![blank(key)]).collect();
        let loaded = self.cache.load_host(keys, spans).wait();
        verify_load(keys, loaded, |span| Ok(span.clone()))
    }

    fn load(&self, keys: &[Key], blocks: &Blocks, stream: &Stream) -> Result {
        let spans = keys.iter().map(|&key| upload_in_two(&blank(key), blocks, stream));
        let loaded = self.cache.load(keys, spans.collect::<Result<_>>()?, stream).wait();
        verify_load(keys, loaded, |span| download(span, stream))
    }
}

/// All versions of a key's page have one length, so a load knows how long its spans must be.
fn body_len(key: Key) -> usize {
    Contents::random(LONGEST, &mut Rng::with_seed(u64::from_le_bytes(key))).len
}

fn blank(key: Key) -> Vec<u8> {
    vec![0xA5; HEADER + body_len(key)]
}

fn page(key: Key, header: &[u8]) -> Vec<u8> {
    let mix = |seed: u64, &byte: &u8| seed.rotate_left(8) ^ u64::from(byte);
    let seed = header.iter().fold(u64::from_le_bytes(key), mix);
    [header, &Contents { len: body_len(key), seed }.bytes()].concat()
}

fn upload_in_two(
    bytes: &[u8],
    blocks: &Blocks,
    stream: &Stream,
) -> Result<Vec<Block<DeviceMemory>>> {
    let halves = bytes.chunks(bytes.len().div_ceil(2));
    halves.map(|half| blocks.upload(half, stream)).collect()
}

fn verify_page(key: Key, found: &[u8]) -> Result {
    let header = found.get(..HEADER).ok_or("a cache's page lacks its header")?;
    verify("a cache's page", found, &page(key, header))?;
    Work::CacheHits.count();
    Work::CacheHitsAcrossProcesses.add((!header.starts_with(&process::id().to_le_bytes())).into());
    Ok(())
}

/// Each page must be right, or be reported missing with its spans left as they were.
fn verify_load<S>(
    keys: &[Key],
    loaded: Result<Vec<Vec<S>>, Failed<Vec<Vec<S>>>>,
    bytes_of: impl Fn(&S) -> Result<Vec<u8>>,
) -> Result {
    let (spans, missing) = match loaded.map_err(Failed::into_parts) {
        Ok(spans) => (spans, Vec::new()),
        Err((Error::PagesMissing { places, .. }, Some(spans))) => (spans, places),
        Err((error, _)) => return Err(error.into()),
    };
    keys.iter().zip(&spans).enumerate().try_for_each(|(place, (&key, spans))| {
        let found = spans.iter().map(&bytes_of).collect::<Result<Vec<_>>>()?.concat();
        match missing.contains(&place) {
            true => verify("the spans of a missing page", &found, &blank(key)),
            false => verify_page(key, &found),
        }
    })
}
