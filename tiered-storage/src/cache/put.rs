//! From the caller's memory to pages on the host, which the writer takes from there.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        mpsc::{self, Receiver},
    },
};

use super::{
    copier::Copier,
    host::{self, HostPage, Room},
    key::{Hash, Namespace},
    line::Taker,
    policy::Use,
    record::{BLOCK, blocks_for},
    shared::Shared,
    writer::{Task, Unwritten},
};
use crate::{Coding, Error, Result, Tier, copy::BufferCopy};

/// How many batches are copied at once.
const IN_FLIGHT: usize = 4;

/// A batch that is being copied.
struct Flight {
    /// The place of its first key.
    first: usize,
    bytes: u64,
    rooms: Receiver<Result<Vec<Room>>>,
}

pub(super) struct Put<'a> {
    pub(super) shared: &'a Shared,
    pub(super) namespace: &'a Namespace,
    pub(super) label: &'a Arc<[u8]>,
    pub(super) hashes: &'a [Hash],
}

impl Put<'_> {
    /// Returns once the sources have been read.
    ///
    /// # Safety
    ///
    /// They must be valid, and written by nothing, during the call.
    pub(super) unsafe fn run(&self, sources: Vec<BufferCopy>) -> Result<()> {
        let Shared { host, store, clock, coding, .. } = self.shared;
        self.check_len(sources.iter().map(|it| it.stored_len).max().unwrap_or(0))?;
        let (uses, copier) = (clock.uses(sources.len(), false), Copier::new(store.runtime()));
        let (mut flights, mut first) = (VecDeque::<Flight>::new(), 0);
        for batch in host::batches(sources, host.batch(), |it| it.stored_len) {
            let lens: Vec<_> = batch.iter().map(|it| it.stored_len).collect();
            let bytes = lens.iter().map(|&it| host::charge(it)).sum();
            let rooms = loop {
                let copying =
                    (*coding != Coding::Never).then(|| flights.iter().map(|it| it.bytes).sum());
                let wait = flights.is_empty().then(|| self.shared.deadline());
                if flights.len() < IN_FLIGHT
                    && let Some(rooms) = host.take(Taker::Put { copying }, &lens, wait)?
                {
                    break rooms;
                }
                self.land(flights.pop_front().expect("with none, it waits for room"), &uses)?;
            };
            let pairs: Vec<_> =
                batch.into_iter().zip(rooms.iter().map(|it| it.copy.clone())).collect();
            let (copied, outcome) = mpsc::channel();
            // SAFETY: the caller's promise, and the callback owns the rooms.
            unsafe { copier.copy(&pairs, move |it| _ = copied.send(it.map(|()| rooms))) };
            flights.push_back(Flight { first, bytes, rooms: outcome });
            first += lens.len();
        }
        flights.into_iter().try_for_each(|it| self.land(it, &uses))
    }

    fn check_len(&self, len: usize) -> Result<()> {
        self.shared.host.check_len(len)?;
        let settings = self.shared.directory.with(|files| Ok(files.settings.clone()))?;
        if blocks_for(len) <= settings.shares().blocks {
            return Ok(());
        }
        let (what, asked) = ("a page, beside the cache's index,".into(), blocks_for(len) * BLOCK);
        let budget = settings.disk_budget;
        Err(Error::TooLarge { what, tier: Tier::File, asked, budget, setting: "disk_budget" })
    }

    fn land(&self, Flight { first, rooms, .. }: Flight, uses: impl Fn(usize) -> Use) -> Result<()> {
        let rooms = rooms.recv().map_err(|_| device_backend::Error::Panicked)??;
        let page = |(place, room): (usize, _)| {
            let (hash, stamp, label) =
                (self.hashes[place], self.shared.stamp(), self.label.clone());
            (Arc::new(HostPage { hash, stamp, label, room }), uses(place))
        };
        let pages: Vec<_> = (first..).zip(rooms).map(page).collect();
        let unwritten = |(page, used)| Unwritten { page, used, namespace: self.namespace.clone() };
        let task = Task::Write(pages.iter().cloned().map(unwritten).collect());
        self.shared.host.add(pages, || self.shared.send(task));
        Ok(())
    }
}
