//! What a cache's handles, calls and writer have in common, and how they find a page.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::Sender,
    },
    time::Duration,
};

use tracing::field::display;

use super::{
    deadline::Deadline,
    directory::{Directory, Files, Locks},
    host::{Host, HostPage},
    index::{MOST_ROWS, pages},
    key::Hash,
    policy::{Clock, Use},
    record::Record,
    reports::CacheStats,
    writer::Task,
};
use crate::{Coding, Result, Store, lock};

/// Uses that wait for a stalled writer are forgotten beyond this many.
const MOST_TOUCHED: usize = 1 << 20;

pub(super) struct Shared {
    pub(super) store: Store,
    pub(super) directory: Directory,
    pub(super) host: Host,
    pub(super) coding: Coding,
    pub(super) timeout: Duration,
    pub(super) clock: Clock,
    pub(super) next_stamp: AtomicU64,
    pub(super) writer: Sender<Task>,
    /// Rises whenever the writer has got something done.
    pub(super) progress: AtomicU64,
    /// Uses that the index is yet to hear of.
    pub(super) touched: Mutex<HashMap<Hash, Use>>,
    /// Keys whose rows in the index must be ignored, each with the stamp of a later page that was
    /// lost.
    pub(super) outdated: Mutex<HashMap<Hash, u64>>,
    pub(super) stats: Mutex<CacheStats>,
}

pub(super) enum Found {
    Nothing,
    Host(Arc<HostPage>),
    Disk(Record, Arc<Files>),
}

impl Shared {
    pub(super) fn deadline(&self) -> Deadline {
        Deadline::after(self.timeout)
    }

    pub(super) fn stamp(&self) -> u64 {
        self.next_stamp.fetch_add(1, Relaxed)
    }

    pub(super) fn count(&self, change: impl FnOnce(&mut CacheStats)) {
        change(&mut lock(&self.stats));
    }

    pub(super) fn send(&self, task: Task) {
        // It is gone only after the last handle, when nothing is left that could ask for a page.
        let _ = self.writer.send(task);
    }

    /// Where each key's page is, all as of one moment.
    pub(super) fn find(&self, hashes: &[Hash]) -> Result<Vec<Found>> {
        // The host is asked before the index. The writer changes the index first, so a page that it
        // is moving is found in one of them.
        let on_host = self.host.find(hashes);
        let outdated: Vec<_> = {
            let outdated = lock(&self.outdated);
            hashes.iter().map(|it| outdated.contains_key(it)).collect()
        };
        let (files, rows) = self.directory.with(|files| {
            let rows = files.index.read(|db| {
                let row = |place: usize| match on_host[place] {
                    Some((_, false)) => Ok(None),
                    _ if outdated[place] => Ok(None),
                    _ => pages::find(db, &hashes[place]),
                };
                (0..hashes.len()).map(row).collect::<Result<Vec<_>, _>>()
            });
            Ok((files.clone(), rows?))
        })?;
        let mut stale = Vec::new();
        let found = on_host.into_iter().zip(rows).map(|(page, row)| {
            let stamp = row.as_ref().and_then(pages::Row::stamp);
            match page {
                Some((page, is_written)) if !is_written || stamp == Some(page.stamp) => {
                    return Found::Host(page);
                }
                page => stale.extend(page.map(|it| it.0.hash)),
            }
            match row {
                Some(pages::Row { record: Some(record), .. }) => Found::Disk(record, files.clone()),
                Some(row) => {
                    self.count(|stats| stats.damaged += 1);
                    self.drop_damaged(row.hash, None);
                    Found::Nothing
                }
                None => Found::Nothing,
            }
        });
        let found = found.collect();
        self.host.forget(Some(&stale));
        Ok(found)
    }

    /// Deletes the key's row if it has this stamp, or with none if the row itself is damaged.
    pub(super) fn drop_damaged(&self, hash: Hash, stamp: Option<u64>) {
        let dropped = self.directory.with(|files| {
            files.index.write(|db| match pages::find(db, &hash)? {
                Some(row) if row.stamp() == stamp => pages::delete(db, &row),
                _ => Ok(()),
            })
        });
        let (path, error) = (self.directory.path.display(), dropped.err().map(display));
        tracing::warn!(%path, error, "a cache's page is damaged");
    }

    /// Locks the longest prefix of the keys, and leaves only that.
    pub(super) fn hold(&self, hashes: &mut Vec<Hash>) -> Option<Arc<Locks>> {
        // Locks are expensive, so only the pages that exist get one. They are looked up again once
        // they are locked.
        hashes.truncate(self.prefix_of(hashes));
        let locks =
            hashes.first().and_then(|_| self.directory.with(|it| Ok(it.locks.clone())).ok());
        let Some(locks) = locks else {
            hashes.clear();
            return None;
        };
        let count = locks.hold(hashes, self.deadline()).map_or(0, |()| self.prefix_of(hashes));
        locks.release(&hashes.split_off(count));
        Some(locks)
    }

    pub(super) fn prefix_of(&self, hashes: &[Hash]) -> usize {
        self.has(hashes, true).into_iter().take_while(|&it| it).count()
    }

    /// Whether each key has a page, up to the first that has none if `is_prefix`. A cache that can't be
    /// asked has no pages.
    pub(super) fn has(&self, hashes: &[Hash], is_prefix: bool) -> Vec<bool> {
        let mut all = Vec::with_capacity(hashes.len());
        // A short prefix of a long list costs little.
        let mut count = if is_prefix { 128 } else { MOST_ROWS };
        while all.len() < hashes.len() && self.store.runtime().check_process().is_ok() {
            let part = &hashes[all.len()..hashes.len().min(all.len() + count)];
            count = MOST_ROWS;
            match self.find(part) {
                Ok(found) => all.extend(found.iter().map(|it| !matches!(it, Found::Nothing))),
                Err(error) => {
                    tracing::warn!(%error, "a cache's lookup has failed");
                    break;
                }
            }
            if is_prefix && all[all.len() - part.len()..].contains(&false) {
                break;
            }
        }
        all.resize(hashes.len(), false);
        all
    }

    pub(super) fn touch(&self, uses: &[(Hash, Use)]) {
        self.host.touch(uses);
        let mut touched = lock(&self.touched);
        let is_first = touched.is_empty();
        for &(hash, used) in uses.iter().take(MOST_TOUCHED.saturating_sub(touched.len())) {
            touched.entry(hash).and_modify(|it| *it = it.and(used)).or_insert(used);
        }
        if is_first && !uses.is_empty() {
            self.send(Task::Wake);
        }
    }
}
