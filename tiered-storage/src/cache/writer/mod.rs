//! The thread that takes pages to disk, in the order in which they were put.

mod flight;
mod room;

use std::{
    collections::VecDeque,
    mem,
    sync::{
        Arc,
        atomic::Ordering::Relaxed,
        mpsc::{Receiver, Sender},
    },
};

use self::flight::{Flight, Prepared};
use super::{
    coding,
    host::{self, HostPage},
    index::{MOST_ROWS, pages, repair},
    key::{Hash, Namespace},
    policy::Use,
    record::BLOCK,
    shared::Shared,
};
use crate::{Error, Result, lock};

const IN_FLIGHT: usize = 4;
/// The most bytes and pages of a flight.
const MOST_BYTES: u64 = 32 << 20;
const MOST_PAGES: u64 = 512;

pub(super) struct Unwritten {
    pub(super) page: Arc<HostPage>,
    pub(super) namespace: Namespace,
    pub(super) used: Use,
}

pub(super) enum Task {
    Write(VecDeque<Unwritten>),
    /// It is carried out once all earlier pages have been written, and then answered.
    Order(Order, Sender<Result<()>>),
    /// A write has ended, or pages have been used.
    Wake,
}

pub(super) enum Order {
    Flush,
    Remove(Vec<Hash>),
    /// The pages of one namespace, or all.
    Clear(Option<i64>),
    /// A flush, after which the thread ends.
    Close,
}

pub(super) struct Writer {
    shared: Arc<Shared>,
    tasks: VecDeque<Task>,
    /// The pages that go next.
    prepared: Vec<Prepared>,
    flights: VecDeque<Flight>,
    /// The first failure to write a page since the last flush.
    failure: Option<Error>,
    has_changed_files: bool,
    /// The most bytes of a flight that has more than one page.
    most_bytes: u64,
}

impl Writer {
    pub(super) fn run(shared: Arc<Shared>, inbox: Receiver<Task>) {
        let (tasks, prepared, flights) = Default::default();
        let mut this = Self {
            shared,
            tasks,
            prepared,
            flights,
            failure: None,
            has_changed_files: false,
            most_bytes: MOST_BYTES,
        };
        loop {
            this.tasks.extend(inbox.try_iter().filter(|it| !matches!(it, Task::Wake)));
            this.record_uses();
            let (has_room, is_idle) = (this.flights.len() < IN_FLIGHT, this.flights.is_empty());
            if let Some(flight) = this.flights.pop_front_if(|it| it.has_ended()) {
                if let Err(error) = flight.land(&this.shared) {
                    tracing::warn!(%error, "a cache has lost pages that it couldn't write");
                    this.failure.get_or_insert(error);
                }
                this.shared.host.settle();
            } else if has_room && this.prepare() && (is_idle || this.all_are_small()) {
                let others: Vec<_> = this.flights.iter().map(|it| it.claim).collect();
                this.flights.push_back(Flight::start(&this.shared, &mut this.prepared, &others));
                this.has_changed_files = true;
            } else if is_idle && let Some(Task::Order(order, reply)) = this.tasks.pop_front() {
                let failure =
                    this.failure.take_if(|_| matches!(order, Order::Flush | Order::Close));
                let outcome = failure.map_or(Ok(()), Err).and(this.carry_out(&order));
                if let Order::Close = order {
                    // The files are closed by the time that the last handle's drop returns.
                    drop((this, inbox));
                    let _ = reply.send(outcome);
                    return;
                }
                let _ = reply.send(outcome);
            } else {
                this.tasks.extend(inbox.recv().ok().filter(|it| !matches!(it, Task::Wake)));
                continue;
            }
            this.shared.progress.fetch_add(1, Relaxed);
        }
    }

    /// A larger page goes alone, since it may need the room of all others.
    fn all_are_small(&self) -> bool {
        let mut pages = self.flights.iter().flat_map(Flight::pages).chain(&self.prepared);
        pages.all(|it| it.stored_len() as u64 <= self.most_bytes)
    }

    /// Codes the next flight's pages, and says whether there are any.
    fn prepare(&mut self) -> bool {
        if !self.prepared.is_empty() || !matches!(self.tasks.front(), Some(Task::Write(_))) {
            return !self.prepared.is_empty();
        }
        // Pages in flight can't be evicted, so they take a small part of the disks and of the index.
        let shares = self.shared.directory.with(|files| Ok(files.index.shares));
        let (mut bytes, count) = shares.map_or((MOST_BYTES, MOST_PAGES), |it| {
            ((it.blocks * BLOCK / 32).min(MOST_BYTES), (it.index / 32 / room::ROW).min(MOST_PAGES))
        });
        self.most_bytes = bytes;
        let mut batch = Vec::new();
        while let Some(Task::Write(pages)) = self.tasks.front_mut() {
            let Some(next) = pages.front() else {
                self.tasks.pop_front();
                continue;
            };
            let len = host::charge(next.page.room.copy.stored_len);
            if !batch.is_empty() && (len > bytes || batch.len() as u64 >= count) {
                break;
            }
            bytes = bytes.saturating_sub(len);
            batch.extend(pages.pop_front());
        }
        let pages: Vec<_> = batch.iter().map(|it| &*it.page).collect();
        let cores = &self.shared.store.runtime().disk.cores;
        let coded = coding::encode(cores, &self.shared.host, self.shared.coding, &pages);
        let pair = |(unwritten, coded)| Prepared { unwritten, coded };
        self.prepared = batch.into_iter().zip(coded).map(pair).collect();
        true
    }

    /// Uses that can't be recorded only make the next evictions less wise.
    fn record_uses(&mut self) {
        let mut touched: Vec<_> = mem::take(&mut *lock(&self.shared.touched)).into_iter().collect();
        touched.sort_unstable_by_key(|it| it.0);
        let _ = touched.chunks(MOST_ROWS).try_for_each(|uses| {
            self.write(|db| uses.iter().try_for_each(|(hash, used)| pages::touch(db, hash, *used)))
        });
    }

    fn carry_out(&mut self, order: &Order) -> Result<()> {
        let shared = self.shared.clone();
        let outdated: Vec<_> = lock(&shared.outdated).keys().copied().collect();
        self.remove(&outdated)?;
        lock(&shared.outdated).clear();
        match order {
            Order::Remove(hashes) => {
                self.has_changed_files = true;
                self.remove(hashes)
            }
            Order::Clear(namespace) => {
                self.has_changed_files = true;
                let goes = |row: &pages::Row| namespace.is_none_or(|it| it == row.namespace);
                let progress = || _ = shared.progress.fetch_add(1, Relaxed);
                shared
                    .directory
                    .with(|files| repair::delete_where(&files.index, goes, progress))?;
                shared.host.forget(None);
                Ok(())
            }
            Order::Close if !self.has_changed_files => Ok(()),
            Order::Flush | Order::Close => shared.directory.with(|files| {
                files.sync()?;
                matches!(order, Order::Close).then(|| files.index.tidy());
                Ok(())
            }),
        }
    }

    fn remove(&self, hashes: &[Hash]) -> Result<()> {
        for part in hashes.chunks(MOST_ROWS) {
            self.write(|db| part.iter().try_for_each(|hash| pages::remove(db, hash).map(drop)))?;
            self.shared.host.forget(Some(part));
            self.shared.progress.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    fn write(
        &self,
        work: impl Fn(&rusqlite::Connection) -> super::index::Outcome<()>,
    ) -> Result<()> {
        self.shared.directory.with(|files| files.index.write(&work))
    }
}
