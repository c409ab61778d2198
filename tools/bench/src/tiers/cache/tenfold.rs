//! `cache-tenfold`: whether opening a cache and finding a prefix take longer in a larger one.

use std::{sync::Arc, time::Instant};

use device_backend::Device;
use tempfile::TempDir;
use tiered_storage::Cache;

use super::{Key, key, room_for};
use crate::{
    Result,
    harness::{Comparison, Settings, Side, Unit, compare},
    pattern::Pattern,
};

const PAGE_LEN: usize = 4096;
const PREFIX: usize = 1000;
/// The pages of one put, while a cache is filled.
const BATCH: usize = 16 << 10;

pub(in crate::tiers) fn tenfold(settings: &Settings) -> Result<Comparison> {
    let (count, pattern) = ((settings.size / PAGE_LEN).min(1_000_000), Arc::new(Pattern::new()));
    let mut large = Lookup::new(settings, count, &pattern)?;
    let mut small = Lookup::new(settings, count / 10, &pattern)?;
    let peer = format!("the same with {} pages", count / 10);
    compare(settings.quick, Unit::MILLISECONDS, &mut large, peer, &mut small)
}

/// A page's bytes, as a window on the pattern.
struct Page(Arc<Pattern>, usize);

impl AsRef<[u8]> for Page {
    fn as_ref(&self) -> &[u8] {
        &self.0.piece(self.1)[..PAGE_LEN]
    }
}

struct Lookup {
    dir: TempDir,
    device: Device,
    pattern: Arc<Pattern>,
    count: usize,
    /// The first page of the last round's prefix.
    first: usize,
}

impl Lookup {
    fn new(settings: &Settings, count: usize, pattern: &Arc<Pattern>) -> Result<Self> {
        let dir = tempfile::tempdir_in(&settings.dir)?;
        // Any device leaves the same files, and the host's pins nothing.
        let builder = Cache::builder(&Device::host(), dir.path());
        let cache = builder.disk_budget(2 * room_for(count * PAGE_LEN)).open()?;
        for first in (0..count).step_by(BATCH) {
            let numbers = first..count.min(first + BATCH);
            let keys: Vec<_> = numbers.clone().map(key).collect();
            let pages = numbers.map(|number| vec![Page(pattern.clone(), number)]).collect();
            cache.put_host(&keys, pages).wait()?;
        }
        cache.flush().wait()?;
        let held: u64 = cache.contents()?.namespaces.iter().map(|it| it.pages).sum();
        if held != count as u64 {
            return Err(format!("the cache holds {held} pages, not {count}").into());
        }
        Ok(Self { dir, device: settings.device.clone(), pattern: pattern.clone(), count, first: 0 })
    }

    fn open(&self) -> Result<Cache> {
        Ok(Cache::builder(&self.device, self.dir.path()).open()?)
    }

    fn prefix(&self) -> Vec<Key> {
        (self.first..).take(PREFIX).map(key).collect()
    }
}

impl Side for Lookup {
    fn round(&mut self) -> Result<f64> {
        self.first = fastrand::usize(..=self.count - PREFIX);
        let (keys, start) = (self.prefix(), Instant::now());
        let cache = self.open()?;
        match cache.longest_prefix(&keys) {
            PREFIX => Ok(start.elapsed().as_secs_f64() * 1e3),
            found => Err(format!("the cache has only {found} of {PREFIX} pages").into()),
        }
    }

    fn verify(&mut self) -> Result {
        let slots = vec![vec![vec![0u8; PAGE_LEN]]; PREFIX];
        let found = self.open()?.load_host(&self.prefix(), slots).wait()?;
        for (number, pieces) in (self.first..).zip(found) {
            if pieces[0] != Page(self.pattern.clone(), number).as_ref() {
                return Err(format!("page {number} holds the wrong bytes").into());
            }
        }
        Ok(())
    }
}
