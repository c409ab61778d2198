//! Calls on a whole directory, and those that wait for the writer.

use std::{
    path::Path,
    sync::{
        atomic::Ordering::Relaxed,
        mpsc::{self, Receiver, RecvTimeoutError},
    },
};

use super::{
    Cache, host,
    index::{MOST_ROWS, pages, repair, space},
    read::{self, Wanted},
    reports::{Contents, Verified},
    shared::{Found, Shared},
    writer::{Order, Task},
};
use crate::{Pending, Result};

/// `verify` reads this much at once.
const READ_AT_ONCE: u64 = 64 << 20;

/// # Upkeep
impl Cache {
    /// Resolves once every finished put and every removal would survive a power cut. It fails if a
    /// page couldn't be written since the last flush.
    pub fn flush(&self) -> Pending<()> {
        self.order(Order::Flush)
    }

    /// Drops the keys' pages, held or not, for all processes.
    pub fn remove<K: AsRef<[u8]>>(&self, keys: &[K]) -> Pending<()> {
        self.order(Order::Remove(self.namespace.hashes(keys)))
    }

    /// Drops every page of this namespace.
    pub fn clear(&self) -> Pending<()> {
        self.order(Order::Clear(Some(self.namespace.id)))
    }

    /// Drops every page of every namespace.
    pub fn clear_all(&self) -> Pending<()> {
        self.order(Order::Clear(None))
    }

    /// What the directory holds. Pages that are yet to be written aren't counted.
    pub fn contents(&self) -> Result<Contents> {
        let directory = &self.shared()?.directory;
        directory.with(|files| {
            let stripes = files.settings.stripes.iter().filter_map(|it| it.parent());
            Ok(Contents {
                disk_budget: files.settings.disk_budget,
                disk_used: directory.used(&files.settings),
                directories: [&*directory.path]
                    .into_iter()
                    .chain(stripes)
                    .map(Path::to_owned)
                    .collect(),
                namespaces: files.index.read(pages::namespaces)?,
            })
        })
    }

    /// Checks the index, reads every page of every namespace from disk, and drops those that are
    /// damaged. Other processes may go on using the cache.
    pub fn verify(&self) -> Result<Verified> {
        let (shared, mut verified, mut last) = (self.shared()?, Verified::default(), None);
        let held =
            self.contents()?.namespaces.iter().fold(0, |sum, it| it.pages.saturating_add(sum));
        let mut checks = 0;
        shared.directory.with(|files| {
            checks += 1;
            files.index.check()
        })?;
        if checks > 1 {
            return Ok(Verified { pages: held, damaged: held });
        }
        loop {
            let (files, rows) = shared.directory.with(|files| {
                Ok((files.clone(), files.index.read(|db| pages::after(db, last, MOST_ROWS))?))
            })?;
            let Some(end) = rows.last() else { break };
            (last, verified.pages) = (Some(end.hash), verified.pages + rows.len() as u64);
            let mut wanted = Vec::new();
            for pages::Row { hash, record, .. } in rows {
                match record {
                    Some(record) => {
                        wanted.push(Wanted { place: 0, hash, record, files: files.clone() })
                    }
                    None => {
                        verified.damaged += 1;
                        shared.drop_damaged(hash, None);
                    }
                }
            }
            for batch in host::batches(wanted, READ_AT_ONCE, |it| it.record.stored) {
                verified.damaged += shared.verify(&batch)?;
            }
        }
        shared.directory.with(|files| {
            files.index.write(|db| if space::take_lost(db)? { repair::recount(db) } else { Ok(()) })
        })?;
        shared.count(|stats| stats.damaged += verified.damaged);
        Ok(verified)
    }

    fn order(&self, order: Order) -> Pending<()> {
        let reply = match self.shared() {
            Ok(shared) => shared.order(order),
            Err(error) => return Pending::ready(Err(error)),
        };
        let (pending, completer) = Pending::channel();
        self.call(move |cache| cache.owner.shared.wait_for(&reply), |it| completer.complete(it));
        pending
    }
}

impl Shared {
    pub(super) fn order(&self, order: Order) -> Receiver<Result<()>> {
        let (answer, reply) = mpsc::channel();
        self.send(Task::Order(order, answer));
        reply
    }

    /// Waits for the reply, and times out only if the writer makes no progress.
    pub(super) fn wait_for(&self, reply: &Receiver<Result<()>>) -> Result<()> {
        loop {
            let (before, deadline) = (self.progress.load(Relaxed), self.deadline());
            match reply.recv_timeout(deadline.left()) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Timeout) if self.progress.load(Relaxed) != before => {}
                Err(RecvTimeoutError::Timeout) => {
                    return Err(deadline.error("its pages to be written"));
                }
                Err(_) => return Err(device_backend::Error::Panicked.into()),
            }
        }
    }

    /// Gives how many were damaged.
    fn verify(&self, batch: &[Wanted]) -> Result<u64> {
        let ((ended, outcomes), mut damaged) = (mpsc::channel(), 0);
        for (index, wanted) in batch.iter().enumerate() {
            let ended = ended.clone();
            read::read_bytes(self.store.runtime(), wanted, move |it| {
                _ = ended.send((index, it.err()))
            });
        }
        for _ in batch {
            let (index, error) = self.deadline().receive(&outcomes, "a read from disk")?;
            let Some(error) = error else { continue };
            if !read::is_damage(&error) {
                return Err(error);
            }
            let Wanted { hash, record, .. } = &batch[index];
            self.host.forget(Some(&[*hash]));
            // A page that has been evicted meanwhile was overwritten in good order.
            if matches!(&self.find(&[*hash])?[..], [Found::Disk(it, _)] if it.stamp == record.stamp)
            {
                damaged += 1;
                self.drop_damaged(*hash, Some(record.stamp));
            }
        }
        Ok(damaged)
    }
}
