//! The kinds of work that a run must do, and how often each has been done and verified.

use std::{collections::BTreeMap, fmt, mem, sync::Mutex};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

static DONE: Mutex<BTreeMap<Work, u64>> = Mutex::new(BTreeMap::new());

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
pub(crate) enum Work {
    StoreSteps,
    CodedReads,
    BudgetChanges,
    StashedCopies,
    Slices,
    Joins,
    LearnedPasses,
    KeptBuffers,
    KeptWrites,
    RowGathers,
    GraphReplays,
    CapturedGathers,
    RegionWakes,
    CachePuts,
    CacheHits,
    CacheHitsAcrossProcesses,
    CacheEvictions,
    PoolSteps,
    HostCollectives,
    ThreadedCollectives,
    DeviceCollectives,
    SharedBlocks,
    Messages,
}

impl Work {
    pub(crate) fn count(self) {
        self.add(1);
    }

    pub(crate) fn add(self, times: u64) {
        if times > 0 {
            *DONE.lock().expect("a panic ends the worker").entry(self).or_default() += times;
        }
    }

    /// What this process has done since the last call.
    pub(crate) fn take_done() -> BTreeMap<Self, u64> {
        mem::take(&mut DONE.lock().expect("a panic ends the worker"))
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.to_possible_value().expect("no kind is hidden");
        f.write_str(&value.get_name().replace('-', " "))
    }
}

/// The work of all workers together.
#[derive(Debug, Default)]
pub(crate) struct Totals {
    done: BTreeMap<Work, u64>,
    /// What the device can't do, with the reason.
    skipped: BTreeMap<Work, String>,
}

impl Totals {
    pub(crate) fn add(&mut self, done: BTreeMap<Work, u64>) {
        done.into_iter().for_each(|(work, times)| *self.done.entry(work).or_default() += times);
    }

    pub(crate) fn skip(&mut self, work: Work, reason: String) {
        self.skipped.insert(work, reason);
    }

    /// A kind of work that the device can do, and that no worker has done yet.
    pub(crate) fn missing(&self) -> Option<Work> {
        let mut all = Work::value_variants().iter().copied();
        all.find(|work| !self.done.contains_key(work) && !self.skipped.contains_key(work))
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Work::value_variants().iter().try_for_each(|work| match self.skipped.get(work) {
            Some(reason) => writeln!(f, "{work}: skipped, since {reason}"),
            None => writeln!(f, "{work}: {}", self.done.get(work).unwrap_or(&0)),
        })
    }
}
