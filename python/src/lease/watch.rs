//! Detects writes under a read lease, since DLPack can't prevent a library from making them.
//!
//! The memory is fingerprinted before a reader gets its address, and after. Between two write
//! leases all of a buffer's fingerprints must be equal, so the first serves every later reader.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use device_backend::Pending;
use pyo3::prelude::*;

use super::Memory;
use crate::{
    error::{Result, invalid},
    lock,
    wait::TICK,
};

/// One buffer's fingerprints since its last write.
#[derive(Default)]
pub(crate) struct Watch {
    /// The read leases whose address has been given to a reader.
    open: Mutex<Vec<Weak<Memory>>>,
    arrived: Mutex<Vec<Pending<u64>>>,
    /// It is held across waits, and so is locked only without the GIL.
    verdict: Mutex<Verdict>,
    has_first: AtomicBool,
}

#[derive(Default)]
struct Verdict {
    awaited: VecDeque<Pending<u64>>,
    first: Option<u64>,
    is_changed: bool,
    is_reported: bool,
}

impl Watch {
    /// Call it before a reader gets the memory's address.
    pub(super) fn begin(&self, py: Python<'_>, memory: &Arc<Memory>) {
        if memory.is_watched.load(SeqCst) {
            return;
        }
        if !self.has_first.load(SeqCst) {
            py.detach(|| memory.sample());
        }
        memory.is_watched.store(true, SeqCst);
        let mut open = lock(&self.open);
        open.retain(|it| it.strong_count() > 0);
        open.push(Arc::downgrade(memory));
    }

    pub(super) fn add(&self, fingerprint: Pending<u64>) {
        lock(&self.arrived).push(fingerprint);
    }

    /// Fails if a reader has changed the bytes, even one whose tensor is still alive.
    pub(crate) fn before_read(&self, py: Python<'_>) -> Result<()> {
        let mut open: Vec<_> = lock(&self.open).iter().filter_map(Weak::upgrade).collect();
        open.sort_by_key(|memory| memory.address);
        open.dedup_by_key(|memory| memory.address);
        open.into_iter().try_for_each(|memory| memory.catch_up(py))?;
        self.check(py)
    }

    /// Fails if the fingerprints so far differ.
    pub(super) fn check(&self, py: Python<'_>) -> Result<()> {
        self.judge(py, |verdict| if verdict.is_changed { verdict.report() } else { Ok(()) })
    }

    /// Resets the watch for a write lease. If an illegal write hasn't been reported yet, it returns
    /// that error once instead.
    pub(crate) fn before_write(&self, py: Python<'_>) -> Result<()> {
        self.judge(py, |verdict| {
            if verdict.is_changed && !verdict.is_reported {
                return verdict.report();
            }
            self.reset(verdict);
            Ok(())
        })
    }

    pub(crate) fn after_discard(&self, py: Python<'_>) {
        py.detach(|| self.reset(&mut lock(&self.verdict)));
    }

    fn reset(&self, verdict: &mut Verdict) {
        self.has_first.store(false, SeqCst);
        lock(&self.arrived).clear();
        *verdict = Verdict::default();
    }

    /// Waits for the fingerprints that are on their way, and then decides.
    fn judge(
        &self,
        py: Python<'_>,
        decide: impl Fn(&mut Verdict) -> Result<()> + Sync,
    ) -> Result<()> {
        let step = || -> Result<bool> {
            let mut verdict = lock(&self.verdict);
            verdict.awaited.extend(lock(&self.arrived).drain(..));
            while let Some(next) = verdict.awaited.pop_front() {
                if !next.is_done() && !next.wait_timeout(TICK) {
                    verdict.awaited.push_front(next);
                    return Ok(false);
                }
                let found = next.wait()?;
                verdict.is_changed |= *verdict.first.get_or_insert(found) != found;
                self.has_first.store(true, SeqCst);
            }
            decide(&mut verdict).map(|()| true)
        };
        while !py.detach(step)? {
            py.check_signals()?;
        }
        Ok(())
    }
}

impl Verdict {
    fn report(&mut self) -> Result<()> {
        self.is_reported = true;
        Err(invalid(
            "the buffer was written to under a read lease, so its copies differ; overwrite it or \
             discard it, and take a write lease for changes",
        ))
    }
}
