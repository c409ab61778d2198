//! From pages on the host or on disk to the caller's memory.

use std::{
    mem,
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender},
    },
};

use super::{
    copier::Copier,
    host::{self, HostPage},
    key::Hash,
    line::Taker,
    policy::Use,
    read::{self, Wanted},
    shared::{Found, Shared},
};
use crate::{Error, Result, copy::BufferCopy};

/// How many keys are looked up before their copies are queued.
const GROUP: usize = 128;
/// How many batches are read from disk at once.
const IN_FLIGHT: usize = 16;
/// How often a page is looked for, when it is replaced under each read.
const TRIES: usize = 4;

enum Event {
    /// The place and the stamp of each page, and its outcome.
    Read(Vec<(usize, u64)>, Vec<Result<Arc<HostPage>>>),
    Copied(Result<()>),
}

struct Load<'a, T> {
    shared: &'a Shared,
    hashes: &'a [Hash],
    uses: &'a dyn Fn(usize) -> Use,
    target: T,
    copier: Copier<'a>,
    events: (Sender<Event>, Receiver<Event>),
    reading: usize,
    copying: usize,
    is_loaded: Vec<bool>,
    /// The places whose reads have failed, each with the page's stamp and whether it seems damaged.
    failed: Vec<(usize, u64, bool)>,
}

impl Shared {
    /// Copies each key's page to what `target` gives for its place, length and label.
    ///
    /// # Safety
    ///
    /// Each target must have that length, and be valid and touched by nothing else until this returns or
    /// `target` is asked for its place again.
    pub(super) unsafe fn load(
        &self,
        hashes: &[Hash],
        target: impl FnMut(usize, usize, &[u8]) -> Result<BufferCopy>,
    ) -> Result<()> {
        let uses = self.clock.uses(hashes.len(), true);
        let mut load = Load {
            shared: self,
            hashes,
            uses: &uses,
            target,
            copier: Copier::new(self.store.runtime()),
            events: mpsc::channel(),
            reading: 0,
            copying: 0,
            is_loaded: vec![false; hashes.len()],
            failed: Vec::new(),
        };
        let outcome = load.run();
        let is_loaded = mem::take(&mut load.is_loaded);
        drop(load);
        let places: Vec<_> = (0..hashes.len()).filter(|&it| !is_loaded[it]).collect();
        self.host.settle();
        outcome?;
        self.count(|stats| stats.misses += places.len() as u64);
        if places.is_empty() { Ok(()) } else { Err(Error::PagesMissing { places }) }
    }
}

impl<T: FnMut(usize, usize, &[u8]) -> Result<BufferCopy>> Load<'_, T> {
    fn run(&mut self) -> Result<()> {
        let mut places: Vec<_> = (0..self.hashes.len()).collect();
        for _ in 0..TRIES {
            let mut on_disk = Vec::new();
            for group in places.chunks(GROUP) {
                self.copy_from_host(group, &mut on_disk)?;
            }
            self.copy_from_disk(on_disk)?;
            while self.reading + self.copying > 0 {
                self.wait()?;
            }
            places = self.replaced()?;
        }
        Ok(())
    }

    fn copy_from_host(&mut self, places: &[usize], on_disk: &mut Vec<Wanted>) -> Result<()> {
        let hashes: Vec<_> = places.iter().map(|&it| self.hashes[it]).collect();
        let mut pages = Vec::new();
        for (&place, found) in places.iter().zip(self.shared.find(&hashes)?) {
            match found {
                Found::Host(page) => pages.push((place, page)),
                Found::Disk(record, files) => {
                    let wanted = Wanted { place, hash: self.hashes[place], record, files };
                    self.shared.host.check_len(wanted.room())?;
                    on_disk.push(wanted);
                }
                Found::Nothing => {}
            }
        }
        let count = self.copy(pages)?;
        self.shared.count(|stats| stats.host_hits += count);
        Ok(())
    }

    fn copy_from_disk(&mut self, wanted: Vec<Wanted>) -> Result<()> {
        let host = &self.shared.host;
        for batch in host::batches(wanted, host.batch(), Wanted::room) {
            let coded = batch.iter().filter_map(Wanted::coded_len);
            let lens: Vec<_> = batch.iter().map(|it| it.record.len).chain(coded).collect();
            let rooms = loop {
                while let Ok(event) = self.events.1.try_recv() {
                    self.see_to(event)?;
                }
                let wait = (self.reading + self.copying == 0).then(|| self.shared.deadline());
                if self.reading < IN_FLIGHT
                    && let Some(rooms) = host.take(Taker::Load, &lens, wait)?
                {
                    break rooms;
                }
                self.wait()?;
            };
            let events = self.events.0.clone();
            let keys = batch.iter().map(|it| (it.place, it.record.stamp)).collect();
            self.shared.read(&batch, rooms, move |pages| _ = events.send(Event::Read(keys, pages)));
            self.reading += 1;
        }
        Ok(())
    }

    /// Gives how many pages there are.
    fn copy(&mut self, pages: Vec<(usize, Arc<HostPage>)>) -> Result<u64> {
        let mut pairs = Vec::with_capacity(pages.len());
        for (place, page) in &pages {
            let source = page.room.copy.clone();
            let target = (self.target)(*place, source.stored_len, &page.label)?;
            pairs.push((source, target));
        }
        if !pages.is_empty() {
            pages.iter().for_each(|it| self.is_loaded[it.0] = true);
            let uses: Vec<_> =
                pages.iter().map(|(place, it)| (it.hash, (self.uses)(*place))).collect();
            let events = self.events.0.clone();
            let done = move |outcome| {
                drop(pages);
                let _ = events.send(Event::Copied(outcome));
            };
            // SAFETY: the callback holds the pages, and the targets are vouched for.
            unsafe { self.copier.copy(&pairs, done) };
            self.copying += 1;
            self.shared.touch(&uses);
        }
        Ok(pairs.len() as u64)
    }

    fn wait(&mut self) -> Result<()> {
        let what = if self.reading > 0 { "a read from disk" } else { "the device" };
        self.see_to(self.shared.deadline().receive(&self.events.1, what)?)
    }

    fn see_to(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Copied(outcome) => {
                self.copying -= 1;
                outcome
            }
            Event::Read(batch, outcomes) => {
                self.reading -= 1;
                let mut pages = Vec::new();
                for ((place, stamp), outcome) in batch.into_iter().zip(outcomes) {
                    match outcome {
                        Ok(page) => {
                            self.shared.host.offer(&page, (self.uses)(place));
                            pages.push((place, page));
                        }
                        Err(error) => {
                            tracing::debug!(%error, "a cache's page couldn't be read");
                            self.failed.push((place, stamp, read::is_damage(&error)));
                        }
                    }
                }
                let count = self.copy(pages)?;
                self.shared.count(|stats| stats.disk_hits += count);
                Ok(())
            }
        }
    }

    /// Returns the places of the failed reads whose keys have a newer page by now, to be read
    /// again. If the page has gone, its blocks were merely reused. If it is still in the index, it
    /// is damaged.
    fn replaced(&mut self) -> Result<Vec<usize>> {
        let mut places = Vec::new();
        for (place, stamp, is_damage) in mem::take(&mut self.failed) {
            let hash = self.hashes[place];
            match self.shared.find(&[hash])?.pop() {
                Some(Found::Disk(record, _)) if record.stamp == stamp => {
                    self.shared.count(|stats| stats.damaged += 1);
                    if is_damage {
                        self.shared.drop_damaged(hash, Some(stamp));
                    }
                }
                Some(Found::Nothing) | None => {}
                Some(_) => places.push(place),
            }
        }
        Ok(places)
    }
}
