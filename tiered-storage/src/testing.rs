//! Faults to inject into a store's disk I/O.
//!
//! [`device_backend::testing`] does the same for the device.

use std::{
    collections::HashMap,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
};

/// A kind of call on a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Io {
    /// A read of data from a spill file, a checkpoint or a lent file.
    Read,
    /// A write to a spill file, or to a checkpoint that is being saved.
    Write,
}

/// The controls of the stores that were built with [`io_faults`](crate::StoreBuilder::io_faults).
/// Clones share them.
///
/// A failed call answers `EIO`. A short one really moves only about half of its bytes, or is
/// interrupted if it is too small to divide. A new plan replaces the last one of its kind.
///
/// ```
/// use tiered_storage::{Device, Store, Tier, testing::{Io, IoFaults}};
///
/// let faults = IoFaults::new();
/// let store = Store::builder(&Device::host())
///     .host_budget(4096)
///     .spill_dir(std::env::temp_dir())
///     .io_faults(&faults)
///     .build()?;
/// let buffer = store.buffer(4096)?;
/// buffer.write_host()?.fill(7);
///
/// faults.fail_nth(Io::Write, 0);
/// assert!(buffer.move_to(Tier::File).wait().is_err());
/// assert!(buffer.move_to(Tier::File).wait().is_ok());
/// # Ok::<(), tiered_storage::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
pub struct IoFaults(Arc<(Mutex<Plan>, Condvar)>);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Fault {
    Failed,
    Short,
}

#[derive(Debug, Default)]
struct Plan {
    rules: HashMap<(Io, Fault), Rule>,
    calls: HashMap<Io, u64>,
    bytes: HashMap<Io, u64>,
    injected: u64,
    hangs: bool,
}

#[derive(Debug)]
enum Rule {
    At(u64),
    Random { one_in: u64, rng: fastrand::Rng },
}

impl IoFaults {
    /// Controls that let every call through, until told otherwise.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fails one call of this kind, after letting `n` more through.
    pub fn fail_nth(&self, io: Io, n: u64) {
        self.plan_nth(io, Fault::Failed, n);
    }

    /// Fails about one in `one_in` calls of this kind.
    pub fn fail_randomly(&self, io: Io, one_in: u64, seed: u64) {
        self.plan_randomly(io, Fault::Failed, one_in, seed);
    }

    /// Cuts one call of this kind short, after letting `n` more through.
    pub fn shorten_nth(&self, io: Io, n: u64) {
        self.plan_nth(io, Fault::Short, n);
    }

    /// Cuts about one in `one_in` calls of this kind short. With 1, no transfer can end.
    pub fn shorten_randomly(&self, io: Io, one_in: u64, seed: u64) {
        // Otherwise, with the same seed, a failure would hide each of these.
        self.plan_randomly(io, Fault::Short, one_in, !seed);
    }

    /// Makes every call hang, as on a disk that has stopped, until [`clear`](Self::clear).
    pub fn hang(&self) {
        self.plan().hangs = true;
    }

    /// Ends all planned faults.
    pub fn clear(&self) {
        let mut plan = self.plan();
        plan.rules.clear();
        plan.hangs = false;
        self.0.1.notify_all();
    }

    /// How many calls of this kind have been made, failed ones included.
    pub fn calls(&self, io: Io) -> u64 {
        self.plan().calls.get(&io).copied().unwrap_or(0)
    }

    /// How many bytes those calls have asked for.
    pub fn bytes(&self, io: Io) -> u64 {
        self.plan().bytes.get(&io).copied().unwrap_or(0)
    }

    /// How many planned faults have happened.
    pub fn injected(&self) -> u64 {
        self.plan().injected
    }

    /// Counts a call, and says what is to go wrong with it.
    pub(crate) fn attempt(&self, io: Io, len: usize) -> Option<Fault> {
        let cleared = self.0.1.wait_while(self.plan(), |it| it.hangs);
        let mut plan = cleared.unwrap_or_else(PoisonError::into_inner);
        *plan.bytes.entry(io).or_default() += len as u64;
        let index = *plan.calls.entry(io).and_modify(|n| *n += 1).or_insert(1) - 1;
        let fault = [Fault::Failed, Fault::Short].into_iter().find(|&fault| {
            plan.rules.get_mut(&(io, fault)).is_some_and(|rule| match rule {
                Rule::At(at) => *at == index,
                Rule::Random { one_in, rng } => rng.u64(1..).is_multiple_of(*one_in),
            })
        });
        plan.injected += u64::from(fault.is_some());
        fault
    }

    fn plan_nth(&self, io: Io, fault: Fault, n: u64) {
        let mut plan = self.plan();
        let at = plan.calls.get(&io).map_or(n, |calls| calls.saturating_add(n));
        plan.rules.insert((io, fault), Rule::At(at));
    }

    fn plan_randomly(&self, io: Io, fault: Fault, one_in: u64, seed: u64) {
        let rng = fastrand::Rng::with_seed(seed);
        self.plan().rules.insert((io, fault), Rule::Random { one_in, rng });
    }

    fn plan(&self) -> MutexGuard<'_, Plan> {
        crate::lock(&self.0.0)
    }
}
