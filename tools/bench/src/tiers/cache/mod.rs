//! Our side of `cache-*`: a server's KV pages go into the lasting cache, and come out by key.

mod slots;
mod tenfold;

use std::{fs, path::Path};

use device_backend::Device;
use tempfile::TempDir;
use tiered_storage::{Cache, CacheBuilder};

use super::rig::need_ram;
use crate::{
    Result,
    harness::{Settings, Side, gb_per_second},
    raw::drop_from_cache,
};
use slots::Slots;
pub(super) use tenfold::tenfold;

/// As long, and as scattered, as the hashes that servers take for keys.
type Key = [u8; 32];

fn key(number: usize) -> Key {
    let mut key = Key::default();
    fastrand::Rng::with_seed(number as u64).fill(&mut key);
    key
}

/// Room for that many bytes of pages, and for what a cache keeps besides.
fn room_for(bytes: usize) -> u64 {
    (bytes + bytes / 8 + (64 << 20)) as u64
}

/// A cache with room for the case's pages, and the slots that they come from and go to.
struct Server {
    /// It is `None` only during a restart.
    cache: Option<Cache>,
    slots: Slots,
    /// Those that were put last.
    keys: Vec<Key>,
    puts: usize,
    device: Device,
    size: usize,
    dir: TempDir,
}

impl Server {
    /// With no `host_budget`, the cache has its default.
    fn new(settings: &Settings, host_budget: Option<u64>) -> Result<Self> {
        let (device, size) = (settings.device.clone(), settings.size);
        let on_host = if host_budget.is_some() { size } else { size.min(1 << 30) };
        need_ram(on_host.saturating_add(if device.is_host() { size } else { 0 }))?;
        let dir = tempfile::tempdir_in(&settings.dir)?;
        let builder = Cache::builder(&device, dir.path()).disk_budget(room_for(size));
        let cache = host_budget.into_iter().fold(builder, CacheBuilder::host_budget).open()?;
        let slots = Slots::new(&device, size)?;
        let mut this = Self { cache: Some(cache), slots, keys: vec![], puts: 0, device, size, dir };
        this.put()?;
        Ok(this)
    }

    /// Puts the pages under new keys, and gives the speed until they are durable.
    fn put(&mut self) -> Result<f64> {
        let (cache, count) = (self.cache.as_ref().ok_or("the cache is closed")?, self.slots.len());
        self.keys = (self.puts * count..).take(count).map(key).collect();
        self.puts += 1;
        let before = cache.stats().written;
        let speed = gb_per_second(self.size, || {
            self.slots.lend(|slots, stream| Ok(cache.put(&self.keys, slots, stream).wait()?))?;
            Ok(cache.flush().wait()?)
        })?;
        match cache.stats().written - before {
            written if written == self.size as u64 => Ok(speed),
            written => Err(format!("{written} bytes went to disk, not {}", self.size).into()),
        }
    }

    /// Finds the pages and loads them into wiped slots. Gives the speed, and how many of them came
    /// from disk.
    fn load(&mut self) -> Result<(f64, u64)> {
        let (cache, keys) = (self.cache.as_ref().ok_or("the cache is closed")?, &self.keys);
        self.slots.wipe()?;
        let before = cache.stats().disk_hits;
        let speed = gb_per_second(self.size, || match cache.longest_prefix(keys) {
            found if found == keys.len() => {
                self.slots.lend(|slots, stream| Ok(cache.load(keys, slots, stream).wait()?))
            }
            found => Err(format!("the cache has only {found} of {} pages", keys.len()).into()),
        })?;
        Ok((speed, cache.stats().disk_hits - before))
    }

    /// Opens the cache anew, with none of its files in the page cache.
    fn restart(&mut self) -> Result<Cache> {
        self.cache = None;
        make_cold(self.dir.path())?;
        Ok(self.cache.insert(Cache::builder(&self.device, self.dir.path()).open()?).clone())
    }
}

fn make_cold(dir: &Path) -> Result {
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if path.is_dir() {
            make_cold(&path)?;
        } else {
            let file = fs::File::open(path)?;
            file.sync_all()?;
            drop_from_cache(&file)?;
        }
    }
    Ok(())
}

pub(super) struct FromHost(Server);

impl FromHost {
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        let mut server = Server::new(settings, Some(room_for(settings.size)))?;
        // A page that isn't on the host yet rises there by being used.
        for _ in 0..3 {
            if server.load()?.1 == 0 {
                break;
            }
        }
        Ok(Self(server))
    }
}

impl Side for FromHost {
    fn round(&mut self) -> Result<f64> {
        match self.0.load()? {
            (speed, 0) => Ok(speed),
            (_, from_disk) => Err(format!("{from_disk} pages came from disk").into()),
        }
    }

    fn verify(&mut self) -> Result {
        self.0.slots.verify(|_| true)
    }
}

pub(super) struct FromDisk(Server);

impl FromDisk {
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        Server::new(settings, None).map(Self)
    }
}

impl Side for FromDisk {
    fn round(&mut self) -> Result<f64> {
        self.0.restart()?;
        match self.0.load()? {
            (speed, from_disk) if from_disk == self.0.keys.len() as u64 => Ok(speed),
            (_, from_disk) => Err(format!("only {from_disk} pages came from disk").into()),
        }
    }

    fn verify(&mut self) -> Result {
        self.0.slots.verify(|_| true)
    }
}

pub(super) struct ToDisk(Server);

impl ToDisk {
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        let mut server = Server::new(settings, None)?;
        // The warm-up round fills what is left, unless the case is tiny.
        while ((server.puts + 1) * server.size) as u64 <= room_for(server.size) {
            server.put()?;
        }
        Ok(Self(server))
    }
}

impl Side for ToDisk {
    fn round(&mut self) -> Result<f64> {
        self.0.put()
    }

    /// A full cache may have let some of the last pages go for others of them.
    fn verify(&mut self) -> Result {
        if self.0.cache.as_ref().is_none_or(|it| it.stats().evicted == 0) {
            return Err("the cache wasn't full".into());
        }
        let cache = self.0.restart()?;
        let Server { slots, keys, .. } = &mut self.0;
        let is_kept = cache.contains(keys);
        if !is_kept.contains(&true) {
            return Err("the cache has none of the last pages".into());
        }
        slots.wipe()?;
        slots.lend(|mut slots, stream| {
            let kept: Vec<_> = (0..keys.len()).filter(|&page| is_kept[page]).collect();
            let keys: Vec<_> = kept.iter().map(|&page| keys[page]).collect();
            let lent = kept.iter().map(|&page| std::mem::take(&mut slots[page])).collect();
            for (page, slot) in kept.into_iter().zip(cache.load(&keys, lent, stream).wait()?) {
                slots[page] = slot;
            }
            Ok(slots)
        })?;
        slots.verify(|page| is_kept[page])
    }
}
