//! One batch of pages on its way to disk.
//!
//! A first transaction claims blocks, the pages are written there, and a second gives them their rows.
//! So no process finds a page before it is whole, and a key keeps its old page until then.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
};

use super::{
    Task, Unwritten,
    room::{Answer, Search},
};
use crate::{
    Result,
    cache::{
        directory::Files,
        host::{HostPage, Room},
        index::{
            Outcome, pages,
            space::{self, Claim, Extents},
        },
        key::Hash,
        policy::Rank,
        record::{Record, blocks_for},
        shared::Shared,
    },
    copy::BufferCopy,
    file::Checksums,
    lock,
};

/// A page with the bytes that go to disk.
pub(super) struct Prepared {
    pub(super) unwritten: Unwritten,
    pub(super) coded: Option<Room>,
}

impl Prepared {
    fn stored(&self) -> &BufferCopy {
        &self.coded.as_ref().unwrap_or(&self.unwritten.page.room).copy
    }

    pub(super) fn stored_len(&self) -> usize {
        self.stored().stored_len
    }
}

pub(super) struct Flight {
    pub(super) claim: i64,
    /// The write holds them too.
    pages: Arc<[Prepared]>,
    /// The files in which room was claimed, and each page's. A page with none is dropped.
    rooms: Option<(Arc<Files>, Vec<Option<Extents>>)>,
    /// The checksums of each extent.
    outcome: Arc<OnceLock<Result<Vec<Checksums>>>>,
}

impl Flight {
    /// Starts with as many of the first pages as one transaction finds room for. `others` are the claims
    /// of the flights that are under way.
    pub(super) fn start(shared: &Shared, pages: &mut Vec<Prepared>, others: &[i64]) -> Self {
        let claim = shared.stamp().cast_signed() & i64::MAX;
        let claimed = shared.directory.with(|files| {
            let mut rooms = Vec::new();
            while rooms.is_empty() {
                rooms = claim_rooms(shared, files, claim, pages, others)?;
            }
            Ok((files.clone(), rooms))
        });
        let count = claimed.as_ref().map_or(pages.len(), |it| it.1.len());
        let (pages, outcome) = (pages.drain(..count).collect(), Arc::new(OnceLock::new()));
        let mut this = Self { claim, pages, rooms: None, outcome };
        match claimed {
            Ok((files, rooms)) => {
                this.write(shared, &files, &rooms);
                this.rooms = Some((files, rooms));
            }
            Err(error) => _ = this.outcome.set(Err(error)),
        }
        this
    }

    fn write(&self, shared: &Shared, files: &Files, rooms: &[Option<Extents>]) {
        let mut items = Vec::new();
        for (page, extents) in self.pages.iter().zip(rooms) {
            match extents.as_ref().map(|it| files.items(it, &[], page.stored())) {
                Some(Some(own)) => items.extend(own),
                Some(None) => {
                    let reason = "another process has just given the cache a further disk";
                    let _ = self.outcome.set(Err(crate::Error::Invalid(reason.into())));
                    return;
                }
                None => {}
            }
        }
        let (pages, outcome, writer) =
            (self.pages.clone(), self.outcome.clone(), shared.writer.clone());
        let done = move |written| {
            drop(pages);
            let _ = outcome.set(written);
            let _ = writer.send(Task::Wake);
        };
        // SAFETY: the callback holds the pages, to which nothing writes.
        unsafe { shared.store.runtime().disk.overwrite(items, Box::new(done)) };
    }

    pub(super) fn pages(&self) -> &[Prepared] {
        &self.pages
    }

    pub(super) fn has_ended(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// Puts the pages of a flight that has ended in the place of their keys' old ones. A key whose page
    /// didn't get to disk is left with none.
    pub(super) fn land(self, shared: &Shared) -> Result<()> {
        let written = self.outcome.get().expect("it has ended");
        let since: Vec<_> =
            self.pages.iter().map(|it| shared.host.use_of(&it.unwritten.page.hash)).collect();
        let landed = shared.directory.with(|files| {
            // The claim is in no other index, and its blocks are in no other files.
            let ours = self.rooms.as_ref().filter(|it| it.0.has_the_pages_of(files));
            let records =
                ours.zip(written.as_ref().ok()).map(|(it, sums)| self.records(&it.1, sums));
            files.index.write(|db| {
                let stands = records.is_some() && space::settle(db, self.claim)?;
                let mut kept = Vec::new();
                for (index, Prepared { unwritten: it, .. }) in self.pages.iter().enumerate() {
                    let hash = &it.page.hash;
                    let later = [pages::remove(db, hash)?.map(|it| it.used), since[index]];
                    let used = later.into_iter().flatten().fold(it.used, |a, b| a.and(b));
                    let record =
                        records.as_ref().filter(|_| stands).and_then(|it| it[index].as_ref());
                    record
                        .map(|new| pages::insert(db, (hash, &it.namespace), used, new))
                        .transpose()?;
                    kept.push(record.is_some());
                }
                Ok(kept)
            })
        });
        let mut outdated = lock(&shared.outdated);
        for page in self.pages.iter().map(|it| &it.unwritten.page) {
            if landed.is_err() {
                outdate(&mut outdated, page);
            } else if outdated.get(&page.hash).is_some_and(|&lost| lost <= page.stamp) {
                outdated.remove(&page.hash);
            }
        }
        drop(outdated);
        for (index, page) in self.pages.iter().enumerate() {
            let is_kept = landed.as_ref().is_ok_and(|kept| kept[index]);
            shared.host.written(&page.unwritten.page, is_kept);
            shared.count(|stats| match is_kept {
                true => {
                    stats.written += page.unwritten.page.room.copy.stored_len as u64;
                    stats.written_stored += page.stored_len() as u64;
                }
                false => stats.dropped += 1,
            });
        }
        written.as_ref().map_err(Clone::clone).and(landed.map(drop))
    }

    fn records(&self, rooms: &[Option<Extents>], checksums: &[Checksums]) -> Vec<Option<Record>> {
        let mut checksums = checksums.iter();
        let record = |(it, extents): (&Prepared, &Option<Extents>)| {
            let (page, extents) = (&it.unwritten.page, extents.clone()?);
            Some(Record {
                stamp: page.stamp,
                len: page.room.copy.stored_len,
                stored: it.stored_len(),
                label: (*page.label).into(),
                checksums: checksums.by_ref().take(extents.len()).flatten().copied().collect(),
                extents,
            })
        };
        self.pages.iter().zip(rooms).map(record).collect()
    }
}

fn outdate(outdated: &mut HashMap<Hash, u64>, lost: &HostPage) {
    let stamp = outdated.entry(lost.hash).or_default();
    *stamp = lost.stamp.max(*stamp);
}

/// The rooms of the first pages. It gives none if it could only evict.
fn claim_rooms(
    shared: &Shared,
    files: &Files,
    id: i64,
    pages: &[Prepared],
    others: &[i64],
) -> Outcome<Vec<Option<Extents>>> {
    let (locks, mut evicting) = (&*files.locks, None);
    let (rooms, evicted) = files.index.write(|db| {
        if evicting.is_none() {
            evicting = Some(locks.evicting()?);
        }
        let (mut search, mut rooms) = (Search::new(db, files, locks, others)?, Vec::new());
        search.make_rows(pages.len())?;
        for page in pages {
            let is_held = locks.is_held(&page.unwritten.page.hash)?;
            let rank = if is_held { Rank::MAX } else { page.unwritten.used.rank };
            match search.take(blocks_for(page.stored_len()), rank)? {
                Answer::Room(extents) => rooms.push(Some(extents)),
                Answer::NoRoom => rooms.push(None),
                Answer::Later => break,
            }
        }
        if !rooms.is_empty() {
            space::claim(db, Claim { id, owner: locks.owner }, rooms.iter().flatten().flatten())?;
        }
        Ok((rooms, search.evicted))
    })?;
    // Pages that found no room are dropped under the eviction lock, so that no hold relies on them.
    for (it, _) in pages.iter().zip(&rooms).filter(|it| it.1.is_none()) {
        outdate(&mut lock(&shared.outdated), &it.unwritten.page);
        shared.host.written(&it.unwritten.page, false);
    }
    drop(evicting);
    shared.host.forget(Some(&evicted));
    shared.count(|stats| stats.evicted += evicted.len() as u64);
    Ok(rooms)
}
